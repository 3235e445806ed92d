"""Labels, groups and blocks: a class for each row of the features, from an array or a table."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from prh_jax.errors import UserError, require
from prh_jax.io import row_ids
from prh_jax.io.features.feature_files import Features
from prh_jax.io.labels import label_columns, quantities
from prh_jax.io.labels.label_columns import Column, Table
from prh_jax.io.tables.delimited import MARKERS, MISSING

# Real classes in some data sets, and missing values in others.
_PERHAPS_MISSING = ("None", "null", "NULL", "?", "-", ".", "inf", "-inf", "Inf", "Infinity")


class RowLabels(NamedTuple):
    """`codes` is [n, targets]; each column numbers its classes from 0, in order of appearance.

    `quantities` are the continuous targets, which have no column in `codes`.
    """

    codes: np.ndarray
    names: tuple[str, ...]
    notes: tuple[str, ...] = ()
    quantities: tuple[Column, ...] = ()
    classes: tuple[list[str], ...] = ()  # for each target, the name of each code

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Each row's class as text, or its quantity, by the column's name."""
        named = zip(self.names, self.classes, self.codes.T, strict=True)
        found = {name: np.array(classes)[codes] for name, classes, codes in named}
        return found | {column.name: column.values for column in self.quantities}

    @property
    def joint(self) -> np.ndarray:
        """[n]: one code for each combination of the columns, as groups and blocks need."""
        return np.unique(self.codes, axis=0, return_inverse=True)[1].ravel()


def _describe(column: Column, path: epath.Path) -> str:
    return f"{path}, column {column.name!r}," if column.name else f"{path}, in its unnamed column,"


def _names_rows(column: Column, ids: np.ndarray | None) -> bool:
    """Whether a column identifies rows. One in which no value repeats cannot hold classes."""
    if column.is_index or row_ids.is_id_name(column.name) or row_ids.is_unique(column.values):
        return True
    # An `image_id` with a repeat or two is a faulty key, to be refused, and no target.
    if ids is None or not row_ids.names_ids(column.name):
        return False
    distinct = np.unique(row_ids.as_text(column.values))
    found = row_ids.find(ids, distinct) >= 0
    return len(distinct) > 0.9 * len(column.values) and bool(found.mean() > 0.9)


def _normalised(column: Column) -> list[str]:
    return list(map(row_ids.normalise, row_ids.as_text(column.values).tolist()))


def _look_up(column: Column, features: Features, path: epath.Path) -> np.ndarray:
    if features.ids is None:
        raise UserError(
            f"{path} has an id column but {features.path} has no ids; save an ids array there, "
            "or remove the column to pair rows by position."
        )
    ids = row_ids.as_ids(column.values, _describe(column, path))
    rows = row_ids.find(features.ids, ids)
    absent = features.ids[rows < 0].tolist()
    if absent:
        raise UserError(
            f"{path} lacks {len(absent)} of the ids in {features.path}, such as {absent[0]!r} (its "
            f"own start with {ids.item(0)!r}); add their rows, or spell the ids alike."
        )
    return rows


def _id_column(keys: list[Column], features: Features, path: epath.Path) -> Column | None:
    """The column named `id`, or else the one of `keys` that holds the features' ids, or None."""
    named = [column for column in keys if row_ids.is_id_name(column.name)]
    if named or features.ids is None:
        return named[0] if named else None
    found = [
        (column, row_ids.find(features.ids, row_ids.as_text(column.values))) for column in keys
    ]
    # Row numbers come last, since they can equal the ids by chance.
    found.sort(key=lambda each: (row_ids.counts_rows(_normalised(each[0])), (each[1] < 0).sum()))
    for column, rows in found:
        values = _normalised(column)
        if not (row_ids.counts_rows(values) and len(values) == features.num_stored):
            # An index of words is meant as ids, even if it is spelled unlike the features'.
            if (rows >= 0).any() or (column.is_index and not all(map(str.isdecimal, values))):
                return column
        elif (rows >= 0).all():
            require(
                np.array_equal(rows, features.rows),
                f"{_describe(column, path)} may hold row numbers or the ids of {features.path}, "
                "which pair the rows differently; name it 'id' (index_label='id' in pandas), or "
                "remove it (index=False).",
            )
    return None


def _check_count(table: Table, features: Features, path: epath.Path) -> None:
    count, wanted = len(table.columns[0].values), features.num_stored
    if count == wanted:
        return
    if count < wanted <= count + len(table.empty_lines):
        line = table.empty_lines[0]
        raise UserError(
            f"{path} has no value in row {sum(each < line for each in table.lines)}, counting from "
            f"0 (line {line} is empty), which leaves {count} rows for {wanted}; fill it in."
        )
    if table.header and count == wanted - 1:
        raise UserError(
            f"{path} starts with {table.header!r}, which looks like a header, leaving {count} rows "
            f"for {wanted}; add the missing row, or a header if that is a label."
        )
    header = f" under the header {table.header!r}" if table.header else ""
    header = header or (" and no header" if table.lines else "")
    raise UserError(
        f"{path} has {count} rows{header} but {features.path} has {wanted}; give one for each, "
        "with no titles or totals, or add an id column."
    )


