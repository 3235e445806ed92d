"""What `compare` reads: two feature files and their row labels, checked before any work."""

import itertools
from typing import NamedTuple

import numpy as np
from etils import epath

from prh_jax import array_bytes
from prh_jax.analysis import alignment, mapping
from prh_jax.analysis.alignment import NULL_FIELDS, Null, Rows, Side
from prh_jax.errors import require
from prh_jax.io import row_ids
from prh_jax.io.features import feature_files
from prh_jax.io.features.feature_files import Features
from prh_jax.io.labels import row_labels
from prh_jax.io.labels.row_labels import RowLabels
from prh_jax.metrics import repeats
from prh_jax.studies.compare import sizes
from prh_jax.studies.compare.config import CompareConfig


class Inputs(NamedTuple):
    a: Side
    b: Side
    labels: RowLabels | None  # the targets to probe
    null: Null
    notes: list[str]
    fingerprint: str
    ids: np.ndarray  # of the rows, or else their numbers
    columns: dict[str, np.ndarray]  # every label of each row, by name


def read(config: CompareConfig) -> Inputs:
    pair = feature_files.read_pair(config.a, config.b, config.batches)
    labels = {
        name: row_labels.read_row_labels(
            getattr(config, name),
            pair[0],
            name,
            config.continuous if name == "labels" else ["none"],
        )
        for name in ("labels", *NULL_FIELDS)
        if getattr(config, name)
    }
    where, n = f"{pair[0].path} and {pair[1].path}", len(pair[0])
    require(
        config.analysis.k < n - 1,
        f"{where} have {n} paired rows: too few rows for analysis.k={config.analysis.k}; give "
        "more, or lower it.",
    )
    null, notes = _null(pair, labels, config)
    _check(pair, labels, null, config, where)
    a, b = _sides(pair, config)
    notes += [
        f"Left out {side.num_stored - len(side)} rows of {side.path}: no matching id."
        for side in pair
        if len(side) < side.num_stored
    ]
    notes += [note for side in pair for note in side.notes]
    notes += [note for given in labels.values() for note in given.notes]
    ids = next((side.ids for side in pair if side.ids is not None), np.arange(n))
    columns = _columns(labels)
    fingerprint = _fingerprint([a, b], labels, ids, columns)
    return Inputs(a, b, labels.get("labels"), null, notes, fingerprint, ids, columns)


def _columns(labels: dict[str, RowLabels]) -> dict[str, np.ndarray]:
    """Every column that can explain the agreement. Two files may have given theirs one name."""
    columns: dict[str, np.ndarray] = {}
    for role, given in labels.items():
        for name, values in given.columns.items():
            if values.dtype.kind == "f" or not row_ids.is_unique(values):
                is_taken = name in columns and not np.array_equal(columns[name], values)
                columns[f"{name} ({role})" if is_taken else name or role] = values
    return columns


def _null(
    pair: tuple[Features, Features], labels: dict[str, RowLabels], config: CompareConfig
) -> tuple[Null, list[str]]:
    given: dict[str, Rows] = {name: labels[name].joint for name in NULL_FIELDS if name in labels}
    sources = (getattr(config, name) for name in given)
    null = Null.checked(len(pair[0]), given, sources, config.analysis)
    return null.with_repeats({str(x.path): repeats.find([*x.layers.values()]) for x in pair})


def _check(
    pair: tuple[Features, Features],
    labels: dict[str, RowLabels],
    null: Null,
    config: CompareConfig,
    where: str,
) -> None:
    """Refuses a job that would not fit in memory, or has fewer independent rows than folds."""
    n = len(pair[0])
    widths_a, widths_b = ([x.shape[1] for x in side.layers.values()] for side in pair)
    classes = (labels["labels"].codes.max(axis=0) + 1).tolist() if "labels" in labels else []
    block_sizes = np.bincount(null.units(n))
    block, units = block_sizes.max().item(), len(block_sizes)
    quantities = len(labels["labels"].quantities) if "labels" in labels else 0
    sizes.check(config, n, widths_a, widths_b, where, classes, block, quantities)
    chooses = len(widths_a) * len(widths_b) > 1
    mapping.require_rows(config.map_kinds, null.units(n), chooses, config.seed)
    require(
        not ("labels" in labels or config.map_kinds) or config.num_folds <= units,
        f"num_folds={config.num_folds} exceeds the {units} rows or blocks of {where}; lower it.",
    )


def _sides(pair: tuple[Features, Features], config: CompareConfig) -> list[Side]:
    """The preprocessed features, named after their files."""
    names = [epath.Path(side.path).name for side in pair]
    names = names if names[0] != names[1] else [f"a: {names[0]}", f"b: {names[1]}"]
    return [
        Side(
            name,
            "trained",
            config.seed,
            alignment.preprocessed(side.layers, config.preprocess, side.path),
        )
        for name, side in zip(names, pair, strict=True)
    ]


def _fingerprint(
    sides: list[Side], labels: dict[str, RowLabels], ids: np.ndarray, columns: dict[str, np.ndarray]
) -> str:
    """A digest of all that was read, so that stages are computed again when a file changes."""
    named = [each for side in sides for each in side.layers.items()]
    named += [(str(given.names), given.codes) for given in labels.values()]
    named += [("ids", ids), *columns.items()]
    return array_bytes.digest(*itertools.chain.from_iterable(named))
