"""What the reader of every format of table gives: columns of text cells."""

import dataclasses
import unicodedata
from pathlib import Path

MAX_ROWS = 1_000_000
# Of a text file, once it is decompressed.
MAX_BYTES = 2**29


@dataclasses.dataclass(frozen=True)
class Cells:
    """A table's cells as a CSV file would hold them, so that all formats mean the same.

    Attributes:
      name: the table, in messages.
      folder: where its files' paths start from.
      lines: each row's number in messages, which call it a `unit`.
      modalities: those of the columns whose format says what they hold.
      embedded: for each column of embedded media, the temporary file behind each cell.
      scratch: the temporary folder of those files, which is deleted with this object.
    """

    name: str
    folder: Path
    columns: dict[str, list[str]]
    lines: list[int]
    unit: str = "Line"
    notes: tuple[str, ...] = ()
    modalities: dict[str, str] = dataclasses.field(default_factory=dict)
    embedded: dict[str, dict[str, Path]] = dataclasses.field(default_factory=dict)
    scratch: object = None


def clean(cell: str) -> str:
    """Undoes the invisible changes that saving makes to a text, which would alter its tokens."""
    return unicodedata.normalize("NFC", cell.replace("\r\n", "\n").strip().strip("\0"))
