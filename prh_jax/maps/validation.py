"""Cross-validated R² and retrieval of a map."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from prh_jax import arrays, notebook
from prh_jax.maps import fitting, inputs, scoring
from prh_jax.maps.folds import as_groups, split

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class CrossValidation(NamedTuple):
    """What `cross_validate` returns: results on the held-out rows, with a value for each fold.

    Attributes:
        r2: The share of b's variance that the map predicts, [folds]. It can be negative.
        recall: For k = 1, 5 and 10, the share of rows whose own partner is among the k rows of `b`
            nearest to their translation, [folds].
        chance: For each k, the recall of a map that knows nothing: k / gallery, at most 1.
        gallery: The rows of each fold, among which a partner is sought. Recall falls as it grows.
        penalty: The ridge penalty that each fold's training rows chose; NaN for an orthogonal map.

    Example:
        >>> a = np.random.default_rng(0).normal(size=(100, 4))
        >>> result = cross_validate(a, a, folds=2)
        >>> result.gallery.tolist(), result.chance[5].tolist()
        ([50, 50], [0.1, 0.1])
    """

    r2: Float[np.ndarray, " folds"]
    recall: dict[int, Float[np.ndarray, " folds"]]
    chance: dict[int, Float[np.ndarray, " folds"]]
    gallery: Int[np.ndarray, " folds"]
    penalty: Float[np.ndarray, " folds"]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each `fold` and `k`, with `recall`, `chance`, `r2`, `gallery` and `penalty`."""
        return notebook.frame(
            {"fold": fold, "k": k, "recall": self.recall[k][fold], "chance": self.chance[k][fold]}
            | {"r2": r2, "gallery": self.gallery[fold], "penalty": self.penalty[fold]}
            for fold, r2 in enumerate(self.r2)
            for k in self.recall
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each fold's recall at each k, beside chance."""
        return notebook.folds(ax, self.to_frame(), "k", "recall", "chance")


@arrays.with_checked_options
def cross_validate(
    a: Float[Any, "n d_a"],
    b: Float[Any, "n d_b"],
    kind: str = "ridge",
    *,
    folds: int = 5,
    groups: Any = None,
    penalties: float | Sequence[float] | None = None,
    seed: int = 0,
) -> CrossValidation:
    """How well a linear map translates `a` into `b`, on rows that it was not fitted on.

        r2[f]        = 1 - Σ ‖b_i - map_f(a_i)‖² / Σ ‖b_i - mean of b in fold f‖²
        recall[k][f] = mean of [b_i is among the k rows of fold f nearest to map_f(a_i)]

    Both run over the rows i of fold f. map_f is `fit` on the other folds, which alone choose its
    penalty. Nearness is the cosine about the training mean of `b`, and tied rows share the credit.

    Args:
        a: Features to translate from, with a row for each sample.
        b: Features of the same samples to translate into, of any width.
        kind: "ridge" for any linear map, or "orthogonal" for one that keeps angles.
        folds: How many folds. They are those of scikit-learn's shuffled `KFold` or `GroupKFold`.
        groups: A label for each row. Rows that share one stay in one fold: give it for captions of
            one photo or frames of one clip, or the map can score by remembering the group.
        penalties: The ridge penalties to choose from, as in `fit`.
        seed: Fixes the shuffle.

    Returns:
        A `CrossValidation`. R² is NaN, with a warning, for a fold in which `b` is constant.

    Raises:
        ValueError: As `fit` does, and for more folds than rows or groups.

    Example:
        >>> a = np.random.default_rng(0).normal(size=(100, 4))
        >>> result = cross_validate(a, 3 * a[:, ::-1] + 1, folds=2)
        >>> result.r2.round(3).tolist(), result.recall[1].tolist()
        ([1.0, 1.0], [1.0, 1.0])

    References:
        Mikolov et al., "Exploiting Similarities among Languages for Machine Translation", 2013.
    """
    choices = inputs.as_penalties(penalties, kind)
    a, b = inputs.as_pair(a, b)
    groups = as_groups(groups, len(a))
    scores, chosen = [], []
    for train, test in split(len(a), folds, groups, seed):
        together = None if groups is None else groups[train]
        fitted = fitting.fit_checked(a[train], b[train], kind, choices, together)
        scores.append(scoring.score(fitted, a[test], b[test]))
        chosen.append(fitted.penalty)

    r2 = np.array([fold.r2 for fold in scores])
    if undefined := np.isnan(r2).sum():
        message = (
            f"b is constant, or has one row, in {undefined} of {folds} folds, whose R² is NaN."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    gallery = np.array([len(fold.hits) for fold in scores])
    recall = np.stack([fold.hits.mean(axis=0) for fold in scores], axis=1)
    return CrossValidation(
        r2,
        dict(zip(scoring.KS, recall, strict=True)),
        {k: np.minimum(k / gallery, 1) for k in scoring.KS},
        gallery,
        np.array(chosen),
    )
