"""The records of a Parquet file, a few at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prh_jax.io.arrays.parquet_files import unwritten_index
from prh_jax.io.arrays.stored_arrays import explaining_damage, import_reader
from prh_jax.io.tables.records import Record

_ROWS_AT_ONCE = 16
# Without a buffer Arrow reads a whole column of a row group, and pandas writes only one group.
_STREAMED = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores a class as its number, and the names in the file's metadata."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {
        name: x["names"] for name, x in features.items() if isinstance(x, dict) and "names" in x
    }


def read(path: Path) -> Iterator[Record]:
    parquet = import_reader("pyarrow.parquet", "pyarrow", "'prh_jax[parquet]'", str(path))
    with explaining_damage(str(path)), parquet.ParquetFile(path, **_STREAMED) as file:
        classes = _class_names(file.schema_arrow)
        columns = [x for x in file.schema_arrow.names if not x.startswith("__index_level_")]
        index = unwritten_index(file.schema_arrow, file.metadata.num_rows)
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
        for row, record in enumerate(x for batch in batches for x in batch.to_pylist()):
            for column in classes.keys() & record.keys():
                number = record[column]
                # A test split with secret labels has -1.
                is_known = number is not None and number >= 0
                record[column] = classes[column][number] if is_known else None
            yield record | {name: numbers[row] for name, numbers in index.items()}
