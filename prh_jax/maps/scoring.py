"""How well a map translates rows that it was not fitted on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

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


def unit(x: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m d"]:
    lengths = np.sqrt(_squared_lengths(x))
    return x / np.where(lengths > 0, lengths, 1)[:, None]


class Ranks(NamedTuple):
    """Where each query's own row of a gallery ranks, by cosine.

    Tied rows count as if they came in random order. A map that predicts one point for every row
    then scores exactly chance, where a sort would give it everything or nothing.
    """

    ahead: Int[np.ndarray, " m"]  # the rows that are nearer than its own
    tied: Int[np.ndarray, " m"]  # the rows that are as near, its own among them

    @classmethod
    def of(cls, queries: Float[np.ndarray, "m d"], gallery: Float[np.ndarray, "m d"]) -> "Ranks":
        queries, gallery = unit(queries), unit(gallery)
        step, ahead, level = max(_COSINES_AT_ONCE // len(gallery), 1), [], []
        for start in range(0, len(queries), step):
            cosines = queries[start : start + step] @ gallery.T
            own = np.diagonal(cosines, start)[:, None]
            ahead.append(np.count_nonzero(cosines > own + _TIED, axis=1))
            level.append(np.count_nonzero(cosines >= own - _TIED, axis=1))
        return cls(np.concatenate(ahead), np.concatenate(level) - np.concatenate(ahead))

    def hits(self, ks: Sequence[int] = KS) -> Float[np.ndarray, "m ks"]:
        """The chance that each query finds its own row among its first k."""
        return np.clip((np.array(ks) - self.ahead[:, None]) / self.tied[:, None], 0, 1)

    @property
    def foscttm(self) -> float:
        return float((self.ahead + (self.tied - 1) / 2).mean() / (len(self.ahead) - 1))


def score(
    fitted: LinearMap, a: Float[np.ndarray, "m d_a"], b: Float[np.ndarray, "m d_b"]
) -> RowScores:
    # Both are taken from the training mean of b: an offset would make every cosine nearly 1.
    predicted = product(product(a - fitted.mean_a, fitted.directions), fitted.coefficients)
    actual = b - fitted.mean_b
    spread = _squared_lengths(inputs.centre(b)[0])
    hits = Ranks.of(predicted, actual).hits()
    return RowScores(_squared_lengths(actual - predicted), spread, hits)
