"""Tidy tables as CSV files in which users' text stays text."""

import csv
import functools
import io
from collections.abc import Callable

import pandas as pd
from etils import epath

Tables = dict[str, pd.DataFrame]

# A spreadsheet runs a cell that starts with one of these as a formula. A leading apostrophe stops
# that; text that starts with an apostrophe gets a second, so that reading can undo it.
_ESCAPED = ("=", "+", "-", "@", "\t", "\r", "'")
# These columns hold users' names, so "007" and "1e3" must not be read back as numbers.
_TEXT_COLUMNS = (
    *("model", "model_a", "model_b", "reference", "point", "point_a", "point_b"),
    *("target", "clip", "features", "id", "query", "text", "column", "revision"),
    *("location", "stamp", "label", "cause", "marked_by"),
)


def _escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_ESCAPED) else cell


def _unescape(cell: object) -> object:
    return cell.removeprefix("'") if isinstance(cell, str) else cell


def _map_text(table: pd.DataFrame, change: Callable[[object], object]) -> pd.DataFrame:
    """Applies `change` to every text cell and to the header, where users' names appear too."""
    table = table.copy()
    for name in table:
        if not pd.api.types.is_numeric_dtype(table[name]):
            table[name] = table[name].map(change)
    return table.rename(columns=change)


def dumps(table: pd.DataFrame) -> str:
    write = functools.partial(_map_text(table, _escape).to_csv, index=False, lineterminator="\n")
    # pandas does not quote a carriage return, which would be read back as the end of a row.
    return write(quoting=csv.QUOTE_ALL) if "\r" in (text := write()) else text


def loads(text: str) -> pd.DataFrame:
    table = pd.read_csv(
        io.StringIO(text),
        keep_default_na=False,
        na_values=[""],
        dtype=dict.fromkeys(_TEXT_COLUMNS, str),
    )
    return _map_text(table, _unescape)


def read(path: epath.PathLike) -> pd.DataFrame:
    return loads(epath.Path(path).read_bytes().decode())


def concat(parts: list[Tables]) -> Tables:
    """Joins the tables of the same name."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: pd.concat([part[name] for part in parts if name in part], ignore_index=True)
        for name in names
    }
