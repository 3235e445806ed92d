"""The variance of any score, from disjoint parts of the sample.

Disjoint halves are independent samples, so they give the variance at n / 2 rows without bias, and
quarters give it at n / 4. How it falls with n depends on the metric and the data: as 1 / n at
large n, but hardly at all for Procrustes when d > n. So the fall from quarters to halves is
measured, and carried on to the whole sample.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import threads
from prh_jax.errors import UserError
from prh_jax.metrics import custom, grid, inputs, permutations, registry, reuse
from prh_jax.metrics.core import Definition, Job, scores_on_host
from prh_jax.metrics.intervals.spread import Sample, Spread, Variance
from prh_jax.metrics.numerics.subspaces import principal_components

# Enough to estimate a part's chance level.
_PERMUTATIONS = 9


@dataclasses.dataclass(frozen=True)
class Splits(Spread):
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
        # Beyond these bounds, the ratio is the noise of the two estimates.
        fall = np.clip(half / quarter, 0.25, 1.5) if quarter > 0 else 1
        # The halves' variance enters twice, so its error counts four times.
        error = 4 / len(self.halves) + 1 / (3 * len(self.quarters)) + 1 / (self.unit_count - 1)
        return Variance(half * fall, 1 / error)


def _parts(sample: Sample, count: int, parts: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The rows of each part of `count` random splits.

    Parts of one size share their programs, so where units differ in size one may lie in two parts.
    """
    size = sample.unit_count // parts * len(sample.units) // sample.unit_count
    orders = (permutations.by_shuffled_units(sample.units, rng) for _ in range(count))
    return [np.sort(part) for rows in orders for part in rows[: size * parts].reshape(parts, size)]


@jax.jit(static_argnums=0)
def _under_orders(compare: Callable, a: Any, b: Any, orders: Int[Array, "K n"]) -> Array:
    return jax.lax.map(lambda order: compare(a, b.permuted(order)).mean(), orders)


def _scorer(
    a: np.ndarray, b: np.ndarray, definition: Definition, job: Job, options: dict[str, Any]
) -> Callable[[np.ndarray, np.ndarray], Any]:
    """A function of some rows, and some orders of those rows in `b`, which gives their scores."""
    if definition.custom is not None:
        metric = custom.with_options(definition.custom, options)
        return lambda rows, orders: custom.scores_of(metric, [a[rows]], [b[rows]], orders)
    plan = definition.plan(job, **options)
    if plan.on_host:
        return lambda rows, orders: scores_on_host(plan, {"a": a[rows]}, {"b": b[rows]}, orders)

    def prepared(rows: np.ndarray) -> tuple[Any, Any]:
        def prepare(x: Any, side: int) -> Any:
            return plan.prepare(x[rows], side)

        if not definition.components(**options):
            return prepare(a, 0), prepare(b, 1)
        # A layer is split alike in all its pairs, and these parts are small enough to keep.
        recall = reuse.shared_preparation(prepare, definition.plan, options | {"rows": rows})
        return recall(a, 0), recall(b, 1)

    return lambda rows, orders: _under_orders(plan.compare, *prepared(rows), orders)


def _as_if_scoring(score: float, parts: Float[np.ndarray, "splits parts 2"]) -> np.ndarray:
    """Correlations in small parts, spread as they would be about the whole sample's `score`.

    The standard error of a correlation r is proportional to 1 - r² (Fisher, 1915). A CCA scores
    higher on fewer rows, so its quarters vary less than their size implies. Left alone, that
    hides how fast the variance falls, and the interval comes out too wide.
    """
    room, room_in_parts = np.maximum(1 - np.square([score, parts[..., 0].mean()]), 1e-6)
    return parts * room / room_in_parts


def scores(
    sample: Sample, metric: registry.AnyMetric, count: int, excess: bool, options: dict[str, Any]
) -> list[Splits]:
    """The parts' scores and their scores less chance, which is only measured with `excess`.

    It gives nothing where a quarter has no more rows than the directions that a CCA fits on the
    two sides. Some correlations in such a part are always 1, so it varies too little.
    """
    # In a part, few units of unequal sizes could swap. The score's spread then stands for both.
    has_null = excess and np.ptp(np.bincount(sample.units)) == 0
    a, b, definition = sample.a, sample.b, registry.find(metric)
    widths = a.shape[1], b.shape[1]
    directions = sum(definition.directions(width, **options) for width in widths)
    if len(a) // 4 <= directions:
        return []
    if components := definition.components(**options):
        narrowed = reuse.shared_preparation(
            lambda x, _: principal_components(np.asarray(x), components),
            principal_components,
            {"count": components},
        )
        a, b = narrowed(a, 0), narrowed(b, 0)
    score_orders = _scorer(a, b, definition, Job(len(a), widths[:1], widths[1:]), options)

    def measure(rows: Int[np.ndarray, " rows"]) -> tuple[float, float]:
        groups, blocks = (x if x is None else x[rows] for x in (sample.groups, sample.blocks))
        orders = permutations.draw(
            len(rows), _PERMUTATIONS * has_null, groups, blocks, sample.seed, check=False
        )
        scorer = score_orders
        if sample.exclude is not None:  # the one option that has a value for each row
            job = Job(len(rows), widths[:1], widths[1:])
            scorer = _scorer(a, b, definition, job, options | {"exclude": sample.exclude[rows]})
        score, *null = np.asarray(scorer(rows, orders), float).ravel()
        return score, score - np.mean(null or 0)

    rng = np.random.default_rng(sample.seed)
    # A user's function need not be safe in threads.
    each: Any = threads.concurrently if definition.custom is None else map
    try:
        # Each size gets 4 * count parts.
        halves, quarters = (
            np.reshape(list(each(measure, _parts(sample, times, into, rng))), (-1, into, 2))
            for times, into in ((2 * count, 2), (count, 4))
        )
    except UserError as error:
        # It scored the whole sample, and that result should not be lost for want of an interval.
        inputs.warn(f"There is no interval, which scores halves and quarters of the rows. {error}")
        return []
    if directions:
        whole = grid.score_orders(a, b, metric, None, **options).item()
        halves, quarters = _as_if_scoring(whole, halves), _as_if_scoring(whole, quarters)
    return [Splits(halves[..., i], quarters[..., i], sample.unit_count) for i in range(2)]
