"""Linear predictivity: the held-out R² of the ridge map of `prh_jax.maps`.

All that depends on a alone is done once, so that a permutation of b costs only matrix products.
"""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.errors import require
from prh_jax.maps import left_out, ridge
from prh_jax.maps.folds import split
from prh_jax.maps.inputs import as_penalties, centre
from prh_jax.metrics import permutations
from prh_jax.metrics.core import HostPlan, Job, Measure, Permutation, score_pair
from prh_jax.metrics.inputs import Indices, Matrix
from prh_jax.metrics.permutations import Codes

# Each fold decomposes a square matrix, whose side is the lesser of a's rows and features.
MAX_RANK = 2**14


class Fold(NamedTuple):
    """One fold of a, whose centred training rows are U √Λ Vᵀ."""

    train: Indices
    test: Indices
    groups: Codes  # training rows that are left out together when the penalty is chosen
    left: Float[np.ndarray, "train r"]  # U
    held_out: Float[np.ndarray, "test r"]  # the test rows times V / √Λ
    shrinkages: Float[np.ndarray, "penalties r"]  # α / (Λ + α)


class Targets(NamedTuple):
    rows: Float[np.ndarray, "n d"]

    def permuted(self, permutation: Permutation) -> "Targets":
        return Targets(self.rows[np.asarray(permutation)])


def _fold(
    a: np.ndarray, train: Indices, test: Indices, labels: Codes | None, penalties: Any
) -> Fold:
    x, mean = centre(a[train])
    values, directions, _, left = ridge.factorise(x, np.empty((len(x), 0)))
    whiten = directions / np.sqrt(values)
    if penalties is None:
        penalties = ridge.default_penalties(values, min(x.shape))
    groups = train if labels is None or np.ptp(labels[train]) == 0 else labels[train]
    left = x @ whiten if left is None else left
    shrinkages = penalties[:, None] / (values + penalties[:, None])
    return Fold(train, test, groups, left, (a[test] - mean) @ whiten, shrinkages)


def _best_shrinkage(fold: Fold, y: np.ndarray, targets: np.ndarray) -> Float[np.ndarray, " r"]:
    """The row of `fold.shrinkages` whose penalty has the least leave-one-group-out error."""
    if len(fold.shrinkages) == 1 or targets.size == 0:
        return fold.shrinkages[0]
    rows = left_out.rows_to_score(fold.groups, targets.size)
    intercept = np.full((len(rows), 1), len(y) ** -0.5)
    errors = left_out.squared_errors(
        fold.left[rows], intercept, targets, y[rows], fold.shrinkages, fold.groups[rows]
    )
    return fold.shrinkages[errors.sum(axis=1).argmin()]


def _r2(fold: Fold, b: np.ndarray) -> float:
    y, mean = centre(b[fold.train])
    targets = fold.left.T @ y
    predicted = (fold.held_out * (1 - _best_shrinkage(fold, y, targets))) @ targets
    spread = np.square(centre(b[fold.test])[0]).sum()
    return 1 - np.square(b[fold.test] - mean - predicted).sum() / spread if spread else np.nan


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearPredictivity(Measure, HostPlan[list[Fold] | Targets]):
    folds: int = 5
    penalties: Any = None
    exclude: Any = None
    seed: int = 0

    why_not_jax = "linear_predictivity is fitted in NumPy"

    def plan(self, job: Job) -> Self:
        folds, width = self.folds, max(job.widths_a)
        require(
            isinstance(folds, numbers.Integral) and folds >= 2,
            f"folds={folds} is impossible; it must be a whole number, at least 2.",
        )
        require(
            min(job.n, width) <= MAX_RANK,
            f"linear_predictivity needs at most {MAX_RANK:,} rows or at most that many features in "
            f"a, which has {job.n:,} and {width:,}. Use fewer of either, or another metric.",
        )
        penalties = as_penalties(self.penalties)
        labels = permutations.codes(self.exclude, "exclude", job.n)
        require(
            job.n >= 2 * folds and (labels is None or labels.max() + 1 >= folds),
            f"linear_predictivity with folds={folds} needs {2 * folds} rows"
            f"{'' if labels is None else f' and {folds} `exclude` labels'}; there are too few.",
        )
        return dataclasses.replace(self, penalties=penalties, exclude=labels)

    def prepare(self, x: Matrix, side: int) -> list[Fold] | Targets:
        x = np.asarray(x)
        if side == 1:
            return Targets(x)
        splits = split(len(x), self.folds, self.exclude, self.seed)
        return [_fold(x, *rows, self.exclude, self.penalties) for rows in splits]

    def compare(self, a: list[Fold] | Targets, b: list[Fold] | Targets) -> np.float32:
        assert isinstance(a, list) and isinstance(b, Targets)
        return np.float32(np.mean([_r2(fold, b.rows) for fold in a]))

    def scratch_bytes(self, job: Job) -> int:
        """Float64 copies of the widest layer: its folds, their factors and the residuals."""
        return 8 * 12 * job.n * max(job.widths_a + job.widths_b)


@with_checked_options
def linear_predictivity(
    a: Float[Any, "n da"],
    b: Float[Any, "n db"],
    *,
    folds: int = 5,
    penalties: float | Sequence[float] | None = None,
    exclude: Any = None,
    seed: int = 0,
) -> Float[Array, ""]:
    """The share of b's variance that a linear map of a predicts on held-out rows. It is directed.

        linear_predictivity = mean over folds of 1 - Σ ‖b_i - map(a_i)‖² / Σ ‖b_i - mean b‖²

    The sums run over a fold's rows, so each of b's features counts by its variance. The map is a
    ridge regression on the other folds, which alone choose its penalty. The score equals
    `maps.cross_validate(a, b).r2.mean()`, and `maps.fit` gives the map itself.

    Args:
        a: The representation that predicts, with a row for each sample.
        b: The same samples, in the same order, in the representation that is predicted.
        folds: How many parts the shuffled rows are split into.
        penalties: The ridge penalties to choose from, as in `maps.fit`. A single one spares the
            search, which is most of the time that a permutation takes.
        exclude: A label for each row, such as its clip. Rows that share one stay in one fold, so
            that the map cannot score by remembering them.
        seed: Fixes the folds.

    Returns:
        A score of at most 1. Unrelated representations score a little below 0.

    Raises:
        ValueError: Under `jax.jit`, `jax.vmap` or `jax.grad`; for under two rows a fold; and where
            a has over 16,384 of both rows and features.

    Example:
        >>> whole = np.random.default_rng(0).normal(size=(1000, 4))
        >>> part = whole[:, :2]
        >>> round(float(linear_predictivity(whole, part)), 1)
        1.0
        >>> round(float(linear_predictivity(part, whole)), 1)
        0.5

    References:
        Naselaris, Kay, Nishimoto and Gallant, "Encoding and decoding in fMRI", 2011.
    """
    return score_pair(
        LinearPredictivity, a, b, folds=folds, penalties=penalties, exclude=exclude, seed=seed
    )
