"""The one rule that turns per-seed measures into a verdict. It is fixed in advance of any run.

The verdict is positive if Student's 95% interval over seeds lies above zero for every measure, and
negative if it lies below zero for any. Otherwise the run is inconclusive. So is a run whose
calibrated scores are all zero, which is a lack of evidence.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from prh_jax.analysis.statistics import over_seeds


def judge(
    by_seed: pd.DataFrame,
    keys: list[str],
    measures: Sequence[str],
    words: tuple[str, str] = ("converges", "does not converge"),
) -> pd.DataFrame:
    """A row for each group of `keys`: each measure's mean, `_low` and `_high`, and `verdict`."""
    found = [over_seeds(by_seed, keys, name) for name in measures]
    table = found[0][keys].copy()
    for name, each in zip(measures, found, strict=True):
        table[[name, f"{name}_low", f"{name}_high"]] = each[["mean", "low", "high"]]
    above = np.all([each["low"] > 0 for each in found], axis=0)
    below = np.any([each["high"] < 0 for each in found], axis=0)
    return table.assign(verdict=np.select([above, below], words, "inconclusive"))
