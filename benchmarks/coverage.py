"""How often the 95% intervals cover.

    python -m benchmarks.coverage --metrics mutual_knn,cka --worlds wide,clips --trials 400

docs/statistics.md has the results. tests/real_size/test_statistics.py holds some to their bounds.
"""

import argparse
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from prh_jax.analysis import alignment, mapping
from prh_jax.analysis.alignment import Null, Side
from prh_jax.config import Analysis, Config
from prh_jax.metrics import reuse
from prh_jax.settings.known_metrics import BUILT_IN


@dataclasses.dataclass(frozen=True)
class World:
    """Paired features that are noisy linear views of shared factors.

    `draw` gives a, b, and a noisier b that stands for an untrained network.
    """

    rows: int
    width: int
    factors: int
    noise: float
    decay: float = 0  # the factors' sizes fall as this power of their rank
    classes: int = 0  # the factors take this many values, if any
    tails: float = 0  # the standard deviation of the logarithm of a row's length
    clip: int = 1  # this many consecutive rows are frames of one random walk
    null: str = "rows"
    uneven: bool = False  # whether the clips' lengths are geometric, with a mean of `clip`

    def _clips(self, rng: np.random.Generator) -> np.ndarray:
        if not self.uneven:
            return np.arange(self.rows) // self.clip
        starts = rng.random(self.rows) < 1 / self.clip
        return starts.cumsum() - starts[0]

    def labels(self, classes: np.ndarray, clips: np.ndarray) -> Null:
        given = {"groups": {"groups": classes}, "blocks": {"blocks": clips}}
        given["exclude"] = {"blocks": clips, "exclude": clips}
        return Null(self.null, **given.get(self.null, {}))

    def _walks(self, rng: np.random.Generator, clips: np.ndarray, width: int) -> np.ndarray:
        steps, firsts = rng.normal(size=(self.rows, width)), np.unique(clips, True)[1]
        later = np.isin(np.arange(self.rows), firsts, invert=True)
        steps[later] *= 0.4
        totals = steps.cumsum(axis=0)
        return totals - (totals - steps)[firsts][clips]

    def draw(self, rng: np.random.Generator) -> tuple[list[Side], Null]:
        fixed, clips = np.random.default_rng(1), self._clips(rng)
        sizes = np.arange(1, self.factors + 1) ** -self.decay
        views = fixed.normal(size=(3, self.factors, self.width)) * sizes[:, None]
        views /= np.linalg.norm(sizes)
        factors, classes = self._walks(rng, clips, self.factors), np.zeros(self.rows, int)
        if self.classes:
            classes = rng.integers(self.classes, size=self.rows)
            factors = fixed.normal(size=(self.classes, self.factors))[classes] + 0.5 * factors
        lengths = np.exp(self.tails * rng.normal(size=(self.rows, 1)))
        features = (
            lengths * (factors @ view + noise * self._walks(rng, clips, self.width))
            for view, noise in zip(views, self.noise * np.array([1, 1, 2]), strict=True)
        )
        sides = [Side("x", "trained", 0, {"layer": x.astype(np.float32)}) for x in features]
        return sides, self.labels(classes, clips)


WORLDS = {
    "unrelated": World(rows=240, width=32, factors=8, noise=1000),
    "weak": World(rows=240, width=32, factors=8, noise=2),
    "narrow": World(rows=240, width=12, factors=8, noise=1),
    "strong": World(rows=240, width=32, factors=8, noise=0.4),
    "wide": World(rows=240, width=384, factors=30, noise=2.5),
    "small_wide": World(rows=120, width=160, factors=12, noise=2),
    "wide_strong": World(rows=240, width=384, factors=200, noise=0.7, decay=0.5),
    "transformer": World(rows=500, width=768, factors=50, noise=2, decay=0.5),
    "heavy_tails": World(rows=240, width=32, factors=8, noise=1, tails=0.3),
    "classes": World(rows=240, width=32, factors=8, noise=1, classes=5, null="groups"),
    "clips": World(rows=240, width=32, factors=8, noise=1, clip=4, null="blocks"),
    "other_clips": World(rows=240, width=32, factors=8, noise=1, clip=4, null="exclude"),
    "uneven_clips": World(400, 32, factors=8, noise=1, clip=5, null="blocks", uneven=True),
}


def simulate(world: World, metrics: Sequence[str], trials: int, gain: bool = False) -> pd.DataFrame:
    """Rows of `calibration.csv`, as a study makes them, for each of `trials` fresh samples."""
    rng, rows = np.random.default_rng(0), []
    for seed in range(trials):
        (a, b, untrained), null = world.draw(rng)
        config = Config(seed=seed, analysis=Analysis(permutations=39 if gain else 1, center=False))
        with reuse.neighbours_remembered():
            for metric in metrics:
                if gain:
                    pairs = (
                        alignment.calibrated(a, x, metric, null, config) for x in (b, untrained)
                    )
                    rows.append(alignment.with_gain(*pairs))
                else:
                    rows.append(alignment.calibrated(a, b, metric, null, config, gain=False).row)
    return pd.DataFrame(rows)


def coverage(rows: pd.DataFrame, value: str = "score") -> pd.DataFrame:
    """For each metric: the mean, the share of intervals that hold it, and their relative width.

    A width of 1 is that of an interval from the true standard deviation.
    """
    low, high = ("low", "high") if value == "score" else ("gain_low", "gain_high")
    values = rows.groupby("metric", sort=False)[value]
    mean = values.transform("mean")
    found = {
        "mean": rows[value],
        "coverage": (rows[low] <= mean) & (mean <= rows[high]),
        "width": (rows[high] - rows[low]) / (2 * 1.96 * values.transform("std")),
    }
    return pd.DataFrame(found).groupby(rows["metric"], sort=False).mean()


def of_maps(world: World, kind: str, trials: int) -> pd.Series:
    """The share of a map's intervals that hold the mean R², and the mean recalls."""
    # The intervals' one free constant was chosen on the samples of seed 0.
    rng, rows = np.random.default_rng(1), []
    for seed in range(trials):
        (a, b, _), null = world.draw(rng)
        rows.append(mapping.evaluate(a, b, [kind], groups=null.blocks, seed=seed))
    table = pd.concat(rows).query("direction == 'a_to_b'")
    means = table[["r2", "recall_1", "recall_5", "recall_10"]].mean()
    covers = {
        name: ((table[f"{name}_low"] <= mean) & (mean <= table[f"{name}_high"])).mean()
        for name, mean in means.items()
    }
    return pd.Series(covers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metrics", default=",".join(BUILT_IN))
    parser.add_argument("--worlds", default=",".join(WORLDS))
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--gain", action="store_true", help="simulate the gain's interval too")
    flags = parser.parse_args()
    for name in flags.worlds.split(","):
        rows = simulate(WORLDS[name], flags.metrics.split(","), flags.trials, flags.gain)
        for value in ("score", "gain")[: 1 + flags.gain]:
            shown = coverage(rows, value).to_string(float_format="{:.3f}".format)
            print(f"{name}: {value}\n{shown}\n", flush=True)


if __name__ == "__main__":
    main()
