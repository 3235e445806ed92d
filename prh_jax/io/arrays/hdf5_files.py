"""The datasets in an HDF5 file, such as the one named `features` that thingsvision writes."""

import contextlib
import functools
import math
import pathlib
from types import ModuleType
from typing import Any

import numpy as np

from prh_jax.errors import UserError, require
from prh_jax.io.arrays.stored_arrays import Arrays, Key, StoredArray, array_name, import_reader

# The attributes by which netCDF and xarray name the value that stands for a missing one.
_FILL_ATTRIBUTES = ("_FillValue", "missing_value")


def import_h5py(where: str) -> ModuleType:
    return import_reader("h5py", "h5py", "'prh_jax[hdf5]'", where)


def _check_no_fill(dataset: Any, array: np.ndarray, where: str) -> None:
    """Refuses a dataset that holds its fill value, which HDF5 returns for unwritten parts."""
    fills = [x for name in _FILL_ATTRIBUTES for x in np.ravel(dataset.attrs.get(name, []))]
    fills += [dataset.fillvalue] if dataset.fillvalue else []
    for fill in np.array(fills).astype(array.dtype):
        for place in np.argwhere(array == fill)[:1]:
            raise UserError(
                f"{where} has its fill value, {fill}, at {place.tolist()}, counting from 0, so a "
                "value is missing there; drop such rows, or extract the features again."
            )


def _check_no_blank_rows(array: np.ndarray, where: str) -> None:
    """Refuses a run of zero rows among dense ones: 0 is the default fill value of unwritten rows.

    The run is the last two rows, or any eight. Sparse features, whose rows are all zero by chance
    more than once in a thousand, are let through.
    """
    blank = np.atleast_1d(~array.any(axis=tuple(range(1, array.ndim))))
    in_a_run = np.convolve(blank, np.ones(8), "same") == 8
    if not (blank[-2:].all() or in_a_run.any()) or blank.all():
        return
    zeros = 1 - np.count_nonzero(array) / (array[0].size * np.sum(~blank))
    require(
        zeros ** array[0].size > 1e-3,
        f"{where} has {blank.sum()} rows of zeros, as if it was only partly written; extract the "
        "features again, or save them as .npy if the zeros are real.",
    )


def read_dataset(dataset: Any, where: str) -> np.ndarray:
    """A dataset's values, unless HDF5 would silently fill in some that were never written."""
    # If one of those other files has gone missing, HDF5 reads zeros in its place.
    require(
        not (dataset.external or dataset.is_virtual),
        f"{where} keeps its values in other files; save them in this one.",
    )
    require(
        dataset.id.get_storage_size() > 0 or dataset.size == 0,
        f"{where} was created but never filled; extract the features again.",
    )
    if dataset.chunks:
        written = dataset.id.get_num_chunks()
        wanted = math.prod(
            -(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True)
        )
        require(
            written >= wanted,
            f"{where} was only partly written, {written} chunks of {wanted}; extract the features "
            "again, or resize it to the rows that it has.",
        )
    if import_h5py(where).check_string_dtype(dataset.dtype):
        return np.asarray(dataset.asstr("utf-8", "backslashreplace")[()], str)
    array = np.asarray(dataset[()])
    if array.dtype.kind in "iuf":
        _check_no_fill(dataset, array, where)
    return array


def open_hdf5(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> Arrays:
    h5py, arrays = import_h5py(where), {}

    # The file is opened anew for each array: a folder may hold more files than can be open at once.
    def read(name: str, described: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            array = read_dataset(file[name], described)
        if array.dtype.kind == "f" and array.ndim > 1 and array.size:
            _check_no_blank_rows(array, described)
        return array

    def visit(name: str, item: Any) -> None:
        require(
            "pandas_type" not in item.attrs,
            f"{where} is a table in pandas' own layout; save it with to_parquet instead.",
        )
        require(
            "MATLAB_class" not in item.attrs,
            f"{where} was written by MATLAB, which reverses the axes; rename it to end in .mat.",
        )
        if isinstance(item, h5py.Dataset):
            key: Key = tuple(name.split("/"))
            described = array_name(where, key)
            load = functools.partial(read, name, described)
            arrays[key] = StoredArray(described, item.shape or (), load)

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return arrays
