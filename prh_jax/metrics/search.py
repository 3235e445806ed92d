"""Exact k-nearest-neighbour search in row blocks, with ties broken at random.

Matrix products propose a few more than k candidates for each query, and distances taken directly
from the coordinates rank them. A row whose k-th place the products cannot settle, which means a
tie or a cluster tighter than their rounding, is searched again by direct distances alone.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from prh_jax import devices
from prh_jax.metrics.core import EPS, dot
from prh_jax.metrics.space import Space

_SPARE = 2
# Points this many roundings apart are copies: sums taken in another order differ by a few.
_COPY_ROUNDINGS = 16


class Found(NamedTuple):
    indices: Int[Array, "n k"]
    tied: Bool[Array, " n"]  # at the k-th place, to rounding
    settled: Bool[Array, " n"]  # in the end, false only where the row has no k neighbours


def _mix(h: Array) -> Array:
    """MurmurHash3's finaliser."""
    h = (h ^ h >> 16) * jnp.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * jnp.uint32(0xC2B2AE35)
    return h ^ h >> 16


def _top_k(scores: Array, count: int) -> tuple[Array, Array]:
    # If XLA folds a later slice into it, a CPU falls back from selection to a full sort.
    # One barrier around the pair would crash the compiler on a mesh.
    values, indices = jax.lax.top_k(scores, count)
    return jax.lax.optimization_barrier(values), jax.lax.optimization_barrier(indices)


def _lots(salt: Array, rows: Array, columns: Array) -> Float[Array, "rows columns"]:
    """Uniform draws that depend on the pair alone, not on the blocks or the devices."""
    query = _mix(_mix(salt) + rows.astype(jnp.uint32))
    bits = _mix(query[:, None] ^ _mix(columns.astype(jnp.uint32) + 1)) >> 8
    return bits.astype(jnp.int32).astype(jnp.float32) / 2**24


def _distances(space: Space, rows: Array, columns: Array | slice, metric: bool) -> Array:
    """Distances to `columns`, or minus the dot products; infinite for rows that are ruled out."""
    queries, gallery = space.points[rows][:, None], space.points[columns]
    if metric:
        squares = jnp.square(queries - gallery).sum(axis=-1)
        distance = jnp.sqrt(squares + space.lift[rows][:, None] + space.lift[columns])
        distance = jnp.where(distance > _COPY_ROUNDINGS * space.noise[rows][:, None], distance, 0)
    else:
        distance = -(queries * gallery).sum(axis=-1)
    labels = space.labels[columns]
    return jnp.where((labels != space.labels[rows][:, None]) & (labels >= 0), distance, jnp.inf)


def _tolerance(space: Space, rows: Array, distance: Array, metric: bool) -> Array:
    """The gap under which two distances are tied."""
    noise = space.noise[rows][:, None]
    if not metric:
        noise = noise * jnp.linalg.norm(space.points[rows], axis=1, keepdims=True)
    # Rounding points in no particular direction, so little of it lies along the distance.
    gap = 2 * EPS * jnp.abs(distance) + 2 * noise * jax.lax.rsqrt(space.width)
    return jnp.where(jnp.isfinite(distance), gap, 0)


def _rank(
    space: Space, rows: Array, candidates: Array, distance: Array, salt: Array, metric: bool
) -> tuple[Array, Array, Array]:
    """The candidates nearest first, their sorted distances, and a number for each run of ties."""
    count = candidates.shape[1]
    nearness, order = _top_k(-distance, count)
    candidates, distance = jnp.take_along_axis(candidates, order, axis=1), -nearness
    apart = ~(jnp.diff(distance) <= _tolerance(space, rows, distance[:, :-1], metric))
    run = jnp.pad(jnp.cumsum(apart, axis=1), ((0, 0), (1, 0)))
    _, order = _top_k(-(run + _lots(salt, rows, candidates) / 2), count)
    return jnp.take_along_axis(candidates, order, axis=1), distance, run


