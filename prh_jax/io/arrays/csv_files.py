"""The columns of a CSV file of features, as numbers or text."""

import contextlib
import pathlib

import numpy as np
import pandas as pd

from prh_jax.backend import memory
from prh_jax.errors import require
from prh_jax.io.arrays.stored_arrays import Key, Stored, in_memory
from prh_jax.io.row_ids import is_id_name
from prh_jax.io.tables import delimited
from prh_jax.io.tables.delimited import MISSING, NUMBER

# Each cell is a Python string until its column is converted.
_MEMORY_PER_BYTE = 12
_TRUTHS = {"true": 1, "false": 0}


def _has_header(cells: np.ndarray, where: str) -> bool:
    first, second = ([cell.strip() for cell in row] for row in cells[:2])
    above_numbers = [x for x, y in zip(first, second, strict=True) if NUMBER.fullmatch(y)]
    words = [x for x in above_numbers if not (NUMBER.fullmatch(x) or x in MISSING)]
    above_row_names = not first[0] and (second[0].isdecimal() or not NUMBER.fullmatch(second[0]))
    mostly_words = 2 * len(words) >= sum(map(bool, above_numbers))
    if above_row_names or mostly_words or any(map(is_id_name, first)):
        return True
    # pandas calls columns without a name 0, 1, 2...
    numbers = [x for x in above_numbers if x not in words]
    if len(numbers) < 2 or numbers != [str(i) for i in range(len(numbers))]:
        return False
    require(
        len(numbers) > 4 or not all(x.isdecimal() for x in cells[:100].flat if x[:1].isdecimal()),
        f"{where} starts with {','.join(first)!r}, which may be a header or a row; name the "
        "columns, such as f0,f1.",
    )
    return True


def _typed(name: str, column: np.ndarray) -> np.ndarray:
    """Numbers, with NaN for an empty cell, if every other cell is one."""
    if is_id_name(name):  # Ids stay as they are written, such as "007" and "NA".
        return column.astype(str)
    if all(cell.lower() in _TRUTHS for cell in column):
        return np.array([_TRUTHS[cell.lower()] for cell in column], bool)
    with contextlib.suppress(ValueError):
        if (numbers := pd.to_numeric(column)).dtype.kind in "iuf":
            return numbers
    return column.astype(str)


def open_csv(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> dict[Key, Stored]:
    size = _MEMORY_PER_BYTE * path.stat().st_size
    memory.check(f"Reading {where}", size, "save fewer rows, or save it as .npy")
    grid = delimited.read(path, where)
    require(len(grid.cells) > 1, f"{where} has only one line of values; give one for each row.")
    names = list(map(str, range(grid.cells.shape[1])))
    if _has_header(grid.cells, where):
        names = [name.strip() or f"Unnamed: {i}" for i, name in enumerate(grid.cells[0])]
        grid = grid.under_header(where)
    return {
        (name,): in_memory(f"{where}, column {name!r},", _typed(name, column))
        for name, column in zip(names, grid.cells.T, strict=True)
    }
