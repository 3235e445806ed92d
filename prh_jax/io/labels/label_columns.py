"""Reads a file of labels, be it a text table or a file of arrays, as named columns."""

import contextlib
from typing import NamedTuple

import numpy as np
from etils import epath

from prh_jax.errors import require
from prh_jax.io.arrays.formats import FORMATS, format_of, open_arrays
from prh_jax.io.arrays.stored_arrays import (
    Arrays,
    Key,
    StoredArray,
    explaining_no_memory,
    last_name,
)
from prh_jax.io.features import batch_files
from prh_jax.io.features.contents import is_layer, open_features
from prh_jax.io.features.feature_files import Features
from prh_jax.io.row_ids import as_text, find, is_id_name, names_ids, normalise
from prh_jax.io.tables import delimited
from prh_jax.io.tables.delimited import MISSING, NUMBER, is_unnamed

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


class Column(NamedTuple):
    """A named column. `is_index` if pandas or R wrote it, with no name, to identify the rows."""

    name: str
    values: np.ndarray
    is_index: bool = False


class Table(NamedTuple):
    """Columns of one length. The other fields let a message point into a text file.

    Attributes:
      lines: each row's line number.
      header: the first line, if it was taken for the columns' names.
      empty_lines: the numbers of the blank lines below the first row.
    """

    columns: list[Column]
    notes: tuple[str, ...] = ()
    lines: tuple[int, ...] = ()
    header: str = ""
    empty_lines: tuple[int, ...] = ()


def _numbered(name: str, columns: np.ndarray) -> list[Column]:
    """Names the [columns, rows] of an array name0, name1..., or just `name` if there is one."""
    if len(columns) == 1:
        return [Column(name, columns[0])]
    return [Column(f"{name}{i}", column) for i, column in enumerate(columns)]


def _is_numbered(first: list[str]) -> bool:
    """Whether a line is 0, 1, 2..., as pandas names columns that were given no names."""
    return first == [str(i) for i in range(len(first))]


def _has_header(cells: np.ndarray, num_rows: int, ids: np.ndarray | None) -> bool:
    """Whether the first row is a header: its words do not occur again in their columns.

    The number of lines alone cannot tell: with one row missing, the header would become a label and
    every other label would move down a row.
    """
    others = (cells != cells[0]).any(axis=1)
    if cells.shape[1] > 1 and not others[1:].all() and others.sum() == num_rows:
        cells = np.vstack([cells[:1], cells[others]])  # tables joined end to end
    plain = [list(map(normalise, column)) for column in cells.T.tolist()]
    first = [column[0] for column in plain]
    recurs = [column[0] in column[1:] for column in plain]
    is_value = [
        again or cell in MISSING or bool(NUMBER.fullmatch(cell))
        for cell, again in zip(first, recurs, strict=True)
    ]
    names_rows = len(first) > 1 and is_unnamed(first[0])
    if names_rows or any(is_id_name(c) and not r for c, r in zip(first, recurs, strict=True)):
        return True
    if _is_numbered(cells[0].tolist()) and (len(cells) == num_rows + 1 or not any(recurs)):
        return True
    words = cells[0, np.logical_not(is_value)]
    if ids is not None and (find(words, ids) >= 0).any():
        return False
    return not all(is_value) and not (len(cells) == num_rows and any(recurs))


def _named(name: str, values: np.ndarray, position: int, path: epath.Path) -> Column:
    is_index = is_unnamed(name) and (position == 0 or bool(name) or len(set(values)) == len(values))
    return Column(name if name or is_index else path.stem, values, is_index)


def _check_one_column(cells: np.ndarray, path: epath.Path) -> list[str]:
    """In a .txt, "cat big" may be one label or two. Refuses if that matters, or gives a note."""
    if cells.shape[1] > 1 or path.suffix.lower() == ".csv":
        return []
    words = [label.split() for label in set(np.char.strip(cells[1:, 0]).tolist())]
    if len(set(map(len, words))) != 1 or len(words[0]) < 2:
        return []
    found = f"Each line of {path} holds a space, such as {cells.item(-1)!r}"
    # If one of the words alone determines the label, both readings give the same classes.
    require(
        any(len(set(column)) == len(words) for column in zip(*words, strict=True)),
        f"{found}, so it may be one label or several; save it as a comma-separated .csv.",
    )
    return [f"{found}, and was read as one label; separate columns by tabs."]


def _read_text(path: epath.Path, num_rows: int, ids: np.ndarray | None) -> Table:
    grid = delimited.read(path, str(path))
    cells, lines, empty = grid.cells.astype(str), tuple(grid.lines.tolist()), grid.empty_lines
    first, notes = ",".join(cells[0]), _check_one_column(cells, path)
    is_numbered = _is_numbered(cells[0].tolist())
    # Under pandas' header 0, one blank line leaves `num_rows` lines. That is a missing value, and
    # the header must not be read as the label that makes up the count.
    has_gap = is_numbered and len(cells) == num_rows and sum(e < lines[-1] for e in empty) == 1
    if not has_gap and not _has_header(cells, num_rows, ids):
        return Table(_numbered(path.stem, cells.T), tuple(notes), lines, "", empty)
    if is_numbered:  # `under_header` would drop each row of labels that equals this header.
        notes.append(
            f"Took the first line of {path}, {first!r}, for the header that pandas writes."
        )
        require(len(cells) > 1, f"{path} has only the line {first!r}; give one line for each row.")
        return Table(_numbered(path.stem, cells[1:].T), tuple(notes), lines[1:], first, empty)
    body = grid.under_header(str(path))
    named = enumerate(zip(map(normalise, cells[0]), body.cells.astype(str).T, strict=True))
    columns = [_named(name, values, i, path) for i, (name, values) in named]
    names = [column.name for column in columns if not column.is_index]
    require(
        len(set(names)) == len(names),
        f"{path} starts with {first!r:.80}, which leaves several columns unnamed; name each one, "
        "and delete any title above the header.",
    )
    return Table(columns, tuple(notes), tuple(body.lines.tolist()), first, empty)


