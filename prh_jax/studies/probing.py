"""Linear probes of every point, as rows of `probes.csv`."""

import warnings

import numpy as np
import pandas as pd
from jaxtyping import Int

from prh_jax import probes
from prh_jax.studies.alignment import Rows, Side


def probe_points(
    side: Side, labels: Int[np.ndarray, "n targets"], groups: Rows | None, folds: int, c: float
) -> pd.DataFrame:
    """Cross-validated accuracy for each point and each column of `labels`, which `cell` counts."""
    parts = []
    for point, x in side.layers.items():
        result = probes.cross_validate(x, labels, folds=folds, groups=groups, c=c, seed=side.seed)
        if not np.all(result.converged):
            message = f"A probe of {side.model} at {point} stopped before it had converged."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        scores = {
            name: np.asarray(getattr(result, name)).mean(axis=0)
            for name in ("accuracy", "majority")
        }
        parts.append(
            pd.DataFrame({"point": point, "cell": 1 + np.arange(labels.shape[1]), **scores})
        )
    kind = "plain" if groups is None else "grouped"
    return pd.concat(parts).assign(model=side.model, state=side.state, seed=side.seed, folds=kind)
