"""The columns of a Parquet file. A column that holds a list of numbers in each row is a layer."""

import contextlib
import functools
import math
import pathlib
from typing import Any

import numpy as np

from prh_jax.backend import memory
from prh_jax.errors import UserError, require
from prh_jax.io.arrays.stored_arrays import Arrays, StoredArray, import_reader
from prh_jax.io.row_ids import is_id_name
from prh_jax.io.tables.delimited import is_unnamed


def _storage(column: Any) -> Any:
    """A column as one plain Arrow array, unwrapped from any extension type such as a tensor."""
    column = column.combine_chunks() if hasattr(column, "chunks") else column
    return getattr(column, "storage", column)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _item_type(kind: Any) -> Any:
    kind = getattr(kind, "storage_type", kind)
    return _item_type(kind.value_type) if _is_list(kind) else kind


def _holds_vectors(kind: Any) -> bool:
    import pyarrow as pa

    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    return _is_list(getattr(kind, "storage_type", kind)) and any(x(_item_type(kind)) for x in tests)


def _metadata_lists(schema: Any, lists: list[str]) -> set[str]:
    """The list columns that hold ids, tokens or sizes: integers over 8 bits, beside floats."""
    import pyarrow as pa

    items = {field.name: _item_type(field.type) for field in schema}
    floats = {name for name, item in items.items() if pa.types.is_floating(item)}
    if floats.isdisjoint(lists) and len(floats) <= max(3, len(schema) / 2):
        return set()
    return {name for name in lists if name not in floats and items[name].bit_width > 8}


def _vectors(column: Any, where: str) -> np.ndarray:
    """[rows, width], or [rows, layers, width] for a list of lists. A missing number is NaN."""
    kind, column = column.type, _storage(column)
    shape = [len(column)]
    while _is_list(column.type):
        lengths = column.value_lengths().fill_null(0).to_numpy()
        odd = np.flatnonzero((lengths != lengths[0]) | (lengths == 0))
        if len(odd):
            row, length = odd[0] // math.prod(shape[1:]), lengths[odd[0]]
            found = f"{length} values, not the {lengths[0]} of row 0," if length else "no values"
            raise UserError(
                f"{where} has {found} in row {row}, counting from 0; give every row a list of one "
                "length, or leave the column out."
            )
        shape.append(int(lengths[0]))
        column = column.flatten()
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.hasobject:  # Booleans with a null.
        values = values.astype(np.float32)
    values = values.reshape(shape[0], *(getattr(kind, "shape", None) or shape[1:]))
    # A tensor column's `shape` is as stored, and `permutation` gives the axes' logical order.
    permutation = getattr(kind, "permutation", None)
    return values.transpose(0, *np.add(permutation, 1)) if permutation else values


def _scalars(column: Any) -> np.ndarray:
    """A column of single values, as numbers with NaN for a null, or as text with "" for one."""
    if column.null_count and column.type == "bool":
        column = column.cast("float32")
    values = column.to_pandas()
    if values.dtype.kind in "biuf":
        return values.to_numpy()
    return np.array(["" if value is None else str(value) for value in column.to_pylist()])


def _index_levels(schema: Any) -> list[Any]:
    """pandas' index. Another library that rewrites the file keeps only the columns' names."""
    described = (schema.pandas_metadata or {}).get("index_columns", [])
    unnamed = [name for name in schema.names if name.startswith("__index_level_")]
    return [x for x in described if isinstance(x, dict) or x in schema.names] or unnamed


def unwritten_index(schema: Any, count: int) -> dict[str, range]:
    """A named pandas index of evenly spaced numbers, which is saved as metadata and no column."""
    described = [x for x in _index_levels(schema) if isinstance(x, dict) and x["name"]]
    ranges = {x["name"]: range(x["start"], x["stop"], x["step"]) for x in described}
    # A tool that drops rows may leave the metadata behind, and pandas then ignores it too.
    return {name: x for name, x in ranges.items() if len(x) == count and name not in schema.names}


def _index_of_ids(schema: Any) -> str | None:
    """The name of pandas' index column, unless it may be row numbers or there is an `id` column."""
    import pyarrow as pa

    index = _index_levels(schema)
    if len(index) != 1 or not isinstance(index[0], str) or any(map(is_id_name, schema.names)):
        return None
    is_numbers = pa.types.is_integer(schema.field(index[0]).type)
    return None if is_numbers and is_unnamed(index[0]) else index[0]


def open_parquet(path: pathlib.Path, where: str, _: contextlib.ExitStack) -> Arrays:
    parquet = import_reader("pyarrow.parquet", "pyarrow", "'prh_jax[parquet]'", where)
    options = {"page_checksum_verification": True}
    with parquet.ParquetFile(path, **options) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        require(count, f"{where} has no rows; save it again.")
        require(
            len(set(schema.names)) == len(schema), f"{where} repeats a column's name; rename it."
        )
        lists = [field.name for field in schema if _holds_vectors(field.type)]
        first = next(file.iter_batches(batch_size=1, columns=lists)) if lists else None
        if not lists:  # Every column is wanted, and there may be thousands.
            memory.check(f"Reading {where}", 16 * count * len(schema), "save fewer rows")
        whole = None if lists else file.read()

    def read(name: str, described: str) -> np.ndarray:
        if whole is not None:
            return _scalars(whole[name])
        with parquet.ParquetFile(path, **options) as file:
            column = file.read(columns=[name])[name]
        return _vectors(column, described) if name in lists else _scalars(column)

    arrays: Arrays = {}
    index, metadata = _index_of_ids(schema), _metadata_lists(schema, lists)
    levels = _index_levels(schema)
    for name in schema.names:
        described = f"{where}, column {name!r},"
        width: tuple[int, ...] = ()
        if first and name in metadata:
            width = (len(first[name][0].as_py() or ()),)
        elif first and name in lists:
            width = _vectors(first[name], described).shape[1:]
        load, is_metadata = functools.partial(read, name, described), name in (*metadata, *levels)
        key = "ids" if name == index else name
        arrays[key,] = StoredArray(described, (count, *width), load, is_metadata)
    for name, numbers in unwritten_index(schema, count).items():
        counts_rows = numbers.start in (0, 1) and numbers.step == 1
        key = name if counts_rows or any(map(is_id_name, schema.names)) else "ids"
        load = functools.partial(np.array, numbers)
        arrays[key,] = StoredArray(f"{where}, index {name!r},", (count,), load, is_metadata=True)
    return arrays
