"""Anyone's features, from files to checked layers with paired rows. Loads no JAX."""

import contextlib
import dataclasses
import math
import re

import ml_dtypes
import numpy as np
import psutil
from etils import epath

from prh_jax.data.feature_formats import FORMATS, Stored, open_arrays
from prh_jax.data.row_labels import RowLabels, as_ids, read_row_labels
from prh_jax.errors import UserError, require

__all__ = [
    "Features",
    "RowLabels",
    "platonic_preprocess",
    "read_features",
    "read_pair",
    "read_row_labels",
]

# Unbiased CKA divides by n - 3.
MIN_ROWS = 4
# A value is held once as it was read and once by the analysis, in float32.
_BYTES_PER_VALUE = 8
_BLOCK_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class Features:
    """The layers of one file or folder.

    Attributes:
      layers: [n, d] arrays in natural order; float16, float32 and float64 stay as stored, and other
        types become float32.
      ids: each row's id as text, or None.
      rows: each row's position in the file.
      num_stored: how many rows the file has, matched or not.
    """

    path: str
    layers: dict[str, np.ndarray]
    ids: np.ndarray | None
    rows: np.ndarray
    num_stored: int

    def __len__(self) -> int:
        return len(self.rows)


@dataclasses.dataclass(frozen=True)
class _Contents:
    path: str
    arrays: dict[str, Stored]
    ids: np.ndarray | None

    @property
    def first(self) -> Stored:
        return next(iter(self.arrays.values()))

    @property
    def num_rows(self) -> int:
        return self.first.shape[0]


