"""The largest entries of each row of a matrix, exactly, without sorting a long row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def top_k(scores: Any, count: int) -> tuple[Any, Any]:
    """`jax.lax.top_k` of a NumPy or JAX matrix. Of equal scores, the earlier comes first.

    A long row is cut into runs. The top `count` scores must lie in the `count` runs with the
    largest maxima, so only those are searched.
    """
    if isinstance(scores, np.ndarray):
        order = np.argsort(-scores, axis=-1, kind="stable")[..., :count]
        return np.take_along_axis(scores, order, axis=-1), order
    rows, size = scores.shape
    run = math.gcd(size, 2 ** int(math.log2(size / count) / 2))
    if run < 8:
        # If XLA folds a later slice into it, a CPU falls back from selection to a full sort.
        # One barrier around the pair would crash the compiler on a mesh.
        values, indices = jax.lax.top_k(scores, count)
        return jax.lax.optimization_barrier(values), jax.lax.optimization_barrier(indices)
    in_runs = scores.reshape(rows, -1, run)
    runs = jnp.sort(top_k(in_runs.max(axis=2), count)[1], axis=1)
    values, places = top_k(in_runs[jnp.arange(rows)[:, None], runs].reshape(rows, -1), count)
    return values, jnp.take_along_axis(runs, places // run, axis=1) * run + places % run
