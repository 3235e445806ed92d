"""Chooses each query's neighbours among its candidates, allowing for rounding and for ties.

Distances that differ by no more than float32 rounding are tied, and ties are broken at random. A
query is *settled* once no row outside its candidates could be a neighbour. With `by_distance`
false, "distance" means minus the dot product. Every function takes JAX or NumPy arrays.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from prh_jax.backend import host
from prh_jax.metrics.numerics.float32 import EPS
from prh_jax.metrics.search.selection import top_k
from prh_jax.metrics.search.space import Space

# A random draw is a whole number below this.
DRAWS = 2**24
# Points within this many float32 steps count as copies, as features from two batches differ so.
_COPY_ROUNDINGS = 16


class Found(NamedTuple):
    indices: Int[Any, "n k"]
    tied: Bool[Any, " n"]  # whether the k-th and (k + 1)-th nearest rows are tied
    settled: Bool[Any, " n"]  # after the last pass, false only if the row has under k neighbours


def scramble(h: Any) -> Any:
    """MurmurHash3's finaliser, which scrambles 32-bit integers."""
    h = h ^ h >> 16
    h *= np.uint32(0x85EBCA6B)
    h ^= h >> 13
    h *= np.uint32(0xC2B2AE35)
    h ^= h >> 16
    return h


def draws(tie_seed: Any, rows: Any, columns: Any) -> UInt32[Any, "rows columns"]:
    """A pseudo-random integer for each (query, candidate), by which tied candidates are ranked.

    It is a hash of the pair, so the neighbours do not depend on the block size or the devices.
    """
    query = scramble(scramble(tie_seed) + rows.astype(np.uint32))
    return scramble(query[:, None] ^ scramble(columns.astype(np.uint32) + 1)) >> 8


def _tie_breakers(tie_seed: Any, rows: Any, columns: Any) -> Float[Any, "rows columns"]:
    """`draws`, as floats from 0 to 1."""
    return draws(tie_seed, rows, columns).astype(np.int32).astype(np.float32) / DRAWS


def _zero_if_copies(space: Space, rows: Any, distance: Any) -> Any:
    """The distances, with 0 for those that are only rounding, so that copies of a row tie."""
    return space.xp.where(distance > _COPY_ROUNDINGS * space.noise[rows][:, None], distance, 0)


def distances(space: Space, rows: Any, columns: Any, by_distance: bool) -> Any:
    """Distances from `rows` to `columns`, by coordinate differences: slow, but accurate."""
    return between(space, rows, columns, space.points[rows], space.points[columns], by_distance)


def between(
    space: Space, rows: Any, columns: Any, queries: Any, gallery: Any, by_distance: bool
) -> Any:
    """`distances`, for callers that have fetched the points of the rows and of the columns."""
    queries = queries[:, None]
    if not by_distance:
        return -(queries * gallery).sum(axis=-1)
    squares = host.squared_lengths(queries - gallery)
    squares = squares + space.extra_square[rows][:, None] + space.extra_square[columns]
    return _zero_if_copies(space, rows, space.xp.sqrt(squares))


def _if_allowed(space: Space, rows: Any, columns: Any, distance: Any) -> Any:
    """The distances, made infinite to padding and to rows that share the query's label."""
    labels = space.labels[columns]
    allowed = (labels != space.labels[rows][:, None]) & (labels >= 0)
    return space.xp.where(allowed, distance, np.inf)


def _tolerance(space: Space, rows: Any, distance: Any, by_distance: bool) -> Any:
    """The gap under which two distances are tied."""
    xp, noise = space.xp, space.noise[rows][:, None]
    if not by_distance:
        noise = noise * xp.sqrt(host.squared_lengths(space.points[rows]))[:, None]
    # Rounding points in no particular direction, so little of it lies along the distance.
    gap = 2 * EPS * xp.abs(distance) + 2 * noise / xp.sqrt(space.width)
    return xp.where(xp.isfinite(distance), gap, 0)


def product_error(space: Space, product: Any, half_squares: Any) -> Any:
    """A bound on the float32 error of a score, given |q·x| and (‖q‖² + ‖x‖²) / 2."""
    return EPS * (product * (2 + space.xp.sqrt(space.width) / 2) + 4 * half_squares)


def from_scores(space: Space, rows: Any, scores: Any, by_distance: bool) -> Any:
    """The distances that scores stand for. A score is -‖q - x‖² / 2, or else q·x."""
    if not by_distance:
        return -scores
    return _zero_if_copies(space, rows, space.xp.sqrt(space.xp.maximum(-2 * scores, 0)))


