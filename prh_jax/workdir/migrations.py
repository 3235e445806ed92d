"""Brings the tables of earlier releases to today's columns, as they are read."""

from typing import Any

import numpy as np

from prh_jax.workdir.tables import Tables

_EARLIER_METHOD = (
    "These tables are from an earlier release, whose method differs from the one described below. "
    "It chose layers by their raw score, and took repeated rows for independent samples. {} "
    "Run the same command again for today's numbers."
)
_AND_ALSO = {
    "compare": "Its intervals do not allow for the choice of layers.",
    "survey": "Its p-values are not corrected for the number of pairs, its differences are between "
    "raw scores, and its gains are over one untrained pair.",
}


def upgrade_tables(results: dict[str, Any], tables: Tables) -> tuple[Tables, list[str]]:
    """The tables, and a note if an earlier method made them. No file is changed."""
    study = results["study"]
    if study not in _AND_ALSO or "exclude" in results["config"]:
        return tables, []
    if study == "survey":
        rows = tables["calibration"]
        tables = tables | {
            "calibration": rows.assign(p_corrected=rows["p_value"], gain_p_corrected=np.nan),
            "models": tables["models"].assign(revision="", baseline=False),
        }
    return tables, [_EARLIER_METHOD.format(_AND_ALSO[study])]
