"""Ridge regression as a scikit-learn regressor."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from prh_jax.maps import folds, ridge
from prh_jax.maps.inputs import as_matrix, as_penalties
from prh_jax.probes import inputs

_FLOATS = (np.float64, np.float32)


class RidgeProbe(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A linear probe of continuous targets, for scikit-learn's pipelines and searches.

    For each target it minimises

        Σ v (y - w·x - b)² + α‖w‖²,

    where v is a row's weight. Each target gets the penalty α with the least leave-one-out error,
    and one factorisation serves them all. `fit` sets `coef_` and `intercept_` as `Ridge` does, and
    `penalty_`. `score` is R².

    Args:
        penalties: The values of α to choose from, or one value. By default they are those of
            `maps.fit`, which follow the scale of the features.

    Example:
        >>> RidgeProbe().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]).predict([[4.0]]).round(3)
        array([9.])

    References:
        Hoerl and Kennard, "Ridge Regression: Biased Estimation for Nonorthogonal Problems", 1970.
    """

    def __init__(self, penalties: float | Sequence[float] | None = None) -> None:
        self.penalties = penalties

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fits the probe.

        Args:
            X: Features, with a row for each sample.
            y: Numbers, of shape [n], or [n, targets] to probe several targets at once.
            sample_weight: A weight for each row. When α is chosen, a row is left out with all its
                weight.
            groups: A label for each row. Rows that share one are left out together.

        Returns:
            The probe itself.
        """
        penalties = as_penalties(self.penalties)
        X, y = inputs.for_scikit_learn(X), inputs.for_scikit_learn(y, "y")
        X, y = validate_data(self, X, y, dtype=_FLOATS, multi_output=True)
        if any(isinstance(value, str | bytes) for value in y.flat[:1]):
            raise ValueError("y holds text, but RidgeProbe is for numbers; use SVMProbe.")
        X, targets = as_matrix(X, "X", 1), as_matrix(y.reshape(len(y), -1).astype(float), "y", 1)
        groups, weights = folds.as_groups(groups, len(X)), None
        if sample_weight is not None:
            weights = inputs.as_weights(sample_weight, len(X))
            used = weights > 0
            X, targets, weights = X[used], targets[used], weights[used]
            groups = None if groups is None else groups[used]

        fits = ridge.path(X, targets, penalties, groups, weights)
        penalty = fits.penalties[fits.errors.argmin(axis=0)]
        coef = (fits.spectrum.directions @ fits.coefficients(penalty)).T
        fitted = coef, fits.mean_y - coef @ fits.mean_x, penalty
        self.coef_, self.intercept_, self.penalty_ = (x[0] if y.ndim == 1 else x for x in fitted)
        return self

    def predict(self, X: Any) -> Float[np.ndarray, "n *targets"]:
        """w·x + b for each row, shaped like the training targets."""
        check_is_fitted(self)
        X = validate_data(self, inputs.for_scikit_learn(X), dtype=_FLOATS, reset=False)
        return X @ self.coef_.T + self.intercept_

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of the predictions, averaged over the targets."""
        return super().score(X, inputs.for_scikit_learn(y, "y"), sample_weight)
