"""Extracted features in the workdir: `features/NAME.npz`, and a record of their inputs beside it.

The record has a digest of each sample's input. So a changed table costs only the samples that are
new, and features are never taken for those of other inputs.
"""

import functools
import hashlib
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prh_jax import extraction
from prh_jax.io.tables.sample_table import Samples
from prh_jax.studies.runs import Run
from prh_jax.studies.survey.config import SurveyConfig
from prh_jax.studies.survey.sources import Network
from prh_jax.workdir import files, ownership, provenance

# Raise it when the same model and input would give other features.
REVISION = 2
_FIELDS = ("sha256", "ids", "inputs", "parameters", "pooling", "notes")

Layers = dict[str, np.ndarray]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class Store:
    """The features of a run's samples."""

    def __init__(self, run: Run, config: SurveyConfig, samples: Samples) -> None:
        self._run, self._config, self._samples = run, config, samples
        self._input_digests = functools.cache(self._digests)

    def _inputs(self, column: str, modality: str) -> Sequence[tuple[Any, ...]]:
        if modality == "text":
            return self._samples.texts(column)
        return [(path,) for path in self._samples.columns[column].values]

    def _digests(self, column: str, modality: str) -> list[str]:
        def contents(item: str | Path) -> str:
            return item if isinstance(item, str) else hashlib.sha1(item.read_bytes()).hexdigest()

        return [digest([*map(contents, items)]) for items in self._inputs(column, modality)]

    def _pooling(self, network: Network) -> str:
        return getattr(self._config, f"{network.modality}_pooling")

    def _seed(self, network: Network, twin: int) -> int:
        """From one seed, the twins of GPT-2 and DistilGPT-2 would be the same network in part."""
        return int(digest([self._config.seed, network.location, twin])[:7], 16)

    def _stem(self, network: Network, twin: int) -> str:
        state, seed = ("untrained", self._seed(network, twin)) if twin else ("trained", None)
        recipe = [REVISION, network.revision, network.column, self._pooling(network), seed]
        recipe += [self._config.texts_per_sample] if network.modality == "text" else []
        short = re.sub(r"[^\w.-]+", "_", Path(network.location).name, flags=re.ASCII)[:60]
        return f"features/{short.lstrip('.')}-{state}-{digest(recipe)[:8]}"

    def _record(self, stem: str) -> dict[str, Any] | None:
        """The record, if the features beside it are the ones that it describes."""
        record = files.read_record(self._run.path / f"{stem}.json", _FIELDS)
        content = files.read(self._run.path / f"{stem}.npz") or b""
        return (
            record if record and record["sha256"] == hashlib.sha256(content).hexdigest() else None
        )

    def _read(self, file: str) -> Layers:
        with (self._run.path / file).open("rb") as stream, np.load(stream) as arrays:
            return {name: arrays[name] for name in arrays if name != "ids"}

    def _extract(self, network: Network, twin: int, rows: list[int]) -> extraction.Extracted:
        inputs, config = self._inputs(network.column, network.modality), self._config
        pooling = self._pooling(network)
        with self._run.timed(f"extract {network.name}, {f'twin {twin}' if twin else 'trained'}"):
            found = extraction.run(
                network.location,
                [item for row in rows for item in inputs[row]],
                modality=network.modality,
                pooling=None if pooling == "auto" else pooling,
                untrained=twin > 0,
                seed=self._seed(network, twin),
                batch_size=config.batch_size or None,
                trust_remote_code=config.trust_remote_code,
            )
        counts = np.array([len(inputs[row]) for row in rows])
        starts, shares = counts.cumsum() - counts, (1 / counts[:, None]).astype(np.float32)
        means = {name: np.add.reduceat(x, starts) * shares for name, x in found.layers.items()}
        return found._replace(layers=means)

    def _update(self, network: Network, twin: int, old: dict[str, Any] | None) -> dict[str, Any]:
        """Writes the features of this run's samples, extracting those that are not stored."""
        stem, wanted = (
            self._stem(network, twin),
            self._input_digests(network.column, network.modality),
        )
        ownership.require_free(self._run.path, f"{stem}.npz", f"{stem}.json")
        record, parts = dict(old or {"inputs": [], "notes": []}), []
        if old:
            parts.append(self._read(f"{stem}.npz"))
        stored = set(record["inputs"])
        missing = [row for row, each in enumerate(wanted) if each not in stored]
        if missing:
            found = self._extract(network, twin, missing)
            parts.append(found.layers)
            record |= {"parameters": found.parameters, "pooling": found.pooling}
            record["notes"] = list(dict.fromkeys([*record["notes"], *found.notes]))
        known = [*record["inputs"], *(wanted[row] for row in missing)]
        place = {each: i for i, each in enumerate(known)}
        order = [place[each] for each in wanted]
        layers: dict[str, Any] = {
            name: np.concatenate([part.pop(name) for part in parts])[order] for name in [*parts[0]]
        }
        saved = io.BytesIO()
        np.savez(saved, ids=np.array(self._samples.ids), **layers)
        record |= {
            "model": network.location,
            "revision": network.revision,
            "versions": provenance.extraction_versions(),
            "sha256": hashlib.sha256(saved.getbuffer()).hexdigest(),
            "widths": [x.shape[1] for x in layers.values()],
            "ids": self._samples.ids,
            "inputs": wanted,
        }
        contents = {f"{stem}.npz": saved.getvalue(), f"{stem}.json": files.to_json(record).encode()}
        ownership.write(self._run.path, contents)
        return record

    def ensure(self, network: Network, twin: int) -> dict[str, Any]:
        """Extracts what is missing. Returns the `file`, the samples' `rows` in it, and facts.

        `twin` counts a model's untrained twins from 1, and is 0 for the model itself.
        """
        stem, ids = self._stem(network, twin), self._samples.ids
        wanted = self._input_digests(network.column, network.modality)
        record = self._record(stem)
        held = set(zip(record["ids"], record["inputs"], strict=True)) if record else set()
        if record is None or not held.issuperset(zip(ids, wanted, strict=True)):
            record = self._update(network, twin, record)
        place = {name: row for row, name in enumerate(record["ids"])}
        facts = {key: record[key] for key in ("parameters", "pooling", "widths", "notes")}
        rows = [place[name] for name in ids]
        return facts | {
            "file": f"{stem}.npz",
            "rows": rows,
            "digest": digest([record["sha256"], rows]),
        }

    def load(self, file: str, rows: list[int]) -> Layers:
        layers = self._read(file)
        return {name: layers.pop(name)[rows] for name in list(layers)}
