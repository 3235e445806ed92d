"""Representational similarity analysis (RSA), from features or from dissimilarity matrices."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.backend import float64, threads
from prh_jax.metrics import dissimilarities
from prh_jax.metrics.core import Job, Measure, score_pair
from prh_jax.metrics.hsic import kernels
from prh_jax.metrics.inputs import Indices, Matrix
from prh_jax.metrics.numerics.float32 import clipped, dot

_EPS64 = float(np.finfo(np.float64).eps)


def _average_ranks(values: Float[Array, " pairs"], tolerance: float) -> Float[Array, " pairs"]:
    """Ranks, from -1/2 to 1/2, of float64 values from -1 to 1.

    A value takes the mean rank of all those within `tolerance` of it, so values that are equal but
    for rounding tie. Tying each to its successor would chain a dense run into one tie.
    """
    # Sorting integers is several times quicker than sorting floats.
    keys, window = (values * 2.0**60).astype(jnp.int64), int(tolerance * 2.0**60)
    keys, source = jax.lax.sort((keys, jnp.arange(len(keys), dtype=jnp.int32)), num_keys=1)
    below, through = jnp.searchsorted(keys, keys - window), jnp.searchsorted(keys, keys + window)
    ranks = (below + through - len(keys)).astype(jnp.float32) / np.float32(2 * len(keys))
    return jnp.zeros_like(ranks).at[source].set(ranks, unique_indices=True)


def _pairs(n: int) -> tuple[Array, Array]:
    """The row and the column of every pair of different samples, once each."""
    # Row i with the next n // 2 rows, wrapping round, lists each pair once; for even n the last
    # offset lists its pairs twice.
    offsets, rows = jnp.divmod(jnp.arange(n * (n - 1) // 2, dtype=jnp.int32), n)
    return rows, (rows + offsets + 1) % n


def _symmetric(ranks: Float[Array, " pairs"], n: int, finite: Array) -> kernels.Gram:
    """The ranks of `_pairs` as a symmetric matrix of unit norm; all NaN unless `finite`."""
    matrix = jnp.zeros((n, n), jnp.float32).at[_pairs(n)].set(ranks)
    return kernels.unit_gram(jnp.where(finite, matrix + matrix.T, jnp.nan))


@jax.jit
def _prepare_given(x: Array) -> kernels.Gram:
    """The ranks of a user's dissimilarities, reversed so that higher means more alike.

    They tie only when they are equal, since nothing is known of how they were rounded.
    """
    rows, columns = _pairs(len(x))
    values = x[jnp.minimum(rows, columns), jnp.maximum(rows, columns)].astype(jnp.float64)
    ordered = jnp.sort(values, stable=False)
    below, through = (jnp.searchsorted(ordered, values, side) for side in ("left", "right"))
    ranks = (len(values) - below - through).astype(jnp.float32) / np.float32(2 * len(values))
    return _symmetric(ranks, len(x), jnp.isfinite(values).all())


@jax.jit
def _prepare(x: Array) -> kernels.Gram:
    """The ranks of the rows' correlations, which are taken in float64.

    A few massive columns put every correlation within 1e-6 of 1, where float32 has ten values.
    """
    n, width = x.shape
    x = jax.lax.stop_gradient(x).astype(jnp.float64)
    x = x - x[:, :1]
    x = x / jnp.abs(x).max(axis=1, keepdims=True)
    x = x - x.mean(axis=1, keepdims=True)
    x = x / jnp.linalg.norm(x, axis=1, keepdims=True)
    ranks = _average_ranks(dot(x, x.T)[_pairs(n)], max(width, 64) * _EPS64)
    return _symmetric(ranks, n, jnp.isfinite(x).all())


@dataclasses.dataclass(frozen=True, kw_only=True)
class RSA(Measure, kernels.StoredGrams):
    precomputed: bool | str = False

    costly_interval = False

    def is_given(self, side: int) -> bool:
        """Whether that side holds dissimilarities in place of features."""
        return dissimilarities.sides(self.precomputed)[side]

    def plan(self, job: Job) -> Self:
        kernels.require_room("RSA", job)
        return self

    def prepare(self, x: Matrix, side: int) -> kernels.Gram:
        return float64.program(_prepare_given if self.is_given(side) else _prepare, x)

    def read(self, x: Any, name: str, side: int) -> Any:
        return dissimilarities.as_square(x, name) if self.is_given(side) else x

    def take(self, x: Matrix, rows: Indices, side: int) -> Matrix:
        return x[rows][:, rows] if self.is_given(side) else x[rows]

    def flaw(self, x: Matrix) -> str | None:
        rows = np.flatnonzero(x.min(axis=1) == x.max(axis=1))
        if not len(rows) or (self.is_given(0) and self.is_given(1)):
            return None
        what = "all zero" if (x[rows[0]] == 0).all() else "the same in every column"
        return f"has row {rows[0]} {what} ({len(rows)} in all), and such a row has no correlation"

    def final(self, scores: Matrix) -> Matrix:
        return clipped(scores, -1.0, 1.0)

    def scratch_bytes(self, job: Job) -> int:
        """The n x n arrays that rank one matrix. Large ones take turns, so threads share them."""
        return 44 * job.n**2 // threads.streams()


@with_checked_options
def rsa(
    a: Float[Any, "..."], b: Float[Any, "..."], *, precomputed: bool | str = False
) -> Float[Array, ""]:
    """Representational similarity analysis: whether the same pairs of rows are alike in both.

        rsa = Spearman's correlation, over i < j, of 1 - corr(a_i, a_j) with 1 - corr(b_i, b_j)

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.
        precomputed: True if both sides hold dissimilarities in place of features, or "a" or "b" if
            that side alone does. Each is a symmetric [n, n] matrix, whose diagonal is ignored, or
            its upper triangle as SciPy's `pdist` gives it. `calibrate` then permutes the rows and
            the columns together.

    Returns:
        A score from -1 to 1. A row whose features are all equal has no correlation with another,
        and gives NaN.

    Example:
        >>> a = np.random.default_rng(0).normal(size=(20, 5))
        >>> round(float(rsa(a, 2 * a + 1)), 3)
        1.0
        >>> square = [[0, 1, 2], [1, 0, 3], [2, 3, 0]]
        >>> round(float(rsa(square, [10, 30, 20], precomputed=True)), 3)
        0.5

    References:
        Kriegeskorte, Mur and Bandettini, "Representational similarity analysis: connecting the
        branches of systems neuroscience", 2008.
    """
    return score_pair(RSA, a, b, precomputed=precomputed)
