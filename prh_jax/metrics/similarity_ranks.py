"""Representational similarity analysis: the one metric that holds n x n matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from prh_jax.metrics import kernels
from prh_jax.metrics.core import EPS, Job, Metric, dot, score_pair
from prh_jax.metrics.inputs import Matrix

# The entries of all layers' rank matrices together: 2 GiB, and two layers of 16,384 rows.
MAX_ENTRIES = 2**29


def _average_ranks(values: Array, tolerance: float) -> Array:
    """Ranks from 0. Values share a rank when they are equal, or within `tolerance` of the top."""
    values = jnp.where(values > 1 - tolerance, 1, values)
    places = jnp.arange(len(values), dtype=jnp.int32)
    # Sorting the bits as integers is several times quicker than sorting floats.
    bits = jax.lax.bitcast_convert_type(values + 0.0, jnp.int32)
    ordered, source = jax.lax.sort(
        (jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits), places), num_keys=1
    )
    steps = ordered[1:] != ordered[:-1]
    first = jax.lax.cummax(jnp.where(jnp.pad(steps, (1, 0)), places, 0))
    last = jax.lax.cummin(jnp.where(jnp.pad(steps, (0, 1)), places, places[-1]), reverse=True)
    return jnp.zeros_like(values).at[source].set((first + last).astype(jnp.float32) / 2)


@jax.jit
def _prepare(x: Array) -> kernels.Gram:
    n = len(x)
    x = x.astype(jnp.float32)
    x = x - x[:, :1]
    x = x / jnp.abs(x).max(axis=1, keepdims=True)
    x = x - x.mean(axis=1, keepdims=True)
    x = x / jnp.linalg.norm(x, axis=1, keepdims=True)

    # Row i with the next n // 2 rows, wrapping round, lists each pair once; for even n the last
    # offset lists its pairs twice.
    rows, offsets = jnp.divmod(jnp.arange(n * (n - 1) // 2), n)[::-1]
    columns = (rows + offsets + 1) % n
    ranks = _average_ranks(dot(x, x.T)[rows, columns], 8 * EPS)
    ranks = (ranks - (len(ranks) - 1) / 2) / len(ranks)
    matrix = jnp.zeros((n, n), jnp.float32).at[rows, columns].set(ranks)
    return kernels.unit_gram(jnp.where(jnp.isfinite(x).all(), matrix + matrix.T, jnp.nan))


def define(job: Job) -> Metric:
    layers = len(job.widths_a + job.widths_b)
    limit = int((MAX_ENTRIES / layers) ** 0.5)
    if not 3 <= job.n <= limit:
        raise ValueError(
            f"RSA is quadratic in rows: with {layers} layers it takes from 3 to {limit:,} rows, "
            f"not {job.n:,}. Use fewer rows or layers, or another metric."
        )

    def prepare(x: Matrix, side: int) -> kernels.Gram:
        # Shifting before narrowing keeps the spread of float64 data with a huge offset.
        with np.errstate(all="ignore"):
            return _prepare(x - x[:, :1] if x.dtype == np.float64 else x)

    return kernels.gram_metric(prepare)


def rsa(a: Any, b: Any) -> Float[Array, ""]:
    """Spearman's correlation of the two sides' correlation distances (Kriegeskorte et al., 2008).

    A row whose features are all equal has no correlation with another, and gives NaN.
    """
    return score_pair(define, a, b)
