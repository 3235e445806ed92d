"""Figures that the reports of several studies of games show."""

import pandas as pd

from prh_jax.reporting import shared, style
from prh_jax.reporting.page import Plot


def facts_plot(rows: pd.DataFrame, readout: str, metric: str, name: str = "facts") -> Plot:
    """Each point's alignment with each of the world's facts, for both models and both states."""
    figure, panels = style.panels(2, 2, (4.8, 2.7), sharex=True, sharey=True)
    rows = rows.rename(columns={"point_a": "point", "seed_a": "seed"})
    for column, (model, states) in zip(panels.T, rows.groupby("model_a", sort=False), strict=True):
        for axes, (state, part) in zip(column, states.groupby("state_a"), strict=True):
            for fact, line in part.groupby("point_b", sort=False):
                shared.by_point(axes, line, "score", label=fact.replace("_", " "))
            axes.set(title=f"{model}, {state}", ylabel=shared.METRIC_NAMES[metric])
    panels[0, 0].set_ylim(0, min(1, panels[0, 0].get_ylim()[1]))
    style.legend_below(figure, panels[0, 0], columns=5)
    caption = f"Each point against facts of the game, {readout} readout."
    return Plot(f"{name}_{metric}_{readout}", caption, figure)
