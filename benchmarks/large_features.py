"""Writes a.npy and b.npy, 2.7 GB each: features of the shape that two 7B language models give.

python -m benchmarks.large_features FOLDER
"""

import sys
from pathlib import Path

import numpy as np

ROWS, LAYERS, WIDTH, FACTORS = 10_000, 33, 4096, 256


def write(file: Path, factors: np.ndarray, seed: int) -> None:
    """A residual stream: each layer adds noise, and ever more of a view of the shared factors."""
    rng = np.random.default_rng(seed)
    stored = np.lib.format.open_memmap(file, "w+", np.float16, (ROWS, LAYERS, WIDTH))
    stream = np.zeros((ROWS, WIDTH), np.float32)
    scale = rng.permutation(np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.3)
    for layer in range(LAYERS):
        view = np.tanh(factors @ rng.standard_normal((FACTORS, WIDTH), np.float32) * 0.3)
        noise = rng.standard_normal((ROWS, WIDTH), np.float32) * scale
        stream += view * 0.3 * (layer / LAYERS) + noise
        features = stream.copy()
        if layer > 1:  # massive activations: one in its mean, and one in its spread
            features[:, 7] += 2000
            features[:, 11] *= 30
        stored[:, layer] = features
    stored.flush()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    shared = np.random.default_rng(0).standard_normal((ROWS, FACTORS), np.float32)
    shared /= np.arange(1, FACTORS + 1, dtype=np.float32) ** 0.5
    for seed, side in enumerate("ab", 1):
        write(folder / f"{side}.npy", shared, seed)
