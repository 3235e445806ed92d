"""What every study's run shares: taking the workdir, caching stages, and writing the results."""

import contextlib
import functools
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
from prh_jax.studies.result import Result
from prh_jax.training import progress
from prh_jax.workdir import (
    files,
    locking,
    outputs,
    ownership,
    provenance,
    sharing,
    stages,
    tables,
)
from prh_jax.workdir.tables import Tables


def _headline(made: Tables) -> pd.Series:
    return made["summary"].groupby("quantity", sort=False)["value"].mean()


class Run:
    """A study at work in its workdir. All processes call each method; only process 0 writes."""

    def __init__(self, config: Config, path: epath.Path, mesh: jax.sharding.Mesh) -> None:
        self.config, self.path = config, path
        self.seconds: dict[str, float] = {}
        self.notes: list[str] = []
        self.versions = provenance.versions()
        self._data, self._devices = "", [device.device_kind for device in mesh.devices.flat]
        self._code = cluster.from_leader(provenance.code_digest)
        self._attachments: dict[str, bytes] = {}
        self._own_models = False
        self._extended = ""

    def use_data(self, fingerprint: str, extends: str = "") -> None:
        """Keys the stages by this digest of the data, and refuses models trained on other data.

        `extends` is the digest of a part of the data, whose report this run's makes needless.
        """
        cluster.from_leader(lambda: workdir.pin_data(self.path, fingerprint))
        self._data, self._extended = fingerprint, extends

    def use_own_code(self) -> None:
        """Says that the world, an encoding or an objective is a user's, so no stage is stored."""
        self._own_models = True

    def _uses_own_code(self, metrics: Iterable[str]) -> bool:
        """A user's code may read anything, so what it computed can never be known to be current."""
        return self._own_models or not set(metrics) <= set(BUILT_IN)

    def note(self, *notes: str) -> None:
        """Tells the user something now, and again in the report."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                progress.say(f"note: {note}")

    def attach(self, name: str, content: bytes) -> None:
        """Adds a `.npz` file to those that `finish` writes."""
        self._attachments[name] = content

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        preemption.check()
        start = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - start, 2)
        progress.say(f"{name}: {self.seconds[name]:.1f} s")

    def stage(
        self,
        name: str,
        compute: Callable[..., Tables],
        *arguments: Any,
        key: list[Any] | None = None,
        metrics: Iterable[str] | None = None,
    ) -> Tables:
        """`compute(*arguments)`, or its stored result from a run of the same settings and code.

        Args:
            key: The settings and data that the result depends on, as JSON. The default is all of
                them. Give a narrower key to let runs with other settings reuse the stage.
            metrics: The metrics that it computes; by default, all of the config's.
        """
        return self.stage_with_npz(name, lambda: (compute(*arguments), b""), key, metrics)[0]

    def stage_with_npz(
        self,
        name: str,
        compute: Callable[[], tuple[Tables, bytes]],
        key: list[Any] | None,
        metrics: Iterable[str] | None,
    ) -> tuple[Tables, bytes]:
        """`stage`, for a result that has arrays too, as the content of a `.npz` file."""
        is_cached = not self._uses_own_code(self.config.metrics if metrics is None else metrics)
        file = self._stage_file(name, key)
        stage = stages.read(file) if is_cached else None
        # The processes compute together, so all must do it if any one cannot read the stage.
        if cluster.any_process(stage is None) or stage is None:
            if is_cached and file.exists():
                progress.say(f"note: {file} is damaged, so its stage is computed again.")
            stage = self._compute(name, compute)
            if is_cached:
                cluster.from_leader(functools.partial(stages.write, file, stage))
        self.seconds[name] = stage.seconds
        self.note(*stage.notes)
        # Fresh tables go through CSV too, so that a resumed run gives exactly the same numbers.
        return {table: tables.loads(text) for table, text in stage.tables.items()}, stage.npz

    def has_stage(self, name: str, key: list[Any], metrics: Iterable[str]) -> bool:
        """Whether `stage` would return a stored result."""
        is_missing = (
            self._uses_own_code(metrics) or stages.read(self._stage_file(name, key)) is None
        )
        return not cluster.any_process(is_missing)

    def _stage_file(self, name: str, key: list[Any] | None) -> epath.Path:
        if key is None:
            settings = workdir.describe(self.config)["config"]
            # More seeds add stages of other names, and quick_compile changes only the speed.
            key = [settings | {"num_seeds": None, "quick_compile": None}, self._data]
        # What follows a comma may be the user's text, which is unfit for a file's name.
        stem = name.partition(",")[0].replace(" ", "-")
        return self.path / f"stages/{stem}-{files.json_digest([name, key, self._code])}.json"

    def _compute(self, name: str, compute: Callable[[], tuple[Tables, bytes]]) -> stages.Stage:
        with (
            self.timed(name),
            reuse.neighbours_remembered(),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", RuntimeWarning)
            made, npz = compute()
        texts = {key: tables.dumps(table) for key, table in made.items()}
        notes = [str(each.message) for each in caught if each.category is RuntimeWarning]
        return stages.Stage(texts, list(dict.fromkeys(notes)), self.seconds[name], npz)

    def finish(self, parts: list[Tables], build: drawing.Build, **results: Any) -> Result:
        """Writes the tables, `results.json` and the report from `build`; prints the summary."""
        made = tables.concat(parts)
        finding = cluster.from_leader(lambda: self._write(made, build, results))
        return Result(finding, _headline(made).to_dict(), made, self.path / "report.html")

    def _all_seconds(self, before: dict[str, float]) -> dict[str, float]:
        """The timings, keeping an earlier run's for training and extraction that were reused."""
        seconds = {
            name: max(spent, before.get(name, 0)) if name.startswith("train ") else spent
            for name, spent in self.seconds.items()
        }
        return {name: x for name, x in before.items() if name.startswith("extract ")} | seconds

    def _write(self, made: Tables, build: drawing.Build, extra: dict[str, Any]) -> str:
        self.note(*bias.notes(made["calibration"]) if "calibration" in made else ())
        earlier = workdir.read_results(self.path)
        headline = _headline(made)
        results = {
            # The settings again, since a later run may rewrite `config.json` and never finish.
            **workdir.describe(self.config),
            "complete": False,
            "headline": {name: None if pd.isna(v) else v for name, v in headline.items()},
            **extra,
            "notes": self.notes,
            "tables": list(made),
            "versions": self.versions,
            "code": self._code,
            "data": self._data,
            "own_code": self._uses_own_code(self.config.metrics),
            "devices": self._devices,
            "processes": jax.process_count(),
            "seconds": self._all_seconds(earlier["seconds"] if earlier else {}),
        }
        contents = {f"{name}.csv": tables.dumps(table).encode() for name, table in made.items()}
        contents |= self._attachments
        if kept := outputs.make_way(self.path, contents, results, earlier, self._extended):
            self.note(f"The earlier report is kept, with its tables: {kept / 'report.html'}")
        ownership.write(self.path, contents | {"results.json": files.to_json(results).encode()})
        lead = drawing.draw(self.path, build)
        ownership.write(self.path, {"results.json": files.to_json(results | {"complete": True})})
        shown = headline.rename_axis(None).to_string(float_format="{:.4f}".format)
        print(f"\n{shown}\n\nReport: {self.path / 'report.html'}\n\n{lead}")
        return lead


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
