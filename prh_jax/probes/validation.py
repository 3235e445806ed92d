"""Cross-validated accuracy of the linear SVM."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from prh_jax.probes import inputs, svm

# A column whose spread is within a few float32 roundings of its mean holds no information.
CONSTANT = 8 * float(np.finfo(np.float32).eps)


class CrossValidation(NamedTuple):
    """Held-out results, as NumPy arrays.

    Attributes:
      accuracy: the probe's accuracy.
      majority: the accuracy of always predicting the training folds' most common class.
      converged: whether each fit reached its tolerance.
    """

    accuracy: Float[np.ndarray, "folds targets"]
    majority: Float[np.ndarray, "folds targets"]
    converged: Bool[np.ndarray, "folds targets classes"]


def cross_validate(
    x: Any,
    labels: Any,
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
    """Scores `fit_linear_svm` on each fold after standardising and fitting on the others.

    Args:
      x: features [n, d].
      labels: classes from 0, of shape [n, targets] or [n] (one target).
      folds: how many folds; they are those of scikit-learn's shuffled `KFold` or `GroupKFold`.
      groups: labels [n]; rows that share one stay in one fold.
      c: see `fit_linear_svm`, as for `num_classes`, `loss`, `tolerance` and `max_iterations`.
      seed: the seed of the shuffle.

    Raises:
      ValueError: as `fit_linear_svm` does, and for more folds than rows or groups.

    Example:
      >>> x = np.tile([[-1.0], [1.0]], (10, 1))
      >>> cross_validate(x, x[:, 0] > 0, folds=2).accuracy.tolist()
      [[1.0], [1.0]]
    """
    inputs.check_options(c, loss, tolerance, max_iterations)
    x = inputs.as_features(x)
    labels, num_classes = inputs.as_labels(labels, len(x), num_classes)
    labels = labels.reshape(len(x), -1)
    splits = _split(len(x), folds, groups, seed)

    # Every fold is padded to one length, so that they all share one compiled program.
    size = max(len(train) for train, _ in splits)
    options = (c, num_classes, loss, tolerance, max_iterations)
    fits = [
        _fit_and_predict(x, labels, np.resize(train, size), np.arange(size) < len(train), *options)
        for train, _ in splits
    ]
    accuracy, majority, converged = [], [], []
    for (train, test), (predicted, certified) in zip(splits, fits, strict=True):
        commonest = [np.bincount(column).argmax() for column in labels[train].T]
        accuracy.append((np.asarray(predicted)[test] == labels[test]).mean(axis=0))
        majority.append((labels[test] == commonest).mean(axis=0))
        converged.append(np.asarray(certified))
    return CrossValidation(np.stack(accuracy), np.stack(majority), np.stack(converged))


def _split(rows: int, folds: int, groups: Any, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and held-out rows of each fold."""
    from sklearn.model_selection import GroupKFold, KFold

    splitter, count, unit = KFold, rows, "rows"
    if groups is not None:
        groups = inputs.as_array(groups)
        if groups.shape != (rows,):
            raise ValueError(f"groups must hold one label for each of {rows} rows: {groups.shape}.")
        names, groups = np.unique(groups, return_inverse=True)
        splitter, count, unit = GroupKFold, len(names), "groups"
    if not 2 <= folds <= count:
        raise ValueError(f"folds must be from 2 to the number of {unit} ({count}), not {folds}.")
    return list(splitter(folds, shuffle=True, random_state=seed).split(range(rows), groups=groups))


@functools.partial(jax.jit, static_argnames=("num_classes", "loss"))
def _fit_and_predict(
    x: Float[Array, "n d"],
    labels: Int[Array, "n targets"],
    train: Int[Array, " m"],
    used: Bool[Array, " m"],
    c: float,
    num_classes: int,
    loss: str,
    tolerance: float,
    max_iterations: int,
) -> tuple[Int[Array, "n targets"], Bool[Array, "targets classes"]]:
    x = _standardize(x, x[train], used[:, None])
    fit = svm.fit_rows(
        x[train], labels[train], used, c, num_classes, loss, tolerance, max_iterations
    )
    return fit.predict(x), fit.converged


def _standardize(
    x: Float[Array, "n d"], train: Float[Array, "m d"], used: Bool[Array, "m 1"]
) -> Float[Array, "n d"]:
    origin = train[0]
    mean = jnp.mean(train - origin, axis=0, where=used)
    spread = jnp.sqrt(jnp.mean((train - origin - mean) ** 2, axis=0, where=used))
    return jnp.where(spread > CONSTANT * jnp.abs(origin + mean), (x - origin - mean) / spread, 0)
