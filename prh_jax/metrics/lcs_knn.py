"""LCS kNN: how many neighbours two representations list in the same order."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics import knn
from prh_jax.metrics.core import score_pair
from prh_jax.metrics.knn import Lists


class LcsKNN(knn.ListMeasure):
    @staticmethod
    def row_scores(a: Lists, b: Lists) -> Float[Array, " n"]:
        n, k = a.shape

        # One step of the usual dynamic programme, for all n pairs of lists at once.
        def extend(best: Array, item: Array) -> tuple[Array, None]:
            matched = jnp.pad(best[:-1] + (item == b.T), ((1, 0), (0, 0)))
            return jax.lax.cummax(jnp.maximum(best, matched)), None

        return jax.lax.scan(extend, jnp.zeros((k + 1, n), jnp.int32), a.T)[0][-1] / k


@with_checked_options
def lcs_knn(
    a: Float[Any, "n da"],
    b: Float[Any, "n db"],
    *,
    k: int = 10,
    similarity: str = "cosine",
    center: bool = False,
    seed: int = 0,
    exclude: Any = None,
    per_row: bool = False,
) -> Float[Array, "..."]:
    """The longest common subsequence (LCS) of each row's two lists of neighbours, nearest first.

        lcs_knn = mean over i of len(LCS(kNN_A(i), kNN_B(i))) / k

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.
        k: How many neighbours each row has.
        similarity: What makes rows near: "cosine", "dot" or "euclidean".
        center: Whether to subtract the mean row first.
        seed: Fixes the random order of rows that are tied to within rounding.
        exclude: A label for each row, such as its clip. A row's neighbours never share its label.
        per_row: Whether to return each row's term in place of their mean.

    Returns:
        A score from 0 to 1, or with `per_row` one for each of the n rows.

    Example:
        >>> a, b = [[0], [1], [5], [7]], [[0], [1], [3], [9]]
        >>> float(lcs_knn(a, b, k=2, similarity="euclidean"))
        0.875

    References:
        Huh, Cheung, Wang and Isola, "The Platonic Representation Hypothesis", 2024.
    """
    search = {"k": k, "similarity": similarity, "center": center, "seed": seed, "exclude": exclude}
    return score_pair(LcsKNN, a, b, per_row, **search)
