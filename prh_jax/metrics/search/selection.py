"""The largest entries of each column of a matrix, exactly, without sorting it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices


def top_k(scores: Any, count: int) -> tuple[Any, Any]:
    """`jax.lax.top_k`, along the last axis. Of equal scores, the earlier comes first."""
    if isinstance(scores, np.ndarray):
        order = np.argsort(-scores, axis=-1, kind="stable")[..., :count]
        return np.take_along_axis(scores, order, axis=-1), order
    # If XLA folds a later slice into it, a CPU falls back from selection to a full sort.
    # One barrier around the pair would crash the compiler on a mesh.
    values, indices = jax.lax.top_k(scores, count)
    return jax.lax.optimization_barrier(values), jax.lax.optimization_barrier(indices)


def _places(scores: Float[Array, "N columns"], count: int) -> Int[Array, "count columns"]:
    """The row indices of each column's `count` largest scores, largest first."""
    if not choices.top_k_by_passes(count):
        return top_k(scores.T, count)[1].T
    place = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 0)

    def take_best(keys: Array, _: None) -> tuple[Array, Array]:
        best = jnp.where(keys == keys.max(axis=0), place, len(keys)).min(axis=0)
        return jnp.where(place == best, jnp.iinfo(jnp.int32).min, keys), best

    # Integers that sort as the floats do. Unlike floats, they have a value below minus infinity
    # with which to mark an entry as taken.
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32)
    return jax.lax.scan(take_best, bits ^ (bits >> 31 & 0x7FFFFFFF), length=count)[1]


def take(x: Array, places: Int[Array, "count columns"]) -> Array:
    return jnp.take_along_axis(x, places, axis=0, mode="promise_in_bounds")


def largest(scores: Float[Array, "N columns"], count: int) -> Int[Array, "count columns"]:
    """`_places`, but quicker for a tall matrix. N must be a multiple of 256.

    The rows are cut into runs. The top `count` scores must lie in the `count` runs with the largest
    maxima, so only those runs are searched.
    """
    size, columns = scores.shape
    run = min(2 ** int(math.log2(max(size / count, 1)) / 2), 256)
    if run < 4:
        return _places(scores, count)
    runs = _places(scores.reshape(-1, run, columns).max(axis=1), count)
    shortlist = (runs[:, None] * run + jnp.arange(run, dtype=runs.dtype)[:, None]).reshape(
        -1, columns
    )
    return take(shortlist, _places(take(scores, shortlist), count))
