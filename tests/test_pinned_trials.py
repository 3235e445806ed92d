"""The first trials of the long simulations, as they came out when those last passed.

If one fails, the statistics have changed. Run `make test-statistics`, bring docs/statistics.md up
to date, and pin the trials again with `PYTHONPATH=. python tests/test_pinned_trials.py`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import best_pair, discoveries
from benchmarks.coverage import WORLDS, simulate
from prh_jax import metrics

PINNED = Path(__file__).with_name("pinned_trials.json")


def intervals(world, names):
    return simulate(WORLDS[world], names, 2)[["low", "high"]]


def gains(world):
    return simulate(WORLDS[world], ["mutual_knn", "cka"], 2, gain=True)[["gain_low", "gain_high"]]


def twins(case):
    return discoveries.gains(discoveries.GAINS[case], "mutual_knn", 2)[["gain_low", "gain_high"]]


def chosen_layers(metric):
    networks = best_pair.DIFFERENCES["2 against 10 tied layers"]
    x, a, b = best_pair.draw(networks, np.random.default_rng(0))
    found = metrics.interval(x, b, metric), metrics.difference(x, a, b, metric)
    return [[each.low, each.high] for each in found]


def exact_repeats(rng):
    a, b = (discoveries.clustered(rng, discoveries.SPEAKERS, noise) for noise in (0.7, 0))
    return a, b, {}


def nulls(metric):
    draws = dict(discoveries.UNRELATED)
    if metric == "mutual_knn":
        # Which near-copy is nearest depends on the processor's rounding, so it cannot be pinned.
        draws["unequal repeats"] = exact_repeats
    cases = (draw(np.random.default_rng(0)) for draw in draws.values())
    found = [
        metrics.calibrate(a, b, metric=metric, permutations=39, **labels) for a, b, labels in cases
    ]
    return [[each.chance, each.threshold] for each in found]


KINDS = ["mutual_knn", "cycle_knn", "cknna", "lcs_knn", "unbiased_cka", "rsa"]
TRIALS = {
    "wide": (intervals, "wide", [*KINDS, "distance_correlation"]),
    "other clips": (intervals, "other_clips", ["mutual_knn", "cka"]),
    "uneven clips": (intervals, "uneven_clips", ["mutual_knn", "cka"]),
    **{f"gain, {world}": (gains, world) for world in ("classes", "clips")},
    **{case: (twins, case) for case in ("three twins", "one twin, a real gain")},
    **{f"chosen layers, {name}": (chosen_layers, name) for name in ("mutual_knn", "cka")},
    **{f"nulls, {name}": (nulls, name) for name in ("mutual_knn", "cka")},
}


def run(name):
    function, *arguments = TRIALS[name]
    return np.asarray(function(*arguments), float)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRIALS)
def test_a_trial_comes_out_as_it_did(name):
    found, pinned = run(name), np.array(json.loads(PINNED.read_text())[name])
    # Each row is the two ends of a range. Rounding may swap a few neighbours.
    allowed = 0.03 * np.ptp(pinned, axis=1, keepdims=True) + 3e-4
    assert (np.abs(found - pinned) <= allowed).all(), (found, pinned)


if __name__ == "__main__":
    lines = (f' "{name}": {json.dumps(run(name).round(5).tolist())}' for name in TRIALS)
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
