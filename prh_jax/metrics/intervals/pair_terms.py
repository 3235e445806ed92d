"""The variance of a statistic that is, to first order, a sum of terms over pairs of rows.

Such a sum varies for two reasons (Hoeffding's decomposition). Some rows raise the score whatever
they are paired with; and each pair adds noise of its own, which is most of the variance when the
score is near chance. The jackknife, which sums the squares of the rows' totals, counts the first
part once and the second twice, since a pair is in two rows' totals. So the sum of the pairs'
squared terms is subtracted once.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import scipy
from jaxtyping import Float, Int

from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.intervals.spread import Sample, Spread, Variance

# For some rows: each one's own term, and its term with every row as a dense or sparse [rows, n]
# matrix. The term of a pair is the same in both of its rows.
Terms = tuple[Float[np.ndarray, " rows"], Any]


def membership(labels: Int[np.ndarray, " n"]) -> "scipy.sparse.csr_array":
    """[labels, n] ones, whose product with a matrix sums its rows by label."""
    return scipy.sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))


@dataclasses.dataclass(frozen=True)
class Totals(Spread):
    """The pair terms, reduced to the few sums for each sampled unit that the variance needs.

    Attributes:
        within: The sum of the terms within the unit.
        between: The sum of its terms with the other units.
        squares: The sum of those terms' squares.
        sketch: A random projection of those terms, by random signs. It lets `squares` be estimated
            for a difference or a mean of two statistics, without keeping all n² terms.
        unit_count: All the sample's units, of which only some may have been `seen`.
        least_variance: A lower bound on the variance.
    """

    within: Float[np.ndarray, " seen"]
    between: Float[np.ndarray, " seen"]
    squares: Float[np.ndarray, " seen"]
    sketch: Float[np.ndarray, "seen signs"]
    unit_count: int
    least_variance: float

    def _with_terms(self, within: np.ndarray, between: np.ndarray, sketch: np.ndarray) -> "Totals":
        """Another statistic's totals on the same units, with `squares` estimated from `sketch`."""
        squares = np.square(sketch).mean(axis=1, dtype=float)
        return Totals(within, between, squares, sketch, self.unit_count, self.least_variance)

    def __sub__(self, other: Self) -> "Totals":
        return self._with_terms(
            self.within - other.within, self.between - other.between, self.sketch - other.sketch
        )

    def times(self, factor: float) -> "Totals":
        terms = {name: factor * getattr(self, name) for name in ("within", "between", "sketch")}
        return dataclasses.replace(self, **terms, squares=factor**2 * self.squares)

    @classmethod
    def mean(cls, spreads: Sequence["Totals"]) -> "Totals":
        if len(spreads) == 1:
            return spreads[0]
        return spreads[0]._with_terms(
            within=np.mean([x.within for x in spreads], axis=0),
            between=np.mean([x.between for x in spreads], axis=0),
            sketch=np.mean([x.sketch for x in spreads], axis=0),
        )

    @classmethod
    def covariance(cls, spreads: Sequence["Totals"]) -> Float[np.ndarray, "m m"]:
        totals = np.array([x.within + x.between for x in spreads])
        totals -= totals.mean(axis=1, keepdims=True)
        between = np.array([x.between for x in spreads])
        sketches = np.array([x.sketch.ravel() for x in spreads], float)
        noise = sketches @ sketches.T / spreads[0].sketch.shape[1] / 2
        return totals @ totals.T - noise + between @ between.T / (spreads[0].unit_count - 2)

    def variance(self) -> Variance:
        within, between, squares = self.within, self.between, self.squares
        count, seen = self.unit_count, len(within)
        totals = within + between
        spreads = np.square(totals - totals.mean()) * seen / (seen - 1)
        jackknife = count * spreads.mean()
        # The pairs' own noise: their squares, less what the units' totals explain.
        noise = count * (squares.mean() / 2 - np.square(between).mean() / (count - 2))
        noise += (count * between.mean()) ** 2 / (2 * (count - 1) * (count - 2))
        variance = max(jackknife - noise, noise * (count - 1) / (count - 3), self.least_variance)
        # The terms were measured about the sample's own means, which makes them a little small.
        variance *= count / (count - 2)
        # Satterthwaite's rule: a variance that rests on a few outlying units is less certain.
        error = spreads.var() / seen
        freedom = 2 * spreads.mean() ** 2 / error if error > 0 else seen
        # d variance / d mean is the third moment over the second. It is scaled down as the variance
        # was, for the jackknife's counting pairs twice.
        third = count * np.mean((totals - totals.mean()) ** 3)
        slope = third / jackknife * min(variance / jackknife, 1) if jackknife > 0 else 0
        return Variance(variance, min(freedom, seen - 1), slope)


@dataclasses.dataclass(frozen=True)
class PairTerms:
    """A statistic's pair terms, computed a batch of rows at a time to avoid an n x n matrix.

    A batch holds whole units. For a large sample, the batches cover a random subset of the units.
    """

    sample: Sample
    batches: Sequence[Indices]
    terms: Callable[[Indices], Terms]
    least_variance: float = 0

    def __sub__(self, other: Self) -> "PairTerms":
        def terms(rows: Indices) -> Terms:
            (own, pairs), (other_own, other_pairs) = self.terms(rows), other.terms(rows)
            return own - other_own, pairs - other_pairs

        return PairTerms(self.sample, self.batches, terms, self.least_variance)

    def _sums(self, rows: Indices, signs: Float[np.ndarray, "units signs"]) -> list[np.ndarray]:
        """The four arrays of `Totals`, for the units of one batch."""
        own, pairs = self.terms(rows)
        units, unit_of_row = np.unique(self.sample.units[rows], return_inverse=True)
        if (self.sample.units != np.arange(len(self.sample.units))).any():
            pairs = membership(unit_of_row) @ pairs @ membership(self.sample.units).T
        inside = pairs[np.arange(len(units)), units]
        return [
            np.bincount(unit_of_row, own) + inside / 2,
            pairs.sum(axis=1) - inside,
            (pairs**2).sum(axis=1) - inside**2,
            (pairs @ signs - inside[:, None] * signs[units]).astype(np.float32),
        ]

    def totals(self) -> Totals:
        count = self.sample.unit_count
        # The more units there are to average over, the fewer signs each needs.
        shape = (count, int(np.clip(2**15 // count, 4, 32)))
        signs = 2.0 * np.random.default_rng(self.sample.seed).integers(2, size=shape) - 1
        sums = zip(*(self._sums(rows, signs) for rows in self.batches), strict=True)
        within, between, squares, sketch = map(np.concatenate, sums)
        return Totals(within, between, squares, sketch, count, self.least_variance)
