"""What `compare` reads: two feature files and their row labels, checked before any work."""

import zlib
from typing import NamedTuple

import numpy as np
from etils import epath

from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Null, Rows, Side
from prh_jax.errors import require
from prh_jax.features import feature_files
from prh_jax.features.feature_files import Features, RowLabels
from prh_jax.studies.compare import sizes
from prh_jax.studies.compare.config import CompareConfig


class Inputs(NamedTuple):
    a: Side
    b: Side
    labels: RowLabels | None  # the targets to probe
    null: Null
    notes: list[str]
    fingerprint: str


def read(config: CompareConfig) -> Inputs:
    pair = feature_files.read_pair(config.a, config.b, config.batches)
    labels = {
        name: feature_files.read_row_labels(
            getattr(config, name),
            pair[0],
            name,
            config.continuous if name == "labels" else ["none"],
        )
        for name in ("labels", "groups", "blocks")
        if getattr(config, name)
    }
    null = _null(labels, len(pair[0]), config)
    _check(pair, labels, config)
    a, b = _sides(pair, config)
    notes = [
        f"Left out {side.num_stored - len(side)} rows of {side.path}: no matching id."
        for side in pair
        if len(side) < side.num_stored
    ]
    notes += [note for side in pair for note in side.notes]
    notes += [note for given in labels.values() for note in given.notes]
    return Inputs(a, b, labels.get("labels"), null, notes, _fingerprint([a, b], labels))


def _null(labels: dict[str, RowLabels], n: int, config: CompareConfig) -> Null:
    given: dict[str, Rows] = {x: labels[x].joint for x in ("groups", "blocks") if x in labels}
    return Null.checked(n, given, (getattr(config, name) for name in given), config.seed)


def _check(
    pair: tuple[Features, Features], labels: dict[str, RowLabels], config: CompareConfig
) -> None:
    where, n = f"{pair[0].path} and {pair[1].path}", len(pair[0])
    require(
        config.analysis.k < n - 1,
        f"{where} have {n} paired rows: too few rows for analysis.k={config.analysis.k}; give "
        "more, or lower it.",
    )
    widths_a, widths_b = ([x.shape[1] for x in side.layers.values()] for side in pair)
    classes = (labels["labels"].codes.max(axis=0) + 1).tolist() if "labels" in labels else []
    block = np.bincount(labels["blocks"].joint).max().item() if "blocks" in labels else 1
    quantities = len(labels["labels"].quantities) if "labels" in labels else 0
    sizes.check(config, n, widths_a, widths_b, where, classes, block, quantities)
    units = len(np.unique(labels["blocks"].joint)) if "blocks" in labels else n
    require(
        not ("labels" in labels or config.map_kinds) or config.num_folds <= units,
        f"num_folds={config.num_folds} exceeds the {units} rows or blocks of {where}; lower it.",
    )


def _sides(pair: tuple[Features, Features], config: CompareConfig) -> list[Side]:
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


def _fingerprint(sides: list[Side], labels: dict[str, RowLabels]) -> str:
    arrays = [*(each for side in sides for each in side.layers.items())]
    arrays += [(str(given.names), given.codes) for given in labels.values()]
    arrays += [(x.name, x.values) for given in labels.values() for x in given.quantities]
    summary = [(name, x.shape, zlib.crc32(np.ascontiguousarray(x).data)) for name, x in arrays]
    return f"{zlib.crc32(str(summary).encode()):08x}"
