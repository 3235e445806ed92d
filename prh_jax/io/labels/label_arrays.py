"""The labels in a file of arrays, as named columns."""

import contextlib

import numpy as np
from etils import epath

from prh_jax.errors import require
from prh_jax.io.arrays import feature_batches
from prh_jax.io.arrays.feature_contents import is_layer, open_features
from prh_jax.io.arrays.feature_formats import TABLE_SUFFIXES, open_arrays
from prh_jax.io.arrays.stored_arrays import Key, Stored
from prh_jax.io.labels.label_tables import Column, Table, numbered
from prh_jax.io.row_ids import is_id_name


def _has_fractions(array: Stored) -> bool:
    values = array.load()[:100]
    return values.dtype.kind in "fV" and bool((values.astype(float) % 1 > 0).any())


def _without_features(arrays: dict[Key, Stored], role: str, is_own: bool) -> dict[Key, Stored]:
    """In a file that also holds features: the ids and the array named `role`, or all the rest."""
    layers = [key for key, array in arrays.items() if is_layer(key, array)]
    rest = {key: array for key, array in arrays.items() if key not in layers}
    ids = {key: array for key, array in rest.items() if is_id_name(str(key[-1:] and key[-1]))}
    if len(rest) == len(ids) or not layers:
        return arrays
    if not is_own and not any(_has_fractions(arrays[key]) for key in layers):
        return arrays
    named = {key: array for key, array in rest.items() if key[:1] == (role,)}
    return ids | named if named else rest


def read_arrays(path: epath.Path, num_rows: int, role: str, is_own: bool) -> Table:
    """Reads the arrays that label `num_rows` rows. `is_own` if `path` is the features' file."""
    columns: list[Column] = []
    with contextlib.ExitStack() as stack:
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        found = (open_features if is_own and is_table else open_arrays)(path, stack)
        # A single number beside the arrays, such as a count of classes, labels no row.
        arrays = {key: array for key, array in found.items() if array.shape} or found
        listed = {k: a for k, a in arrays.items() if any(isinstance(part, int) for part in k)}
        # A list's entries are targets if each has every row, and otherwise batches.
        if any(array.shape[:1] != (num_rows,) for array in listed.values()):
            arrays = {key: array for key, array in arrays.items() if key not in listed}
            arrays |= feature_batches.join(listed, False, str(path))
        for key, stored in _without_features(arrays, role, is_own).items():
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
