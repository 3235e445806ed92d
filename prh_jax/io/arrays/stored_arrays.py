"""`StoredArray`, which every format returns, and the one-line errors of reading a file."""

import contextlib
import dataclasses
import errno
import importlib
import re
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

from prh_jax.errors import UserError

# The dictionary keys and list indices that lead to an array. A file's only array has the key ().
Key = tuple[str | int, ...]

# The digits allow for one file to a batch, such as ids_0-64.npy.
_IDS = re.compile(r"ids?[-_\d]*", re.I)
# PyTorch, safetensors and the dynamic linker report a lack of memory only in their messages.
_NO_MEMORY = re.compile(r"allocate memory|out of memory|bad_alloc|failed to map segment", re.I)


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array whose values are still in its file. `where` is how messages name it.

    `is_metadata` if the format shows that it holds no features, whatever its shape.
    """

    where: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    is_metadata: bool = False

    def load(self) -> np.ndarray:
        with explaining_damage(self.where):
            return self.read().reshape(self.shape)


Arrays = dict[Key, StoredArray]


def in_memory(where: str, values: np.ndarray) -> StoredArray:
    """Wraps values that are already loaded, for a format whose header gives no shape."""
    return StoredArray(where, values.shape, lambda: values)


def import_reader(module: str, library: str, install: str, where: str) -> ModuleType:
    """Imports the optional `library` that a format needs, or says what to `pip install`."""
    try:
        with explaining_no_memory(where):
            return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise UserError(
            f"{where} needs {library} ({_first_line(error)}); pip install {install}, or save it "
            "as .npz."
        ) from None


def key_name(key: Key) -> str:
    """A key as a layer's name: ("hidden_states", 2) gives "hidden_states/layer2"."""
    return "/".join(f"layer{part}" if isinstance(part, int) else part for part in key)


def last_name(key: Key) -> str:
    """The innermost dictionary key on the way to an array, or "" if there is none."""
    return next((part for part in reversed(key) if isinstance(part, str)), "")


def holds_ids(key: Key, array: StoredArray) -> bool:
    name = last_name(key)
    return name == "ids" or (len(array.shape) == 1 and bool(_IDS.fullmatch(name)))


def array_name(where: str, key: Key) -> str:
    return f"{where}, array {'/'.join(map(str, key))!r}," if key else where


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:100] or type(error).__name__


@contextlib.contextmanager
def explaining_no_memory(where: str) -> Iterator[None]:
    """Turns a failed allocation or memory map into a `UserError` that names the file."""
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
def explaining_damage(where: str) -> Iterator[None]:
    """Reports a reader's error as a damaged file, unless memory or the system is the cause."""
    try:
        with explaining_no_memory(where):
            yield
    except (UserError, PermissionError):
        raise
    # Each library raises several exception types of its own for a broken file.
    except Exception as error:
        # EINVAL means damage too: a truncated archive points to an offset that does not exist.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise UserError(f"Cannot read {where.rstrip(',')}: {error.strerror}.") from error
        raise UserError(
            f"{where} is truncated, or not in the format that its name says "
            f"({_first_line(error)}); save or copy it again."
        ) from error
