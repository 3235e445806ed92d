"""Each row's largest products with the other rows, in NumPy, computing only half of the products.

The n x n matrix of scores is symmetric, so each square tile of it serves both its rows and its
columns. Every row keeps a shortlist of its best scores so far, whose last is the row's *floor*.
Only scores above a floor leave a tile. Tiles are taken in rounds, each of which doubles the number
of rows that every row has been compared with. The rows are shuffled first, so that however the data
was sorted, a round finds only about one shortlist's worth of such scores for each row.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.backend import threads

# The largest and the smallest side of a tile.
_TILE, _SMALL_TILE = 1024, 512
# The longest run of rows that `_above_floors` screens at once. A tile's side is a multiple of it.
_LONGEST_RUN = 32


def _side(n: int) -> int:
    """The side of a tile: n / 4 if allowed, since a tile on the diagonal saves no products."""
    return min(max(-(-n // 4), _SMALL_TILE), _TILE)


class _Hits(NamedTuple):
    """The scores of one tile that may enter the shortlist of their row or of their column."""

    first: int  # the block of the tile's rows
    second: int  # the block of its columns
    rows: Int[np.ndarray, " hits"]  # within the tile
    columns: Int[np.ndarray, " hits"]
    scores: Float[np.ndarray, " hits"]


@dataclasses.dataclass(frozen=True)
class _Search:
    """The state of a search. A block is `side` consecutive rows; a tile scores two blocks."""

    gallery: Float[np.ndarray, "n d+2"]  # the points, then a column of ones, then the bias
    labels: Int[np.ndarray, " n"] | None
    side: int
    # The shortlists, best first. Each block of them is written by one thread at a time.
    candidates: Int[np.ndarray, "n count"]
    scores: Float[np.ndarray, "n count"]

    def block(self, index: int) -> slice:
        return slice(index * self.side, (index + 1) * self.side)

    def queries(self, index: int) -> Float[np.ndarray, "side d+2"]:
        """A block with its last two columns swapped, so that a product adds both rows' biases."""
        rows = self.gallery[self.block(index)].copy()
        rows[:, -2], rows[:, -1] = rows[:, -1].copy(), 1
        return rows

    def admit(self, index: int, owners: np.ndarray, others: np.ndarray, scores: np.ndarray) -> None:
        """Offers row `others[i]`, with `scores[i]`, to the shortlist of block row `owners[i]`."""
        rows = self.block(index)
        side, count = self.scores[rows].shape
        better = np.flatnonzero(scores > self.scores[rows, -1][owners])
        owners = np.concatenate([np.arange(side).repeat(count), owners[better]])
        others = np.concatenate([self.candidates[rows].ravel(), others[better]])
        scores = np.concatenate([self.scores[rows].ravel(), scores[better]])
        # One sort of whole numbers, by owner and then by score, is quicker than one for each row.
        order = np.argsort((owners.astype(np.int64) << 32) - _sort_keys(scores))
        sizes = np.bincount(owners)
        best = order[(np.cumsum(sizes) - sizes)[:, None] + np.arange(count)]
        self.candidates[rows], self.scores[rows] = others[best], scores[best]

    def start(self, index: int) -> None:
        """Fills a block's shortlists from its own tile, on the diagonal."""
        rows = self.block(index)
        tile = self.queries(index) @ self.gallery[rows].T
        np.fill_diagonal(tile, -np.inf)
        if self.labels is not None:
            tile[self.labels[rows, None] == self.labels[rows]] = -np.inf
        places = np.flatnonzero(_high_in_column(tile, self.scores.shape[1]))
        others, owners = np.divmod(places, len(tile))
        self.admit(index, owners, others + rows.start, tile.ravel()[places])

    def scan(self, first: int, seconds: list[int], floors: np.ndarray, run: int) -> list[_Hits]:
        """The hits in the tiles between block `first` and each of the blocks `seconds`.

        The rows are sorted by floor and dealt into runs of `run` rows, as `_above_floors` expects.
        """
        rows, found = self.block(first), []
        run = math.gcd(run, len(floors[rows]))
        order = np.argsort(floors[rows]).astype(np.int32).reshape(-1, run).T.ravel()
        queries, row_floors = self.queries(first)[order], floors[rows][order]
        scratch = np.empty(len(queries) * self.side, np.float32)
        for second in seconds:
            columns = self.block(second)
            gallery = self.gallery[columns]
            tile = scratch[: len(queries) * len(gallery)].reshape(len(queries), -1)
            np.matmul(queries, gallery.T, out=tile)
            if self.labels is not None:
                np.putmask(tile, self.labels[rows][order, None] == self.labels[columns], -np.inf)
            places = _above_floors(tile, row_floors, floors[columns], run)
            row, column = np.divmod(places, len(gallery))
            found.append(_Hits(first, second, order[row], column, scratch[places]))
        return found

    def merge(self, index: int, tiles: list[_Hits]) -> None:
        """Adds to a block's shortlists the hits of tiles that have it as their rows or columns."""
        facing = [
            (x.rows, x.columns + x.second * self.side, x.scores)
            if x.first == index
            else (x.columns, x.rows + x.first * self.side, x.scores)
            for x in tiles
        ]
        self.admit(index, *map(np.concatenate, zip(*facing, strict=True)))