def _natural(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _list_files(path: epath.Path) -> list[epath.Path]:
    require(path.exists(), f"{path} does not exist; check the path.")
    found = [path]
    if path.is_dir():
        found = sorted(each for each in path.iterdir() if not each.name.startswith("."))
    found = [each for each in found if each.suffix.lower() in FORMATS]
    require(found, f"{path} is no feature file or folder of them; use {', '.join(FORMATS)}.")
    return found


def _check_shape(array: Stored, alone: bool) -> None:
    shape = array.shape
    described = f"{array.where} has shape {list(shape)}"
    require(len(shape) > 1, f"{described}, but a layer is [rows, width]; reshape or remove it.")
    # Among several arrays, a third axis holds tokens or patches, not layers.
    require(
        len(shape) == 2 or (len(shape) == 3 and alone),
        f"{described}, but a layer is [rows, width]; pool or flatten its other axes.",
    )
    require(0 not in shape, f"{described}, which is empty; save it again.")
    require(
        len(shape) == 2 or shape[0] >= shape[1],
        f"{described}, read as [rows, layers, width], so more layers than rows; swap the first "
        "two axes, or save one array a layer.",
    )
    require(shape[0] >= MIN_ROWS, f"{described}: too few rows; give at least {MIN_ROWS}.")


def _check_same_rows(a: Stored, b: Stored, remedy: str) -> None:
    if a.shape[0] == b.shape[0]:
        return
    for one, other in ((a, b), (b, a)):
        if one.shape[1] == other.shape[0]:
            remedy = f"transpose {one.where} whose shape is {list(one.shape)}"
    raise UserError(f"{a.where} has {a.shape[0]} rows but {b.where} has {b.shape[0]}; {remedy}.")


def _open(path: epath.PathLike, stack: contextlib.ExitStack) -> _Contents:
    """Reads and checks the headers and the ids, and no features."""
    root = epath.Path(path)
    arrays: dict[str, Stored] = {}
    stored_ids = []
    for file in _list_files(root):
        found = open_arrays(file, stack)
        id_key = "" if file != root and file.stem == "ids" else "ids"
        if id_key in found:
            stored_ids.append(found.pop(id_key))
        for key, array in found.items():
            _check_shape(array, alone=len(found) == 1)
            parts = [key] if file == root else [file.stem, key]
            name = "/".join(filter(None, parts)) or (file.stem if len(array.shape) == 2 else "")
            require(name not in arrays, f"{root} has two layers named {name!r}; rename one.")
            arrays[name] = array
    require(arrays, f"{root} holds no layers; save one [rows, width] array for each.")
    ids = [as_ids(each.load(), each.where) for each in stored_ids]
    ordered = {name: arrays[name] for name in sorted(arrays, key=_natural)}
    contents = _Contents(str(root), ordered, ids[0] if ids else None)
    for array in ordered.values():
        _check_same_rows(contents.first, array, "give every layer one row for each sample")
    for each, values in zip(stored_ids, ids, strict=True):
        require(
            len(values) == contents.num_rows,
            f"{each.where} has {len(values)} ids for {contents.num_rows} rows; give one a row.",
        )
        require(
            np.array_equal(values, ids[0]),
            f"{each.where} differs from {stored_ids[0].where} so the layers are not paired; "
            "save every file's rows in one order.",
        )
    return contents


def _check_memory(*sides: _Contents) -> None:
    values = sum(math.prod(array.shape) for side in sides for array in side.arrays.values())
    needed, free = values * _BYTES_PER_VALUE, psutil.virtual_memory().available
    require(
        needed <= free,
        f"Reading {' and '.join(side.path for side in sides)} needs {needed / 2**30:.1f} GiB, and "
        f"the limit is the {free / 2**30:.1f} GiB of free memory; save fewer rows or layers.",
    )


def _blocks(num_rows: int, width: int) -> list[slice]:
    step = max(1, _BLOCK_VALUES // width)
    return [slice(start, start + step) for start in range(0, num_rows, step)]


def _check_finite(layer: np.ndarray, rows: np.ndarray, where: str) -> None:
    for block in _blocks(*layer.shape):
        with np.errstate(over="ignore"):
            finite = np.isfinite(layer[block].astype(np.float32, copy=False))
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            value = layer[block][row, column]
            place = f"{where} has {value} in row {rows[block][row]}, counting from 0"
            require(not np.isfinite(value), f"{place}, too large for float32; scale it down.")
            raise UserError(f"{place}; drop such rows, or extract again in float32.")


def _load(contents: _Contents, rows: np.ndarray, ids: np.ndarray | None) -> Features:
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
    return Features(contents.path, layers, ids, rows, contents.num_rows)


def read_features(path: epath.PathLike) -> Features:
    """Reads a .npy, .npz, .safetensors or .pt file, or a folder of them."""
    with contextlib.ExitStack() as stack:
        contents = _open(path, stack)
        _check_memory(contents)
        return _load(contents, np.arange(contents.num_rows), contents.ids)


def read_pair(path_a: epath.PathLike, path_b: epath.PathLike) -> tuple[Features, Features]:
    """Reads two sets of features whose rows are paired.

    Where both carry `ids`, the rows that they share are kept, in the order of a's file. Otherwise
    rows pair by position.
    """
    with contextlib.ExitStack() as stack:
        a, b = _open(path_a, stack), _open(path_b, stack)
        _check_memory(a, b)
        if a.ids is None or b.ids is None:
            _check_same_rows(a.first, b.first, "save the same samples in both, or ids in both")
            rows_a = rows_b = np.arange(a.num_rows)
            ids = b.ids if a.ids is None else a.ids
        else:
            _, rows_a, rows_b = np.intersect1d(a.ids, b.ids, return_indices=True)
            require(
                len(rows_a) >= MIN_ROWS,
                f"{a.path} and {b.path} share {len(rows_a)} ids (they start with {a.ids.item(0)!r} "
                f"and {b.ids.item(0)!r}); give the same sample the same id in both.",
            )
            rows_a, rows_b = np.sort(rows_a), rows_b[np.argsort(rows_a)]
            ids = a.ids[rows_a]
        return _load(a, rows_a, ids), _load(b, rows_b, ids)


def _outlier_limit(layers: list[np.ndarray]) -> float:
    quantiles = [
        np.quantile(np.abs(np.hstack([x[block] for x in layers], dtype=np.float32)), 0.95, axis=1)
        for block in _blocks(len(layers[0]), sum(x.shape[1] for x in layers))
    ]
    return float(np.concatenate(quantiles).mean())


def platonic_preprocess(features: Features) -> Features:
    """Clamps outliers and scales rows to unit length, as platonic-rep does by default.

    The limit is the mean over rows of each row's 0.95 quantile of absolute values. A row spans all
    layers where they have one width (platonic-rep's tensor), and one layer otherwise (its list).
    """
    arrays = list(features.layers.values())
    shared = _outlier_limit(arrays) if len({x.shape for x in arrays}) == 1 else None
    layers = {}
    for name, layer in features.layers.items():
        limit = _outlier_limit([layer]) if shared is None else shared
        require(
            limit > 0,
            f"{features.path}, layer {name!r}, is so sparse that clamping at the 0.95 quantile "
            "leaves only zeros; use preprocess=none.",
        )
        clamped = np.clip(np.asarray(layer, np.float32), -limit, limit)
        layers[name] = clamped / np.linalg.norm(clamped, axis=1, keepdims=True).clip(min=1e-12)
    return dataclasses.replace(features, layers=layers)
