"""The report of the `encodings` study."""

import itertools
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prh_jax.reporting import shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Plot, Section
from prh_jax.studies.encodings import geometry
from prh_jax.studies.game_rules import rungs

_ANCHOR, _POSITIVE, _NEGATIVE = (x.name for x in (rungs.OneToken, rungs.Twin, rungs.Stranger))
_GLOSSES = {
    _ANCHOR: "the network itself",
    _POSITIVE: "control: the same tokens",
    "ciphered": "a new cipher at each move",
    "chained": "each move less the last",
    "row_column": "two tokens for each move",
    "text": "the moves as text",
    "board_scan": "pixels, board by board",
    "image": "pixels of a sheet of boards",
    _NEGATIVE: "control: another game",
}
_READOUTS = {
    "decision": "at the token that decides the move",
    "last": "at the last token of the move before",
    "mean": "averaged over the game",
}
_VERDICTS = {
    "converges": style.COLOURS[2],
    "inconclusive": style.GREY,
    "does not converge": style.COLOURS[1],
}
_STATES = {"untrained": style.GREY, "trained": style.COLOURS[0], "shuffled": style.COLOURS[4]}
_RULE = (
    f"Each network is compared with that of {_ANCHOR}, in which a move is one token. Both are read "
    "at the token where they decide the next move. The score is calibrated against a null that "
    "holds the game's length fixed, at a pair of points chosen on other games. The gain is the "
    "trained pair's score less the untrained pair's. The networks converge if its 95% interval "
    "over seeds lies above zero, and do not if it lies below. The rule was fixed in advance."
)


