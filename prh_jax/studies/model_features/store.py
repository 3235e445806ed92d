"""Extracted features in the workdir: `features/NAME.npz`, and a `Record` of them in `NAME.json`."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from prh_jax import array_bytes, extraction
from prh_jax.io.tables.sample_table import Samples
from prh_jax.studies.model_features.config import FeaturesConfig
from prh_jax.studies.model_features.sources import Layers, Network, Reader, chosen_layers
from prh_jax.studies.runs import Run
from prh_jax.workdir import files, ownership, provenance

# Raise it when this package would extract other features from the same model and input.
REVISION = 2


class Record(NamedTuple):
    """Describes the `.npz` beside it.

    Attributes:
        sha256: The digest of that file, which shows whether it is damaged.
        ids: The sample in each row.
        inputs: A digest of each row's texts, image or sound, so that only new or changed samples
            are extracted again.
    """

    model: str
    revision: str
    versions: dict[str, str]
    parameters: int
    pooling: str
    notes: list[str]
    widths: list[int]
    sha256: str
    ids: list[str]
    inputs: list[str]


def of_samples(samples: Samples, column: str, modality: str) -> Sequence[tuple[Any, ...]]:
    """Each sample's texts, or the path of its file."""
    if modality == "text":
        return samples.texts(column)
    return [(path,) for path in samples.columns[column].values]


def _digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def digest_inputs(samples: Samples, column: str, modality: str) -> list[str]:
    """`Record.inputs` for these samples. A file counts by its content, and not by its path."""
    return [
        files.json_digest([x if isinstance(x, str) else _digest_file(x) for x in items])
        for items in of_samples(samples, column, modality)
    ]


def twin_seed(config: FeaturesConfig, name: str, twin: int) -> int | None:
    """Depends on the name too: with one seed, twins of similar models would share weights."""
    return int(files.json_digest([config.seed, name, twin])[:7], 16) if twin else None


def timing_name(name: str, twin: int) -> str:
    return f"extract {name}, {f'twin {twin}' if twin else 'trained'}"


def recipe(config: FeaturesConfig, model: Reader) -> list[Any]:
    """All that a model's features depend on, besides its weights and its inputs."""
    own = {"text": [config.texts_per_sample, config.max_tokens], "video": [config.frames]}
    settings = [model.column, config.pooling(model.modality), config.dtype, config.layers]
    # Another version may preprocess or initialise differently, and rows of both must not mix.
    return [REVISION, settings, own.get(model.modality), provenance.extraction_versions()]


def items(samples: Samples, model: Reader) -> list[Any]:
    """What a model is run on: every text or file of its column."""
    return [item for each in of_samples(samples, model.column, model.modality) for item in each]


def extract(
    config: FeaturesConfig, samples: Samples, model: Reader, seed: int | None = None
) -> extraction.Extracted:
    """A model's features, or with a `seed` a twin's. A sample's several texts are averaged."""
    if isinstance(model, Network):
        found = extraction.run(
            model.location,
            items(samples, model),
            modality=model.modality,
            pooling=config.pooling(model.modality),
            layers=list(model.layers) if config.layers else None,
            untrained=seed is not None,
            seed=seed or 0,
            batch_size=config.batch_size or None,
            dtype=config.dtype,
            trust_remote_code=config.trust_remote_code,
            max_tokens=config.max_tokens,
            frames=config.frames,
        )
    else:
        found = model.extract(items(samples, model), seed)
    counts = np.array([*map(len, of_samples(samples, model.column, model.modality))])
    starts, shares = counts.cumsum() - counts, (1 / counts[:, None]).astype(np.float32)
    layers = chosen_layers(model.name, found.layers, config)
    return found._replace(
        layers={name: np.add.reduceat(x, starts) * shares for name, x in layers.items()}
    )


def load(file: epath.Path, rows: list[int] | slice) -> Layers:
    with file.open("rb") as stream, np.load(stream) as saved:
        return {name: saved[name][rows] for name in saved if name != "ids"}


@dataclasses.dataclass(frozen=True)
class Store:
    """The stored features of a network if `twin` is 0, or else of its untrained twin 1, 2..."""

    run: Run
    config: FeaturesConfig
    samples: Samples
    network: Network
    twin: int

    @property
    def state(self) -> str:
        return "untrained" if self.twin else "trained"

    @property
    def _seed(self) -> int | None:
        return twin_seed(self.config, self.network.location, self.twin)

    @property
    def stem(self) -> str:
        """The files' name without a suffix. It ends in a digest of how the features are made."""
        network = self.network
        made_by = [network.revision, recipe(self.config, network), self._seed]
        short = re.sub(r"[^\w.-]+", "_", Path(network.location).name, flags=re.ASCII)[:60]
        return f"features/{short.lstrip('.')}-{self.state}-{files.json_digest(made_by)[:8]}"

    def update(self, inputs: list[str]) -> Record:
        """Makes the file hold every sample, extracting only the `inputs` that it lacks."""
        old, wanted = self._read_record(), zip(self.samples.ids, inputs, strict=True)
        if old and set(wanted) <= set(zip(old.ids, old.inputs, strict=True)):
            return old
        ownership.require_free(self.run.path, f"{self.stem}.npz", f"{self.stem}.json")
        known, parts = [], []
        if old:
            layers = load(self.run.path / f"{self.stem}.npz", slice(None))
            known = old.inputs
            parts.append(extraction.Extracted(layers, old.parameters, old.pooling, (*old.notes,)))
        if missing := np.flatnonzero(~np.isin(inputs, known)).tolist():
            known = known + [inputs[row] for row in missing]
            parts.append(self._extract(missing))
        row_of = {digest: row for row, digest in enumerate(known)}
        kept = dict(zip(self.samples.ids, inputs, strict=True))
        if old:  # The samples that this run leaves out stay, for the next run that wants them.
            for name, digest in zip(old.ids, old.inputs, strict=True):
                kept.setdefault(name, digest)
        return self._write(parts, [row_of[digest] for digest in kept.values()], kept)

    def _read_record(self) -> Record | None:
        """The record, or None if it or the `.npz` beside it is missing or damaged."""
        found = files.read_record(self.run.path / f"{self.stem}.json", Record._fields)
        content = files.read(self.run.path / f"{self.stem}.npz") or b""
        if found is None or found["sha256"] != hashlib.sha256(content).hexdigest():
            return None
        return Record(*(found[field] for field in Record._fields))

    def _extract(self, rows: list[int]) -> extraction.Extracted:
        with self.run.timed(timing_name(self.network.name, self.twin)):
            return extract(self.config, self.samples.take(rows), self.network, self._seed)

    def _write(
        self, parts: list[extraction.Extracted], rows: list[int], inputs: dict[str, str]
    ) -> Record:
        """Saves these `rows` of the joined parts, and empties the parts. `inputs` is by id."""
        layers: dict[str, Any] = {
            name: np.concatenate([part.layers.pop(name) for part in parts])[rows]
            for name in list(parts[0].layers)
        }
        content = array_bytes.to_npz(ids=np.array([*inputs]), **layers)
        record = Record(
            model=self.network.location,
            revision=self.network.revision,
            versions=provenance.extraction_versions(),
            parameters=parts[-1].parameters,
            pooling=parts[-1].pooling,
            notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
            widths=[x.shape[1] for x in layers.values()],
            sha256=hashlib.sha256(content).hexdigest(),
            ids=list(inputs),
            inputs=list(inputs.values()),
        )
        described = files.to_json(record._asdict()).encode()
        ownership.write(
            self.run.path, {f"{self.stem}.npz": content, f"{self.stem}.json": described}
        )
        return record
