"""The report of a trajectory."""

import os

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from prh_jax.reporting import labels, shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Plot, Section, interval, number

_MOST_CURVES, _MOST_ROWS = 5, 500


def _first_rise(curve: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """The earliest step that is significantly above the first, or no row."""
    return curve[(curve["gain"] > 0) & (curve["gain_p_corrected"] <= alpha)].head(1)


def _change(curve: pd.DataFrame, alpha: float) -> list[str]:
    first, last = curve.iloc[0], curve.iloc[-1]
    start = f"step {first['step']:,}"
    if len(curve) == 1:
        return ["There is only one step so far."]
    tested = (
        f"after correcting for the {len(curve) - 1} later steps"
        if len(curve) > 2
        else "in a paired test"
    )
    sentences = [
        f"It first rose above {start} at step {rise.step:,}, {tested}."
        for rise in _first_rise(curve, alpha).itertuples()
    ] or [f"At no step is it clearly above {start}, {tested}."]
    gain = interval(last["gain"], last["gain_low"], last["gain_high"])
    sentences.append(f"From {start} to the last, its excess over chance changed by {gain}.")
    peak = curve.loc[curve["gain"].fillna(0).idxmax()]
    if peak["gain_low"] > max(last["gain_high"], 0):
        sentences.append(f"It was highest at step {peak['step']:,}, at {number(peak['score'])}.")
    if first["step"]:
        sentences.append(
            "There is no step 0, so nothing here shows what the untrained network has."
        )
    return sentences


def _baselines(rows: pd.DataFrame, alpha: float) -> list[str]:
    sentences = []
    for row in rows.dropna(subset="lead_p").itertuples():
        verdict = "is ahead of" if row.lead < 0 else "is behind"
        sentences.append(
            f"With no network, {row.model} scores {interval(row.score, row.low, row.high)}, which "
            f"{verdict if row.lead_p <= alpha else 'cannot be told from'} the last step."
        )
    return sentences


def _lead(found: Findings, curve: pd.DataFrame, plain: pd.DataFrame, names: list[str]) -> str:
    alpha, first, last = found.config["analysis"]["alpha"], curve.iloc[0], curve.iloc[-1]
    metric, n = shared.METRIC_NAMES[last["metric"]], found["calibration"]["n"].iloc[0]
    if curve["score"].isna().all():
        return f"{metric} is undefined at every step; see the notes."
    start = f" At step {first['step']:,} it was {interval(*first[['score', 'low', 'high']])}."
    opening = (
        f"On {n:,} samples, {metric} between {names[0]} ({last['point_a']}) and {names[1]} "
        f"({last['point_b']}) is {interval(*last[['score', 'low', 'high']])} at step "
        f"{last['step']:,}, where chance is {number(last['chance'])}.{start * (len(curve) > 1)}"
    )
    return " ".join([opening, *_change(curve, alpha), *_baselines(plain, alpha)])


def _step_axis(axes: Axes, steps: pd.Series) -> None:
    """Logarithmic, but for step 0, if the checkpoints were saved at such intervals."""
    later = steps[steps > 0]
    if len(later) > 2 and np.median(later) < later.max() / 4:
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(later.min())), linscale=0.4)
        axes.set_xlim(steps.min() * 0.8 - 0.2 * later.min() * (steps.min() == 0), steps.max() * 1.3)
    else:
        axes.locator_params(axis="x", integer=True)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("training step")


def _baseline(axes: Axes, place: int, name: str, score: float) -> str:
    """Draws a baseline's level, and returns its colour."""
    colour, label = style.COLOURS[2 + place % 5], labels.legible([name])[0]
    axes.axhline(score, color=colour, linewidth=1, linestyle="--", label=label)
    return colour


def _by_step(table: pd.DataFrame, plain: pd.DataFrame, alpha: float, title: str) -> Plot:
    figure, panels = style.wrapped(table["metric"].nunique(), (5.6, 3.8))
    for axes, (metric, curve) in zip(panels, table.groupby("metric", sort=False), strict=True):
        steps, colour = curve["step"], style.COLOURS[0]
        axes.plot(steps, curve["score"], "o-", color=colour, label="best pair of layers")
        axes.fill_between(steps, curve["low"], curve["high"], color=colour, alpha=0.18, linewidth=0)
        axes.plot(steps, curve["chance"], color="black", linewidth=0.8, label="chance")
        start = curve["chance"] + curve["score"].iloc[0] - curve["chance"].iloc[0]
        axes.plot(steps, start, ":", color=colour, label=f"step {steps.iloc[0]:,}")
        for place, row in enumerate(plain[plain["metric"] == metric].itertuples()):
            shade = _baseline(axes, place, row.model, row.score)
            axes.axhspan(*np.nan_to_num([row.low, row.high]), color=shade, alpha=0.1, lw=0)
        rise = _first_rise(curve, alpha)
        if len(rise):
            (ring,) = axes.plot(rise["step"], rise["score"], "o", label="first clear rise")
            ring.set(markersize=11, markerfacecolor="none", color=style.COLOURS[1])
        _step_axis(axes, steps)
        axes.set(ylabel=shared.METRIC_NAMES[metric], title=title)
        axes.set_ylim(bottom=min(axes.get_ylim()[0], 0))
    style.legend_below(figure, panels[0], columns=3)
    caption = "Alignment through training, with 95% intervals. Dashed lines need no network."
    return Plot("trajectory", caption if len(plain) else caption.partition(" Dashed")[0], figure)


