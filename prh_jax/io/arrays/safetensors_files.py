"""The tensors in a .safetensors file."""

import contextlib
import functools
import pathlib

import ml_dtypes
import numpy as np
import safetensors

from prh_jax.errors import require
from prh_jax.io.arrays.stored_arrays import Arrays, StoredArray, array_name

_FLOAT8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}


def open_safetensors(path: pathlib.Path, where: str, stack: contextlib.ExitStack) -> Arrays:
    archive = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
    # safetensors cannot hand float8 to NumPy, but can give every tensor's bytes.
    raw_tensors = functools.cache(lambda: dict(safetensors.deserialize(path.read_bytes())))

    def read(name: str, described: str) -> np.ndarray:
        dtype = archive.get_slice(name).get_dtype()
        if dtype in _FLOAT8:
            return np.frombuffer(raw_tensors()[name]["data"], _FLOAT8[dtype]).astype(np.float32)
        is_unsupported = dtype.startswith(("F4", "F6_", "F8_"))
        require(not is_unsupported, f"{described} holds {dtype} values; save float16.")
        return archive.get_tensor(name)

    arrays: Arrays = {}
    for name in archive.keys():  # noqa: SIM118 (the archive is not iterable)
        described, shape = array_name(where, (name,)), tuple(archive.get_slice(name).get_shape())
        arrays[name,] = StoredArray(described, shape, functools.partial(read, name, described))
    return arrays
