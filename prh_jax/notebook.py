"""What results' `to_frame` and `plot` share. pandas and Matplotlib load only when one is called."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# Layers' names are the user's text: a dollar sign in one must not start a formula.
_AS_TEXT: dict[str, Any] = {"parse_math": False}


def frame(rows: Iterable[Mapping[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows)


def _or_new(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def grid(
    ax: "Axes | None",
    excess: np.ndarray,
    rows: Sequence[Any],
    columns: Sequence[Any],
    best: tuple[int, int] | None,
) -> "Axes":
    """A heatmap of a's layers against b's."""
    ax = _or_new(ax)
    image = ax.imshow(excess, aspect="auto")
    ax.set_yticks(range(len(rows)), list(map(str, rows)), **_AS_TEXT)
    ax.set_xticks(range(len(columns)), list(map(str, columns)), rotation=90, **_AS_TEXT)
    ax.set(xlabel="layer of b", ylabel="layer of a")
    ax.figure.colorbar(image, ax=ax, label="score above chance")
    if best:
        ax.bar(best[1], 1, width=1, bottom=best[0] - 0.5, fill=False, edgecolor="red", linewidth=2)
        ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    return ax


def interval(
    ax: "Axes | None", name: str, value: float, low: float, high: float, label: str
) -> "Axes":
    """A point with its interval, on a new row under those that this has drawn before."""
    ax = _or_new(ax)
    names = [*(each.get_label() for each in ax.containers), name]
    ax.errorbar(value, len(names) - 1, xerr=[[value - low], [high - value]], fmt="o", label=name)
    ax.set_yticks(range(len(names)), list(map(str, names)), **_AS_TEXT)
    ax.axvline(0, color="grey", linewidth=0.8)
    ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    return ax


def counts(ax: "Axes | None", rows: "pd.Series") -> "Axes":
    """A stem for the number of `rows` that have each value of the index."""
    ax = _or_new(ax)
    ax.stem(rows.index, rows, basefmt=" ")
    ax.set(xlabel=rows.index.name, ylabel="rows", ylim=(0, None))
    return ax


def folds(
    ax: "Axes | None", table: "pd.DataFrame", x: str, score: str, floor: str, dot: str = "each fold"
) -> "Axes":
    """A dot for each fold's `score` at each `x`, and a mark at the mean of `floor`."""
    ax, means = _or_new(ax), table.groupby(x)[floor].mean()
    ax.plot(table[x], table[score], "o", alpha=0.6, label=dot)
    ax.plot(means.index, means, "_", color="grey", markersize=20, label=floor)
    ax.set(xlabel=x, ylabel=score, xticks=means.index, ylim=(0, 1.05))
    ax.legend()
    return ax
