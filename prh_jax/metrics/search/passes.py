"""Exact k-nearest-neighbour search in JAX, in three passes of rising cost.

1. Matrix products propose a few more than k candidates for each query. That settles a query whose
   candidates' scores differ by more than their rounding.
2. The other queries' candidates are ranked again, by distances from coordinate differences.
3. A query still unsettled, by a tie or a very tight cluster, is measured against every row.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices, devices, host
from prh_jax.metrics import inputs
from prh_jax.metrics.numerics.float32 import dot
from prh_jax.metrics.search import host_passes, ranking, selection
from prh_jax.metrics.search.ranking import Found
from prh_jax.metrics.search.space import Space


def _flatten(blocks: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), blocks)


def _block_rows(size: int) -> int:
    """How many queries to score at once: a power of two, or fewer so that each device gets some."""
    block = choices.queries_per_block(size)
    return min(2 ** int(math.log2(max(block, 32))), -(-size // max(2, devices.device_count())))


def _propose(
    space: Space, half: Array, count: int, by_distance: bool, grouped: bool
) -> tuple[Int[Array, "N count"], Float[Array, "N count"]]:
    """Each row's candidates and their scores: q·x - ‖x‖² / 2 if `by_distance`, or else q·x."""
    size = len(half)
    block = _block_rows(size)
    bias = jnp.where(space.labels < 0, -jnp.inf, -half if by_distance else 0)[:, None]
    in_product = choices.adjust_scores_in_product()
    # As one more column of the points, the bias is added by the product itself.
    gallery = jnp.hstack([space.points, bias]) if in_product else space.points

    def for_block(i: Array, gallery: Array, bias: Array, labels: Array) -> tuple[Array, Array]:
        rows = jnp.minimum(i * block + jnp.arange(block), size - 1)
        if in_product:
            scores = dot(gallery, gallery[rows].at[:, -1].set(1).T)
        else:
            scores = dot(gallery, gallery[rows].T) + bias
        if grouped or not in_product:
            scores = jnp.where(labels[:, None] == labels[rows], -jnp.inf, scores)
        else:
            scores = scores.at[rows, jnp.arange(block)].set(-jnp.inf)
        candidates = selection.largest(scores, count)
        return candidates.T, selection.take(scores, candidates).T

    blocks = devices.split_map(for_block, -(-size // block), gallery, bias, space.labels)
    return jax.tree.map(lambda x: x[:size], _flatten(blocks))


def _revisit(space: Space, found: Found, step: int, again: Callable, *shared: Any) -> Found:
    """`found`, with its unsettled rows replaced by `again(rows, space, *shared)`.

    Each device takes `step` rows at a time, in a loop that ends with the last unsettled row.
    """
    shape = (devices.device_count(), max(1, min(len(space.labels) // devices.device_count(), step)))
    unsettled = ~found.settled & (space.labels >= 0)
    (queue,), count = jnp.nonzero(unsettled, size=len(unsettled)), unsettled.sum()

    def on_device(device: Array, rows: Array, *shared: Any) -> Found:
        return again(rows[device], *shared)

    def turn(i: Array, found: Found) -> Found:
        # Places past the end of the queue repeat its last row, and so write the same answer.
        rows = queue[jnp.minimum(i * math.prod(shape) + jnp.arange(math.prod(shape)), count - 1)]
        answers = devices.split_map(on_device, shape[0], rows.reshape(shape), space, *shared)
        return jax.tree.map(lambda x, y: x.at[rows].set(y), found, _flatten(answers))

    return jax.lax.fori_loop(0, -(-count // math.prod(shape)), turn, found)


@jax.jit(static_argnames=("k", "by_distance", "grouped"))
def _by_products(space: Space, tie_seed: Array, k: int, by_distance: bool, grouped: bool) -> Found:
    """Passes 1 and 2."""
    half = space.half_squares()
    count = min(k + ranking.SPARE, len(half))
    candidates, scores = _propose(space, half, count, by_distance, grouped)
    found, beyond, _ = ranking.by_scores(space, half, candidates, scores, k, by_distance)

    def again(
        rows: Array, space: Space, candidates: Array, beyond: Array, tie_seed: Array
    ) -> Found:
        columns = candidates[rows]
        exact = ranking.distances(space, rows, columns, by_distance)
        return ranking.rerank(space, rows, columns, exact, beyond[rows], tie_seed, k, by_distance)

    step = choices.queries_per_reranking(count * space.points.shape[1])
    return devices.replicate(_revisit(space, found, step, again, candidates, beyond, tie_seed))


@jax.jit(static_argnames=("k", "by_distance"))
def _by_distances(space: Space, found: Found, tie_seed: Array, k: int, by_distance: bool) -> Found:
    """Pass 3."""

    def again(rows: Array, space: Space, tie_seed: Array) -> Found:
        columns = jnp.arange(len(space.labels), dtype=np.int32)
        exact = ranking.distances(space, rows, slice(None), by_distance)
        return ranking.by_draws(space, rows, columns, exact, tie_seed, k, by_distance)

    return _revisit(space, found, choices.queries_per_exhaustive_search(), again, tie_seed)


def search(space: Space, n: int, tie_seed: Any, k: int, by_distance: bool, grouped: bool) -> Found:
    """The neighbours of every row, by distance if `by_distance`, or else by dot product.

    Rows after the first `n` are padding. `grouped` says whether two rows may share a label. Points
    that NumPy holds go to `host_passes` first.
    """
    if space.xp is jnp:
        found = _by_products(space, tie_seed, k, by_distance, grouped)
    elif not space.finite:
        return Found(np.zeros((n, k), np.int32), np.zeros(n, bool), np.zeros(n, bool))
    else:
        with host.quietly():
            found = host_passes.search(space, tie_seed, k, by_distance, grouped)
    # Features without ties need no last pass, and so are spared its compilation.
    readable = choices.reading_results_is_cheap() and not inputs.is_traced(found)
    if readable and np.asarray(found.settled)[:n].all():
        return found
    return _by_distances(space, found, tie_seed, k, by_distance)
