"""95% intervals for the cross-validated R² and recalls of a map.

The spread of the held-out rows' scores is only a lower bound on the variance, because each row also
trains the maps of the other folds. A jackknife over the folds measures that too. But it has few
degrees of freedom, and it counts twice the noise of each (training row, tested row) pair. So the
variance is the jackknife's, less its surplus of pair noise, and never below the lower bound.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from prh_jax.maps.scoring import RowScores

# Fits a map without the rows of some folds, and scores it on each of those folds.
ScoreWithout = Callable[[Sequence[int]], dict[int, RowScores]]
# A number for each statistic: log(1 - R²), which keeps R² below 1, and then the recall at each k.
Statistics = Float[np.ndarray, " statistics"]

# The jackknife leaves out one of at most this many sets of folds, which bounds the extra fits.
_MOST_REPLICATES = 5
# Pair noise is measured between maps fitted on fewer rows, which overstates it. This share of it
# was chosen by simulation (`benchmarks.coverage.of_maps`).
_PAIR_NOISE_SHARE = 0.5


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def estimate(
    score_without: ScoreWithout, fold_units: Sequence[Int[np.ndarray, " rows"]], is_ridge: bool
) -> list[Estimate]:
    """R², then each recall. `fold_units` labels the rows of each fold by their independent draw.

    Under three folds there is no interval: a jackknife would leave no rows to fit a map on.
    """
    held_out = [score_without([fold])[fold] for fold in range(len(fold_units))]
    rows = _joined(held_out)
    recalls = rows.hits.mean(axis=0).tolist()
    if len(fold_units) < 3:
        return [Estimate(value) for value in (rows.r2, *recalls)]

    units = np.concatenate(fold_units)
    # A constant target has no R², and a perfect map no logarithm of its error. Both give NaN here.
    with np.errstate(divide="ignore", invalid="ignore"):
        centred = _linearised(rows, rows) - np.column_stack(
            [rows.spread / rows.spread.sum(), np.tile(recalls, (len(units), 1)) / len(units)]
        )
        least = variance_of_sum(centred, units)
        jackknife, pair_noise = _jackknife(score_without, held_out, fold_units)
        if is_ridge:
            # Training on row i changes a ridge map's error on row j as much as training on j
            # changes its error on i. The rows' own spread holds only half of that variance.
            least[0] += pair_noise[0]
        extra = np.fmax(jackknife - pair_noise - least, 0)
        variance = np.nan_to_num(least + extra)
        # Satterthwaite's degrees of freedom for the sum of the two estimates.
        draws, replicates = len(np.unique(units)), min(len(fold_units), _MOST_REPLICATES)
        freedom = variance**2 / (least**2 / (draws - 1) + extra**2 / (replicates - 1))
    t = scipy.special.stdtrit(np.nan_to_num(freedom, nan=draws - 1), 0.975)

    factor = np.exp(t[0] * variance[0] ** 0.5)
    r2 = Estimate(rows.r2, 1 - (1 - rows.r2) * factor, 1 - (1 - rows.r2) / factor)
    each_recall = zip(recalls, variance[1:], t[1:], strict=True)
    return [r2, *(wilson(*recall, rows=len(units), draws=draws) for recall in each_recall)]


def wilson(share: float, variance: float, t: float, rows: int, draws: int) -> Estimate:
    """Wilson's interval for a share, which keeps a width where the share is 0 or 1."""
    # The number of independent rows that would give this variance.
    is_measured = 0 < share < 1 and variance > 1e-20
    effective = min(share * (1 - share) / variance, rows) if is_measured else draws
    pull = t**2 / effective
    margin = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    low, high = ((share + pull / 2 + sign * margin) / (1 + pull) for sign in (-1, 1))
    return Estimate(share, float(np.clip(low, 0, share)), float(np.clip(high, share, 1)))


def _jackknife(
    score_without: ScoreWithout,
    held_out: Sequence[RowScores],
    fold_units: Sequence[Int[np.ndarray, " rows"]],
) -> tuple[Statistics, Statistics]:
    """The jackknife's variance, and the part of it that is pair noise counted a second time."""
    # Leaving out fold f to test on g needs the same map as leaving out g to test on f.
    refitted = functools.cache(score_without)
    folds, whole = np.arange(len(held_out)), _joined(held_out)
    replicates, pair_noise = [], np.zeros(1 + whole.hits.shape[1])
    for left_out in np.array_split(folds, min(len(folds), _MOST_REPLICATES)):
        kept = np.delete(folds, left_out).tolist()
        scores = {fold: refitted(tuple(sorted([fold, *left_out])))[fold] for fold in kept}
        rows = _joined(scores.values())
        replicates.append([np.log(1 - rows.r2), *rows.hits.mean(axis=0)])
        for fold in kept:
            change = _linearised(held_out[fold], whole) - _linearised(scores[fold], whole)
            pair_noise += variance_of_sum(change, fold_units[fold])
    return (len(replicates) - 1) * np.var(replicates, axis=0), _PAIR_NOISE_SHARE * pair_noise


def _joined(folds: Iterable[RowScores]) -> RowScores:
    return RowScores(*map(np.concatenate, zip(*folds, strict=True)))


def _linearised(rows: RowScores, whole: RowScores) -> Float[np.ndarray, "rows statistics"]:
    """What the error and the hits of each row add to the statistics of all the tested rows."""
    return np.column_stack([rows.error / whole.error.sum(), rows.hits / len(whole.hits)])


def variance_of_sum(
    terms: Float[np.ndarray, "rows statistics"], units: Int[np.ndarray, " rows"]
) -> Statistics:
    """The variance of each column's sum, where rows of one unit may depend on each other."""
    codes = np.unique(units, return_inverse=True)[1]
    totals = np.column_stack([np.bincount(codes, column) for column in terms.T])
    return len(totals) ** 2 / max(len(totals) - 1, 1) * totals.var(axis=0)
