"""How well a map translates rows that it was not fitted on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from prh_jax.backend.float64 import product
from prh_jax.maps import inputs
from prh_jax.maps.linear_map import LinearMap

KS = (1, 5, 10)
# Cosines this close are tied: a matrix product may round two copies of one row differently.
_TIED = 1e-12
_COSINES_AT_ONCE = 2**22


class RowScores(NamedTuple):
    error: Float[np.ndarray, " m"]  # the squared distance from the prediction
    spread: Float[np.ndarray, " m"]  # the squared distance from the mean of these rows
    hits: Float[np.ndarray, "m ks"]  # the chance that the row is among the first k

    @property
    def r2(self) -> float:
        return 1 - self.error.sum() / self.spread.sum() if self.spread.any() else np.nan


def _squared_lengths(x: Float[np.ndarray, "m d"]) -> Float[np.ndarray, " m"]:
    return np.einsum("md,md->m", x, x)


def _unit(x: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m d"]:
    lengths = np.sqrt(_squared_lengths(x))
    return x / np.where(lengths > 0, lengths, 1)[:, None]


def hits(
    queries: Float[np.ndarray, "m d"], gallery: Float[np.ndarray, "m d"]
) -> Float[np.ndarray, "m ks"]:
    """Whether each query finds its own row of the gallery among its first k, by cosine.

    Tied rows count as if they came in random order. A map that predicts one point for every row
    then scores exactly chance, where a sort would give it everything or nothing.
    """
    queries, gallery = _unit(queries), _unit(gallery)
    step, found = max(_COSINES_AT_ONCE // len(gallery), 1), []
    for start in range(0, len(queries), step):
        cosines = queries[start : start + step] @ gallery.T
        own = np.diagonal(cosines, start)[:, None]
        ahead = np.count_nonzero(cosines > own + _TIED, axis=1, keepdims=True)
        tied = np.count_nonzero(cosines >= own - _TIED, axis=1, keepdims=True) - ahead
        found.append(np.clip((np.array(KS) - ahead) / tied, 0, 1))
    return np.concatenate(found)


def score(
    fitted: LinearMap, a: Float[np.ndarray, "m d_a"], b: Float[np.ndarray, "m d_b"]
) -> RowScores:
    # Both are taken from the training mean of b: an offset would make every cosine nearly 1.
    predicted = product(product(a - fitted.mean_a, fitted.directions), fitted.coefficients)
    actual = b - fitted.mean_b
    spread = _squared_lengths(inputs.centre(b)[0])
    return RowScores(_squared_lengths(actual - predicted), spread, hits(predicted, actual))
