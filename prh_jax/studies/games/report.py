"""The report of the study of two encodings, for any world."""

import textwrap

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from prh_jax.reporting import shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Plot, Section
from prh_jax.studies.game_models import stored_world
from prh_jax.studies.game_models.figures import facts_plot

_READING_NULLS = (
    "In the table, the null “length” swaps only games of one length. The null “rows” swaps any "
    "games, so it credits two networks for counting the moves, which untrained ones do too."
)
# Larger boards are shown in the heat map of cells alone.
_MOST_DRAWN_CELLS = 100


def _kind(calibration: pd.DataFrame) -> pd.Series:
    """Labels each row "trained", "untrained" or "raw inputs"."""
    return calibration["state_a"].where(calibration["point_a"] != "input", "raw inputs")


def _undertrained(found: Findings) -> str:
    """A warning if a model's loss is over 1.5 times the least possible, and otherwise ""."""
    optimum = found.results["optimum"]
    losses = found["competence"].groupby("model", sort=False)["eval_loss"].mean()
    # A world that does not know its optimum gives 0.
    far = [f"{name} {loss:.1f}" for name, loss in losses.items() if 0 < 1.5 * optimum < loss]
    return bool(far) * (
        f"The game has not been learnt (held-out loss: {', '.join(far)}; optimum {optimum:.1f}), "
        "so raise train.steps before you rely on what follows. "
    )


def _by_readout(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The scores whose null holds the game's length fixed."""
    return dict(list(rows[rows["null"] == "length"].groupby("readout", sort=False)))


def _effects(rows: pd.DataFrame) -> dict[str, str]:
    """What training did to the first metric and to CKA, by a phrase that gives the two scores."""
    effects = {}
    for metric in dict.fromkeys([rows["metric"].iloc[0], *{"cka"} & {*rows["metric"]}]):
        own = shared.above_chance(rows[rows["metric"] == metric])
        gain = shared.estimate(own[_kind(own) == "trained"], "gain", "gain_low", "gain_high")
        before, after = own.groupby(_kind(own))["score"].mean()[["untrained", "trained"]]
        phrase = f"{shared.METRIC_NAMES[metric]} (from {before:.2f} to {after:.2f} above chance)"
        effects[phrase] = shared.direction(*gain[1:])
    return effects


def _lead(found: Findings, both: str, title: str, by_readout: dict[str, pd.DataFrame]) -> str:
    """The answer, and then a sentence for each way of reading the models."""
    effects = {readout: _effects(rows) for readout, rows in by_readout.items()}
    verbs = {verb for each in effects.values() for verb in each.values()}
    answer = "does not bring them clearly closer"
    if "raised" in verbs:
        answer = "brings them closer" + " by some measures only" * (len(verbs) > 1)
    legal = found["competence"].groupby("model", sort=False)["legal_share"].mean()
    sentences = [
        f"Trained on {title}, the {both} transformers play {legal.iloc[0]:.0%} and "
        f"{legal.iloc[1]:.0%} of their games legally, and training {answer}."
    ]
    for readout, each in effects.items():
        changes = ", and ".join(f"{verb} {phrase}" for phrase, verb in each.items())
        where = _where(readout, found)
        sentences.append(f"{where[0].upper()}{where[1:]}, it {changes}.")
    return " ".join(sentences)


def _where(readout: str, found: Findings) -> str:
    if readout == "decision":
        return f"at the token that decides move {found.config['move'] + 1}"
    return "averaged over the game" if readout == "mean" else "at the token of the last move"


def _bars(axes: Axes, rows: pd.DataFrame) -> None:
    for x, (kind, part) in enumerate(rows.groupby(_kind(rows), sort=False)):
        excess, low, high = shared.estimate(part, "score", "low", "high")
        axes.bar(kind, excess, color=(*style.COLOURS[:2], style.GREY)[x], width=0.7)
        axes.vlines(x, low, high, color="black")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)


def _headline(found: Findings, by_readout: dict[str, pd.DataFrame], both: str) -> Plot:
    """Bars of score less chance. Raw CKA is near 1 for any two networks that count the moves."""
    first, count = next(iter(by_readout)), len(found.config["metrics"])
    figure, panels = style.panels(len(by_readout), count, (max(2.4, 4.8 / count), 2.3), sharey=True)
    for row, (readout, rows) in zip(panels, by_readout.items(), strict=True):
        metrics = shared.above_chance(rows).groupby("metric", sort=False)
        for axes, (metric, own) in zip(row, metrics, strict=True):
            _bars(axes, own)
            axes.set(title=shared.METRIC_NAMES[metric])
        row[0].set_ylabel(textwrap.fill(f"score beyond game length, {_where(readout, found)}", 27))
    whiskers = (
        "95% intervals over seeds"
        if found["calibration"]["seed_a"].nunique() > 1
        else "the score's 95% interval over games, for one seed, less that chance level"
    )
    caption = (
        f"The {both} models. Each bar is the score less its chance level when only games of one "
        "length are swapped, so two networks that merely count the moves get 0. Each pair of "
        "points was chosen on one half of the held-out games and scored on the other. Whiskers "
        f"are {whiskers}."
    )
    return Plot(f"headline_{first}", caption, figure)


