"""Which files of a workdir were written by a run, so that no other is replaced or deleted.

Before a run writes `NAME`, it creates the empty file `.written/NAME.DIGEST`. A file belongs to a
run only while its content has such a digest. The record is only ever added to, so a kill at any
moment leaves it consistent, and the shards of a sweep can share it without a lock.
"""

import glob
import os
from collections.abc import Mapping

from etils import epath

from prh_jax.errors import require
from prh_jax.workdir import files

RECORD = ".written"


def _entry(workdir: epath.Path, name: str, content: bytes) -> epath.Path:
    return workdir / RECORD / f"{name}.{files.digest(content)}"


def record(workdir: epath.Path, name: str, written: bytes) -> None:
    """Marks this content, under this name, as a run's."""
    entry = _entry(workdir, name, written)
    if not entry.exists():
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(b"")


def recorded(workdir: epath.Path, pattern: str) -> list[str]:
    """The names that match a glob pattern and that a run has written at some time."""
    entries = files.matching(workdir / RECORD, f"{pattern}.*")
    return sorted({entry.rpartition(".")[0] for entry in entries})


def owns(workdir: epath.Path, name: str) -> bool:
    """Whether the file is there, just as a run wrote it."""
    found = files.read(workdir / name)
    return found is not None and _entry(workdir, name, found).exists()


def is_taken(workdir: epath.Path, name: str) -> bool:
    # A symbolic link counts even if its target is gone.
    return (workdir / name).exists() or os.path.islink(workdir / name)


def was_written(workdir: epath.Path, name: str) -> bool:
    """Whether a run has ever written a file of this name, whatever it holds now."""
    return name in recorded(workdir, glob.escape(name))


def may_write(workdir: epath.Path, name: str, new: bytes) -> bool:
    """Whether writing `new` would lose nothing that a run did not write."""
    if not is_taken(workdir, name) or owns(workdir, name):
        return True
    # A truncated copy of the new content holds nothing that would be lost.
    found = files.read(workdir / name)
    return found is not None and new.startswith(found) and was_written(workdir, name)


def require_free(workdir: epath.Path, *names: str) -> None:
    """Raises `UserError` if the user keeps a file under one of these names."""
    for name in names:
        require(
            not is_taken(workdir, name) or was_written(workdir, name),
            f"{workdir / name} was not written by a run, and this run would replace it; move it, "
            "or choose another --workdir.",
        )


def require_writable(workdir: epath.Path, name: str, new: bytes) -> None:
    """As `require_free`, and also if the user has edited the file since a run wrote it."""
    require_free(workdir, name)
    require(
        may_write(workdir, name, new),
        f"{workdir / name} has changed since a run wrote it, and this run would replace it; move "
        "or delete it, then run the same command.",
    )


def write(workdir: epath.Path, contents: Mapping[str, bytes | str]) -> None:
    """Writes files by name, in order, or none of them if one would replace a file of the user's."""
    encoded = {name: x.encode() if isinstance(x, str) else x for name, x in contents.items()}
    for name, new in encoded.items():
        require_writable(workdir, name, new)
    for name, new in encoded.items():
        record(workdir, name, new)
        files.write(workdir / name, new)


def remove(workdir: epath.Path, *names: str) -> None:
    """Deletes those of the files that are just as a run wrote them."""
    for name in names:
        if owns(workdir, name):
            (workdir / name).unlink(missing_ok=True)
