"""The scores of each pair of models, and the tests that compare pairs with each other."""

import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from prh_jax.analysis import alignment, gains
from prh_jax.analysis.alignment import Null, Side
from prh_jax.analysis.corrections import holm, westfall_young
from prh_jax.errors import UserError
from prh_jax.metrics import intervals
from prh_jax.metrics.intervals.best_pair import NO_NOISE, Contest, contrast
from prh_jax.metrics.intervals.spread import Variance
from prh_jax.settings.common import Config
from prh_jax.workdir.tables import Tables

Pair = tuple[str, str]


class Scores(NamedTuple):
    """One pair of models under one metric.

    Attributes:
        alignment: Its rows of `alignment.csv`, one for each pair of layers.
        calibration: Its row of `calibration.csv`, for the best pair of layers.
        null: The best pair's score under each permutation.
        noise: For a control, the variance of its score between the seeds of its untrained twins.
        contest: The sampling errors of the nearly best pairs of layers, which paired tests need.
    """

    alignment: pd.DataFrame
    calibration: pd.DataFrame
    null: pd.DataFrame
    noise: Variance
    contest: Contest

    def packed(self) -> tuple[Tables, bytes]:
        """As a stage stores it: tables, and the content of a `.npz`."""
        tables = {"alignment": self.alignment, "calibration": self.calibration, "null": self.null}
        return tables | {"noise": pd.DataFrame([self.noise])}, self.contest.to_bytes()

    @classmethod
    def unpacked(cls, tables: Tables, npz: bytes) -> "Scores":
        noise = Variance(*tables.pop("noise").iloc[0])
        return cls(**tables, noise=noise, contest=Contest.from_bytes(npz))


def score(
    replicates: Sequence[tuple[Side, Side]],
    metric: str,
    null: Null,
    config: Config,
    baselines: Collection[str] = (),
) -> Scores:
    """Scores a pair of models. A control is averaged over `replicates`, one for each seed."""
    a, b = replicates[0]
    is_control = "untrained" in (a.state, b.state)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            found = alignment.averaged(replicates, metric, null, config)
        except UserError as error:
            # A user's metric may suit only their models, by needing equal widths, say.
            if a.model not in baselines and b.model not in baselines:
                raise
            warnings.warn(f"The baseline has no score. {error}", RuntimeWarning, 2)
            found = alignment.undefined(a, b, metric, null, config)
        noise = gains.seed_noise(replicates, found, null, config) if is_control else NO_NOISE
    for message in (str(each.message) for each in caught if each.category is RuntimeWarning):
        if " constant, " not in message:  # preprocessing has reported a constant layer already
            warnings.warn(f"{a.model} (a) and {b.model} (b): {message}", RuntimeWarning, 2)
    made = alignment.as_tables(a, b, found, config)
    made["calibration"]["twins"] = len(replicates) * is_control
    return Scores(**made, noise=noise, contest=found.scored.of_excess)


def along_layers(a: Side, b: Side, scores: Scores, null: Null, config: Config) -> Tables:
    """Rows of `layers.csv`: each layer with the other model's best one, and its own interval."""
    best, grid = scores.calibration.iloc[0], scores.alignment
    rows = grid[(grid["point_a"] == best["point_a"]) | (grid["point_b"] == best["point_b"])]
    metric, analysis = best["metric"], config.analysis
    options = alignment.options(metric, analysis, null.exclude)
    options |= {"groups": null.groups, "blocks": null.blocks, "seed": config.seed, "shared": {}}

    def bounds(point_a: str, point_b: str, score: float) -> tuple[float, float]:
        if np.isnan(score):
            return np.nan, np.nan
        x, y = a.layers[point_a], b.layers[point_b]
        (spread,) = intervals.spreads(x, y, metric, subsamples=analysis.subsamples, **options)
        low, high = spread.interval(score) if spread else (np.nan, np.nan)
        return low, intervals.capped(high, score, metric)

    with warnings.catch_warnings(action="ignore"):  # scoring these layers has given them all
        low, high = zip(*map(bounds, rows["point_a"], rows["point_b"], rows["score"]), strict=True)
    return {"layers": rows.assign(low=low, high=high)}


