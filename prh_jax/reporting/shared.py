"""Figures and tables that the reports of several studies show."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from prh_jax.analysis.statistics import mean_interval
from prh_jax.reporting import style
from prh_jax.reporting.page import Plot, Section, interval
from prh_jax.settings import known_metrics

GALLERIES = {
    "all_frames": "all frames",
    "other_clips": "other clips only",
    "other_sources": "other source videos only",
}
METRIC_NAMES = known_metrics.TITLES
READING_SCORES = (
    "Chance is the mean score when one side's rows are permuted, and p the share of permutations "
    "that score as high. The calibrated score is 0 at the threshold of significance and 1 for a "
    "perfect match. Brackets are 95% intervals over samples of this size, for these networks; "
    "they say nothing of networks trained from another seed."
)
READING_GAIN = (
    "Both networks see the same input, so even untrained ones beat chance. The finding is the "
    "gain: the trained pair's excess over chance less the untrained pair's, on the same rows."
)
_NULL_PARTS = {
    "blocks": "keeping each block whole",
    "exclude": "keeping together the rows that may not be neighbours",
    "repeats": "keeping repeated rows together",
    "groups": "within each group",
}


def best_pair_method(null: str, analysis: dict) -> str:
    """How `compare` and `survey` score a pair, given the `null` column of `calibration.csv`."""
    parts = [text for name, text in _NULL_PARTS.items() if name in null.split("+")]
    how = f" ({'; '.join(parts)})" if parts else ""
    return (
        "The best pair of layers is the one furthest above its own chance level. The null shuffles "
        f"one side's rows {analysis['permutations']} times{how} and chooses its own best pair each "
        "time, and the interval allows for the same choice, so that neither more layers nor wider "
        f"ones win by luck. kNN metrics use k = {analysis['k']} and {analysis['similarity']} "
        f"similarity on {'centred' if analysis['center'] else 'uncentred'} features."
    )


def gallery_section(plot: Plot) -> Section:
    text = "With k fixed, a larger gallery asks a finer question, so state n with every score."
    return Section("Gallery size", [text], [plot])


def above_chance(table: pd.DataFrame) -> pd.DataFrame:
    """Subtracts `chance` from each score and from both ends of its interval."""
    shifted = [name for name in ("score", "low", "high") if name in table]
    return table.assign(**{name: table[name] - table["chance"] for name in shifted})


def matrix(table: pd.DataFrame, rows: str, columns: str, value: str) -> pd.DataFrame:
    """A pivot table of the mean `value`, with rows and columns in order of first appearance."""
    means = table.groupby([rows, columns])[value].mean().unstack()
    return means.reindex(index=table[rows].unique(), columns=table[columns].unique())


def with_intervals(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    """The table with each named column and its `_low` and `_high` as one, "mean [low, high]"."""
    for name in names:
        ends = [f"{name}_low", f"{name}_high"]
        shown = list(map(interval, table[name], table[ends[0]], table[ends[1]]))
        table = table.assign(**{name: shown}).drop(columns=ends)
    return table


def calibration_table(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    shown = table[keys].assign(
        score=list(map(interval, table["score"], table["low"], table["high"])),
        chance=table["chance"],
        p=table["p_value"],
        calibrated=table["calibrated"],
    )
    if "gain" in table:
        shown["gain"] = list(map(interval, table["gain"], table["gain_low"], table["gain_high"]))
    return shown.replace({"metric": METRIC_NAMES}).rename(columns=lambda c: c.replace("_", " "))


def estimate(table: pd.DataFrame, value: str, low: str, high: str) -> tuple[float, float, float]:
    """The mean of rows that differ in seed, and its 95% interval. A lone row keeps its own."""
    if len(table) == 1:
        return tuple(table.iloc[0][[value, low, high]].astype(float))
    return mean_interval(table[value])


def scope(table: pd.DataFrame, samples: str) -> str:
    """A sentence on whether `estimate`'s interval for these rows is over seeds or over samples."""
    if len(table) > 1:
        return f"Intervals are 95%, over {len(table)} seeds."
    return (
        f"Intervals are 95%, over {samples}, for one seed. Networks trained from other seeds "
        "differ by more: set num_seeds for an interval over seeds."
    )


def direction(low: float, high: float) -> str:
    return "raised" if low > 0 else "lowered" if high < 0 else "did not clearly change"


def by_point(axes: Axes, table: pd.DataFrame, value: str, **line: object) -> None:
    """Plots a column against the layer, with its 95% interval over seeds."""
    points = list(table["point"].unique())
    seeds = table.groupby(["point", "seed"], sort=False)[value].mean().reset_index()
    style.band(axes, seeds.assign(x=seeds["point"].map(points.index)), "x", value, **line)
    style.name_ticks(axes.xaxis, points, rotation=90)


def ties(diagnostics: pd.DataFrame, config: dict, keys: list[str]) -> Section:
    """The section that lists layers with many tied neighbours, or too low a rank for SVCCA."""
    tied, dim = diagnostics["tied_share"], config["analysis"]["svcca_dim"]
    text = (
        f"The share of rows tied, to rounding, at the k-th neighbour has a median of "
        f"{tied.median():.1%} and a maximum of {tied.max():.1%} over the points. Tied neighbours "
        "are chosen at random, so they create no alignment. SVCCA drops directions past a point's "
        "numerical rank. Any point with 1% of ties or more, or with too low a rank, is listed."
    )
    means = diagnostics.groupby([*keys, "point"], sort=False)[["tied_share", "rank"]].mean()
    flagged = means[(means["tied_share"] >= 0.01) | (means["rank"] < dim)].reset_index()
    flagged["rank"] = flagged["rank"].map(lambda rank: "–" if np.isnan(rank) else f"{rank:g}")
    names = {"tied_share": "share tied", "rank": f"SVCCA rank (of {dim})"}
    return Section(
        "Ties and rank", [text], tables=[flagged.rename(columns=names)] * (len(flagged) > 0)
    )


def loss_curves(training: pd.DataFrame, panel_keys: list[str], unit: str) -> Plot:
    groups = list(training.groupby(panel_keys[0], sort=False))
    figure, panels = style.wrapped(len(groups), (4.6, 3.0))
    for axes, (model, rows) in zip(panels, groups, strict=True):
        lines = rows.groupby(panel_keys[1], dropna=False) if panel_keys[1:] else [(np.nan, rows)]
        for i, (key, line) in enumerate(lines):
            label = "" if pd.isna(key) else f"{panel_keys[1].replace('dt', 'Δt')} = {key:g}"
            colour = style.COLOURS[i % len(style.COLOURS)]
            curve = line[line["step"] > 0].groupby("step")[["eval_loss", "train_loss"]].mean()
            axes.plot(curve["eval_loss"], color=colour, label=label or "held out", marker=".")
            axes.plot(curve["train_loss"], ":", color=colour, label=None if label else "training")
        axes.set(title=model, xlabel="step", ylabel=unit)
        axes.legend(ncols=1 + len(lines) // 8)
    return Plot("loss", "Held-out loss (solid) and training loss (dotted).", figure)
