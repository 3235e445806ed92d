"""Intervals for the best of several pairs of layers.

The best observed score is too high, by more the more pairs could have won. So the lower bound is
taken from the distribution of the largest error among those contenders, which is simulated from
their covariance. The upper bound needs no such allowance: the truly best pair scored no higher than
the observed best. This follows the intersection bounds of Chernozhukov, Lee and Rosen (2013).
"""

import dataclasses
import functools
import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from prh_jax.metrics.intervals.pair_terms import Totals
from prh_jax.metrics.intervals.splits import Splits
from prh_jax.metrics.intervals.spread import Spread, Variance

_DRAWS = 8192
# A pair whose gap (see `Contest`) exceeds this many standard errors is dropped as a contender.
_OUT_OF_REACH = 2.5
NO_NOISE = Variance(0, math.inf)


class Contest(NamedTuple):
    """The pairs of layers that might truly be the best. The observed best is first.

    Attributes:
        score: The best observed score.
        pair: The indices of its layers.
        spreads: How each contender's score varies. Empty if the sample is too small to tell.
        gaps: How far each scores below the best, less the part that noise could explain; >= 0.
        multiple: All contenders over those measured: a Bonferroni factor for the unmeasured ones.
    """

    score: float
    pair: tuple[int, int]
    spreads: list[Spread]
    gaps: Float[np.ndarray, " contenders"]
    multiple: float = 1

    def to_bytes(self) -> bytes:
        """An `.npz`, which only the code that wrote it needs to read."""
        fields = [vars(spread) for spread in self.spreads]
        arrays: dict[str, Any] = self._asdict() | {"spreads": len(fields)}
        arrays |= {name: [each[name] for each in fields] for name in (fields or [{}])[0]}
        saved = io.BytesIO()
        np.savez(saved, **arrays)
        return saved.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Contest":
        arrays = dict(np.load(io.BytesIO(content)))
        score, pair, count, gaps, multiple = (arrays.pop(name) for name in cls._fields)
        kind = Totals if "sketch" in arrays else Splits
        spreads: list[Spread] = [kind(**{k: x[i] for k, x in arrays.items()}) for i in range(count)]
        return cls(float(score), (int(pair[0]), int(pair[1])), spreads, gaps, float(multiple))


def contest(
    grid: Float[np.ndarray, "La Lb"],
    best: tuple[int, int],
    spread_of: Callable[[int, int], Spread | None],
    most: int,
) -> Contest:
    """The pairs of a grid that could truly beat `best`. Only the `most` closest are measured."""
    score, first = float(grid[best]), spread_of(*best)
    if first is None:
        return Contest(score, best, [], np.zeros(0))
    behind = np.where(grid <= score, score - grid, np.inf)  # NaN never contends
    behind[best] = np.inf
    # How far apart, in standard errors of a difference, noise alone would put that many scores.
    slack = math.sqrt(2 * math.log(1 + np.isfinite(behind).sum()))
    # Scores on the same rows are positively correlated, so this bounds a difference's error.
    widest = math.sqrt(2 * first.variance().estimate)
    order = np.argsort(behind, axis=None, kind="stable")
    order = order[behind.flat[order] <= (slack + 1) * widest]
    spreads, gaps, errors = [first], [0.0], []
    for place in order[: most - 1]:
        spread = spread_of(*map(int, np.unravel_index(place, grid.shape)))
        if spread is None:
            continue
        errors.append(math.sqrt((first - spread).variance().estimate))
        gap = behind.flat[place] - slack * errors[-1]
        if gap < _OUT_OF_REACH * errors[-1]:
            spreads.append(spread)
            gaps.append(max(gap, 0))
    unmeasured = (behind.flat[order[most - 1 :]] <= slack * np.median(errors or widest)).sum()
    return Contest(score, best, spreads, np.array(gaps), 1 + unmeasured / len(spreads))


