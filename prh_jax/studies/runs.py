"""A study's run in its workdir: the mesh, the lock, stages that are not repeated, the output."""

import contextlib
import hashlib
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import pandas as pd
from etils import epath

from prh_jax import workdir
from prh_jax.analysis import bias
from prh_jax.backend import cluster, devices, preemption
from prh_jax.errors import UserError, require
from prh_jax.metrics import reuse
from prh_jax.reporting import drawing
from prh_jax.settings.common import Config, TrainingConfig
from prh_jax.settings.known_metrics import BUILT_IN
from prh_jax.workdir import (
    files,
    locking,
    outputs,
    ownership,
    provenance,
    sharing,
    tables,
)
from prh_jax.workdir.tables import Tables


def _say(message: str) -> None:
    if cluster.is_leader():
        print(message, file=sys.stderr, flush=True)


class Run:
    """Every process calls each method together; only the leader writes."""

    def __init__(self, config: Config, path: epath.Path, mesh: jax.sharding.Mesh) -> None:
        self.config, self.path = config, path
        self.seconds: dict[str, float] = {}
        self.notes: list[str] = []
        self._data, self._devices = "", [device.device_kind for device in mesh.devices.flat]
        self._code = cluster.from_leader(provenance.code_digest)
        self._attachments: dict[str, bytes] = {}
        self._own_models = False

    def use_data(self, fingerprint: str) -> None:
        """Ties the models and the stages to the data that they came from."""
        cluster.from_leader(lambda: workdir.pin_data(self.path, fingerprint))
        self._data = fingerprint

    def use_own_code(self) -> None:
        """Says that the world, an encoding or an objective is a user's, so no stage is reused."""
        self._own_models = True

    def _rests_on_own_code(self, metrics: Iterable[str]) -> bool:
        return self._own_models or not set(metrics) <= set(BUILT_IN)

    def note(self, *notes: str) -> None:
        """Tells the user something now, and again in the report."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                _say(f"note: {note}")

    def attach(self, name: str, content: bytes) -> None:
        """Adds a `.npz` file to those that `finish` writes."""
        self._attachments[name] = content

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        preemption.check()
        start = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - start, 2)
        _say(f"{name}: {self.seconds[name]:.1f} s")

    def _stage_file(self, name: str, key: list[Any] | None, metrics: Iterable[str]) -> str | None:
        """Where the stage is kept, or None if it depends on a user's code."""
        if key is None:
            if self._rests_on_own_code(metrics):
                return None
            settings = workdir.describe(self.config)["config"] | {"num_seeds": None}
            del settings["quick_compile"]
            key = [settings, self._data, self._code]
        elif provenance.OWN_CODE in json.dumps(key):
            return None
        else:
            name, key = name.partition(",")[0], [name, *key]
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]
        return f"stages/{name.replace(' ', '-')}-{digest}.json"

    def stage(
        self,
        name: str,
        compute: Callable[..., Tables],
        *arguments: Any,
        key: list[Any] | None = None,
        metrics: Iterable[str] | None = None,
    ) -> Tables:
        """`compute(*arguments)`, unless it has finished with these settings, data and code.

        A stage that depends on a user's code is always computed, and never stored. `metrics` are
        those that it depends on; the default is all of the config's.

        A stage that other settings can share gives, as its `key`, all that it depends on, with
        `provenance.analysis_digest` of its metrics. Its name may then hold users' text, after a
        comma.
        """
        file = self._stage_file(name, key, self.config.metrics if metrics is None else metrics)
        record = cluster.from_leader(lambda: self._read_stage(file)) if file else None
        if record is None:
            with (
                self.timed(name),
                reuse.neighbours_remembered(),
                warnings.catch_warnings(record=True) as caught,
            ):
                warnings.simplefilter("always", RuntimeWarning)
                made = {key: tables.dumps(table) for key, table in compute(*arguments).items()}
            notes = [str(each.message) for each in caught if each.category is RuntimeWarning]
            record = {"tables": made, "notes": list(dict.fromkeys(notes))}
            record["seconds"] = self.seconds[name]
            if file:
                cluster.from_leader(lambda: files.write_json(self.path / file, record))
        self.seconds[name] = record["seconds"]
        self.note(*record["notes"])
        return {key: tables.loads(text) for key, text in record["tables"].items()}

    def _read_stage(self, file: str) -> dict[str, Any] | None:
        content = files.read(self.path / file)
        record = files.parse_record(content, ("tables", "notes", "seconds"))
        if content is not None and record is None:
            _say(f"note: {self.path / file} is damaged, so its stage is computed again.")
        return record

    def finish(self, parts: list[Tables], build: drawing.Build, **results: Any) -> None:
        """Writes the tables, `results.json` and the report from `build`; prints the summary."""
        cluster.from_leader(lambda: self._write(tables.concat(parts), build, results))

    def _versions(self, before: dict[str, str]) -> dict[str, str]:
        """The packages' versions. Features that were only read keep those that extracted them."""
        versions = provenance.versions()
        if ownership.recorded(self.path, "features/*"):
            versions |= provenance.extraction_versions()
            if not any(name.startswith("extract ") for name in self.seconds):
                versions |= {x: before[x] for x in provenance.EXTRACTION_PACKAGES if x in before}
        return versions

    def _write(self, made: Tables, build: drawing.Build, extra: dict[str, Any]) -> None:
        self.note(*bias.notes(made["calibration"]) if "calibration" in made else ())
        earlier = workdir.read_results(self.path) or {}
        before = earlier.get("seconds", {})
        headline = made["summary"].groupby("quantity", sort=False)["value"].mean()
        results = {
            # Its own copy of the settings: `config.json` may move on to a run that never ends.
            **workdir.describe(self.config),
            "complete": False,
            "headline": {name: None if pd.isna(v) else v for name, v in headline.items()},
            **extra,
            "notes": self.notes,
            "tables": list(made),
            "versions": self._versions(earlier.get("versions", {})),
            "code": self._code,
            "data": self._data,
            "own_code": self._rests_on_own_code(self.config.metrics),
            "devices": self._devices,
            "processes": jax.process_count(),
            # A rerun passes through finished training in a moment; keep what it first took.
            "seconds": {
                name: max(seconds, before.get(name, 0)) if name.startswith("train ") else seconds
                for name, seconds in self.seconds.items()
            }
            | {x: before[x] for x in before if x.startswith("extract ") and x not in self.seconds},
        }
        contents = {f"{name}.csv": tables.dumps(table).encode() for name, table in made.items()}
        contents |= self._attachments
        if kept := outputs.make_way(self.path, contents, results, earlier):
            self.note(f"The earlier report is kept, with its tables: {kept / 'report.html'}")
        ownership.write(self.path, contents | {"results.json": files.to_json(results).encode()})
        lead = drawing.draw(self.path, build)
        ownership.write(self.path, {"results.json": files.to_json(results | {"complete": True})})
        shown = headline.rename_axis(None).to_string(float_format="{:.4f}".format)
        print(f"\n{shown}\n\n{lead}\n\nReport: {self.path / 'report.html'}")


@contextlib.contextmanager
def open_run(config: Config, path: epath.PathLike) -> Iterator[Run]:
    """Checks the settings and takes the workdir. It uses the mesh that is set, or all devices."""
    config.validate()
    path, mesh = epath.Path(path), jax.sharding.get_mesh()
    mesh = devices.make_mesh() if mesh.empty else devices.flattened(mesh)
    if isinstance(config, TrainingConfig):
        require(
            config.train.batch_size % mesh.size == 0,
            f"train.batch_size={config.train.batch_size} does not divide between {mesh.size} "
            f"devices; use a multiple of {mesh.size}.",
        )
    with (
        contextlib.ExitStack() as stack,
        jax.set_mesh(mesh if mesh.size > 1 else None),
        preemption.watching(),
    ):

        def take() -> None:
            try:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locking.hold(path))
                workdir.claim(path, config)
            except OSError as error:
                reason = error.strerror or error
                raise UserError(
                    f"Cannot write to {path} ({reason}); choose another --workdir."
                ) from None

        cluster.from_leader(take)
        sharing.require_shared(path)
        yield Run(config, path, mesh)