def _games(found: Findings) -> Plot:
    games, pictures = found["games"], stored_world.pictures(found)
    figure, panels = style.panels(2, len(games), (2.0, 1.9))
    shades = matplotlib.colormaps["gray"].with_extremes(bad=style.COLOURS[1])
    for row, name in zip(panels, games, strict=True):
        for game, axes in enumerate(row):
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible((name, game) in pictures)
            if (name, game) in pictures:
                axes.imshow(pictures[name, game], cmap=shades, vmin=0, vmax=1)
            else:
                lines = textwrap.fill(str(games[name][game]), 24, max_lines=12, placeholder=" …")
                axes.text(0.04, 0.5, lines, family="monospace", fontsize=8, va="center")
        row[0].set_ylabel(name)
    caption = (
        "Held-out games, from the shortest to the longest, in both encodings. Any orange lines "
        "divide a picture for the reader, and are not among its tokens."
    )
    return Plot("games", caption, figure)


def _loss(found: Findings) -> Plot:
    plot = shared.loss_curves(found["training"], ["model"], "nats per game")
    for axes in plot.figure.axes:
        axes.axhline(found.results["optimum"], color="black", linestyle="--", label="optimum")
        axes.legend()
    return plot


def _accuracy(probes: pd.DataFrame, suffix: str) -> Plot:
    figure, panels = style.panels(1, 2, (4.6, 3.8), sharey=True)
    for axes, (model, rows) in zip(panels[0], probes.groupby("model", sort=False), strict=True):
        for state, part in rows.groupby("state", sort=False):
            shared.by_point(axes, part, "accuracy", label=state)
        axes.axhline(rows["majority"].mean(), color=style.GREY, linestyle=":", label="majority")
        axes.set(title=model, ylabel="accuracy")
    style.legend_below(figure, panels[0, 0])
    return Plot(f"probes_{suffix}", "Accuracy at each point, averaged over the cells.", figure)


def _with_majority(rows: pd.DataFrame) -> pd.DataFrame:
    """Prepends a baseline point, whose accuracy is that of guessing each cell's commonest value."""
    return pd.concat([rows.assign(point="majority class", accuracy=rows["majority"]), rows])


def _cells(trained: pd.DataFrame, suffix: str) -> Plot:
    figure, panels = style.panels(1, 2, (4.6, 3.4))
    for axes, (model, rows) in zip(panels[0], trained.groupby("model", sort=False), strict=True):
        style.heatmap(axes, shared.matrix(_with_majority(rows), "cell", "point", "accuracy"), model)
        axes.set_ylabel("cell, counted by rows")
    return Plot(f"cells_{suffix}", "Accuracy for each cell, in the trained networks.", figure)


def _boards(rows: pd.DataFrame, model: str, suffix: str, shape: list[int]) -> Plot:
    accuracy = shared.matrix(_with_majority(rows), "point", "cell", "accuracy")
    wide, high = shape[-1], accuracy.shape[1] // shape[-1]
    size = (max(1.5, 0.33 * wide), max(1.5 if high > 1 else 0.8, 0.3 * high + 0.2))
    figure, panels = style.wrapped(len(accuracy), size, columns=max(1, min(6, int(10 / size[0]))))
    # The darkest ends of the colour map are left unused, since the numbers would not show on them.
    reach = max(0.2, 1.6 * accuracy.sub(accuracy.mean(axis=1), axis=0).abs().max(axis=None))
    for axes, (point, cells) in zip(panels, accuracy.iterrows(), strict=True):
        board = cells.to_numpy().reshape(high, wide)
        axes.imshow(board - np.nanmean(board), cmap="RdBu", vmin=-reach, vmax=reach)
        for (row, column), value in np.ndenumerate(board):
            shown = "–" if np.isnan(value) else f"{value:.2f}"
            axes.text(column, row, shown, ha="center", va="center", fontsize=7)
        axes.set_title(point, fontsize=7)
        axes.axis("off")
    caption = (
        f"The trained {model} model's accuracy: blue above the point's mean, red below. A cell is "
        "decoded only as far as it beats the first panel, which always guesses its commonest value."
    )
    return Plot(f"boards_{model}_{suffix}", caption, figure)


def _probes(
    probes: pd.DataFrame, readout: str, folds: str, count: int, shape: list[int]
) -> Section:
    title = f"Probes of the final board: {readout} readout, {folds} folds"
    constant = probes.loc[probes["accuracy"].isna(), "cell"].nunique()
    if constant == probes["cell"].nunique():
        return Section(title, ["Every game ends on the same board, so there is nothing to probe."])
    suffix, trained = f"{readout}_{folds}", probes[probes["state"] == "trained"]
    grouping = ", with no final board in two folds" if folds == "grouped" else ""
    boards = [
        _boards(rows, model, suffix, shape)
        for model, rows in trained.groupby("model", sort=False)
        if np.prod(shape) <= _MOST_DRAWN_CELLS
    ]
    text = f"A linear SVM for each cell, cross-validated on {count:,} held-out games{grouping}."
    if constant:
        text += f" {constant} cell(s) end the same in every game, and are left out."
    return Section(title, [text], [_accuracy(probes, suffix), _cells(trained, suffix), *boards])


