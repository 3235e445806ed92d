"""How well `metrics.interval` and `metrics.difference` allow for the choice of layers.

    python -m benchmarks.best_pair --metric mutual_knn --trials 400

docs/statistics.md has the results. tests/real_size/test_best_pair.py holds some to their bounds.
"""

import argparse
import dataclasses
from collections.abc import Sequence

import numpy as np

from prh_jax import metrics
from prh_jax.metrics import reuse

ROWS, FACTORS = 200, 8


@dataclasses.dataclass(frozen=True)
class Network:
    """Layers that are one linear view of shared factors, each with noise of its own."""

    noise: Sequence[float]  # each layer's; equal values make layers that are truly tied
    carried: float = 0  # the correlation of a layer's noise with that of the layer before
    width: int = 32

    def layers(self, factors: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        view = np.random.default_rng(1).normal(size=(FACTORS, self.width)) / FACTORS**0.5
        noise, layers = rng.normal(size=(ROWS, self.width)), []
        for size in self.noise:
            fresh = rng.normal(size=noise.shape)
            noise = self.carried * noise + (1 - self.carried**2) ** 0.5 * fresh
            layers.append((factors @ view + size * noise).astype(np.float32))
        return layers


ONE, TWO, TEN, TWELVE = (Network([1.5] * count) for count in (1, 2, 10, 12))
PEAKED = Network([1.5 + 0.03 * (layer - 6) ** 2 for layer in range(10)], carried=0.9)
WIDE, FIVE_WIDE = (Network([3] * count, width=256) for count in (1, 5))
INTERVALS = {
    "one layer": (ONE, ONE),
    "2 x 10 tied layers": (TWO, TEN),
    "12 x 12 tied layers": (TWELVE, TWELVE),
    "10 x 10 layers with a peak": (PEAKED, PEAKED),
    "1 x 5 tied layers, d > n": (WIDE, FIVE_WIDE),
}
# In each, the best layers of the last two networks are truly as close to the first.
DIFFERENCES = {
    "one layer": (ONE, ONE, ONE),
    "2 against 10 tied layers": (TWO, TWO, TEN),
    "10 with a peak on each side": (ONE, PEAKED, PEAKED),
    "2 tied against 10 with a peak": (TWO, TWO, PEAKED),
    "1 against 5 tied layers, d > n": (WIDE, WIDE, FIVE_WIDE),
}


def draw(networks: Sequence[Network], rng: np.random.Generator) -> list[list[np.ndarray]]:
    factors = rng.normal(size=(ROWS, FACTORS))
    return [network.layers(factors, rng) for network in networks]


def covered(networks: Sequence[Network], metric: str, trials: int) -> float:
    """The share of intervals that hold the mean score of the truly best pair."""
    rng, grids, found = np.random.default_rng(0), [], []
    for seed in range(trials):
        a, b = draw(networks, rng)
        with reuse.neighbours_remembered():
            grids.append(np.asarray(metrics.layer_grid(a, b, metric=metric)))
            found.append(metrics.interval(a, b, metric, seed=seed))
    least_noisy = (np.equal(each.noise, min(each.noise)) for each in networks)
    truth = np.mean(grids, axis=0)[np.ix_(*least_noisy)].mean()
    return float(np.mean([each.low <= truth <= each.high for each in found]))


def rejected(networks: Sequence[Network], metric: str, trials: int) -> float:
    """The share of differences with p <= 0.05."""
    rng, count = np.random.default_rng(0), 0
    for seed in range(trials):
        x, a, b = draw(networks, rng)
        count += metrics.difference(x, a, b, metric, seed=seed).p_value <= 0.05
    return count / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metric", default="mutual_knn")
    parser.add_argument("--trials", type=int, default=400)
    flags = parser.parse_args()
    for simulate, cases in ((covered, INTERVALS), (rejected, DIFFERENCES)):
        for name, networks in cases.items():
            rate = simulate(networks, flags.metric, flags.trials)
            print(f"{flags.metric}, {name}: {simulate.__name__} {rate:.3f}", flush=True)


if __name__ == "__main__":
    main()
