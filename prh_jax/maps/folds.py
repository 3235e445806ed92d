"""The folds that maps and probes are cross-validated on."""

import numbers
from typing import Any

import numpy as np
from jaxtyping import Int

from prh_jax import arrays

Indices = Int[np.ndarray, " rows"]


def as_groups(groups: Any, rows: int) -> Indices | None:
    """Labels of any type as integers from 0."""
    if groups is None:
        return None
    if (shape := arrays.as_array(groups, "groups").shape) != (rows,):
        raise ValueError(f"groups must hold one label for each of {rows} rows: {shape}.")
    return np.asarray(arrays.as_codes(groups, "groups", rows))


def split(rows: int, folds: int, groups: Any, seed: int) -> list[tuple[Indices, Indices]]:
    """The training and held-out rows of each fold.

    They are those of scikit-learn's shuffled `KFold` or `GroupKFold`, which takes longer to import
    than a small probe takes to fit.
    """
    codes, unit = as_groups(groups, rows), "rows" if groups is None else "groups"
    codes = np.arange(rows) if codes is None else codes
    count = int(codes.max(initial=-1)) + 1
    if not isinstance(folds, numbers.Integral) or not 2 <= folds <= count:
        raise ValueError(f"folds must be from 2 to the number of {unit} ({count}), not {folds}.")
    shares = np.array_split(np.random.RandomState(seed).permutation(count), folds)
    held_out = (np.isin(codes, share) for share in shares)
    return [(np.flatnonzero(~test), np.flatnonzero(test)) for test in held_out]
