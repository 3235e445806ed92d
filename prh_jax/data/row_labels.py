"""Labels, groups and blocks: a class for each row of the features, from an array or a table."""

import collections
import contextlib
import csv
import io
import re
import unicodedata
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from etils import epath

from prh_jax.data.feature_formats import open_arrays
from prh_jax.errors import UserError, require

if TYPE_CHECKING:
    from prh_jax.data.features import Features

_ARRAYS, _TABLES = (".npy", ".npz"), (".csv", ".tsv", ".txt")
_ID_NAMES = ("id", "ids")
_MISSING = ("", "nan", "NaN", "n/a", "N/A", "#N/A")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")

Columns = dict[str, np.ndarray]


class RowLabels(NamedTuple):
    """`codes` is [n, targets]; each column numbers its classes from 0, in order of appearance."""

    codes: np.ndarray
    names: tuple[str, ...]

    @property
    def joint(self) -> np.ndarray:
        """[n]: one code for each combination of the columns, as groups and blocks need."""
        return np.unique(self.codes, axis=0, return_inverse=True)[1].ravel()


def _as_text(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":
        return np.char.decode(values, errors="backslashreplace")
    if values.dtype.kind == "f":
        return np.array([np.format_float_positional(x, trim="-") for x in values], str)
    return np.asarray(values, str)


def as_ids(values: np.ndarray, where: str) -> np.ndarray:
    """Returns ids as text, so that 7, 7.0 and "7" name the same row."""
    require(values.ndim == 1, f"{where} has shape {list(values.shape)}; give one id a row.")
    ids = _as_text(values)
    for value, count in collections.Counter(ids.tolist()).most_common(1):
        require(count == 1, f"{where} has the id {value!r} {count} times; make the ids unique.")
    return ids


def _numbered(name: str, columns: np.ndarray) -> Columns:
    if len(columns) == 1:
        return {name: columns[0]}
    return {f"{name}{i}": column for i, column in enumerate(columns)}


def _read_arrays(path: epath.Path) -> Columns:
    columns: Columns = {}
    with contextlib.ExitStack() as stack:
        for key, stored in open_arrays(path, stack).items():
            require(
                len(stored.shape) in (1, 2),
                f"{stored.where} has shape {list(stored.shape)}; save [rows] or [rows, targets].",
            )
            columns |= _numbered(key or path.stem, np.atleast_2d(stored.load().T))
    require(len(set(map(len, columns.values()))) < 2, f"{path} has arrays of unequal length.")
    return columns


def _clean(cell: str) -> str:
    # pandas writes 7 as 7.0 once a column has had a gap, and macOS splits accents from letters.
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", cell.strip()))


def _read_cells(path: epath.Path) -> np.ndarray:
    try:
        text = path.read_bytes().decode("utf-8-sig")
        # Spreadsheets write semicolons where the decimal mark is a comma.
        marks = ",;\t" if path.suffix.lower() == ".csv" else "\t"
        delimiter = max(marks, key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        lines = {line: list(map(_clean, row)) for line, row in enumerate(reader, 1)}
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(
            f"{path} is not a table in UTF-8 ({error}); save it as CSV UTF-8."
        ) from None
    rows = {line: row for line, row in lines.items() if any(row)}
    require(rows, f"{path} is empty; give one line for each row of the features.")
    first = min(rows)
    for line, row in rows.items():
        require(
            len(row) == len(rows[first]),
            f"{path} has {len(rows[first])} cells on line {first} and {len(row)} on line {line}; "
            "keep only the table, and quote a label that holds the separator.",
        )
    cells = np.array(list(rows.values()))
    return cells[:, (cells != "").any(axis=0)]


def _stands_out(column: np.ndarray) -> bool:
    """Whether a column's first cell is unlike all the others, as a header would be."""
    first, *rest = column.tolist()
    if all(map(_NUMBER.fullmatch, rest)):
        return not _NUMBER.fullmatch(first)
    return first not in rest and min(collections.Counter(rest).values()) > 1


def _read_table(path: epath.Path, num_rows: int) -> Columns:
    cells = _read_cells(path)
    names, body = cells[0].tolist(), cells[1:]
    keyed = any(name.lower() in _ID_NAMES for name in names)
    # The number of lines tells whether there is a header, unless a row is missing or extra: then
    # every label would silently move by one row.
    if not keyed and len(cells) == num_rows:
        require(
            not all(map(_stands_out, cells.T)),
            f"{path} starts with {names[0]!r}, which looks like a header, leaving {len(body)} rows "
            f"for {num_rows}; add the missing row, or a header if that is a label.",
        )
        return _numbered(path.stem, cells.T)
    is_data = all(column[0] in column[1:] or _NUMBER.fullmatch(column[0]) for column in cells.T)
    require(
        not is_data,
        f"{path} has {len(cells)} rows and no header, but the features have {num_rows}; give one "
        "line a row, and a header only in words.",
    )
    require(len(set(names)) == len(names), f"{path} repeats a column's name; rename one.")
    # pandas and R write their row numbers under an empty name.
    columns = zip(names, body.T, strict=True)
    return {name or path.stem: column for i, (name, column) in enumerate(columns) if name or i}


def _positions(path: epath.Path, ids: np.ndarray, features: "Features") -> list[int]:
    if features.ids is None:
        raise UserError(
            f"{path} has an id column but {features.path} has no ids; save an ids array there, "
            "or remove the column to pair rows by position."
        )
    position = {value: i for i, value in enumerate(as_ids(ids, str(path)).tolist())}
    absent = [value for value in features.ids.tolist() if value not in position]
    if absent:
        raise UserError(
            f"{path} lacks {len(absent)} of the ids in {features.path}, such as {absent[0]!r}; "
            "add their rows."
        )
    return [position[value] for value in features.ids.tolist()]


def _encode(values: np.ndarray, rows: np.ndarray, where: str) -> list[int]:
    text = _as_text(values[rows])
    missing = rows[np.isin(text, _MISSING)]
    if len(missing):
        raise UserError(f"{where} has no value in row {missing[0]}, counting from 0; fill it in.")
    classes = {value: code for code, value in enumerate(dict.fromkeys(text))}
    require(
        len(classes) < len(text),
        f"{where} differs in every row, so it holds no classes; remove it, or name it 'id'.",
    )
    return [classes[value] for value in text]


def read_row_labels(path: epath.PathLike, features: "Features") -> RowLabels:
    """Reads a class for each row of `features`: by an id column, or else in their file's order."""
    path = epath.Path(path)
    suffix, known = path.suffix.lower(), _ARRAYS + _TABLES
    require(path.exists(), f"{path} does not exist; check the path.")
    require(suffix in known, f"{path} is no file of labels; use {', '.join(known)}.")
    columns = _read_arrays(path) if suffix in _ARRAYS else _read_table(path, features.num_stored)
    id_names = [name for name in columns if name.lower() in _ID_NAMES]
    require(len(columns) > len(id_names), f"{path} holds no labels; add a column of them.")
    if id_names:
        rows = np.array(_positions(path, columns.pop(id_names[0]), features))
    else:
        rows, count = features.rows, len(next(iter(columns.values())))
        require(
            count == features.num_stored,
            f"{path} has {count} rows but {features.path} has {features.num_stored}; give one for "
            "each, or add an id column.",
        )
    codes = [_encode(values, rows, f"{path}, column {name!r},") for name, values in columns.items()]
    return RowLabels(np.array(codes, np.int32).T, tuple(columns))
