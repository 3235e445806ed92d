"""The search of `passes`, where each device holds only its shard of the points.

The points never move. Each block of queries is sent to every device, which offers the best of its
own rows with their distances, and `ranking` chooses among the offers as it does on one device.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices, host, sharded
from prh_jax.backend.devices import AXIS
from prh_jax.backend.sharded import Shard
from prh_jax.metrics.numerics.float32 import dot
from prh_jax.metrics.search import ranking, selection
from prh_jax.metrics.search.ranking import Found
from prh_jax.metrics.search.space import Space


def _lengths_only(space: Space) -> Space:
    """The space with each point replaced by its length: all that `ranking` needs replicated."""
    return space._replace(points=jnp.sqrt(host.squared_lengths(space.points))[:, None])


def _queries_at_once(shard: Shard, count: int) -> int:
    """A block size at which neither the scores nor the candidates' points outgrow the shard."""
    width = shard.shape[1]
    limits = choices.queries_per_block(len(shard)), choices.queries_per_reranking(count * width)
    return sharded.block_size(shard, min(*limits, max(len(shard) // (4 * count), 8)))


@jax.jit(static_argnames=("k", "by_distance"))
def _by_products(space: Space, tie_seed: Array, k: int, by_distance: bool) -> Found:
    """Passes 1 and 2 in one, since a candidate's point is at hand only on its own device."""

    def on_device(shard: Shard, lengths: Space, half: Array, tie_seed: Array) -> Found:
        own, count = sharded.own_rows(shard), min(k + ranking.SPARE, len(half))
        bias = jnp.where(lengths.labels[own] < 0, -jnp.inf, -half[own] if by_distance else 0)

        def answer(rows: Array) -> Found:
            queries = sharded.fetch(shard, rows)
            barred = lengths.labels[own, None] == lengths.labels[rows]
            scores = jnp.where(barred, -jnp.inf, dot(shard, queries.T) + bias[:, None])
            best = selection.largest(scores, min(count, len(shard)))
            columns = own[best.T]
            distance = ranking.between(lengths, rows, columns, queries, shard[best.T], by_distance)
            offers = selection.take(scores, best).T, columns, distance
            scores, *offered = jax.lax.all_gather(offers, AXIS, axis=1, tiled=True)
            scores, places = selection.top_k(scores, count)
            columns, distance = (jnp.take_along_axis(x, places, axis=1) for x in offered)
            beyond = ranking.by_scores(lengths, half, columns, scores, k, by_distance, rows)[1]
            return ranking.rerank(
                lengths, rows, columns, distance, beyond, tie_seed, k, by_distance
            )

        blocks = jax.lax.map(answer, sharded.all_rows(shard, _queries_at_once(shard, count)))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), blocks)

    return sharded.on_shards(
        on_device, space.points, _lengths_only(space), space.half_squares(), tie_seed
    )


@jax.jit(static_argnames=("k", "by_distance"))
def _by_distances(space: Space, found: Found, tie_seed: Array, k: int, by_distance: bool) -> Found:
    """Pass 3: measures each unsettled query against every row."""

    def on_device(shard: Shard, lengths: Space, found: Found, tie_seed: Array) -> Found:
        unsettled, own = ~found.settled & (lengths.labels >= 0), sharded.own_rows(shard)
        (queue,), count = jnp.nonzero(unsettled, size=len(unsettled)), unsettled.sum()
        columns = jnp.arange(len(unsettled), dtype=np.int32)
        # Each device holds several [step, n] arrays, which must stay small beside its shard.
        step = min(choices.queries_per_exhaustive_search(), max(shard.size // (16 * len(queue)), 1))

        def turn(i: Array, found: Found) -> Found:
            # Places past the end of the queue repeat its last row, and so write the same answer.
            rows = queue[jnp.minimum(i * step + jnp.arange(step), count - 1)]
            queries = sharded.fetch(shard, rows)
            distance = ranking.between(lengths, rows, own, queries, shard, by_distance)
            distance = jax.lax.all_gather(distance, AXIS, axis=1, tiled=True)
            answers = ranking.by_draws(lengths, rows, columns, distance, tie_seed, k, by_distance)
            return jax.tree.map(lambda x, y: x.at[rows].set(y), found, answers)

        return jax.lax.fori_loop(0, -(-count // step), turn, found)

    return sharded.on_shards(on_device, space.points, _lengths_only(space), found, tie_seed)


def search(space: Space, n: int, tie_seed: Array, k: int, by_distance: bool) -> Found:
    """`passes.search`, for sharded points."""
    found = _by_products(space, tie_seed, k, by_distance)
    if np.asarray(found.settled)[:n].all():
        return found
    return _by_distances(space, found, tie_seed, k, by_distance)


def similarities(space: Space, lists: Int[Array, "n k"]) -> Float[Array, "n k"]:
    """CKNNA's kernel: the inner product of each row with each of its listed neighbours."""

    def on_device(shard: Shard, origin: Array, lists: Array) -> Array:
        def products(rows: Array) -> Array:
            queries = sharded.fetch(shard, rows) + origin
            theirs = (sharded.owned(shard, lists[rows]) * queries[:, None]).sum(axis=-1)
            return jax.lax.psum(theirs, AXIS) + (queries * origin).sum(axis=1, keepdims=True)

        blocks = sharded.all_rows(shard, _queries_at_once(shard, lists.shape[1]))
        return jax.lax.map(products, jnp.minimum(blocks, len(lists) - 1))

    values = sharded.on_shards(on_device, space.points, space.origin, lists)
    return values.reshape(-1, lists.shape[1])[: len(lists)]
