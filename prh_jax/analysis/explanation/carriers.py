"""How much of an alignment one unit, the rows' norms, or a column of labels accounts for."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from prh_jax.analysis.alignment import CHANCE_PERMUTATIONS
from prh_jax.analysis.explanation.by_label import Column
from prh_jax.metrics import grid, permutations, registry
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.metrics.permutations import Codes

COLUMNS = ["kind", "cause", "share"]
# A quantity is held fixed by shuffling rows in runs of this many, in its order. In labels that are
# much smaller, a shuffle would leave so many rows in place that any column would seem a carrier.
_RUN, _FEWEST_PER_LABEL = 5, 3
# A score within this many standard deviations of chance leaves only noise to be shared out.
_CLEAR = 4


def _runs(quantity: np.ndarray, units: Codes, rng: np.random.Generator) -> Codes:
    """Labels that hold a quantity nearly fixed. Ties must not keep the order of the rows.

    Each row in turn joins the first run that has room and no row of its block. Two rows of a block
    are alike in all else too, so swapping them would keep the alignment whatever the quantity.
    """
    runs, sizes, first_open = np.empty_like(units), np.zeros(len(units) + 1, int), 0
    first_allowed = np.zeros(units.max() + 1, int)
    for row in np.lexsort([rng.random(len(quantity)), quantity]):
        run = runs[row] = max(first_open, first_allowed[units[row]])
        first_allowed[units[row]] = run + 1
        sizes[run] += 1
        first_open += int(sizes[first_open] == _RUN)
    return runs


def table(
    sample: Sample, columns: dict[str, Column], metric: str, options: dict[str, Any]
) -> pd.DataFrame:
    """`Explanation.carriers`, by any metric with its `options`."""
    a, b, seed = sample.a, sample.b, sample.seed
    options = options | ({"seed": seed} if registry.find(metric).neighbours else {})

    def score_and_null(
        a: np.ndarray, b: np.ndarray, fixed: Codes | None = None
    ) -> tuple[float, Float[np.ndarray, " permutations"]]:
        # Rows move singly. Whole blocks could hardly move at all within small labels.
        drawn = permutations.draw(len(a), CHANCE_PERMUTATIONS, fixed, None, seed, check=False)
        with warnings.catch_warnings(action="ignore"):  # a layer may be constant without its unit
            scores = np.asarray(grid.permuted_grids(a, b, metric, drawn, **options), float).ravel()
        return scores[0], scores[1:]

    score, null = score_and_null(a, b)
    chance = null.mean()
    if not score - chance > _CLEAR * null.std(ddof=1):
        return pd.DataFrame(columns=COLUMNS)
    rng, rows = np.random.default_rng(seed), []
    if min(a.shape[1], b.shape[1]) > 1:
        i, j = (int(x.var(axis=0, dtype=float).argmax()) for x in (a, b))
        # The units are silenced and not deleted, since a user's metric may expect this width.
        x, y = (z * (np.arange(z.shape[1]) != unit) for z, unit in ((a, i), (b, j)))
        without, null = score_and_null(x, y)
        left = np.nan_to_num(without - null.mean())
        rows.append(("unit", f"units {i} and {j}", score - chance - left))
    fixed = {
        ("column", name): x.codes if x.quantity is None else _runs(x.quantity, sample.units, rng)
        for name, x in columns.items()
    }
    for side, x in (("a", a), ("b", b)):
        fixed["norm", side] = _runs(np.einsum("nd,nd->n", x, x, dtype=float), sample.units, rng)
    for (kind, name), labels in fixed.items():
        if len(labels) >= _FEWEST_PER_LABEL * (labels.max() + 1):
            rows.append((kind, name, score_and_null(a, b, labels)[1].mean() - chance))
    found = pd.DataFrame(rows, columns=COLUMNS)
    found["share"] = (found["share"] / (score - chance)).clip(0, 1)
    return found.sort_values("share", ascending=False, ignore_index=True)
