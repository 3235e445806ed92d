"""The report of the convergence study."""

import pandas as pd
from matplotlib.axes import Axes

from prh_jax.analysis.statistics import over_seeds
from prh_jax.reporting import shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Plot, Section, interval
from prh_jax.studies.game_models.figures import facts_plot

_PAIRS = {"best": "best pair of points", "last_residual": "last residual"}
_ANSWERS = {
    "converges": "The two models converge.",
    "does not converge": "The two models do not converge.",
    "inconclusive": "This run cannot tell whether the two models converge.",
}
_RULE = (
    "The rule is fixed in advance. The measure is the calibrated alignment with game length "
    "held fixed, at the pair of points chosen on other games. The models converge if the 95% "
    "intervals over seeds lie above zero both for the gain (trained less untrained, at the top "
    "width) and for the trend (the trained value's slope per doubling of width). They do not if "
    "either lies below zero. The first row decides; the others cannot overrule it."
)


def _by_width(axes: Axes, rows: pd.DataFrame) -> None:
    across = rows["model_a"] != rows["model_b"]
    a, b = rows[across].iloc[0][["model_a", "model_b"]]
    lines = {
        f"{a}-{b}, trained": rows[across & (rows["step"] == rows["step"].max())],
        f"{a}-{b}, untrained": rows[across & (rows["step"] == 0)],
        f"{a}, another seed": rows[rows["model_b"] == a],
        f"{b}, another seed": rows[rows["model_a"] == b],
    }
    for label, line in lines.items():
        dashes = "--" if "another" in label else "-"
        style.band(
            axes, line.sort_values("width"), "width", "calibrated", label=label, linestyle=dashes
        )
    style.log_ticks(axes, rows["width"].unique())
    axes.set_xlabel("width")
    axes.legend()


def _scale(rows: pd.DataFrame, pair: str, readout: str, metric: str) -> Plot:
    figure, panels = style.panels(1, 3, (3.5, 3.3), sharey=True)
    widths, steps, losses = panels[0]
    _by_width(widths, rows)
    across = rows[rows["model_a"] != rows["model_b"]]
    for colour, (width, line) in zip(
        style.ramp(across["width"].nunique()), across.groupby("width"), strict=True
    ):
        style.band(steps, line, "step", "calibrated", label=f"width {width}", color=colour)
        excess = line.groupby("step")["excess_loss"].transform("mean")
        style.band(losses, line.assign(excess=excess), "excess", "calibrated", color=colour)
    steps.set_xscale("symlog", linthresh=across["step"][across["step"] > 0].min(), linscale=0.4)
    steps.set_xticks(across["step"].unique(), across["step"].unique())
    steps.set_xlim(left=0)
    losses.set_xscale("log")
    losses.xaxis.set_major_formatter("{x:g}")
    losses.invert_xaxis()
    for axes in (steps, losses):
        axes.minorticks_off()
    steps.set_xlabel("training step")
    steps.legend()
    losses.set_xlabel("excess loss (nats per game)")
    widths.set(
        ylabel=f"calibrated {shared.METRIC_NAMES[metric]}", ylim=(0, min(1, widths.get_ylim()[1]))
    )
    title = f"{_PAIRS[pair].capitalize()}, {readout} readout, game length held fixed"
    figure.suptitle(title, fontsize=10)
    caption = (
        "Bands are 95% intervals over seeds; the dashed ceilings pair each seed with the next, so "
        "theirs share networks. Excess loss is the two models' mean, over the optimum."
    )
    return Plot(f"scale_{metric}_{readout}_{pair}", caption, figure)


def _moves(moves: pd.DataFrame) -> Plot:
    figure, panels = style.wrapped(moves["metric"].nunique(), (4.6, 3.0))
    for axes, (metric, rows) in zip(panels, moves.groupby("metric", sort=False), strict=True):
        for state, line in rows.groupby("state_a", sort=False):
            style.band(axes, line.sort_values("move"), "move", "calibrated", label=state)
        axes.set(
            xlabel="move",
            xticks=rows["move"].unique(),
            ylabel=f"calibrated {shared.METRIC_NAMES[metric]}",
        )
    style.legend_below(figure, panels[0])
    return Plot("moves", "The two models after each move, at the best pair of points.", figure)


