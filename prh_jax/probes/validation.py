"""Cross-validated accuracy of the linear SVM."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from prh_jax import arrays, notebook
from prh_jax.backend import devices, sharded
from prh_jax.backend.sharded import ShardedRows
from prh_jax.maps.folds import split
from prh_jax.probes import inputs, svm

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# A column counts as constant if its standard deviation is at most this many ulps of its mean.
CONSTANT = 4
# Narrower inputs are zero-padded to this width, which changes no fit and saves compilations.
MIN_WIDTH = 64


class CrossValidation(NamedTuple):
    """What `cross_validate` returns: results on the held-out rows, as NumPy arrays.

    Attributes:
        accuracy: The probe's accuracy, [folds, targets].
        majority: The accuracy of always predicting the training folds' most common class.
        converged: Whether each fit reached its tolerance, [folds, targets, classes].

    Example:
        >>> x = np.tile([[-1.0], [1.0]], (10, 1))
        >>> cross_validate(x, x[:, 0] > 0, folds=2).accuracy.shape
        (2, 1)
    """

    accuracy: Float[np.ndarray, "folds targets"]
    majority: Float[np.ndarray, "folds targets"]
    converged: Bool[np.ndarray, "folds targets classes"]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each `fold` and `target`, with `accuracy`, `majority` and `converged`."""
        return notebook.frame(
            {"fold": at[0], "target": at[1], "accuracy": accuracy, "majority": self.majority[at]}
            | {"converged": self.converged[at].all()}
            for at, accuracy in np.ndenumerate(self.accuracy)
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each fold's accuracy for each target, beside that of the majority class."""
        return notebook.folds(ax, self.to_frame(), "target", "accuracy", "majority")


@arrays.with_checked_options
@sharded.accepted
def cross_validate(
    x: Float[Any, "n d"],
    labels: Int[Any, "n *targets"],
    *,
    folds: int = 5,
    groups: Any = None,
    c: float = 1.0,
    seed: int = 0,
    num_classes: int | None = None,
    loss: str = "squared_hinge",
    tolerance: float = svm.TOLERANCE,
    max_iterations: int = svm.MAX_ITERATIONS,
) -> CrossValidation:
    """How well a linear probe reads the labels from rows that it was not fitted on.

        accuracy[f] = mean over the rows i of fold f of [svm_f(x_i) = labels_i]

    svm_f is `fit_linear_svm` on the other folds, after standardising the features on those folds.

    Args:
        x: Features, with a row for each sample.
        labels: Classes from 0, of shape [n], or [n, targets] to probe several targets at once.
        folds: How many folds. They are those of scikit-learn's shuffled `KFold` or `GroupKFold`.
        groups: A label for each row. Rows that share one stay in one fold: give it for frames of
            one clip or positions of one game, or the probe can score by recognising the group.
        c: The weight of the loss against the penalty. Lower it to regularise more.
        seed: Fixes the shuffle.
        num_classes: The largest label plus one by default.
        loss: "squared_hinge", or "hinge" to drop the square.
        tolerance: The relative duality gap at which a problem has converged.
        max_iterations: When each of the two solvers gives up, and returns its best weights.

    Returns:
        A `CrossValidation`, with each fold's accuracy and that of the majority class.

    Raises:
        ValueError: As `fit_linear_svm` does, and for more folds than rows or groups.

    Example:
        >>> x = np.tile([[-1.0], [1.0]], (10, 1))
        >>> cross_validate(x, x[:, 0] > 0, folds=2).accuracy.tolist()
        [[1.0], [1.0]]

    References:
        Fan et al., "LIBLINEAR: A Library for Large Linear Classification", 2008.
    """
    inputs.check_options(c, loss, tolerance, max_iterations)
    # The float32 result of `as_features` is dropped, so that float64 input is centred in float64.
    x = x if isinstance(x, ShardedRows) else inputs.as_array(x, "x")
    inputs.as_features(x)
    labels, num_classes = inputs.as_labels(labels, len(x), num_classes)
    labels = np.reshape(labels, (len(x), -1))
    splits = split(len(x), folds, groups, seed)

    # Every fold is padded to one length, so that they all share one compiled program.
    size = max(len(train) for train, _ in splits)
    accuracy, majority, converged = [], [], []
    for train, test in splits:
        if isinstance(x, ShardedRows):
            used = np.bincount(train, minlength=len(x)) > 0
            scaled: Any = dataclasses.replace(x, rows=_standardize_divided(x.rows, x.padded(used)))
            fold = scaled, labels, used
        else:
            rows, scaled = np.resize(train, size), _standardize(x, train)
            fold = scaled[rows], labels[rows], np.arange(size) < len(train)
        fit = svm.fit_rows(*fold, c, num_classes, loss, tolerance, max_iterations)
        commonest = [np.bincount(column).argmax() for column in labels[train].T]
        accuracy.append((np.asarray(fit.predict(scaled)) == labels)[test].mean(axis=0))
        majority.append((labels[test] == commonest).mean(axis=0))
        converged.append(np.asarray(fit.converged))
    return CrossValidation(np.stack(accuracy), np.stack(majority), np.stack(converged))


@jax.jit
def _standardize_divided(x: Float[Array, "n d"], used: Bool[Array, " n"]) -> Float[Array, "n d"]:
    """`_standardize` for sharded rows. It centres twice, since one float32 mean is inexact."""
    where = used[:, None]
    mean = x.mean(axis=0, where=where)
    rest = (x - mean).mean(axis=0, where=where)
    # Dividing by the largest deviation first keeps the squares from overflowing.
    reach = jnp.abs(x - mean - rest).max(axis=0, where=where, initial=np.finfo(np.float32).tiny)
    spread = reach * jnp.sqrt(jnp.square((x - mean - rest) / reach).mean(axis=0, where=where))
    varies = spread > CONSTANT * np.finfo(np.float32).eps * jnp.abs(mean)
    return devices.shard_rows((x - mean - rest) / jnp.where(varies, spread, np.inf))


def _standardize(
    x: Float[np.ndarray, "n d"], train: Int[np.ndarray, " m"]
) -> Float[np.ndarray, "n padded"]:
    """All rows, standardised by the training rows' statistics. Constant columns become zero."""
    sample = x[train].astype(np.float64)
    mean, spread = sample.mean(axis=0), sample.std(axis=0)
    # The mean of float64 values carries the rounding of their sum, as scikit-learn also allows.
    narrow = x.dtype == np.float32
    rounding = np.finfo(np.float32).eps if narrow else len(train) * np.finfo(np.float64).eps
    spread[spread <= CONSTANT * rounding * np.abs(mean)] = np.inf
    scaled = np.zeros((len(x), max(x.shape[1], MIN_WIDTH)), np.float32)
    scaled[:, : x.shape[1]] = (x - mean) / spread
    return scaled
