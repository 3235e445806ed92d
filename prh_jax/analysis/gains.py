"""What training adds to a pair's alignment, over the strongest of its untrained controls."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Headline, Null, Side
from prh_jax.errors import UserError
from prh_jax.metrics.intervals.best_pair import Contest, contrast
from prh_jax.metrics.intervals.spread import Variance
from prh_jax.settings.common import Config

# How many random splits of an untrained layer's features estimate its variance between seeds.
_SPLITS = 8


class Control(NamedTuple):
    """A pair in which one network, or both, are untrained.

    Attributes:
        contest: Its best pairs of layers, with their scores less chance and those scores' variance.
        noise: The variance that the seeds of the untrained networks add to that score.
    """

    contest: Contest
    noise: Variance


class Gain(NamedTuple):
    gain: float
    low: float
    high: float
    p_value: float  # two-sided, for the trained pair's being above every control


def _halves(side: Side, point: str, rng: np.random.Generator) -> list[Side]:
    """An untrained layer's features split at random into two halves; a trained layer, twice."""
    x = side.layers[point]
    if side.state != "untrained":
        return [side.only(point)] * 2
    parts = np.array_split(rng.permutation(x.shape[1]), 2)
    return [Side(side.model, side.state, side.seed, {point: x[:, part]}) for part in parts]


def _between_halves(
    pair: tuple[Side, Side], row: dict, null: Null, config: Config, less_noise: bool
) -> Variance:
    """Estimates from a single untrained network how much its score varies between seeds.

    The features of an untrained layer have independent weights, so two halves of them differ as two
    seeds would. Halves vary more than whole layers do, which allows for the seed's effect on the
    earlier layers. `less_noise` subtracts the variance that comes from sampling the rows.
    """
    points = row["point_a"], row["point_b"]
    sides = list(zip(pair, points, strict=True))
    if any(side.state == "untrained" and side.layers[x].shape[1] < 2 for side, x in sides):
        return Variance(math.nan, _SPLITS)
    rngs = [np.random.default_rng([config.seed, place]) for place in range(2)]
    analysis = dataclasses.replace(config.analysis, permutations=alignment.CHANCE_PERMUTATIONS)
    quick, variances = Config(seed=config.seed, analysis=analysis), []

    def variance(split: list[Any], interval: bool = False) -> float:
        found = alignment.averaged(split, row["metric"], null, quick, interval=interval, gain=False)
        return found.scored.between.estimate

    for _ in range(_SPLITS):
        halves = (_halves(*each, rng) for each, rng in zip(sides, rngs, strict=True))
        split = list(zip(*halves, strict=True))
        try:
            variances.append(variance(split))
        except UserError:  # a user's metric that scored the whole layers may need their widths
            return Variance(math.nan, _SPLITS)
    # The rows' noise is much the same in every split, and is slow to measure.
    noise = variances[-1] - variance(split, interval=True) if less_noise else 0
    return Variance(float(np.maximum(np.mean(variances) - noise, 0)), _SPLITS)


def seed_noise(
    replicates: Sequence[tuple[Side, Side]], found: Headline, null: Null, config: Config
) -> Variance:
    """The `noise` of a control that `alignment.averaged` has scored."""
    count = len(replicates)
    if not found.scored.of_excess.spreads:
        return Variance(math.nan, math.nan)
    # A few twins would give a very unsteady estimate by themselves, and one would give none.
    # A lone twin keeps the noise, since nothing else would show that its halves vary too little.
    one = _between_halves(replicates[0], found.row, null, config, less_noise=count > 1)
    twins = found.scored.between
    if count > 1:
        one = one._replace(estimate=np.nan_to_num(one.estimate))
        one = one.plus(twins._replace(estimate=max(twins.estimate - one.estimate, 0)))
    # If training did nothing, the trained pair would be one more draw beside the twins' mean.
    return Variance(one.estimate * (1 + 1 / count), one.freedom)


def over_strongest(trained: Contest, controls: Sequence[Control], seed: int) -> Gain:
    """The gain with its 95% interval. A control whose score is undefined does not count."""
    controls = [each for each in controls if math.isfinite(each.contest.score)]
    if not controls:
        return Gain(math.nan, math.nan, math.nan, math.nan)
    strongest = max(controls, key=lambda each: each.contest.score)
    gain = trained.score - strongest.contest.score
    if not all(math.isfinite(each.noise.estimate) for each in controls):
        return Gain(gain, math.nan, math.nan, math.nan)
    # Any of them may truly be the strongest, so the trained pair must be above them all.
    lows, _, p_values = np.transpose(
        [contrast(trained, each.contest, seed=seed, noise=each.noise) for each in controls]
    )
    # The strongest of several equal controls is so partly by luck, which the upper end allows for.
    tail = 0.05 / max((lows <= gain).sum(), 2)
    _, high, _ = contrast(trained, strongest.contest, 1 - 2 * tail, seed, strongest.noise)
    p_value = p_values.max() if gain > 0 or np.isnan(high) else 1.0
    return Gain(gain, float(lows.min()), high, float(p_value))
