"""The one scorer of two representations: their best pair of layers, its chance and its interval.

`interval`, `difference` and every study go through `score`. `calibrate` is its first half.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from prh_jax.metrics import calibration, inputs, intervals, registry
from prh_jax.metrics.calibration import Calibration
from prh_jax.metrics.intervals import best_pair
from prh_jax.metrics.intervals.best_pair import Contest
from prh_jax.metrics.intervals.spread import Spread
from prh_jax.metrics.registry import AnyMetric


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How a pair is scored. The fields are the arguments of `calibrate`.

    Attributes:
        blocks: Those that `repeats` gives, if the rows may repeat.
        subsamples: How often the rows are split, for the metrics whose intervals need it.
    """

    metric: AnyMetric
    options: dict[str, Any]
    groups: Any = None
    blocks: Any = None
    seed: int = 0
    permutations: int = 200
    alpha: float = 0.05
    subsamples: int = 20


class Scored(NamedTuple):
    """What `score` returns.

    Attributes:
        of_score: How the score varies between samples, and the pairs of layers that contend.
        of_excess: The same for the score less its own chance level.
        excesses: That excess in each replicate.
    """

    calibration: Calibration
    low: float
    high: float
    of_score: Contest
    of_excess: Contest
    excesses: Float[np.ndarray, " replicates"]


def _matrices(a: Any, b: Any, protocol: Protocol) -> list[list[np.ndarray]]:
    given = inputs.as_layers(a, "a"), inputs.as_layers(b, "b")
    named = registry.find(protocol.metric).matrices(*given, protocol.options)
    return [[np.asarray(x) for x in side.values()] for side in named]


def _contests(
    replicates: Sequence[tuple[Any, Any]], result: Calibration, protocol: Protocol, excess: bool
) -> list[Contest]:
    """The contest of the score and, with `excess`, that of the score less chance."""
    assert result.best_pair is not None
    layers, shared = [_matrices(a, b, protocol) for a, b in replicates], dict[int, Any]()
    arguments = {"groups": protocol.groups, "blocks": protocol.blocks, "seed": protocol.seed}
    arguments |= {"subsamples": protocol.subsamples, "excess": excess, "shared": shared}

    @functools.cache
    def spreads(i: int, j: int) -> list[Spread | None]:
        found: list[Any] = [
            intervals.spreads(a[i], b[j], protocol.metric, **arguments, **protocol.options)
            for a, b in layers
        ]
        if any(spread is None for each in found for spread in each):
            return [None, None]
        return [type(kind[0]).mean(kind) for kind in zip(*found, strict=True)]

    def contest(kind: int) -> Contest:
        most = 8 if registry.find(protocol.metric).costly_interval else 64
        return best_pair.contest(above, best, lambda i, j: spreads(i, j)[kind], most)

    above, best = result.grid - result.grid_chance, result.best_pair
    found = [contest(kind) for kind in range(1 + excess)]
    return [found[0]._replace(score=result.score), *found[1:]]


def score(
    replicates: Sequence[tuple[Any, Any]],
    protocol: Protocol,
    *,
    interval: bool = True,
    excess: bool = False,
    level: float = 0.95,
) -> Scored:
    """Scores every pair of layers, and calibrates the one furthest above its own chance level.

    Args:
        replicates: The layers of a and of b. Where there are several, such as untrained networks
            from several seeds, each pair of layers gets the mean of their scores.
        protocol: The metric and the null.
        interval: Whether to find `low`, `high` and `of_score`.
        excess: Whether to find `of_excess` too, which a gain or a difference needs.
        level: The level of the interval.
    """
    null = protocol.permutations, protocol.groups, protocol.blocks, protocol.seed
    scores = np.array(
        [
            calibration.permuted_scores(a, b, protocol.metric, *null, **protocol.options)
            for a, b in replicates
        ]
    )
    result = calibration.summarise(scores.mean(axis=0), protocol.alpha, protocol.metric)
    result = calibration.with_names(result, *replicates[0])
    i, j = result.best_pair or (0, 0)
    excesses = scores[:, 0, i, j] - scores[:, 1:, i, j].mean(axis=1)
    contests = [Contest(value, (i, j), [], np.zeros(0)) for value in (result.score, result.excess)]
    if not interval or result.best_pair is None:
        return Scored(result, math.nan, math.nan, contests[0], contests[1], excesses)
    contests[: 1 + excess] = _contests(replicates, result, protocol, excess)
    low, high = best_pair.bounds(contests[0], level, protocol.seed)
    high = intervals.capped(high, result.score, protocol.metric)
    return Scored(result, low, high, contests[0], contests[1], excesses)
