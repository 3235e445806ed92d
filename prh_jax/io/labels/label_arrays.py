"""The labels in a file of arrays, as named columns."""

import contextlib

import numpy as np
from etils import epath

from prh_jax.errors import require
from prh_jax.io.arrays.formats import format_of, open_arrays
from prh_jax.io.arrays.stored_arrays import Arrays, StoredArray
from prh_jax.io.features import batch_files
from prh_jax.io.features.contents import is_layer, open_features
from prh_jax.io.labels.label_tables import Column, Table, numbered
from prh_jax.io.row_ids import is_id_name


def _has_fractions(array: StoredArray) -> bool:
    values = array.load()[:100]
    return values.dtype.kind in "fV" and bool((values.astype(float) % 1 > 0).any())


def _without_features(arrays: Arrays, role: str, is_feature_file: bool) -> Arrays:
    """The arrays that may be labels, from a file that may also hold features.

    Beside features, those are the ids and the array named `role`, or else all that are no layer. In
    a file of labels alone, a matrix of whole numbers is several targets and no layer.
    """
    layers = [key for key, array in arrays.items() if is_layer(key, array)]
    rest = {key: array for key, array in arrays.items() if key not in layers}
    ids = {key: array for key, array in rest.items() if is_id_name(str(key[-1:] and key[-1]))}
    if len(rest) == len(ids) or not layers:
        return arrays
    if not is_feature_file and not any(_has_fractions(arrays[key]) for key in layers):
        return arrays
    named = {key: array for key, array in rest.items() if key[:1] == (role,)}
    return ids | named if named else rest


def read_arrays(path: epath.Path, num_rows: int, role: str, is_feature_file: bool) -> Table:
    """The labels of `num_rows` rows. `is_feature_file` if the features came from `path` too."""
    columns: list[Column] = []
    with contextlib.ExitStack() as stack:
        found = (open_features if is_feature_file and format_of(path).is_table else open_arrays)(
            path, stack
        )
        # A scalar beside the arrays, such as a count of classes, is no label.
        arrays = {key: array for key, array in found.items() if array.shape} or found
        listed = {k: a for k, a in arrays.items() if any(isinstance(part, int) for part in k)}
        # The entries of a list are separate targets if each has all the rows, or else batches.
        if any(array.shape[:1] != (num_rows,) for array in listed.values()):
            arrays = {key: array for key, array in arrays.items() if key not in listed}
            arrays |= batch_files.join(listed, False, str(path))
        for key, stored in _without_features(arrays, role, is_feature_file).items():
            values = stored.load()
            require(
                values.ndim in (1, 2) and values.size,
                f"{stored.where} has shape {list(values.shape)}; save [rows] or [rows, targets].",
            )
            if values.dtype.names:
                columns += [Column(name, values[name].ravel()) for name in values.dtype.names]
            else:
                values = values.astype(np.float32) if values.dtype.kind == "V" else values
                name = "/".join(map(str, key)) or path.stem
                columns += numbered(name, np.atleast_2d(values.T))
    require(columns, f"{path} holds no labels; add an array of them.")
    for column in columns:
        require(
            len(column.values) == len(columns[0].values),
            f"{path} has arrays of unequal length: {len(columns[0].values)} in "
            f"{columns[0].name!r} and {len(column.values)} in {column.name!r}; keep only those "
            "with a value for each row.",
        )
    return Table(columns)
