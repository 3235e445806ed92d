"""Scores two representations: their best pair of layers, its chance level and its interval.

`interval`, `difference` and every study call `score`. `calibrate` does the same without intervals.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from prh_jax.metrics import calibration, inputs, intervals, registry, reuse
from prh_jax.metrics.calibration import Calibration
from prh_jax.metrics.intervals import best_pair
from prh_jax.metrics.intervals.best_pair import Contest
from prh_jax.metrics.intervals.spread import Spread, Variance
from prh_jax.metrics.registry import AnyMetric

# Spreads are measured for 8 to 64 pairs of layers, as far as this many Gram entries allow.
_FEW, _MANY, _KERNEL_ENTRIES = 8, 64, 2**24
# Those pairs have layers in common, whose prepared states are cached up to this many bytes.
_SHARED_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How a pair is scored. The fields are the arguments of `calibrate`.

    Attributes:
        blocks: The user's blocks, merged with any repeated rows by `repeats.as_blocks`.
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
        between: The variance of that excess between the replicates, beyond what their rows' noise
            explains, which may be negative. It is 0 for one replicate.
    """

    calibration: Calibration
    low: float
    high: float
    of_score: Contest
    of_excess: Contest
    between: Variance


def _matrices(a: Any, b: Any, protocol: Protocol) -> list[list[np.ndarray]]:
    given = inputs.as_layers(a, "a"), inputs.as_layers(b, "b")
    named = registry.find(protocol.metric, **protocol.options).matrices(*given)
    return [[np.asarray(x) for x in side.values()] for side in named]


def _measurer(
    layers: Sequence[list[list[np.ndarray]]], protocol: Protocol, excess: bool
) -> Callable[[int, int], list[list[Spread]]]:
    """A cached function from a pair of layers (i, j) to their spreads.

    Its result is indexed [0 for the score or 1 for the excess][replicate], or is empty if any
    replicate's sample is too small.
    """
    arguments = {"groups": protocol.groups, "blocks": protocol.blocks, "seed": protocol.seed}
    arguments |= {"subsamples": protocol.subsamples, "excess": excess, "shared": {}}

    @functools.cache
    def measure(i: int, j: int) -> list[list[Spread]]:
        found: list[Any] = [
            intervals.spreads(a[i], b[j], protocol.metric, **arguments, **protocol.options)
            for a, b in layers
        ]
        return [] if any(None in each for each in found) else [*map(list, zip(*found, strict=True))]

    return measure


def _most_contenders(rows: int, metric: AnyMetric) -> int:
    """How many pairs of layers get a spread. Bonferroni's bound covers the rest, more loosely."""
    measure = registry.find(metric)
    if measure.costly_interval:
        return _FEW
    if measure.neighbours:
        return _MANY
    return int(np.clip(_KERNEL_ENTRIES // rows**2, _FEW, _MANY))


def _mean(spreads: Sequence[Spread]) -> Spread:
    return type(spreads[0]).mean(spreads)


def _between(values: Float[np.ndarray, " replicates"], spreads: Sequence[Spread]) -> Variance:
    """The variance of `values` between replicates, less the part that sampling the rows explains.

    This is a random-effects estimate. The spreads already hold that part, which must not count
    twice.
    """
    if len(values) == 1:
        return best_pair.NO_NOISE
    freedom, observed = len(values) - 1, float(values.var(ddof=1))
    noise = sum((each - _mean(spreads)).variance().estimate for each in spreads) / freedom
    return Variance(observed - noise, freedom)


def without_interval(result: Calibration) -> Scored:
    bare = functools.partial(Contest, pair=result.best_pair or (0, 0), spreads=[], gaps=np.zeros(0))
    contests = bare(result.score), bare(result.excess)
    return Scored(result, math.nan, math.nan, *contests, best_pair.NO_NOISE)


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
    best = result.best_pair or (0, 0)
    at_best = scores[:, :, best[0], best[1]]
    excesses = at_best[:, 0] - at_best[:, 1:].mean(axis=1)
    plain = without_interval(result)._replace(between=_between(excesses, []))
    if not interval or result.best_pair is None:
        return plain
    layers = [_matrices(a, b, protocol) for a, b in replicates]
    measure = _measurer(layers, protocol, excess)
    most = _most_contenders(len(layers[0][0][0]), protocol.metric)

    def contest(kind: int, value: float) -> Contest:
        def spread_of(i: int, j: int) -> Spread | None:
            return _mean(measure(i, j)[kind]) if measure(i, j) else None

        found = best_pair.contest(result.grid - result.grid_chance, best, spread_of, most)
        return found._replace(score=value)

    with reuse.layers_remembered(_SHARED_BYTES):
        of_score = contest(0, result.score)
        of_excess = contest(1, result.excess) if excess else plain.of_excess
    if not of_score.spreads:
        return plain
    low, high = best_pair.bounds(of_score, level, protocol.seed)
    high = intervals.capped(high, result.score, protocol.metric)
    return Scored(result, low, high, of_score, of_excess, _between(excesses, measure(*best)[-1]))
