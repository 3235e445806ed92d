"""One run at a time in a workdir: by a file lock where there are locks, and otherwise by a lease.

A lease is a file that its holder keeps rewriting. If it stops changing, the holder has died.
"""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Iterator

import filelock
from etils import epath

from prh_jax.errors import UserError
from prh_jax.workdir import files

_LEASE_SECONDS = 30.0


def _in_use(folder: epath.Path) -> UserError:
    return UserError(f"Another run is using {folder}; wait for it, or choose another --workdir.")


def _has_locks(folder: epath.Path) -> bool:
    """Whether `flock` works. Buckets lack it, as do Lustre and NFS on some clusters."""
    if files.is_remote(folder):
        return False
    if os.name == "nt":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            return False
    return True


def _create(path: epath.Path) -> bool:
    """Creates the file, or returns False if it exists. This is atomic on a disk only."""
    try:
        if files.is_remote(path):
            path.touch(exist_ok=False)
        else:
            open(path, "x").close()
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def _leased(path: epath.Path, seconds: float, wait: bool) -> Iterator[None]:
    """Takes the lease at `path`. Another's lease that stays unchanged for `seconds` is broken."""
    while not _create(path):
        before = files.read(path)
        time.sleep(seconds)
        after = files.read(path)
        if after is not None and after == before:
            path.unlink(missing_ok=True)
        elif after is not None and not wait:
            raise _in_use(path.parent)
    files.write(path, str(time.time_ns()))
    done = threading.Event()

    def renew() -> None:
        while not done.wait(seconds / 6):
            # One failed write is harmless: five more are tried before the lease can be broken.
            with contextlib.suppress(Exception):
                files.write(path, str(time.time_ns()))

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        path.unlink(missing_ok=True)


def lease(folder: epath.Path, seconds: float) -> contextlib.AbstractContextManager[None]:
    """Takes a folder by a lease, or raises `UserError` if a live run has it."""
    return _leased(folder / ".lease", seconds, wait=False)


def hold(folder: epath.Path) -> contextlib.AbstractContextManager[object]:
    """Takes a folder, or raises `UserError` if it is in use. A killed run leaves it free."""
    if not _has_locks(folder):
        return lease(folder, _LEASE_SECONDS)
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(folder) from None


def take_turns(target: epath.PathLike) -> contextlib.AbstractContextManager[object]:
    """Takes `target`, first waiting for any other live process that has it."""
    if _has_locks(epath.Path(target).parent):
        return filelock.FileLock(f"{target}.lock")
    return _leased(epath.Path(f"{target}.lease"), _LEASE_SECONDS, wait=True)
