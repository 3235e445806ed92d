"""The variables in a MATLAB file: up to version 7 through SciPy, and version 7.3 as HDF5.

A struct's fields are named arrays, a cell array of matrices is a list, and a cell array of
character vectors is text. MATLAB stores a vector as a matrix; here it has one axis again.
"""

import contextlib
import functools
import math
import pathlib
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy
from etils import epath

from prh_jax.backend import memory
from prh_jax.errors import UserError, require
from prh_jax.io.arrays import hdf5_files
from prh_jax.io.arrays.stored_arrays import Arrays, Key, StoredArray, array_name, in_memory

KeyedArrays = Iterator[tuple[Key, StoredArray]]
_HDF5_VERSION = 2  # SciPy's number for the format of MATLAB 7.3
_MAX_DEPTH = 16
_IMAGE_NAME = re.compile(r"im(g|age)|pic|photo|stim|frame|jpe?g|png", re.I)
# A file with more variables than this was written by a loop over samples.
_MOST_NAMED_BY_HAND = 20
_LOAD = (
    "import pickle, sys, scipy.io; pickle.dump(scipy.io.loadmat(sys.argv[1]), sys.stdout.buffer)"
)


def _object_refused(where: str) -> UserError:
    # Skipping the object is unsafe: it may hold the ids, and rows would then pair by position.
    return UserError(
        f"{where} holds a MATLAB object, such as a string array or a table, which only MATLAB can "
        "read; save cellstr(x) or table2array(x) in its place."
    )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape without the axes of length 1 that MATLAB gives to scalars and vectors."""
    return shape if len(shape) > 2 else tuple(length for length in shape if length != 1)


def _walk_loaded(value: Any, key: Key, where: str) -> KeyedArrays:
    """Each array in `value`, a variable, struct field or cell that `scipy.io.loadmat` returned."""
    name = array_name(where, key)
    if isinstance(value, scipy.io.matlab.MatlabOpaque | scipy.io.matlab.MatlabObject):
        raise _object_refused(where)
    if scipy.sparse.issparse(value):
        yield key, StoredArray(name, _squeezed(value.shape), value.toarray)
    elif value.dtype.names:
        for field in value.dtype.names:
            entries = value[field].item() if value.size == 1 else value[field]
            yield from _walk_loaded(entries, (*key, field), where)
    elif value.dtype.hasobject:
        cells = [each for each in value.ravel(order="F") if each is not None]
        if all(np.shape(each) in ((0,), (1,)) for each in cells):
            yield key, in_memory(name, np.array(["".join(each) for each in cells], str))
        else:
            for index, each in enumerate(cells):
                yield from _walk_loaded(each, (*key, index), where)
    else:
        # A character matrix pads its shorter rows with spaces.
        value = np.char.rstrip(value) if value.dtype.kind == "U" else value
        shape = _squeezed(value.shape)
        yield key, StoredArray(name, shape, functools.partial(np.ascontiguousarray, value))


def _loadmat_in_subprocess(path: pathlib.Path) -> dict[str, Any]:
    """Runs `loadmat` in a child process, because some damaged files crash the interpreter."""
    child = subprocess.run([sys.executable, "-P", "-c", _LOAD, path], capture_output=True)
    if child.returncode == 0:
        return pickle.loads(child.stdout)
    cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if "MemoryError" in cause or child.returncode == -getattr(signal, "SIGKILL", 9):
        raise MemoryError
    raise ValueError(cause if child.returncode > 0 else "SciPy's reader crashed on it")


def _open_with_scipy(path: pathlib.Path, where: str) -> KeyedArrays:
    size = sum(math.prod(shape) for _, shape, kind in scipy.io.whosmat(path) if kind != "sparse")
    memory.check(f"Reading {where}", 24 * size, "save fewer rows or layers")
    for name, value in _loadmat_in_subprocess(path).items():
        if not name.startswith("__"):
            require(not isinstance(value, str), f"{where} is damaged at {name!r}; save it again.")
            yield from _walk_loaded(value, (name,), where)


def _class_of(item: Any) -> str:
    return np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()


def _text(item: Any) -> list[str]:
    """The rows of a version 7.3 character matrix, whose values are UTF-16 or UTF-32 codes."""
    if item.attrs.get("MATLAB_empty"):
        return [""]
    codec = "utf-32-le" if item.dtype.itemsize == 4 else "utf-16-le"
    rows = np.atleast_2d(item[()].T).astype(f"<u{max(item.dtype.itemsize, 2)}")
    return [row.tobytes().decode(codec, "replace").rstrip(" \0") for row in rows]


def _sparse(group: Any) -> "scipy.sparse.csc_array":
    shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1
    if "data" not in group:
        return scipy.sparse.csc_array(shape)
    matrix = scipy.sparse.csc_array(tuple(group[x][()] for x in ("data", "ir", "jc")), shape)
    matrix.check_format()
    return matrix


def _walk_hdf5(item: Any, key: Key, where: str) -> KeyedArrays:
    """Each array under `item` of a version 7.3 file, whose axes are stored in reverse order."""
    h5py, kind, name = hdf5_files.import_h5py(where), _class_of(item), array_name(where, key)
    require(len(key) <= _MAX_DEPTH, f"{where} nests over {_MAX_DEPTH} deep; save plain matrices.")
    if "MATLAB_object_decode" in item.attrs:
        raise _object_refused(where)
    if "MATLAB_sparse" in item.attrs:
        matrix = _sparse(item)
        yield key, StoredArray(name, _squeezed(matrix.shape), matrix.toarray)
    elif isinstance(item, h5py.Group):
        for field in item:
            is_here = isinstance(item.get(field, getlink=True), h5py.HardLink)
            if is_here and not field.startswith("#"):  # "#refs#" holds the contents of cells
                yield from _walk_hdf5(item[field], (*key, field), where)
    elif item.attrs.get("MATLAB_empty"):
        yield key, in_memory(name, np.empty(0))
    elif kind == "char":
        yield key, in_memory(name, np.array(_text(item)))
    elif h5py.check_ref_dtype(item.dtype):
        cells = [item.file[reference] for reference in item[()].ravel()]
        if all(_class_of(each) == "char" for each in cells):
            yield key, in_memory(name, np.array(["".join(_text(each)) for each in cells]))
        else:
            for index, each in enumerate(cells):
                yield from _walk_hdf5(each, (*key, index), where)
    else:
        shape = _squeezed(item.shape[::-1])
        yield key, StoredArray(name, shape, lambda: hdf5_files.read_dataset(item, name).T.copy())


def _is_by_image(file: epath.Path) -> bool:
    """Whether the file looks like thingsvision's, which has a row vector for each image."""
    with file.open("rb") as stream:
        if scipy.io.matlab.matfile_version(stream)[0] == _HDF5_VERSION:
            return False
        variables = scipy.io.whosmat(stream)
    return all(shape[0] == 1 for _, shape, _ in variables) and (
        len(variables) > _MOST_NAMED_BY_HAND
        or all(_IMAGE_NAME.search(name) for name, _, _ in variables)
        or (file.parent / "file_names.txt").exists()
    )


