"""Parses delimited text into a grid of cells, for features, labels, samples and scores."""

import csv
import io
import re
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import pandas as pd
from etils import epath
from numpy.typing import ArrayLike

from prh_jax.errors import UserError, require

# How pandas, NumPy, R and spreadsheets write a missing value. `MARKERS` can mean nothing else, but
# the rest of `MISSING` may be a real word or id.
MARKERS = {"", "<NA>", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
MISSING = MARKERS | {"NA", "nan", "NaN", "n/a", "N/A", "NaT"}
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)

# The separator and the decimal mark are chosen from this many lines.
_SAMPLE = 100
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
_QUOTED = re.compile(r'(?:"[^"]*")+')
# A cell as np.savetxt and R's write.table write it between spaces. Spaces in prose must not split.
_VALUE = rf'({NUMBER.pattern}|"[^"]*"|nan|-?inf|NA|TRUE|FALSE)'
_UNNAMED = re.compile(r"(unnamed: \d+(\.\d+)?|__index_level_\d+__)?", re.I)


class Grid(NamedTuple):
    """A file's cells as strings, [rows, columns]. The first row may be a header.

    Attributes:
      lines: the number of each row's first line.
      empty_lines: the numbers of the blank lines below the first row.
    """

    cells: np.ndarray
    lines: np.ndarray
    empty_lines: tuple[int, ...]
    separator: str

    def under_header(self, where: str) -> "Grid":
        """The grid without its header, which must name the columns, and without repeats of it."""
        header = self.cells[0]
        names = [name for name in map(str.strip, header) if name]
        require(
            len(set(names)) == len(names) >= len(header) / 2,
            f"{where} starts with {','.join(header)!r:.80}, which does not name each column once; "
            "start the table with a header, and delete any title above it.",
        )
        # Tables that were joined end to end repeat their header.
        kept = (self.cells != header).any(axis=1) | (len(header) == 1)
        kept[0] = False
        require(kept.any(), f"{where} has no samples under its header; give a line for each.")
        return self._replace(cells=self.cells[kept], lines=self.lines[kept])


def is_unnamed(name: str) -> bool:
    """Whether a column's name is empty, or is one that pandas gives such a column: "Unnamed: 0"."""
    return bool(_UNNAMED.fullmatch(name))


def to_numbers(cells: ArrayLike) -> np.ndarray:
    """Text cells as numbers, with NaN for each cell that is not a plain number."""
    return pd.to_numeric(np.char.strip(np.asarray(cells, str)), errors="coerce")


def number_advice(cell: str) -> str:
    """The end of an error message about a cell that should have been a number."""
    doubt = ", whose comma may mark decimals or thousands" if _DECIMAL_COMMA.fullmatch(cell) else ""
    return f"{doubt}; write a finite number, such as 1234.5"


def _separator(lines: list[str], is_csv: bool, has_header: bool) -> str:
    """The character between cells. `csv.Sniffer` would split captions and decimal commas."""
    lines = [line.strip(" \r\n") for line in lines if line.strip()]
    if all(re.fullmatch(rf"{_VALUE}( +{_VALUE})+", line) for line in lines[1:] or lines):
        return " "
    # In a .txt with no header, a comma before a word belongs to the label: "tench, Tinca tinca".
    must_quote = is_csv or has_header
    bare = _QUOTED.sub("", "\n".join(lines))
    bare = bare if must_quote else re.sub(r"[,;] (?=[^\W\d])", "", bare)
    first, *rest = [line for line in bare.split("\n") if line] or [""]
    if "\t" in first:
        return "\t"
    # Semicolons come before commas, since spreadsheets write them where 1.5 is 1,5.
    marks = [x for x in ";,|" if x in first and (must_quote or all(x in line for line in rest))]
    if marks:
        return max(marks, key=lambda x: sum(line.count(x) == first.count(x) for line in rest))
    # The first line has no separator. If it is a title, splitting the other lines reveals that.
    marks = [x for x in "\t;" if len(rest) > 1 and all(x in line for line in rest)]
    return marks[0] if marks else "," if is_csv else "\t"


def _csv_rows(lines: list[str], separator: str, quoted: bool, where: str) -> dict[int, list[str]]:
    """Each row's cells, by the number of its first line."""
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows, line = {}, 1
    try:
        for row in reader:
            rows[line], line = row, reader.line_num + 1
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise UserError(
            f"{where} cannot be read from line {line} ({reason}); put a text that holds a quote "
            "between quotes, and double its own."
        ) from None
    return rows


def _split(lines: list[str], separator: str, where: str) -> dict[int, list[str]]:
    """Each row's cells by line number, with quotes read as CSV's or, in a raw TSV, as text.

    Common Voice's TSV files escape nothing. Read as CSV, a quote that opens one sentence and
    another that ends a later one would swallow the rows between.
    """
    filled = [line for line in lines if line.strip()]
    counts = {line.count(separator) for line in filled[1:]}
    is_even = len(counts) == 1 and min(counts) >= filled[0].count(separator)
    if not is_even or _QUOTED.fullmatch(filled[0].split(separator)[0].strip()):
        return _csv_rows(lines, separator, True, where)
    # Every line has a whole row's separators, so a quote that spans lines is suspect. Writers of
    # commas and semicolons escape their quotes, but those of tabs and bars often do not.
    cells = (cell.strip() for line in filled if '"' in line for cell in line.split(separator))
    is_unescaped = separator in "\t|" and any('"' in x and not _QUOTED.fullmatch(x) for x in cells)
    if is_unescaped and "\t" in filled[0]:
        return _csv_rows(lines, separator, False, where)
    try:
        rows = _csv_rows(lines, separator, True, where)
    except UserError:
        return _csv_rows(lines, separator, not is_unescaped, where)
    for start, end in zip(rows, [*list(rows)[1:], len(lines) + 1], strict=True):
        if sum(map(bool, map(str.strip, lines[start - 1 : end - 1]))) > (1 if is_unescaped else 2):
            raise UserError(
                f"{where} has a quote from line {start} to line {end - 1}, which may be one text "
                "or several rows; save it with every cell between quotes (quoting=1 in pandas)."
            )
    return rows


