"""The report of the `video_worlds` study."""

import io

import numpy as np
import pandas as pd

from prh_jax.reporting import shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Plot, Section
from prh_jax.reporting.shared import GALLERIES
from prh_jax.studies.video_worlds.scenes import SCENES

_STOPS = {"plateau": "each at its plateau", "equal_steps": "all at equal steps"}
_SHOWN_FRAMES = (0, 1, 2, 4, 8, 19)
_RULE = (
    "A seed's slope is the least-squares slope of the score against log2 Δt. Alignment rises in a "
    "world if the 95% interval over seeds lies above zero, and falls if it lies below. A change to "
    "a world reverses the trend if it turns a fall into a rise. The rule was fixed in advance."
)


def _label(world: str) -> str:
    return f"{world}\n{SCENES[world].change}"


def _trends_in_words(rows: pd.DataFrame) -> str:
    """One gallery's trends, from its rows of `trends.csv` by world."""
    verbs = {"falls": "falls", "rises": "rises", "inconclusive": "has no clear trend"}
    parts = [f"{verbs[x]} in {', '.join(part.index)}" for x, part in rows.groupby("trend")]
    turned = rows[(rows["trend"] == "rises") & (rows["parent"].map(rows["trend"]) == "falls")]
    return (
        f"With neighbours from {GALLERIES[rows['gallery'].iloc[0]]}, it {'; it '.join(parts)}: the "
        f"trend is reversed in {', '.join(turned.index) or 'no world'}."
    )


def _lead(found: Findings, trends: pd.DataFrame) -> str:
    galleries = trends[trends["stop"] == "plateau"].set_index("world").groupby("gallery")
    sentences = [_trends_in_words(rows) for _, rows in galleries][::-1]
    reached = found["plateaus"]["reached"]
    return (
        f"How does {shared.METRIC_NAMES[trends['metric'].iloc[0]]} between the autoencoder and the "
        f"contrastive encoder change as Δt grows? {' '.join(sentences)} {reached.sum()} of "
        f"{len(reached)} encoders reached their plateau. Intervals are 95%, over "
        f"{found.config['num_seeds']} seeds."
    )


def _slopes(trends: pd.DataFrame, by_seed: pd.DataFrame) -> Plot:
    worlds, galleries = list(trends["world"].unique()), trends["gallery"].unique()[::-1]
    size = (4.6, 1.3 + 0.5 * len(worlds))
    figure, panels = style.panels(1, len(galleries), size, sharex=True, sharey=True)
    name = shared.METRIC_NAMES[trends["metric"].iloc[0]]
    for axes, gallery in zip(panels[0], galleries, strict=True):
        for i, (stop, label) in enumerate(_STOPS.items()):
            rows = by_seed[(by_seed["gallery"] == gallery) & (by_seed["stop"] == stop)]
            places = rows["world"].map(worlds.index) + 0.3 * (i - 0.5)
            style.forest(axes, places, rows["slope"], color=style.COLOURS[i], label=label)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(title=f"Neighbours from {GALLERIES[gallery]}")
        axes.set_xlabel(f"change in {name} for each doubling of Δt")
    panels[0, 0].set_yticks(range(len(worlds)), map(_label, worlds))
    panels[0, 0].invert_yaxis()
    figure.suptitle("Does a longer window Δt bring a contrastive encoder nearer to an autoencoder?")
    style.legend_below(figure, panels[0, 0])
    caption = "Left of zero, alignment falls with Δt. Bars are 95% intervals over the seeds (dots)."
    return Plot("headline", caption, figure)


def _curves(rows: pd.DataFrame, gallery: str) -> Plot:
    groups = list(rows.groupby("world", sort=False))
    figure, panels = style.wrapped(len(groups), (max(3.3, 8 / len(groups)), 2.7), columns=3)
    name = shared.METRIC_NAMES[rows["metric"].iloc[0]]
    for axes, (world, part) in zip(panels, groups, strict=True):
        curves, levels = part.dropna(subset="dt"), part[part["dt"].isna()]
        for stop, label in _STOPS.items():
            style.band(axes, curves[curves["stop"] == stop], "dt", "score", label=label)
        controls = {"plateau": "autoencoder with pixels", "untrained": "both untrained"}
        for colour, (stop, label) in zip(style.COLOURS[2:], controls.items(), strict=False):
            level = levels[levels["stop"] == stop]["score"].mean()
            axes.axhline(level, linestyle="--", linewidth=1.2, color=colour, label=label)
        chance = curves[curves["stop"] == "plateau"].groupby("dt")["chance"].mean()
        axes.plot(chance, ":", color="black", label="chance (clips swapped)")
        style.log_ticks(axes, curves["dt"].unique())
        axes.set(title=_label(world), xlabel="Δt (frames)", ylabel=name)
        axes.set_ylim(0, 1.05 * rows["score"].max())
    figure.suptitle(f"Autoencoder with contrastive encoder, neighbours from {GALLERIES[gallery]}")
    style.legend_below(figure, panels[0], columns=2 * len(panels[:3]))
    caption = (
        "Bands are 95% intervals over seeds. Swapping whole clips on one side gives chance, which "
        "is high where both encoders find their neighbours in a frame's own clip."
    )
    return Plot(f"curves_{gallery}", caption, figure)


def _encoders(rows: pd.DataFrame) -> pd.Series:
    return rows["model"] + rows["dt"].map(lambda dt: "" if np.isnan(dt) else f", Δt = {dt:g}")


