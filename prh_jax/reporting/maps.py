"""The section of a report that shows `maps.csv`."""

from collections.abc import Sequence

import pandas as pd

from prh_jax.reporting import labels, style
from prh_jax.reporting.page import Plot, Section, interval, number

_KS = (1, 5, 10)
_MOST_PLOTTED = 48


def _oriented(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the model and the layer that each map goes from and to."""
    forward = table["direction"] == "a_to_b"
    columns = {
        f"{end}{suffix}": table[f"{field}_{first}"].where(forward, table[f"{field}_{second}"])
        for end, first, second in (("from", "a", "b"), ("to", "b", "a"))
        for field, suffix in (("model", ""), ("point", " layer"))
    }
    return table.assign(**columns)


def _with_interval(table: pd.DataFrame, value: str) -> list[str]:
    columns = table[[value, f"{value}_low", f"{value}_high"]].astype(float)
    return [interval(*row) for row in columns.itertuples(index=False)]


def _plot(table: pd.DataFrame, keys: Sequence[str]) -> Plot:
    caption = "Held-out retrieval through each map, with 95% intervals; a grey bar marks chance."
    if len(table) > _MOST_PLOTTED:
        caption += f" These are the first {_MOST_PLOTTED} rows of the table below."
    table = table.head(_MOST_PLOTTED)
    models = pd.unique(table[["from", "to"]].to_numpy().ravel())
    short = dict(zip(models, labels.legible(models, 24), strict=True))
    names = [
        ", ".join([f"{short[row['from']]} → {short[row['to']]}", *map(str, row[[*keys, "kind"]])])
        for _, row in table.iterrows()
    ]
    size = (2.2 + 0.02 * max(map(len, names)), 1 + 0.22 * len(table))
    figure, panels = style.panels(1, len(_KS), size, sharey=True)
    rows = range(len(table))
    for axes, k in zip(panels[0], _KS, strict=True):
        axes.plot(table[f"chance_{k}"], rows, "|", color=style.GREY, markersize=10)
        axes.hlines(rows, table[f"recall_{k}_low"], table[f"recall_{k}_high"], style.COLOURS[0])
        axes.plot(table[f"recall_{k}"], rows, "o", color=style.COLOURS[0])
        axes.set(xlabel=f"recall at {k}", xlim=(-0.03, 1.03), ylim=(len(table) - 0.5, -0.5))
    panels[0, 0].set_yticks(rows, names, fontsize=7)
    return Plot("maps", caption, figure)


def _unpaired(rows: pd.DataFrame) -> str:
    fits = rows[rows["direction"] == "a_to_b"]
    return (
        f"An unpaired map sees no pair: each side gets {fits['fitted_on'].min():,.0f} or more rows "
        "of its own, and no sample or block is on both sides or among the tested rows. It is "
        "trusted if independent starts agree, which needs no labels. Here "
        f"{int(fits['trusted'].sum())} of {len(fits)} are; one that is not may have failed for "
        "want of rows. Its brackets cover the choice of tested rows, and not another fit."
    )


def section(table: pd.DataFrame, keys: Sequence[str] = ()) -> Section:
    """`keys` are the columns that tell rows apart, besides the models, the kind and direction."""
    table = _oriented(table)
    text = [
        "Can one space be translated into the other? A ridge map is any linear map; an orthogonal "
        "map may only rotate and scale. Each is scored on rows that it was not fitted on. R² is "
        "the share of the target's variance that it predicts. Recall at k is the share of rows "
        "whose own partner is among the k nearest to their translation, in a gallery of held-out "
        "rows. Recall falls as the gallery grows, so quote the two together.",
        "Brackets are 95% intervals for the mean over fresh samples of this size. They need at "
        "least three folds.",
    ]
    if (table["folds"] == "grouped").any():
        text[-1] += " Rows of one group are held out together, and count as one draw."
    if (aside := table["chosen_on"].max()) > 0:
        text[-1] += (
            f" Each pair of layers is the one with the highest mutual kNN on {aside:,} rows that "
            "no map is tested on, so choosing among many layers does not raise these scores."
        )
    if "trusted" in table:
        text.append(_unpaired(table[table["kind"] == "unpaired"]))
    shown = table[["from", "from layer", "to", "to layer", *keys, "kind"]].assign(
        **{"R²": _with_interval(table, "r2")},
        **{f"recall at {k}": _with_interval(table, f"recall_{k}") for k in _KS},
        chance=[
            ", ".join(number(float(row[f"chance_{k}"])) for k in _KS) for _, row in table.iterrows()
        ],
        gallery=table["gallery"].round().astype(int),
    )
    if "trusted" in table:
        shown["starts agree"] = table["agreement"]
        shown["trusted"] = table["trusted"].map({True: "yes", False: "no"}).fillna("–")
    return Section("Maps", text, [_plot(table, keys)], [shown])