def _named(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the row label `rung`: the second model, or both if the first is not the anchor."""
    both = table["model_a"] + " with " + table["model_b"]
    return table.assign(rung=table["model_b"].where(table["model_a"] == _ANCHOR, both))


def _rows(
    names: Sequence[str], columns: int, width: float, **options: bool
) -> tuple[Figure, list[Axes]]:
    """Panels side by side, which share a y axis with a row for each encoding in `names`."""
    figure, panels = style.panels(
        1, columns, (width, 1.5 + 0.42 * len(names)), sharey=True, **options
    )
    labels = [f"{name}\n{_GLOSSES.get(name, '')}".strip() for name in names]
    panels[0, 0].set_yticks(range(len(names)), labels, fontsize=8)
    panels[0, 0].set_ylim(len(names) - 0.5, -0.5)
    for axes, row in itertools.product(panels[0], range(0, len(names), 2)):
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", linewidth=0)
    return figure, list(panels[0])


def _by_state(axes: Axes, rows: pd.DataFrame, state: str, value: str, names: list[str]) -> None:
    states = [x for x in _STATES if x in set(rows[state])]
    for i, each in enumerate(states):
        own = rows[rows[state] == each]
        places = own["rung"].map(names.index) + 0.25 * (i - (len(states) - 1) / 2)
        style.forest(axes, places, own[value], color=_STATES[each], label=each)


def _gains(axes: Axes, gains: pd.DataFrame, names: list[str]) -> None:
    for verdict, colour in _VERDICTS.items():
        own = gains[gains["verdict"] == verdict]
        style.forest(axes, own["rung"].map(names.index), own["gain"], color=colour, label=verdict)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlabel("gain: trained less untrained")


def _ladder(found: Findings, scores: pd.DataFrame, gains: pd.DataFrame, names: list[str]) -> Plot:
    figure, (levels, gain, loss) = _rows(names, 3, 3.5)
    ends = scores[scores["step"].isin([0, scores["step"].max()])]
    _by_state(levels, ends, "state_a", "calibrated", names)
    metric = shared.METRIC_NAMES[found.config["metrics"][0]]
    levels.set(title=f"Alignment with {_ANCHOR}", xlabel=f"calibrated {metric}")
    _gains(gain, gains[gains["readout"] == "decision"], names)
    gain.set_title("Did training bring them closer?")
    models = found["competence"][found["competence"]["model"].isin(names)]
    loss.plot(
        models["excess_loss"], models["model"].map(names.index), "ko", alpha=0.5, label="a seed"
    )
    loss.axvline(found.config["target_excess"], color="black", linestyle=":", label="target")
    loss.set(
        title="Was the game learnt?", xlabel="loss over the optimum (nats a game)", xlim=(0, None)
    )
    for axes in (levels, gain, loss):
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -1.25 / (len(names) + 1)), ncols=2)
    world = found.results["world"]["title"]
    figure.suptitle(f"Transformers on the same games of {world}, read where they decide a move")
    return Plot("headline", "Bars are 95% intervals over the seeds (dots).", figure)


def _readouts(gains: pd.DataFrame, names: list[str]) -> Plot:
    figure, panels = _rows(names, len(_READOUTS), 3.5, sharex=True)
    for axes, (readout, title) in zip(panels, _READOUTS.items(), strict=True):
        _gains(axes, gains[gains["readout"] == readout], names)
        axes.set_title(title)
    figure.suptitle(f"The gain in alignment with {_ANCHOR}, by where the networks are read")
    style.legend_below(figure, panels[0])
    return Plot("readouts", "Bars are 95% intervals over seeds.", figure)


def _along_training(scores: pd.DataFrame, names: list[str]) -> Plot:
    figure, panels = style.wrapped(len(names), (3.2, 2.3), columns=3)
    steps, metric = scores["step"].unique(), shared.METRIC_NAMES[scores["metric"].iloc[0]]
    for axes, name in zip(panels, names, strict=True):
        style.band(axes, scores[scores["rung"] == name], "step", "calibrated")
        axes.set_xscale("symlog", linthresh=steps[1], linscale=0.4)
        axes.set_xticks(steps, map(str, steps))
        axes.minorticks_off()
        axes.set(title=name, xlabel="step", ylabel=f"calibrated {metric}", ylim=(0, 1))
    figure.suptitle(f"Alignment with {_ANCHOR} along training")
    caption = "Bands are 95% intervals over seeds. A network that has reached the target rests."
    return Plot("training", caption, figure)


def _galleries(verdicts: pd.DataFrame) -> Section:
    verdicts = _named(verdicts)
    names = list(verdicts["rung"].unique())
    metrics = list(verdicts.groupby("metric", sort=False))
    figure, panels = _rows(names, len(metrics), 4.4)
    counts = sorted(verdicts["n"].unique())
    for axes, (metric, rows) in zip(panels, metrics, strict=True):
        for i, (count, colour) in enumerate(zip(counts, style.ramp(len(counts)), strict=True)):
            own = rows[rows["n"] == count]
            places = own["rung"].map(names.index) + 0.8 * ((i + 0.5) / len(counts) - 0.5)
            axes.hlines(places, own["gain_low"], own["gain_high"], color=colour, linewidth=1.2)
            axes.plot(
                own["gain"], places, "o", color=colour, markersize=3, label=f"{count:,} games"
            )
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(title=shared.METRIC_NAMES[metric], xlabel="gain: trained less untrained")
    figure.suptitle(f"The gain in alignment with {_ANCHOR}, by gallery size")
    style.legend_below(figure, panels[0], columns=3 * len(metrics))
    text = (
        "A kNN score is highest where about k games share each prediction, so a gain may rest on "
        "the number of games. The pair of layers is chosen again for each size, on as many others."
    )
    table = shared.with_intervals(verdicts, "gain")[["metric", "rung", "n", "gain", "verdict"]]
    plot = Plot("gallery_sizes", "Bars are 95% intervals over seeds.", figure)
    return Section("Gallery size", [text], [plot], [table.replace({"metric": shared.METRIC_NAMES})])


def _layers(layers: pd.DataFrame, names: list[str], whitened: bool) -> Plot:
    rows = layers[layers["whitened"] == whitened]
    keys = ["removed", "rung", "point_a", "seed_a"]
    excess = (rows["score"] - rows["chance"]).set_axis(rows.set_index(["state_a", *keys]).index)
    gains = (excess.xs("trained") - excess.xs("untrained")).rename("gain").reset_index()
    points, removed = list(rows["point_a"].unique()), list(rows["removed"].unique())
    figure, panels = _rows(names, len(removed), 2.7, sharex=True)
    for axes, what in zip(panels, removed, strict=True):
        for i, (point, colour) in enumerate(zip(points, style.ramp(len(points)), strict=True)):
            own = gains[(gains["removed"] == what) & (gains["point_a"] == point)]
            places = own["rung"].map(names.index) + 0.8 * ((i + 0.5) / len(points) - 0.5)
            style.forest(axes, places, own["gain"], color=colour, label=point, markersize=3)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(title=f"{what} taken out", xlabel="trained less untrained")
    metric = shared.METRIC_NAMES[rows["metric"].iloc[0]]
    figure.suptitle(f"The gain in {metric} with {_ANCHOR}, at each layer" + ", whitened" * whitened)
    style.legend_below(figure, panels[0])
    caption = (
        "The inputs are the tokens seen, the moves and the game's length; the outputs are the "
        "network's logits and probabilities. Bars are 95% intervals over seeds."
    )
    return Plot("layers" + "_whitened" * whitened, caption, figure)


def _use(use: pd.DataFrame, names: list[str], value: str, label: str, title: str) -> Plot:
    points = list(use["point"].unique())
    points = points[-1 :: -max(len(points) // 4, 1)][::-1]
    figure, panels = _rows(names, len(points), max(2.7, 6 / len(points)), sharex=True)
    for axes, point in zip(panels, points, strict=True):
        _by_state(axes, use[use["point"] == point], "source", value, names)
        axes.set(title=f"at {point}", xlabel=label, xlim=(0, 1.03))
    figure.suptitle(title)
    style.legend_below(figure, panels[0])
    caption = (
        "The source network is trained, untrained, or trained with its map fitted on shuffled "
        "games. Bars are 95% intervals over seeds."
    )
    return Plot(value.partition("_")[0], caption, figure)


def _lead(found: Findings, verdicts: pd.Series) -> str:
    if not geometry.controls_pass(verdicts[_POSITIVE], verdicts[_NEGATIVE]):
        advice = (
            "By this metric, training draws these networks together whatever they learn."
            if verdicts[_NEGATIVE] == "converges"
            else "Train for longer, or add seeds."
        )
        return (
            f"The rule fails its controls (the same tokens: {verdicts[_POSITIVE]}; another game: "
            f"{verdicts[_NEGATIVE]}), so this run supports no finding. {advice}"
        )
    ladder = verdicts[[x for x in found.config["ladder"] if x in verdicts]]
    verbs = dict(zip(_VERDICTS, ("converges", "is undecided", "does not converge"), strict=True))
    parts = [
        f"{verb} with {', '.join(ladder.index[ladder == verdict])}"
        for verdict, verb in verbs.items()
        if (ladder == verdict).any()
    ]
    pairs = "".join(f" {x}: {v}." for x, v in verdicts.items() if " with " in x)
    short = found["competence"].query("not reached")["model"].unique()
    return (
        f"Both controls come out as they must. The {_ANCHOR} network {'; it '.join(parts)}.{pairs} "
        f"Short of the target loss in some seed: {', '.join(short) or 'none'}. Intervals are 95%, "
        f"over {found.config['num_seeds']} seeds."
    )


def _verdict_table(verdict: pd.DataFrame) -> pd.DataFrame:
    shown = shared.with_intervals(verdict, "gain")[["metric", "readout", "rung", "gain", "verdict"]]
    return shown.replace({"metric": shared.METRIC_NAMES})


def build(found: Findings) -> tuple[str, str, list[Section]]:
    """The title, the finding in words, and the sections."""
    config = found.config
    verdict, scores, layers = (
        _named(found[name][found[name]["metric"] == config["metrics"][0]])
        for name in ("verdict", "calibration", "layers")
    )
    gains = _named(geometry.gains(scores)).merge(verdict[["rung", "readout", "verdict"]])
    scores = scores[scores["readout"] == "decision"]
    use = found["use"].rename(columns={"model": "rung"})
    names = list(scores["rung"].unique())
    sources = [name for name in names if name in set(use["rung"])]
    tests = [
        (
            "stitched_legal",
            "probability of a legal move",
            f"Stitching: {_ANCHOR}'s upper layers on each network's lower, through a linear map",
        ),
        (
            "patch_followed",
            "share of play that follows it",
            f"Patching: one activation from another game, through a linear map, into {_ANCHOR}",
        ),
    ]
    sections = [
        Section(
            "The ladder",
            [_RULE],
            [_ladder(found, scores, gains, names), _readouts(gains, names)],
            [_verdict_table(_named(found["verdict"]))],
        ),
        *found.section("gallery_verdict", _galleries),
        Section("Along training", [], [_along_training(scores, names)], [found["competence"]]),
        Section("What is left", figures=[_layers(layers, names, x) for x in (False, True)]),
        Section(
            "Can one network use another's activations?",
            ["A patch scores 0 if it is ignored, 0.5 if it says nothing, and 1 if it is followed."],
            [_use(use, [_ANCHOR, *sources], *test) for test in tests],
        ),
        *found.notes(),
    ]
    decided = verdict[verdict["readout"] == "decision"].set_index("rung")["verdict"]
    return "When do networks converge? A ladder of encodings", _lead(found, decided), sections
