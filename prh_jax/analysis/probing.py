"""Linear probes of every point, as rows of `probes.csv`."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from prh_jax import probes
from prh_jax.analysis.alignment import Rows, Side
from prh_jax.backend import sharded, threads
from prh_jax.maps.folds import split
from prh_jax.metrics.numerics import centring


def _varying(targets: np.ndarray) -> Bool[np.ndarray, " targets"]:
    """Which columns are worth a probe. Any features, noise included, predict a constant."""
    varies = (targets != targets[0]).any(axis=0)
    if not varies.all():
        warnings.warn(
            f"{(~varies).sum()} of {len(varies)} probe targets have the same value in every "
            "sample, so they get no score.",
            RuntimeWarning,
            stacklevel=3,
        )
    return varies


def probe_points(
    side: Side, labels: Int[np.ndarray, "n targets"], groups: Rows | None, folds: int, c: float
) -> pd.DataFrame:
    """Cross-validated accuracy for each point and each column of `labels`, which `cell` counts.

    A constant column gets NaN.
    """
    varies = _varying(labels)

    def probe(point: str) -> pd.DataFrame:
        cells = 1 + np.arange(len(varies))
        table = pd.DataFrame(
            {"point": point, "cell": cells, "accuracy": np.nan, "majority": np.nan}
        )
        if not varies.any():
            return table
        x: Any = side.layers[point]
        # Shards are in float32, so a float64 layer's offset, which no probe sees, goes first.
        x = sharded.divide_rows(centring.whole(x)) if sharded.outgrows_device(x.size) else x
        y = labels[:, varies]
        result = probes.cross_validate(x, y, folds=folds, groups=groups, c=c, seed=side.seed)
        if not np.all(result.converged):
            message = f"A probe of {side.model} at {point} stopped before it had converged."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        table.loc[varies, "accuracy"] = result.accuracy.mean(axis=0)
        table.loc[varies, "majority"] = result.majority.mean(axis=0)
        return table

    return _table(threads.concurrently(probe, side.layers), side, groups)


def probe_quantities(
    side: Side, values: Float[np.ndarray, "n targets"], groups: Rows | None, folds: int
) -> pd.DataFrame:
    """The R² of a ridge probe's held-out predictions, for each point and each column of `values`.

    The folds are pooled, since a target may hardly vary within one, as an age within a subject.
    A constant column gets NaN.
    """
    from sklearn.preprocessing import StandardScaler

    splits = split(len(values), folds, groups, side.seed)
    variance = np.where(_varying(values), values.var(axis=0), np.nan)

    def probe(point: str) -> pd.DataFrame:
        predicted = np.empty_like(values)
        for train, test in splits:
            x = side.layers[point].astype(np.float64)
            x = StandardScaler().fit(x[train]).transform(x, copy=False)
            together = None if groups is None else groups[train]
            fitted = probes.RidgeProbe().fit(x[train], values[train], groups=together)
            predicted[test] = fitted.predict(x[test])
        r2 = 1 - np.square(values - predicted).mean(axis=0) / variance
        return pd.DataFrame({"point": point, "cell": 1 + np.arange(len(r2)), "r2": r2})

    return _table([probe(point) for point in side.layers], side, groups)


def _table(parts: list[pd.DataFrame], side: Side, groups: Rows | None) -> pd.DataFrame:
    kind = "plain" if groups is None else "grouped"
    return pd.concat(parts).assign(model=side.model, state=side.state, seed=side.seed, folds=kind)