def _kept(probes: pd.DataFrame) -> Plot:
    probes = probes.assign(
        encoder=_encoders(probes).where(probes["state"] == "trained", "untrained")
    )
    encoders, facts = list(probes["encoder"].unique()), list(probes.groupby("fact", sort=False))
    worlds = list(probes["world"].unique())
    colours = [style.COLOURS[1], *style.ramp(len(encoders) - 2), style.GREY]
    size = (2.3, 1.2 + 0.14 * len(encoders) * len(worlds))
    figure, panels = style.panels(1, len(facts), size, sharex=True, sharey=True)
    for axes, (fact, rows) in zip(panels[0], facts, strict=True):
        for i, (encoder, colour) in enumerate(zip(encoders, colours, strict=True)):
            own = rows[rows["encoder"] == encoder]
            places = own["world"].map(worlds.index) + 0.7 * (i / (len(encoders) - 1) - 0.5)
            style.forest(axes, places, own["r2"], color=colour, label=encoder)
        axes.set(title=fact, xlabel="held-out R²", xlim=(-0.1, 1.05))
        axes.hlines(np.arange(1, len(worlds)) - 0.5, -1, 2, color="#dddddd", linewidth=0.6)
    panels[0, 0].set_yticks(range(len(worlds)), worlds)
    panels[0, 0].invert_yaxis()
    figure.suptitle("What a linear map can read from each encoder")
    style.legend_below(figure, panels[0, 0], columns=5)
    caption = (
        "Bars are 95% intervals over seeds. One frame holds no motion, so velocity is read from "
        "the change in the latent between two frames."
    )
    return Plot("probes", caption, figure)


def _losses(training: pd.DataFrame, plateaus: pd.DataFrame) -> Plot:
    rows = training[training["step"] > 0].merge(plateaus[["model", "world", "dt", "seed", "guess"]])
    rows = rows.assign(encoder=_encoders(rows), share=rows["eval_loss"] / rows["guess"])
    groups, encoders = list(rows.groupby("world", sort=False)), list(rows["encoder"].unique())
    colours = dict(zip(encoders, [style.COLOURS[1], *style.ramp(len(encoders) - 1)], strict=True))
    figure, panels = style.wrapped(len(groups), (max(3.3, 8 / len(groups)), 2.5), columns=3)
    for axes, (world, part) in zip(panels, groups, strict=True):
        for (encoder, seed), line in part.groupby(["encoder", "seed"], sort=False):
            look = {"color": colours[encoder], "label": encoder * int(seed == part["seed"].min())}
            axes.plot(line["step"], line["share"], "o-", markevery=[-1], linewidth=1, **look)
        axes.set(title=world, xlabel="step", ylabel="relative loss", ylim=(0, 1.1))
    figure.suptitle("Each seed's held-out loss, over that of guessing, until it stopped")
    style.legend_below(figure, panels[0])
    return Plot("loss", "A line for each seed. It ends where that encoder stopped.", figure)


def _examples(found: Findings) -> Plot:
    clips = np.load(io.BytesIO((found.path / "examples.npz").read_bytes()))
    figure, panels = style.wrapped(len(clips), (4.8, 1.3))
    for axes, (world, frames) in zip(panels, clips.items(), strict=True):
        framed = np.pad(frames, ((0, 0), (0, 0), (0, 1), (0, 0)), constant_values=255)
        axes.imshow(np.hstack(list(framed[list(_SHOWN_FRAMES)])))
        axes.set_title(f"{world}: {SCENES[world].change}")
        axes.axis("off")
    figure.suptitle(f"Frames {', '.join(map(str, _SHOWN_FRAMES))} of one clip, in each world")
    return Plot("worlds", "The worlds share their random draws.", figure)


def _trend_table(trends: pd.DataFrame) -> pd.DataFrame:
    columns = ["metric", "gallery", "stop", "world", "slope", "trend", "change"]
    shown = shared.with_intervals(trends, "slope", "change")[columns]
    shown = shown.rename(columns={"change": "less its parent's"})
    return shown.replace({"metric": shared.METRIC_NAMES, "gallery": GALLERIES, "stop": _STOPS})


def _plateau_table(plateaus: pd.DataFrame) -> pd.DataFrame:
    rows = plateaus.assign(encoder=_encoders(plateaus)).groupby(["world", "encoder"], sort=False)
    return rows.agg(
        steps=("steps", lambda x: ", ".join(map(str, x))),
        loss=("loss", "mean"),
        guessing=("guess", "mean"),
        reached=("reached", lambda x: f"{x.sum()} of {len(x)}"),
    ).reset_index()


def build(found: Findings) -> tuple[str, str, list[Section]]:
    """The title, the finding in words, and the sections."""
    config = found.config
    trends, slopes, scores = (
        found[name][found[name]["metric"] == config["metrics"][0]]
        for name in ("trends", "slopes", "calibration")
    )
    curves = [_curves(rows, gallery) for gallery, rows in scores.groupby("gallery")][::-1]
    stopping = (
        f"Equal steps means {config['equal_steps']:,}. An encoder stops at the first later "
        "multiple of that at which the second half of its training has brought less than "
        f"{config['plateau']:.0%} of all that its held-out loss has gained on guessing, or at "
        f"{config['train']['steps']:,} steps."
    )
    sections = [
        Section(
            "The slope against Δt",
            [_RULE],
            [_slopes(trends, slopes), *curves],
            [_trend_table(found["trends"])],
        ),
        Section("The worlds", found.results["notes"], [_examples(found)]),
        Section("What the encoders keep", figures=[_kept(found["probes"])]),
        Section(
            "Training",
            [stopping],
            [_losses(found["training"], found["plateaus"])],
            [_plateau_table(found["plateaus"])],
        ),
    ]
    return "Alignment against Δt, world by world", _lead(found, trends), sections