def vectors_as_rows(arrays: Arrays, file: epath.Path) -> Arrays:
    """Stacks thingsvision's one vector for each image into a layer, with their names as ids."""
    shapes = {array.shape for array in arrays.values()}
    if len(arrays) < 4 or len(shapes) > 1 or len(shape := shapes.pop()) != 1:
        return arrays
    rows = [array.load() for array in arrays.values()]
    if any(row.dtype.kind != "f" for row in rows) or any(len(key) > 1 for key in arrays):
        return arrays
    require(
        _is_by_image(file),
        f"{file} holds {len(rows)} vectors of {shape[0]} values, each of which may be a sample or "
        "a feature; save one matrix, with a row for each sample.",
    )
    where, ids = str(file), np.array([key[0] for key in arrays])
    features = StoredArray(where, (len(rows), *shape), lambda: np.stack(rows))
    return {(): features, ("ids",): in_memory(where, ids)}


def open_mat(path: pathlib.Path, where: str, stack: contextlib.ExitStack) -> Arrays:
    if scipy.io.matlab.matfile_version(str(path))[0] == _HDF5_VERSION:
        file = stack.enter_context(hdf5_files.import_h5py(where).File(path, "r"))
        return dict(_walk_hdf5(file, (), where))
    return dict(_open_with_scipy(path, where))
