"""Turns a stream of nested records, as Parquet, JSON and TFDS hold them, into `Cells`.

Embedded photos, sounds and clips go one at a time to temporary files. So they are never all in
memory, and everything after this treats them as it does the files that a CSV names.
"""

import hashlib
import io
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy

from prh_jax.errors import require
from prh_jax.io import media
from prh_jax.io.tables.cells import MAX_ROWS, Cells, clean

Record = Mapping[str, Any]


class Embedded(NamedTuple):
    """The content of a media file, and its name if the table has one."""

    content: bytes
    name: str = ""


def sound(samples: Any, rate: int) -> Embedded:
    """Samples from -1 to 1, or whole numbers of 16 bits, as a WAV file."""
    wave, file = np.asarray(samples), io.BytesIO()
    wave = wave / 2**15 if wave.dtype.kind == "i" else wave
    scipy.io.wavfile.write(file, rate, wave.astype(np.float32))
    return Embedded(file.getvalue())


def _as_media(value: Any) -> Any:
    """Hugging Face's forms of a photo or a sound as an `Embedded` or a path; else `value`."""
    if isinstance(value, bytes):
        return Embedded(value)
    if isinstance(value, Mapping) and set(value) == {"bytes", "path"}:
        return Embedded(value["bytes"], value["path"] or "") if value["bytes"] else value["path"]
    if isinstance(value, Mapping) and {"array", "sampling_rate"} <= set(value):
        return sound(value["array"], value["sampling_rate"])._replace(name=value.get("path") or "")
    return value


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each single value under its column's name. A field of a record is named `outer.inner`."""
    value = _as_media(value)
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list):
        # A list of floats is an embedding or a box, which no model reads.
        for item in () if any(isinstance(x, float) for x in value[:2]) else value:
            yield from _leaves(item, name)
    elif value is not None and value == value:  # pandas writes a missing value as NaN
        yield name, value


class _Spool:
    """One column's embedded media, in a temporary folder. Equal files are kept once."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._cells: dict[tuple[str, str], str] = {}
        self.files: dict[str, Path] = {}

    def add(self, item: Embedded, row: int) -> str:
        """The cell that stands for `item`: its name, or the row's number if that is no use."""
        name, digest = clean(item.name).replace("\\", "/"), hashlib.sha256(item.content).hexdigest()
        if (name, digest) not in self._cells:
            cell = name if name and name not in self.files else str(row)
            # A table's own name for a file is never used as a path.
            self._cells[name, digest], self.files[cell] = cell, self._folder / digest
            self.files[cell].write_bytes(item.content)
        return self._cells[name, digest]

    def modality(self) -> str | None:
        """By the first files' names, or else their content. Any one of them may be damaged."""
        first = list(self.files.items())[:5]
        kinds = (media.modality_of_file(x) or media.modality_of_content(path) for x, path in first)
        return next(filter(None, kinds), None)


def _cell(values: list[str]) -> str:
    """Several values are written as a JSON list, as they would be in a CSV file."""
    return json.dumps(values, ensure_ascii=False) if len(values) > 1 else "".join(values)


def gather(records: Iterable[Record], name: str, folder: Path, most: int = 0) -> Cells:
    """Reads the records. With `most`, it stops once a column embeds more files than that."""
    scratch = tempfile.TemporaryDirectory(prefix="prh_jax-media-")
    spools: dict[str, _Spool] = {}
    rows: list[dict[str, str]] = []
    for row, record in enumerate(records):
        require(row < MAX_ROWS, f"{name} has more than {MAX_ROWS:,} rows; take a sample.")
        require(
            isinstance(record, Mapping),
            f"Row {row} of {name} is {record!r:.40}; give each row as a record of named fields.",
        )
        values: dict[str, list[str]] = {}
        for column, value in _leaves(record):
            if not isinstance(value, Embedded):
                values.setdefault(column, []).append(clean(str(value)))
            elif column not in values:  # of several files in a cell, only the first is ever read
                spools[column] = spools.get(column) or _Spool(scratch.name)
                values[column] = [spools[column].add(value, row)]
        if most and any(len(spool.files) > most for spool in spools.values()):
            break
        rows.append({column: _cell(each) for column, each in values.items()})
    modalities = {column: spool.modality() for column, spool in spools.items()}
    unread = [column for column, modality in modalities.items() if not modality]
    names = [x for x in dict.fromkeys(x for row in rows for x in row) if x not in unread]
    require(
        names, f"{name} has no texts, labels or media; give a table with a row for each sample."
    )
    return Cells(
        name,
        folder,
        columns={column: [row.get(column, "") for row in rows] for column in names},
        lines=list(range(len(rows))),
        unit="Row",
        notes=tuple(f"The column {x!r} of {name} holds no image, sound or video." for x in unread),
        modalities={column: modality for column, modality in modalities.items() if modality},
        embedded={column: spool.files for column, spool in spools.items()},
        scratch=scratch,
    )