def _mark_r_missing(rows: dict[int, list[str]], lines: list[str], separator: str) -> None:
    """In a file that quotes all text, as R does, rewrites an unquoted NA as the marker "<NA>"."""
    top = next(iter(rows))
    if not _QUOTED.fullmatch(lines[top - 1].split(separator)[0].strip()):
        return
    for line, row in rows.items():
        if "NA" in row:
            bare = _QUOTED.sub("", lines[line - 1].strip("\r\n")).split(separator)
            if len(bare) == len(row):
                row[:] = ["<NA>" if x == "NA" else cell for x, cell in zip(bare, row, strict=True)]


def _as_cells(rows: dict[int, list[str]], is_prose: bool, where: str) -> np.ndarray:
    """The rows as a [rows, columns] array without its empty columns. Ragged rows are refused.

    `is_prose` if a space follows some separator: an extra cell then comes from a comma in an
    unquoted sentence, and is no row name.
    """
    (top, first), *others = rows.items()
    body = [row for _, row in others]
    if body and all(len(row) == len(first) + 1 for row in body):
        if not any(row[-1].strip() for row in body):
            first = [*first, ""]
        # R's write.table gives its column of row names no cell in the header.
        elif not is_prose and 1 < len(body) == len({row[0] for row in body}):
            first = first if any(map(NUMBER.fullmatch, first)) else ["", *first]
    for line, row in others:
        if len(row) != len(first):
            raise UserError(
                f"{where} has {len(first)} cells on line {top} and {len(row)} on line {line}; "
                "delete any title or comment, and quote a text that holds the separator."
            )
    cells = np.array([first, *body], object)
    return cells[:, [any(map(str.strip, column)) for column in cells.T]]


def _use_decimal_points(cells: np.ndarray) -> None:
    """Rewrites 1,5 as 1.5 in columns of numbers, unless the commas or points may group digits."""
    sample = cells[:_SAMPLE]
    grouped = [cell for cell in sample.flat if _THOUSANDS.fullmatch(cell)]
    commas = {cell for cell in sample.flat if _DECIMAL_COMMA.fullmatch(cell)}
    if not commas.difference(grouped) or any("." in cell for cell in grouped):
        return
    for column in cells.T:
        some = [x.strip().replace(",", ".") for x in column[:_SAMPLE] if x.strip() not in MISSING]
        if 2 * sum(map(bool, map(NUMBER.fullmatch, some))) >= len(some):
            column[:] = [x.replace(",", ".") if _DECIMAL_COMMA.fullmatch(x) else x for x in column]


def decode(content: bytes, where: str) -> list[str]:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="").readlines()
    except UnicodeDecodeError:
        raise UserError(f"{where} is not a table in UTF-8; save it as CSV UTF-8.") from None


def read_lines(path: epath.Path | Path, where: str) -> list[str]:
    return decode(path.read_bytes(), where)


def read(path: epath.Path | Path, where: str, has_header: bool = False) -> Grid:
    """Reads a table in UTF-8. `has_header` if its first line is known to name the columns."""
    return parse(read_lines(path, where), path.suffix, where, has_header)


def parse(lines: list[str], suffix: str, where: str, has_header: bool = False) -> Grid:
    """The grid of a table's lines. The file's `suffix` helps to choose the separator."""
    empty = f"{where} is empty; give one line for each row."
    require(any(map(str.strip, lines)), empty)
    # np.savetxt writes its header as a comment.
    if sum(line.startswith("# ") for line in lines) == 1 or has_header:
        lines = [lines[0].removeprefix("# "), *lines[1:]]
    sample = [line for line in lines if line.strip()][:_SAMPLE]
    separator = _separator(sample, suffix.lower() == ".csv", has_header)
    lines = [line.strip(" \r\n") + "\n" for line in lines] if separator == " " else lines
    parsed = _split(lines, separator, where)
    # In a table of one column, pandas writes a missing value as "".
    rows = {
        line: row
        for line, row in parsed.items()
        if any(map(str.strip, row)) or lines[line - 1].strip() == '""'
    }
    require(any(map(any, rows.values())), empty)
    _mark_r_missing(rows, lines, separator)
    is_prose = separator in ",;" and f"{separator} " in _QUOTED.sub("", "".join(sample))
    cells, top = _as_cells(rows, is_prose, where), min(rows)
    if separator != ",":
        _use_decimal_points(cells)
    empty_lines = tuple(line for line in parsed if line > top and line not in rows)
    return Grid(cells, np.array([*rows]), empty_lines, separator)
