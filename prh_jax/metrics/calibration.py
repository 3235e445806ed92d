"""A score beside what chance would give it (Gröger, Wen and Brbić, 2026)."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from jaxtyping import Float

from prh_jax.metrics import grid, table
from prh_jax.metrics.permutations import draw


@dataclasses.dataclass(frozen=True)
class Calibration:
    """For lists of layers, the statistic is the maximum over the grid.

    Attributes:
        score: The statistic.
        chance: The null's mean.
        threshold: The score that must be exceeded at level alpha.
        p_value: (1 + #{null >= score}) / (K + 1).
        calibrated: max(0, (score - threshold) / (1 - threshold)).
        null: The statistic under each of the K permutations.
        best_pair: The indices of the layers that gave `score`; None if no pair has a score.
        grid: Every pair's score.
        grid_chance: Every pair's own mean under the permutations.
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


def _rounding(score: Any) -> Any:
    return 1e-5 * np.abs(score) + 1e-9


def summarise(scores: Float[np.ndarray, "K+1 La Lb"], alpha: float) -> Calibration:
    """Calibrates `scores[0]` against the permuted grids that follow it."""
    observed, count = scores[0], len(scores) - 1
    grids = {"grid": observed, "grid_chance": scores[1:].mean(axis=0)}
    defined = ~np.isnan(scores).any(axis=0)
    if not defined.any():
        nan = math.nan
        return Calibration(nan, nan, nan, nan, nan, np.full(count, nan), None, **grids)
    # A pair that no permutation moves would cap the maximum, and hide every pair below it.
    movable = defined & (np.ptp(scores, axis=0) > _rounding(observed))
    contenders = np.where(movable if movable.any() else defined, scores, -np.inf)
    maxima = contenders.max(axis=(1, 2))
    score, null = float(maxima[0]), maxima[1:]
    threshold = float(np.sort(maxima)[math.ceil((1 - alpha) * (count + 1) - 1e-9) - 1])
    exceeds = min(score, 1) - threshold > _rounding(score)
    row, column = np.unravel_index(contenders[0].argmax(), observed.shape)
    return Calibration(
        score=score,
        chance=float(null.mean()),
        threshold=threshold,
        p_value=float(1 + (null >= score - _rounding(score)).sum()) / (count + 1),
        calibrated=(min(score, 1) - threshold) / (1 - threshold) if exceeds else 0.0,
        null=null,
        best_pair=(int(row), int(column)),
        **grids,
    )


def permuted_scores(
    a: Any, b: Any, metric: str, count: int, groups: Any, blocks: Any, seed: int, **options: Any
) -> Float[np.ndarray, "count+1 La Lb"]:
    if metric in table.KNN:
        options["seed"] = seed
    exclude = options.get("exclude")
    orders = functools.partial(
        draw, count=count, groups=groups, blocks=blocks, seed=seed, exclude=exclude
    )
    scores = grid.score_orders(a, b, metric, orders, **options)
    return np.asarray(scores, np.float64)


def calibrate(
    a: Any,
    b: Any,
    *,
    metric: str = "mutual_knn",
    permutations: int = 200,
    alpha: float = 0.05,
    groups: Any = None,
    blocks: Any = None,
    seed: int = 0,
    **options: Any,
) -> Calibration:
    """Scores a against b, and against b with its rows permuted.

    Each layer is prepared once; a permutation only relabels its neighbours or factors.

    Args:
        a: An [n, d] array, or a list or dict of them.
        b: Likewise. All its layers share each permutation.
        metric: A name that `layer_grid` takes.
        permutations: K, the size of the null.
        alpha: The level of the test.
        groups: A label for each row. Rows move only within a group, which removes that confound.
        blocks: A label for each row. Blocks, all of one size, swap places whole and keep their
            inner order: the valid null for frames of clips.
        seed: Fixes the permutations and the order of ties.
        **options: The metric's own.
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha} is impossible; it must be between 0 and 1.")
    needed = math.ceil(1 / alpha - 1e-9) - 1
    if permutations < needed:
        raise ValueError(f"permutations={permutations} cannot reach alpha={alpha}; use {needed}+.")
    scores = permuted_scores(a, b, metric, permutations, groups, blocks, seed, **options)
    return summarise(scores, alpha)