def _boards(probes: pd.DataFrame) -> Plot:
    figure, panels = style.panels(1, 2, (4.6, 3.9), sharey=True)
    for axes, (model, rows) in zip(panels[0], probes.groupby("model", sort=False), strict=True):
        for colour, (target, part) in zip(
            style.COLOURS, rows.groupby("target", sort=False), strict=False
        ):
            for state, line in part.groupby("state", sort=False):
                label = f"{target.replace('_', '/')}, {state}"
                dashes = "-" if state == "trained" else ":"
                shared.by_point(axes, line, "accuracy", label=label, color=colour, linestyle=dashes)
            # Shuffling changes how common each class is, so every target has its own baseline.
            label = f"{target.replace('_', '/')}, majority"
            majority = part["majority"].mean()
            axes.axhline(majority, label=label, color=colour, linestyle="--", linewidth=0.8)
        axes.set(title=model, ylabel="accuracy")
    style.legend_below(figure, panels[0, 0], columns=3)
    return Plot("board_probes", "Probes of the current board; no position is in two folds.", figure)


def _pushes(table: pd.DataFrame) -> Plot:
    points = table["point"].unique()
    figure, panels = style.panels(2, len(points), (2.5, 2.5), sharey="row", sharex=True)
    start = table.drop_duplicates(["seed", "point", "action", "direction"])
    table = pd.concat([start.assign(size=0.0, after=start["before"]), table]).sort_values(
        "size", kind="stable"
    )
    for row, (action, rows) in zip(panels, table.groupby("action", sort=False), strict=True):
        for axes, point in zip(row, points, strict=True):
            for name, line in rows[rows["point"] == point].groupby("direction", sort=False):
                style.band(axes, line, "size", "after", label=name.replace("_", " ") + " direction")
            axes.set(title=point, xlabel="size of the push")
        row[0].set_ylabel(
            "P(play a free cell),\npushed to taken"
            if action == "fill"
            else "P(play a taken cell),\npushed to free"
        )
    style.legend_below(figure, panels[0, 0])
    return Plot(
        "interventions", "A push of size 1 is as long as a typical centred activation.", figure
    )


def _board_used(interventions: pd.DataFrame) -> Section:
    text = (
        "The text model's residual stream is pushed along the probe for “this cell is taken”, at "
        "the two tokens where it picks a row and a column. The controls are a random direction "
        "and another cell's probe, of the same length."
    )
    return Section("Is the board used?", [text], [_pushes(interventions)])


def _losses(found: Findings) -> pd.DataFrame:
    final = found["training"].query("step == step.max()")
    excess = final.assign(excess=final["eval_loss"] - found.results["optimum"])
    means = over_seeds(excess, ["model", "width"], "excess")
    shown = list(map(interval, means["mean"], means["low"], means["high"]))
    return means[["model", "width"]].assign(**{"final excess loss": shown})


def build(found: Findings) -> tuple[str, str, list[Section]]:
    verdicts = shared.with_intervals(found["verdict"], "gain", "trend")
    verdicts = verdicts.replace({"pair": _PAIRS, "metric": shared.METRIC_NAMES})
    first, widest = verdicts.iloc[0], max(found.config["widths"])
    lead = (
        f"{_ANSWERS[first['verdict']]} Calibrated {first['metric']} ({first['readout']} readout) "
        f"changes with training by {first['gain']} at width {widest}, and with each doubling of "
        f"width by {first['trend']}."
    )
    scales = found["calibration"].groupby(["pair", "readout", "metric"], sort=False)
    plots = [_scale(rows, *key) for key, rows in scales]
    truths = found["truth"].groupby(["readout", "metric"], sort=False)
    sections = [
        Section("The verdict", [_RULE], plots[:1], [verdicts]),
        Section("Scale and time, by other measures", (), plots[1:], [_losses(found)]),
        Section(
            "Towards what?",
            [
                f"From here on the networks have width {widest}. Scores against the facts are raw. "
                "A fact that takes few values, such as the length, has neighbours that tie and "
                "are chosen at random, so its kNN score cannot be high: read CKA for those."
            ],
            [facts_plot(rows, readout, metric, "truth") for (readout, metric), rows in truths],
        ),
        Section(
            "Move by move",
            [
                "The networks are read at the last token that writes a move. An encoding that "
                "interleaves moves, as a sheet of boards scanned by rows does, has shown parts of "
                "later ones by then. The shuffled control gives each position another's board; "
                "where cells are labelled mine and theirs, mine is the player who has just moved."
            ],
            [_moves(found["moves"]), _boards(found["probes"])],
        ),
        *found.section("interventions", _board_used),
        *found.notes(),
    ]
    world = found.results["world"]["title"]
    return f"Do the two {world} models converge, and to what?", lead, sections
