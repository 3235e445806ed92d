"""The tensors in a .pt or .pth file, loaded without running any code that the file names."""

import contextlib
import functools
import pathlib
import pickle
import re
import zipfile
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from etils import epath

from prh_jax.errors import UserError, require
from prh_jax.io.arrays.stored_arrays import (
    Arrays,
    Key,
    StoredArray,
    array_name,
    holds_ids,
    import_reader,
    last_name,
)
from prh_jax.io.row_ids import names_ids

# A crafted file can run code in spite of `weights_only`: before 2.6 by CVE-2025-32434, and before
# 2.10 by CVE-2026-24747.
_OLDEST_SAFE = (2, 10)


def _import_torch(where: str) -> ModuleType:
    torch = import_reader("torch", "PyTorch", "torch", where)
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    oldest = ".".join(map(str, _OLDEST_SAFE))
    require(
        version >= _OLDEST_SAFE,
        f"{where} is not loaded, because a crafted file can run code in PyTorch "
        f"{torch.__version__} (CVE-2025-32434, CVE-2026-24747); pip install 'torch>={oldest}', or "
        "save it as .npz.",
    )
    return torch


def _refusal(error: pickle.UnpicklingError, where: str) -> str:
    named = re.search(r"GLOBAL (\S+)", str(error))
    if not named:
        return (
            f"{where} is damaged, or was not written by torch.save with its default pickle "
            "protocol; save or copy it again."
        )
    # Allowing NumPy's constructors would let a file build an array of arbitrary pointers.
    if named[1].startswith("numpy"):
        return (
            f"{where} holds NumPy arrays or numbers, which PyTorch stores as pickled objects and "
            "cannot load safely; convert them with torch.as_tensor, or use np.savez."
        )
    return (
        f"{where} holds pickled objects ({named[1]}), which are never unpickled; save only "
        "tensors, in plain lists and dicts."
    )


def _leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each array in nested dicts and lists, with its key. A list of scalars is one array."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, (*key, str(name)))
    elif isinstance(value, list | tuple) and any(map(_is_container, value)):
        for index, item in enumerate(value):
            yield from _leaves(item, (*key, index))
    elif value is not None:
        yield key, value


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) or getattr(value, "ndim", 0) > 0


def _to_numpy(torch: ModuleType, value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        items = [item.item() if torch.is_tensor(item) else item for item in value]
        return np.asarray([np.nan if item is None else item for item in items])
    if not torch.is_tensor(value):
        return np.asarray(value)
    value = value.dequantize() if value.is_quantized else value.to_dense()
    # NumPy has neither bfloat16 nor float8.
    if value.is_floating_point() and value.dtype not in (torch.float16, torch.float64):
        value = value.float()
    return value.numpy(force=True)


def open_torch(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> Arrays:
    torch = _import_torch(where)
    try:
        mmap = zipfile.is_zipfile(path)  # PyTorch cannot map the format that it wrote before 1.6.
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise UserError(_refusal(error, where)) from None
    arrays = {}
    for key, value in _leaves(content):
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        read = functools.partial(_to_numpy, torch, value)
        arrays[key] = StoredArray(array_name(where, key), tuple(shape), read)
    return arrays


def platonic_rep_features(arrays: Arrays, _: epath.Path) -> Arrays:
    """Only `feats` and the ids, if there is a `feats`: platonic-rep also saves masks and losses."""
    feats = {key[1:]: array for key, array in arrays.items() if key[:1] == ("feats",)}
    ids = {key: x for key, x in arrays.items() if holds_ids(key, x) or names_ids(last_name(key))}
    return feats | ids if feats else arrays
