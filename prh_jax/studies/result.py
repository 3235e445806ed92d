"""What a study's run gives back to a script or a notebook."""

import dataclasses
from typing import TYPE_CHECKING

from etils import epath

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class Result:
    """What `run` returns.

    Attributes:
        finding: The paragraph with which the report opens.
        headline: Each quantity of `summary.csv`, averaged over the seeds.
        tables: Each table as a DataFrame, by its file's name without ".csv".
        report: The path of `report.html`.
    """

    finding: str
    headline: dict[str, float]
    tables: dict[str, "pd.DataFrame"] = dataclasses.field(repr=False)
    report: epath.Path
