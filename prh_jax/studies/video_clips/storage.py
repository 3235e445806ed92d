"""Finds input files, and keeps what is derived from them in the local data directory."""

import contextlib
import hashlib
import os
import pathlib
import shutil
from collections.abc import Iterator

from etils import epath

from prh_jax import array_bytes
from prh_jax.errors import UserError, require
from prh_jax.workdir import files, locking


def absolute(path: str) -> epath.Path:
    return epath.Path(path if files.is_remote(path) else os.path.realpath(os.path.expanduser(path)))


def list_files(folder: str, field: str) -> list[epath.Path]:
    """Every file under a folder, sorted. Links are followed and hidden names left out."""
    root = absolute(folder)
    require(folder and root.is_dir(), f"{field}={folder} is not a folder; check the path.")
    found, visited, pending = [], set(), [root]
    while pending:
        path = pending.pop()
        if not path.is_dir():
            found.append(path)
        elif (real := os.path.realpath(path)) not in visited:
            visited.add(real)
            try:
                children = [child for child in path.iterdir() if not child.name.startswith(".")]
            except OSError as error:
                raise UserError(f"Cannot list {path} ({error}); check its permissions.") from error
            pending += sorted(children, reverse=True)
    return found


def stamp(path: epath.Path) -> tuple[float, ...]:
    """A file's size, then its time and mode, which show most changes. (0,) if it is missing."""
    try:
        if files.is_remote(path):
            return (remote := path.stat()).length, remote.mtime
        # epath rounds times to seconds, which would hide a quick edit.
        return (local := os.stat(path)).st_size, local.st_mtime_ns, local.st_mode
    except OSError:
        return (0,)


def sha256(path: epath.PathLike) -> str:
    with epath.Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


def content_digest(path: epath.Path) -> str:
    """What identifies a file's content: its SHA-256, or "" if it cannot be read.

    For a file in a bucket it is the address, size and upload time, which spares a download.
    """
    if files.is_remote(path):
        return f"{path} {stamp(path)}"
    try:
        return sha256(path) if stamp(path)[0] else ""  # a named pipe has no size, and would block
    except OSError:
        return ""


def data_dir(given: str) -> pathlib.Path:
    """The data directory. The default is TFDS's, spelt out because TFDS is slow to import."""
    path = given or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    require(
        not files.is_remote(path),
        f"The data directory {path} is remote, but frames are memory-mapped from it; "
        "pass a local folder as --config.data.data_dir.",
    )
    return pathlib.Path(path).expanduser()


@contextlib.contextmanager
def locked(target: pathlib.Path) -> Iterator[None]:
    """Lets one process at a time prepare `target`. The lock ends if its process is killed."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with locking.take_turns(target):
            yield
    except OSError as error:
        raise UserError(
            f"Cannot prepare {target} ({error}); pass a writable folder with free space as "
            "--config.data.data_dir."
        ) from error


@contextlib.contextmanager
def staged(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """A temporary path, renamed to `target` if the block succeeds. The caller holds the lock."""
    partial = target.with_name(f"{target.name}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def local_copy(path: epath.Path, given_dir: str) -> pathlib.Path:
    """The file itself if it is local, or else a copy in the data directory."""
    if not files.is_remote(path):
        return pathlib.Path(path)
    key = array_bytes.digest(os.fspath(path), stamp(path))
    target = data_dir(given_dir) / "downloads" / f"{key}_{path.name}"
    with locked(target):
        if not target.exists():
            with staged(target) as partial, path.open("rb") as source, partial.open("wb") as copy:
                shutil.copyfileobj(source, copy)
    return target
