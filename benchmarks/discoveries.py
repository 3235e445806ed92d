"""How often the default nulls and a survey's gain find something that is not there.

    python -m benchmarks.discoveries --metric mutual_knn --trials 400

docs/statistics.md has the results. tests/real_size/test_statistics.py holds them to their bounds.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from prh_jax import metrics
from prh_jax.analysis.alignment import Null, Side
from prh_jax.analysis.corrections import westfall_young
from prh_jax.config import Analysis, Config
from prh_jax.metrics import calibration, reuse
from prh_jax.studies.model_features import pairs

ROWS, WIDTH = 300, 32
Generator = np.random.Generator
# Two unrelated representations, and the labels that a user would give.
Case = tuple[Any, Any, dict[str, Any]]

PHOTOS = np.arange(ROWS) // 5
SPEAKERS = (np.random.default_rng(0).random(ROWS) < 1 / 8).cumsum()
CLIPS = np.repeat(np.arange(24), np.arange(1, 25))  # no two of one length


def clustered(rng: Generator, labels: np.ndarray, noise: float = 0.7) -> np.ndarray:
    centres = rng.normal(size=(labels.max() + 1, WIDTH))
    return (centres[labels] + noise * rng.normal(size=(len(labels), WIDTH))).astype(np.float32)


def walks(rng: Generator, labels: np.ndarray) -> np.ndarray:
    steps = np.tril(labels[:, None] == labels) @ rng.normal(size=(len(labels), WIDTH))
    return clustered(rng, labels, 0) + 0.3 * steps.astype(np.float32)


def _copies(rng: Generator) -> Case:
    rows = np.arange(ROWS) % (ROWS - ROWS // 50)
    return clustered(rng, rows, 0), clustered(rng, rows, 0), {}


def _wide_and_narrow(rng: Generator) -> Case:
    a, b = ([rng.normal(size=(ROWS, width)) for width in (4, 256)] for _ in "ab")
    return a, b, {}


UNRELATED: dict[str, Callable[[Generator], Case]] = {
    "each photo five times": lambda rng: (clustered(rng, PHOTOS, 0), clustered(rng, PHOTOS), {}),
    "unequal repeats": lambda rng: (clustered(rng, SPEAKERS), clustered(rng, SPEAKERS, 1e-6), {}),
    "2% copies on both sides": _copies,
    "narrow and wide layers": _wide_and_narrow,
    "blocks of geometric sizes": lambda rng: (
        [clustered(rng, SPEAKERS, noise) for noise in (0.7, 2)],
        [clustered(rng, SPEAKERS, noise) for noise in (0.7, 2)],
        {"blocks": SPEAKERS},
    ),
    "no two blocks of one size": lambda rng: (
        walks(rng, CLIPS),
        walks(rng, CLIPS),
        {"blocks": CLIPS},
    ),
}


def p_values(case: str, metric: str, trials: int) -> np.ndarray:
    rng, found = np.random.default_rng(0), []
    for seed in range(trials):
        a, b, labels = UNRELATED[case](rng)
        found.append(metrics.calibrate(a, b, metric=metric, permutations=39, seed=seed, **labels))
    return np.array([each.p_value for each in found])


def least_corrected(models: int, metric: str, trials: int) -> np.ndarray:
    """For each survey of unrelated models, the least of its pairs' corrected p-values."""
    rng, least = np.random.default_rng(0), []
    for seed in range(trials):
        layers = list(rng.normal(size=(models, 100, 8)).astype(np.float32))
        # One grid holds every pair of models, under the permutations that a survey's pairs share.
        scores = calibration.permuted_scores(layers, layers, metric, 200, None, None, seed)
        least.append(westfall_young(scores[:, *np.triu_indices(models, 1)].T).min())
    return np.array(least)


@dataclasses.dataclass(frozen=True)
class Networks:
    """Two perceptrons of one input, each with its untrained twins.

    Attributes:
        learnt: The size of some shared factors that the "trained" networks hold besides. At 0 they
            are two more random draws.
    """

    twins: int
    learnt: float = 0
    depth: int = 2
    width: int = 64

    def _layers(self, x: np.ndarray, rng: Generator) -> np.ndarray:
        for _ in range(self.depth):
            weights = rng.normal(size=(x.shape[1], self.width)) * (2 / x.shape[1]) ** 0.5
            x = np.maximum(x @ weights, 0)
        return x

    def draw(self, rng: Generator) -> list[list[Side]]:
        """For each of the two, the network and then its twins."""
        x, factors = rng.normal(size=(ROWS, 16)), rng.normal(size=(ROWS, 4))

        def side(state: str) -> Side:
            learnt = self.learnt * (state == "trained")
            features = self._layers(x, rng)
            features += np.tile(learnt * factors, self.width // 4)
            return Side("x", state, 0, {"layer": features.astype(np.float32)})

        return [[*map(side, ["trained"] + ["untrained"] * self.twins)] for _ in "ab"]


GAINS = {
    "three twins": Networks(3),
    "one twin": Networks(1),
    "three twins, a real gain": Networks(3, learnt=1),
    "one twin, a real gain": Networks(1, learnt=1),
}


def gains(networks: Networks, metric: str, trials: int) -> pd.DataFrame:
    """A survey's gain on fresh rows and fresh seeds, and whether its interval `covers`."""
    rng, rows = np.random.default_rng(0), []
    for seed in range(trials):
        (a, *twins_a), (b, *twins_b) = networks.draw(rng)
        config = Config(seed=seed, analysis=Analysis(permutations=9, center=False))
        controls = [[*zip(twins_a, twins_b, strict=True)]]
        controls += [[(a, x) for x in twins_b], [(x, b) for x in twins_a]]
        with reuse.neighbours_remembered():
            made = [pairs.score(each, metric, Null(), config) for each in ([(a, b)], *controls)]
        scored = pd.concat(each.calibration for each in made)
        excess = dict(enumerate(scored["score"] - scored["chance"]))
        rows.append(pairs.gain(made[0], made[1:], seed) | excess)
    table = pd.DataFrame(rows)
    truth = table[0].mean() - table[[1, 2, 3]].mean().max() if networks.learnt else 0
    return table.assign(covers=(table["gain_low"] <= truth) & (truth <= table["gain_high"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metric", default="mutual_knn")
    parser.add_argument("--trials", type=int, default=400)
    flags = parser.parse_args()
    for case in UNRELATED:
        rate = np.mean(p_values(case, flags.metric, flags.trials) <= 0.05)
        print(f"{flags.metric}, {case}: rejected {rate:.3f}", flush=True)
    rate = np.mean(least_corrected(30, flags.metric, flags.trials) <= 0.05)
    print(f"{flags.metric}, 30 unrelated models: found a pair in {rate:.3f}", flush=True)
    for case, networks in GAINS.items():
        found = gains(networks, flags.metric, flags.trials)
        rates = (
            f"covered {found['covers'].mean():.3f}, above 0 {(found['gain_low'] > 0).mean():.3f}"
        )
        print(f"{flags.metric}, {case}: {rates}", flush=True)


if __name__ == "__main__":
    main()
