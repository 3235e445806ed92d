"""The search of `passes`, where each device holds only its share of the points.

The points never move. Each block of queries is sent to every device, which offers the best of its
own rows with their distances, and `ranking` chooses among the offers as it does on one device.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices, host, sharded
from prh_jax.backend.devices import AXIS
from prh_jax.backend.sharded import Share
from prh_jax.metrics.numerics.float32 import dot
from prh_jax.metrics.search import ranking, selection
from prh_jax.metrics.search.ranking import Found
from prh_jax.metrics.search.space import Space


def _outline(space: Space) -> Space:
    """The space with each point's length in its place, which is all that ranking reads of it."""
    return space._replace(points=jnp.sqrt(host.squared_lengths(space.points))[:, None])


def _queries_at_once(share: Share, count: int) -> int:
    """So many that neither their scores nor their `count` rows each outgrow the device's share."""
    width = share.shape[1]
    limits = choices.queries_per_block(len(share)), choices.queries_per_reranking(count * width)
    return sharded.block_size(share, min(*limits, max(len(share) // (4 * count), 8)))


@jax.jit(static_argnames=("k", "by_distance"))
def _by_products(space: Space, tie_seed: Array, k: int, by_distance: bool) -> Found:
    def on_device(share: Share, outline: Space, half: Array, tie_seed: Array) -> Found:
        own, count = sharded.own_rows(share), min(k + ranking.SPARE, len(half))
        bias = jnp.where(outline.labels[own] < 0, -jnp.inf, -half[own] if by_distance else 0)

        def answer(rows: Array) -> Found:
            queries = sharded.fetch(share, rows)
            barred = outline.labels[own, None] == outline.labels[rows]
            scores = jnp.where(barred, -jnp.inf, dot(share, queries.T) + bias[:, None])
            best = selection.largest(scores, min(count, len(share)))
            columns = own[best.T]
            distance = ranking.between(outline, rows, columns, queries, share[best.T], by_distance)
            offers = selection.take(scores, best).T, columns, distance
            scores, *offered = jax.lax.all_gather(offers, AXIS, axis=1, tiled=True)
            scores, places = selection.top_k(scores, count)
            columns, distance = (jnp.take_along_axis(x, places, axis=1) for x in offered)
            beyond = ranking.by_scores(outline, half, columns, scores, k, by_distance, rows)[1]
            return ranking.among_measured(
                outline, rows, columns, distance, beyond, tie_seed, k, by_distance
            )

        blocks = jax.lax.map(answer, sharded.all_rows(share, _queries_at_once(share, count)))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), blocks)

    return sharded.on_shares(
        on_device, space.points, _outline(space), space.half_squares(), tie_seed
    )


@jax.jit(static_argnames=("k", "by_distance"))
def _by_distances(space: Space, found: Found, tie_seed: Array, k: int, by_distance: bool) -> Found:
    """Measures each row that is still in doubt against every row."""

    def on_device(share: Share, outline: Space, found: Found, tie_seed: Array) -> Found:
        doubtful, own = ~found.settled & (outline.labels >= 0), sharded.own_rows(share)
        (queue,), count = jnp.nonzero(doubtful, size=len(doubtful)), doubtful.sum()
        columns = jnp.arange(len(doubtful), dtype=np.int32)
        # Every device ranks these queries' distances to all rows, in several copies.
        step = min(choices.queries_per_exhaustive_search(), max(share.size // (16 * len(queue)), 1))

        def turn(i: Array, found: Found) -> Found:
            # Places past the end of the queue repeat its last row, and so write the same answer.
            rows = queue[jnp.minimum(i * step + jnp.arange(step), count - 1)]
            queries = sharded.fetch(share, rows)
            distance = ranking.between(outline, rows, own, queries, share, by_distance)
            distance = jax.lax.all_gather(distance, AXIS, axis=1, tiled=True)
            answers = ranking.by_draws(outline, rows, columns, distance, tie_seed, k, by_distance)
            return jax.tree.map(lambda x, y: x.at[rows].set(y), found, answers)

        return jax.lax.fori_loop(0, -(-count // step), turn, found)

    return sharded.on_shares(on_device, space.points, _outline(space), found, tie_seed)


def search(space: Space, n: int, tie_seed: Array, k: int, by_distance: bool) -> Found:
    """`passes.search`, for sharded points."""
    found = _by_products(space, tie_seed, k, by_distance)
    if np.asarray(found.settled)[:n].all():
        return found
    return _by_distances(space, found, tie_seed, k, by_distance)


def similarities(space: Space, lists: Int[Array, "n k"]) -> Float[Array, "n k"]:
    """The inner product of each row with each of its neighbours, about the space's origin."""

    def on_device(share: Share, origin: Array, lists: Array) -> Array:
        def products(rows: Array) -> Array:
            queries = sharded.fetch(share, rows) + origin
            theirs = (sharded.owned(share, lists[rows]) * queries[:, None]).sum(axis=-1)
            return jax.lax.psum(theirs, AXIS) + (queries * origin).sum(axis=1, keepdims=True)

        blocks = sharded.all_rows(share, _queries_at_once(share, lists.shape[1]))
        return jax.lax.map(products, jnp.minimum(blocks, len(lists) - 1))

    values = sharded.on_shares(on_device, space.points, space.origin, lists)
    return values.reshape(-1, lists.shape[1])[: len(lists)]
