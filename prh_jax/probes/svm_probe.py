"""The linear SVM as a scikit-learn classifier."""

import warnings
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from prh_jax.backend import devices
from prh_jax.probes import inputs, solver, svm
from prh_jax.probes.problem import Problems
from prh_jax.probes.validation import MIN_WIDTH

_MIN_ROWS = 256


class SVMProbe(ClassifierMixin, BaseEstimator):
    """A linear probe of classes, for scikit-learn's pipelines and searches.

    With y = 1 on the rows of a class and -1 elsewhere, each one-vs-rest problem minimises

        ½(‖w‖² + b²) + c Σ v max(0, 1 - y(w·x + b))²,

    where v is a row's weight times the weight of its class. The input is not scaled, so put a
    `StandardScaler` before it. `fit` sets `classes_`, `coef_` and `intercept_` as `LinearSVC`
    does, and `gap_`, each problem's relative duality gap.

    Args:
        c: The weight of the loss against the penalty. Lower it to regularise more.
        loss: "squared_hinge", or "hinge" to drop the square.
        class_weight: A dict from label to weight, or "balanced" to give every class the same total.
        tolerance: The relative duality gap at which a problem has converged.
        max_iterations: When each of the two solvers gives up, and returns its best weights.

    Example:
        >>> probe = SVMProbe().fit([[-2.0], [-1.0], [1.0], [2.0]], ["cat", "cat", "dog", "dog"])
        >>> probe.predict([[-3.0], [3.0]]).tolist()
        ['cat', 'dog']

    References:
        Fan et al., "LIBLINEAR: A Library for Large Linear Classification", 2008.
    """

    def __init__(
        self,
        c: float = 1.0,
        *,
        loss: str = "squared_hinge",
        class_weight: dict[Any, float] | str | None = None,
        tolerance: float = svm.TOLERANCE,
        max_iterations: int = svm.MAX_ITERATIONS,
    ) -> None:
        self.c = c
        self.loss = loss
        self.class_weight = class_weight
        self.tolerance = tolerance
        self.max_iterations = max_iterations

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits the probe, with a `ConvergenceWarning` if a problem is left above the tolerance.

        Args:
            X: Features, with a row for each sample.
            y: A label for each row: text, whole numbers or booleans.
            sample_weight: A weight for each row. A weight of 2 counts the row twice.

        Returns:
            The probe itself.
        """
        inputs.check_options(self.c, self.loss, self.tolerance, self.max_iterations)
        X, y = inputs.for_scikit_learn(X), inputs.for_scikit_learn(y, "y")
        X, y = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = inputs.as_weights(sample_weight, len(X))
        weights = weights * self._class_weights(y, codes, weights)[codes]
        if len(np.unique(codes[weights > 0])) < 2:
            raise ValueError("y has only one class among the rows of some weight; give two.")

        X, codes, weights = _merge_copies(X, codes, weights)
        # Two classes make one problem, since the other is its mirror image.
        positive = np.arange(len(self.classes_))[len(self.classes_) == 2 :]
        problems = _pose(X, codes == positive[:, None], weights, self.c, self.loss)
        solution = devices.on_any_mesh(solver.solve)(problems, self.tolerance, self.max_iterations)
        fitted = np.asarray(solution.weights, np.float64)
        self.coef_, self.intercept_ = fitted[:, : X.shape[1]], fitted[:, -1]
        self.gap_ = np.asarray(solution.gap())[:, 0]
        if not np.all(self.gap_ <= self.tolerance):
            warnings.warn(
                f"The probe stopped at a relative duality gap of {self.gap_.max():.2g}; "
                "standardise the features, lower c or raise max_iterations.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def decision_function(self, X: Any) -> Float[np.ndarray, "n *classes"]:
        """w·x + b for each class; with two classes, one value that is positive for the second."""
        check_is_fitted(self)
        X = validate_data(
            self, inputs.for_scikit_learn(X), reset=False, dtype=(np.float64, np.float32)
        )
        scores = X @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The label with the highest score, for each row."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose label is predicted."""
        return super().score(X, inputs.for_scikit_learn(y, "y"), sample_weight)

    def _class_weights(self, y: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.class_weight == "balanced":
            totals = np.bincount(codes, weights)
            return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
        given = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        return inputs.as_weights(given, len(self.classes_), "class_weight")


def _merge_copies(
    x: Float[np.ndarray, "n d"], codes: Int[np.ndarray, " n"], weights: Float[np.ndarray, " n"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct (row, class) pairs of non-zero weight, each with its duplicates' total weight.

    The solver stops at a tolerance, so its answer would otherwise depend on the order of the rows,
    and on whether a row came twice or with twice the weight.
    """
    used = np.flatnonzero(weights)
    rows = np.ascontiguousarray(np.column_stack([x[used].view(np.int32), np.int32(codes[used])]))
    whole = rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    _, first, copy_of = np.unique(whole, return_index=True, return_inverse=True)
    return x[used[first]], codes[used[first]], np.bincount(copy_of, weights[used])


def _pose(
    x: Float[np.ndarray, "n d"],
    member: np.ndarray,
    weights: Float[np.ndarray, " n"],
    c: float,
    loss: str,
) -> Problems:
    """The weighted problems, zero-padded to a round size so that similar folds compile once."""
    (n, width), squared, typical = x.shape, loss == "squared_hinge", weights.mean()
    spare = max(_MIN_ROWS - n, -n % 2 ** max(n.bit_length() - 5, 0))
    margins = ((weights / typical) ** (0.5 if squared else 1)).astype(np.float32)
    design = np.zeros((n + spare, max(width, MIN_WIDTH) + 1), np.float32)
    design[:n, :width], design[:n, -1] = x * margins[:, None], margins
    signs = np.pad(2 * member.astype(np.float32) - 1, ((0, 0), (0, spare)))
    margins = np.pad(margins, (0, spare), constant_values=1)
    return Problems(design, signs, np.float32(c * typical), squared, margins)  # type: ignore[arg-type]