def _position_notes(keys: list[Column], features: Features, path: epath.Path) -> list[str]:
    """Checks that rows can pair by position, as no key holds the features' ids, and gives notes.

    Refuses a key that is neither row numbers nor the index, and an index of shuffled numbers.
    """
    notes = []
    for column in keys:
        values, where = _normalised(column), _describe(column, path)
        if row_ids.counts_rows(values):
            continue
        require(
            column.is_index,
            f"{where} differs in every row, so it holds no classes, and it does not hold ids of "
            f"{features.path}; remove it, save it there as 'ids', or name it in "
            "--config.continuous if it is a quantity to probe.",
        )
        require(
            not row_ids.counts_rows(sorted(values, key=lambda value: (len(value), value))),
            f"{where} holds row numbers out of order, so the features may follow the lines or the "
            "numbers; sort the table by it (sort_index), or remove it (index=False).",
        )
        notes.append(f"{where} holds no ids of {features.path}, so rows pair by position.")
    return notes


def _pair_rows(
    table: Table, keys: list[Column], features: Features, path: epath.Path
) -> tuple[np.ndarray, list[str]]:
    """The table's row for each row of the features, and notes. `keys` identify the rows."""
    id_column = _id_column(keys, features, path)
    if id_column is None:
        _check_count(table, features, path)
        return features.rows, _position_notes(keys, features, path)
    notes = [
        f"{_describe(column, path)} pairs the rows, as it holds the ids of {features.path}."
        if column is id_column
        else f"{_describe(column, path)} differs in every row, so it was left out."
        for column in keys
        if not column.is_index and not row_ids.is_id_name(column.name)
    ]
    return _look_up(id_column, features, path), notes


def _spelling_notes(classes: list[str], where: str) -> list[str]:
    """Notes on classes that may be missing values, or one class spelled twice: "Cat" and "cat"."""
    notes = [
        f"{where} has {value!r}, which was read as a class, not as a missing value."
        for value in classes
        if value in _PERHAPS_MISSING
    ]
    seen: dict[str, str] = {}
    for value in classes:
        folded = row_ids.normalise(unicodedata.normalize("NFKC", value)).casefold().rstrip(".")
        other = seen.setdefault(folded, value)
        if other != value:
            return [*notes, f"{where} has {other!r} and {value!r}, which were read as two classes."]
    return notes


def _encode(
    column: Column, rows: np.ndarray, lines: tuple[int, ...], where: str
) -> tuple[list[int], list[str]]:
    """The class code of each of `rows`, and the classes. A missing value is refused."""
    chosen = column._replace(values=column.values[rows])
    text = _normalised(chosen) if lines else row_ids.as_text(chosen.values).tolist()
    for row, value in sorted(zip(rows.tolist(), text, strict=True)):
        if value in MISSING:
            line = f" (line {lines[row]})" if lines else ""
            remedy = f", or rename {value!r} if it is a class" if value not in MARKERS else ""
            raise UserError(
                f"{where} has no value in row {row}, counting from 0{line}; fill it in{remedy}."
            )
    classes = {value: code for code, value in enumerate(dict.fromkeys(text))}
    require(
        len(classes) < len(text),
        f"{where} differs in every row, so it holds no classes; give classes, such as ranges, or "
        "name it in --config.continuous if it is a quantity to probe.",
    )
    return [classes[value] for value in text], list(classes)


def _targets(
    table: Table, features: Features, path: epath.Path, continuous: Sequence[str]
) -> RowLabels:
    """Sorts the columns into row ids, classes and quantities, and pairs them with `features`."""
    measured = quantities.choose(table.columns, continuous, features.ids, str(path))
    keys: list[Column] = []
    targets: list[Column] = []
    for column in table.columns:
        if not any(column is each for each in measured):
            (keys if _names_rows(column, features.ids) else targets).append(column)
    others = [c for c in keys if not c.is_index and not row_ids.is_id_name(c.name)]
    require(targets or others or measured, f"{path} holds no labels; add a column of them.")
    # With no column of classes, try the last one, so that `_encode` explains what is wrong with it.
    if not targets and not measured:
        targets = others[-1:]
        keys = [column for column in keys if column is not targets[0]]
    rows, notes = _pair_rows(table, keys, features, path)

    encoded = [_encode(column, rows, table.lines, _describe(column, path)) for column in targets]
    numbers = tuple(
        quantities.as_numbers(column, rows, table.lines, _describe(column, path))
        for column in measured
    )
    any_varies = measured or any(len(classes) > 1 for _, classes in encoded)
    kept = {}
    for column, (codes, classes) in zip(targets, encoded, strict=True):
        if any_varies and len(classes) == 1:
            notes.append(f"{_describe(column, path)} is the same in every row, so it was left out.")
        else:
            kept[column.name] = codes, classes
            notes += _spelling_notes(classes, _describe(column, path))
            if tuple(continuous) == ("auto",):
                notes += quantities.doubts(column, _describe(column, path))
    matrix = np.array([codes for codes, _ in kept.values()], np.int32).reshape(-1, len(rows)).T
    named = tuple(classes for _, classes in kept.values())
    return RowLabels(matrix, tuple(kept), (*table.notes, *notes), numbers, named)


def read_row_labels(
    path: epath.PathLike,
    features: Features,
    role: str = "labels",
    continuous: Sequence[str] = ("none",),
) -> RowLabels:
    """Reads a class for each row of `features`: by their ids, or else in their file's order.

    Args:
      path: a table, or a file of arrays.
      features: the rows to label.
      role: the array to take from a file that also holds features.
      continuous: the columns that are quantities and not classes, or "auto", "all" or "none".
    """
    path = epath.Path(path)
    table = label_columns.read(path, features, role)
    try:
        return _targets(table, features, path, continuous)
    except UserError as error:
        # The notes say how the header and the columns were read, which is often the cause.
        raise UserError(" ".join([str(error), *table.notes])) from None
