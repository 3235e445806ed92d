"""The part of a report that says what the closest pair agrees and disagrees about."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from prh_jax.reporting import labels, shared, style
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Card, Plot, Section, Strip, interval

# Of each kind of finding, so many are shown with their samples. The tables have them all.
_MOST_SHOWN, _MOST_LABELS = 3, 24
_ENDS = {"high": "one end", "low": "the other end", "all": "its most central samples"}
# The side that has a finding of this kind, and the other.
_SIDES = {"only_a": ("a", "b"), "only_b": ("b", "a")}
_METHOD = (
    "Directions and groups were found on half of the samples, and are listed only if the other "
    "half confirms them. A group is close in one model only if the other keeps under half as much "
    "of its cohesion as is usual between the two."
)


class _Pair:
    """The explained pair's tables, and the models' names on the page."""

    def __init__(self, found: Findings, name_of: Callable[[str], str]) -> None:
        self.found, self.alpha = found, found.config["analysis"]["alpha"]
        first = found["explained_rows"].iloc[0]
        self.names = {side: name_of(first[f"model_{side}"]) for side in "ab"}
        self.points = {side: first[f"point_{side}"] for side in "ab"}
        texts = found["explained_samples"].reindex(columns=["marked_by", "text"]).astype(object)
        self.samples = found["explained_samples"].assign(**texts.fillna(""))

    def words(self, finding: str, kind: str, place: int, count: int) -> list[str]:
        """Up to `count` words that mark each end of a finding, in quotation marks."""
        rows = self.samples.query("finding == @finding and kind == @kind and place == @place")
        lists = (x.split(", ")[:count] for x in rows.drop_duplicates("end")["marked_by"] if x)
        return [f"“{', '.join(each)}”" for each in lists]


def carried(found: Findings, name_of: Callable[[str], str] = str) -> list[str]:
    """A sentence for the report's opening, if a simple cause carries most of the alignment."""
    if "explained_carriers" not in found.tables:
        return []
    pair, rows = _Pair(found, name_of), found["explained_carriers"].query("share > 0.5")
    causes = [f"{_cause(pair, row)} ({row.share:.0%} of it)" for row in rows.head(3).itertuples()]
    sentence = f"Most of this alignment is carried by {', or equally by '.join(causes)}."
    return [sentence] if causes else []


def _cause(pair: _Pair, row: Any) -> str:
    if row.kind == "unit":
        return f"one unit of each model, {row.cause}"
    return f"the length of {pair.names[row.cause]}'s vectors" if row.kind == "norm" else row.cause


def _agreed(pair: _Pair) -> str:
    agreement = pair.found["explained_rows"]["agreement"]
    text = (
        f"{pair.names['a']} ({pair.points['a']}) and {pair.names['b']} ({pair.points['b']}) choose "
        f"{agreement.mean():.0%} of a sample's neighbours alike. For "
        f"{(agreement >= 0.5).mean():.0%} of the samples it is half or more, and for "
        f"{(agreement == 0).mean():.0%} none."
    )
    ends = pair.samples.query("finding == 'agreement' and marked_by != ''").drop_duplicates("end")
    for row in ends.itertuples():
        text += f" They agree {'most' if row.end == 'high' else 'least'} about “{row.marked_by}”."
    count = (pair.found["explained_directions"]["kind"] == "shared").sum()
    contrasts = (" against ".join(pair.words("direction", "shared", i, 3)) for i in range(count))
    if named := [each for each in contrasts if each]:
        text += f" Both order the samples by {'; by '.join(named)}."
    return text


def _disagreed(pair: _Pair, kind: str) -> str:
    parts = []
    for finding, verb in (("group", "groups"), ("direction", "orders the samples by")):
        count = int((pair.found[f"explained_{finding}s"]["kind"] == kind).sum())
        words = [" against ".join(pair.words(finding, kind, i, 3)) for i in range(count)]
        if named := [each for each in words if each]:
            parts.append(f"{verb} {'; '.join(named)}")
        if rest := count - len(named):
            unnamed = " that no word of the texts marks" * bool(pair.samples["marked_by"].any())
            parts.append(f"has {rest} {finding}{'s' * (rest > 1)}{unnamed}")
    name = pair.names[_SIDES[kind][0]]
    if not parts:
        return f"No group or direction was confirmed in {name} alone."
    return f"Only {name} {'. It also '.join(parts)}."


