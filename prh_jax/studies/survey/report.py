"""The report of a survey."""

import numpy as np
import pandas as pd

from prh_jax.reporting import explained, maps, shared
from prh_jax.reporting.findings import Findings
from prh_jax.reporting.page import Card, Section, Strip, interval
from prh_jax.studies.model_features import pairs
from prh_jax.studies.survey import figures, lead
from prh_jax.studies.survey.figures import Models
from prh_jax.studies.survey.scores import OWN_COLUMNS
from prh_jax.workdir import ownership

_MOST_ROWS = 500
_QUANTILES = {1: "the most agreement", 0.5: "median agreement"}


def _only(table: pd.DataFrame, metric: str, kind: str) -> pd.DataFrame:
    return table[(table["metric"] == metric) & (table["preprocess"] == kind)]


def _states(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Scores less chance, by a panel's title: the trained pairs, and each one's best control."""
    rows = shared.above_chance(rows)
    controls = rows[~pairs.is_trained(rows)].sort_values("score", ascending=False)
    strongest = controls.drop_duplicates(["model_a", "model_b"])
    states = {"trained": rows[pairs.is_trained(rows)], "strongest untrained control": strongest}
    return {state: part for state, part in states.items() if len(part)}


def _title(metric: str) -> str:
    return f"{shared.METRIC_NAMES[metric]} above chance"


def _shown(models: Models, table: pd.DataFrame) -> pd.DataFrame:
    """The rows that fit on the page, with the models' short names."""
    named = [name for name in ("reference", "model_a", "model_b", "model") if name in table]
    return table.assign(**{name: table[name].map(models.short) for name in named}).head(_MOST_ROWS)


def _leads(rows: pd.DataFrame, a: str, b: str, by: str) -> pd.DataFrame:
    """Rows of `differences.csv`, under these headings for the two models and their difference."""
    table = rows[["reference", "model_a", "model_b"]].rename(columns={"model_a": a, "model_b": b})
    table[by] = list(map(interval, rows["difference"], rows["low"], rows["high"]))
    return table.assign(p=rows["p_value"])


def _pairs(found: Findings, models: Models) -> Section:
    calibration = found["calibration"]
    text = [
        shared.best_pair_method(calibration["null"].iloc[0], found.config["analysis"]),
        f"{shared.READING_SCORES} Here p is corrected for the number of pairs of models, by "
        "Westfall and Young's method.",
    ]
    if not pairs.is_trained(calibration).all():
        text.append(
            "Networks that read related inputs can beat chance untrained. The gain is a pair's "
            "excess over chance less that of its strongest control, in which one model or both "
            "have random weights. Its interval allows for the seeds of those untrained twins, and "
            "the count at the top for the number of pairs, by Holm's method. A feature file with "
            "no twin is only set, as it is, against the other model's."
        )
    kind, plots, tables = calibration["preprocess"].iloc[0], [], []
    for metric in calibration["metric"].unique():
        states = _states(_only(calibration, metric, kind))
        plots.append(figures.pair_map(models, states, f"pairs_{metric}", _title(metric)))
    trained = calibration[pairs.is_trained(calibration)]
    counted = trained[~pairs.has_baseline(trained, models.baselines)]
    for _, rows in counted.groupby(["preprocess", "metric"], sort=False):
        rows = models.ranked(rows.assign(p_value=rows["p_corrected"]))
        keys = ["model_a", "point_a", "model_b", "point_b", "metric", "preprocess"]
        tables.append(shared.calibration_table(_shown(models, rows), keys))
    return Section("Every pair", text, plots, tables)


def _baselines(models: Models, trained: pd.DataFrame, tested: pd.DataFrame) -> list[Section]:
    if not models.baselines:
        return []
    text = (
        "Some alignment needs no network. The baselines are words (TF-IDF counts, without the "
        "commonest English words), pixels (a thumbnail, and a histogram of colours) and spectrum "
        "(log-mel levels, averaged and over time), where the table has such a column. The first "
        "table sets each model against the baseline of its inputs: by how much is it the further "
        "above chance with a reference? Its p-values have Holm's correction, and its intervals "
        "none. The second has the baselines' own scores, with p uncorrected."
    )
    rows = lead.against_baselines(models, tested)
    rivals = zip(rows["reference"], rows["model_a"], strict=True)
    rows = _shown(models, rows.loc[[a in models.partners(x) for x, a in rivals]])
    leads = _leads(rows, "model", "baseline", by="the model leads by")
    own = _shown(models, models.ranked(trained[pairs.has_baseline(trained, models.baselines)]))
    scores = shared.calibration_table(own, ["model_a", "point_a", "model_b", "point_b"])
    return [Section("Without a network", [text], tables=[leads, scores.drop(columns="gain")])]


def _trends(models: Models, states: dict[str, pd.DataFrame], title: str) -> list[Section]:
    """Alignment against the models' sizes, and against each of the user's scores."""
    columns = [name for name in models.table if name not in OWN_COLUMNS]
    names = ["against_size", *(f"against_score_{i}" for i in range(1, len(columns)))]
    plots = [
        figures.against(models, states, *each, title) for each in zip(columns, names, strict=True)
    ]
    rows = []
    for column, reference in ((x, y) for x in columns for y in models.references()):
        partners = models.table[column][models.partners(reference)].dropna()
        scores = [
            figures.seen_from(states["trained"], reference, x)["score"].item()
            for x in partners.index
        ]
        if len(partners) > 2 and partners.nunique() > 1 and len(set(scores)) > 1:
            rho = partners.corr(pd.Series(scores, partners.index), "spearman")
            rows.append((models.short[reference], column, len(partners), rho))
    text = (
        "The hypothesis says that better models are more aligned. Each panel fixes one model, "
        "and shows the models of other modalities, if there are any. A few models that differ in "
        "data, objective and size at once cannot establish a trend, so Spearman's correlation is "
        "given as a description, with no test."
    )
    table = pd.DataFrame(rows, columns=["alignment with", "against", "models", "Spearman"])
    drawn = [plot for plot in plots if plot]
    section = Section("Do the better models agree more?", [text], drawn, [table] * bool(rows))
    return [section] if drawn else []


def _differences(models: Models, tested: pd.DataFrame, alpha: float, title: str) -> list[Section]:
    tested = tested[~pairs.has_baseline(tested, models.baselines)]
    if not len(tested):
        return []
    # Each row is turned so that model_a is the closer one.
    swapped = tested.rename(columns={"model_a": "model_b", "model_b": "model_a"}).assign(
        difference=-tested["difference"], low=-tested["high"], high=-tested["low"]
    )
    rows = tested.mask(tested["difference"] < 0, swapped[tested.columns], axis=0)
    rivals = ~np.array(list(map(models.across, rows["model_a"], rows["model_b"])))
    across = np.array(list(map(models.across, rows["reference"], rows["model_a"])))
    chosen = next(each for each in (rivals & across, rivals, rivals | True) if each.any())
    rows = rows[chosen].assign(place=rows["reference"].map(models.names.index))
    rows = rows.sort_values(["place", "difference"], ascending=[True, False])
    real = _shown(models, rows[rows["p_value"] <= alpha])
    text = (
        "Is one model really further above chance with a reference than another is? Each test is "
        "paired on the same samples and allows for the choice of layers, which makes it cautious "
        "where both have many layers that are nearly tied. The p-values have Holm's correction for "
        f"all {len(tested):,} tests, and the intervals have none. "
        + ("" if chosen.all() else f"Drawn are {len(rows):,} between two models of one modality. ")
        + "The table has those that are significant, and differences.csv has them all."
    )
    table = _leads(real, "closer", "further", by="by")
    plot = figures.differences(models, rows, alpha, title)
    return [Section("Which model is closer?", [text], [plot], [table] * bool(len(real)))]


def _thumbnails(found: Findings) -> dict[str, bytes]:
    if not ownership.owns(found.path, "thumbnails.npz"):
        return {}
    with (found.path / "thumbnails.npz").open("rb") as stream, np.load(stream) as saved:
        return {name: saved[f"arr_{i}"].tobytes() for i, name in enumerate(saved["ids"].tolist())}


def _neighbours(found: Findings, models: Models) -> Section:
    pictures, strips = _thumbnails(found), []
    table = found["neighbours"].astype({"text": object}).fillna({"text": ""})
    for (_, _, quantile, model), rows in table.groupby(
        ["model_a", "model_b", "quantile", "model"], sort=False
    ):
        first = rows.iloc[0]
        cards = []
        for row in rows.itertuples():
            mark = "query" if row.rank == 0 else "marked" * row.shared
            cards.append(Card(row.text or row.id, pictures.get(row.id), mark))
        which = _QUANTILES.get(quantile, f"agreement at the {quantile:.0%} quantile")
        heading = (
            f"{models.short[first['model_a']]} and {models.short[first['model_b']]}: a sample with "
            f"{which}. They share {first['overlap']:.0%} of its neighbours."
        )
        title = f"{models.short[model]}, {first['point']}"
        strips.append(Strip(title, cards, heading if model == first["model_a"] else ""))
    text = (
        "Each row starts with a sample, and goes on with its nearest neighbours in one model. "
        "Those that both models choose are outlined in green. The samples are spread from the "
        "best agreement to nearly the worst."
    )
    return Section("Neighbours side by side", [text], strips=strips)


def _models(found: Findings) -> Section:
    texts = ["column", "pooling", "features", "revision"]
    table = found["models"].astype(dict.fromkeys(texts, object)).fillna(dict.fromkeys(texts, ""))
    table = table[~table["baseline"]].drop(columns="baseline")
    sizes = ["–" if pd.isna(count) else f"{count:,.0f}" for count in table["parameters"]]
    text = "Parameters are those of the part that was run, such as an encoder without its decoder."
    return Section("The models", [text], tables=[table.assign(parameters=sizes)])


def build(found: Findings) -> tuple[str, str, list[Section]]:
    calibration, alpha = found["calibration"], found.config["analysis"]["alpha"]
    models, (metric, kind) = Models(found["models"]), calibration.iloc[0][["metric", "preprocess"]]
    rows, tested = (_only(found[x], metric, kind) for x in ("calibration", "differences"))
    title, states, trained = _title(metric), _states(rows), rows[pairs.is_trained(rows)]
    ranked = models.ranked(trained[~pairs.has_baseline(trained, models.baselines)])
    cells = shared.above_chance(_only(found["alignment"], metric, kind))
    grids = {"trained": cells[pairs.is_trained(cells)]}
    grids |= {"controls": cells[~pairs.is_trained(cells)]} if len(states) > 1 else {}
    # The tables of an earlier release have no intervals by layer.
    ends = shared.above_chance(found.tables.get("layers", trained[:0]))
    layers = [
        figures.by_layer(models, grids, trained, ends, title),
        figures.layer_grids(models, grids["trained"], ranked.head(2), title),
    ]
    sections = [
        *found.notes(),
        _pairs(found, models),
        *explained.sections(found, models.short.__getitem__, _thumbnails(found)),
        *_baselines(models, trained, tested),
        *_trends(models, states, title),
        *_differences(models, tested, alpha, title),
        Section("Layer by layer", (), layers),
        shared.gallery_section(figures.by_gallery(models, found["gallery_sizes"])),
    ]
    if calibration["preprocess"].nunique() > 1:
        every = calibration[pairs.is_trained(calibration) & (calibration["metric"] == metric)]
        plot = figures.by_preprocessing(models, shared.above_chance(every), title)
        text = f"The other figures are for preprocess={kind}. A sound finding keeps its order here."
        sections.append(Section("Preprocessing", [text], [plot]))
    if "maps" in found.tables:
        rows = found["maps"][found["maps"]["preprocess"] == kind]
        rows = rows.assign(state=np.where(pairs.is_trained(rows), "trained", "untrained"))
        sections.append(maps.section(_shown(models, rows), ["state"]))
    sections += [_neighbours(found, models), _models(found)]
    carried = explained.carried(found, models.short.__getitem__)
    heading = f"A survey of {len(models.names) - len(models.baselines)} models"
    return heading, lead.write(models, trained, ranked, tested, alpha, carried), sections