def _above_floors(
    tile: Float[np.ndarray, "rows columns"],
    row_floors: Float[np.ndarray, " rows"],
    column_floors: Float[np.ndarray, " columns"],
    run: int,
) -> Int[np.ndarray, " hits"]:
    """The flat indices of the scores that are above their row's floor or their column's.

    Where those are rare, it is quicker to test only the maximum of each run of rows, and then look
    into the few runs that pass. Run i has rows i, i + runs, ..., and row i has its lowest floor.
    """
    runs = len(tile) // run
    maxima = tile.reshape(run, runs, -1).max(axis=0) if run > 1 else tile
    high = maxima > row_floors[:runs, None]
    high |= maxima > column_floors
    places = np.flatnonzero(high).astype(np.int32)
    if run == 1:
        return places
    places = (places + np.arange(0, tile.size, maxima.size, dtype=np.int32)[:, None]).ravel()
    rows, columns = np.divmod(places, tile.shape[1])
    return places[tile.take(places) > np.minimum(row_floors[rows], column_floors[columns])]


def _high_in_column(tile: Float[np.ndarray, "side side"], count: int) -> Bool[np.ndarray, "..."]:
    """A mask of each column's `count` best scores, and of a few more.

    The rows are dealt into groups. At least `count` scores reach the `count`-th largest of the
    groups' maxima, which is a far cheaper threshold to find than the `count`-th largest score.
    """
    groups = min(4 * count, len(tile))
    whole_groups = tile[: len(tile) // groups * groups].reshape(-1, groups, len(tile))
    floors = np.sort(whole_groups.max(axis=0), axis=0)[-min(count, groups)]
    high = tile >= floors
    if np.count_nonzero(high) > groups * len(tile):  # many are tied with the floor
        high &= (tile > floors) | (np.cumsum(tile == floors, axis=0, dtype=np.int32) <= count)
    return high


def _sort_keys(scores: Float[np.ndarray, " m"]) -> Int[np.ndarray, " m"]:
    """An int32 for each float32 that sorts alike. Negative floats need their bits flipped."""
    bits = scores.view(np.int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _rounds(blocks: int) -> Iterator[range]:
    """The offsets of each round: 1, 2-3, 4-7... Block i meets block (i + offset) % blocks."""
    start = 1
    while start <= blocks // 2:
        yield range(start, min(2 * start, blocks // 2 + 1))
        start *= 2


def _run_length(seen: int, count: int) -> int:
    """The `run` for `_above_floors`, once each row has been compared with `seen` others.

    About `count` in `seen` new scores beat a floor. Screening pays if at most 1 run in 64 has one.
    """
    rows = seen // (64 * count)
    return 1 if rows < 4 else min(2 ** int(math.log2(rows)), _LONGEST_RUN)


def _run_round(search: _Search, blocks: int, offsets: range) -> None:
    floors = search.scores[:, -1].copy()
    run = _run_length((2 * offsets.start - 1) * search.side, search.scores.shape[1])

    def scan(first: int) -> list[_Hits]:
        # At an offset of exactly blocks / 2, two blocks would meet twice, once from each side.
        wanted = [x for x in offsets if 2 * x < blocks or first < x]
        return search.scan(first, [(first + x) % blocks for x in wanted], floors, run)

    tiles: list[list[_Hits]] = [[] for _ in range(blocks)]
    for found in threads.on_every_core(scan, range(blocks)):
        for hits in found:
            tiles[hits.first].append(hits)
            tiles[hits.second].append(hits)
    # Merging is many short NumPy calls, so threads would mostly wait for the GIL.
    for index in range(blocks):
        search.merge(index, tiles[index])


def best_products(
    points: Float[np.ndarray, "n d"],
    bias: Float[np.ndarray, " n"],
    labels: Int[np.ndarray, " n"] | None,
    count: int,
) -> tuple[Int[np.ndarray, "n count"], Float[np.ndarray, "n count"]]:
    """For each row q, the `count` other rows x with the highest q·x + bias[x], and those scores.

    The best comes first. Rows that share q's label are left out, and if too few remain, the last
    places hold q itself, with a score of minus infinity.
    """
    n, width = points.shape
    blocks = -(-n // max(_side(n), 4 * count))
    order = np.random.default_rng(0).permutation(n).astype(np.int32)
    search = _Search(
        gallery=np.ones((n, width + 2), np.float32),
        labels=None if labels is None else labels[order],
        side=-(-n // blocks // _LONGEST_RUN) * _LONGEST_RUN,
        candidates=np.zeros((n, count), np.int32),
        scores=np.full((n, count), -np.inf, np.float32),
    )
    blocks = -(-n // search.side)

    def start(index: int) -> None:
        rows = search.block(index)
        search.gallery[rows, :width] = points[order[rows]]
        search.gallery[rows, -1] = bias[order[rows]]
        search.start(index)

    threads.on_every_core(start, range(blocks))
    for offsets in _rounds(blocks):
        _run_round(search, blocks, offsets)
    back = np.argsort(order)
    candidates, scores = order[search.candidates[back]], search.scores[back] - bias[:, None]
    return np.where(scores > -np.inf, candidates, np.arange(n, dtype=np.int32)[:, None]), scores
