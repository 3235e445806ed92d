"""A trajectory's tables, from the scores of its steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from prh_jax.analysis.corrections import holm
from prh_jax.metrics.intervals.best_pair import contrast
from prh_jax.studies.model_features.pairs import Scores
from prh_jax.studies.trajectory.steps import Step
from prh_jax.workdir import tables
from prh_jax.workdir.tables import Tables

_KEYS = ["metric", "point_a", "point_b"]
_VALUES = ["score", "chance", "low", "high", "p_value"]


class Scored(NamedTuple):
    """The reference against one step or baseline. `layers` has its rows of `layers.csv`."""

    metric: str
    scores: Scores
    layers: pd.DataFrame


def _against(scores: Scores, other: Scores, seed: int) -> tuple[float, float, float, float]:
    """How much further above chance `scores` is, the ends of that paired interval, and p."""
    lead = scores.contest.score - other.contest.score
    return lead, *contrast(scores.contest, other.contest, seed=seed)


def _curve(by_step: Mapping[int, Scores], seed: int) -> pd.DataFrame:
    """One metric's rows of `trajectory.csv`."""
    first, *later = by_step.values()
    rows = pd.concat([x.calibration[_KEYS + _VALUES] for x in by_step.values()], ignore_index=True)
    gains = np.array([(np.nan,) * 4, *(_against(each, first, seed) for each in later)])
    rows[["gain", "gain_low", "gain_high"]] = gains[:, :3]
    rows.insert(0, "step", list(by_step))
    return rows.assign(gain_p_corrected=holm(gains[:, 3]))


def _baseline(baseline: Scores, last: Scores, seed: int) -> pd.DataFrame:
    """A row of `baselines.csv`: the baseline's own score, and the last step's lead over it."""
    row = baseline.calibration.rename(columns={"model_b": "model"})[["model", *_KEYS, *_VALUES]]
    lead = _against(last, baseline, seed)
    return row.assign(**dict(zip(("lead", "lead_low", "lead_high", "lead_p"), lead, strict=True)))


def tabulate(by_step: Mapping[Step, list[Scored]], plain: Sequence[Scored], seed: int) -> Tables:
    by_metric: dict[str, dict[int, Scores]] = {}
    parts = []
    for step, scored in by_step.items():
        keys = {"step": step.number, "state_b": "trained" if step.number else "untrained"}
        for metric, scores, layers in scored:
            by_metric.setdefault(metric, {})[step.number] = scores
            own = {
                "alignment": scores.alignment,
                "calibration": scores.calibration,
                "layers": layers,
            }
            parts.append({name: table.assign(**keys) for name, table in own.items()})
    parts += [{"trajectory": _curve(each, seed)} for each in by_metric.values()]
    last = max(by_step).number
    parts += [{"baselines": _baseline(x.scores, by_metric[x.metric][last], seed)} for x in plain]
    made = tables.concat(parts)
    made["steps"] = pd.DataFrame(list(by_step), columns=["step", "location", "stamp"])
    return made | {"summary": _summary(made["trajectory"], seed)}


def _summary(curves: pd.DataFrame, seed: int) -> pd.DataFrame:
    rows = []
    for last in curves.groupby("metric", sort=False).tail(1).itertuples():
        rows.append((f"{last.metric}, last step", seed, last.score))
        rows.append((f"{last.metric}, gain over the first step", seed, last.gain))
    return pd.DataFrame(rows, columns=["quantity", "seed", "value"])
