"""The variance of any score, from disjoint parts of the sample.

Disjoint halves are independent samples, so they give the variance at n / 2 rows without bias, and
quarters give it at n / 4. How it falls with n depends on the metric and the data: as 1 / n at
large n, but hardly at all for Procrustes when d > n. So the ratio of the halves' variance to
the quarters' is measured, and extrapolated to the whole sample: var(n) = var(n / 2) x that ratio.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float

from prh_jax.backend import threads
from prh_jax.errors import UserError
from prh_jax.metrics import grid, inputs, permutations, registry, reuse
from prh_jax.metrics.core import Job, LoopPlan, Permutations, Plan, State
from prh_jax.metrics.custom import CustomMeasure
from prh_jax.metrics.inputs import Indices, Matrix
from prh_jax.metrics.intervals.spread import Sample, Spread, Variance
from prh_jax.metrics.numerics.subspaces import principal_components

# Enough permutations to estimate the chance level of a half or a quarter.
_PERMUTATIONS = 9


@dataclasses.dataclass(frozen=True)
class Splits(Spread):
    """The scores of the disjoint halves, and of the disjoint quarters, of many random splits."""

    halves: Float[np.ndarray, "splits 2"]
    quarters: Float[np.ndarray, "splits 4"]
    unit_count: int

    def __sub__(self, other: Self) -> "Splits":
        return Splits(self.halves - other.halves, self.quarters - other.quarters, self.unit_count)

    def times(self, factor: float) -> "Splits":
        return Splits(factor * self.halves, factor * self.quarters, self.unit_count)

    @classmethod
    def mean(cls, spreads: Sequence["Splits"]) -> "Splits":
        halves, quarters = [x.halves for x in spreads], [x.quarters for x in spreads]
        return cls(np.mean(halves, axis=0), np.mean(quarters, axis=0), spreads[0].unit_count)

    @classmethod
    def covariance(cls, spreads: Sequence["Splits"]) -> Float[np.ndarray, "m m"]:
        def deviations(parts: np.ndarray) -> np.ndarray:
            return (parts - parts.mean(axis=1, keepdims=True)).ravel()

        rows = np.array([[*deviations(x.halves), *deviations(x.quarters)] for x in spreads])
        return np.nan_to_num(rows) @ np.nan_to_num(rows).T

    def variance(self) -> Variance:
        half, quarter = (parts.var(axis=1, ddof=1).mean() for parts in (self.halves, self.quarters))
        # A ratio outside these bounds would come from noise in the two estimates.
        ratio = np.clip(half / quarter, 0.25, 1.5) if quarter > 0 else 1
        # The estimate is half² / quarter, so the squared relative error of `half` counts four
        # times.
        error = 4 / len(self.halves) + 1 / (3 * len(self.quarters)) + 1 / (self.unit_count - 1)
        return Variance(half * ratio, 1 / error)


def _parts(sample: Sample, count: int, parts: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The row indices of every part, for `count` random splits of the units into `parts` parts.

    All parts have one size, to share one compiled program. So a split may cut through a unit, if
    units differ in size.
    """
    size = sample.unit_count // parts * len(sample.units) // sample.unit_count
    shuffles = (permutations.by_shuffled_units(sample.units, rng) for _ in range(count))
    return [
        np.sort(part) for rows in shuffles for part in rows[: size * parts].reshape(parts, size)
    ]


@jax.jit(static_argnums=0)
def _under_permutations(
    compare: Callable[[State, State], Array], a: State, b: Any, permutations: Array
) -> Float[Array, " K"]:
    return jax.lax.map(lambda p: compare(a, b.permuted(p)).mean(), permutations)


