"""Unit matching: whether single units correspond, which measures blind to rotation cannot see."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics.core import HostPlan, Job, Measure, score_pair
from prh_jax.metrics.hsic.linear_kernel import Factor, cross_product
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.centring import Centring
from prh_jax.metrics.numerics.float32 import clipped

# Two layers of width 8,192. The assignment's time grows with the cube of the width.
MAX_PAIRS = 2**26


@jax.jit
def _standardised(x: Array, centre: Centring) -> Factor:
    """Centred columns of unit length, or zeros for a constant one. `norm` is 0 if all are so."""
    rows = centre(x)
    lengths = jnp.linalg.norm(rows, axis=0)
    return Factor(rows / jnp.where(lengths > 0, lengths, 1), None, lengths.max())


_correlations = jax.jit(cross_product)


class UnitMatching(Measure, HostPlan[Factor]):
    why_not_jax = "unit_matching solves an assignment in SciPy"

    def plan(self, job: Job) -> Self:
        width_a, width_b = max(job.widths_a), max(job.widths_b)
        if width_a * width_b > MAX_PAIRS:
            raise ValueError(
                f"unit_matching takes at most {MAX_PAIRS:,} pairs of units (8,192 a side), not "
                f"{width_a:,} x {width_b:,}. Use fewer units, or another metric."
            )
        return self

    def prepare(self, x: Matrix, side: int) -> Factor:
        return _standardised(centring.whole(x), centring.fit(x, each=True))

    def compare(self, a: Factor, b: Factor) -> np.float32:
        if not (a.norm and b.norm):
            return np.float32(np.nan)
        correlations = np.asarray(_correlations(a.rows, b.rows), np.float64)
        matched = correlations[scipy.optimize.linear_sum_assignment(correlations, maximize=True)]
        return np.float32(matched.mean())

    def final(self, scores: Matrix) -> Matrix:
        return clipped(scores, -1.0, 1.0)

    def scratch_bytes(self, job: Job) -> int:
        """The correlations and their scratch, a float64 copy, and the negated one for SciPy."""
        return (4 + 4 + 8 + 8) * max(job.widths_a) * max(job.widths_b)


@with_checked_options
def unit_matching(a: Float[Any, "n da"], b: Float[Any, "n db"]) -> Float[Array, ""]:
    """The mean correlation of units, under the best one-to-one match between the two layers.

        unit_matching = max over one-to-one π of the mean over i of corr(a[:, i], b[:, π(i)])

    Every unit of the narrower layer is matched, and the best match is found exactly. Correlations
    keep their sign, so a unit does not match its negative. A constant unit has a correlation of 0
    with every other, so drop dead units first if they should not count.

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.

    Returns:
        A score from -1 to 1. Unrelated layers score above 0, and more so the wider they are, so
        read it against `calibrate`.

    Raises:
        ValueError: Under `jax.jit`, `jax.vmap` or `jax.grad`, and past 8,192 x 8,192 units.

    Example:
        >>> a = np.random.default_rng(0).normal(size=(1000, 2))
        >>> shuffled, rotated = 3 * a[:, ::-1], a @ [[1, 1], [-1, 1]]
        >>> round(float(unit_matching(a, shuffled)), 1), round(float(unit_matching(a, rotated)), 1)
        (1.0, 0.7)

    References:
        Li, Yosinski, Clune, Lipson and Hopcroft, "Convergent Learning: Do different neural
        networks learn the same representations?", 2016.
    """
    return score_pair(UnitMatching, a, b)
