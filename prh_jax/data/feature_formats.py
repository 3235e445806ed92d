"""The named arrays in a .npy, .npz, .safetensors or .pt file: shapes first, values on request."""

import contextlib
import dataclasses
import functools
import pathlib
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors
from etils import epath

from prh_jax import files
from prh_jax.errors import UserError, require

_PICKLED = "holds pickled objects, which are never unpickled; save plain arrays of numbers or text."


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array that has not been loaded. `where` names its file and key, for messages."""

    where: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def load(self) -> np.ndarray:
        with _damage_named(self.where):
            array = self.read()
        # NumPy's format has no name for bfloat16, and stores it as two raw bytes.
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


@contextlib.contextmanager
def _damage_named(where: str) -> Iterator[None]:
    try:
        yield
    except (UserError, PermissionError, MemoryError):
        raise
    # Each library has its own errors for a broken file, and several kinds of them.
    except Exception as error:
        cause = str(error).partition("\n")[0][:100] or type(error).__name__
        raise UserError(
            f"{where} is truncated, or not in the format that its name says ({cause}); "
            "save or copy it again."
        ) from error


def _array_name(where: str, key: str) -> str:
    return f"{where}, array {key!r},"


def _npy_shape(stream: IO[bytes], where: str) -> tuple[int, ...]:
    npy = np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    require(not dtype.hasobject, f"{where} {_PICKLED}")
    return shape


def _open_npy(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> dict[str, Stored]:
    with path.open("rb") as stream:
        shape = _npy_shape(stream, where)
    return {"": Stored(where, shape, lambda: np.load(path, mmap_mode="r"))}


def _open_npz(path: pathlib.Path, where: str, stack: contextlib.ExitStack) -> dict[str, Stored]:
    archive = stack.enter_context(zipfile.ZipFile(path))

    def read(member: str) -> np.ndarray:
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream)

    arrays = {}
    for member in archive.namelist():
        key = member.removesuffix(".npy")
        name = _array_name(where, key)
        with archive.open(member) as stream:
            arrays[key] = Stored(name, _npy_shape(stream, name), functools.partial(read, member))
    return arrays


def _open_safetensors(
    path: pathlib.Path, where: str, stack: contextlib.ExitStack
) -> dict[str, Stored]:
    archive = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
    return {
        key: Stored(
            _array_name(where, key),
            tuple(archive.get_slice(key).get_shape()),
            functools.partial(archive.get_tensor, key),
        )
        for key in archive.keys()  # noqa: SIM118 (the archive is not iterable)
    }


def _open_pt(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> dict[str, Stored]:
    try:
        import torch
    except ImportError:
        raise UserError(f"{where} needs PyTorch; pip install torch, or save it as .npz.") from None
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise UserError(f"{where} is damaged or {_PICKLED}") from None

    def to_numpy(value: Any) -> np.ndarray:
        if not torch.is_tensor(value):
            return np.asarray(value)
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)

    # platonic-rep keeps a mask and losses beside `feats`.
    named = content if isinstance(content, dict) else {"feats": content}
    values = {"": named["feats"]} if "feats" in named else dict(named)
    if isinstance(values.get(""), list | tuple):
        values = {f"layer{i}": layer for i, layer in enumerate(values[""])}
    if "ids" in named:
        values["ids"] = named["ids"]
    arrays = {}
    for key, value in values.items():
        name = _array_name(where, key) if key != "" else where
        require(
            torch.is_tensor(value) or key == "ids",
            f"{name} is a {type(value).__name__}; save a tensor under the key 'feats'.",
        )
        arrays[str(key)] = Stored(name, tuple(np.shape(value)), functools.partial(to_numpy, value))
    return arrays


FORMATS = {".npy": _open_npy, ".npz": _open_npz, ".safetensors": _open_safetensors, ".pt": _open_pt}


def open_arrays(path: epath.Path, stack: contextlib.ExitStack) -> dict[str, Stored]:
    """Returns a file's arrays, loadable until `stack` closes. An unnamed array has the key ""."""
    local = pathlib.Path(path)
    if files.is_remote(path):
        local = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name
        path.copy(local)
    with _damage_named(str(path)):
        return FORMATS[path.suffix.lower()](local, str(path), stack)
