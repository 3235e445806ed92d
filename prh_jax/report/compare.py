"""The report of a comparison between two feature files."""

import pandas as pd
from matplotlib.patches import Rectangle

from prh_jax.report import shared, style
from prh_jax.report.findings import Findings
from prh_jax.report.page import Plot, Section, interval, number

_NULLS = {
    "rows": "permutes b's rows",
    "groups": "permutes b's rows within each group",
    "blocks": "swaps b's blocks whole",
    "groups+blocks": "swaps b's blocks whole, within each group",
}


def _lead(best: pd.Series, alpha: float) -> str:
    name = shared.METRIC_NAMES[best["metric"]]
    if pd.isna(best["score"]):
        return f"{name} is undefined for every pair of layers; see the notes."
    verdict = "more alike than chance" if best["p_value"] <= alpha else "no more alike than chance"
    return (
        f"On {best['n']:,} rows the two are {verdict}. The best {name} is "
        f"{interval(best['score'], best['low'], best['high'])}, between {best['point_a']} of "
        f"{best['model_a']} and {best['point_b']} of {best['model_b']}. The best pair would score "
        f"{number(best['chance'])} by chance (p = {number(best['p_value'])}), so the calibrated "
        f"score is {number(best['calibrated'])}."
    )


def _grids(found: Findings) -> Plot:
    calibration = found["calibration"]
    figure, panels = style.wrapped(len(calibration), (4.9, 4.0))
    for axes, best in zip(panels, calibration.itertuples(), strict=True):
        rows = found["alignment"][found["alignment"]["metric"] == best.metric]
        scores = shared.matrix(rows, "point_a", "point_b", "score")
        style.heatmap(axes, scores, shared.METRIC_NAMES[best.metric])
        corner = (
            scores.columns.get_loc(best.point_b) - 0.5,
            scores.index.get_loc(best.point_a) - 0.5,
        )
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="red", linewidth=1.5))
        axes.set(xlabel=best.model_b, ylabel=best.model_a)
    return Plot(
        "layer_grid", "Every pair of layers. The best is outlined; grey is undefined.", figure
    )


def _nulls(found: Findings) -> Plot:
    calibration = found["calibration"]
    figure, panels = style.panels(1, 1, (7, 1.2 + 0.45 * len(calibration)))
    axes, names = panels[0, 0], calibration["metric"].map(shared.METRIC_NAMES)
    null = found["null"]
    axes.plot(
        null["score"],
        null["metric"].map(shared.METRIC_NAMES),
        "|",
        color=style.GREY,
        alpha=0.4,
        markersize=12,
        label="permutations",
    )
    axes.hlines(names, calibration["low"], calibration["high"], color=style.COLOURS[0])
    axes.plot(calibration["score"], names, "o", label="observed, with its 95% interval")
    axes.set(xlabel="score of the best pair", ylim=(len(names) - 0.5, -0.5))
    style.legend_below(figure, axes)
    return Plot(
        "calibration", "The best pair's score beside the best pair of every permuted grid.", figure
    )


def _gallery(sizes: pd.DataFrame, best: pd.Series) -> Plot:
    figure, panels = style.panels(1, 1, (5.5, 3.4))
    axes = panels[0, 0]
    for colour, (rule, rows) in zip(style.COLOURS, sizes.groupby("rule", sort=False), strict=False):
        label = f"k = {rows['k'].iloc[0]}" if rule == "fixed" else "k = n / 100"
        axes.plot(rows["n"], rows["score"], "o-", color=colour, label=label)
        axes.plot(rows["n"], rows["chance"], ":", color=colour, label=f"chance, {label}")
    style.log_ticks(axes, sizes["n"].unique())
    axes.set(xlabel="gallery size n", ylabel="mutual kNN", ylim=(0, None))
    style.legend_below(figure, axes, columns=2)
    caption = (
        f"Mutual kNN between {best['point_a']} and {best['point_b']} on nested random subsets."
    )
    return Plot("gallery_sizes", caption, figure)


def _probes(probes: pd.DataFrame) -> Plot:
    figure, panels = style.panels(1, 2, (4.6, 3.6), sharey=True)
    for axes, (model, rows) in zip(panels[0], probes.groupby("model", sort=False), strict=True):
        for i, (target, part) in enumerate(rows.groupby("target", sort=False)):
            colour = style.COLOURS[i % len(style.COLOURS)]
            shared.by_point(axes, part, "accuracy", label=f"target: {target}", color=colour)
            axes.axhline(part["majority"].mean(), color=colour, linestyle=":")
        axes.set(title=model, ylabel="accuracy")
    style.legend_below(figure, panels[0, 0])
    return Plot(
        "probes", "Cross-validated accuracy of a linear SVM; dotted, of the majority class.", figure
    )


def build(found: Findings) -> tuple[str, str, list[Section]]:
    calibration, analysis = found["calibration"], found.config["analysis"]
    best = calibration.iloc[0]
    method = (
        f"The statistic is the maximum over all pairs of layers. Its null {_NULLS[best['null']]} "
        f"{analysis['permutations']} times and takes the maximum each time, so searching many "
        f"layers earns nothing. kNN metrics use k = {analysis['k']} and {analysis['similarity']} "
        f"similarity on {'centred' if analysis['center'] else 'uncentred'} features; "
        f"preprocessing: {found.config['preprocess']}. An interval is that of the chosen pair, as "
        "if it had been fixed in advance."
    )
    caution = (
        "Beating chance is a low bar: two networks that see the same inputs pass it untrained. "
        "Before crediting training, compare untrained copies and the raw inputs in the same way."
    )
    sections = [
        *found.notes(),
        Section(
            "The best pair",
            [method, shared.READING_SCORES, caution],
            [_nulls(found)],
            [shared.calibration_table(calibration, ["metric", "point_a", "point_b"])],
        ),
        Section("Every pair of layers", (), [_grids(found)]),
        Section(
            "Gallery size",
            ["With k fixed, a larger gallery asks a finer question, so state n with every score."],
            [_gallery(found["gallery_sizes"], best)],
        ),
        *([Section("Probes", (), [_probes(found["probes"])])] if "probes" in found.tables else []),
        shared.ties(found["diagnostics"], found.config, ["model"]),
    ]
    return f"{best['model_a']} against {best['model_b']}", _lead(best, analysis["alpha"]), sections
