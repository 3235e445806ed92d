"""The report of the `video` study."""

import io
import textwrap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from prh_jax.analysis.statistics import mean_interval
from prh_jax.reporting import shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Plot, Section, interval
from prh_jax.reporting.shared import GALLERIES

# Mutual kNN by window in "The Temporal Cave", read off plots that have no error bars.
PUBLISHED = {
    "moving_mnist": (
        (1, 2, 3, 4, 6, 10, 15, 20),
        (0.252, 0.191, 0.155, 0.152, 0.172, 0.141, 0.139, 0.117),
    ),
    "hmdb51": ((0.25, 0.5, 1, 1.5, 2, 3, 4), (0.156, 0.178, 0.150, 0.156, 0.165, 0.180, 0.197)),
}
_TITLES = {"moving_mnist": "Moving MNIST", "hmdb51": "HMDB51", "video": "your videos"}
_FEW_CLIPS = 30
_LIKENESSES = {
    "pixels": "the pixels",
    "layout": "the broad layout of colours",
    "colours": "the histogram of colours",
    "pretrained": "the pretrained image model",
    "class": "the clip's class",
}


class _Sides(NamedTuple):
    """The names of the two objectives."""

    reference: str
    objective: str

    def is_main(self, rows: pd.DataFrame) -> pd.Series:
        """Marks the rows of the two trained encoders. All others are controls."""
        return (rows["model_b"] == self.objective) & (rows["state_b"] == "trained")

    def against(self, rows: pd.DataFrame) -> list[str]:
        """For each row, the legend's name for what the reference is compared with."""
        names = {
            ("trained", self.objective, "trained"): _encoder(self.objective),
            ("trained", self.reference, "trained"): f"{self.reference}, another seed (ceiling)",
            ("trained", "pixels", "untrained"): "raw pixels",
            ("trained", self.objective, "untrained"): "untrained encoder",
            ("untrained", self.objective, "untrained"): "both untrained",
        }
        return [names[row.state_a, row.model_b, row.state_b] for row in rows.itertuples()]


def _encoder(objective: str) -> str:
    return objective if objective.endswith("encoder") else f"{objective} encoder"


def _at(name: str, dt: float) -> str:
    return name if np.isnan(dt) else f"{name}, Δt = {dt:g}"


def _lead(found: Findings, sides: _Sides) -> str:
    metric = found.config["metrics"][0]
    rows = found["calibration"].query("metric == @metric")
    rows = rows[sides.is_main(rows) & (rows["gallery"] == rows["gallery"].iloc[-1])]
    windows = [each for _, each in rows.groupby("dt", dropna=False)]
    first, last, uses_dt = windows[0], windows[-1], rows["dt"].notna().any()
    unit = f" {rows['dt_unit'].iloc[0]}" * bool(uses_dt)
    ends = [
        interval(*shared.estimate(end, "score", "low", "high"))
        + f" at Δt = {end['dt'].iloc[0]:g}" * bool(uses_dt)
        for end in (first, last)[: len(windows)]
    ]
    text = (
        f"Between the {_encoder(sides.reference)} and the {_encoder(sides.objective)}, "
        f"{shared.METRIC_NAMES[metric]} "
        f"({GALLERIES[rows['gallery'].iloc[0]]}) is {' and '.join(ends)}{unit}; chance is "
        f"{rows['chance'].mean():.3f}."
    )
    if len(first) > 1 and len(ends) > 1:
        change = mean_interval(last["score"].to_numpy() - first["score"].to_numpy())
        text += f" Over seeds, widening the window {shared.direction(*change[1:])} it: "
        text += f"{interval(*change)}."
    gain = shared.estimate(first, "gain", "gain_low", "gain_high")
    text += " At the shortest window the" if uses_dt else " The"
    text += f" gain over untrained networks is {interval(*gain)}."
    text += f" {shared.scope(first, 'clips')}"
    if (count := found.results["clips"]["gallery"]) < _FEW_CLIPS:
        text += f" With {count} held-out clips this checks the path, and supports no finding."
    return text


