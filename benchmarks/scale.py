"""Time and memory at the largest sizes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import timing
from prh_jax import metrics
from prh_jax.studies.game_rules import tictactoe


def games() -> list[np.ndarray]:
    """Each encoding of the games, through a random linear map to 64 dimensions."""
    rng, played = np.random.default_rng(0), tictactoe.WORLD.all_games()
    played = rng.permutation(played)
    sides: list[Any] = []
    for encoding in tictactoe.ENCODINGS:
        tokens = encoding.encode(played)
        tables = rng.standard_normal((tokens.shape[1], 10, 64), np.float32)
        sides.append(sum(table[column] for table, column in zip(tables, tokens.T, strict=True)))
    return sides


def _noise() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((10**6, 256), np.float32) for _ in range(2))
    b += a
    return [a, b]


def measure(metric: Callable) -> Iterator[dict[str, Any]]:
    """One call, compilation included. `peak_mb` is the whole process's, inputs included."""
    a, b = _noise()
    with timing.first_call() as first:
        seconds = timing.timed(lambda: metric(a, b))
    yield {
        "work": metric.__name__,
        "n": len(a),
        "d": a.shape[1],
        "seconds": seconds,
        "compile_s": first["compile_s"],
        "inputs_mb": round((a.nbytes + b.nbytes) / 1e6),
        "peak_mb": round(first["peak_mb"]),
        **timing.device_peak(),
    }


CASES = {
    "scale_cka": functools.partial(measure, metrics.cka),
    "scale_svcca": functools.partial(measure, metrics.svcca),
}
