"""Reads a user's feature files as checked layers with paired rows. Loads no JAX."""

import contextlib
import dataclasses
import math

import ml_dtypes
import numpy as np
from etils import epath

from prh_jax.backend import memory
from prh_jax.errors import UserError, require
from prh_jax.io import row_ids
from prh_jax.io.arrays.stored_arrays import explaining_no_memory
from prh_jax.io.features.contents import MIN_ROWS, Contents, check_same_rows, open_contents

# A value is held once as it was read and once by the analysis, in float32.
_BYTES_PER_VALUE = 8
# Values are checked this many at a time, so that a memory-mapped layer is never copied whole.
_CHUNK_VALUES = 2**22
# What a masked array's `filled` and netCDF write in place of a missing value.
_FILL_VALUES = (np.float32(1e20), np.float32(9.96921e36))


@dataclasses.dataclass(frozen=True)
class Features:
    """The layers of one file or folder.

    Attributes:
      layers: [n, d] arrays in natural order; float16, float32 and float64 stay as stored, and other
        types become float32.
      ids: each row's id as text, or None.
      rows: each row's position in the file.
      num_stored: how many rows the file has, matched or not.
      notes: what the user should know about how the file was read.
    """

    path: str
    layers: dict[str, np.ndarray]
    ids: np.ndarray | None
    rows: np.ndarray
    num_stored: int
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)


def _check_memory(*sides: Contents) -> None:
    values = sum(math.prod(array.shape) for side in sides for array in side.arrays.values())
    paths = " and ".join(side.path for side in sides)
    memory.check(f"Reading {paths}", values * _BYTES_PER_VALUE, "save fewer rows or layers")


def _check_finite(layer: np.ndarray, rows: np.ndarray, where: str) -> None:
    """Refuses NaN, infinity and fill values. `rows` gives each row's number in the file."""
    step = max(1, _CHUNK_VALUES // layer.shape[1])
    for start in range(0, len(layer), step):
        with np.errstate(over="ignore"):
            values = layer[start : start + step].astype(np.float32, copy=False)
        finite = np.isfinite(values)
        if values.max() >= min(_FILL_VALUES):
            finite &= ~np.isin(values, _FILL_VALUES)
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            value = layer[start + row, column]
            place = f"{where} has {value} in row {rows[start + row]}, counting from 0"
            is_fill = values[row, column] in _FILL_VALUES
            require(not is_fill, f"{place}, which marks a missing value; drop such rows.")
            require(not np.isfinite(value), f"{place}, too large for float32; scale it down.")
            raise UserError(f"{place}; drop such rows, or extract again in float32.")


def _load(contents: Contents, rows: np.ndarray, ids: np.ndarray | None) -> Features:
    layers = {}
    for name, stored in contents.arrays.items():
        array = stored.load()
        require(
            array.dtype.kind in "biuf" or array.dtype == ml_dtypes.bfloat16,
            f"{stored.where} holds {array.dtype} values; save real numbers.",
        )
        if not np.array_equal(rows, np.arange(len(array))):
            array = array[rows]
        if array.dtype not in (np.float16, np.float32, np.float64):
            array = array.astype(np.float32)
        if array.ndim == 2:
            layers[name] = array
        else:
            prefix = f"{name}/" if name else ""
            layers |= {f"{prefix}layer{i}": array[:, i] for i in range(array.shape[1])}
    for name, layer in layers.items():
        _check_finite(layer, rows, f"{contents.path}, layer {name!r},")
    return Features(contents.path, layers, ids, rows, contents.num_rows, contents.notes)


def read_features(path: epath.PathLike, batches: bool = False) -> Features:
    """Reads a file in one of `formats.FORMATS`, or a folder of them.

    With `batches`, a folder's files or a file's entries are joined, in place of being layers.
    """
    with contextlib.ExitStack() as stack, explaining_no_memory(str(path)):
        contents = open_contents(path, stack, batches, "batches=True")
        _check_memory(contents)
        return _load(contents, np.arange(contents.num_rows), contents.ids)


def read_pair(
    path_a: epath.PathLike, path_b: epath.PathLike, batches: str = "none"
) -> tuple[Features, Features]:
    """Reads two sets of features whose rows are paired.

    Where both carry `ids`, the rows that they share are kept, in the order of a's file. Otherwise
    rows pair by position. `batches` names the side that is saved in batches: "a", "b" or "both".
    """
    with contextlib.ExitStack() as stack, explaining_no_memory(f"{path_a} and {path_b}"):
        a = open_contents(path_a, stack, batches in ("a", "both"), "--config.batches=a (or both)")
        b = open_contents(path_b, stack, batches in ("b", "both"), "--config.batches=b (or both)")
        _check_memory(a, b)
        if a.ids is None or b.ids is None:
            remedy = ["save the same samples in both, or ids in both", a.advice, b.advice]
            check_same_rows(a.first, b.first, ". ".join(x.rstrip(".") for x in remedy if x))
            row_ids.check_same_order(a.keys, b.keys)
            rows_a = rows_b = np.arange(a.num_rows)
            ids = b.ids if a.ids is None else a.ids
            if ids is not None:
                note = f"Only {(b if a.ids is None else a).path} has ids, so rows pair by position."
                a = dataclasses.replace(a, notes=(*a.notes, note))
        else:
            in_b = row_ids.find(a.ids, b.ids)
            rows_a, rows_b = np.flatnonzero(in_b >= 0), in_b[in_b >= 0]
            require(
                len(rows_a) >= MIN_ROWS,
                f"{a.path} and {b.path} share {len(rows_a)} ids (they start with {a.ids.item(0)!r} "
                f"and {b.ids.item(0)!r}); give the same sample the same id in both.",
            )
            ids = a.ids[rows_a]
        return _load(a, rows_a, ids), _load(b, rows_b, ids)
