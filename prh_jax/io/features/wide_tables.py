"""Reads a table with a column for each feature as one layer, and sets its other columns aside."""

import collections
import dataclasses
import re
from collections.abc import Iterable

import numpy as np

from prh_jax.errors import UserError, require
from prh_jax.io.arrays.stored_arrays import Arrays, in_memory
from prh_jax.io.row_ids import counts_rows, is_id_name, is_unique, names_ids
from prh_jax.io.tables.delimited import MISSING, is_unnamed, number_advice, to_numbers

_LABELS = re.compile(r"(label|target|group|block)s?|class", re.I)
# Numbered labels and the levels of a pandas index, as `_stem` gives them.
_NUMBERED_LABELS = re.compile(r"(label|target|class|level)[\W_]*0", re.I)
_WORD = re.compile(r"[^\W\d_]")
# Names of columns that say where or when a row was recorded, such as frameTime or onset_ms.
_PLACE = (
    "time|stamp|date|frame|index|idx|start|end|stop|onset|offset|duration|row|sample|trial|step|"
    "epoch|fold|split|subject|participant|speaker|session|run"
)
_BOOKKEEPING = re.compile(
    rf"(({_PLACE})[\W_]*)+((in[\W_]*)?(m?s|secs?|seconds|no|nr|num|number)\W*)?|t", re.I
)
# Numbered names of an embedding's dimensions, such as f0 or dim_0, as `_stem` gives them.
_UNITS = re.compile(
    r"([efhuvxz]|col(umn)?|field|pc|pixel|.*(dim|emb|feat|hidden|latent|layer|neuron|unit).*)?"
    r"[\W_]*0\W*",
    re.I,
)
_SUMMARY = re.compile(
    r"\W*((grand|sub|column)\W?)?(total|sum|mean|average|avg|median|std|stdev|sd|min|max|count)s?\W*",
    re.I,
)
# Trends are trusted from this many rows: chance sorts 12 values once in 200 million columns.
_FEWEST_IN_ORDER = 12


def _is_text(values: np.ndarray, where: str) -> bool:
    """Whether a column is mostly words. One of numbers with a few bad cells is not."""
    if values.dtype.kind != "U":
        return False
    sample = [value.strip() for value in values[:100].tolist() if value.strip() not in MISSING]
    require(
        not any(re.match(r"(tensor\(|array\()?\[\s*-?\d", value) for value in sample[:1]),
        f"{where} holds lists written out as text, which may have lost digits; give each feature "
        "a column, or save the table with to_parquet.",
    )
    numbers = to_numbers(sample)
    words = sum(bool(_WORD.search(x)) and np.isnan(y) for x, y in zip(sample, numbers, strict=True))
    return 2 * words > len(sample)


def _numbers(values: np.ndarray, where: str) -> np.ndarray:
    is_text = values.dtype.kind == "U"
    numbers = to_numbers(values) if is_text else values
    for row in np.flatnonzero(np.isnan(numbers))[:1]:
        place = f"in row {row}, counting from 0"
        require(is_text, f"{where} has no value {place}; fill it in, or remove the row.")
        cell = values.item(row)
        raise UserError(f"{where} has {cell!r} {place}{number_advice(cell)}, or remove the row.")
    return numbers


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu"


def _looks_like_time(values: np.ndarray) -> bool:
    """Whether a column always rises, or mostly by one step, as a time does within each clip."""
    if values.dtype.kind not in "iuf" or len(values) < _FEWEST_IN_ORDER:
        return False
    with np.errstate(invalid="ignore"):
        steps = np.diff(values.astype(float))
        usual = np.median(steps)
        return bool((steps > 0).all() or np.mean(np.abs(steps - usual) < usual / 100) > 0.75)


def _stem(name: str) -> str:
    """A name with each number replaced by 0, so that f1 and f27 count as one series."""
    return re.sub(r"\d+", "0", name)


