"""The Gaussian (RBF) kernel of CKA, and its default width: the median distance between rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from prh_jax.metrics.hsic import distance_kernel
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.distances import root, squared_distances
from prh_jax.metrics.numerics.float32 import EPS

_MEDIAN_ROWS = 1024


@jax.custom_jvp
def _middle_two(values: Array) -> Array:
    """The two middle values among the positive ones, whose mean is their median.

    Positive floats sort as their bits do, and bisecting on those is far quicker than a sort.
    """
    bits = jax.lax.bitcast_convert_type(values, jnp.int32)
    zeros = (bits == 0).sum()
    count = bits.size - zeros
    ranks = zeros + jnp.stack([(count - 1) // 2, count // 2])

    def refine(bit: Array, low: Array) -> Array:
        trial = low | 1 << (30 - bit).astype(jnp.int32)
        return jnp.where((bits < trial[:, None]).sum(axis=1) <= ranks, trial, low)

    middle = jax.lax.fori_loop(0, 31, refine, jnp.zeros(2, jnp.int32))
    return jax.lax.bitcast_convert_type(middle, jnp.float32)


@_middle_two.defjvp
def _slope(values: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    """The median's derivative, which bisection lacks. Without it a loss would reward rescaling."""
    middle = _middle_two(*values)
    # The median's entries are found by nearness, since XLA may recompute and re-round `values`.
    gaps = jnp.abs(values[0] - middle[:, None])
    there = gaps <= gaps.min(axis=1, keepdims=True) + 2 * EPS * middle[:, None]
    return middle, jnp.where(there, changes[0], 0).sum(axis=1) / there.sum(axis=1, dtype="f")


def in_sigmas(x: Array, sigma: Array | None, n: int | None = None) -> Array:
    """The centred rows divided by sigma, or by their median distance. Rows from `n` are padding."""
    centre = centring.trimmed(centring.fit_traced(x, n), centring.sample(x, n))
    points = centre(x)
    if sigma is not None:
        return points / (jnp.float32(sigma) * centre.gain.max())
    sample = points[np.random.default_rng(0).permutation(n or len(x))[:_MEDIAN_ROWS]]
    # Rows that differ only by rounding are copies. Counting them would pull the median to 0.
    copies = jnp.square(4 * EPS * centre.first * centre.gain).sum()
    squares = squared_distances(sample, sample, jnp.eye(len(sample), dtype=bool), copies)
    return points / _middle_two(root(squares, copies).ravel()).mean()


def _less_one(squares: Array) -> Array:
    """exp(-d² / 2) - 1. Centring removes the 1, and without it a wide sigma loses no digits."""
    return jnp.expm1(-squares / 2)


GAUSSIAN = distance_kernel.Kernel(in_sigmas, _less_one, floor=1)
