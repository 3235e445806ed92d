"""Linear maps between two representations, as rows of `maps.csv`."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from prh_jax import metrics
from prh_jax.analysis import alignment, map_intervals, translation
from prh_jax.analysis.alignment import Rows, Side
from prh_jax.analysis.limits import Need
from prh_jax.errors import require
from prh_jax.maps import fitting, inputs, scoring
from prh_jax.maps.folds import split

# The rows that choose the pair of layers: a quarter of them, within these bounds.
_LEAST_TO_CHOOSE, _MOST_TO_CHOOSE = 8, 1024


def evaluate(
    a: Side,
    b: Side,
    kinds: Sequence[str],
    *,
    points: tuple[str, str] | None = None,
    groups: Rows | None = None,
    folds: int = 5,
    seed: int = 0,
) -> pd.DataFrame:
    """Held-out R² and recall, in a row for each kind of map and each direction.

    Args:
      points: the layer of a and the layer of b. By default the pair with the highest mutual kNN on
        some rows, which may then train a map but never test one.
      groups: a label for each row. Rows that share one are held out together, and count as one
        draw in the intervals.
    """
    n = len(next(iter(a.layers.values())))
    units = np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]
    tested = np.arange(n)
    if points is None and len(a.layers) * len(b.layers) > 1:
        aside = set_aside(units, seed)
        points, tested = _choose(a, b, aside, units, seed), np.delete(tested, aside)
    point_a, point_b = points or (next(iter(a.layers)), next(iter(b.layers)))
    x, y = inputs.as_pair(a.layers[point_a], b.layers[point_b])
    tests = _test_folds(tested, None if groups is None else units, folds, seed)

    keys = alignment.pair_keys(a, b) | {"point_a": point_a, "point_b": point_b}
    design = {"n": len(tested), "chosen_on": n - len(tested)}
    folded = {"folds": "plain" if groups is None else "grouped"}

    def both_ways(kind: str) -> list[dict]:
        if kind == "unpaired":
            return translation.evaluate(x, y, tested, units, seed)
        return [_held_out(*pair, kind, tests, units) for pair in ((x, y), (y, x))]

    table = pd.DataFrame(
        keys | {"kind": kind, "direction": direction, **design, **folded} | scores
        for kind in kinds
        for direction, scores in zip(("a_to_b", "b_to_a"), both_ways(kind), strict=True)
    )
    if table["r2"].isna().any():
        warnings.warn(
            f"A map between {a.model} at {point_a} and {b.model} at {point_b} has no R²: its "
            "target is constant, or has one row, in every fold.",
            RuntimeWarning,
            stacklevel=2,
        )
    return table


def need(n: int, widths_a: Sequence[int], widths_b: Sequence[int], prefix: str = "") -> Need:
    """The memory of `evaluate`, for `limits.require_room`."""
    widths = max(widths_a), max(widths_b)
    size = max(inputs.bytes_needed(n, *widths), inputs.bytes_needed(n, *widths[::-1]))
    return Need(f"{prefix}Fitting maps on {n:,} rows", "use fewer rows, or maps=none", size)


def require_rows(kinds: Sequence[str], units: Rows, chooses: bool, seed: int) -> None:
    """Refuses, before any work, rows too few for an unpaired map. `chooses` layers on some."""
    if "unpaired" in kinds:
        aside = set_aside(units, seed) if chooses else units[:0]
        translation.split(np.delete(np.arange(len(units)), aside), units, seed)


def set_aside(units: Rows, seed: int) -> Rows:
    """The rows that choose the pair: whole groups, at random. Refuses where there are too few."""
    sizes = np.bincount(units)
    order = np.random.default_rng(seed).permutation(len(sizes))
    wanted = np.clip(len(units) // 4, _LEAST_TO_CHOOSE, _MOST_TO_CHOOSE)
    count = min(int(np.searchsorted(sizes[order].cumsum(), wanted)) + 1, len(sizes) - 1)
    aside = np.flatnonzero(np.isin(units, order[:count]))
    require(
        min(len(aside), len(units) - len(aside)) >= _LEAST_TO_CHOOSE,
        f"Maps need {_LEAST_TO_CHOOSE} rows to choose a pair of layers and {_LEAST_TO_CHOOSE} "
        f"others to test on, which {len(units)} rows in {len(sizes)} groups do not give; use more "
        "rows, one layer a side, or maps=none.",
    )
    return aside


def _choose(a: Side, b: Side, rows: Rows, units: Rows, seed: int) -> tuple[str, str]:
    k = min(10, len(rows) // 4)
    # Near-copies are neighbours in every layer, and would hide the differences between layers.
    enough_others = len(rows) - np.bincount(units[rows]).max() >= 2 * k
    exclude = units[rows] if enough_others else None
    with warnings.catch_warnings(action="ignore"):  # The alignment names any constant layer.
        grid = metrics.layer_grid(
            a.take(rows).layers, b.take(rows).layers, k=k, center=True, seed=seed, exclude=exclude
        )
    scores = np.nan_to_num(np.asarray(grid), nan=-1)
    i, j = np.unravel_index(scores.argmax(), scores.shape)
    return list(a.layers)[i], list(b.layers)[j]


def _test_folds(tested: Rows, groups: Rows | None, folds: int, seed: int) -> list[Rows]:
    groups = None if groups is None else groups[tested]
    # Setting rows aside may have left fewer groups than folds.
    folds = min(folds, len(tested if groups is None else np.unique(groups)))
    if folds == 1:
        return [tested]
    return [tested[test] for _, test in split(len(tested), folds, groups, seed)]


def _held_out(
    x: np.ndarray, y: np.ndarray, kind: str, tests: list[Rows], units: Rows
) -> dict[str, float]:
    """The columns of one map. Every tested row counts alike, whatever the size of its fold."""

    def score_without(folds: Sequence[int]) -> dict[int, scoring.RowScores]:
        train = np.delete(np.arange(len(x)), np.concatenate([tests[fold] for fold in folds]))
        require(len(train), "All rows are in one group, so none is left to fit a map; give more.")
        fitted = fitting.fit_checked(x[train], y[train], kind, None, units[train])
        return {fold: scoring.score(fitted, x[tests[fold]], y[tests[fold]]) for fold in folds}

    fold_units = [units[test] for test in tests]
    r2, *recalls = map_intervals.estimate(score_without, fold_units, is_ridge=kind == "ridge")
    sizes = np.array([len(test) for test in tests])

    columns = r2.columns("r2")
    for k, recall in zip(scoring.KS, recalls, strict=True):
        columns |= recall.columns(f"recall_{k}")
        columns[f"chance_{k}"] = np.minimum(k, sizes).sum() / sizes.sum()
    return columns | {"gallery": float(sizes.mean())}
