"""For each model, which of two others is further above chance with it."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from prh_jax.analysis.corrections import holm
from prh_jax.metrics.intervals import best_pair
from prh_jax.studies.survey import pairs
from prh_jax.workdir.tables import Tables

COLUMNS = ("reference", "model_a", "model_b", "difference", "low", "high", "p_uncorrected")


def between(
    names: Sequence[str],
    baselines: Collection[str],
    scored: Mapping[tuple[str, str], Tables],
    seed: int,
) -> Tables:
    """`scored` has each pair in one order, or for a directed metric in both."""
    rows = []
    for reference in (name for name in names if name not in baselines):
        contests = {
            other: pairs.contest(scored.get((reference, other)) or scored[other, reference])
            for other in names
            if other != reference
        }
        for (a, with_a), (b, with_b) in itertools.combinations(contests.items(), 2):
            if a not in baselines:  # they come last, and are not set against each other
                found = best_pair.contrast(with_a, with_b, seed=seed)
                rows.append((reference, a, b, with_a.score - with_b.score, *found))
    table = pd.DataFrame(rows, columns=list(COLUMNS))
    # The baselines are corrected apart, so that they change no finding about the models.
    families = table.groupby(table["model_b"].isin(baselines))["p_uncorrected"]
    table.insert(6, "p_value", families.transform(lambda p: holm(p.to_numpy(float))))
    return {"differences": table}
