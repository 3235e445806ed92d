"""A score beside what chance would give it (Gröger, Wen and Brbić, 2026)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from prh_jax import notebook
from prh_jax.backend import sharded
from prh_jax.metrics import grid, inputs, registry, repeats
from prh_jax.metrics.core import Measure
from prh_jax.metrics.custom import CustomMeasure
from prh_jax.metrics.permutations import draw, label_codes, swappable_rows
from prh_jax.metrics.registry import AnyMetric

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What `calibrate` returns. The best pair of layers is the furthest above its own chance.

    Attributes:
        score: The best pair's score.
        chance: The mean of `null`. With several layers it exceeds that pair's own chance level by
            the luck of choosing among them.
        threshold: The score that must be exceeded at level alpha.
        p_value: (1 + #{null >= score}) / (K + 1).
        calibrated: max(0, (score - threshold) / (1 - threshold)), where 1 is the metric's
            maximum. For a metric with no maximum it is max(0, score - threshold).
        null: For each of the K permutations, the best pair's own chance level plus the greatest
            excess of any pair over its own.
        best_pair: The indices of the layers that gave `score`; None if no pair has a score.
        grid: Every pair's score.
        grid_chance: Every pair's own mean under the permutations.
        best_names: The keys of those layers. For a side that is not a dict, the index again.
        names: The keys, or indices, of all of a's layers and of all of b's.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(100, 4))
        >>> result = calibrate({"pixels": x}, x, metric="cka")
        >>> result.best_pair, result.best_names
        ((0, 0), ('pixels', 0))
    """

    score: float
    chance: float
    threshold: float
    p_value: float
    calibrated: float
    null: Float[np.ndarray, " K"] = dataclasses.field(repr=False)
    best_pair: tuple[int, int] | None
    grid: Float[np.ndarray, "La Lb"] = dataclasses.field(repr=False)
    grid_chance: Float[np.ndarray, "La Lb"] = dataclasses.field(repr=False)
    best_names: tuple[Any, Any] | None = None
    names: tuple[list[Any], list[Any]] | None = dataclasses.field(default=None, repr=False)

    @property
    def excess(self) -> float:
        """The score less the best pair's own chance level."""
        if self.best_pair is None:
            return math.nan
        return self.score - float(self.grid_chance[self.best_pair])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each pair of layers: `point_a`, `point_b`, `score`, `chance` and `best`."""
        a, b = self.names or map(range, self.grid.shape)
        return notebook.frame(
            {"point_a": a[i], "point_b": b[j], "score": score, "chance": self.grid_chance[i, j]}
            | {"best": (i, j) == self.best_pair}
            for (i, j), score in np.ndenumerate(self.grid)
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws every pair's score above its chance level, with the best pair outlined."""
        a, b = self.names or map(range, self.grid.shape)
        return notebook.grid(ax, self.grid - self.grid_chance, a, b, self.best_pair)


def _tolerance(score: Any) -> Any:
    """The difference from `score` under which another score is equal to it but for rounding."""
    return 1e-5 * np.abs(score) + 1e-9


def _calibrated(score: float, threshold: float, measure: Measure) -> float:
    """The score on a scale that runs from the threshold of significance to a perfect match."""
    maximum = measure.maximum
    if isinstance(measure, CustomMeasure) and score > maximum + 1e-3 * max(abs(maximum), 1):
        inputs.warn(
            f"The score {score:.4g} is above the metric's maximum of {maximum:g}, so the "
            "calibrated score is only score - threshold. State the true one, or math.inf, with "
            "metrics.Metric(compare=..., maximum=...)."
        )
        maximum = math.inf
    excess = min(score, maximum) - threshold
    if excess <= _tolerance(score):
        return 0.0
    return excess / (maximum - threshold) if math.isfinite(maximum) else excess


def summarise(
    scores: Float[np.ndarray, "K+1 La Lb"], alpha: float, metric: AnyMetric = "mutual_knn"
) -> Calibration:
    """The `Calibration` of the observed grid `scores[0]` against the permuted grids after it."""
    observed, count = scores[0], len(scores) - 1
    grids = {"grid": observed, "grid_chance": scores[1:].mean(axis=0)}
    defined = ~np.isnan(scores).any(axis=0)
    if not defined.any():
        nan = math.nan
        return Calibration(nan, nan, nan, nan, nan, np.full(count, nan), None, **grids)
    # A pair whose score no permutation changes tests nothing, and is a last resort.
    movable = defined & (np.ptp(scores, axis=0) > _tolerance(observed))
    # Each pair's chance level. The observed grid counts as a permuted one does, which keeps the
    # test exact. The highest score is left out, or a real alignment would raise its own chance.
    means = (scores.sum(axis=0) - scores.max(axis=0)) / count
    excess = np.where(movable if movable.any() else defined, scores - means, -np.inf)
    row, column = np.unravel_index(excess[0].argmax(), observed.shape)
    # Each permutation chooses its own best pair, whose score is shifted to the observed pair's
    # chance level. So the null includes the luck of choosing among many pairs.
    best = excess.reshape(count + 1, -1).argmax(axis=1)
    winners = scores.reshape(count + 1, -1)[np.arange(count + 1), best]
    maxima = winners + (means[row, column] - means.flat[best])
    score, null = float(maxima[0]), maxima[1:]
    threshold = float(np.sort(maxima)[math.ceil((1 - alpha) * (count + 1) - 1e-9) - 1])
    measure = registry.find(metric)
    if isinstance(measure, CustomMeasure):
        measure.warn_if_distance(score, null)
    return Calibration(
        score=score,
        chance=float(null.mean()),
        threshold=threshold,
        p_value=float(1 + (null >= score - _tolerance(score)).sum()) / (count + 1),
        calibrated=_calibrated(score, threshold, measure),
        null=null,
        best_pair=(int(row), int(column)),
        **grids,
    )


