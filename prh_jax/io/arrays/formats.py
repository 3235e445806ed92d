"""The table of file formats, which features and labels are both read through."""

import contextlib
import pathlib
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from etils import epath

from prh_jax.io.arrays import mat_files, torch_files
from prh_jax.io.arrays.csv_files import open_csv
from prh_jax.io.arrays.hdf5_files import open_hdf5
from prh_jax.io.arrays.numpy_files import open_npy, open_npz
from prh_jax.io.arrays.parquet_files import open_parquet
from prh_jax.io.arrays.safetensors_files import open_safetensors
from prh_jax.io.arrays.stored_arrays import Arrays, explaining_damage
from prh_jax.workdir import files


class Format(NamedTuple):
    """How the files with one suffix are read.

    Attributes:
      open: takes a local path, the file's name for messages, and a stack for anything that must
        stay open until the arrays are loaded. Returns the arrays.
      rank: only a folder's files of the lowest rank are read as features. Labels and metadata
        often lie beside them, in the formats of higher rank.
      is_table: whether the arrays are columns, each of which may be a single feature.
      as_features: rearranges the arrays where a known tool saves features in a layout of its own.
    """

    open: Callable[[pathlib.Path, str, contextlib.ExitStack], Arrays]
    rank: int = 0
    is_table: bool = False
    as_features: Callable[[Arrays, epath.Path], Arrays] = lambda arrays, _: arrays


FORMATS = {
    ".npy": Format(open_npy),
    ".npz": Format(open_npz),
    ".safetensors": Format(open_safetensors),
    ".pt": Format(torch_files.open_torch, as_features=torch_files.platonic_rep_features),
    ".pth": Format(torch_files.open_torch, as_features=torch_files.platonic_rep_features),
    ".h5": Format(open_hdf5, rank=1),
    ".hdf5": Format(open_hdf5, rank=1),
    ".mat": Format(mat_files.open_mat, rank=1, as_features=mat_files.vectors_as_rows),
    ".parquet": Format(open_parquet, rank=2, is_table=True),
    ".csv": Format(open_csv, rank=3, is_table=True),
    ".tsv": Format(open_csv, rank=3, is_table=True),
}


def format_of(path: epath.Path) -> Format:
    return FORMATS[path.suffix.lower()]


def open_arrays(path: epath.Path, stack: contextlib.ExitStack) -> Arrays:
    """A file's arrays, which can be loaded until `stack` closes. A remote file is copied first."""
    local = pathlib.Path(path)
    if files.is_remote(path):
        local = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name
        path.copy(local)
    with explaining_damage(str(path)):
        return format_of(path).open(local, str(path), stack)
