"""What the reports know of a world: only what its run stored, so they need none of its code."""

import numpy as np
import pandas as pd

from prh_jax.reporting.findings import Findings


def pictures(found: Findings) -> dict[tuple[str, int], np.ndarray]:
    """The drawn examples, by encoding and row of `games.csv`."""
    # A survey has a `column` of users' text, so any table's is read as text.
    drawn = found["pictures"].astype({"column": int})
    return {
        key: pd.pivot(pixels, index="row", columns="column", values="shade").to_numpy(float)
        for key, pixels in drawn.groupby(["model", "game"])
    }
