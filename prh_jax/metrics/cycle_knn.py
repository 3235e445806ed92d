"""Cycle kNN: whether a step to a neighbour in a, and then one in b, can lead back."""

from typing import Any

from jaxtyping import Array, Bool, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics import knn
from prh_jax.metrics.core import score_pair
from prh_jax.metrics.knn import Lists


class CycleKNN(knn.ListMeasure):
    @staticmethod
    def row_scores(a: Lists, b: Lists) -> Bool[Array, " n"]:
        return knn.lists_back(a, b).any(axis=1)


@with_checked_options
def cycle_knn(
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
    """The share of rows that are a neighbour, in b, of one of their own neighbours in a.

        cycle_knn = #{i : i ∈ kNN_B(j) for some j ∈ kNN_A(i)} / n

    It is not symmetric, and it reaches 1 long before `mutual_knn` does.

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
        >>> float(cycle_knn(a, b, k=1, similarity="euclidean"))
        0.75

    References:
        Huh, Cheung, Wang and Isola, "The Platonic Representation Hypothesis", 2024.
    """
    search = {"k": k, "similarity": similarity, "center": center, "seed": seed, "exclude": exclude}
    return score_pair(CycleKNN, a, b, per_row, **search)
