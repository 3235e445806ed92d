"""Dissimilarity matrices as users hold them, square or condensed, for `rsa(precomputed=...)`."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy

from prh_jax.arrays import as_array
from prh_jax.errors import require
from prh_jax.metrics import inputs
from prh_jax.metrics.inputs import Matrix

# The asymmetry that is put down to rounding, as a fraction of the matrix's largest entry.
_LOPSIDED = 1e-3


def sides(precomputed: Any) -> tuple[bool, bool]:
    """Whether a, and whether b, holds dissimilarities."""
    if isinstance(precomputed, bool | np.bool_):
        return bool(precomputed), bool(precomputed)
    require(
        isinstance(precomputed, str) and precomputed in ("a", "b"),
        f"precomputed={precomputed!r} is not one of True, False, 'a', 'b'.",
    )
    return precomputed == "a", precomputed == "b"


def _expanded(x: Matrix, name: str) -> Matrix:
    """The square matrix of a condensed one, which lists the upper triangle row by row."""
    n = (1 + math.isqrt(1 + 8 * len(x))) // 2
    require(
        n * (n - 1) // 2 == len(x),
        f"{name} has {len(x):,} values, but a condensed matrix of n samples has n (n - 1) / 2, "
        "with no diagonal.",
    )
    if not inputs.is_traced(x):
        return scipy.spatial.distance.squareform(np.asarray(x))
    upper = jnp.zeros((n, n), x.dtype).at[np.triu_indices(n, 1)].set(x)
    return upper + upper.T


def _checked(x: np.ndarray, name: str) -> np.ndarray:
    """Checks a square matrix. Returns a copy with a zero diagonal, as it is often saved as NaN."""
    diagonal, x = x.diagonal().astype(float), x.astype(np.float32 if x.dtype == "f" else float)
    np.fill_diagonal(x, 0)
    inputs.require_finite({name: x})
    require(
        np.abs(x - x.T).max() <= _LOPSIDED * np.abs(x).max(),
        f"{name} is not symmetric, so it is no matrix of dissimilarities. If one triangle holds "
        "them, pass that in condensed form; if it holds features, check `precomputed`.",
    )
    if (diagonal > 0).all() and (diagonal >= x.max(axis=1)).all():
        inputs.warn(
            f"{name} is largest on its diagonal, like a matrix of similarities, which would "
            "reverse the score's sign. Pass 1 - similarity."
        )
    return x


def as_square(x: Any, name: str) -> Matrix:
    x = as_array(x, name)
    require(
        x.ndim == 1 or (x.ndim == 2 and len(x) == x.shape[1]),
        f"{name} has shape {x.shape}, but precomputed dissimilarities are [n, n] or condensed to "
        "[n (n - 1) / 2]. Pass several as a dict, and precomputed='a' or 'b' for one side alone.",
    )
    (x,) = inputs.as_matrices({name: _expanded(x, name) if x.ndim == 1 else x}).values()
    return x if inputs.is_traced(x) else _checked(np.asarray(x), name)
