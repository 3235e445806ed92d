"""The figures of a survey."""

import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from prh_jax.reporting import labels, shared, style
from prh_jax.reporting.page import Plot
from prh_jax.studies.model_features import pairs

_MOST_PANELS, _MOST_DIFFERENCES = 12, 40
# Dashes are kept for the baselines, and dots for the controls.
_MARKERS, _LINES = "osD^vPX<", ("-", "-.", (0, (6, 1.5, 1, 1.5, 1, 1.5)))


class Models:
    """The survey's models, each with one label, colour and marker in every figure."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table.set_index("model")
        self.names = list(self.table.index)
        self.baselines = list(self.table.index[self.table["baseline"]])
        # "facebook/dinov2-small" is known by its last part, unless another model shares that.
        ends = [name.rstrip("/").rpartition("/")[2] for name in self.names]
        short = ends if len(set(ends)) == len(ends) else self.names
        self.short = dict(zip(self.names, short, strict=True))
        self.label = dict(zip(self.names, labels.legible(short, 26), strict=True))

    def look(self, name: str) -> dict[str, Any]:
        """A model's line properties. When the colours run out, the line and marker still differ."""
        if name in self.baselines:
            marker = "x+*1"[self.baselines.index(name) % 4]
            return {"color": style.GREY, "marker": marker, "linestyle": "--"}
        lap, place = divmod(self.names.index(name), len(style.COLOURS))
        marker, line = _MARKERS[(place + lap) % len(_MARKERS)], _LINES[lap % len(_LINES)]
        return {"color": style.COLOURS[place], "marker": marker, "linestyle": line}

    def ranked(self, rows: pd.DataFrame) -> pd.DataFrame:
        return pairs.ranked(rows, self.table["modality"])

    def across(self, a: str, b: str) -> bool:
        """Whether two models read different kinds of input."""
        return self.table["modality"][a] != self.table["modality"][b]

    def may_read(self, name: str, baseline: str) -> bool:
        """Whether a model reads the baseline's column. A feature file may have read any."""
        columns = self.table["column"]
        return self.table["modality"][name] == "features" or columns[name] == columns[baseline]

    def partners(self, name: str) -> list[str]:
        """The models in its panel: those of other modalities, or if there are none, all others."""
        others = [each for each in self.names if each != name and each not in self.baselines]
        return [each for each in others if self.across(name, each)] or others

    def rivals(self, name: str) -> list[str]:
        """The baselines in its panel: those computed from a column that a partner reads."""
        partners = self.partners(name)
        return [x for x in self.baselines if any(self.may_read(each, x) for each in partners)]

    def references(self) -> list[str]:
        """The models that get a panel. Those with most partners come first."""
        trained = (name for name in self.names if name not in self.baselines)
        return sorted(trained, key=lambda name: -len(self.partners(name)))[:_MOST_PANELS]

    def legend(self, figure: Figure, baselines: bool = True) -> None:
        names = [name for name in self.names if baselines or name not in self.baselines]
        lines = [Line2D([], [], label=self.label[name], **self.look(name)) for name in names]
        columns = max(int(figure.get_figwidth() / 2.1), 1)
        figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(lines) // columns))
        figure.legend(handles=lines, loc="outside lower center", ncols=columns)


def seen_from(table: pd.DataFrame, reference: str, other: str) -> pd.DataFrame:
    """A pair's rows, with `reference` as model a, whichever way round they were scored."""
    rows = table[(table["model_a"] == reference) & (table["model_b"] == other)]
    if len(rows):
        return rows
    rows = table[(table["model_a"] == other) & (table["model_b"] == reference)]
    return rows.rename(columns={"point_a": "point_b", "point_b": "point_a"})


def _panels(models: Models, references: list[str]) -> tuple[Figure, Iterator[tuple[Axes, str]]]:
    figure, panels = style.wrapped(len(references), (3.2, 2.5), columns=3)
    for axes, name in zip(panels, references, strict=True):
        axes.set_title(models.label[name])
    return figure, zip(panels, references, strict=True)


def _baseline_levels(axes: Axes, models: Models, reference: str, table: pd.DataFrame) -> None:
    """A horizontal line for each baseline, at its best score with the reference."""
    for baseline in models.rivals(reference):
        level = seen_from(table, reference, baseline)["score"].max()
        axes.axhline(level, linewidth=1, **models.look(baseline))


