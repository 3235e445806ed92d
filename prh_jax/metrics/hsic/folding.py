"""A symmetric n x n matrix in half the space, and from half the arithmetic.

Row i keeps the n // 2 + 1 entries from its diagonal onwards, wrapping round. Those list each pair
of rows once, or twice for the pairs that are exactly n / 2 apart.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import devices
from prh_jax.metrics.core import Permutation
from prh_jax.metrics.numerics.float32 import dot


def width(n: int) -> int:
    return n // 2 + 1


def weights(n: int) -> Float[np.ndarray, " width"]:
    """How many entries of the whole matrix each column stands for."""
    return np.where(2 * np.arange(width(n)) % n > 0, 2, 1).astype(np.float32)


def from_diagonal(rows: Array, starts: Int[Array, " rows"], count: int) -> Array:
    """`count` entries of each row, from its own start."""
    return jax.vmap(lambda row, i: jax.lax.dynamic_slice_in_dim(row, i, count))(rows, starts)


def columns(n: int) -> Int[Array, "n width"]:
    """The column of the whole matrix that each entry comes from."""
    return (jnp.arange(n)[:, None] + jnp.arange(width(n))) % n


class Folded(NamedTuple):
    entries: Float[Array, "n width"]

    def _at(self, rows: Array, columns: Array) -> Array:
        n, kept = self.entries.shape
        ahead = columns - rows
        ahead = jnp.where(ahead < 0, ahead + n, ahead)
        places = jnp.where(ahead < kept, rows * kept + ahead, columns * kept + n - ahead)
        return (
            self.entries.ravel()
            .at[places]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
        )

    def rows(self, rows: Int[Array, " rows"]) -> Float[Array, "rows n"]:
        """These rows of the whole matrix."""
        return self._at(rows[:, None], jnp.arange(len(self.entries)))

    def permuted(self, permutation: Permutation) -> "Folded":
        return Folded(self._at(permutation[:, None], permutation[columns(len(permutation))]))

    def inner_product(self, other: "Folded") -> Array:
        return (self.entries * other.entries * weights(len(self.entries))).sum(axis=1).sum()


def gram(x: Float[Array, "n d"]) -> Folded:
    """x xᵀ, a band of rows at a time."""
    n = len(x)
    # A band of s rows spans s + n / 2 columns, so narrow ones waste the least.
    count = max(min(n // 128, 16), devices.device_count())
    size = -(-n // count)

    @jax.checkpoint
    def band(i: Array, wrapped: Array) -> Array:
        spanned = jax.lax.dynamic_slice_in_dim(wrapped, i * size, size + width(n) - 1)
        return from_diagonal(dot(spanned[:size], spanned.T), jnp.arange(size), width(n))

    wrapped = x[jnp.arange(count * size + width(n)) % n]
    return Folded(devices.split_map(band, count, wrapped).reshape(-1, width(n))[:n])
