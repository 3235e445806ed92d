"""A table of paired texts, photos, sounds and clips, read as samples."""

import ast
import contextlib
import dataclasses
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prh_jax.errors import UserError, require
from prh_jax.io.media import KINDS, modality_of_file
from prh_jax.io.row_ids import is_id_name, normalise
from prh_jax.io.tables import table_files
from prh_jax.io.tables.cells import Cells, clean
from prh_jax.io.tables.delimited import MARKERS, MISSING

_TEXT_NAME = re.compile(r"(caption|text|sentence|transcript|transcription|description)s?", re.I)
# A number, a date, an address, or a code such as spk_07.
_CODE = re.compile(r"[-+\d\s.,:/%TZeE]*\d[-+\d\s.,:/%TZeE]*|[!-~]*\d[!-~]*|\w+://\S+")
# A list as JSON, Python, NumPy (with no commas), R or PostgreSQL writes one.
_ITEM = r"""\"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_LIST = re.compile(
    rf"""(?:[\[{{]|c\(|\((?=.*["'],))\s*(?:(?:{_ITEM}|null|None|nan|NA)[\s,]*)*[\])}}]"""
)
# A list that was cut short or holds other things, or a record.
_NESTED = re.compile(rf"""[\[{{]+\s*(?:{_ITEM})\s*[,:]\s*["'\[{{\d]|\[\s*[\[{{]\s*["']""")

# The texts or file names that one row, or one sample, has in one column.
Entries = tuple[str, ...]


class Column(NamedTuple):
    """One column, with an entry for each sample.

    Attributes:
      modality: "text", "image", "audio", "video", or "other" for numbers, ids, codes and labels.
      values: a tuple of texts, a file's path, or a string. An empty cell gives () or None.
      cells: each sample's entries as written, up to `texts_per_sample` of them.
    """

    modality: str
    values: tuple[Any, ...]
    cells: tuple[tuple[str, ...], ...]


@dataclasses.dataclass(frozen=True)
class Samples:
    """Samples in the order in which the table first has them. `ids` are unique.

    `scratch` keeps alive the temporary folder of the media that were embedded in the table.
    """

    ids: tuple[str, ...]
    columns: dict[str, Column]
    notes: tuple[str, ...] = ()
    scratch: object = dataclasses.field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.ids)

    def texts(self, name: str) -> tuple[tuple[str, ...], ...]:
        """Any column as a text model reads it: up to `texts_per_sample` strings for each sample."""
        return self.columns[name].cells

    def take(self, rows: Iterable[int]) -> "Samples":
        """The samples at these positions."""
        chosen = list(rows)

        def pick(values: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(values[row] for row in chosen)

        columns = {
            name: Column(column.modality, pick(column.values), pick(column.cells))
            for name, column in self.columns.items()
        }
        return dataclasses.replace(self, ids=pick(self.ids), columns=columns)


def _item(literal: str) -> str:
    """One quoted text of a list, unescaped. Only JSON joins the two escapes of an emoji."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return clean(parse(literal))
    return clean(literal[1:-1])


def _entries(cell: str) -> Entries:
    """A cell's text, or each text of a list that was written out in it."""
    found = map(_item, re.findall(_ITEM, cell)) if _LIST.fullmatch(cell) else (cell,)
    return tuple(x.replace("\N{NO-BREAK SPACE}", " ") for x in found if x not in MARKERS)


def _mostly(test: Callable[[str], Any], cells: list[str]) -> bool:
    return 2 * sum(map(bool, map(test, cells))) > len(cells)


def _is_code(cell: str) -> bool:
    return bool(_CODE.fullmatch(cell[:200]))


def _is_phrase(cell: str) -> bool:
    """Chinese, Japanese and Thai put no spaces between their words."""
    return len(cell.split(maxsplit=1)) > 1 or any(
        unicodedata.category(letter) == "Lo" for letter in cell[:8]
    )


def _kind(name: str, cells: list[str]) -> str:
    """A modality, or "words" for single words, which may be a model's inputs or only labels."""
    present = [cell for cell in cells if cell not in MISSING]
    present = present[:: len(present) // 1000 + 1]
    files = [modality_of_file(cell) for cell in present if "://" not in cell]
    for modality in KINDS:
        if 2 * files.count(modality) > len(present):
            return modality
    if _TEXT_NAME.fullmatch(name):
        return "text"
    if (
        is_id_name(name)
        or not present
        or _mostly(_is_code, present)
        or _mostly(_NESTED.match, present)
    ):
        return "other"
    return "text" if _mostly(_is_phrase, present) else "words"


def _modalities(columns: dict[str, list[str]], known: dict[str, str]) -> dict[str, str]:
    """Each column's modality. Single words are labels beside sentences, and otherwise texts."""
    kinds = {name: known.get(name) or _kind(name, cells) for name, cells in columns.items()}
    # Beside embedded photos, a column of their files' names only names them.
    kinds |= {
        x: "other" for x in kinds if x not in known and kinds[x] in {*KINDS} & {*known.values()}
    }
    words = "other" if "text" in kinds.values() else "text"
    return {name: words if kind == "words" else kind for name, kind in kinds.items()}


def _locate(folder: Path, name: str) -> Path:
    """The path of a file that the table names, whose accents may be stored decomposed by macOS."""
    path = Path(os.path.normpath(folder / os.path.expanduser(name)))
    if not name.isascii() and not os.path.exists(path):
        split = folder / unicodedata.normalize("NFD", name)
        return split if os.path.exists(split) else path
    return path


def _group(files: list[list[str]], count: int) -> list[list[int]]:
    """The rows of each sample. A row joins the first sample that has one of its files."""
    samples: list[list[int]] = []
    owner: dict[tuple[int, str], int] = {}
    for row in range(count):
        keys = [(i, os.path.normpath(names[row])) for i, names in enumerate(files) if names[row]]
        sample = min((owner[key] for key in keys if key in owner), default=len(samples))
        if sample == len(samples):
            samples.append([])
        samples[sample].append(row)
        for key in keys:
            owner.setdefault(key, sample)
    return samples


def _ids(
    names: list[str] | None, files: list[list[str]], samples: list[list[int]]
) -> tuple[str, ...]:
    """Each sample's id: from the id column `names`, or else its file, or else its row number."""
    sources = files if names is None else [list(map(normalise, names))]
    return tuple(
        next(
            (source[row] for source in sources for row in rows if source[row]),
            str(rows[0]) if names is None else "",
        )
        for rows in samples
    )


def _check_ids(ids: tuple[str, ...], lines: list[int], table: Cells) -> None:
    unit, path = table.unit, table.name
    seen: dict[str, int] = {}
    for name, line in zip(ids, lines, strict=True):
        require(name, f"{unit} {line} of {path} has no id; give every row one.")
        if seen.setdefault(name, line) != line:
            raise UserError(
                f"{unit}s {seen[name]} and {line} of {path} have the id {name!r} and share no "
                "file; make the ids unique."
            )


def _tidied(modality: str, rows: list[Entries]) -> list[Entries]:
    """A column's entries without missing values, with / in paths, and a list of labels joined."""
    if modality in KINDS:
        return [tuple(x.replace("\\", "/") for x in row if x not in MISSING) for row in rows]
    if modality == "other":  # As a label, a list is one class.
        return [(", ".join(row),) if row else () for row in rows]
    # Among sentences, "nan" is a missing value that was printed. Among words, it may be a word.
    if _mostly(_is_phrase, [row[0] for row in rows if row][:1000]):
        return [tuple(x for x in row if x not in MISSING or x == "NA") for row in rows]
    return rows


def _check_lists(name: str, table: Cells) -> None:
    """Refuses a nested or cut-off list in a text column: a model would read its brackets."""
    for cell, line in zip(table.columns[name], table.lines, strict=True):
        if _NESTED.match(cell) and not _LIST.fullmatch(cell):
            raise UserError(
                f"{table.unit} {line} of {table.name} has {cell!r:.60} for {name}, which is "
                "neither a text nor a list of quoted texts; give each text a row of its own."
            )


def _column(
    modality: str, entries: list[Entries], most: int, folder: Path, embedded: dict[str, Path]
) -> Column:
    kept = tuple(each[:most] for each in entries)
    if modality == "text":
        return Column(modality, kept, kept)
    first = [each[0] if each else None for each in kept]
    if modality == "other":
        return Column(modality, tuple(first), kept)
    paths = (name and (embedded.get(name) or _locate(folder, name)) for name in first)
    return Column(modality, tuple(paths), kept)


def _notes(name: str, modality: str, entries: list[Entries], most: int) -> list[str]:
    if modality == "text":
        more = sum(len(each) > most for each in entries)
        first = "the first is" if most == 1 else f"the first {most} are"
        note = f"{more} samples have more texts in {name!r} than texts_per_sample; {first} used."
    else:
        files = (set(map(os.path.normpath, each)) for each in entries)
        more = 0 if modality == "other" else sum(len(each) > 1 for each in files)
        note = f"{more} samples have several files in {name!r}; the first is used."
    return [note] if more else []


def _file_columns(table: Cells, modalities: dict[str, str], folder: Path) -> list[str]:
    """The columns in which rows that share a file are one sample.

    Beside frames or sounds, or with no such files, a clip's name only says where a sample is from.
    """
    if own := [name for name, kind in modalities.items() if kind in ("image", "audio")]:
        return own
    return [
        name
        for name, kind in modalities.items()
        if kind == "video"
        and (
            name in table.embedded or any(_locate(folder, x).is_file() for x in table.columns[name])
        )
    ]


def read_samples(
    path: str | os.PathLike[str], texts_per_sample: int = 1, media: str = "", most: int = 0
) -> Samples:
    """Reads a table in any of the formats of `table_files`. Rows that share a file are one sample.

    A sample's id is in the column `id` if there is one, or else is its file's path as the table
    has it, or else is its row's number, from 0. Paths are relative to `media`, or else to the
    table. With `most`, a table of embedded media is read no further than that many samples.
    """
    require(texts_per_sample >= 1, f"texts_per_sample is {texts_per_sample}; give at least 1.")
    require(not media or os.path.isdir(media), f"media={media} is not a folder; check its path.")
    table = table_files.read(os.path.expanduser(path), most)
    cells, folder = table.columns, (Path(media) if media else table.folder).absolute().resolve()
    entries = {name: list(map(_entries, column)) for name, column in cells.items()}
    flat = {name: [x for row in entries[name] for x in row] for name in cells}
    modalities = _modalities(flat, table.modalities)
    entries = {name: _tidied(modalities[name], rows) for name, rows in entries.items()}
    firsts = {name: [row[0] if row else "" for row in rows] for name, rows in entries.items()}
    files = [firsts[name] for name in _file_columns(table, modalities, folder)]
    samples = _group(files, len(table.lines))
    ids = _ids(next((firsts[name] for name in cells if is_id_name(name)), None), files, samples)
    _check_ids(ids, [table.lines[rows[0]] for rows in samples], table)
    columns, notes = {}, list(table.notes)
    for name, modality in modalities.items():
        if modality == "text":
            _check_lists(name, table)
        by_sample = [tuple(x for row in rows for x in entries[name][row]) for rows in samples]
        embedded = table.embedded.get(name, {})
        columns[name] = _column(modality, by_sample, texts_per_sample, folder, embedded)
        notes += _notes(name, modality, by_sample, texts_per_sample)
    return Samples(ids, columns, tuple(notes), table.scratch)