def gain(trained: Scores, controls: Sequence[Scores], seed: int) -> dict[str, float]:
    """The gain's columns of `calibration.csv`, before `tabulate` corrects its p-value."""

    def above_chance(scores: Scores) -> Contest:
        row = scores.calibration.iloc[0]
        return scores.contest._replace(score=row["score"] - row["chance"])

    untrained = [gains.Control(above_chance(each), each.noise) for each in controls]
    found = gains.over_strongest(above_chance(trained), untrained, seed)
    return dict(zip(("gain", "gain_low", "gain_high", "gain_p_corrected"), found, strict=True))


def tabulate(
    trained: Mapping[Pair, Scores],
    controls: Mapping[Pair, list[Scores]],
    baselines: Collection[str],
    seed: int,
) -> Tables:
    """All pairs' rows, with their gains, and with p-values corrected for the number of pairs."""
    rows = pd.concat([each.calibration for each in trained.values()], ignore_index=True)
    rows = rows.join(pd.DataFrame(gain(trained[x], controls[x], seed) for x in trained))
    rows["gain_p_corrected"] = holm(rows["gain_p_corrected"].to_numpy(float))
    # Pairs with a baseline are kept out of the report's counts, and so out of the correction.
    counted = ~has_baseline(rows, baselines)
    scores = np.column_stack([rows["score"], [each.null["score"] for each in trained.values()]])
    corrected = westfall_young(scores[counted].astype(float))
    rows.loc[counted, "p_corrected"] = np.maximum(corrected, rows["p_value"][counted])
    untrained = [each for pair in controls for each in controls[pair]]
    return {
        "alignment": pd.concat([each.alignment for each in (*trained.values(), *untrained)]),
        "calibration": pd.concat([rows, *(each.calibration for each in untrained)]),
    }


def differences(
    scored: Mapping[Pair, Scores], names: list[str], baselines: list[str], metric: str, seed: int
) -> Tables:
    """For each model as the reference, tests which of two others is further above chance with it.

    `scored` has each pair in one order, or for a directed metric in both.
    """
    rows = []
    for reference in (name for name in names if name not in baselines):
        contests = {
            other: (scored.get((reference, other)) or scored[other, reference]).contest
            for other in names
            if other != reference
        }
        for (a, with_a), (b, with_b) in itertools.combinations(contests.items(), 2):
            if a not in baselines:  # baselines come last, and two are never compared
                found = contrast(with_a, with_b, seed=seed)
                rows.append((reference, a, b, metric, with_a.score - with_b.score, *found))
    keys = ["reference", "model_a", "model_b", "metric"]
    table = pd.DataFrame(rows, columns=[*keys, "difference", "low", "high", "p_uncorrected"])
    # Tests against a baseline are corrected separately, so that they change no other finding.
    families = table.groupby(table["model_b"].isin(baselines))["p_uncorrected"]
    table.insert(7, "p_value", families.transform(lambda p: holm(p.to_numpy(float))))
    return {"differences": table}


def is_trained(rows: pd.DataFrame) -> pd.Series:
    return (rows["state_a"] == "trained") & (rows["state_b"] == "trained")


def has_baseline(rows: pd.DataFrame, baselines: Collection[str]) -> pd.Series:
    return rows["model_a"].isin(baselines) | rows["model_b"].isin(baselines)


def ranked(rows: pd.DataFrame, modalities: pd.Series) -> pd.DataFrame:
    """Sorts pairs by score less chance, with those `across` modalities first.

    That two language models agree is no surprise, so such a pair should not lead the report. A
    feature file may be of any modality, so its pairs with networks come between the two kinds.
    """
    a, b = (rows[side].map(modalities) for side in ("model_a", "model_b"))
    across = (a != b) & (a != "features") & (b != "features")
    rows = rows.assign(across=across, unlike=a != b, excess=rows["score"] - rows["chance"])
    return rows.sort_values(["across", "unlike", "excess"], ascending=False).drop(columns="unlike")
