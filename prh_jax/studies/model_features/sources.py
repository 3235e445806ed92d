"""Finds what a model's name stands for. Of a pretrained model, no weights are loaded."""

import contextlib
import dataclasses
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prh_jax import extraction
from prh_jax.errors import UserError, require
from prh_jax.extraction import inputs as kinds
from prh_jax.io.arrays.formats import FORMATS
from prh_jax.io.features.contents import open_contents
from prh_jax.io.tables.sample_table import Samples
from prh_jax.settings.loading import suggest
from prh_jax.studies.model_features.config import FeaturesConfig

Layers = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Network:
    """A pretrained model, whose features are extracted by PyTorch.

    Attributes:
        name: As the user gave it, perhaps with @column.
        location: The name on the Hub, perhaps with #revision, or the folder.
        layers: The width of each layer to extract.
    """

    name: str
    location: str
    column: str
    modality: str
    revision: str
    layers: Mapping[str, int]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.layers.values())


@dataclasses.dataclass(frozen=True)
class JaxModel:
    """A registered model, or one that a study trained. Its widths are not known until it has run.

    Attributes:
        extract: From inputs, and a twin's seed or None for the model itself, to features.
        most_twins: How many different untrained twins it can have.
    """

    name: str
    column: str
    modality: str
    extract: Callable[[list[Any], int | None], extraction.Extracted]
    most_twins: float
    widths: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class FeatureFile:
    """Features that were extracted elsewhere.

    Attributes:
        batches: Whether its arrays are batches of rows, and not layers.
        twins: The files beside it that hold the same model's features with random weights.
        count: The number of its rows.
        advice: If its arrays look like batches, a sentence for errors on how to join them.
        keys: Its ids, or else any other arrays that could name its rows.
        arrays: The names of its arrays of features.
    """

    name: str
    path: Path
    batches: bool
    twins: tuple["FeatureFile", ...]
    ids: np.ndarray | None
    count: int
    widths: tuple[int, ...]
    notes: tuple[str, ...]
    advice: str
    keys: dict[str, np.ndarray]
    arrays: tuple[str, ...]

    def digest(self) -> str:
        """A digest of the file's bytes, or of all a folder's files, read as a stream."""
        digest = hashlib.sha256(b"batches" if self.batches else b"")
        for file in sorted(self.path.rglob("*")) if self.path.is_dir() else [self.path]:
            if file.is_file():
                with file.open("rb") as stream:
                    digest.update(file.name.encode() + hashlib.file_digest(stream, "sha1").digest())
        return digest.hexdigest()


# A model that reads a column of the table.
Reader = Network | JaxModel
Source = Reader | FeatureFile


class Facts(NamedTuple):
    """A model's row of `models.csv`."""

    modality: str
    column: str
    parameters: float
    layers: int
    width: int
    pooling: str = ""
    features: str = ""
    revision: str = ""
    baseline: bool = False


def _twins_beside(path: Path) -> list[Path]:
    """`NAME.untrained.EXT`, and those with a number, such as `NAME.untrained2.EXT`."""
    pattern = rf"{re.escape(path.stem)}\.untrained([._-]?\d+)?{re.escape(path.suffix)}"
    found = (x for x in path.parent.glob("*.untrained*") if re.fullmatch(pattern, x.name))
    return sorted(found, key=lambda x: (len(x.name), x.name))


def without_twin_number(layer: str) -> str:
    """A lone array is named after its file, and all of a model's twins must name theirs alike."""
    return re.sub(r"(?<=\.untrained)[._-]?\d+$", "", layer)


def open_file(name: str, path: Path, with_twins: bool, batches: bool = False) -> FeatureFile:
    """Reads the headers of a file, and of its untrained twins."""
    beside = _twins_beside(path) if with_twins else []
    twins = tuple(open_file(name, each, False, batches) for each in beside)
    for twin in twins:
        require(
            (twin.arrays, twin.widths) == (twins[0].arrays, twins[0].widths),
            f"{twin.path} has other layers than {twins[0].path}; save the same of every twin.",
        )
    with contextlib.ExitStack() as stack:
        option = f"--config.batches={shlex.quote(name)} (or several, between commas)"
        contents = open_contents(path, stack, batches, option)
        shapes = [array.shape for array in contents.arrays.values()]
        widths = [shape[-1] for shape in shapes for _ in range(shape[1] if len(shape) > 2 else 1)]
        header = contents.ids, contents.num_rows, tuple(widths), contents.notes, contents.advice
    arrays = tuple(map(without_twin_number, contents.arrays))
    return FeatureFile(name, path, batches, twins, *header, contents.keys, arrays)


