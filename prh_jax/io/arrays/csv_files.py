"""The columns of a CSV file of features, as numbers or text."""

import contextlib
import csv
import pathlib
import re
import warnings

import numpy as np
import pandas as pd

from prh_jax.backend import memory
from prh_jax.errors import UserError, require
from prh_jax.io.arrays.stored_arrays import Arrays, in_memory
from prh_jax.io.row_ids import is_id_name
from prh_jax.io.tables import delimited
from prh_jax.io.tables.delimited import MISSING, NUMBER

# Each cell is a Python string until its column is converted.
_MEMORY_PER_BYTE = 12
_TRUTHS = {"true": 1, "false": 0}
_HEAD_LINES = 200
# A text cell that pandas and `delimited` cannot read differently.
_SIMPLE_TEXT = re.compile(r'("?)([^",]+)\1')


def _has_header(cells: np.ndarray, where: str) -> bool:
    """Whether the first row names the columns, judged by what stands above each number."""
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
    """A column of text cells as booleans or numbers (NaN if empty) if all are such, or as text."""
    if is_id_name(name):  # Ids stay as they are written, such as "007" and "NA".
        return column.astype(str)
    if all(cell.lower() in _TRUTHS for cell in column):
        return np.array([_TRUTHS[cell.lower()] for cell in column], bool)
    with contextlib.suppress(ValueError):
        if (numbers := pd.to_numeric(column)).dtype.kind in "iuf":
            return numbers
    return column.astype(str)


def _names_and_body(grid: delimited.Grid, where: str) -> tuple[list[str], delimited.Grid]:
    require(len(grid.cells) > 1, f"{where} has only one line of values; give one for each row.")
    if not _has_header(grid.cells, where):
        return list(map(str, range(grid.cells.shape[1]))), grid
    names = [name.strip() or f"Unnamed: {i}" for i, name in enumerate(grid.cells[0])]
    return names, grid.under_header(where)


def _read_regular(path: pathlib.Path, lines: list[str]) -> dict[str, np.ndarray] | None:
    """The columns by pandas' C parser, or None unless the whole table is like its first lines.

    `delimited` makes a Python string of every number, which is several times as slow. It reads
    what this declines, such as a text with a comma, and words the error for a faulty table.
    """
    try:
        head = delimited.parse(lines[:_HEAD_LINES], path.suffix, "")
        names, body = _names_and_body(head, "")
        kinds = [_typed(*each).dtype.kind for each in zip(names, body.cells.T, strict=True)]
        texts = {i: object for i, kind in enumerate(kinds) if kind not in "iuf"}
        skipped = body.lines[0] - 1
        has_commas = head.separator != "," and "," in lines[skipped]
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            table = pd.read_csv(
                path,
                sep=head.separator,
                decimal="," if has_commas else ".",
                header=None,
                skiprows=skipped,
                dtype=texts,
                na_filter=False,
                quoting=csv.QUOTE_NONE,
                skipinitialspace=True,
            )
    except (UserError, pd.errors.ParserError):
        return None
    repeats_header = skipped and lines.count(lines[head.lines[0] - 1]) > 1
    if repeats_header or table.shape != (sum(not x.isspace() for x in lines[skipped:]), len(names)):
        return None
    columns = {name: table[i].to_numpy() for i, name in enumerate(names)}
    for i, name in enumerate(names):
        if i in texts:
            cells = [match[2] for match in map(_SIMPLE_TEXT.fullmatch, columns[name]) if match]
            if len(cells) < len(table) or not MISSING.isdisjoint(cells):
                return None
            columns[name] = _typed(name, np.array(cells, object))
        elif columns[name].dtype.kind not in "iuf":
            return None
    return columns


def open_csv(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> Arrays:
    size = _MEMORY_PER_BYTE * path.stat().st_size
    memory.check(f"Reading {where}", size, "save fewer rows, or save it as .npy")
    lines = delimited.read_lines(path, where)
    columns = _read_regular(path, lines) if len(lines) > _HEAD_LINES else None
    if columns is None:
        names, body = _names_and_body(delimited.parse(lines, path.suffix, where), where)
        columns = {name: _typed(name, x) for name, x in zip(names, body.cells.T, strict=True)}
    return {(name,): in_memory(f"{where}, column {name!r},", x) for name, x in columns.items()}
