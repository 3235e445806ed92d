"""How much of an alignment one unit, the rows' norms, or a column of labels accounts for."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from prh_jax.analysis.alignment import CHANCE_PERMUTATIONS
from prh_jax.analysis.explanation.by_label import Column
from prh_jax.metrics import calibration
from prh_jax.metrics.permutations import Codes

COLUMNS = ["kind", "cause", "share"]
# A quantity is held fixed by shuffling rows in runs of this many, in its order. In labels that are
# much smaller, a shuffle would leave so many rows in place that any column would seem a carrier.
_RUN, _FEWEST_PER_LABEL = 5, 3


def _runs(quantity: np.ndarray, rng: np.random.Generator) -> Codes:
    """Labels that hold a quantity nearly fixed. Ties must not keep the order of the rows."""
    order = np.lexsort([rng.random(len(quantity)), quantity])
    return np.argsort(order) // _RUN


def table(
    a: np.ndarray,
    b: np.ndarray,
    columns: dict[str, Column],
    metric: str,
    options: dict[str, Any],
    seed: int,
) -> pd.DataFrame:
    """`Explanation.carriers`, by any metric with its `options`."""

    def score_and_chance(
        a: np.ndarray, b: np.ndarray, fixed: Codes | None = None
    ) -> tuple[float, float]:
        arguments = CHANCE_PERMUTATIONS, fixed, None, seed
        with warnings.catch_warnings(action="ignore"):  # no p-value is taken
            scores = calibration.permuted_scores(a, b, metric, *arguments, **options)
        return scores[0].item(), scores[1:].mean()

    score, chance = score_and_chance(a, b)
    if not score > chance:
        return pd.DataFrame(columns=COLUMNS)
    rng, rows = np.random.default_rng(seed), []
    if min(a.shape[1], b.shape[1]) > 1:
        i, j = (int(x.var(axis=0, dtype=float).argmax()) for x in (a, b))
        # The units are silenced and not deleted, since a user's metric may expect this width.
        x, y = (z * (np.arange(z.shape[1]) != unit) for z, unit in ((a, i), (b, j)))
        left = np.subtract(*score_and_chance(x, y))
        rows.append(("unit", f"units {i} and {j}", score - chance - left))
    fixed = {
        ("column", name): x.codes if x.quantity is None else _runs(x.quantity, rng)
        for name, x in columns.items()
    }
    for side, x in (("a", a), ("b", b)):
        fixed["norm", side] = _runs(np.einsum("nd,nd->n", x, x, dtype=float), rng)
    for (kind, name), labels in fixed.items():
        if len(labels) >= _FEWEST_PER_LABEL * (labels.max() + 1):
            try:
                rows.append((kind, name, score_and_chance(a, b, labels)[1] - chance))
            except ValueError:  # these labels and `exclude` together leave nothing to shuffle
                continue
    found = pd.DataFrame(rows, columns=COLUMNS)
    found["share"] = (found["share"] / (score - chance)).clip(0, 1)
    return found.sort_values("share", ascending=False, ignore_index=True)