def _grid(rows: pd.DataFrame, metric: str, readout: str) -> Plot:
    figure, panels = style.panels(1, 2, (4.9, 4.3))
    name = shared.METRIC_NAMES[metric]
    for axes, (state, part) in zip(panels[0], rows.groupby("state_a", sort=False), strict=True):
        scores = shared.matrix(part, "point_a", "point_b", "score")
        style.heatmap(axes, scores, f"{name}, {state}", vmin=0, vmax=rows["score"].max())
        axes.set(xlabel=part["model_b"].iloc[0], ylabel=part["model_a"].iloc[0])
    caption = f"{name} for every pair of points ({readout} readout). Length is not held fixed."
    return Plot(f"alignment_{metric}_{readout}", caption, figure)


def _models(found: Findings) -> Section:
    optimum, listed = found.results["optimum"], found.results["world"]["num_games"]
    competence = found["competence"].assign(excess=found["competence"]["eval_loss"] - optimum)
    games = (
        f"all {listed:,} games"
        if listed
        else "the world's games, as estimated on the held-out games that measure the models"
    )
    text = (
        f"The optimum, {optimum:.4f} nats per game, is the least expected loss over {games}. It "
        "holds for any encoding that tells all games apart; a sample can dip under it. The legal "
        f"share is that of {found.config['num_samples']} sampled sequences which encode a whole "
        "game exactly."
    )
    names = {"eval_loss": "held-out loss", "legal_share": "legal share"}
    plots = [_games(found), _loss(found)]
    return Section(
        "The games and the two models", [text], plots, [competence.rename(columns=names)]
    )


def _legal_moves(table: pd.DataFrame) -> Section:
    text = [
        f"At a random turn of each of {table['n'].iloc[0]} held-out games, this is the probability "
        "that the tokens which a model writes next are exactly those of a legal move. A player who "
        "wrote every move well, but drew it from all the world's moves without looking at the "
        f"board, would score {table['random_move'].mean():.3f}."
    ]
    if table["legal_probability"].isna().any():
        text.append("It is not measured in an encoding where later moves overwrite earlier ones.")
    shown = table.pivot(index=["model", "seed"], columns="state", values="legal_probability")
    shown = shown.reindex(table["model"].unique(), level="model").rename_axis(columns=None)
    return Section("Do the models choose legal moves?", text, tables=[shown.reset_index()])


def _facts(table: pd.DataFrame) -> Section:
    text = "Raw CKA between each point and each fact. What training adds is the change from below."
    readouts = table.groupby("readout", sort=False)
    plots = [facts_plot(rows, readout, "cka") for readout, rows in readouts]
    return Section("Facts of the game", [text], plots)


def build(found: Findings) -> tuple[str, str, list[Section]]:
    """The title, the finding in words, and the sections."""
    calibration, world = found["calibration"], found.results["world"]
    (a, b), count = world["encodings"], found.config["num_games"]
    both = f"{a} and {b}"
    keys = ["readout", "null", "metric", "pair", "seed_a", "point_a", "point_b"]
    every = pd.concat([calibration, found.tables.get("decision")], ignore_index=True)
    by_readout = _by_readout(every)
    seeds = calibration.drop_duplicates("seed_a")
    length_first = every.sort_values("null", key=lambda x: x != "length", kind="stable")
    listed = shared.calibration_table(length_first.assign(pair=_kind(length_first)), keys)
    names = {"seed a": "seed", "point a": f"{a} point", "point b": f"{b} point"}
    grids = found["alignment"].groupby(["readout", "metric"], sort=False)
    sections = [
        Section(
            "Alignment against its baselines",
            [shared.scope(seeds, "games")],
            [_headline(found, by_readout, both)],
        ),
        Section(
            "The scores",
            [shared.READING_SCORES, shared.READING_GAIN, _READING_NULLS],
            tables=[listed.rename(columns=names)],
        ),
        _models(found),
        *found.section("legal_moves", _legal_moves),
        *(
            _probes(rows, readout, folds, count, world["board_shape"])
            for (readout, folds), rows in found["probes"].groupby(["readout", "folds"], sort=False)
        ),
        *found.section("facts", _facts),
        Section("Every pair of points", (), [_grid(rows, m, r) for (r, m), rows in grids]),
        shared.ties(found["diagnostics"], found.config, ["readout", "model", "state"]),
        *found.notes(),
    ]
    title = f"{world['title']}: do {both} lead to one representation?"
    return title, _undertrained(found) + _lead(found, both, world["title"], by_readout), sections
