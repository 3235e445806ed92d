"""The named arrays in a file of any format: shapes first, values on request."""

import contextlib
import functools
import json
import pathlib
import tempfile
import zipfile
from collections.abc import Callable
from typing import IO

import ml_dtypes
import numpy as np
import safetensors
from etils import epath

from prh_jax.errors import UserError, require
from prh_jax.io.arrays.csv_files import open_csv
from prh_jax.io.arrays.hdf5_files import open_hdf5
from prh_jax.io.arrays.mat_files import open_mat
from prh_jax.io.arrays.parquet_files import open_parquet
from prh_jax.io.arrays.stored_arrays import Key, Stored, array_name, damage_named
from prh_jax.io.arrays.torch_files import open_torch
from prh_jax.workdir import files

_SCIPY_MEMBERS = {"format.npy", "shape.npy", "data.npy"}
_FLOAT8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}


def _numpy_array(stream: IO[bytes], where: str, read: Callable[[], np.ndarray]) -> Stored:
    """Describes the array whose .npy header starts `stream`, and which `read` loads."""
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

    return Stored(where, shape, checked)


def _open_npy(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> dict[Key, Stored]:
    with path.open("rb") as stream:
        return {(): _numpy_array(stream, where, lambda: np.load(path, mmap_mode="r"))}


def _open_sparse(path: pathlib.Path, where: str) -> dict[Key, Stored]:
    import scipy.sparse

    with np.load(path) as archive:
        shape = tuple(archive["shape"].tolist())
    return {(): Stored(where, shape, lambda: scipy.sparse.load_npz(path).toarray())}


def _open_npz(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> dict[Key, Stored]:
    # The file is opened anew for each array: a folder may hold more files than can be open at once.
    def read(member: str) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            return np.lib.format.read_array(stream)

    arrays: dict[Key, Stored] = {}
    with zipfile.ZipFile(path) as archive:
        if set(archive.namelist()) >= _SCIPY_MEMBERS:
            return _open_sparse(path, where)
        for member in archive.namelist():
            key = (member.removesuffix(".npy"),)
            with archive.open(member) as stream:
                name = array_name(where, key)
                arrays[key] = _numpy_array(stream, name, functools.partial(read, member))
    return arrays


def _read_float8(path: pathlib.Path, name: str) -> np.ndarray:
    """safetensors cannot hand float8 to NumPy, so the bytes are found from the file's header."""
    with path.open("rb") as stream:
        entry = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        values = np.fromfile(stream, np.uint8, end - start, offset=start)
    return values.view(_FLOAT8[entry["dtype"]]).astype(np.float32)


def _open_safetensors(
    path: pathlib.Path, where: str, stack: contextlib.ExitStack
) -> dict[Key, Stored]:
    archive = stack.enter_context(safetensors.safe_open(path, framework="numpy"))

    def read(name: str) -> np.ndarray:
        dtype = archive.get_slice(name).get_dtype()
        if dtype in _FLOAT8:
            return _read_float8(path, name)
        if dtype.startswith(("F4", "F6_", "F8_")):
            raise UserError(f"{array_name(where, (name,))} holds {dtype} values; save float16.")
        return archive.get_tensor(name)

    return {
        (name,): Stored(
            array_name(where, (name,)),
            tuple(archive.get_slice(name).get_shape()),
            functools.partial(read, name),
        )
        for name in archive.keys()  # noqa: SIM118 (the archive is not iterable)
    }


TORCH_SUFFIXES = (".pt", ".pth")
FORMATS = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".safetensors": _open_safetensors,
    **dict.fromkeys(TORCH_SUFFIXES, open_torch),
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
    ".mat": open_mat,
    ".parquet": open_parquet,
    ".csv": open_csv,
    ".tsv": open_csv,
}
TABLE_SUFFIXES = (".parquet", ".csv", ".tsv")
# Labels and records of the stimuli often lie beside features, in the later of these formats. Only
# the first kind that a folder holds is read.
FOLDER_KINDS = (
    (".npy", ".npz", ".safetensors", *TORCH_SUFFIXES),
    (".h5", ".hdf5", ".mat"),
    (".parquet",),
    (".csv", ".tsv"),
)


def open_arrays(path: epath.Path, stack: contextlib.ExitStack) -> dict[Key, Stored]:
    """Returns a file's arrays, loadable until `stack` closes."""
    local = pathlib.Path(path)
    if files.is_remote(path):
        local = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name
        path.copy(local)
    with damage_named(str(path)):
        return FORMATS[path.suffix.lower()](local, str(path), stack)
