"""The split of the rows into a half that suggests findings and a half that tests them."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.permutations import Codes, by_shuffled_units

# More rows would slow the search for findings, and hardly change them.
_MOST_TO_EXPLORE = 10_000
_FEWEST_TO_TEST = 5


class Halves(NamedTuple):
    """Two sets of rows that share no unit, where a unit is a row or a block of dependent rows."""

    explored: Indices
    held_out: Indices
    units: Codes

    @classmethod
    def of(cls, units: Codes, rng: np.random.Generator) -> "Halves":
        order = by_shuffled_units(units, rng)
        first = order[: min(len(units) // 2, _MOST_TO_EXPLORE)]
        is_explored = np.isin(units, units[first])
        return cls(np.flatnonzero(is_explored), np.flatnonzero(~is_explored), units)

    def p_above_zero(
        self,
        values: Float[np.ndarray, " rows"],
        rows: Indices,
        inflation: float = 1,
        least: float = 0,
    ) -> float:
        """The one-sided p-value of Student's test that these rows' values have a positive mean.

        A unit counts as one draw. A row's variance is taken to be at `least` so much, and is then
        multiplied by `inflation`.
        """
        units = np.unique(self.units[rows], return_inverse=True)[1]
        count = units.max(initial=-1) + 1
        if count < _FEWEST_TO_TEST or values.mean() <= 0:
            return 1.0
        totals = np.bincount(units, values - values.mean())
        error = np.sqrt(inflation * max(count * totals.var(ddof=1), least * len(rows)))
        return float(scipy.special.stdtr(count - 1, -values.sum() / error)) if error else 0.0