def _from_zero(axes: Axes) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0), high + 0.05 * abs(high))


def pair_map(models: Models, states: dict[str, pd.DataFrame], name: str, title: str) -> Plot:
    """A heatmap of models against models for each of `states`, a part of `calibration.csv`."""
    count, shown = len(models.names), [models.label[each] for each in models.names]
    side = min(max(0.42 * count, 2.2), 7)
    margin = 0.06 * max(map(len, shown))
    figure, panels = style.panels(
        1, len(states), (side + margin * 0.7 + 0.5, side + margin + 0.5), sharey=True
    )
    top = np.nan_to_num(pd.concat(states.values())["score"].max(), nan=1)
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="#eeeeee")
    for axes, (state, rows) in zip(panels[0], states.items(), strict=True):
        scores = rows.pivot(index="model_a", columns="model_b", values="score")
        scores = scores.reindex(index=models.names, columns=models.names).astype(float)
        values = scores.fillna(scores.T).to_numpy()
        image = axes.imshow(values, cmap=colours, vmin=0, vmax=max(top, 1e-9), aspect="auto")
        for i, j in np.argwhere(np.isfinite(values)) if count <= 16 else ():
            ink = "black" if values[i, j] > 0.6 * top else "white"
            axes.text(j, i, f"{values[i, j]:.2f}", ha="center", va="center", color=ink, size=7)
        axes.set_xticks(range(count), shown, rotation=90, fontsize=7)
        axes.set_yticks(range(count), shown, fontsize=7)
        axes.set_title(state)
    figure.colorbar(image, ax=panels[0], shrink=0.8, label=title)
    caption = f"{title} for each pair, at its best pair of layers."
    if len(states) > 1 and models.baselines:
        caption += " Baselines have no untrained control."
    return Plot(name, caption, figure)


def against(
    models: Models, states: dict[str, pd.DataFrame], column: str, name: str, title: str
) -> Plot | None:
    """For each reference, its alignment with other models against their `column`, such as size."""
    values = models.table[column].dropna()
    partners = {x: [each for each in models.partners(x) if each in values] for x in models.names}
    references = [each for each in models.references() if len(partners[each]) > 1]
    if not references:
        return None
    figure, panels = _panels(models, references)
    for axes, reference in panels:
        for other, (state, table) in itertools.product(partners[reference], states.items()):
            rows = seen_from(table, reference, other)
            x, look = [values[other]] * len(rows), models.look(other)
            look |= {} if state == "trained" else {"markerfacecolor": "white", "alpha": 0.7}
            axes.vlines(x, rows["low"], rows["high"], look["color"], linewidth=1)
            axes.plot(x, rows["score"], markersize=5, **look)
        if column == "parameters" and values.min() > 0:
            axes.set_xscale("log")
            least, most = values[partners[reference]].agg(["min", "max"])
            axes.set_xlim(least / 2, most * 2)  # wide enough to hold two round numbers
            narrow = most < 30 * least
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.xaxis.set_minor_formatter(NullFormatter())
        _baseline_levels(axes, models, reference, states["trained"])
        axes.set(xlabel=labels.legible([column], 36)[0], ylabel=title)
        _from_zero(axes)
    models.legend(figure)
    caption = f"{title} with the model above each panel, against the other model's {column}, with "
    caption += "95% intervals." + " Hollow points are the strongest controls." * (len(states) > 1)
    caption += " Dashed lines are baselines with no network." * bool(models.baselines)
    return Plot(name, caption, figure)


def by_layer(
    models: Models,
    grids: dict[str, pd.DataFrame],
    best: pd.DataFrame,
    ends: pd.DataFrame,
    title: str,
) -> Plot:
    """Each reference's layers, with the other model's layer in `best`. `ends` has the intervals."""
    figure, panels = _panels(models, models.references())
    for axes, reference in panels:
        axes.sharey(figure.axes[0])
        for other in (*models.partners(reference), *models.rivals(reference)):
            point, look = seen_from(best, reference, other)["point_b"].iloc[0], models.look(other)
            curve, *controls, band = (
                rows[rows["point_b"] == point].set_index("point_a")
                for rows in (seen_from(x, reference, other) for x in (*grids.values(), ends))
            )
            axes.plot(curve["score"].to_numpy(), markersize=3, linewidth=1, **look)
            low, high = (band[end].reindex(curve.index).to_numpy(float) for end in ("low", "high"))
            axes.fill_between(range(len(curve)), low, high, color=look["color"], alpha=0.15, lw=0)
            for control in controls:
                strongest = control["score"].groupby("point_a").max().reindex(curve.index)
                axes.plot(strongest.to_numpy(float), ":", color=look["color"], linewidth=1)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(xlabel="layer, in order", ylabel=title)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    models.legend(figure)
    caption = "Each layer of the model above the panel, with the other model's best layer. "
    caption += "Bands are 95% intervals for each layer by itself. " * bool(len(ends))
    caption += "Dotted lines are the strongest untrained control. " * (len(grids) > 1)
    return Plot("by_layer", f"{caption}Chance is 0.", figure)


