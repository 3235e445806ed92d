"""The agreement of the rows that share a label, and whether it differs from the others'."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from prh_jax import arrays
from prh_jax.analysis.corrections import holm
from prh_jax.metrics.intervals import FEWEST_UNITS, neighbour_terms
from prh_jax.metrics.intervals.neighbour_terms import Sum
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.metrics.permutations import Codes

COLUMNS = ["column", "label", "n", "score", "chance", "low", "high", "p_value"]
# Fractional numbers with more values than this are a quantity, which is cut into equal ranges.
_MOST_LEVELS, _RANGES = 20, 5
# Each interval takes a pass over all rows, so only a column's commonest labels get one.
_MOST_INTERVALS = 200


class Column(NamedTuple):
    """A label for each row: `names[codes[i]]`. `quantity` has the numbers that were cut, if any."""

    codes: Codes
    names: list[Any]
    quantity: np.ndarray | None = None


def _column(given: Any, name: str, n: int) -> Column:
    codes = np.asarray(arrays.as_codes(given, name, n), int)
    values = np.asarray(arrays.as_array(given, name))
    if values.dtype.kind != "f" or codes.max() < _MOST_LEVELS:
        return Column(codes, values[np.unique(codes, return_index=True)[1]].tolist())
    edges = np.quantile(values, np.arange(1, _RANGES) / _RANGES, method="lower")
    codes = np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
    ranges = [values[codes == code] for code in range(codes.max() + 1)]
    # Four digits may not tell two ranges apart, as of timestamps.
    for digits in range(4, 18):
        names = [f"{x.min():.{digits}g} to {x.max():.{digits}g}" for x in ranges]
        if len(set(names)) == len(names):
            break
    return Column(codes, names, values)


def as_columns(labels: Any, n: int) -> dict[str, Column]:
    """One array of labels, or a dict or a DataFrame of several, by name."""
    if labels is None:
        return {}
    if isinstance(labels, Mapping | pd.DataFrame):
        return {name: _column(labels[name], f"labels[{name!r}]", n) for name in labels}
    name = labels.name if isinstance(labels, pd.Series) and labels.name else "labels"
    return {str(name): _column(labels, "labels", n)}


def _of_column(column: Column, sample: Sample, overlaps: Sum, k: int) -> pd.DataFrame:
    codes, n = column.codes, len(column.codes)
    ruled_out = 1 if sample.exclude is None else np.bincount(sample.exclude)[sample.exclude]
    sizes = np.bincount(codes)
    scores, chances = (
        np.bincount(codes, x) / sizes for x in (overlaps.own, np.full(n, k / (n - ruled_out)))
    )
    units = np.bincount(np.unique([codes, sample.units], axis=1)[0])
    everyone = neighbour_terms.terms_of_subset(sample, overlaps, np.ones(n, bool), 0).totals()
    tested = np.full((len(sizes), 3), np.nan)
    for code in np.argsort(-units, kind="stable")[:_MOST_INTERVALS]:
        if units[code] < FEWEST_UNITS:
            break
        # A few rows may all score alike by luck. They vary at least as a count of matches does.
        rate = np.clip(scores[code], chances[code], 1 - chances[code])
        least = rate * (1 - rate) / (k * sizes[code])
        spread = neighbour_terms.terms_of_subset(sample, overlaps, codes == code, least).totals()
        tested[code, :2] = np.clip(spread.interval(scores[code]), 0, 1)
        if sizes[code] < n:
            contrast, others = (spread - everyone).variance(), n / sizes[code] - 1
            variance = max(contrast.estimate, everyone.variance().estimate * others)
            t = abs(scores[code] - overlaps.own.mean()) / np.sqrt(variance)
            tested[code, 2] = 2 * scipy.special.stdtr(contrast.freedom, -t)
    table = pd.DataFrame({"label": column.names, "n": sizes, "score": scores, "chance": chances})
    return table.assign(low=tested[:, 0], high=tested[:, 1], p_value=tested[:, 2])


def table(columns: dict[str, Column], sample: Sample, overlaps: Sum, k: int) -> pd.DataFrame:
    """`Explanation.by_label`."""
    if not columns:
        return pd.DataFrame(columns=COLUMNS)
    parts = [_of_column(x, sample, overlaps, k).assign(column=name) for name, x in columns.items()]
    found = pd.concat(parts, ignore_index=True)
    return found.assign(p_value=holm(found["p_value"].to_numpy()))[COLUMNS]
