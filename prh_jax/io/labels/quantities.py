"""Which columns of a label file are quantities, such as an age, and not classes."""

from collections.abc import Sequence

import numpy as np

from prh_jax.errors import UserError, require
from prh_jax.io import row_ids
from prh_jax.io.labels.label_columns import Column
from prh_jax.io.tables.delimited import MISSING, number_advice, to_numbers

# If this share of the values occur once, a classifier would not have seen held-out rows' classes.
_UNIQUE_SHARE = 0.9
_MANY_CLASSES = 20


def _numbers(column: Column) -> np.ndarray:
    """The column as float64, with NaN for each value that is no finite number in float32."""
    values = column.values
    if values.dtype.kind not in "biuf":
        values = to_numbers(row_ids.as_text(values))
    values = np.asarray(values, np.float64)
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


def _is_measured(column: Column) -> bool:
    """Whether a column holds fractions that seldom repeat. Whole numbers may be class codes."""
    numbers = _numbers(column)
    numbers = numbers[~np.isnan(numbers)]  # A few gaps are refused later, by their lines.
    _, counts = np.unique(numbers, return_counts=True)
    fractions = 2 * len(numbers) > len(column.values) and bool((numbers % 1).any())
    return fractions and (counts == 1).sum() >= _UNIQUE_SHARE * len(numbers)


def _holds_ids(column: Column, ids: np.ndarray | None) -> bool:
    if column.is_index or row_ids.is_id_name(column.name):
        return True
    return ids is not None and bool((row_ids.find(ids, row_ids.as_text(column.values)) >= 0).all())


def choose(
    columns: list[Column], wanted: Sequence[str], ids: np.ndarray | None, where: str
) -> list[Column]:
    """The columns to probe as quantities. `wanted` is their names, or "auto", "all" or "none"."""
    names = [column.name for column in columns if not column.is_index]
    match list(wanted):
        case ["none"]:
            return []
        case ["auto"]:
            return [c for c in columns if _is_measured(c) and not _holds_ids(c, ids)]
        case ["all"]:
            found = [c for c in columns if np.isfinite(_numbers(c)).mean() > 0.5]
            found = [c for c in found if not _holds_ids(c, ids)]
            require(found, f"{where} has no column of numbers for continuous=all; leave it out.")
            return found
    for name in wanted:
        require(
            name in names,
            f"{where} has no column {name!r}; set continuous to auto, all, none, or some of "
            f"{', '.join(map(repr, names[:10]))}.",
        )
    return [column for column in columns if column.name in wanted and not column.is_index]


def as_numbers(column: Column, rows: np.ndarray, lines: tuple[int, ...], where: str) -> Column:
    numbers = _numbers(column)[rows]
    if np.isnan(numbers).any():
        row = rows[np.isnan(numbers)].min()
        value = row_ids.as_text(column.values[row : row + 1]).item().strip()
        place = f"row {row}, counting from 0" + (f" (line {lines[row]})" if lines else "")
        if value in MISSING:
            raise UserError(f"{where} has no value in {place}; fill it in.")
        raise UserError(f"{where} has {value!r} in {place}{number_advice(value)}.")
    require(np.ptp(numbers) > 0, f"{where} is the same in every row, so there is nothing to probe.")
    return column._replace(values=numbers)


def doubts(column: Column, where: str) -> list[str]:
    """A note for a column of classes that could as well be a quantity."""
    numbers = _numbers(column)
    count = len(np.unique(numbers))
    if np.isnan(numbers).any() or not (count > _MANY_CLASSES or (numbers % 1).any()):
        return []
    return [
        f"{where} was read as {count} classes; if it is a quantity, pass "
        f"--config.continuous={column.name}."
    ]
