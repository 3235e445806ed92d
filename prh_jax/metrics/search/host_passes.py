"""The three passes of `passes` in NumPy, for a lone CPU, where compiling would take longer.

NumPy allows lists of any length, so pass 3 need not measure a tied query against every row. A
matrix product leaves only its *contenders*, the rows near enough to be chosen, and each set of
duplicates among those is measured once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from prh_jax.backend import threads
from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.search import host_duplicates, host_tiles, ranking
from prh_jax.metrics.search.host_duplicates import Duplicates
from prh_jax.metrics.search.ranking import Found
from prh_jax.metrics.search.space import Space

# Values that are gathered or hashed at once: few enough to stay in a core's cache.
_CACHED_ENTRIES = 2**17
_TIED_ROWS_AT_ONCE = 256
# A query with more contenders than this, plus 16 k, is left to the compiled pass 3.
_MOST_CONTENDERS = 1024


class Proposals(NamedTuple):
    sets: Duplicates
    candidates: Int[np.ndarray, "n count"]  # best first
    scores: Float[np.ndarray, "n count"]


def _pieces(rows: Indices, size: int) -> list[Indices]:
    size = max(size, 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _padded_lists(
    owners: Indices, values: np.ndarray, rows: int, least: int, filler: float
) -> np.ndarray:
    """A matrix whose row i lists `values[owners == i]`, padded with `filler`.

    It has `least` columns or more. `owners` must be sorted.
    """
    counts = np.bincount(owners, minlength=rows)
    width = max(counts.max(), least)
    matrix = np.full((rows, width), filler, values.dtype)
    matrix[np.arange(width) < counts[:, None]] = values
    return matrix


def propose(space: Space, count: int, by_distance: bool, grouped: bool) -> Proposals:
    """Pass 1. `grouped` says whether two rows may share a label."""
    sets, count = host_duplicates.find(space), min(count, len(space.points))
    bias = -space.half_squares() * by_distance
    points, labels = np.asarray(space.points), np.asarray(space.labels)
    if grouped or sets.sizes.max() <= count + 1:
        best = host_tiles.best_products(points, bias, labels if grouped else None, count)
        return Proposals(sets, *best)
    # A list cannot hold more than `count` copies of a point, so further copies are not searched.
    # Each of them gets the list of its first copy.
    kept = sets.at_most(count + 1)
    candidates, scores = host_tiles.best_products(points[kept], bias[kept], None, count)
    source = sets.first_rows(sets.set_of_row)
    source[kept] = kept
    source = np.searchsorted(kept, source)
    return Proposals(sets, kept[candidates[source]].astype(np.int32), scores[source])


@dataclasses.dataclass(frozen=True)
class _LastPass:
    """Pass 3, on each query's contenders alone.

    A set of duplicates contends for a query q only if q·x + bias >= floors[q]: see
    `ranking.radius_test`. `points` and `bias` have one row for each set.
    """

    space: Space
    sets: Duplicates
    points: Float[np.ndarray, "sets d"]
    bias: Float[np.ndarray, " sets"]
    floors: Float[np.ndarray, " n"]
    tie_seed: np.uint32
    k: int
    by_distance: bool

    @property
    def large(self) -> int:
        """A set with more rows than this offers a query only those with the highest draws."""
        return 8 * (self.k + 1)

    def near_sets(self, queries: Indices, floors: np.ndarray) -> tuple[Indices, Indices]:
        """(index into `queries`, set) for every set that passes that query's radius test."""
        pairs = []
        for places in _pieces(np.arange(len(queries)), max(2**22 // len(self.points), 16)):
            scores = self.points[queries[places]] @ self.points.T
            scores += self.bias
            near = scores >= floors[places, None]
            most = _MOST_CONTENDERS + 16 * self.k
            near[np.count_nonzero(near, axis=1) > most] = False
            pairs.append(np.flatnonzero(near) + places[0] * len(self.points))
        return np.divmod(np.concatenate(pairs), len(self.points))

    def distances(self, first: Indices, second: Indices) -> Float[np.ndarray, " pairs"]:
        """The distance between the sets `first[i]` and `second[i]`, for each i."""
        rows, columns = self.sets.first_rows(first), self.sets.first_rows(second)
        found = np.empty(len(rows), np.float32)
        for pairs in _pieces(np.arange(len(rows)), _CACHED_ENTRIES // self.points.shape[1]):
            some = rows[pairs], columns[pairs, None]
            found[pairs] = ranking.distances(self.space, *some, self.by_distance)[:, 0]
        return found

    def highest_draws(self, rows: Indices, members: Indices) -> tuple[Indices, Indices]:
        """(index into `rows`, member) pairs that include each row's k + 2 highest allowed draws.

        The `members` are all tied, so no other one could be chosen. A threshold finds them without
        a sort, and is lowered until every row has enough.
        """
        labels, found = np.asarray(self.space.labels), []
        for places in _pieces(np.arange(len(rows)), _CACHED_ENTRIES // len(members)):
            draws = ranking.draws(self.tie_seed, rows[places], members)
            share = 4 * (self.k + 1) / len(members)
            while True:
                high = np.flatnonzero(draws >= int(max(1 - share, 0) * ranking.DRAWS))
                owners, chosen = np.divmod(high, len(members))
                allowed = labels[rows[places[owners]]] != labels[members[chosen]]
                if share >= 1 or np.bincount(owners, allowed, len(places)).min() > self.k + 1:
                    break
                share *= 4
            found.append((places[owners], members[chosen]))
        owners, chosen = map(np.concatenate, zip(*found, strict=True))
        return owners, chosen

    def contenders(self, rows: Indices, near: Indices) -> tuple[Indices, Indices]:
        """Expands each (query `rows[i]`, set `near[i]`) into (i, member) for the set's rows."""
        sizes = self.sets.sizes[near]
        places, members = host_duplicates.ranges(
            self.sets.starts[near], sizes * (sizes <= self.large)
        )
        found = [(places, self.sets.members[members])]
        for index in np.unique(near[sizes > self.large]):
            places = np.flatnonzero(near == index)
            owners, members = self.highest_draws(rows[places], self.sets.rows_of(index))
            found.append((places[owners], members))
        places, members = map(np.concatenate, zip(*found, strict=True))
        return places, members

    def answer(self, rows: Indices) -> Found:
        """The neighbours of these rows. Rows that are duplicates share their distances."""
        queries, query_of_row = np.unique(self.sets.set_of_row[rows], return_inverse=True)
        floors = np.full(len(queries), np.inf, np.float32)
        np.minimum.at(floors, query_of_row, self.floors[rows])
        query, near = self.near_sets(queries, floors)
        distance = self.distances(queries[query], near)

        counts = np.bincount(query, minlength=len(queries))
        starts = np.cumsum(counts) - counts
        owners, pairs = host_duplicates.ranges(starts[query_of_row], counts[query_of_row])
        places, columns = self.contenders(rows[owners], near[pairs])
        # Sorted by index, so that equal draws are decided as in the compiled search.
        order = np.argsort(owners[places] * len(self.floors) + columns)
        places, columns = places[order], columns[order]

        def lists(values: np.ndarray, filler: float) -> np.ndarray:
            return _padded_lists(owners[places], values, len(rows), self.k, filler)

        listed, apart = lists(columns, 0), lists(distance[pairs[places]], np.inf)
        options = self.tie_seed, self.k, self.by_distance
        return ranking.nearest(self.space, rows, listed, apart, *options)[0]


def _update(found: Found, pieces: list[Indices], answer: Callable[[Indices], Found]) -> None:
    """Overwrites the rows of each piece in `found` with `answer(piece)`, in threads."""
    for rows, answers in zip(pieces, threads.on_every_core(answer, pieces), strict=True):
        for whole, part in zip(found, answers, strict=True):
            whole[rows] = part


def settle(space: Space, proposals: Proposals, tie_seed: Any, k: int, by_distance: bool) -> Found:
    """The neighbours of every row. One with too many contenders stays unsettled, for `passes`."""
    (sets, candidates, scores), half = proposals, space.half_squares()
    count, width = candidates.shape[1], space.points.shape[1]
    found, beyond, radius = ranking.by_scores(space, half, candidates, scores, k, by_distance)
    found = found._replace(indices=found.indices.copy())

    def rank_again(rows: Indices) -> Found:
        columns = candidates[rows]
        exact = ranking.distances(space, rows, columns, by_distance)
        found, reach = ranking.nearest(space, rows, columns, exact, tie_seed, k, by_distance)
        return found._replace(settled=beyond[rows] > reach)

    # If the last candidate is a copy of the k-th, the tie may go on past the list: skip to pass 3.
    kth, last = sets.set_of_row[candidates[:, [k - 1, -1]]].T
    hopeful = ~found.settled & ((kth != last) | np.isinf(beyond))
    _update(
        found, _pieces(np.flatnonzero(hopeful), 4 * _CACHED_ENTRIES // (count * width)), rank_again
    )

    unsettled = np.flatnonzero(~found.settled)
    if len(unsettled):
        firsts = sets.first_rows(slice(None))
        bias, floors = ranking.radius_test(space, half, radius, by_distance)
        last_pass = _LastPass(
            space, sets, space.points[firsts], bias[firsts], floors, tie_seed, k, by_distance
        )
        # Sorting puts queries that are copies, or that tie over one set, in one piece to share
        # work.
        unsettled = unsettled[np.lexsort((sets.set_of_row[unsettled], kth[unsettled]))]
        _update(found, _pieces(unsettled, _TIED_ROWS_AT_ONCE), last_pass.answer)
    return found
