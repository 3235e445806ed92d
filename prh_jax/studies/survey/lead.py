"""The sentences that open a survey's report."""

from collections.abc import Sequence

import pandas as pd

from prh_jax.reporting import shared
from prh_jax.reporting.page import interval, number
from prh_jax.studies.survey.figures import Models, seen_from

_MOST_NAMED = 5


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _counts(ranked: pd.DataFrame, alpha: float) -> str:
    gains = ranked["gain_p_corrected"].dropna()
    text = (
        f"On {ranked['n'].iloc[0]:,} samples, {(ranked['p_corrected'] <= alpha).sum()} of "
        f"{len(ranked)} pairs of models are more alike than chance"
    )
    if len(gains):
        text += (
            f", and {(gains <= alpha).sum()} of {len(gains)} more than with either model untrained"
        )
    return text + ", after correcting for the number of pairs" * (len(ranked) > 1) + "."


def _closest(models: Models, best: pd.Series, ranked: pd.DataFrame) -> str:
    none_across = ranked["across"].any() and not best["across"]
    return "No pair across modalities is more alike than chance. " * bool(none_across) + (
        f"The closest{' across modalities' * bool(best['across'])}, by their excess over chance, "
        f"are {models.short[best['model_a']]} ({best['point_a']}) and "
        f"{models.short[best['model_b']]} ({best['point_b']}), with a "
        f"{shared.METRIC_NAMES[best['metric']]} of "
        f"{interval(best['score'], best['low'], best['high'])}, where chance is "
        f"{number(best['chance'])}."
    )


def _gain(best: pd.Series) -> list[str]:
    if pd.isna(best["gain_p_corrected"]):
        return []
    gain = interval(best["gain"], best["gain_low"], best["gain_high"])
    return [f"Their gain over the strongest untrained control is {gain}."]


def against_baselines(models: Models, tested: pd.DataFrame) -> pd.DataFrame:
    """The rows of `differences.csv` that test a model against the baseline of its own column."""
    rows = tested[tested["model_b"].isin(models.baselines)]
    own = [models.may_read(a, b) for a, b in zip(rows["model_a"], rows["model_b"], strict=True)]
    return rows.loc[own]


def _baselines(
    models: Models, best: pd.Series, trained: pd.DataFrame, tested: pd.DataFrame, alpha: float
) -> list[str]:
    """Sentences on the models that a baseline equals or beats in aligning with the closest pair."""
    rows = against_baselines(models, tested).dropna(subset="p_value")
    pair, sentences, is_tested = (best["model_a"], best["model_b"]), [], False
    for reference, partner in (pair, pair[::-1]):
        for baseline in (x for x in models.baselines if models.may_read(partner, x)):
            rivals = rows[(rows["reference"] == reference) & (rows["model_b"] == baseline)]
            is_tested |= partner in rivals["model_a"].values
            names, clear = rivals["model_a"].map(models.short), rivals["p_value"] <= alpha
            behind, level = [*names[clear & (rivals["difference"] < 0)]], [*names[~clear]]
            if not (behind or level):
                continue
            row = seen_from(trained, reference, baseline).iloc[0]
            verdicts = [f"is ahead of {_listed(behind)}"] if behind else []
            verdicts += [f"cannot be told from {_listed(level)}"] if level else []
            sentences.append(
                f"A baseline with no network does as well as {len(behind) + len(level)} of "
                f"{len(rivals)} models with {models.short[reference]}: {baseline} scores "
                f"{interval(row['score'], row['low'], row['high'])}, where chance is "
                f"{number(row['chance'])}, which {', and '.join(verdicts)}."
            )
    if is_tested and not sentences:
        return ["They clearly beat the baselines with no network."]
    return sentences


def _embeddings(models: Models, real: pd.DataFrame) -> list[str]:
    """A caution if, among the significant pairs in `real`, a best layer is just the embeddings."""
    first = [
        (real[f"point_{side}"] == "layer0")
        & (real[f"model_{side}"].map(models.table["layers"]) > 1)
        for side in "ab"
    ]
    names = pd.concat([real["model_a"][first[0]], real["model_b"][first[1]]]).unique()
    if not len(names):
        return []
    given = (models.table["modality"][names] == "features").any()
    return [
        f"In {(first[0] | first[1]).sum()} of the {len(real)} pairs"
        f"{' across modalities' * bool(real['across'].all())} that are above chance, the best "
        f"layer of {_listed([models.short[name] for name in names]).replace(' and ', ' or ')} is "
        f"layer0, which {'in most networks ' * bool(given)}is just the embeddings."
    ]


def _differences(models: Models, tested: pd.DataFrame, alpha: float) -> list[str]:
    tested = tested[~tested["model_b"].isin(models.baselines)]
    sentence = (
        f"Of {len(tested):,} differences between two models' alignment with a third, "
        f"{(tested['p_value'] <= alpha).sum():,} are significant after Holm's correction."
    )
    return [sentence] * bool(len(tested))


def write(
    models: Models,
    trained: pd.DataFrame,
    ranked: pd.DataFrame,
    tested: pd.DataFrame,
    alpha: float,
    carried: Sequence[str],
) -> str:
    """The report's first paragraph.

    `trained` has every trained pair's row of `calibration.csv`, `ranked` those with no baseline,
    the best first, and `tested` the rows of `differences.csv`. `carried` says what carries the
    closest pair's alignment.
    """
    if ranked["score"].isna().all():
        metric = shared.METRIC_NAMES[ranked["metric"].iloc[0]]
        return f"{metric} is undefined for every pair; see the notes."
    real = ranked[ranked["p_corrected"] <= alpha]
    if not len(real):
        return f"{_counts(ranked, alpha)} So no pair is named the closest."
    best = real.iloc[0]
    sentences = [
        _counts(ranked, alpha),
        _closest(models, best, ranked),
        *carried,
        *_gain(best),
        *_baselines(models, best, trained, tested, alpha),
        *_embeddings(models, real[real["across"] == best["across"]]),
        *_differences(models, tested, alpha),
    ]
    return " ".join(sentences)
