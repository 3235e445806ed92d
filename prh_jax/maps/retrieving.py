"""Whether translated rows find their own partners."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from prh_jax import arrays, notebook
from prh_jax.maps import inputs, scoring

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Retrieval(NamedTuple):
    """What `retrieval` returns.

    Attributes:
        recall: For each k, the share of rows whose partner is among the k nearest to them.
        chance: For each k, the recall of a map that knows nothing: k / gallery, at most 1.
        foscttm: The mean share of the other rows that are nearer than the true partner. It is 0
            for a perfect map and 0.5 by chance, whatever the size of the gallery.
        gallery: The number of rows among which each partner was sought.
    """

    recall: dict[int, float]
    chance: dict[int, float]
    foscttm: float
    gallery: int

    def to_frame(self) -> "pd.DataFrame":
        """A row for each `k`, with `recall`, `chance`, `foscttm` and `gallery`."""
        return notebook.frame(
            {"k": k, "recall": recall, "chance": self.chance[k]}
            | {"foscttm": self.foscttm, "gallery": self.gallery}
            for k, recall in self.recall.items()
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the recall at each k, beside chance."""
        return notebook.folds(ax, self.to_frame(), "k", "recall", "chance", "recall")


@arrays.with_checked_options
def retrieval(
    translated: Float[Any, "m d"], partners: Float[Any, "m d"], *, ks: Sequence[int] = scoring.KS
) -> Retrieval:
    """Scores any map by how near each translated row comes to its true partner.

    Rows are ranked by cosine, about the partners' mean: a common offset would make every cosine
    nearly 1. Tied rows count as if they came in random order. No m x m matrix is held.

    Args:
        translated: A map's output, for rows that it was not fitted on.
        partners: The true features of the same rows, in the same order.
        ks: The ranks at which to give the recall.

    Returns:
        A `Retrieval`.

    Raises:
        ValueError: For unequal shapes, non-finite features, or a rank under 1.

    Example:
        >>> partners = np.eye(5)
        >>> found = retrieval(partners[[0, 1, 2, 4, 3]], partners)
        >>> found.recall[1], found.chance[1], found.foscttm
        (0.6, 0.2, 0.25)

    References:
        Liu, Huang, Singh, Vert and Noble, "Jointly Embedding Multiple Single-Cell Omics
        Measurements", 2019, for the fraction of samples closer than the true match (FOSCTTM).
    """
    x, y = inputs.as_matrix(translated, "translated"), inputs.as_matrix(partners, "partners")
    if x.shape != y.shape:
        raise ValueError(
            f"translated has shape {x.shape} and partners {y.shape}; give the map's output and the "
            "true features, of the same rows."
        )
    ks = np.ravel(ks).tolist()
    if not ks or not all(isinstance(k, numbers.Integral) and int(k) >= 1 for k in ks):
        raise ValueError(f"ks must be whole numbers from 1, not {ks}.")
    y, mean = inputs.centre(y)
    ranks, count = scoring.Ranks.of(x - mean, y), len(y)
    return Retrieval(
        recall=dict(zip(ks, ranks.hits(ks).mean(axis=0).tolist(), strict=True)),
        chance={k: min(k / count, 1) for k in ks},
        foscttm=ranks.foscttm,
        gallery=count,
    )
