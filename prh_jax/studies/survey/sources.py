"""Finds what each of a survey's `models` is, from configs and headers: no weights are loaded."""

import contextlib
import dataclasses
import hashlib
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prh_jax import extraction
from prh_jax.errors import UserError, require
from prh_jax.io.arrays.formats import FORMATS
from prh_jax.io.features.contents import open_contents
from prh_jax.io.tables.sample_table import Samples
from prh_jax.settings.loading import suggest
from prh_jax.studies.survey.config import SurveyConfig

Layers = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Network:
    """A pretrained model, whose features the survey extracts.

    Attributes:
        name: As the user gave it, perhaps with @column.
        location: The name on the Hub, or the folder.
    """

    name: str
    location: str
    column: str
    modality: str
    revision: str
    widths: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class FeatureFile:
    """Features that were extracted elsewhere.

    Attributes:
        batches: Whether its arrays are batches of rows, and not layers.
        twins: The files beside it that hold the same model's features with random weights.
        count: The number of its rows.
        advice: If its arrays look like batches, a sentence for errors on how to join them.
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

    def digest(self) -> str:
        """A digest of the file's bytes, or of all a folder's files, read as a stream."""
        digest = hashlib.sha256(b"batches" if self.batches else b"")
        for file in sorted(self.path.rglob("*")) if self.path.is_dir() else [self.path]:
            if file.is_file():
                with file.open("rb") as stream:
                    digest.update(file.name.encode() + hashlib.file_digest(stream, "sha1").digest())
        return digest.hexdigest()


Source = Network | FeatureFile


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


def open_file(name: str, path: Path, with_twins: bool, batches: bool = False) -> FeatureFile:
    """Reads the headers of a file, and of its untrained twins."""
    beside = _twins_beside(path) if with_twins else []
    twins = tuple(open_file(name, each, False, batches) for each in beside)
    with contextlib.ExitStack() as stack:
        option = f"--config.batches={shlex.quote(name)} (or several, between commas)"
        contents = open_contents(path, stack, batches, option)
        shapes = [array.shape for array in contents.arrays.values()]
        widths = [shape[-1] for shape in shapes for _ in range(shape[1] if len(shape) > 2 else 1)]
        header = contents.ids, contents.num_rows, tuple(widths), contents.notes, contents.advice
    return FeatureFile(name, path, batches, twins, *header)


def _holds_features(path: Path) -> bool:
    """Whether a name stands for feature files, and not for a saved model or one on the Hub."""
    if path.is_dir():
        return not (path / "config.json").exists()
    return path.exists() or path.suffix.lower() in FORMATS


def require_column(name: str, samples: Samples, table: str, use: str) -> None:
    """Raises unless the table has the column. `use` is the setting or the model that names it."""
    require(table, f"{use} names the column {name!r}, but there is no table; pass --config.table.")
    if name not in samples.columns:
        remedy = suggest(name, samples.columns) or f"it has {', '.join(samples.columns)}."
        raise UserError(f"{use} names the column {name!r}, which {table} lacks; {remedy}")


def _column(
    name: str, asked: str, reads: tuple[str, ...], samples: Samples, table: str
) -> tuple[str, str]:
    """A model's column and its modality: the one `asked` for, or the only one that it can read."""
    kinds = {column: each.modality for column, each in samples.columns.items()}
    wants = " or ".join(reads)
    if asked:
        require_column(asked, samples, table, name)
        modality = "text" if kinds[asked] == "other" else kinds[asked]
        require(
            modality in reads,
            f"{name} reads {wants}, but the column {asked!r} of {table} holds {modality}.",
        )
        return asked, modality
    suitable = [column for column, kind in kinds.items() if kind in reads]
    held = ", ".join(f"{column} ({kind})" for column, kind in kinds.items())
    require(suitable, f"{name} reads {wants}, and {table} has no such column; it has {held}.")
    require(
        len(suitable) == 1,
        f"{name} could read the columns {' and '.join(suitable)} of {table}; choose one, as in "
        f"{name}@{suitable[0]}.",
    )
    return suitable[0], kinds[suitable[0]]


def resolve(name: str, samples: Samples, config: SurveyConfig) -> Source:
    """Finds out what a name stands for, or says in one line why it cannot be used."""
    table, batches = config.table, name in config.batches
    location, column = name, ""
    if "@" in name and not os.path.exists(name):
        location, _, column = name.rpartition("@")
    if _holds_features(Path(location)):
        require(not column, f"{location} holds features, and so reads no column; drop @{column}.")
        return open_file(name, Path(location), config.untrained, batches)
    require(not batches, f"batches names {name}, which is no feature file; leave it out.")
    require(table, f"{name} needs inputs to read; pass --config.table=FILE.")
    info = extraction.inspect_model(location, config.trust_remote_code)
    column, modality = _column(name, column, (*info.modalities, *info.refusals), samples, table)
    require(modality not in info.refusals, info.refusals.get(modality, ""))
    return Network(name, location, column, modality, info.revision, info.widths)
