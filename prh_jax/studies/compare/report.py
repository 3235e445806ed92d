"""The report of a comparison between two feature files."""

import pandas as pd
from matplotlib.patches import Rectangle

from prh_jax.reporting import explained, labels, maps, shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Plot, Section, interval, number

# For each score in `probes.csv`: its figure's name, y label and caption.
_PROBES = {
    "accuracy": (
        "probes",
        "accuracy",
        "Cross-validated accuracy of a linear SVM; dotted, of the majority class.",
    ),
    "r2": (
        "continuous_probes",
        "R²",
        "Cross-validated R² of a ridge probe; dotted, of always guessing the mean.",
    ),
}


def _lead(found: Findings, best: pd.Series, alpha: float) -> str:
    name = shared.METRIC_NAMES[best["metric"]]
    if pd.isna(best["score"]):
        return f"{name} is undefined for every pair of layers; see the notes."
    verdict = "more alike than chance" if best["p_value"] <= alpha else "no more alike than chance"
    first_layers = [
        f" {best[f'point_{side}']} is the first layer of {best[f'model_{side}']}, which in most "
        "networks is just the embeddings."
        for side, names in zip("ab", _layer_names(found), strict=True)
        if best["p_value"] <= alpha and len(names) > 1 and best[f"point_{side}"] == "layer0"
    ]
    return (
        f"On {best['n']:,} rows the two are {verdict}. The best {name} is "
        f"{interval(best['score'], best['low'], best['high'])}, between {best['point_a']} of "
        f"{best['model_a']} and {best['point_b']} of {best['model_b']}. The best pair would score "
        f"{number(best['chance'])} by chance (p = {number(best['p_value'])}), so the calibrated "
        f"score is {number(best['calibrated'])}.{''.join(first_layers)}"
    )


def _file_labels(best: pd.Series) -> dict[str, str]:
    """Each file's label in the figures. A shortened name gains the prefix "a: " or "b: "."""
    given = {side: best[f"model_{side}"] for side in "ab"}
    bare = [str(name).removeprefix(f"{side}: ") for side, name in given.items()]
    return {
        name: label if label == name else f"{side}: {label}"
        for (side, name), label in zip(given.items(), labels.legible(bare, 34), strict=True)
    }


def _layer_names(found: Findings) -> list[list[str]]:
    return [list(found["alignment"][f"point_{side}"].unique()) for side in "ab"]


def _full_names(names: dict[str, list[str]]) -> list[pd.DataFrame]:
    """A table of the names that the figures do not give in full, if there are any."""
    rows = [
        (owner, label, name)
        for owner, given in names.items()
        for name, label in zip(map(str, given), labels.legible(given), strict=True)
        if label != name
    ]
    return [pd.DataFrame(rows, columns=["of", "in the figures", "full name"])] if rows else []


def _grids(found: Findings, files: dict[str, str]) -> Plot:
    calibration = found["calibration"]
    (height, left), (width, below) = map(style.tick_room, _layer_names(found))
    size = (max(width, 3.2) + left + 1.4, max(height, 3.0) + below + 0.8)
    # The page shrinks a wide figure, and two wide panels would leave their ticks too small to read.
    figure, panels = style.wrapped(len(calibration), size, columns=2 if size[0] < 5.4 else 1)
    for axes, best in zip(panels, calibration.itertuples(), strict=True):
        rows = found["alignment"][found["alignment"]["metric"] == best.metric]
        scores = shared.matrix(shared.above_chance(rows), "point_a", "point_b", "score")
        style.heatmap(axes, scores, f"{shared.METRIC_NAMES[best.metric]} above chance")
        corner = (
            scores.columns.get_loc(best.point_b) - 0.5,
            scores.index.get_loc(best.point_a) - 0.5,
        )
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="red", linewidth=1.5))
        axes.set(xlabel=files[best.model_b], ylabel=files[best.model_a])
    caption = "Every pair of layers, less its own chance level. The best is outlined; grey is "
    return Plot("layer_grid", f"{caption}undefined.", figure)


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


def _probes(found: Findings, files: dict[str, str], score: str) -> Plot:
    """One `score` by layer: "accuracy" for targets that are classes, or "r2" for quantities."""
    every = found["probes"]["target"].unique()
    names = dict(zip(every, labels.legible(every), strict=True))
    probes = found["probes"].dropna(subset=score)
    targets = probes["target"].unique()
    name, title, caption = _PROBES[score]
    along, below = map(max, zip(*map(style.tick_room, _layer_names(found)), strict=True))
    legend = 0.18 * -(-len(targets) // 3)
    figure, panels = style.panels(1, 2, (max(along + 0.4, 4.6), 3 + below + legend), sharey=True)
    for axes, (model, rows) in zip(panels[0], probes.groupby("model", sort=False), strict=True):
        for i, (target, part) in enumerate(rows.groupby("target", sort=False)):
            colour = style.COLOURS[i % len(style.COLOURS)]
            shared.by_point(axes, part, score, label=f"target: {names[target]}", color=colour)
            guess = part["majority"].mean() if score == "accuracy" else 0
            axes.axhline(guess, color=colour, linestyle=":")
        axes.set(title=files[model], ylabel=title)
    style.legend_below(figure, panels[0, 0], columns=3)
    if probes["folds"].iloc[0] == "grouped":
        caption += " Each fold holds out whole groups, or whole blocks."
    return Plot(name, caption, figure)


def build(found: Findings) -> tuple[str, str, list[Section]]:
    calibration, analysis = found["calibration"], found.config["analysis"]
    best = calibration.iloc[0]
    method = shared.best_pair_method(best["null"], analysis)
    method += f" Preprocessing: {found.config['preprocess']}."
    caution = (
        "Beating chance is a low bar: two networks that see the same inputs pass it untrained. "
        "Before crediting training, compare untrained copies and the raw inputs in the same way."
    )
    files, probes = _file_labels(best), []
    layers = dict(zip(files.values(), _layer_names(found), strict=True))
    if "probes" in found.tables:
        targets = {"labels": list(found["probes"]["target"].unique())}
        filled = found["probes"].dropna(axis="columns", how="all")
        plots = [_probes(found, files, score) for score in _PROBES if score in filled]
        probes = [Section("Probes", (), plots, _full_names(targets))]
    sections = [
        *found.notes(),
        Section(
            "The best pair",
            [method, shared.READING_SCORES, caution],
            [_nulls(found)],
            [shared.calibration_table(calibration, ["metric", "point_a", "point_b"])],
        ),
        *explained.sections(found),
        Section("Every pair of layers", (), [_grids(found, files)], _full_names(layers)),
        shared.gallery_section(_gallery(found["gallery_sizes"], best)),
        *probes,
        *found.section("maps", maps.section),
        shared.ties(found["diagnostics"], found.config, ["model"]),
    ]
    title = f"{best['model_a']} against {best['model_b']}"
    lead = [_lead(found, best, analysis["alpha"]), *explained.carried(found)]
    return title, " ".join(lead), sections