def _by_label(pair: _Pair) -> tuple[list[str], list[Plot], list[pd.DataFrame]]:
    """The labels with an interval, or if they are many, those that differ most clearly."""
    table = pair.found["explained_labels"].dropna(subset="low")
    if table.empty:
        return [], [], []
    overall = pair.found["explained_rows"]["agreement"].mean()
    rows = table.sort_values("p_value", kind="stable").head(_MOST_LABELS).sort_index()
    names, differs = rows["column"] + ": " + rows["label"], rows["p_value"] <= pair.alpha
    figure, panels = style.panels(1, 1, (6.5, 1.4 + 0.2 * len(rows)))
    axes, places = panels[0, 0], range(len(rows))
    colours = [style.COLOURS[int(each)] for each in differs]
    axes.hlines(places, rows["low"], rows["high"], colors=colours)
    axes.scatter(rows["score"], places, c=colours)
    axes.axvline(overall, color="black", linewidth=0.8, label="all samples")
    axes.plot(rows["chance"], places, "|", color=style.GREY, label="chance")
    axes.set_yticks(places, labels.legible(names, 44), fontsize=8)
    axes.set(xlabel="share of neighbours in common", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    style.legend_below(figure, axes)
    caption = (
        "Agreement by label, with 95% intervals. Orange differs from all samples, after Holm's "
        f"correction. Drawn are {len(rows)} of the {len(table)} labels with enough samples."
    )
    by_word = {"higher": rows["score"] > overall, "lower": rows["score"] < overall}
    text = [
        f"Agreement is {word} than usual for {', '.join(names[differs & chosen])}."
        for word, chosen in by_word.items()
        if (differs & chosen).any()
    ]
    shown = rows[["column", "label", "n"]].assign(
        agreement=list(map(interval, rows["score"], rows["low"], rows["high"])),
        chance=rows["chance"],
        p=rows["p_value"],
    )
    return text, [Plot("agreement_by_label", caption, figure)], [shown]


def _carriers(pair: _Pair) -> tuple[list[str], list[pd.DataFrame]]:
    rows = pair.found["explained_carriers"]
    if rows.empty:
        return [], []
    text = (
        f"The last table says how much of the {shared.METRIC_NAMES[rows['metric'].iloc[0]]} above "
        "chance a simple cause accounts for: what is lost without each model's most variable unit, "
        "or what is kept when samples are swapped only with others of the same label or length."
    )
    causes = [_cause(pair, row) for row in rows.itertuples()]
    table = pd.DataFrame({"cause": causes, "accounts for": rows["share"].map("{:.0%}".format)})
    return [text], [table]


def _heading(pair: _Pair, finding: str, kind: str, place: int) -> str:
    if finding == "agreement":
        return "The samples whose neighbours the two choose most and least alike"
    row = pair.found[f"explained_{finding}s"].query("kind == @kind and place == @place").iloc[0]
    if kind == "shared":
        return f"A direction that both models have (correlation {row['correlation']:.2f})"
    own, other = _SIDES[kind]
    if finding == "direction":
        return (
            f"A direction in {pair.names[own]} only: {row[f'share_{own}']:.0%} of its variance, "
            f"with a correlation of {row['correlation']:.2f} with {pair.names[other]}"
        )
    return (
        f"{row['n']:,} samples that are close in {pair.names[own]} only: there "
        f"{row[f'cohesion_{own}']:.0%} of their neighbours are among them, in {pair.names[other]} "
        f"{row[f'cohesion_{other}']:.0%}, and by chance {row['chance']:.0%}"
    )


def _strips(pair: _Pair, pictures: Mapping[str, bytes]) -> list[Strip]:
    strips = []
    shown = pair.samples[pair.samples["place"] < _MOST_SHOWN]
    for (finding, kind, place, end), rows in shown.groupby(
        ["finding", "kind", "place", "end"], sort=False
    ):
        title = _ENDS[end] if finding != "agreement" else "most" if end == "high" else "least"
        title += f": {words}" if (words := rows["marked_by"].iloc[0]) else ""
        cards = [Card(row.text or row.id, pictures.get(row.id)) for row in rows.itertuples()]
        strips.append(Strip(title, cards, _heading(pair, finding, kind, place) * (end != "low")))
    return strips


def sections(
    found: Findings, name_of: Callable[[str], str] = str, pictures: Mapping[str, bytes] = {}
) -> list[Section]:
    """`name_of` gives a model's name on the page, and `pictures` has a JPEG for samples by id."""
    if "explained_rows" not in found.tables:
        return []
    pair = _Pair(found, name_of)
    differing, plots, labelled = _by_label(pair)
    causes, carriers = _carriers(pair)
    text = [
        " ".join([_agreed(pair), *differing]),
        " ".join(_disagreed(pair, kind) for kind in _SIDES),
        " ".join([_METHOD, *causes]),
    ]
    if pair.samples["marked_by"].any():
        text[-1] += " Quoted words are far commoner in those samples' texts than in the others'."
    title = "What the closest pair agrees and disagrees about"
    return [Section(title, text, plots, [*labelled, *carriers], _strips(pair, pictures))]
