"""Features of the shape that language models give, and a whole `compare` of them.

python -m benchmarks.large_features FOLDER    writes a.npy and b.npy of two 7B models, 2.7 GB each
"""

import functools
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cold, processes, timing

FACTORS = 256


def residual_stream(rows: int, layers: int, width: int, seed: int) -> Iterator[np.ndarray]:
    """Each layer adds noise, and ever more of a view of factors that every seed shares."""
    factors = np.random.default_rng(0).standard_normal((rows, FACTORS), np.float32)
    factors /= np.arange(1, FACTORS + 1, dtype=np.float32) ** 0.5
    rng, stream = np.random.default_rng(seed), np.zeros((rows, width), np.float32)
    scale = rng.permutation(np.arange(1, width + 1, dtype=np.float32) ** -0.3)
    for layer in range(layers):
        view = np.tanh(factors @ rng.standard_normal((FACTORS, width), np.float32) * 0.3)
        noise = rng.standard_normal((rows, width), np.float32) * scale
        stream += view * 0.3 * (layer / layers) + noise
        features = stream.copy()
        if layer > 1:  # massive activations: one in its mean, and one in its spread
            features[:, 7] += 2000
            features[:, 11] *= 30
        yield features


def compare_wide() -> Iterator[dict[str, Any]]:
    """The default `compare` from process start, against one x @ x.T for each of its layers."""
    with tempfile.TemporaryDirectory() as folder:
        sides = [list(residual_stream(5000, 13, 2048, seed)) for seed in (1, 2)]
        cold.save(Path(folder), *sides)
        products = sum(timing.timed(functools.partial(np.matmul, x, x.T)) for x in sum(sides, []))
        del sides
        seconds = processes.compare(Path(folder)).seconds
    yield {
        "work": "compare, 13 x 13 layers of width 2,048, n = 5,000",
        "seconds": seconds,
        "products_s": products,
        "ratio": seconds / products,
        "peak_mb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6,
    }


CASES = {"compare_wide": compare_wide}

if __name__ == "__main__":
    shape, folder = (10_000, 33, 4096), Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for seed, side in enumerate("ab", 1):
        stored = np.lib.format.open_memmap(folder / f"{side}.npy", "w+", np.float16, shape)
        for layer, features in enumerate(residual_stream(*shape, seed)):
            stored[:, layer] = features
        stored.flush()
