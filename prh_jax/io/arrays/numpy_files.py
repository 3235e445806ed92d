"""The arrays in a .npy or .npz file, or the sparse matrix that SciPy saved as a .npz."""

import contextlib
import functools
import pathlib
import zipfile
from collections.abc import Callable
from typing import IO

import ml_dtypes
import numpy as np
import scipy

from prh_jax.errors import require
from prh_jax.io.arrays.stored_arrays import Arrays, StoredArray, array_name

_SPARSE_MEMBERS = {"format.npy", "shape.npy", "data.npy"}


def _from_header(stream: IO[bytes], where: str, read: Callable[[], np.ndarray]) -> StoredArray:
    """The array whose .npy header starts `stream`. `read` will load its values when asked."""
    npy = np.lib.format
    no_float8 = (
        f"{where} holds one-byte values such as float8, whose type NumPy's format does not "
        "record; save array.astype(np.float16)."
    )
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, _, dtype = read_header(stream)
    except ValueError as error:
        require("'<f1'" not in str(error), no_float8)
        raise

    def checked() -> np.ndarray:
        require(
            not dtype.hasobject,
            f"{where} holds pickled objects, which are never unpickled; save plain arrays: text "
            "as np.asarray(x, str) with no value missing, a sparse matrix as x.toarray().",
        )
        require(dtype != np.dtype("V1"), no_float8)
        # NumPy's format has no name for bfloat16, and stores it as two raw bytes.
        return read().view(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else read()

    return StoredArray(where, shape, checked)


def open_npy(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> Arrays:
    with path.open("rb") as stream:
        return {(): _from_header(stream, where, lambda: np.load(path, mmap_mode="r"))}


def open_npz(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> Arrays:
    # The file is opened anew for each array: a folder may hold more files than can be open at once.
    def read(member: str) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            return np.lib.format.read_array(stream)

    arrays: Arrays = {}
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        if set(members) >= _SPARSE_MEMBERS:
            shape = tuple(read("shape.npy").tolist())
            arrays[()] = StoredArray(where, shape, lambda: scipy.sparse.load_npz(path).toarray())
            members = [member for member in members if member == "ids.npy"]
        for member in members:
            key = (member.removesuffix(".npy"),)
            with archive.open(member) as stream:
                name = array_name(where, key)
                arrays[key] = _from_header(stream, name, functools.partial(read, member))
    return arrays
