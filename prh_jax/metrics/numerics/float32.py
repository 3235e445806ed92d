"""Products, padding and clipping in float32, the precision in which the metrics work."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prh_jax.backend import host
from prh_jax.metrics.inputs import Matrix

EPS = float(jnp.finfo(jnp.float32).eps)


def dot(x: jax.Array, y: jax.Array) -> jax.Array:
    """A matrix product in full float32. The default of GPUs and TPUs would change neighbours."""
    return jnp.matmul(x, y, precision="highest")


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def usual_width(width: int) -> int:
    """The width to pad a layer to with zeros, so that similar widths share compiled programs."""
    return round_up(width, 64 if width <= 256 else 128)


def padded(x: Matrix, rows: int, columns: int) -> Matrix:
    """`x` in float32, padded with zeros to this shape. NumPy pads its own, to spare a compile."""
    if isinstance(x, jax.Array):
        return jnp.pad(x.astype(jnp.float32), ((0, rows - len(x)), (0, columns - x.shape[1])))
    if x.shape == (rows, columns) and x.dtype == np.float32:
        return x
    result = np.zeros((rows, columns), np.float32)
    with np.errstate(all="ignore"):
        result[: len(x), : x.shape[1]] = x
    return result


@jax.custom_jvp
def _clip(score: jax.Array, low: Any, high: Any) -> jax.Array:
    return jnp.clip(score, low, high)


@_clip.defjvp
def _unclipped_slope(values: tuple, changes: tuple) -> tuple[jax.Array, jax.Array]:
    """Passes the gradient through: `jnp.clip` would halve or lose it at a perfect score."""
    return _clip(*values), changes[0]


def clipped(score: Any, low: Any, high: Any) -> Any:
    """`score`, clipped to its range, with its gradient unchanged. NaN stays NaN.

    Rounding can take a score past its bound, and a user's arccos(1.0000001) would be NaN.
    """
    if not isinstance(score, jax.Array):
        return np.clip(score, low, high)
    # A lone CPU would take longer to compile this than to score a small pair.
    if host.can_take(score):
        return jax.device_put(np.clip(np.asarray(score), low, high))
    return _clip(score, low, high)
