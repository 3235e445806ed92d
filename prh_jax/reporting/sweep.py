"""A sweep's report: each headline number's mean and spread over seeds, at each setting."""

import textwrap

import pandas as pd
from etils import epath

from prh_jax.reporting import style
from prh_jax.reporting.labels import legible
from prh_jax.reporting.page import Plot, Section, write_report

_PANELS_PER_FIGURE = 8
_CAPTION = "Grey dots are seeds. Blue marks their mean, with a bar of one standard deviation."


def _setting_names(runs: pd.DataFrame, fields: list[str]) -> list[str]:
    return [
        ", ".join(f"{field}={row[field]}" for field in fields) or "all seeds"
        for _, row in runs.iterrows()
    ]


def spread(values: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Mean, standard deviation and range over seeds; `seeds` counts the defined values."""
    grouped = values.groupby(keys, sort=False)["value"]
    table = grouped.agg(mean="mean", sd="std", min="min", max="max", seeds="count")
    return table.reset_index()


def _plot(name: str, values: pd.DataFrame) -> Plot:
    place = {setting: i for i, setting in enumerate(values["setting"].unique())}
    labels = [textwrap.fill(setting, 36) for setting in legible(place, 140)]
    lines = 1 + max(label.count("\n") for label in labels)
    quantities = values.groupby("quantity", sort=False)
    names = values["quantity"].unique()
    titles = dict(zip(names, legible(names, 90), strict=True))
    with style.styled():
        height = min(0.9 + (0.14 + 0.14 * lines) * len(place), 24)
        figure, panels = style.wrapped(len(quantities), (5.4, height))
        for axes, (quantity, rows) in zip(panels, quantities, strict=True):
            table = spread(rows, ["setting"])
            axes.plot(rows["value"], rows["setting"].map(place) + 0.2, ".", color=style.GREY)
            axes.errorbar(table["mean"], table["setting"].map(place), xerr=table["sd"], fmt="o")
            axes.set_yticks(range(len(place)), labels, fontsize=8)
            axes.set_ylim(len(place) - 0.4, -0.5)
            axes.locator_params("x", nbins=5)
            axes.set_title(textwrap.fill(titles[quantity], 48))
    return Plot(name, _CAPTION, figure)


def _results(runs: pd.DataFrame, summary: pd.DataFrame, fields: list[str]) -> Section:
    settings = runs[["run", *fields]].assign(setting=_setting_names(runs, fields))
    values = summary[["run", "quantity", "value"]].merge(settings, on="run")
    position = pd.Series(pd.factorize(values["quantity"])[0])
    values = values.loc[position.sort_values(kind="stable").index]
    figures = [
        _plot(f"sweep_{number}", rows)
        for number, rows in values.groupby(position // _PANELS_PER_FIGURE + 1)
    ]
    text = (
        "sd is the sample standard deviation over seeds, which one seed leaves undefined. "
        "A seed whose value is undefined is left out, and is not counted under seeds."
    )
    return Section("Results", [text], figures, [spread(values, ["quantity", *fields])])


def write(
    workdir: epath.PathLike, study: str, runs: pd.DataFrame, summary: pd.DataFrame | None
) -> None:
    """Writes the report from a sweep's `runs.csv` and, once a point has finished, `summary.csv`."""
    swept = [name for name in runs if name not in ("run", "status")]
    missing = runs[runs["status"] != "finished"]
    lead = f"{len(runs) - len(missing)} of {len(runs)} points finished."
    sections = []
    if len(missing):
        lead += " The results leave out the others."
        text = "The same command runs these again, and skips the points that have finished."
        sections.append(Section("Failed and unfinished points", [text], tables=[missing]))
    if summary is not None and len(summary):
        sections.append(_results(runs, summary, [name for name in swept if name != "seed"]))
    text = "Each point's folder, named under run, holds its own report."
    sections.append(Section("Points", [text], tables=[runs]))
    write_report(workdir, f"Sweep of {study} over {', '.join(swept)}", lead, sections)
