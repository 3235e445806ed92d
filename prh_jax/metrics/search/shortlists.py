"""Each query's best candidates so far, updated from a tile of scores without sorting it.

A shortlist's last score is its *floor*. Once a query has seen a few tiles, hardly any new score is
above its floor, so the loops here end early, whatever the length of the list.

Scores are compared as *keys*: integers that sort as the floats do, less their last nine bits. Those
bits hold a position, so that one maximum finds the best score and where it is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices

_POSITION = 2**9 - 1
_NONE, _ALL = np.iinfo(np.int32).min, np.iinfo(np.int32).max
# A tile's side must be a multiple of this, and at most `_POSITION + 1` times as long.
LONGEST_RUN = 32

Keys = Int[Array, "entries queries"]


class Shortlists(NamedTuple):
    """A list for each query, in a column, best first. An empty place has the row -1."""

    keys: Keys
    rows: Int[Array, "entries queries"]

    @property
    def ceiling(self) -> Float[Array, " queries"]:
        """A score that no row exceeds, of those that were offered and are not on the list."""
        return jax.lax.bitcast_convert_type(_flip(self.keys[..., -1, :] | _POSITION), np.float32)


def _flip(bits: Array) -> Array:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return bits ^ (bits >> 31 & _ALL)


def _keys(scores: Float[Array, "entries queries"]) -> Keys:
    return _flip(jax.lax.bitcast_convert_type(scores, np.int32)) & ~_POSITION


def empty(*shape: int) -> Shortlists:
    return Shortlists(_keys(jnp.full(shape, -np.inf, np.float32)), jnp.full(shape, -1, np.int32))


def _with_positions(scores: Float[Array, "entries queries"]) -> Keys:
    # Without the barrier, XLA would compute the keys again for every maximum that is taken of them.
    keys = _keys(scores) | jax.lax.broadcasted_iota(np.int32, scores.shape, 0)
    return jax.lax.optimization_barrier(keys)


def _next_below(keys: Keys, previous: Array) -> Int[Array, " queries"]:
    return jnp.where(keys < previous, keys, _NONE).max(axis=0)


def _beats_floor(lists: Shortlists, key: Array) -> Array:
    return (key & ~_POSITION) > lists.keys[-1]


def _insert(lists: Shortlists, key: Array, row: Array) -> Shortlists:
    """Puts one entry into each query's list, in order. It falls off the end if it is too low."""
    stays = lists.keys >= key
    is_next = jnp.concatenate([jnp.ones_like(stays[:1]), stays[:-1]])

    def updated(old: Array, new: Array) -> Array:
        moved_down = jnp.concatenate([old[:1], old[:-1]])
        return jnp.where(stays, old, jnp.where(is_next, new, moved_down))

    return Shortlists(updated(lists.keys, key), updated(lists.rows, row))


def merged(lists: Shortlists, others: Shortlists) -> Shortlists:
    return jax.lax.scan(lambda lists, entry: (_insert(lists, *entry), None), lists, others)[0]


def _scores_in_runs(tile: Array, axis: int, runs: Int[Array, "few queries"], run: int) -> Array:
    """[few * run, queries]: each query's scores in its chosen runs along the tile's `axis`."""
    few, queries = runs.shape
    query = jnp.arange(queries, dtype=np.int32)
    if axis == 0:
        places = tile.reshape(-1, run, queries).at[runs, :, query]
    else:
        places = tile.reshape(queries, -1, run).at[query, runs]
    picked = places.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return picked.swapaxes(1, 2).reshape(few * run, queries)


def admit(
    lists: Shortlists, tile: Float[Array, "side side"], axis: int, rows: Int[Array, " side"]
) -> Shortlists:
    """Offers a tile's scores to the lists. The candidates, `rows`, lie along its `axis`.

    That axis is cut into runs, and only a run whose maximum is above the floor is looked into.
    """
    side = len(tile)
    # About √side long. Each round looks into `few` runs, whose scores must all get a position.
    run = LONGEST_RUN if side > 4096 else LONGEST_RUN // 2
    few = min(len(lists.keys), side // run, choices.runs_per_round(), (_POSITION + 1) // run)
    if axis == 0:
        maxima = _with_positions(tile.reshape(-1, run, side).max(axis=1))
    else:
        maxima = _with_positions(tile.reshape(side, -1, run).max(axis=2).T)

    def has_more(state: tuple[Shortlists, Array]) -> Array:
        return _beats_floor(*state).any()

    def admit_best_runs(state: tuple[Shortlists, Array]) -> tuple[Shortlists, Array]:
        lists, best = state
        best, chosen = jax.lax.scan(lambda x, _: (_next_below(maxima, x), x), best, length=few)
        is_useful = _beats_floor(lists, chosen)
        # The other runs are replaced by the first, which the cache holds already.
        runs = jnp.where(is_useful, chosen & _POSITION, 0)
        scores = _scores_in_runs(tile, axis, runs, run)
        keys = _with_positions(jnp.where(is_useful.repeat(run, axis=0), scores, -np.inf))

        def insert_best(state: tuple[Shortlists, Array]) -> tuple[Shortlists, Array]:
            lists, key = state
            which, within = jnp.divmod(key & _POSITION, run)
            row = rows[jnp.take_along_axis(runs, which[None], axis=0)[0] * run + within]
            return _insert(lists, key & ~_POSITION, row), _next_below(keys, key)

        return jax.lax.while_loop(has_more, insert_best, (lists, keys.max(axis=0)))[0], best

    return jax.lax.while_loop(has_more, admit_best_runs, (lists, maxima.max(axis=0)))[0]
