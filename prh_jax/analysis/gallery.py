"""How mutual kNN changes with the number of rows among which neighbours are sought."""

import dataclasses
import math
import warnings

import numpy as np
import pandas as pd

from prh_jax import metrics
from prh_jax.analysis import alignment, peak_memory
from prh_jax.analysis.alignment import Null, Side
from prh_jax.analysis.limits import Need
from prh_jax.metrics.mutual_knn import overlap
from prh_jax.metrics.permutations import by_shuffled_units
from prh_jax.settings.common import Config

# k = n / 100 makes the neighbour lists quadratic in the gallery.
LARGEST = 32_768


def _of_independent_rows(
    a: np.ndarray, b: np.ndarray, ks: list[int], config: Config
) -> list[tuple[float, float]]:
    """Mutual kNN and its chance level for each k, from one search for the largest k."""
    options = alignment.options("mutual_knn", config.analysis)
    options["k"] = max(ks)
    first, second = (
        np.asarray(metrics.nearest_neighbors(x, seed=config.seed + side, **options))
        for side, x in enumerate((a, b))
    )
    return [(float(overlap(first[:, :k], second[:, :k]).mean()), k / (len(a) - 1)) for k in ks]


def _under_null(
    a: np.ndarray, b: np.ndarray, k: int, null: Null, config: Config
) -> tuple[float, float]:
    """Mutual kNN, and its chance level by permutation, for rows that are not independent."""
    first, second = (Side("", "trained", config.seed, {"": x}) for x in (a, b))
    settings = Config(seed=config.seed, analysis=dataclasses.replace(config.analysis, k=k))
    try:
        with warnings.catch_warnings(action="ignore"):  # no p-value is taken
            result = alignment.against_chance(first, second, "mutual_knn", null, settings)
    except ValueError:  # so small a gallery has too few blocks
        return math.nan, math.nan
    return result.score, result.chance


def by_size(a: np.ndarray, b: np.ndarray, null: Null, config: Config) -> pd.DataFrame:
    """Mutual kNN on nested random galleries, with k fixed and with k a hundredth of the gallery."""
    rng = np.random.default_rng(config.seed)
    # Blocks enter whole, as they would in a smaller sample.
    order = by_shuffled_units(null.units(len(a)), rng)[:LARGEST]
    sizes = [len(order) >> halvings for halvings in (4, 3, 2, 1)]
    rows = []
    for n in [*(size for size in sizes if size >= max(100, 2 * config.analysis.k)), len(order)]:
        ks = {"fixed": config.analysis.k, "n/100": max(1, round(n / 100))}
        if null.name == "rows":
            found = _of_independent_rows(a[order[:n]], b[order[:n]], [*ks.values()], config)
        else:
            part = np.sort(order[:n])
            found = [_under_null(a[part], b[part], k, null.take(part), config) for k in ks.values()]
        for (rule, k), (score, chance) in zip(ks.items(), found, strict=True):
            rows.append({"rule": rule, "n": n, "k": k, "score": score, "chance": chance})
    return pd.DataFrame(rows)


def need(n: int, width: int, k: int, prefix: str = "") -> Need:
    """The memory to search one layer for k neighbours, or for the n / 100 of `by_size`."""
    neighbours = max(n * (k + 50), min(n, LARGEST) ** 2 // 100)
    work = f"{prefix}Finding the neighbours of {n:,} rows"
    remedy = "use fewer rows, narrower layers or a lower analysis.k"
    # Eight float32 copies of the layer, and each neighbour's candidates with their scores.
    return Need(
        work, remedy, device=32 * n * width / peak_memory.shards(n * width) + 64 * neighbours
    )