def by_scores(
    space: Space,
    half: Any,
    candidates: Any,
    scores: Any,
    k: int,
    by_distance: bool,
) -> tuple[Found, Float[Any, " n"], Float[Any, " n"]]:
    """Settles the queries whose candidates' scores differ by more than their rounding.

    `scores` are q·x - ‖x‖² / 2 if `by_distance`, or else q·x, best first; `half` is ‖x‖² / 2.

    Returns:
        The neighbours; `beyond`, a lower bound on the distance to any row that is no candidate;
        and `radius`, an upper bound on the distance to any neighbour, or row tied with one.
    """
    xp, rows, own, other = space.xp, slice(None), half[:, None], half[candidates]
    error = product_error(space, xp.abs(scores + other * by_distance), own + other)
    error = xp.where(scores > -np.inf, error, 0)

    least, most = (
        from_scores(space, rows, x - own * by_distance, by_distance)
        for x in (scores + error, (scores - error)[:, :k])
    )
    radius = most + _tolerance(space, rows, most, by_distance)
    settled = (least[:, 1 : k + 1] > radius).all(axis=1) & space.finite
    found = Found(candidates[:, :k], xp.zeros_like(settled), settled)
    return found, least[:, -1], radius.max(axis=1)


def radius_test(
    space: Space, half: Any, radius: Any, by_distance: bool
) -> tuple[Float[Any, " n"], Float[Any, " n"]]:
    """Returns `bias` and `floor` for a cheap test of which rows x may lie within `radius[q]` of q.

    Every such row has q·x + bias[x] >= floor[q], even after float32 rounding. So one matrix product
    rules out the rows that fail, and only the rest need their distances measured.
    """
    # |q·x| <= (‖q‖² + ‖x‖²) / 2, so the error splits into a margin for q and a margin for x.
    margin = product_error(space, half, half)
    if not by_distance:
        return margin, -radius - margin
    radius = space.xp.maximum(radius, _COPY_ROUNDINGS * space.noise)
    return margin - half, half - radius**2 / 2 - margin


def _in_order(
    space: Space, rows: Any, chosen: Any, distance: Any, tie_seed: Any, by_distance: bool
) -> Any:
    """The chosen rows, nearest first, and in random order within a tie."""
    xp, count = space.xp, chosen.shape[1]
    nearness, order = top_k(-distance, count)
    chosen, distance = xp.take_along_axis(chosen, order, axis=1), -nearness
    apart = ~(xp.diff(distance) <= _tolerance(space, rows, distance[:, :-1], by_distance))
    run = xp.pad(xp.cumsum(apart, axis=1), ((0, 0), (1, 0))).astype(np.float32)
    _, order = top_k(-(run + _tie_breakers(tie_seed, rows, chosen) / 2), count)
    return xp.take_along_axis(chosen, order, axis=1)


def nearest(
    space: Space, rows: Any, columns: Any, distance: Any, tie_seed: Any, k: int, by_distance: bool
) -> tuple[Found, Float[Any, " rows"]]:
    """The k nearest of `columns`, and each query's *reach*: the greatest distance that ties.

    They are the neighbours if every other row lies beyond the reach. The rows that tie for the last
    places are chosen among by their `draws`.
    """
    xp, distance = space.xp, _if_allowed(space, rows, columns, distance)
    kth = -top_k(-distance, k)[0].min(axis=1, keepdims=True)
    gap = _tolerance(space, rows, kth, by_distance)
    contends = distance <= kth + gap
    contenders = contends.sum(axis=1, keepdims=True)
    # Stored results fix the two directions: the lowest draws win a contest with one loser, and the
    # highest any larger one. There new draws set the order, or the winners would all come last.
    is_large = contenders > k + 1
    drawn = _tie_breakers(tie_seed, rows, columns)
    drawn = xp.where(contends, xp.where(is_large, drawn, 1 - drawn), -1)
    _, places = top_k(xp.where(distance < kth - gap, 2, drawn), k)
    chosen = xp.take_along_axis(xp.atleast_2d(columns), places, axis=1)
    distance = xp.take_along_axis(distance, places, axis=1)
    order_seed = xp.where(is_large[:, 0], ~tie_seed, tie_seed)
    ranked = _in_order(space, rows, chosen, distance, order_seed, by_distance)
    return Found(ranked, contenders[:, 0] > k, xp.isfinite(kth[:, 0])), (kth + gap)[:, 0]
