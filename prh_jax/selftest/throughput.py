"""How fast this machine does the package's three kinds of heavy work, once compiled."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from prh_jax import metrics
from prh_jax.backend import choices, devices
from prh_jax.metrics.numerics.float32 import dot
from prh_jax.models.transformer import Transformer
from prh_jax.settings.common import Train
from prh_jax.training import objectives, step, trainee


def _seconds(work: Callable[[], Any]) -> float:
    """The best time of three. The count is fixed, as every process must make the same calls."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return min(times)


def _products(size: int) -> str:
    x = np.random.default_rng(0).standard_normal((size, size), np.float32)
    x, multiply = devices.put(x, P()), jax.jit(lambda x: dot(devices.shard_rows(x), x))
    return f"{2 * size**3 / _seconds(lambda: multiply(x)) / 1e9:,.0f} GFLOP/s of float32 products"


def _search(rows: int) -> str:
    x = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    seconds = _seconds(lambda: metrics.nearest_neighbors(x))
    return f"{seconds:.3g} s for the exact 10-NN of {rows:,} rows of width 256"


def _training() -> str:
    steps, size = choices.steps_per_call(), 32 * devices.device_count()
    recipe = step.Recipe.of(Transformer(4, 82, 64, 2, 4), objectives.NextToken(), Train())
    rng = np.random.default_rng(0)
    state = step.initialise(recipe, rng)
    batches = trainee.stack(list(rng.integers(4, size=(steps, size, 82), dtype=np.int8)))

    def advance() -> jax.Array:
        nonlocal state
        state, losses = step.advance(recipe, state, batches, np.int32(steps))
        return losses

    rate = steps * size / _seconds(advance)
    return f"{rate:,.0f} games/s in training a transformer of width 64, in batches of {size}"


def figures() -> Iterator[str]:
    size = choices.rows_to_fill_device()
    yield _products(size)
    yield _search(4 * size)
    yield _training()