def _by_layer(layers: pd.DataFrame, curve: pd.DataFrame, plain: pd.DataFrame, title: str) -> Plot:
    layers = layers.merge(curve[["step", "point_a"]])
    points = list(layers["point_b"].unique())
    along, below = style.tick_room(points)
    figure, panels = style.panels(1, 1, (max(along + 1.5, 5.6), 3.6 + below))
    axes = panels[0, 0]
    shown = curve.iloc[np.unique(np.linspace(0, len(curve) - 1, _MOST_CURVES).round().astype(int))]
    for colour, best in zip(style.ramp(len(shown)), shown.itertuples(), strict=True):
        rows = layers[layers["step"] == best.step]
        x, line = rows["point_b"].map(points.index), "o:" if best.step == 0 else "o-"
        axes.plot(x, rows["score"], line, color=colour, label=f"step {best.step:,}")
        axes.fill_between(x, rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)
    for place, row in enumerate(shared.above_chance(plain).itertuples()):
        _baseline(axes, place, row.model, row.score)
    axes.axhline(0, color="black", linewidth=0.8, label="chance")
    style.name_ticks(axes.xaxis, points, rotation=90)
    axes.set_ylabel(title)
    style.legend_below(figure, axes)
    caption = (
        "Each layer of the network in training, with the reference's best layer for that step. "
        "Bands are 95% intervals for each layer by itself."
    )
    return Plot("by_layer", caption, figure)


def _by_step_and_layer(cells: pd.DataFrame, title: str) -> Plot:
    best = cells.groupby(["point_b", "step"], sort=False, as_index=False)["score"].max()
    scores = shared.matrix(best, "point_b", "step", "score").rename(columns="{:,}".format)
    (height, left), (width, _) = style.tick_room(scores.index), style.tick_room(scores.columns)
    figure, panels = style.panels(1, 1, (max(width, 3.4) + left + 1.4, max(height, 2.4) + 1))
    style.heatmap(panels[0, 0], scores, title)
    panels[0, 0].set(xlabel="training step", ylabel="layer")
    caption = "Every layer at every step, with whichever layer of the reference is closest to it."
    return Plot("step_and_layer", caption, figure)


def build(found: Findings) -> tuple[str, str, list[Section]]:
    table, first = found["trajectory"], found["calibration"].iloc[0]
    metric, analysis = first["metric"], found.config["analysis"]
    names = [os.path.basename(first[x].rstrip("/")) or first[x] for x in ("model_a", "model_b")]
    every = found.tables.get("baselines", table[:0].assign(model="", lead_p=np.nan))
    curve, plain, layers, cells = (
        rows[rows["metric"] == metric]
        for rows in (table, every, found["layers"], found["alignment"])
    )
    text = [
        shared.best_pair_method(first["null"], analysis),
        "The gain is a step's excess over chance less the first step's, on the same samples. Its "
        "p-value has Holm's correction for the number of steps, and its interval has none. "
        "Intervals are 95%, over samples, for this one run: another seed would differ by more.",
    ]
    keys = ["step", "metric", "point_a", "point_b"]
    shown = table[keys].assign(
        score=list(map(interval, table["score"], table["low"], table["high"])),
        chance=table["chance"],
        gain=list(map(interval, table["gain"], table["gain_low"], table["gain_high"])),
        p=table["gain_p_corrected"],
    )
    headings = {"point_a": "reference's layer", "point_b": "layer", "p": "p of the gain"}
    shown = shown.replace({"metric": shared.METRIC_NAMES}).rename(columns=headings)
    title, pair = f"{shared.METRIC_NAMES[metric]} above chance", " against ".join(names[::-1])
    through = _by_step(
        table, every, analysis["alpha"], " against ".join(labels.legible(names[::-1]))
    )
    by_layer = [
        _by_layer(shared.above_chance(layers), curve, plain, title),
        _by_step_and_layer(shared.above_chance(cells), title),
    ]
    sections = [
        *found.notes(),
        Section("Through training", text, [through], [shown.head(_MOST_ROWS)]),
        Section("Layer by layer", (), by_layer),
    ]
    return f"{pair}, through training", _lead(found, curve, plain, names), sections
