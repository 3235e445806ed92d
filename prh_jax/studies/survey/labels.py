"""What a survey's table says of each sample, by which an alignment can be explained."""

from typing import Any

import numpy as np
import pandas as pd

from prh_jax.io import media, row_ids
from prh_jax.io.tables.sample_table import Samples
from prh_jax.studies.model_features import baselines

_FEWEST_PER_CLASS = 3


def of(samples: Samples) -> dict[str, np.ndarray]:
    """The columns of classes and of quantities, and each text's length, named for a sentence."""
    found = {}
    for name, column in samples.columns.items():
        if column.modality in media.KINDS or row_ids.is_id_name(name):
            continue
        cells = np.array([each[0] if each else "(empty)" for each in samples.texts(name)])
        numbers = pd.to_numeric(cells, errors="coerce").astype(float)
        count = len(np.unique(cells))
        is_class = count * _FEWEST_PER_CLASS <= len(cells)
        if np.isfinite(numbers).all() and (not is_class or (numbers % 1).any()):
            found[name] = numbers
        elif is_class and count > 1:
            found[name] = cells
        elif column.modality == "text":
            lengths = [np.mean([*map(len, each)] or 0) for each in samples.texts(name)]
            found[f"the length of {name}"] = np.array(lengths, float)
    return found


def words(samples: Samples) -> tuple[Any, list[str]] | None:
    """The weights of words in the first column of texts, and those words, if there are any."""
    texts = (name for name, column in samples.columns.items() if column.modality == "text")
    try:
        return baselines.word_counts(samples, next(texts))
    except (StopIteration, media.Unreadable):
        return None
