"""Keeps a score in its range, which rounding can leave: arccos(1.0000001) is NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prh_jax.backend import host


@jax.custom_jvp
def _clip(score: jax.Array, low: Any, high: Any) -> jax.Array:
    return jnp.clip(score, low, high)


@_clip.defjvp
def _unclipped_slope(values: tuple, changes: tuple) -> tuple[jax.Array, jax.Array]:
    """Only rounding is cut off. The slope of `jnp.clip` would be halved or lost at a bound."""
    return _clip(*values), changes[0]


def clipped(score: Any, low: Any, high: Any) -> Any:
    """`score` from `low` to `high`, with the gradient that it had. NaN stays NaN."""
    if not isinstance(score, jax.Array):
        return np.clip(score, low, high)
    # A lone CPU would take longer to compile this than to score a small pair.
    if host.can_take(score):
        return jax.device_put(np.clip(np.asarray(score), low, high))
    return _clip(score, low, high)