@dataclasses.dataclass
class _LargestError:
    """The distribution of the winner's curse: the maximum over contenders of (error - gap).

    The errors follow a multivariate Student's t. `noise` is the variance of one more error that all
    contenders share, such as that of an untrained network's seed.
    """

    spreads: list[Spread]
    gaps: Float[np.ndarray, " contenders"]
    multiple: float
    seed: int
    noise: Variance = NO_NOISE

    def __post_init__(self) -> None:
        variances = [spread.variance() for spread in self.spreads]
        self.first: Variance = variances[0].plus(self.noise)
        self.own_errors = np.sqrt([variance.estimate for variance in variances])
        self.errors = np.sqrt(self.own_errors**2 + self.noise.estimate)
        self.alone = len(self.spreads) == 1

    @functools.cached_property
    def draws(self) -> Float[np.ndarray, " draws"]:
        """Simulated values of the maximum, with the contenders' estimated correlations."""
        values, vectors = np.linalg.eigh(type(self.spreads[0]).covariance(self.spreads))
        root = vectors * np.sqrt(values.clip(min=0))
        root /= np.linalg.norm(root, axis=1, keepdims=True).clip(min=1e-300)
        rng, freedom = np.random.default_rng(self.seed), self.first.freedom
        normal = rng.standard_normal((_DRAWS, len(root)), np.float32) @ (root.T * self.own_errors)
        scales = np.sqrt(rng.chisquare(freedom, (_DRAWS, 1)) / freedom)
        normal += self.noise.estimate**0.5 * rng.standard_normal((_DRAWS, 1))
        return (normal / scales - self.gaps).max(axis=1)

    def exceeded(self, value: float) -> float:
        """The probability of `value` or more."""
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.nan_to_num((value + self.gaps) / self.errors, nan=-np.inf)
        # Bonferroni's bound reaches further into the tail than the draws do.
        share = scipy.special.stdtr(self.first.freedom, -ratios).sum()
        if not self.alone:
            share = min(share, (1 + (self.draws >= value).sum()) / (1 + _DRAWS))
        return min(float(share * self.multiple), 1.0)

    def quantile(self, tail: float) -> float:
        """The value that is exceeded with probability `tail`."""
        tail /= self.multiple
        single = self.errors[0] * scipy.special.stdtrit(self.first.freedom, 1 - tail)
        if self.alone:
            return float(single)
        if tail * _DRAWS < 10:
            each = scipy.special.stdtrit(self.first.freedom, 1 - tail / len(self.spreads))
            return float((each * self.errors - self.gaps).max())
        return float(max(single, np.quantile(self.draws, 1 - tail)))


def bounds(found: Contest, level: float = 0.95, seed: int = 0) -> tuple[float, float]:
    """An interval for the mean score of the truly best pair. `found` must have spreads."""
    largest = _LargestError(found.spreads, found.gaps, found.multiple, seed)
    low, high = found.spreads[0].interval(found.score, level)
    if largest.alone or largest.errors[0] == 0:
        return low, high
    # With many contenders the upper end hardly ever misses, so the lower end may spend the rest of
    # 1 - level. A fifth is held back, as normal draws understate the largest of skewed errors.
    too_low = np.mean(largest.draws < found.score - high)
    tail = max(0.8 * (1 - level) - too_low, (1 - level) / 2)
    t = largest.quantile(tail) / largest.errors[0]
    return min(low, largest.first.bounds(found.score, t)[0]), high


def contrast(
    a: Contest, b: Contest, level: float = 0.95, seed: int = 0, noise: Variance = NO_NOISE
) -> tuple[float, float, float]:
    """(low, high, two-sided p-value) for a's best score less b's.

    The lower end allows for a's best pair having been lucky, and the upper end for b's. `noise` is
    the variance of any further error that does not come from sampling the rows, such as a seed's.
    """
    if not (a.spreads and b.spreads):
        return math.nan, math.nan, math.nan
    ahead, behind = (
        _LargestError([each - y.spreads[0] for each in x.spreads], x.gaps, x.multiple, seed, noise)
        for x, y in ((a, b), (b, a))
    )
    lead, tail = a.score - b.score, (1 - level) / 2
    p_value = min(2 * ahead.exceeded(lead), 2 * behind.exceeded(-lead), 1.0)
    return lead - ahead.quantile(tail), lead + behind.quantile(tail), p_value
