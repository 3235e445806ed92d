"""How often `explain` recovers what was planted, and tells a story where there is none.

    python -m benchmarks.explanations --trials 200

docs/explain.md has the results. tests/real_size/test_statistics.py holds them to their bounds.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from prh_jax import analysis

ROWS, FACTORS, WIDTH, LABELS, GROUP = 600, 8, 32, 6, 48
# Each pair of models is given this many fresh samples, whose mean its intervals should cover.
SAMPLES = 20
# Two models' features, and the options that a user would give.
Case = tuple[np.ndarray, np.ndarray, dict[str, Any]]


class Draw:
    """The randomness of one trial: of its sample, and apart from that of its models."""

    def __init__(self, trial: int) -> None:
        self.sample = np.random.default_rng([0, trial])
        self.models = np.random.default_rng([1, trial // SAMPLES])

    def factors(self, rows: int = ROWS) -> np.ndarray:
        return self.sample.normal(size=(rows, FACTORS))

    def view(self, world: np.ndarray, noise: float = 1) -> np.ndarray:
        mixed = world @ self.models.normal(size=(world.shape[1], WIDTH))
        return mixed + noise * self.sample.normal(size=mixed.shape)

    def views(self, world: np.ndarray, noise: float = 1) -> Case:
        labels = self.sample.integers(LABELS, size=len(world))
        return self.view(world, noise), self.view(world, noise), {"labels": labels}


def _clusters(draw: Draw) -> Case:
    centres = 2 * draw.models.normal(size=(12, FACTORS))
    return draw.views(draw.sample.choice(centres, ROWS) + draw.factors())


def _noisy_factors(draw: Draw) -> Case:
    world = draw.factors()
    a, b = (draw.view(world + draw.factors(), 0) for _ in "ab")
    return a, b, draw.views(world)[2]


def _clips(draw: Draw) -> Case:
    clip = np.arange(ROWS) // 5
    a, b, options = draw.views(draw.factors(ROWS // 5), 2)
    a, b = (x[clip] + draw.sample.normal(size=(ROWS, WIDTH)) for x in (a, b))
    return a, b, {"blocks": clip, "labels": options["labels"][clip]}


# The two models are drawn alike, and the labels say nothing about the rows.
EQUAL: dict[str, Callable[[Draw], Case]] = {
    "noisy views": lambda draw: draw.views(draw.factors()),
    "weak signal": lambda draw: draw.views(draw.factors(), 4),
    "shared clusters": _clusters,
    "heavy tails": lambda draw: draw.views(draw.sample.standard_t(3, size=(ROWS, FACTORS))),
    "noise in the factors": _noisy_factors,
    "clips": _clips,
    "unrelated": lambda draw: draw.views(0 * draw.factors()),
}


def stories(case: str, trials: int) -> pd.Series:
    """The share of trials with a finding of each kind, and how often labels' intervals cover."""
    cases = (EQUAL[case](Draw(trial)) for trial in range(trials))
    found = [analysis.explain(a, b, **options) for a, b, options in cases]
    rates = pd.DataFrame(
        {
            "group": len(why.groups) > 0,
            "label": (why.by_label["p_value"] <= 0.05).any(),
            "private direction": (why.directions["kind"] != "shared").any(),
            "shared direction": (why.directions["kind"] == "shared").any(),
        }
        for why in found
    )
    rates["any story"] = rates[["group", "label", "private direction"]].any(axis=1)
    labelled = pd.concat(why.by_label.assign(pair=i // SAMPLES) for i, why in enumerate(found))
    truth = labelled.groupby("pair")["score"].transform("mean")
    covers = (labelled["low"] <= truth) & (truth <= labelled["high"])
    return pd.concat([rates.mean(), pd.Series({"coverage": covers.mean()})])


def _recovers_group(draw: Draw) -> bool:
    """Model a alone moves some rows together. Four in five of the two sets' rows must be common."""
    a, b, _ = draw.views(draw.factors())
    planted = draw.sample.permutation(ROWS)[:GROUP]
    a[planted] = a[planted] / 2 + 3 * draw.sample.normal(size=WIDTH)
    found = next(iter(analysis.explain(a, b).only_a), planted[:0])
    return len(np.intersect1d(found, planted)) >= 0.8 * len(np.union1d(found, planted))


def _recovers_label(draw: Draw) -> bool:
    """Model b sees the rows of one label through more noise."""
    a, b, options = draw.views(draw.factors())
    b += 3 * draw.sample.normal(size=b.shape) * (options["labels"] == 0)[:, None]
    table = analysis.explain(a, b, **options).by_label
    return table["score"].idxmin() == 0 and table["p_value"][0] <= 0.05


def _recovers_direction(draw: Draw) -> bool:
    """Model a sees one factor more, no stronger than the others."""
    world, own = draw.factors(), draw.sample.normal(size=(ROWS, 1))
    a, b = draw.view(np.hstack([world, own])), draw.view(world)
    table = analysis.explain(a, b).directions
    vectors = table[table["kind"] == "only_a"]["vector_a"]
    return len(vectors) > 0 and abs(np.corrcoef(a @ vectors.iloc[0], own[:, 0])[0, 1]) > 0.9


PLANTED = {"group": _recovers_group, "label": _recovers_label, "direction": _recovers_direction}


def recovered(kind: str, trials: int) -> float:
    return float(np.mean([PLANTED[kind](Draw(trial)) for trial in range(trials)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    for kind in PLANTED:
        print(f"planted {kind}: recovered in {recovered(kind, trials):.3f}", flush=True)
    for case in EQUAL:
        print(f"{case}:", stories(case, trials).round(3).to_dict(), flush=True)


if __name__ == "__main__":
    main()