def _score_rows(
    plan: Plan, a: np.ndarray, b: np.ndarray, rows: Indices, drawn: Permutations, cached: bool
) -> Matrix:
    """The score of these rows under each permutation. `cached` keeps their states for reuse."""
    if isinstance(plan, LoopPlan):
        return plan.scores({"a": a[rows]}, {"b": b[rows]}, drawn)

    def prepare(x: Matrix, side: int) -> Any:
        return plan.prepare(x[rows], side)

    key = vars(plan) | {"plan": type(plan), "rows": rows}
    states = (
        reuse.LAYERS.get(prepare, x, side, key) if cached else prepare(x, side)
        for side, x in enumerate((a, b))
    )
    return _under_permutations(plan.compare, *states, drawn)


def _rescaled_to(score: float, parts: Float[np.ndarray, "splits parts 2"]) -> np.ndarray:
    """The parts' CCA scores, rescaled to vary as they would if their mean were `score`.

    The standard error of a correlation r is proportional to 1 - r² (Fisher, 1915). A CCA scores
    higher on fewer rows, so its quarters vary less than their size implies. Uncorrected, that hides
    how fast the variance falls with n, and the interval comes out too wide.
    """
    room, room_in_parts = np.maximum(1 - np.square([score, parts[..., 0].mean()]), 1e-6)
    return parts * room / room_in_parts


def scores(
    sample: Sample, metric: registry.AnyMetric, count: int, excess: bool, options: dict[str, Any]
) -> list[Splits]:
    """[the `Splits` of the score, those of the score less chance]; chance is 0 without `excess`.

    The list is empty if a quarter has no more rows than the directions that a CCA fits on the two
    sides together. Some correlations in such a part are always 1, so it would vary too little.
    """
    # A part has too few units of each size to permute if sizes differ. Chance is then taken as 0.
    has_null = excess and np.ptp(np.bincount(sample.units)) == 0
    a, b, measure = sample.a, sample.b, registry.find(metric, **options)
    job = Job.of({"a": a}, {"b": b})
    directions = measure.directions(a.shape[1]) + measure.directions(b.shape[1])
    if len(a) // 4 <= directions:
        return []
    # Every pair of layers splits a layer alike, and the states of narrowed layers are small enough
    # to keep for the next pair.
    if components := measure.components():
        narrow, key = lambda x, _: principal_components(x, components), {"components": components}
        a, b = (reuse.LAYERS.get(narrow, x, 0, key) for x in (a, b))
    whole_plan = measure.plan(job)

    def score_part(rows: Indices) -> tuple[float, float]:
        groups, blocks = (x if x is None else x[rows] for x in (sample.groups, sample.blocks))
        drawn = np.arange(len(rows), dtype=np.int32)[None]
        if has_null:
            drawn = permutations.draw(
                len(rows), _PERMUTATIONS, groups, blocks, sample.seed, check=False
            )
        plan = whole_plan
        if sample.exclude is not None:  # the one option that has a value for each row
            of_part = registry.find(metric, **options | {"exclude": sample.exclude[rows]})
            plan = of_part.plan(job._replace(n=len(rows)))
        scores = _score_rows(plan, a, b, rows, drawn, cached=bool(components))
        score, *null = np.asarray(scores, float).ravel()
        return score, score - np.mean(null or 0)

    rng = np.random.default_rng(sample.seed)
    # A user's function need not be safe in threads.
    each: Any = map if isinstance(measure, CustomMeasure) else threads.concurrently
    try:
        # Each size gets 4 * count parts.
        halves, quarters = (
            np.reshape(list(each(score_part, _parts(sample, times, into, rng))), (-1, into, 2))
            for times, into in ((2 * count, 2), (count, 4))
        )
    except UserError as error:
        # The metric did score the whole sample. That result is kept, without an interval.
        inputs.warn(f"There is no interval, which scores halves and quarters of the rows. {error}")
        return []
    if directions:
        whole = grid.permuted_grids(a, b, metric, None, **options).item()
        halves, quarters = _rescaled_to(whole, halves), _rescaled_to(whole, quarters)
    return [Splits(halves[..., i], quarters[..., i], sample.unit_count) for i in range(2)]
