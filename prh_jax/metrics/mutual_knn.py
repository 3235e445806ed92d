"""Mutual kNN: how many nearest neighbours two representations share."""

from typing import Any

import jax
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics import knn
from prh_jax.metrics.core import score_pair
from prh_jax.metrics.knn import Lists


@jax.jit
def overlap(a: Lists, b: Lists) -> Float[Array, " n"]:
    """For each row, the share of its neighbours in a that are its neighbours in b too."""
    return knn.contains(b, a).sum(axis=1) / a.shape[1]


class MutualKNN(knn.ListMeasure):
    row_scores = staticmethod(overlap)


@with_checked_options
def mutual_knn(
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
    """The share of each row's k nearest neighbours that are the same in both representations.

        mutual_knn = mean over i of |kNN_A(i) ∩ kNN_B(i)| / k

    Unrelated representations score k / (n - 1). The two sides break their ties independently, so
    duplicate rows create no alignment.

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
        >>> float(mutual_knn(a, b, k=1, similarity="euclidean"))
        0.75

    References:
        Huh, Cheung, Wang and Isola, "The Platonic Representation Hypothesis", 2024.
    """
    search = {"k": k, "similarity": similarity, "center": center, "seed": seed, "exclude": exclude}
    return score_pair(MutualKNN, a, b, per_row, **search)
