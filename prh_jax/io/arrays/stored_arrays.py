"""An array that is still in its file, and the one-line errors of reading it."""

import contextlib
import dataclasses
import errno
import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from prh_jax.errors import UserError

# The dictionary keys and list indices that lead to an array. A file's only array has the key ().
Key = tuple[str | int, ...]

# PyTorch, safetensors and the dynamic linker report a lack of memory only in their messages.
_NO_MEMORY = re.compile(r"allocate memory|out of memory|bad_alloc|failed to map segment", re.I)


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array that has not been loaded. `where` names its file and key, for messages.

    `is_metadata` if its format shows that it holds no features, whatever its shape.
    """

    where: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    is_metadata: bool = False

    def load(self) -> np.ndarray:
        with damage_named(self.where):
            return self.read().reshape(self.shape)


def in_memory(where: str, values: np.ndarray) -> Stored:
    """For a format that cannot give a shape without the values."""
    return Stored(where, values.shape, lambda: values)


def import_reader(module: str, extra: str, where: str) -> Any:
    """The library for a format, which an extra of this package installs."""
    try:
        with memory_named(where):
            return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{where} needs {module.partition('.')[0]} ({first_line(error)}); pip install "
            f"'prh_jax[{extra}]', or save it as .npz."
        ) from None


def key_name(key: Key) -> str:
    return "/".join(f"layer{part}" if isinstance(part, int) else part for part in key)


def array_name(where: str, key: Key) -> str:
    return f"{where}, array {'/'.join(map(str, key))!r}," if key else where


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:100] or type(error).__name__


@contextlib.contextmanager
def memory_named(where: str) -> Iterator[None]:
    """Turns a failed allocation or memory map into one line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not isinstance(error, MemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        raise UserError(
            f"Ran out of memory while reading {where.rstrip(',')}; raise the memory limit (such "
            "as ulimit -v), or save fewer rows or layers."
        ) from error


@contextlib.contextmanager
def damage_named(where: str) -> Iterator[None]:
    """Blames the file for an error, unless the cause is the memory or the operating system."""
    try:
        with memory_named(where):
            yield
    except (UserError, PermissionError):
        raise
    # Each library has its own errors for a broken file, and several kinds of them.
    except Exception as error:
        # EINVAL is a seek to where a truncated archive says that its contents are.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise UserError(f"Cannot read {where.rstrip(',')}: {error.strerror}.") from error
        raise UserError(
            f"{where} is truncated, or not in the format that its name says "
            f"({first_line(error)}); save or copy it again."
        ) from error