def _has_fractions(array: StoredArray) -> bool:
    values = array.load()[:100]
    return values.dtype.kind in "fV" and bool((values.astype(float) % 1 > 0).any())


def _without_index(arrays: Arrays, features: Features) -> Arrays:
    """Drops a Parquet file's unnamed index, and refuses one that may be ids in another order."""
    index = {key: x for key, x in arrays.items() if last_name(key) and is_unnamed(last_name(key))}
    has_ids = any(is_id_name(last_name(key)) for key in arrays)
    if features.ids is not None and not has_ids:
        for array in index.values():
            rows = find(features.ids, as_text(array.load()))
            require(
                (rows < 0).any() or np.array_equal(rows, features.rows),
                f"{array.where} may hold old row numbers or the ids of {features.path}, which pair "
                "the rows differently; remove it (index=False), or name it 'id' (rename_axis).",
            )
    return {key: array for key, array in arrays.items() if key not in index}


def _is_key(key: Key, array: StoredArray, ids: np.ndarray | None) -> bool:
    """Whether an array may pair the rows: it is `id`, or is like `image_id` and holds `ids`."""
    if ids is not None and names_ids(last_name(key)) and len(array.shape) == 1:
        return bool((find(ids, as_text(array.load())) >= 0).all())
    return is_id_name(last_name(key))


def _without_features(
    arrays: Arrays, role: str, is_feature_file: bool, row_ids: np.ndarray | None
) -> Arrays:
    """The arrays that may be labels, from a file that may also hold features.

    Beside features, those are the ids and the array named `role`, or else all that are no layer. In
    a file of labels alone, a matrix of whole numbers is several targets and no layer.
    """
    layers = [key for key, array in arrays.items() if is_layer(key, array)]
    rest = {key: array for key, array in arrays.items() if key not in layers}
    ids = {key: array for key, array in rest.items() if _is_key(key, array, row_ids)}
    if len(rest) == len(ids) or not layers:
        return arrays
    if not is_feature_file and not any(_has_fractions(arrays[key]) for key in layers):
        return arrays
    named = {key: array for key, array in rest.items() if key[:1] == (role,)}
    return ids | named if named else rest


def _read_arrays(path: epath.Path, features: Features, role: str) -> Table:
    is_feature_file, num_rows = str(path) == features.path, features.num_stored
    columns: list[Column] = []
    open_file = open_features if is_feature_file and format_of(path).is_table else open_arrays
    with contextlib.ExitStack() as stack:
        found = open_file(path, stack)
        # A scalar beside the arrays, such as a count of classes, is no label.
        arrays = {key: array for key, array in found.items() if array.shape} or found
        arrays = _without_index(arrays, features)
        listed = {k: a for k, a in arrays.items() if any(isinstance(part, int) for part in k)}
        # The entries of a list are separate targets if each has all the rows, or else batches.
        if any(array.shape[:1] != (num_rows,) for array in listed.values()):
            arrays = {key: array for key, array in arrays.items() if key not in listed}
            arrays |= batch_files.join(listed, False, str(path))
        for key, stored in _without_features(arrays, role, is_feature_file, features.ids).items():
            values = stored.load()
            require(
                values.ndim in (1, 2) and values.size,
                f"{stored.where} has shape {list(values.shape)}; save [rows] or [rows, targets].",
            )
            if values.dtype.names:
                columns += [Column(name, values[name].ravel()) for name in values.dtype.names]
            else:
                values = values.astype(np.float32) if values.dtype.kind == "V" else values
                name = "/".join(map(str, key)) or path.stem
                columns += _numbered(name, np.atleast_2d(values.T))
    require(columns, f"{path} holds no labels; add an array of them.")
    for column in columns:
        require(
            len(column.values) == len(columns[0].values),
            f"{path} has arrays of unequal length: {len(columns[0].values)} in "
            f"{columns[0].name!r} and {len(column.values)} in {column.name!r}; keep only those "
            "with a value for each row.",
        )
    return Table(columns)


def read(path: epath.Path, features: Features, role: str) -> Table:
    """The columns of a file that labels `features`, which may have come from the same file."""
    suffix, known = path.suffix.lower(), dict.fromkeys((*FORMATS, *_TEXT_SUFFIXES))
    require(path.exists(), f"{path} does not exist; check the path.")
    require(suffix in known, f"{path} is no file of labels; use {', '.join(known)}.")
    with explaining_no_memory(str(path)):
        if suffix in _TEXT_SUFFIXES and str(path) != features.path:
            return _read_text(path, features.num_stored, features.ids)
        return _read_arrays(path, features, role)
