"""One pair of models as a stage's tables, with what the paired tests need later."""

import base64
import hashlib
import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from prh_jax.analysis import alignment, gains
from prh_jax.analysis.alignment import Null, Side
from prh_jax.analysis.corrections import westfall_young
from prh_jax.errors import UserError
from prh_jax.metrics.intervals.best_pair import NO_NOISE, Contest
from prh_jax.metrics.intervals.spread import Variance
from prh_jax.settings.common import Config
from prh_jax.workdir.tables import Tables

# These serve the tests below, and are not written to the workdir.
PRIVATE_TABLES = ("contest", "null")


def score(
    replicates: Sequence[tuple[Side, Side]],
    metric: str,
    null: Null,
    config: Config,
    baselines: Collection[str] = (),
) -> Tables:
    """A control has a replicate for each seed of its twins, and any other pair has one."""
    a, b = replicates[0]
    is_control = "untrained" in (a.state, b.state)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            found = alignment.averaged(replicates, metric, null, config)
        except UserError as error:
            # A user's metric was written for their models, and may need equal widths, say.
            if a.model not in baselines and b.model not in baselines:
                raise
            warnings.warn(f"The baseline has no score. {error}", RuntimeWarning, 2)
            found = alignment.undefined(a, b, metric, null, config)
        noise = NO_NOISE
        if is_control:
            noise = gains.seed_noise(replicates, found, null, config)
    for message in (str(each.message) for each in caught if each.category is RuntimeWarning):
        if " constant, " not in message:  # said once for the model, and not for each of its pairs
            warnings.warn(f"{a.model} (a) and {b.model} (b): {message}", RuntimeWarning, 2)
    made = alignment.as_tables(a, b, found, config)
    made["calibration"]["twins"] = len(replicates) * is_control
    # A stage stores tables, so the arrays travel as one cell of text.
    packed = base64.b64encode(found.scored.of_excess.to_bytes()).decode()
    columns = {"npz": packed, "seed_variance": noise.estimate, "seed_freedom": noise.freedom}
    return made | {"contest": pd.DataFrame([columns])}


def contest(tables: Tables) -> Contest:
    """The contest of the excess over chance."""
    return Contest.from_bytes(base64.b64decode(tables["contest"]["npz"].item()))


def gain(trained: Tables, controls: Sequence[Tables], seed: int) -> dict[str, float]:
    """The columns of the gain. Its p-value is not yet corrected for the number of pairs."""

    def above_chance(tables: Tables) -> Contest:
        row = tables["calibration"].iloc[0]
        return contest(tables)._replace(score=row["score"] - row["chance"])

    def control(tables: Tables) -> gains.Control:
        row = tables["contest"].iloc[0]
        noise = Variance(row["seed_variance"], row["seed_freedom"])
        return gains.Control(above_chance(tables), noise)

    found = gains.over_strongest(above_chance(trained), [*map(control, controls)], seed)
    return dict(zip(("gain", "gain_low", "gain_high", "gain_p_corrected"), found, strict=True))


def corrected(scored: Sequence[Tables]) -> np.ndarray:
    """Each pair's p-value, corrected for the number of these pairs."""
    rows = [each["calibration"].iloc[0] for each in scored]
    scores = [[row["score"], *x["null"]["score"]] for row, x in zip(rows, scored, strict=True)]
    return np.maximum(westfall_young(np.array(scores, float)), [row["p_value"] for row in rows])


def digest(tables: Tables) -> str:
    return hashlib.sha256(tables["contest"]["npz"].item().encode()).hexdigest()