def _largest(scores: Float[Array, "rows N"], count: int) -> tuple[Array, Array]:
    """`top_k` in two levels: the best `count` scores lie in the `count` runs of best maximum."""
    rows, size = scores.shape
    run = min(2 ** int(math.log2(max(size / count, 1)) / 2), 256)
    if run < 8:
        return _top_k(scores, count)
    runs = scores.reshape(rows, -1, run)
    _, best = _top_k(runs.max(axis=2), count)
    shortlist = jnp.take_along_axis(runs, best[:, :, None], axis=1).reshape(rows, -1)
    values, places = _top_k(shortlist, count)
    return values, jnp.take_along_axis(best, places // run, axis=1) * run + places % run


def _by_products(
    space: Space, half: Array, rows: Array, salt: Array, k: int, metric: bool
) -> Found:
    bias = jnp.where(space.labels < 0, -jnp.inf, -half if metric else 0)
    scores = dot(space.points[rows], space.points.T) + bias
    scores = jnp.where(space.labels[rows][:, None] == space.labels, -jnp.inf, scores)
    values, candidates = _largest(scores, min(k + _SPARE, len(half)))
    distance = _distances(space, rows, candidates, metric)
    ranked, distance, run = _rank(space, rows, candidates, distance, salt, metric)

    # No row outside the candidates is nearer than `beyond`.
    last, other = values[:, -1], half[candidates[:, -1]]
    product = jnp.abs(last + other * metric) * (2 + jnp.sqrt(space.width) / 2)
    ceiling = jnp.where(last > -jnp.inf, last + EPS * (product + 4 * (half[rows] + other)), last)
    if metric:
        beyond = jnp.sqrt(jnp.maximum(2 * (half[rows] - ceiling), 0))
        beyond = jnp.where(beyond > _COPY_ROUNDINGS * space.noise[rows], beyond, 0)
    else:
        beyond = -ceiling
    kth = distance[:, k - 1 : k]
    settled = beyond > (kth + _tolerance(space, rows, kth, metric))[:, 0]
    return Found(ranked[:, :k], run[:, k - 1] == run[:, k], settled)


def _by_distances(space: Space, rows: Array, salt: Array, k: int, metric: bool) -> Found:
    distance = _distances(space, rows, slice(None), metric)
    kth = -_largest(-distance, k)[0].min(axis=1, keepdims=True)
    tolerance = _tolerance(space, rows, kth, metric)
    contends = distance <= kth + tolerance
    lots = _lots(salt, rows, jnp.arange(len(space.labels)))
    _, chosen = _largest(jnp.where(distance < kth - tolerance, 2, jnp.where(contends, lots, -1)), k)
    distance = jnp.take_along_axis(distance, chosen, axis=1)
    # The winners of one draw would be ordered by chance under the same lots, but not evenly.
    ranked, _, _ = _rank(space, rows, chosen, distance, ~salt, metric)
    return Found(ranked, contends.sum(axis=1) > k, jnp.isfinite(kth[:, 0]))


def _flatten(blocks: Found) -> Found:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), blocks)


@jax.jit(static_argnames=("k", "metric"))
def search(space: Space, salt: Array, k: int, metric: bool) -> Found:
    """The neighbours of every padded row: by distance if `metric`, or else by dot product."""
    size = len(space.labels)
    on_cpu = jax.default_backend() == "cpu"
    half = (jnp.square(space.points).sum(axis=1) + space.lift) / 2
    # A block of scores is at most 128 MB on a CPU and 1 GB on an accelerator, and never the whole.
    budget = 2**25 if on_cpu else 2**28
    block = min(2 ** int(math.log2(max(budget / size, 32))), 512 if on_cpu else 8192)
    block = min(block, -(-size // max(2, devices.device_count())))

    def first_pass(i: Array, space: Space, half: Array, salt: Array) -> Found:
        rows = jnp.minimum(i * block + jnp.arange(block), size - 1)
        return _by_products(space, half, rows, salt, k, metric)

    found = _flatten(devices.split_map(first_pass, -(-size // block), space, half, salt))
    found = jax.tree.map(lambda x: x[:size], found)

    shape = (
        devices.device_count(),
        max(1, min(size // devices.device_count(), 16 if on_cpu else 512)),
    )
    step = math.prod(shape)
    found = found._replace(settled=found.settled & space.finite)

    def search_again(i: Array, shares: Array, space: Space, salt: Array) -> Found:
        return _by_distances(space, shares[i], salt, k, metric)

    def second_pass(carry: tuple[Array, Found]) -> tuple[Array, Found]:
        doubtful, found = carry
        # Places past the last doubtful row repeat the first, and so write the same answer.
        wanted, rows = _top_k(doubtful, step)
        rows = jnp.where(wanted > 0, rows, rows[0])
        again = devices.split_map(search_again, shape[0], rows.reshape(shape), space, salt)
        found = jax.tree.map(lambda x, y: x.at[rows].set(y), found, _flatten(again))
        return doubtful.at[rows].set(0), found

    doubtful = (~found.settled & (space.labels >= 0)).astype(jnp.float32)
    return jax.lax.while_loop(lambda carry: carry[0].any(), second_pass, (doubtful, found))[1]
