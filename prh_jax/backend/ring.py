"""Programs in which each device works on its own shard of the rows, and the collectives they use.

The same program runs on one device, where every collective is the identity.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from prh_jax.backend import devices

Shard = Float[Array, "shard d"]


@dataclasses.dataclass(frozen=True)
class Ring:
    """The `size` devices along the mesh's `axes`, in order, as one of them sees the others."""

    axes: tuple[str, ...]
    size: int

    @property
    def index(self) -> Any:
        return jax.lax.axis_index(self.axes) if self.size > 1 else 0

    def sum(self, tree: PyTree) -> PyTree:
        return jax.lax.psum(tree, self.axes) if self.size > 1 else tree

    def max(self, x: Array) -> Array:
        return jax.lax.pmax(x, self.axes) if self.size > 1 else x

    def gather(self, tree: PyTree) -> PyTree:
        """Every device's arrays, joined along their first axis."""
        return jax.lax.all_gather(tree, self.axes, tiled=True) if self.size > 1 else tree

    def swap(self, x: Float[Array, "devices ..."]) -> Float[Array, "devices ..."]:
        """Sends `x[i]` to device i. Entry j of the result is what device j sent here."""
        return jax.lax.all_to_all(x, self.axes, 0, 0) if self.size > 1 else x

    def pass_on(self, tree: PyTree, steps: int = 1) -> PyTree:
        """Sends the arrays `steps` devices round the ring, and returns those that arrive here."""
        if steps % self.size == 0:
            return tree
        moves = [(i, (i + steps) % self.size) for i in range(self.size)]
        return jax.lax.ppermute(tree, self.axes, moves)

    def from_device(self, x: Array, device: Array) -> Array:
        """That device's `x`, on every device."""
        return self.sum(jnp.where(self.index == device, x, 0))

    def own_rows(self, shard: Array) -> Int[Array, " shard"]:
        """The indices, in the whole matrix, of this device's rows."""
        return self.index * len(shard) + jnp.arange(len(shard), dtype=np.int32)

    def all_rows(self, shard: Array, block: int) -> Int[Array, "blocks block"]:
        """The indices of every device's rows, in blocks of this size."""
        return jnp.arange(self.size * len(shard), dtype=np.int32).reshape(-1, block)

    def owns(self, shard: Array, rows: Array) -> Array:
        return rows // len(shard) == self.index

    def owned(self, shard: Shard, rows: Array) -> Float[Array, "... d"]:
        """`x[rows]` of the whole matrix, with zeros for the rows that other devices hold."""
        if self.size == 1:
            return shard[rows]
        here = self.owns(shard, rows)
        return jnp.where(here[..., None], shard[jnp.where(here, rows % len(shard), 0)], 0)

    def fetch(self, shard: Shard, rows: Array) -> Float[Array, "... d"]:
        """`x[rows]` of the whole matrix. Every device must ask for the same rows."""
        return self.sum(self.owned(shard, rows))

    def exchange(self, shard: Shard, rows: Int[Array, "devices block"]) -> Float[Array, "block d"]:
        """Sends `x[rows[i]]` to each device i, and returns the rows that this device receives."""
        # Gloo's `psum_scatter` can corrupt a large block (github.com/jax-ml/jax/issues/40830).
        return self.swap(self.owned(shard, rows)).sum(axis=0, dtype=shard.dtype)

    def exchanges(
        self, shard: Shard, permutation: Int[Array, " padded"]
    ) -> Int[Array, "turns devices block"]:
        """The `rows` for a series of `exchange` calls that give each device its permuted shard.

        Moving a block at a time keeps the buffers of the all-to-all small beside the shard.
        """
        block = block_size(shard, min(max(len(shard) // (8 * self.size), 32), 4096))
        return permutation.reshape(self.size, -1, block).swapaxes(0, 1)


def on_shards(function: Callable[..., Any], shards: Any, *replicated: Any) -> Any:
    """Runs `function(ring, shards, *replicated)` on each device. It must return the same on all."""
    ring = Ring(devices.axes(), devices.device_count())
    if ring.size == 1:
        return function(ring, shards, *replicated)
    return jax.shard_map(
        lambda *arguments: function(ring, *arguments),
        in_specs=(P(ring.axes), *(P() for _ in replicated)),
        out_specs=P(),
        check_vma=False,
    )(shards, *replicated)


def block_size(shard: Array, most: int) -> int:
    """The largest power of two, up to `most`, that cuts a shard into equal blocks of rows."""
    return math.gcd(len(shard), 2 ** int(math.log2(max(most, 1))))
