"""The look of every figure, and the plots that several reports share."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prh_jax.analysis.statistics import over_seeds
from prh_jax.reporting import labels

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#777777"

_MOST_TICKS = 40
# For tick labels in 7-point type: a line's height and a character's width.
_TICK_INCHES, _CHARACTER_INCHES = 0.125, 0.058

SETTINGS: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # TrueType, since journals refuse the default, Type 3
    # Layer names are users' text: a dollar sign in one must not start a formula.
    "text.parse_math": False,
}


def styled() -> Any:
    """A context in which to build figures."""
    return matplotlib.rc_context(SETTINGS)


def panels(
    rows: int, columns: int, size: tuple[float, float] = (4.6, 3.2), **options: Any
) -> tuple[Figure, np.ndarray]:
    """A figure with a [rows, columns] array of axes, each `size` inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def wrapped(count: int, size: tuple[float, float], columns: int = 2) -> tuple[Figure, list[Axes]]:
    """A figure with `count` axes in reading order."""
    columns = min(count, columns)
    figure, axes = panels(-(-count // columns), columns, size)
    for spare in axes.flat[count:]:
        spare.remove()
    return figure, list(axes.flat[:count])


def legend_below(figure: Figure, axes: Axes, columns: int = 4) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns)


def name_ticks(axis: Any, names: Sequence[str], rotation: int = 0) -> None:
    """Labels the ticks 0, 1... of an axis with names, skipping some if there are too many."""
    every = -(-len(names) // _MOST_TICKS)
    shown = labels.legible(names)[::every]
    axis.set_ticks(range(0, len(names), every), shown, rotation=rotation, fontsize=7)


def tick_room(names: Sequence[str]) -> tuple[float, float]:
    """The room, in inches, that `name_ticks` needs for these names along its axis and across."""
    longest = max(map(len, labels.legible(names)))
    return _TICK_INCHES * min(len(names), _MOST_TICKS), _CHARACTER_INCHES * longest


def log_ticks(axes: Axes, values: Sequence[float] | np.ndarray) -> None:
    axes.set_xscale("log")
    axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")


def heatmap(axes: Axes, table: pd.DataFrame, title: str, **limits: float) -> None:
    """Draws a table with its labels; undefined cells are grey."""
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="#dddddd")
    image = axes.imshow(table.to_numpy(float), cmap=colours, aspect="auto", **limits)  # type: ignore[arg-type]
    name_ticks(axes.xaxis, list(table.columns), rotation=90)
    name_ticks(axes.yaxis, list(table.index))
    axes.set_title(title)
    axes.figure.colorbar(image, ax=axes, shrink=0.8)


def ramp(count: int) -> np.ndarray:
    """Colours for an ordered quantity, from light to dark."""
    return matplotlib.colormaps["Purples"](np.linspace(0.45, 1, count))


def band(axes: Axes, table: pd.DataFrame, x: str, y: str, **line: Any) -> None:
    """Plots the mean of `y` at each `x`, shading its 95% interval over seeds."""
    curve = over_seeds(table, [x], y)
    (drawn,) = axes.plot(curve[x], curve["mean"], **{"marker": "o", **line})
    axes.fill_between(
        curve[x], curve["low"], curve["high"], color=drawn.get_color(), alpha=0.13, linewidth=0
    )


def forest(axes: Axes, places: pd.Series, values: pd.Series, **look: Any) -> None:
    """A forest plot: at each y position, a dot for each seed, their mean and its 95% interval."""
    found = over_seeds(pd.DataFrame({"place": places, "value": values}), ["place"], "value")
    axes.plot(values, places, ".", color=look["color"], alpha=0.5, markersize=3)
    margins = found["high"] - found["mean"]
    axes.errorbar(found["mean"], found["place"], xerr=margins, fmt="o", linewidth=1.2, **look)
