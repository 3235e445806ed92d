"""Which rows are the neighbours: the rule for rounding and for ties, on any list of candidates.

Every function takes JAX's arrays or NumPy's, so that each way of searching has this one rule.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from prh_jax.backend import host
from prh_jax.metrics.numerics.float32 import EPS
from prh_jax.metrics.search.selection import top_k
from prh_jax.metrics.search.space import Space

# Candidates that are proposed beyond the k neighbours.
SPARE = 2
# A random draw is a whole number below this.
DRAWS = 2**24
# Points this many roundings apart are copies: sums taken in another order differ by a few.
_COPY_ROUNDINGS = 16


class Found(NamedTuple):
    indices: Int[Any, "n k"]
    tied: Bool[Any, " n"]  # at the k-th place, to rounding
    settled: Bool[Any, " n"]  # in the end, false only where the row has no k neighbours


def _mix(h: Any) -> Any:
    """MurmurHash3's finaliser."""
    h = h ^ h >> 16
    h *= np.uint32(0x85EBCA6B)
    h ^= h >> 13
    h *= np.uint32(0xC2B2AE35)
    h ^= h >> 16
    return h


def draws(tie_seed: Any, rows: Any, columns: Any) -> UInt32[Any, "rows columns"]:
    """A uniform random number for each (query, candidate): among tied candidates it decides.

    It is a hash of the pair, so the neighbours do not depend on the block size or the devices.
    """
    query = _mix(_mix(tie_seed) + rows.astype(np.uint32))
    return _mix(query[:, None] ^ _mix(columns.astype(np.uint32) + 1)) >> 8


def _tie_breakers(tie_seed: Any, rows: Any, columns: Any) -> Float[Any, "rows columns"]:
    return draws(tie_seed, rows, columns).astype(np.int32).astype(np.float32) / DRAWS


def _zero_if_copies(space: Space, rows: Any, distance: Any) -> Any:
    return space.xp.where(distance > _COPY_ROUNDINGS * space.noise[rows][:, None], distance, 0)


def distances(space: Space, rows: Any, columns: Any, by_distance: bool) -> Any:
    """Distances to `columns`, taken directly from the coordinates, or minus the dot products."""
    return between(space, rows, columns, space.points[rows], space.points[columns], by_distance)


def between(
    space: Space, rows: Any, columns: Any, queries: Any, gallery: Any, by_distance: bool
) -> Any:
    """`distances`, given the points of the rows and of the columns."""
    queries = queries[:, None]
    if not by_distance:
        return -(queries * gallery).sum(axis=-1)
    squares = host.squared_lengths(queries - gallery)
    squares = squares + space.extra_square[rows][:, None] + space.extra_square[columns]
    return _zero_if_copies(space, rows, space.xp.sqrt(squares))


def _if_allowed(space: Space, rows: Any, columns: Any, distance: Any) -> Any:
    """The distances, made infinite for the rows that are ruled out."""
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


def _product_error(space: Space, product: Any, half_squares: Any) -> Any:
    """A bound on the rounding of a score, given the two rows' half squares together."""
    return EPS * (product * (2 + space.xp.sqrt(space.width) / 2) + 4 * half_squares)


def by_scores(
    space: Space,
    half: Any,
    candidates: Any,
    scores: Any,
    k: int,
    by_distance: bool,
    rows: Any = slice(None),
) -> tuple[Found, Float[Any, " n"], Float[Any, " n"]]:
    """Settles the rows whose candidates' scores lie further apart than their rounding.

    A score is q·x - ‖x‖² / 2 if `by_distance`, or else q·x, and each row's best comes first.

    Returns:
        The neighbours; a distance that no row but a candidate is within; and a distance that no
        neighbour, nor any row tied with one, is beyond.
    """
    xp, own, other = space.xp, half[rows, None], half[candidates]
    error = _product_error(space, xp.abs(scores + other * by_distance), own + other)
    error = xp.where(scores > -np.inf, error, 0)

    def distance(score: Any) -> Any:
        if not by_distance:
            return -score
        return _zero_if_copies(space, rows, xp.sqrt(xp.maximum(2 * (own - score), 0)))

    least, most = distance(scores + error), distance(scores - error)[:, :k]
    reach = most + _tolerance(space, rows, most, by_distance)
    settled = (least[:, 1 : k + 1] > reach).all(axis=1) & space.finite
    found = Found(candidates[:, :k], xp.zeros_like(settled), settled)
    return found, least[:, -1], reach.max(axis=1)