def split_column(name: str) -> tuple[str, str]:
    """The two parts of NAME@column."""
    if "@" not in name or os.path.exists(name):
        return name, ""
    location, _, column = name.rpartition("@")
    # The revision may come last too, as in NAME@column#revision.
    if "#" in column and "#" not in location and not os.path.exists(location):
        column, _, revision = column.rpartition("#")
        return f"{location}#{revision}", column
    return location, column


def is_stored_model(location: str) -> bool:
    """Whether it is `WORKDIR/checkpoints/NAME`, perhaps with #step."""
    return os.path.isfile(os.path.join(re.sub(r"#\d+$", "", location), "model.json"))


def holds_features(path: Path) -> bool:
    """Whether a name stands for feature files, and not for a saved model or one on the Hub."""
    if path.is_dir():
        return not (path / "config.json").exists()
    return path.exists() or path.suffix.lower() in FORMATS


def require_column(name: str, samples: Samples, table: str, use: str) -> None:
    """Raises unless the table has the column. `use` is the setting or the model that names it."""
    require(
        samples.columns,
        f"{use} names the column {name!r}, but there is no table; pass --config.table.",
    )
    if name not in samples.columns:
        remedy = suggest(name, samples.columns) or f"it has {', '.join(samples.columns)}."
        raise UserError(f"{use} names the column {name!r}, which {table} lacks; {remedy}")


def choose_column(
    name: str, asked: str, reads: Collection[str], samples: Samples, table: str
) -> tuple[str, str]:
    """A model's column and its modality: the one `asked` for, or the only one that it can read."""
    require(samples.columns, f"{name} needs inputs to read; pass --config.table=FILE.")
    held = {column: each.modality for column, each in samples.columns.items()}
    wants = " or ".join(reads)
    if asked:
        require_column(asked, samples, table, name)
        modality = "text" if held[asked] == "other" else held[asked]
        require(
            modality in reads,
            f"{name} reads {wants}, but the column {asked!r} of {table} holds {modality}.",
        )
        return asked, modality
    suitable = [column for column, kind in held.items() if kind in reads]
    if "image" in map(held.get, suitable):  # then a clip is only where a frame comes from
        suitable = [column for column in suitable if held[column] != "video"]
    listed = ", ".join(f"{column} ({kind})" for column, kind in held.items())
    require(suitable, f"{name} reads {wants}, and {table} has no such column; it has {listed}.")
    require(
        len(suitable) == 1,
        f"{name} could read the columns {' and '.join(suitable)} of {table}; choose one, as in "
        f"{name}@{suitable[0]}.",
    )
    return suitable[0], held[suitable[0]]


def network(
    name: str, location: str, column: str, samples: Samples, config: FeaturesConfig
) -> Network:
    require(samples.columns, f"{name} needs inputs to read; pass --config.table=FILE.")
    info = extraction.inspect_model(location, config.trust_remote_code)
    towers = (*info.modalities, *info.refusals)
    has_clips = any(each.modality == "video" for each in samples.columns.values())
    reads = kinds.with_video(towers) if has_clips else towers
    column, modality = choose_column(name, column, reads, samples, config.table)
    tower = kinds.tower_for(modality, towers)
    require(tower not in info.refusals, info.refusals.get(tower, ""))
    layers = chosen_layers(name, info.layers[tower], config)
    return Network(name, location, column, modality, info.revision, layers)


def chosen_layers(name: str, layers: Mapping[str, Any], config: FeaturesConfig) -> dict[str, Any]:
    """Those of a network's layers that the config asks for."""
    kept = {key: x for key, x in layers.items() if key in config.layers or not config.layers}
    require(
        kept,
        f"{name} has none of layers={','.join(config.layers)}; its own run from "
        f"{next(iter(layers))} to {list(layers)[-1]}.",
    )
    return kept
