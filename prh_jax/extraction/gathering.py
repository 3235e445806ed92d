"""Collects the pooled features of batches into one checked array for each layer."""

from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from prh_jax.backend import memory
from prh_jax.errors import UserError, require

# For each input of a batch, the rows of the result that it fills; and each layer's features.
Pooled = tuple[list[list[int]], dict[str, np.ndarray]]


def gather(batches: Iterable[Pooled], n: int, label: str) -> dict[str, np.ndarray]:
    """Each layer's features as [n, d] in the inputs' order. A terminal shows the progress."""
    features: dict[str, np.ndarray] = {}
    with tqdm(desc=label, total=n, unit="input", mininterval=1, disable=None) as bar:
        for filled, pooled in batches:
            if not features:
                needed = 4 * n * sum(x.shape[1] for x in pooled.values())
                memory.check(f"Extraction from {label}", needed, "take fewer inputs or layers")
                features = {k: np.empty((n, x.shape[1]), np.float32) for k, x in pooled.items()}
            rows = np.array([row for each in filled for row in each], int)
            sources = np.repeat(np.arange(len(filled)), [len(each) for each in filled])
            for name, values in pooled.items():
                require(
                    values.shape[1] == features[name].shape[1],
                    f"The width of {name} depends on the input's size; choose the pooling mean.",
                )
                values = values[sources]
                for row in rows[~np.isfinite(values).all(axis=1)][:1]:
                    raise UserError(
                        f"{label} gives values that are not finite at {name}, for input {row}; "
                        "check that input and the weights."
                    )
                features[name][rows] = values
            bar.update(len(rows))
    return features