def _levels(axes: Axes, rows: pd.DataFrame, value: str, names: list[str]) -> None:
    """A bar for each mean and a dot for each seed, for runs in which no objective uses Δt."""
    means = rows.groupby(np.array(names), sort=False)[value].mean()
    axes.bar(range(len(means)), means, color=style.COLOURS[: len(means)])
    axes.plot(means.index.get_indexer(names), rows[value], ".", color="black")
    labels = [textwrap.fill(name, 12) for name in means.index]
    axes.set_xticks(range(len(means)), labels, fontsize=7)


def _control(axes: Axes, rows: pd.DataFrame, value: str, **line: Any) -> None:
    """Plots a control's mean over seeds: a curve if it depends on Δt, or else a horizontal line."""
    if rows["dt"].isna().all():
        axes.axhline(rows[value].mean(), linestyle="--", linewidth=1.2, **line)
    else:
        axes.plot(rows.groupby("dt")[value].mean(), ".--", linewidth=1.2, **line)


def _curve(axes: Axes, rows: pd.DataFrame, sides: _Sides) -> None:
    curve, controls = rows[sides.is_main(rows)].sort_values("dt"), rows[~sides.is_main(rows)]
    if curve["dt"].isna().all():
        _levels(axes, rows, "score", sides.against(rows))
        axes.axhline(curve["chance"].mean(), linestyle=":", color=style.GREY, label="chance")
        if len(curve) == 1:
            axes.vlines(0, curve["low"], curve["high"], color="black")
        return
    style.band(axes, curve, "dt", "score", label=_encoder(sides.objective))
    if curve["seed_a"].nunique() > 1:
        axes.plot(curve["dt"], curve["score"], ".", color=style.COLOURS[0], alpha=0.4)
    else:
        axes.vlines(curve["dt"], curve["low"], curve["high"], color=style.COLOURS[0])
    by_name = controls.groupby(np.array(sides.against(controls)), sort=False)
    for i, (name, control) in enumerate(by_name, 1):
        # The gaps differ, so that controls of one level do not hide each other.
        _control(axes, control, "score", color=style.COLOURS[i], dashes=(4, i), label=name)
    axes.plot(curve.groupby("dt")["chance"].mean(), ":", color=style.GREY, label="chance")
    _window_axis(axes, curve)


