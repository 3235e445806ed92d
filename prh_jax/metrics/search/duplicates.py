"""Groups equal points into sets, so that the search takes the products of each point only once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from prh_jax.backend.ring import Ring, Shard, block_size
from prh_jax.metrics.search.ranking import scramble
from prh_jax.metrics.search.space import Space

# Points are taken for equal if this many 32-bit hashes agree. Two different ones among 2²⁴ then
# collide less often than once in 10¹² searches.
_HASHES = 4


class Sets(NamedTuple):
    """Sets of equal points. A set is known by its first row; a point with no copy is a set too."""

    first: Int[Array, " N"]  # each row's set
    members: Int[Array, " N"]  # the rows, one set after another, with the sets in random order
    start: Int[Array, " N"]  # where each row's set starts in `members`
    size: Int[Array, " N"]  # the size of each row's set
    # The `exclude` label that all of the set's rows share, or else one that no other set has.
    label: Int[Array, " N"]


def _hashes(x: Shard) -> UInt32[Array, "rows hashes"]:
    salts = np.random.default_rng(0).integers(2**32, size=(_HASHES, 1, x.shape[1]), dtype=np.uint32)
    bits = jax.lax.bitcast_convert_type(x, np.uint32)
    return jnp.stack([scramble(bits + salt).sum(axis=1, dtype=np.uint32) for salt in salts], 1)


def find(ring: Ring, shard: Shard, space: Space) -> Sets:
    blocks = shard.reshape(-1, block_size(shard, 4096), shard.shape[1])
    hashes = ring.gather(jax.lax.map(_hashes, blocks).reshape(-1, _HASHES))
    # Equal points tie alike only if they have the same rounding error, and padding joins no set.
    others = jnp.stack([space.noise, space.extra_square, jnp.float32(space.labels < 0)], axis=1)
    hashes += _hashes(others)
    # Sorting by one hash is quick. A collision in it can split a set in two, which does no harm.
    members = jnp.argsort(hashes[:, 0], dtype=np.int32)
    places = jnp.arange(len(members), dtype=np.int32)
    opens_set = (hashes[members] != jnp.roll(hashes[members], 1, axis=0)).any(axis=1)
    start = jnp.zeros_like(places).at[members].set(jax.lax.cummax(jnp.where(opens_set, places, 0)))
    first = members[start]
    size = jnp.zeros_like(places).at[first].add(1)[first]
    is_mixed = jnp.zeros_like(places).at[first].max(jnp.int32(space.labels != space.labels[first]))
    return Sets(first, members, start, size, jnp.where(is_mixed[first], -2 - first, space.labels))
