"""Finished stages of an analysis: `stages/NAME-DIGEST.json`, with any arrays in a `.npz` beside."""

from typing import NamedTuple

from etils import epath

from prh_jax.workdir import files


class Stage(NamedTuple):
    """What one stage computed.

    Attributes:
        tables: The CSV text of each table.
        notes: The warnings that it gave, which a run that reuses it must repeat.
        npz: The content of its `.npz` file, or nothing. The JSON file holds a digest of this.
    """

    tables: dict[str, str]
    notes: list[str]
    seconds: float
    npz: bytes


def write(file: epath.Path, stage: Stage) -> None:
    if stage.npz:
        files.write(file.with_suffix(".npz"), stage.npz)
    files.write_json(file, stage._asdict() | {"npz": files.digest(stage.npz)})


def read(file: epath.Path) -> Stage | None:
    """The stage, or None if either of its files is missing or damaged."""
    record = files.read_record(file, Stage._fields)
    npz = files.read(file.with_suffix(".npz")) or b""
    if record is None or record["npz"] != files.digest(npz):
        return None
    return Stage(record["tables"], record["notes"], record["seconds"], npz)