def _window_axis(axes: Axes, rows: pd.DataFrame, *more: float) -> None:
    windows = np.unique([*rows["dt"].dropna(), *more])
    style.log_ticks(
        axes, windows if len(windows) <= 8 else windows[[0, 1, 2, 4, len(windows) // 2, -1]]
    )
    axes.set_xlabel(f"Δt ({rows['dt_unit'].iloc[0]})")


def _alignment(rows: pd.DataFrame, sides: _Sides, name: str, published: tuple | None) -> Plot:
    groups = list(rows.groupby(["metric", "gallery"], sort=False))
    figure, panels = style.wrapped(len(groups), (4.8, 3.6))
    for axes, ((metric, gallery), part) in zip(panels, groups, strict=True):
        _curve(axes, part, sides)
        if published and metric == "mutual_knn":
            axes.plot(*published, "x-", color="black", linewidth=1, label="published")
            _window_axis(axes, part, published[0][-1])
        axes.set(title=GALLERIES[gallery], ylabel=shared.METRIC_NAMES[metric], ylim=(0, None))
    figure.suptitle(f"How close is the {_encoder(sides.reference)} to each of these?")
    style.legend_below(figure, panels[0], columns=2 * min(len(groups), 2))
    caption = (
        f"The {_encoder(sides.reference)} against each of the others. Intervals are 95%: over "
        "seeds (dots), or over clips when there is one seed."
    )
    if published:
        caption += " The published curve does not say which gallery it used."
    return Plot(name, caption, figure)


def _sheet(axes: Axes, frames: np.ndarray, names: list[str]) -> None:
    """Draws a [rows, columns] grid of frames, with a label for each row."""
    rows, columns, height = frames.shape[:3]
    framed = np.pad(frames, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    sheet = framed.transpose(0, 2, 1, 3, 4).reshape(rows * (height + 2), columns * (height + 2), -1)
    axes.imshow(sheet.squeeze(), cmap="gray", vmin=0, vmax=255)
    labels = ["\n".join(textwrap.fill(x, 14) for x in name.split(", ")) for name in names]
    axes.set_yticks((np.arange(len(names)) + 0.5) * (height + 2), labels)
    axes.set_xticks([])
    axes.spines[:].set_visible(False)


def _pictures(found: Findings) -> list[Plot]:
    examples = np.load(io.BytesIO((found.path / "examples.npz").read_bytes()))
    plots = []
    if "reconstructions" in examples:
        rebuilt, panels = style.panels(1, 1, (9, 2.2))
        frames = np.stack([examples["frames"], examples["reconstructions"]])
        _sheet(panels[0, 0], frames, ["held out", "rebuilt"])
        decoder = _encoder(found["reconstruction"]["model"].iloc[0])
        caption = f"Held-out frames and the {decoder}'s reconstructions."
        plots.append(Plot("reconstructions", caption, rebuilt))
    # The examples are in the order of training. Show three windows of each objective at most.
    models = found["training"][["model", "dt"]].drop_duplicates()
    names = np.array([_at(row.model, row.dt) for row in models.itertuples()])
    places = models.groupby("model").indices.values()
    shown = np.unique(
        [x[np.linspace(0, len(x) - 1, 3).round().astype(int)] for x in places], axis=None
    )
    nearest, panels = style.panels(len(examples["queries"]), 1, (7.2, 0.85 * len(shown) + 0.2))
    for axes, query, lists in zip(
        panels[:, 0], examples["queries"], examples["neighbours"][shown].swapaxes(0, 1), strict=True
    ):
        queries = np.broadcast_to(query, (len(shown), 1, *query.shape))
        _sheet(axes, np.concatenate([queries, lists], axis=1), list(names[shown]))
        axes.axvline(len(query) + 1.5, color=style.COLOURS[1], linewidth=3)
    caption = "A query (left), and its nearest frames from other clips in each space."
    return [*plots, Plot("neighbours", caption, nearest)]


def _likeness(table: pd.DataFrame, sides: _Sides) -> Plot:
    measures = {
        "same_digits": "share with the same digits",
        "position_error": "position error (pixels)",
    }
    figure, panels = style.panels(2, 2, (4.6, 2.9))
    for row, (value, label) in zip(panels, measures.items(), strict=True):
        for axes, (gallery, rows) in zip(row, table.groupby("gallery", sort=False), strict=True):
            chance = rows["model"] == "chance"
            if rows["dt"].isna().all():
                _levels(axes, rows[~chance], value, list(rows["model"][~chance]))
            else:
                curves = rows.dropna(subset="dt").sort_values("dt")
                for colour, name in zip(style.COLOURS, reversed(sides), strict=False):
                    if name in set(curves["model"]):
                        own = curves[curves["model"] == name]
                        style.band(axes, own, "dt", value, color=colour, label=name)
                    else:
                        _control(axes, rows[rows["model"] == name], value, color=colour, label=name)
                _window_axis(axes, rows)
            axes.axhline(
                rows[chance][value].mean(), color=style.GREY, linestyle=":", label="chance"
            )
            axes.set(title=GALLERIES[gallery], ylabel=label, ylim=(0, 1.15 * rows[value].max()))
    style.legend_below(figure, panels[0, 0])
    return Plot("likeness", "What a frame's k nearest neighbours have in common with it.", figure)


def _what_rises(likeness: pd.DataFrame, sides: _Sides) -> Plot:
    groups = list(likeness.groupby("against", sort=False))
    figure, panels = style.wrapped(len(groups), (3.2, 2.6), columns=3)
    for axes, (name, rows) in zip(panels, groups, strict=True):
        curve = rows[rows["state"] == "trained"].sort_values("dt")
        style.band(axes, curve, "dt", "score", label=_encoder(sides.objective))
        untrained = rows[rows["state"] == "untrained"]
        _control(axes, untrained, "score", color=style.COLOURS[1], label="the same, untrained")
        axes.axhline(rows["chance"].mean(), linestyle=":", color=style.GREY, label="chance")
        _window_axis(axes, curve)
        measure = "neighbours of its class" if name == "class" else "mutual kNN"
        axes.set(title=_LIKENESSES.get(name, f"the {_encoder(name)}"), ylabel=measure)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    figure.suptitle(f"What does a longer window bring the {_encoder(sides.objective)} nearer to?")
    style.legend_below(figure, panels[0])
    caption = (
        "Neighbours come from other source videos, or where those are unknown from other clips. "
        "Bands are 95% intervals over seeds."
    )
    return Plot("what_rises", caption, figure)


def _trend(found: Findings, sides: _Sides) -> list[Section]:
    if "likeness" not in found.tables:
        return []
    windows = found["windows"]
    counts = ", ".join(f"{row.longer:,} at {row.dt:g}" for row in windows.itertuples())
    text = [
        "A window matters only in a clip that outlasts it. Of the "
        f"{windows['clips'].iloc[0]:,} training clips, those are {counts} "
        f"{windows['dt_unit'].iloc[0]}."
    ]
    tables = []
    if "trends" in found.tables:
        text.append(
            "A seed's slope is that of the score against log2 Δt. A score rises if the 95% "
            "interval over seeds lies above zero, and falls if it lies below."
        )
        names = {"metric": shared.METRIC_NAMES, "gallery": GALLERIES}
        tables.append(shared.with_intervals(found["trends"], "slope").replace(names))
    return [
        Section("What the window changes", text, [_what_rises(found["likeness"], sides)], tables)
    ]


def _stopping(found: Findings) -> list[str]:
    if "plateaus" not in found.tables:
        return []
    reached, steps = found["plateaus"]["reached"], found["plateaus"]["steps"]
    return [
        f"{reached.sum()} of {len(reached)} encoders reached their plateau. They trained for "
        f"{steps.min():,} to {steps.max():,} steps."
    ]


def _errors(found: Findings) -> list[str]:
    if "reconstruction" not in found.tables:
        return []
    errors = found["reconstruction"].groupby("model", sort=False)[["mse", "mean_frame_mse"]].mean()
    return [
        f"The {_encoder(row.Index)}'s held-out MSE is {row.mse:.4f}; the mean frame's is "
        f"{row.mean_frame_mse:.4f}."
        for row in errors.itertuples()
    ]


def build(found: Findings) -> tuple[str, str, list[Section]]:
    """The title, the finding in words, and the sections."""
    calibration = found["calibration"]
    sides = _Sides(found.config["reference"], found.config["objective"])
    as_published = sides == ("autoencoder", "contrastive")
    source = found.config["data"]["source"]
    clips = found.results["clips"]
    main = calibration["metric"] == found.config["metrics"][0]
    published = PUBLISHED.get(source) if as_published else None
    curves = [_alignment(calibration[main], sides, "headline", published)]
    if not main.all():
        curves.append(_alignment(calibration[~main], sides, "other_metrics", None))
    against = list(map(_at, sides.against(calibration), calibration["dt"]))
    listed = calibration.assign(against=against, seed=calibration["seed_a"])
    likeness = [_likeness(found["neighbours"], sides)] if "neighbours" in found.tables else []
    diagnostics = found["diagnostics"].assign(
        dt=found["diagnostics"]["dt"].map("{:g}".format).replace("nan", "")
    )
    sections = [
        Section(
            "Data",
            [
                f"{clips['train']:,} clips for training, {clips['held_out']:,} held out, "
                f"{clips['skipped']:,} skipped. The gallery is {calibration['n'].iloc[0]:,} "
                f"frames, the same number from each of {clips['gallery']:,} held-out clips.",
                *found.results["notes"],
            ],
        ),
        Section(
            "Alignment against the window" if calibration["dt"].notna().any() else "Alignment",
            ["Neighbours from a frame's own clip inflate kNN scores, so both galleries are shown."],
            curves,
        ),
        *_trend(found, sides),
        Section(
            "What the encoders keep",
            [*_stopping(found), *_errors(found)],
            [
                *_pictures(found),
                *likeness,
                shared.loss_curves(found["training"], ["model", "dt"], "loss"),
            ],
        ),
        Section(
            "Calibration",
            ["The null swaps whole clips. " + shared.READING_SCORES, shared.READING_GAIN],
            tables=[shared.calibration_table(listed, ["metric", "gallery", "against", "seed"])],
        ),
        shared.ties(diagnostics, found.config, ["model", "dt"]),
    ]
    title = f"The Temporal Cave on {_TITLES[source]}"
    title += "" if as_published else f": {sides.objective} against {sides.reference}"
    return title, _lead(found, sides), sections
