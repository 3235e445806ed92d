"""Opens a table of samples by the reader of its format: the one place that lists the formats."""

import bz2
import dataclasses
import glob
import gzip
import itertools
import lzma
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from prh_jax.errors import require
from prh_jax.io.arrays.stored_arrays import explaining_damage
from prh_jax.io.media import modality_of_file
from prh_jax.io.tables import delimited, json_records, parquet_records, records
from prh_jax.io.tables.cells import MAX_BYTES, MAX_ROWS, Cells, clean
from prh_jax.io.tables.delimited import is_unnamed
from prh_jax.io.tables.records import Record
from prh_jax.workdir import ownership

_SHARD = re.compile(r"(.*?)[-_]?\d+(-of-\d+(-\w+)?)?")
_AS_CSV = "save it as CSV UTF-8"
# What else people keep samples in, and what to do with each.
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), ("a spreadsheet", _AS_CSV)),
    **dict.fromkeys((".arrow", ".feather"), ("an Arrow file", "save it with to_parquet")),
    **dict.fromkeys((".pkl", ".pickle"), ("a pickle, which could run code", _AS_CSV)),
    **dict.fromkeys((".db", ".sqlite"), ("a database", _AS_CSV)),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), ("an archive", "unpack it")),
    **dict.fromkeys((".npy", ".npz", ".pt", ".h5"), ("a file of arrays", "give it as a model")),
    ".zst": ("compressed by Zstandard", "unpack it"),
    ".tfrecord": ("a file of TFRecords", "name its data set, as in tfds://mnist/test"),
}


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not x.startswith("__MACOSX") and x[-1] != "/"]
        require(len(names) == 1, f"{path} is an archive of {len(names)} files; unpack it.")
        return archive.open(names[0])


_UNPACK: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


def _suffix(path: Path) -> str:
    """The suffix that names the format, which comes before any that names a compression."""
    inner = Path(path.stem) if path.suffix.lower() in _UNPACK else path
    return inner.suffix.lower()


def _lines(path: Path) -> list[str]:
    require(path.is_file(), f"There is no table {path}; check its path.")
    too_large = (
        f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB; take a sample of its rows."
    )
    require(path.stat().st_size <= MAX_BYTES, too_large)
    unpack = _UNPACK.get(path.suffix.lower(), lambda path: path.open("rb"))
    with explaining_damage(str(path)), unpack(path) as file:
        content = file.read(MAX_BYTES + 1)
    require(len(content) <= MAX_BYTES, too_large)
    return delimited.decode(content, str(path))


def read_delimited(path: Path, row_names: str = "id") -> Cells:
    """A CSV or TSV file with a header. Unnamed row names become the column `row_names`."""
    grid = delimited.parse(_lines(path), _suffix(path), str(path), has_header=True)
    header, body = list(map(clean, grid.cells[0])), grid.under_header(str(path))
    require(len(body.cells) <= MAX_ROWS, f"{path} has more than {MAX_ROWS:,} rows; take a sample.")
    columns: dict[str, list[str]] = {}
    for position, (name, column) in enumerate(zip(header, body.cells.T, strict=True)):
        cells = list(map(clean, column))
        # pandas and R write their index under no name.
        if is_unnamed(name) and all(cell.isdigit() for cell in cells if cell):
            continue
        if is_unnamed(name) and position == 0 and len(header) > 1:
            name = "index" if row_names in map(str.lower, header) else row_names
        require(
            not is_unnamed(name) and name not in columns and not modality_of_file(name),
            f"Line {grid.lines[0]} of {path}, {','.join(header)!r:.80}, does not name each column "
            "once; start the table with a header such as image,caption, and no title above it.",
        )
        columns[name] = cells
    doubt = f"Took the first line of {path}, {','.join(columns)!r:.80}, for its header."
    notes = (doubt,) * any(len(name.split()) > 3 for name in columns)
    return Cells(str(path), path.parent, columns, body.lines.tolist(), notes=notes)


_RECORDS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".parquet": parquet_records.read,
    ".jsonl": lambda path: json_records.of_lines(_lines(path), str(path)),
    ".ndjson": lambda path: json_records.of_lines(_lines(path), str(path)),
    ".json": lambda path: json_records.of_document(_lines(path), str(path)),
}


def _in_order(paths: Any) -> list[Path]:
    """Sorts part-2 before part-10, and leaves out hidden files."""
    shown = (Path(path) for path in paths if not Path(path).name.startswith("."))
    return sorted(shown, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), str(x)))


def _is_a_runs_figure(path: Path) -> bool:
    return any(
        folder.name in ("figures", "earlier") and (folder.parent / ownership.RECORD).is_dir()
        for folder in path.parents
    )


def _by_class(folder: Path) -> Cells:
    """A folder of media, with a subfolder for each class if there are classes."""
    classes: dict[str, list[Record]] = {}
    for path in _in_order(folder.rglob("*")):
        if (modality := modality_of_file(path)) and not _is_a_runs_figure(path):
            name = path.relative_to(folder)
            label = name.parent.name.replace("_", " ")
            classes.setdefault(label, []).append(
                {modality: name.as_posix(), "label": label or None}
            )
    require(classes, f"The folder {folder} holds no media, Parquet or JSONL; name a table in it.")
    # The classes take turns, so that `max_samples` draws on them all.
    rows = filter(None, itertools.chain(*itertools.zip_longest(*classes.values())))
    return dataclasses.replace(
        records.gather(rows, str(folder), folder), modalities={"label": "text"}
    )


def _shards(name: str) -> list[Path]:
    """The files that a name stands for: itself, a pattern's matches, or a folder's shards."""
    if os.path.isdir(name):
        inside = _in_order(Path(name).iterdir())
        found = [x for x in inside if _suffix(x) in (".parquet", ".jsonl")]
        splits = sorted(
            {match[1] if (match := _SHARD.fullmatch(x.stem)) else x.stem for x in found}
        )
        example = os.path.join(name, f"{''.join(splits[:1])}*")
        require(
            len(splits) <= 1,
            f"{name} holds several tables ({', '.join(splits[:5])}); name one, as in '{example}'.",
        )
        return found
    found = [Path(name)] if os.path.exists(name) else _in_order(glob.glob(name))
    require(found, f"There is no table {name}; check its path.")
    return found


def read(name: str, most: int = 0) -> Cells:
    """The table that `name` stands for. `most` is as in `records.gather`."""
    if name.startswith("tfds://"):
        from prh_jax.io.tables import tfds_records  # TFDS takes seconds to import

        return records.gather(tfds_records.read(name), name, Path(), most)
    shards = _shards(name)
    if not shards:
        return _by_class(Path(name))
    first, suffixes = shards[0], set(map(_suffix, shards))
    if suffixes <= _RECORDS.keys():
        rows = (record for path in shards for record in _RECORDS[_suffix(path)](path))
        return records.gather(rows, name, first.parent, most)
    require(
        len(shards) == 1,
        f"{name} matches {len(shards)} files; only Parquet and JSON come in shards.",
    )
    kind, remedy = _UNREAD.get(_suffix(first), ("", ""))
    require(not kind, f"{first} is {kind}, which is not read as a table; {remedy}.")
    require(not modality_of_file(first), f"{first} is one sample; give its folder, or a table.")
    return read_delimited(first)
