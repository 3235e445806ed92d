"""A map that is fitted with no pairs, on paired rows that are split so as to hide the pairs."""

import sys
import warnings
from typing import Any

import numpy as np

from prh_jax import maps
from prh_jax.analysis import map_intervals, statistics
from prh_jax.analysis.alignment import Rows
from prh_jax.errors import UserError, require
from prh_jax.maps import scoring
from prh_jax.maps.unpaired.spaces import FEWEST_ROWS
from prh_jax.metrics.permutations import by_shuffled_units

_TESTED_SHARE, _MOST_TESTED = 0.2, 2000


def split(rows: Rows, units: Rows, seed: int) -> tuple[Rows, Rows, Rows]:
    """Some `rows` to test on, some for a and some for b. No unit is in two of these parts."""
    codes = np.unique(units[rows], return_inverse=True)[1]
    order = by_shuffled_units(codes, np.random.default_rng(seed))
    tested = min(round(_TESTED_SHARE * len(rows)), _MOST_TESTED)
    # A unit goes whole to the part in which its first row falls.
    firsts = np.unique(codes[order], return_index=True)[1]
    parts = np.searchsorted([tested, (len(rows) + tested) / 2], firsts, side="right")[codes]
    test, of_a, of_b = (rows[parts == part] for part in range(3))
    require(
        min(len(of_a), len(of_b)) >= FEWEST_ROWS,
        f"maps=unpaired needs {FEWEST_ROWS} rows for each side, and these {len(units):,} leave "
        f"{min(len(of_a), len(of_b)):,}; give thousands of rows, or choose another kind of map.",
    )
    return test, of_a, of_b


def _scores(found: maps.UnpairedMap, x: np.ndarray, y: np.ndarray, units: Rows) -> dict[str, Any]:
    """The columns of one direction. Its intervals are over the tested rows, for this one map."""
    scored = scoring.score(found, x, y)
    columns = map_intervals.Estimate(scored.r2).columns("r2")
    draws = len(np.unique(units))
    recalls = scored.hits.mean(axis=0)
    variances = map_intervals.variance_of_sum((scored.hits - recalls) / len(x), units)
    for k, recall, variance in zip(scoring.KS, recalls, variances, strict=True):
        estimate = map_intervals.wilson(recall, variance, statistics.student(draws), len(x), draws)
        columns |= estimate.columns(f"recall_{k}")
        columns[f"chance_{k}"] = min(k / len(x), 1)
    columns |= {"gallery": float(len(x)), "foscttm": maps.retrieval(found.transform(x), y).foscttm}
    return columns | {"agreement": found.agreement, "trusted": found.trusted}


def evaluate(x: np.ndarray, y: np.ndarray, rows: Rows, units: Rows, seed: int) -> list[dict]:
    """The columns of `maps.csv` for the map from x to y, and then for the same map reversed."""
    test, of_a, of_b = split(rows, units, seed)
    try:
        with warnings.catch_warnings(action="ignore"):  # the table says whether it is trusted
            found = maps.fit_unpaired(x[of_a], y[of_b], seed=seed, progress=sys.stderr.isatty())
    except ValueError as error:
        raise UserError(f"maps=unpaired: {error}") from None
    sizes = {"n": len(test), "fitted_on": min(len(of_a), len(of_b))}
    return [
        sizes | _scores(found, x[test], y[test], units[test]),
        sizes | _scores(found.reversed(), y[test], x[test], units[test]),
    ]