def _check_last_name(columns: Iterable[np.ndarray], where: str) -> None:
    """Refuses a last row named like "Total": that one outlier makes any two tables look alike."""
    for column in (x for x in columns if x.dtype.kind == "U"):
        name = column.item(-1)
        require(
            not _SUMMARY.fullmatch(name) or (column[:-1] == name).any(),
            f"{where} ends with the row {name!r}, which may sum up the others; delete it, or move "
            "it up if it is a sample.",
        )


def _check_no_total(features: np.ndarray, where: str) -> None:
    """Refuses a first or last row that is the sum of the others, whatever it is named."""
    if len(features) < _FEWEST_IN_ORDER or not np.isfinite(features).all():
        return
    total = features.sum(axis=0, dtype=float)
    for row, end in ((features[0], "first"), (features[-1], "last")):
        require(
            np.abs(total - 2.0 * row).max() >= np.abs(1.0 * row).max() / 1000,
            f"The {end} row of {where} is the sum of the others; delete it.",
        )


def gather(columns: Arrays, where: str) -> Arrays:
    """Stacks the feature columns under the key (). The ids go under "ids", the rest by name.

    A time or a counter that was taken for a feature would make unrelated tables look alike, so such
    columns are set aside. docs/compare.md lists the rules.
    """
    stored = {str(key[0]): column for key, column in columns.items() if len(column.shape) == 1}
    others = {key: column for key, column in columns.items() if len(column.shape) > 1}
    values = {name: column.load() for name, column in stored.items()}
    _check_last_name(values.values(), where)
    stems = collections.Counter(_stem(name) for name in values if not stored[name].is_metadata)
    series = next((stem for stem, count in stems.items() if 2 * count > stems.total()), None)
    fractional = 2 * sum(x.dtype.kind == "f" for x in values.values()) > len(values)
    has_ids = any(map(is_id_name, values))
    times = {name for name, x in values.items() if _looks_like_time(x)}
    times = times if 2 * len(times) <= len(values) else set()
    features: list[np.ndarray] = []
    for position, (name, x) in enumerate(values.items()):
        described = stored[name].where
        has_own_name = stems[_stem(name)] == 1
        # A lone name among numbered ones, such as `subject` beside f0, f1, f2...
        stands_out = has_own_name and series is not None and stems[series] > 1
        may_be_ids = position == 0 and not has_ids and is_unique(x)
        is_label = _LABELS.fullmatch(name) or (
            _NUMBERED_LABELS.fullmatch(_stem(name)) and series not in (None, _stem(name))
        )
        if is_id_name(name) or is_label or stored[name].is_metadata:
            others[name,] = stored[name]
        elif _is_text(x, described):
            others["ids" if may_be_ids else name,] = stored[name]
        elif may_be_ids and _is_whole(x) and names_ids(name):
            others["ids",] = stored[name]
        elif is_unnamed(name) or (may_be_ids and _is_whole(x) and (fractional or stands_out)):
            require(
                has_ids or counts_rows(x.astype(str).tolist()),
                f"{described} may hold ids, old row numbers or a feature; name it 'id' "
                "(index_label='id' in pandas), remove it (index=False), or give it a later place.",
            )
            if not is_unnamed(name):  # It may be the other side's ids.
                others[name,] = dataclasses.replace(stored[name], is_metadata=True)
        elif (
            (stands_out and (_is_whole(x) or _UNITS.fullmatch(series or "")))
            or (has_own_name and (names_ids(name) or _BOOKKEEPING.fullmatch(name)))
            or (name in times and (has_own_name or name.isdecimal()))
        ):
            others[name,] = stored[name]
        else:
            features.append(_numbers(x, described))
    require(features, f"{where} has no column of features; give each feature a column of numbers.")
    layer = np.stack(features, axis=1)
    _check_no_total(layer, where)
    return {(): in_memory(where, layer), **others}
