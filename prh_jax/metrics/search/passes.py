"""Exact k-nearest-neighbour search in JAX, for one device, a mesh or several hosts.

1. Matrix products propose a few more than k sets of equal points for each query (`tiles`).
2. Those sets are measured in float32, by coordinate differences, and their rows are ranked. That
   settles a query if no other set could be near enough, and its sets are small enough to list.
3. Any other query is ranked against every row. If its sets are sure to hold its neighbours, their
   distances serve again. A near tie or a very tight cluster needs the distance to every row.

Each device holds a shard of the points, and ranks its own share of the queries. An accelerator
takes a small search straight to the last pass, which spares compiling the others.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from prh_jax.backend import choices, devices, host
from prh_jax.backend.ring import Ring, Shard, block_size, on_shards
from prh_jax.metrics.search import duplicates, ranking, tiles
from prh_jax.metrics.search.duplicates import Sets
from prh_jax.metrics.search.ranking import Found
from prh_jax.metrics.search.space import Space

# Pass 2 lists this many more rows than it has sets, which leaves room for small sets of copies.
_COPIES = 16

# The queries of each device. Every device must know them all, to measure its own rows for them.
Queries = Int[Array, "devices block"]


@dataclasses.dataclass(frozen=True)
class _Searcher:
    """One device's part of a search. `space` may have just the length of each point."""

    ring: Ring
    shard: Shard
    space: Space
    tie_seed: Array
    k: int
    by_distance: bool

    def _between(self, queries: Queries, columns: Array, points: Array) -> Array:
        rows = queries.ravel()
        fetched = self.ring.fetch(self.shard, rows)
        distance = ranking.between(self.space, rows, columns, fetched, points, self.by_distance)
        return distance.reshape(*queries.shape, -1)

    def distances_to(self, queries: Queries, columns: Array) -> Float[Array, "block columns"]:
        """From each of this device's queries to its own list of `columns`."""
        columns = self.ring.gather(columns)
        distance = self._between(queries, columns, self.ring.owned(self.shard, columns))
        is_here = self.ring.owns(self.shard, columns).reshape(distance.shape)
        return self.ring.swap(jnp.where(is_here, distance, 0)).sum(axis=0)

    def distances_to_all(self, queries: Queries) -> Float[Array, "block N"]:
        distance = self._between(queries, self.ring.own_rows(self.shard), self.shard)
        return self.ring.swap(distance).swapaxes(0, 1).reshape(queries.shape[1], -1)

    def choose(self, queries: Queries, columns: Array, distance: Array) -> tuple[Found, Array]:
        rows, options = queries[self.ring.index], (self.tie_seed, self.k, self.by_distance)
        return ranking.nearest(self.space, rows, columns, distance, *options)

    def near_sets(
        self, queries: Queries, sets: Sets, proposals: tiles.Proposals
    ) -> tuple[Int[Array, "block sets"], Float[Array, "block sets"]]:
        """Each query's own set and the proposed ones, with their distances; inf for no set."""
        firsts = sets.first[queries]
        proposed = self.ring.exchange(proposals.sets, firsts)
        near = jnp.hstack([firsts[self.ring.index][:, None], proposed])
        return near, jnp.where(near >= 0, self.distances_to(queries, near.clip(0)), np.inf)

    def among_proposals(
        self, queries: Queries, sets: Sets, proposals: tiles.Proposals
    ) -> tuple[Found, Bool[Array, " block"]]:
        """Pass 2. The second result says whether a query's sets are sure to hold its neighbours."""
        near, distance = self.near_sets(queries, sets, proposals)
        # Lists the sets' rows end to end. `which` is the set that each place falls in.
        sizes = jnp.where(near >= 0, sets.size[near], 0)
        ends, places = sizes.cumsum(axis=1), jnp.arange(near.shape[1] + _COPIES, dtype=np.int32)
        which = (places[:, None] >= ends[:, None, :-1]).sum(axis=2)
        of_place = functools.partial(jnp.take_along_axis, indices=which, axis=1)
        columns = sets.members.at[of_place(sets.start[near] + sizes - ends) + places].get(
            mode="clip"
        )
        listed = jnp.where(places < ends[:, -1:], of_place(distance), np.inf)
        found, reach = self.choose(queries, columns, listed)

        ceiling = self.ring.exchange(proposals.ceiling, sets.first[queries])
        rows = queries[self.ring.index]
        is_sure = ranking.from_scores(self.space, rows, ceiling, self.by_distance)[:, 0] > reach
        nearest_cut_set = jnp.where(ends > len(places), distance, np.inf).min(axis=1)
        return found._replace(settled=is_sure & (nearest_cut_set > reach)), is_sure

    def by_set(self, queries: Queries, sets: Sets, proposals: tiles.Proposals) -> Array:
        """`distances_to_all`, for queries whose neighbours all lie in their near sets."""
        near, distance = self.near_sets(queries, sets, proposals)

        def with_set(found: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where(entry[0][:, None] == sets.first, entry[1][:, None], found), None

        start = jnp.full((len(near), len(sets.first)), np.inf, np.float32)
        return jax.lax.scan(with_set, start, (near.T, distance.T), unroll=16)[0]

    def in_turns(self, answer: Callable[[Queries], Any], most: int) -> Any:
        """The answers for all rows, of which each device takes up to `most` at a time."""
        turns = self.ring.all_rows(self.shard, block_size(self.shard, most))
        answers = jax.lax.map(
            answer, turns.reshape(self.ring.size, -1, turns.shape[1]).swapaxes(0, 1)
        )
        return self.ring.gather(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), answers))

    def among_all(self, queries: Queries) -> Found:
        columns = jnp.arange(len(self.space.labels), dtype=np.int32)
        return self.choose(queries, columns, self.distances_to_all(queries))[0]

    def against_every_row(self, found: Found, is_sure: Array, by_set: Callable, most: int) -> Found:
        """Pass 3, `most` queries at a time. `by_set` measures those that `is_sure` marks."""
        size, shares = len(is_sure), self.ring.size
        is_open = ~found.settled & (self.space.labels >= 0)
        # Open rows come first, and of those the sure ones, so that whole turns can use `by_set`.
        queue, count = jnp.argsort(2 * ~is_open + ~is_sure, dtype=np.int32), is_open.sum()
        step = min(
            choices.queries_per_exhaustive_search(size), max(self.shard.size // size, 1), most
        )

        def turn(i: Array, found: Found) -> Found:
            # Places past the end of the queue repeat its last row, and so write the same answer.
            rows = queue[jnp.minimum(i * step * shares + jnp.arange(step * shares), count - 1)]
            queries = rows.reshape(shares, step)
            distance = jax.lax.cond(is_sure[rows].all(), by_set, self.distances_to_all, queries)
            answers, _ = self.choose(queries, jnp.arange(size, dtype=np.int32), distance)
            return jax.tree.map(lambda x, y: x.at[rows].set(y), found, self.ring.gather(answers))

        return jax.lax.fori_loop(0, -(-count // (step * shares)), turn, found)


def _lengths_only(space: Space) -> Space:
    """The space with each point replaced by its length: all that `ranking` needs replicated."""
    return space._replace(points=jnp.sqrt(host.squared_lengths(space.points))[:, None])


@jax.jit(static_argnames=("k", "by_distance"))
def search(space: Space, tie_seed: Any, k: int, by_distance: bool) -> Found:
    """The neighbours of every row, by distance if `by_distance`, or else by dot product."""
    count = k + choices.spare_candidates(k)

    def on_device(ring: Ring, shard: Shard, lengths: Space, tie_seed: Array) -> Found:
        searcher = _Searcher(ring, shard, lengths, tie_seed, k, by_distance)
        if choices.search_is_exhaustive(*space.points.shape):
            most = choices.queries_per_exhaustive_search(len(space.labels))
            return searcher.in_turns(searcher.among_all, most)
        sets = duplicates.find(ring, shard, lengths)
        proposals = tiles.propose(ring, shard, lengths, sets, count, by_distance)
        # The points of all devices' candidates must stay small beside a shard, unless that is tiny.
        values = (count + 1) * shard.shape[1]
        most = min(choices.queries_per_reranking(values), max(shard.size, 2**16) // values)
        most = max(most // ring.size, 1)
        second_pass = functools.partial(searcher.among_proposals, sets=sets, proposals=proposals)
        found, is_sure = searcher.in_turns(second_pass, most)
        found = found._replace(settled=found.settled & (lengths.labels >= 0))
        by_set = functools.partial(searcher.by_set, sets=sets, proposals=proposals)
        return searcher.against_every_row(found, is_sure, by_set, most)

    space = jax.lax.stop_gradient(space)
    if len(space.labels) < choices.rows_worth_sharding():
        space = devices.replicate(space)
        return devices.replicate(on_device(Ring((), 1), space.points, space, tie_seed))
    return on_shards(on_device, space.points, _lengths_only(space), tie_seed)


@jax.jit(static_argnames=("k", "by_distance"))
def last_pass(space: Space, found: Found, tie_seed: Any, k: int, by_distance: bool) -> Found:
    """Pass 3 alone, for the rows with more near ties than the NumPy search takes."""
    searcher = _Searcher(Ring((), 1), space.points, space, tie_seed, k, by_distance)
    return searcher.against_every_row(
        found, found.settled, searcher.distances_to_all, len(space.points)
    )
