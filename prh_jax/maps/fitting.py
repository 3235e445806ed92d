"""Fitting a map of either kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from prh_jax import arrays
from prh_jax.maps import folds, inputs, orthogonal, ridge
from prh_jax.maps.linear_map import LinearMap


@arrays.with_checked_options
def fit(
    a: Float[Any, "n d_a"],
    b: Float[Any, "n d_b"],
    kind: str = "ridge",
    *,
    penalties: float | Sequence[float] | None = None,
    groups: Any = None,
) -> LinearMap:
    """Fits a linear map that translates the rows of `a` into the rows of `b`.

    With A and B centred, the weights W minimise

        ridge:       ‖A W - B‖² + α‖W‖²
        orthogonal:  ‖A W - B‖², for W = s Q with a scale s and Q = U Vᵀ, where AᵀB = U Σ Vᵀ.

    α is the penalty with the least leave-one-out error, as in scikit-learn's `RidgeCV`; a large
    map measures that error on a sample of at least 512 rows. Q is a rotation or reflection. Where
    the widths differ it embeds the narrower space in the wider one, or projects onto it, and
    directions that the rows do not determine are sent to 0.

    Args:
        a: Features to translate from, with a row for each sample.
        b: Features of the same samples to translate into, of any width.
        kind: "ridge" for any linear map, or "orthogonal" for one that keeps angles.
        penalties: The values of α to choose from, or one value. By default they are the ten powers
            of ten from 1e-6 to 1e3, times ‖A‖² / min(n, d_a), and lower ones where a few features
            are massive.
        groups: A label for each row. Rows that share one are left out together when α is chosen.
            Without it, near-copies of a row make too low a penalty look good.

    Returns:
        The fitted `LinearMap`.

    Raises:
        ValueError: For unequal row counts, non-finite features, or invalid options.

    Example:
        >>> a = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 2.0]])
        >>> fit(a, a[:, ::-1] + 10, kind="orthogonal").transform([[3.0, 4.0]]).round(3)
        array([[14., 13.]])

    References:
        Hoerl and Kennard, "Ridge Regression: Biased Estimation for Nonorthogonal Problems", 1970.
        Schönemann, "A Generalized Solution of the Orthogonal Procrustes Problem", 1966.
    """
    choices = inputs.as_penalties(penalties, kind)
    a, b = inputs.as_pair(a, b)
    return fit_checked(a, b, kind, choices, folds.as_groups(groups, len(a)))


def fit_checked(
    a: Float[np.ndarray, "n d_a"],
    b: Float[np.ndarray, "n d_b"],
    kind: str,
    penalties: Float[np.ndarray, " penalties"] | None,
    groups: Int[np.ndarray, " n"] | None,
) -> LinearMap:
    """`fit`, for inputs that have been checked."""
    return ridge.fit(a, b, penalties, groups) if kind == "ridge" else orthogonal.fit(a, b)
