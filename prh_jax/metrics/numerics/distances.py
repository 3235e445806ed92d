"""Euclidean distances between rows, accurate in float32 and with finite derivatives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from prh_jax.backend import host
from prh_jax.metrics.numerics.float32 import EPS, dot

# A difference this many times smaller than its terms keeps about four digits in float32.
_CANCELLATION = 2**9


def _by_products(x: Array, y: Array) -> tuple[Array, Array]:
    """Squared distances as ‖x‖² + ‖y‖² - 2 x·y; and ‖x‖² + ‖y‖², which sets their rounding."""
    lengths = jnp.square(x).sum(axis=1)[:, None] + jnp.square(y).sum(axis=1)
    return lengths - 2 * dot(x, y.T), lengths


@jax.custom_jvp
def squared_distances(
    x: Float[Array, "m d"], y: Float[Array, "n d"], own: Bool[Array, "m n"], floor: Array
) -> Float[Array, "m n"]:
    """Squared distances, each accurate relative to itself or to `floor`, whichever is greater.

    Products lose the distance between rows that are close together and far from the origin, such as
    those that share a huge activation. Such rows are measured again, by their differences. `own`
    marks the pairs of a row with itself, which get exactly 0.
    """
    squares, lengths = _by_products(x, y)
    squares = jnp.maximum(squares, 0)
    doubtful = (~own & (lengths > _CANCELLATION * jnp.maximum(squares, floor))).any(axis=1)
    (queue,) = jnp.nonzero(doubtful, size=len(x))

    def measure(i: Array, squares: Array) -> Array:
        return squares.at[queue[i]].set(jnp.square(x[queue[i]] - y).sum(axis=1))

    return jax.lax.fori_loop(0, doubtful.sum(), measure, jnp.where(own, 0, squares))


@squared_distances.defjvp
def _slope(values: tuple, changes: tuple) -> tuple[Array, Array]:
    """Differentiates the product form, since a loop of unknown length has no reverse mode."""
    (_, lengths), (change, _) = jax.jvp(_by_products, values[:2], changes[:2])
    squares = squared_distances(*values)
    # Between rows that differ by rounding alone the slope is noise, which `root` would magnify.
    return squares, jnp.where(squares > (16 * EPS) ** 2 * lengths, change, 0)


def root(squares: Array, least: Array | float = 0) -> Array:
    """The square root, or 0 for values up to `least`. Its gradient there is 0, not infinite."""
    xp, small = host.namespace(squares), squares <= least
    return xp.where(small, 0, xp.sqrt(xp.where(small, 1, squares)))
