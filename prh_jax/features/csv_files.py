"""The columns of a CSV file of features, as numbers or text."""

import contextlib
import pathlib

import numpy as np
import pandas as pd

from prh_jax.backend import memory
from prh_jax.errors import require
from prh_jax.features import delimited
from prh_jax.features.delimited import MISSING, NUMBER
from prh_jax.features.row_ids import is_id_name, normalise
from prh_jax.features.stored_arrays import Key, Stored, in_memory

# Each cell is a Python string until its column is converted.
_MEMORY_PER_BYTE = 12
_TRUTHS = {"true": 1, "false": 0}


def _has_header(cells: np.ndarray, where: str) -> bool:
    first, second = ([cell.strip() for cell in row] for row in cells[:2])
    above_numbers = [x for x, below in zip(first, second, strict=True) if NUMBER.fullmatch(below)]
    words = [x for x in above_numbers if not (NUMBER.fullmatch(x) or x in MISSING)]
    above_row_names = not first[0] and (second[0].isdecimal() or not NUMBER.fullmatch(second[0]))
    if above_row_names or any(map(is_id_name, first)) or 2 * len(words) >= len(above_numbers):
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


def _typed(column: np.ndarray) -> np.ndarray:
    """Numbers, with NaN for an empty cell, if every other cell is one."""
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
    names = list(map(normalise, grid.cells[0]))
    require(
        2 * sum(map(bool, names)) >= sum(map(bool, grid.cells[1])),
        f"{where} has mostly empty cells on line {grid.lines[0]}; delete any title above it.",
    )
    if _has_header(grid.cells, where):
        grid = grid.under_header()
    else:
        names = list(map(str, range(len(names))))
    arrays: dict[Key, Stored] = {}
    for position, (name, column) in enumerate(zip(names, grid.cells.T, strict=True)):
        name = name or f"Unnamed: {position}"
        require(
            (name,) not in arrays,
            f"{where} has two columns named {name!r}; rename one, or delete any title above them.",
        )
        # Ids stay as they are written, such as "007" and "NA".
        values = column.astype(str) if is_id_name(name) else _typed(column)
        arrays[name,] = in_memory(f"{where}, column {name!r},", values)
    return arrays