def layer_grids(models: Models, grids: pd.DataFrame, best: pd.DataFrame, title: str) -> Plot:
    figure, panels = style.wrapped(len(best), (4.4, 3.6))
    for axes, row in zip(panels, best.itertuples(), strict=True):
        rows = seen_from(grids, row.model_a, row.model_b)
        style.heatmap(axes, shared.matrix(rows, "point_a", "point_b", "score"), title)
        axes.set(xlabel=models.label[row.model_b], ylabel=models.label[row.model_a])
    return Plot("layer_grid", "Every pair of layers, for the leading pairs of models.", figure)


def by_gallery(models: Models, sizes: pd.DataFrame) -> Plot:
    sizes = shared.above_chance(sizes[sizes["rule"] == "fixed"])
    figure, panels = _panels(models, models.references())
    for axes, reference in panels:
        for other in models.partners(reference):
            rows = seen_from(sizes, reference, other)
            axes.plot(rows["n"], rows["score"], linewidth=1, **models.look(other))
        style.log_ticks(axes, sizes["n"].unique())
        axes.set(xlabel="gallery size n", ylabel="mutual kNN above chance")
        _from_zero(axes)
    models.legend(figure, baselines=False)
    caption = f"Mutual kNN with k = {sizes['k'].iloc[0]} at the best layers, on nested subsets."
    return Plot("gallery_sizes", caption, figure)


def differences(models: Models, rows: pd.DataFrame, alpha: float, title: str) -> Plot:
    caption = "Paired differences with 95% intervals. Filled points survive Holm's correction."
    if len(rows) > _MOST_DIFFERENCES:
        caption += f" These are the first {_MOST_DIFFERENCES} of {len(rows):,}."
    rows = rows.head(_MOST_DIFFERENCES)
    figure, panels = style.panels(1, 1, (8.5, 0.9 + 0.19 * len(rows)))
    axes, names = panels[0, 0], []
    for y, row in enumerate(rows.itertuples()):
        look = models.look(row.reference)
        colour = look["color"]
        fill = colour if row.p_value <= alpha else "white"
        axes.hlines(y, row.low, row.high, colour, linewidth=1)
        axes.plot(row.difference, y, markerfacecolor=fill, **look)
        reference, a, b = (models.label[x] for x in (row.reference, row.model_a, row.model_b))
        names.append(f"with {reference}: {a} − {b}")
    axes.axvline(0, color=style.GREY, linewidth=0.8)
    axes.set_yticks(range(len(rows)), names, fontsize=7)
    axes.set(xlabel=f"difference in {title}", ylim=(len(rows) - 0.5, -0.5))
    return Plot("differences", caption, figure)


def by_preprocessing(models: Models, trained: pd.DataFrame, title: str) -> Plot:
    kinds = list(trained["preprocess"].unique())
    figure, panels = _panels(models, models.references())
    for axes, reference in panels:
        partners = [*models.partners(reference), *models.rivals(reference)]
        shifts = np.linspace(-0.25, 0.25, len(partners) + 2)[1:-1]
        for shift, other in zip(shifts, partners, strict=True):
            rows, look = seen_from(trained, reference, other), models.look(other)
            x = rows["preprocess"].map(kinds.index) + shift
            axes.vlines(x, rows["low"], rows["high"], look["color"], linewidth=1)
            axes.plot(x, rows["score"], linewidth=0.6, **look)
        axes.set_xticks(range(len(kinds)), kinds, rotation=30, ha="right")
        axes.set(ylabel=title)
        _from_zero(axes)
    models.legend(figure)
    return Plot("preprocessing", f"{title} after each preprocessing, with 95% intervals.", figure)
