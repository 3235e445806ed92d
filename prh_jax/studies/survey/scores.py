"""The user's own numbers for each model, such as benchmark scores, which join `models.csv`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from prh_jax.errors import UserError, require
from prh_jax.io.tables.delimited import MISSING, number_advice
from prh_jax.io.tables.table_files import read_delimited
from prh_jax.studies.model_features.sources import Facts

# The columns of `models.csv` that the survey fills. Only `parameters` may be given too.
OWN_COLUMNS = {"model", *Facts._fields} - {"parameters"}


def read(path: str, names: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """A row of numbers for each of `names`, and notes. A line for NAME serves NAME@column too."""
    if not path:
        return pd.DataFrame(index=list(names)), []
    given = read_delimited(Path(path), row_names="model")
    columns, lines = given.columns, given.lines
    key = next((name for name in columns if name.lower() == "model"), None)
    require(key and len(columns) > 1, f"{path} needs a column `model`, and one or more of numbers.")
    models = pd.Index(columns.pop(key or ""))
    require(models.is_unique, f"{path} lists {models[models.duplicated()][:1].tolist()} twice.")
    table, notes = pd.DataFrame(index=models), []
    for name, cells in columns.items():
        require(
            name not in OWN_COLUMNS, f"{path} has a column {name!r}, as models.csv does; rename it."
        )
        numbers = pd.to_numeric(np.array(cells), errors="coerce").astype(float)
        wrong = [i for i, x in enumerate(cells) if x not in MISSING and not np.isfinite(numbers[i])]
        if wrong and not any(cell[:1].isdigit() for cell in cells):
            notes.append(f"The column {name!r} of {path} holds no numbers, and is not used.")
            continue
        if wrong:
            line, cell = lines[wrong[0]], cells[wrong[0]]
            raise UserError(
                f"Line {line} of {path} has {cell!r} for {name}{number_advice(cell)}, or leave the "
                "cell empty."
            )
        table[name] = numbers
    listed = [name if name in models else name.rpartition("@")[0] for name in names]
    require(
        models.isin(listed).any(),
        f"{path} lists none of the models, such as {names[0]!r}; its first is {models[0]!r}.",
    )
    if absent := [name for name, each in zip(names, listed, strict=True) if each not in models]:
        notes.append(f"{path} has no line for {', '.join(absent)}.")
    return table.reindex(listed).set_axis(list(names)), notes
