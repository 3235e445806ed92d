"""The compiled steps that turn one set of rows towards another. All rows have unit length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.maps.unpaired import anchors

Rotation = Float[Array | np.ndarray, "r r"]

# Rows that are clustered, that give a start its first rotation, and that are paired in each step.
_CLUSTERED, _FIRST_QUERIES, _QUERIES = 5000, 4000, 500
# A guessed pair mostly repeats what the rotation already says, so a true one counts for more.
_PAIR_WEIGHT = 4
# These loops run ten times as long if `quick_compile` is allowed to turn the optimiser off.
compiled = jax.jit(static_argnames="count", compiler_options={"xla_backend_optimization_level": 3})


class Rows(NamedTuple):
    """Unpaired rows of both spaces in a random order, and any true pairs."""

    a: Float[Array, "n_a r"]
    b: Float[Array, "n_b r"]
    pairs_a: Float[Array, "pairs r"]
    pairs_b: Float[Array, "pairs r"]


def near_rows(
    queries: Float[Array, "m r"], gallery: Float[Array, "n r"], count: int
) -> Int[Array, "m count"]:
    """For each query, the nearest row in each of `count` equal parts of a shuffled gallery.

    These serve as well as its `count` nearest rows, and take no sort and no m x n matrix.
    """
    size = len(gallery) // count
    parts = gallery[: size * count].reshape(count, size, -1)
    places = jax.lax.map(lambda part: (queries @ part.T).argmax(axis=1), parts)
    return places.T + size * jnp.arange(count)


def nearest_rotation(products: Float[Array, "r r"]) -> Rotation:
    left, _, right = jnp.linalg.svd(products)
    return left @ right


def closeness(rotation: Rotation, rows: Rows, count: int) -> Float[Array, ""]:
    """The mean cosine of `count` rows of each side with the nearest of the other's `count`."""
    cosines = rows.a[:count] @ rotation @ rows.b[:count].T
    return (cosines.max(axis=0).mean() + cosines.max(axis=1).mean()) / 2


@compiled
def first_guess(key: Array, rows: Rows, count: int) -> Rotation:
    """Pairs each row with `count` of the other side whose cosines to the anchors are most alike."""
    known = rows.pairs_a.T @ rows.pairs_b
    centres = anchors.matched(key, rows.a[:_CLUSTERED], rows.b[:_CLUSTERED], known)
    # A true pair is an anchor of every clustering.
    of_a, of_b = (
        jnp.concatenate([x, anchors.CLUSTERINGS**0.5 * pairs])
        for x, pairs in zip(centres, (rows.pairs_a, rows.pairs_b), strict=True)
    )
    # The cosine of two rows' lists of cosines, without writing those lists out.
    lengths = jnp.sqrt(jnp.vecdot(rows.b @ (of_b.T @ of_b), rows.b).clip(1e-12))
    queries = rows.a[:_FIRST_QUERIES]
    near = near_rows(queries @ (of_a.T @ of_b), rows.b / lengths[:, None], count)
    pooled = queries.T @ rows.b[near].mean(axis=1)
    # Where the rows fall into a few sharp clusters, most clusterings are matched wrongly, and the
    # best one alone beats their pool.
    each_a, each_b = (x.reshape(anchors.CLUSTERINGS, -1, x.shape[1]) for x in centres)
    guesses = jnp.concatenate([pooled[None], each_a.mT @ each_b]) + _PAIR_WEIGHT * known
    turns = jax.lax.map(nearest_rotation, guesses)
    return turns[jax.lax.map(lambda turn: closeness(turn, rows, _QUERIES), turns).argmax()]


@compiled
def refined(key: Array, rotation: Rotation, rows: Rows, count: int, steps: int) -> Rotation:
    """Iterative closest point: pairs rows with their `count` neighbours' mean, and fits again."""

    def products(key: Array, x: Array, y: Array, rotation: Rotation) -> Float[Array, "r r"]:
        queries = jax.random.choice(key, x, (min(_QUERIES, len(x)),))
        return queries.T @ y[near_rows(queries @ rotation, y, count)].mean(axis=1)

    def step(number: Array, rotation: Rotation) -> Rotation:
        forth, back = jax.random.split(jax.random.fold_in(key, number))
        total = products(forth, rows.a, rows.b, rotation)
        total += products(back, rows.b, rows.a, rotation.T).T
        # Half a step averages out the noise of so few queries.
        return (rotation + nearest_rotation(total + _PAIR_WEIGHT * known)) / 2

    known = rows.pairs_a.T @ rows.pairs_b
    return nearest_rotation(jax.lax.fori_loop(0, steps, step, rotation))