def _rescaled_null(
    whole: Float[np.ndarray, "La Lb"], subset: Float[np.ndarray, "K+1 La Lb"]
) -> Float[np.ndarray, "K+1 La Lb"]:
    """The `whole` sample's grid, then a null for it, made from the grids of a subset of the rows.

    The subset's null is moved so that the whole score has the rank in it that the subset's own
    score had. The p-value is then the subset's, which is exact.
    """
    # A null that was shifted down could fall below zero, so it is scaled down.
    lower = (whole > 0) & (whole < subset[0])
    scale = np.divide(whole, subset[0], out=np.ones_like(whole), where=lower)
    return np.concatenate([whole[None], whole + scale * (subset[1:] - subset[0])])


@sharded.accepted
def permuted_scores(
    a: Any,
    b: Any,
    metric: AnyMetric,
    count: int,
    groups: Any,
    blocks: Any,
    seed: int,
    /,
    **options: Any,
) -> Float[np.ndarray, "count+1 La Lb"]:
    """The observed grid of scores, then `count` grids with b's rows permuted."""
    if registry.find(metric).neighbours:
        options["seed"] = seed
    measure = registry.find(metric, **options)
    a, b = measure.matrices(inputs.as_layers(a, "a"), inputs.as_layers(b, "b"))
    n = inputs.row_count(a)
    groups, blocks, exclude = label_codes(n, groups, blocks, options.get("exclude"))
    rows = None if sharded.is_sharded(a, b) else swappable_rows(n, groups, blocks, exclude)
    if rows is None:
        permutations = draw(n, count, groups, blocks, seed, exclude)
        return np.asarray(grid.score_layers(measure, a, b, permutations), np.float64)

    # Blocks of unequal sizes cannot swap, so the null is measured on blocks cut to equal sizes.
    whole = np.asarray(grid.score_layers(measure, a, b, None)[0], np.float64)
    a = {name: measure.take(x, rows, 0) for name, x in a.items()}
    b = {name: measure.take(x, rows, 1) for name, x in b.items()}
    groups, blocks, exclude = (None if x is None else x[rows] for x in (groups, blocks, exclude))
    if exclude is not None:
        measure = registry.find(metric, **options | {"exclude": exclude})
    permutations = draw(len(rows), count, groups, blocks, seed, exclude)
    subset = np.asarray(grid.score_layers(measure, a, b, permutations), np.float64)
    return _rescaled_null(whole, subset)


def with_names(result: Calibration, a: Any, b: Any) -> Calibration:
    """`result`, with `names` and `best_names` filled in from the keys of the user's layers."""
    rows, columns = (
        list(layers if isinstance(layers, Mapping) else range(count))
        for layers, count in zip((a, b), result.grid.shape, strict=True)
    )
    best = result.best_pair and (rows[result.best_pair[0]], columns[result.best_pair[1]])
    return dataclasses.replace(result, best_names=best, names=(rows, columns))


def calibrate(
    a: Any,
    b: Any,
    *,
    metric: AnyMetric = "mutual_knn",
    permutations: int = 200,
    alpha: float = 0.05,
    groups: Any = None,
    blocks: Any = None,
    seed: int = 0,
    **options: Any,
) -> Calibration:
    """Scores a against b, and tests the score against those of b with its rows permuted.

        p_value = (1 + #{null >= score}) / (K + 1)
        calibrated = max(0, (score - threshold) / (1 - threshold))

    The threshold is the 1 - alpha quantile of the K permuted scores and the real one. With several
    layers, the best pair is the one furthest above its own chance level, and each permutation
    chooses its own, so a network gains nothing by having more layers or wider ones. Rows that
    repeat on either side count as one block. docs/statistics.md says when to give `groups` or
    `blocks`.

    Args:
        a: An [n, d] array; or layers, as a list or a dict of those or as one [n, layers, d] array.
        b: The same samples in another representation, in any of those forms.
        metric: A name, a function of two arrays or a `Metric`, as for `layer_grid`.
        permutations: K, the size of the null.
        alpha: The level of the test.
        groups: A label for each row. Rows move only within a group, which removes that confound.
        blocks: A label for each row. Blocks, of any sizes, swap places whole and keep their
            inner order: the valid null for frames of clips.
        seed: Fixes the permutations and the order of ties.
        **options: The metric's own keyword arguments, such as `k`.

    Returns:
        A `Calibration`: the score, its chance level, p-value and calibrated value, and the best
        pair of layers.

    Example:
        >>> signal, noise = np.random.default_rng(0).normal(size=(2, 200, 4))
        >>> result = calibrate({"low": noise, "top": signal}, {"only": 2 * signal}, metric="cka")
        >>> result.best_names, round(result.calibrated, 2), round(result.p_value, 3)
        (('top', 'only'), 1.0, 0.005)

    References:
        Gröger, Wen and Brbić, "Revisiting the Platonic Representation Hypothesis: An Aristotelian
        View", 2026.
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha} is impossible; it must be between 0 and 1.")
    needed = math.ceil(1 / alpha - 1e-9) - 1
    if permutations < needed:
        raise ValueError(f"permutations={permutations} cannot reach alpha={alpha}; use {needed}+.")
    blocks = repeats.blocks_for({"a": a, "b": b}, metric, groups, blocks, options)
    scores = permuted_scores(a, b, metric, permutations, groups, blocks, seed, **options)
    return with_names(summarise(scores, alpha, metric), a, b)
