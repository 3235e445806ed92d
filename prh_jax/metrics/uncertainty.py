"""How sure a score is, and whether two scores really differ."""

import dataclasses
from typing import TYPE_CHECKING, Any

from prh_jax import notebook
from prh_jax.metrics import inputs, intervals, pairs, repeats, reuse
from prh_jax.metrics.intervals import best_pair
from prh_jax.metrics.registry import AnyMetric

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Interval:
    """What `interval` returns.

    Attributes:
        score: The score of the best pair of layers, as `calibrate` chooses it.
        low: The lower end of the interval, which allows for the choice of that pair.
        high: The upper end.
        best_names: The keys of the best pair's layers, or their indices if they have no keys.
    """

    score: float
    low: float
    high: float
    best_names: tuple[Any, Any] | None

    def to_frame(self) -> "pd.DataFrame":
        """One row: `point_a`, `point_b`, `score`, `low` and `high`."""
        a, b = self.best_names or (None, None)
        row = {"point_a": a, "point_b": b, "score": self.score, "low": self.low, "high": self.high}
        return notebook.frame([row])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the score and its interval. Several can be drawn on the same axes."""
        name = " and ".join(map(str, self.best_names or ()))
        return notebook.interval(ax, name, self.score, self.low, self.high, "score")


@dataclasses.dataclass(frozen=True)
class Difference:
    """What `difference` returns.

    Attributes:
        difference: `(score_a - chance_a) - (score_b - chance_b)`.
        low: The lower end of its interval.
        high: The upper end.
        p_value: The two-sided p-value of there being no difference.
        score_a: The score of x with a, at their best pair of layers.
        score_b: The same for x with b.
        chance_a: What the layers of `score_a` score by chance.
        chance_b: The same for `score_b`.
    """

    difference: float
    low: float
    high: float
    p_value: float
    score_a: float
    score_b: float
    chance_a: float = 0.0
    chance_b: float = 0.0

    def to_frame(self) -> "pd.DataFrame":
        """One row, with a column for each attribute."""
        return notebook.frame([dataclasses.asdict(self)])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the difference and its interval, beside 0. Several can share the same axes."""
        label = "difference in score above chance"
        return notebook.interval(ax, "a − b", self.difference, self.low, self.high, label)


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level={level} is impossible; it must be between 0 and 1, such as 0.95.")


def _require_interval(found: pairs.Scored) -> None:
    if found.calibration.best_pair and not found.of_score.spreads:
        raise ValueError(
            f"There are too few rows for an interval. It needs {intervals.FEWEST_UNITS} rows or "
            "blocks that do not repeat each other, and for a CCA four times as many rows as the "
            "directions on both sides."
        )


def interval(
    a: Any,
    b: Any,
    metric: AnyMetric = "mutual_knn",
    level: float = 0.95,
    blocks: Any = None,
    seed: int = 0,
    *,
    groups: Any = None,
    **options: Any,
) -> Interval:
    """A score, with an interval for its mean over fresh samples of the same size.

        low = score - c se,  high = score + t se

    t is Student's quantile. With one layer on each side, so is c. With more, the score is the best
    pair's and c is the quantile of the largest error among the pairs that could have won, so that
    more layers do not raise the lower end. docs/statistics.md says how se is estimated.

    Args:
        a: An [n, d] array; or layers, as a list or a dict of those or as one [n, layers, d] array.
        b: The same samples in another representation, in any of those forms.
        metric: A name, a function of two arrays or a `Metric`, as for `layer_grid`.
        level: The share of samples whose interval should cover the mean.
        blocks: A label for each row. Rows that share one, such as the frames of a clip, count as
            one observation. So do rows that repeat. Blocks may differ in size.
        seed: Fixes the order of ties, the permutations and the simulation.
        groups: Those of `calibrate`, for the chance levels by which layers are chosen.
        **options: The metric's own keyword arguments, such as `k`.

    Returns:
        An `Interval`, with `score`, `low` and `high`.

    Raises:
        ValueError: For fewer than ten rows or blocks.

    Example:
        >>> world, noise = np.random.default_rng(0).normal(size=(2, 500, 4))
        >>> found = interval(world, world + noise, metric="cka")
        >>> round(found.low, 2), round(found.score, 2), round(found.high, 2)
        (0.47, 0.5, 0.53)

    References:
        Efron and Stein, "The Jackknife Estimate of Variance", 1981. Chernozhukov, Lee and Rosen,
        "Intersection Bounds: Estimation and Inference", 2013.
    """
    _check_level(level)
    blocks = repeats.blocks_for({"a": a, "b": b}, metric, groups, blocks, options)
    protocol = pairs.Protocol(metric, options, groups, blocks, seed)
    if len(inputs.as_layers(a, "a")) == len(inputs.as_layers(b, "b")) == 1:
        protocol = dataclasses.replace(protocol, permutations=1)  # there is nothing to choose
    with reuse.neighbours_remembered():
        found = pairs.score([(a, b)], protocol, level=level)
    _require_interval(found)
    return Interval(found.calibration.score, found.low, found.high, found.calibration.best_names)


def difference(
    x: Any,
    a: Any,
    b: Any,
    metric: AnyMetric = "mutual_knn",
    level: float = 0.95,
    blocks: Any = None,
    seed: int = 0,
    *,
    groups: Any = None,
    **options: Any,
) -> Difference:
    """Whether a is really closer to x than b is.

        difference = (score - chance)(x, a) - (score - chance)(x, b)

    Each score is set against its own chance level, so that a model cannot win by its width.
    Both scores are taken on the same rows, and the test is paired: it can tell two scores apart
    whose own intervals overlap. With layers, each score is its best pair's, and the interval and
    the p-value allow for that choice, so that a model cannot win by having more layers.

    Args:
        x: The reference: an [n, d] array; or layers, as a list or a dict of those or as one
            [n, layers, d] array.
        a: The same samples in another representation, in any of those forms.
        b: And in a third.
        metric: A name, a function of two arrays or a `Metric`, as for `layer_grid`.
        level: The share of samples whose interval should cover the mean difference.
        blocks: A label for each row. Rows that share one count as one observation, and so do
            rows that repeat.
        seed: Fixes the order of ties, the permutations and the simulation.
        groups: Those of `calibrate`, for the chance levels.
        **options: The metric's own keyword arguments, such as `k`.

    Returns:
        A `Difference`, with `difference`, `low`, `high` and `p_value`.

    Raises:
        ValueError: For fewer than ten rows or blocks.

    Example:
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 500, 4))
        >>> found = difference(x, x + noise, x + 1.2 * noise, metric="cka")
        >>> round(found.difference, 2), found.low > 0, found.p_value < 0.001
        (0.09, True, True)

    References:
        Chernozhukov, Lee and Rosen, "Intersection Bounds: Estimation and Inference", 2013.
    """
    _check_level(level)
    blocks = repeats.blocks_for({"x": x, "a": a, "b": b}, metric, groups, blocks, options)
    protocol = pairs.Protocol(metric, options, groups, blocks, seed)
    with reuse.neighbours_remembered():
        with_a, with_b = (pairs.score([(x, y)], protocol, excess=True) for y in (a, b))
    _require_interval(with_a)
    _require_interval(with_b)
    first, second = with_a.calibration, with_b.calibration
    return Difference(
        first.excess - second.excess,
        *best_pair.contrast(with_a.of_excess, with_b.of_excess, level, seed),
        first.score,
        second.score,
        first.score - first.excess,
        second.score - second.excess,
    )