def contention(
    space: Space, half: Any, reach: Any, by_distance: bool
) -> tuple[Float[Any, " n"], Float[Any, " n"]]:
    """A bias and a floor such that, however it is rounded, q·x + bias[x] >= floor[q] in reach."""
    # No product is larger than the two rows' half squares together.
    margin = _product_error(space, half, half)
    if not by_distance:
        return margin, -reach - margin
    reach = space.xp.maximum(reach, _COPY_ROUNDINGS * space.noise)
    return margin - half, half - reach**2 / 2 - margin


def _rank(
    space: Space, rows: Any, candidates: Any, distance: Any, tie_seed: Any, by_distance: bool
) -> tuple[Any, Any, Any]:
    """The candidates nearest first, their sorted distances, and a number for each run of ties."""
    xp, count = space.xp, candidates.shape[1]
    nearness, order = top_k(-distance, count)
    candidates, distance = xp.take_along_axis(candidates, order, axis=1), -nearness
    apart = ~(xp.diff(distance) <= _tolerance(space, rows, distance[:, :-1], by_distance))
    run = xp.pad(xp.cumsum(apart, axis=1), ((0, 0), (1, 0))).astype(np.float32)
    _, order = top_k(-(run + _tie_breakers(tie_seed, rows, candidates) / 2), count)
    return xp.take_along_axis(candidates, order, axis=1), distance, run


def among(
    space: Space, rows: Any, candidates: Any, beyond: Any, tie_seed: Any, k: int, by_distance: bool
) -> Found:
    """The best of each row's candidates, given that no other row is nearer than `beyond`."""
    distance = distances(space, rows, candidates, by_distance)
    return among_measured(space, rows, candidates, distance, beyond, tie_seed, k, by_distance)


def among_measured(
    space: Space,
    rows: Any,
    candidates: Any,
    distance: Any,
    beyond: Any,
    tie_seed: Any,
    k: int,
    by_distance: bool,
) -> Found:
    """`among`, given the candidates' distances."""
    distance = _if_allowed(space, rows, candidates, distance)
    ranked, distance, run = _rank(space, rows, candidates, distance, tie_seed, by_distance)
    kth = distance[:, k - 1 : k]
    settled = beyond > (kth + _tolerance(space, rows, kth, by_distance))[:, 0]
    return Found(ranked[:, :k], run[:, k - 1] == run[:, k], settled)


def by_draws(
    space: Space, rows: Any, columns: Any, distance: Any, tie_seed: Any, k: int, by_distance: bool
) -> Found:
    """The nearest of `columns`. Of those tied for the last places, the highest draws win."""
    xp, distance = space.xp, _if_allowed(space, rows, columns, distance)
    kth = -top_k(-distance, k)[0].min(axis=1, keepdims=True)
    gap = _tolerance(space, rows, kth, by_distance)
    contends = distance <= kth + gap
    drawn = xp.where(contends, _tie_breakers(tie_seed, rows, columns), -1)
    _, places = top_k(xp.where(distance < kth - gap, 2, drawn), k)
    chosen = xp.take_along_axis(xp.atleast_2d(columns), places, axis=1)
    distance = xp.take_along_axis(distance, places, axis=1)
    # Tied rows were chosen above for their large random numbers. Ordering them by those numbers
    # again would put them all behind rows that were chosen outright, so new numbers are drawn.
    ranked, _, _ = _rank(space, rows, chosen, distance, ~tie_seed, by_distance)
    return Found(ranked, contends.sum(axis=1) > k, xp.isfinite(kth[:, 0]))


def among_all(space: Space, rows: Array, tie_seed: Array, k: int, by_distance: bool) -> Found:
    columns = space.xp.arange(len(space.labels), dtype=np.int32)
    distance = distances(space, rows, slice(None), by_distance)
    return by_draws(space, rows, columns, distance, tie_seed, k, by_distance)
