"""Notes on the scores that are too high because there are few rows for the width."""

import pandas as pd

from prh_jax.settings.known_metrics import BUILT_IN

# A smaller bias would not show in the two decimals that a score is usually quoted to.
_NOTICEABLE = 0.01
_HIGH_CHANCE = 0.1


def _whose(row: pd.Series) -> str:
    """Names the row's models, lest a reader take a control's scores for the headline pair's."""
    if "model_a" not in row:
        return ""
    untrained = row["point_a"] != "input" and "untrained" in (row["state_a"], row["state_b"])
    return f"for {'untrained ' * untrained}{row['model_a']} and {row['model_b']} "


def notes(calibration: pd.DataFrame) -> list[str]:
    """One note for each biased metric, on its worst row of `calibration.csv`."""
    found = []
    for metric, rows in calibration.reset_index(drop=True).groupby("metric", sort=False):
        if metric not in BUILT_IN:
            continue
        entry, name = BUILT_IN[metric], BUILT_IN[metric].title
        if entry.bias_remedy and (bias := rows["score"] - rows["unbiased"]).max() >= _NOTICEABLE:
            row, advice = rows.loc[bias.idxmax()], entry.bias_remedy
            found.append(
                f"{name} is biased upwards on {row['n']:,} rows of this width: {_whose(row)}it "
                f"gives {row['score']:.3f} where the unbiased estimator gives "
                f"{row['unbiased']:.3f}. "
                f"Its interval is around the biased value. For the value that more rows would "
                f"approach, read the `unbiased` column of calibration.csv, or {advice}."
            )
        elif entry.high_chance and rows["chance"].max() >= _HIGH_CHANCE:
            row = rows.loc[rows["chance"].idxmax()]
            found.append(
                f"{name} is biased upwards on {row['n']:,} rows: {_whose(row)}it gives "
                f"{row['score']:.3f} where permuted rows give {row['chance']:.3f}. There is no "
                f"unbiased form of it here, so read the calibrated score, or add unbiased_cka to "
                f"`metrics`."
            )
    return found
