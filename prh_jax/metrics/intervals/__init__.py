"""How much a score would vary over fresh samples of the same size. See docs/statistics.md.

The bootstrap cannot tell: a row drawn twice is its own nearest neighbour on both sides. Nor can
plain subsampling, because a score on half the rows does not vary as the score on all of them does.
So metrics that are sums over pairs of rows get a jackknife variance from those pairs' terms
(`pair_terms`). The others extrapolate it from quarters and halves of the sample (`splits`).

A *unit* here is a sampling unit: a row, or a block of rows that depend on each other.
"""

from typing import Any

import numpy as np

from prh_jax.metrics import inputs, permutations, registry
from prh_jax.metrics.custom import CustomMeasure
from prh_jax.metrics.intervals import kernel_terms, neighbour_terms, splits
from prh_jax.metrics.intervals.spread import Sample, Spread
from prh_jax.metrics.knn import NeighbourMeasure

# With fewer independent rows or blocks, a variance is too uncertain to give an interval.
FEWEST_UNITS = 10


def spreads(
    a: Any,
    b: Any,
    metric: registry.AnyMetric,
    *,
    groups: Any = None,
    blocks: Any = None,
    seed: int = 0,
    subsamples: int = 20,
    excess: bool = False,
    shared: dict[Any, Any] | None = None,
    **options: Any,
) -> list[Spread | None]:
    """The spread of the score of two [n, d] arrays and, with `excess`, of the score less chance.

    Args:
        a: One sample a row.
        b: The same samples in another representation.
        metric: A name, a function or a `Metric`, as `layer_grid` takes.
        groups: The groups of the null that gives chance.
        blocks: A label for each row. Rows that share one, or an `exclude` label, may depend on
            each other.
        seed: Fixes the order of ties, and any random choice of rows.
        subsamples: How often the rows are split, for the metrics that need it.
        excess: Whether to give the second spread too.
        shared: Keeps the work on each layer for later calls with the same arrays and labels.
        **options: The metric's own.

    Returns:
        One or two spreads, each None if the sample is too small to give it.
    """
    measure = registry.find(metric, **options)
    a, b = (np.asarray(x) for x in inputs.as_matrices({"a": a, "b": b}).values())
    exclude = options.get("exclude")
    groups, blocks, exclude = permutations.label_codes(len(a), groups, blocks, exclude)
    sample = Sample(a, b, seed, groups, blocks, exclude, shared)
    found: list[Spread | None]
    if sample.unit_count < FEWEST_UNITS:
        found = [None, None]
    elif measure.costly_interval:
        found = [*splits.scores(sample, metric, subsamples, excess, options)] or [None, None]
    elif isinstance(measure, NeighbourMeasure):
        # Chance depends on k and the groups' sizes, hardly on the sample, so one spread serves
        # both.
        found = [neighbour_terms.terms(sample, measure).totals()] * 2
    else:
        found = [x.totals() for x in kernel_terms.terms(sample, measure, excess)]
    if excess and found[1]:
        # If the null cut blocks to equal sizes, the excess rests on fewer rows, and varies more.
        kept = permutations.swappable_rows(len(a), groups, blocks, exclude)
        found[1] = found[1] if kept is None else found[1].times((len(a) / len(kept)) ** 0.5)
    return found[: 1 + excess]


def capped(high: float, score: float, metric: registry.AnyMetric) -> float:
    """The upper end of an interval, cut off at the metric's maximum."""
    measure = registry.find(metric)
    # A user's metric that was given too low a maximum has drawn a warning, and is not cut off.
    exceeded = isinstance(measure, CustomMeasure) and score > measure.maximum
    return high if exceeded else float(np.minimum(high, measure.maximum))
