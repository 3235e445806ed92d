"""`extract` of a Flax convnet against a hand-written jitted loop. Each side compiles every round.

python -m benchmarks.jax_extraction [--samples=4096] [--rounds=5]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

from prh_jax import extract

BATCH, WIDTHS = 64, (32, 64, 128, 256)
Layers = dict[str, np.ndarray]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        states = {}
        for i, width in enumerate(WIDTHS):
            x = nn.BatchNorm(use_running_average=True)(nn.Conv(width, (3, 3), 1 + (i > 0))(x))
            x = states[f"block{i}"] = nn.relu(x)
        return states


class Nnx(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List(
            nnx.Sequential(
                nnx.Conv(before, width, (3, 3), 1 + (before > 3), rngs=rngs),
                nnx.BatchNorm(width, use_running_average=True, rngs=rngs),
            )
            for before, width in zip((3, *WIDTHS), WIDTHS, strict=False)
        )

    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        states = {}
        for i, block in enumerate(self.blocks):
            x = states[f"block{i}"] = nn.relu(block(x))
        return states


def plain_loop(apply: Callable[[Any, Any], Any], weights: Any, images: np.ndarray) -> Layers:
    pooled = jax.jit(lambda w, x: {k: y.mean(axis=(1, 2)) for k, y in apply(w, x).items()})
    parts = [pooled(weights, images[i : i + BATCH]) for i in range(0, len(images), BATCH)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def race(name: str, ours: Callable[[], Layers], plain: Callable[[], Layers], rounds: int) -> str:
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        results = []
        for side, taken in zip((ours, plain), times, strict=True):
            start = time.perf_counter()
            results.append(side())
            taken.append(time.perf_counter() - start)
    error = max(np.abs(results[0][k] - x).max() for k, x in results[1].items())
    first, second = map(statistics.median, times)
    return f"| {name} | {first:.2f} | {second:.2f} | {first / second:.2f} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    images = np.random.default_rng(0).random((flags.samples, 32, 32, 3), np.float32)
    variables, module = Linen().init(jax.random.key(0), images[:1]), Nnx(nnx.Rngs(0))
    structure, state = nnx.split(module)
    names = [f"block{i}" for i in range(len(WIDTHS))]
    ours = functools.partial(extract, inputs=images, layers=names, batch_size=BATCH)
    linen = functools.partial(plain_loop, Linen().apply, variables, images)
    merged = functools.partial(plain_loop, lambda w, x: nnx.merge(structure, w)(x), state, images)
    print(
        "| network | extract, s | plain loop, s | ratio | largest difference |\n"
        + "| --- " * 5
        + "|"
    )
    print(race("linen", lambda: ours(Linen(), variables=variables), linen, flags.rounds))
    print(race("NNX", lambda: ours(module), merged, flags.rounds))
    print(
        race("function", lambda: ours(lambda x: Linen().apply(variables, x)), linen, flags.rounds)
    )


if __name__ == "__main__":
    main()
