"""Pass 1 of the search: proposes each point's nearest others, from half of all the products.

The matrix of products is symmetric, so each square tile of it serves both its rows and its columns.
A device cuts its shard into blocks. Each block in turn *visits* the blocks before it at home, and
then those of the next devices, half way round the ring. So each row is offered every
other once.

Where the hardware gains by it, the products are of points that were rounded to 16 bits. A score has
the bound on its own error added, so no true score is higher, and `passes` can tell when a point
that was not proposed could still be a neighbour.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices, host
from prh_jax.backend.ring import Ring, Shard
from prh_jax.metrics.numerics.float32 import EPS, dot, round_up
from prh_jax.metrics.search import ranking, shortlists
from prh_jax.metrics.search.duplicates import Sets
from prh_jax.metrics.search.shortlists import Shortlists
from prh_jax.metrics.search.space import Space


class Block(NamedTuple):
    points: Float[Array, "side d"]  # rounded, in units of `unit`
    bias: Float[Array, " side"]  # what each point adds to its scores; -inf for an unused place
    labels: Int[Array, " side"]
    rows: Int[Array, " side"]


class Proposals(NamedTuple):
    """For the first row of each set in a shard: the nearest other sets, and a bound on the rest."""

    sets: Int[Array, "shard count"]  # -1 where there are too few
    ceiling: Float[Array, "shard 1"]  # no other set scores higher


def side_of(shard_rows: int) -> int:
    """The rows in a block: the most that suit the device, or fewer for blocks of equal size."""
    blocks = -(-shard_rows // choices.search_tile_side())
    return round_up(-(-shard_rows // blocks), shortlists.LONGEST_RUN)


def stops(devices: int) -> int:
    """The devices that a block visits: its own, and the next half of the ring."""
    return devices // 2 + 1


def meetings(visitor: Any, step: Any, blocks: Any, devices: int) -> tuple[Array, Array]:
    """How many of a device's blocks the block `visitor` meets, `step` devices from its home.

    At home, and at the opposite device, blocks visit each other both ways. There the visitor meets
    only those up to its own number, which is what the second result says.
    """
    is_mutual = 2 * step % devices == 0
    return jnp.where(is_mutual, visitor + 1, blocks), is_mutual


def _rounded(points: Array, unit: Array) -> Array:
    """The points in `choices.proposal_dtype`, with no subnormal number, which a GPU may drop."""
    kind = jnp.finfo(choices.proposal_dtype())
    # XLA may skip a cast and its inverse, but never this.
    return jax.lax.reduce_precision(points / unit, kind.nexp, kind.nmant).astype(kind.dtype)


def _error_margins(shard: Shard, space: Space, half: Array, unit: Array) -> Float[Array, " shard"]:
    """A margin for each point, such that two points' margins together bound their score's error."""
    margins = ranking.product_error(space, half, half)
    if choices.proposal_dtype() == np.float32:
        return margins
    # With e the length of a point's rounding error, Cauchy-Schwarz bounds a product's error by
    # e_q ‖x‖ + ‖q‖ e_x + e_q e_x. For any r, e_q ‖x‖ <= (e_q² / r + r ‖x‖²) / 2, which parts q from
    # x. It is tightest where r is the usual relative error.
    usual = float(jnp.finfo(choices.proposal_dtype()).eps) / 5
    errors = host.squared_lengths(_rounded(shard, unit).astype(np.float32) * unit - shard)
    # Tensor cores truncate as they add, by up to 5 float32 steps for every 16 products: allow 8.
    adding = EPS * (space.width / 2 + 8)
    return margins + errors * (1 / usual + 1) / 2 + (usual + adding) * half


def _scores(own: Block, visitor: Block, unit: Array) -> Float[Array, "side side"]:
    if own.points.dtype == np.float32:
        products = dot(own.points, visitor.points.T)
    else:
        products = jnp.matmul(own.points, visitor.points.T, preferred_element_type=np.float32)
    scores = products * unit**2 + own.bias[:, None] + visitor.bias
    return jnp.where(own.labels[:, None] == visitor.labels, -np.inf, scores)


def propose(
    ring: Ring, shard: Shard, space: Space, sets: Sets, count: int, by_distance: bool
) -> Proposals:
    """The `count` best sets for each, by an upper bound on -‖q - x‖² / 2, or else on q·x."""
    side, offset = side_of(len(shard)), ring.index * len(shard)
    # A power of two that puts the largest coordinate just under 2¹⁴, near the top of float16's
    # range. It is kept large enough for float32 to hold its square.
    unit = jnp.ldexp(np.float32(1), jnp.frexp(ring.max(jnp.abs(shard).max()))[1].clip(-40) - 14)
    half = space.half_squares()[ring.own_rows(shard)]
    bias = _error_margins(shard, space, half, unit) - half * by_distance

    # The rows to search come first, in random order: sorted, each tile would refill every list.
    members = sets.members
    is_searched = ring.owns(shard, members) & (sets.first[members] == members)
    is_searched &= space.labels[members] >= 0
    used = is_searched.sum(dtype=np.int32)
    (places,) = jnp.nonzero(is_searched, size=round_up(len(shard), side))
    is_used = (jnp.arange(len(places)) < used).reshape(-1, side)
    local = jnp.where(is_used, members[places].reshape(-1, side) - offset, 0)
    blocks = -(-ring.max(used) // side)

    def block(i: Array) -> Block:
        rows = local[i]
        own_bias = jnp.where(is_used[i], bias[rows], -np.inf)
        return Block(
            _rounded(shard[rows], unit), own_bias, sets.label[rows + offset], rows + offset
        )

    def updated(lists: Shortlists, i: Array, change: Callable) -> Shortlists:
        changed = change(jax.tree.map(lambda x: x[i], lists))
        return jax.tree.map(lambda x, y: x.at[i].set(y), lists, changed)

    def travel(j: Array, lists: Shortlists) -> Shortlists:
        """Takes block j of every device half way round the ring, and brings its lists home."""

        def stop(step: Array, state: tuple[Shortlists, Block, Shortlists]) -> tuple:
            lists, visitor, found = state
            met, is_mutual = meetings(j, step, blocks, ring.size)

            def meet(i: Array, state: tuple[Shortlists, Shortlists]) -> tuple:
                lists, found = state
                own = block(i)
                tile = _scores(own, visitor, unit)

                def served(home: Shortlists) -> Shortlists:
                    # Blocks of one number meet from both sides. Each meeting serves only the
                    # visitor, whose lists have filled by then and so admit little.
                    admit = functools.partial(shortlists.admit, home, tile, 1, visitor.rows)
                    return jax.lax.cond(is_mutual & (i == j), lambda: home, admit)

                return updated(lists, i, served), shortlists.admit(found, tile, 0, own.rows)

            lists, found = jax.lax.fori_loop(0, met, meet, (lists, found))
            return lists, *ring.pass_on((visitor, found))

        start = lists, block(j), shortlists.empty(count, side)
        lists, _, found = jax.lax.fori_loop(0, stops(ring.size), stop, start)
        found = ring.pass_on(found, -stops(ring.size))
        return updated(lists, j, lambda x: shortlists.merged(x, found))

    lists = jax.lax.fori_loop(0, blocks, travel, shortlists.empty(len(local), count, side))
    slots = jnp.arange(local.size, dtype=np.int32).reshape(local.shape)
    slot = jnp.zeros(len(shard), np.int32).at[jnp.where(is_used, local, len(shard))].set(slots)
    in_block, place = jnp.divmod(slot, side)
    return Proposals(lists.rows[in_block, :, place], lists.ceiling[in_block, place, None])
