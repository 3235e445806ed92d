"""One function that runs in either NumPy or JAX, for work too light to be worth compiling.

Written against `namespace`, a function is traced under `jax.jit`, on a mesh and on an accelerator,
and runs at once in NumPy on a lone CPU. It may use `x += y` only on arrays that it made itself,
since NumPy then overwrites `x`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from prh_jax.backend import choices, devices
from prh_jax.backend.devices import Function

State = TypeVar("State")


def can_take(*trees: Any) -> bool:
    """Whether to use NumPy: the arrays are concrete and in host memory, with one device in use."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    readable = all(not isinstance(x, jax.core.Tracer) and x.is_fully_addressable for x in arrays)
    return readable and choices.reading_results_is_cheap() and devices.device_count() == 1


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def as_jax(x: Any) -> jax.Array:
    """`x` as a JAX array. Unlike `jnp.asarray`, this compiles nothing."""
    return x if isinstance(x, jax.Array) else jax.device_put(x)


def or_compiled(*static: str) -> Callable[[Function], Function]:
    """A decorator that runs a function in NumPy where `can_take` allows, or else under `jax.jit`.

    The `static` arguments must be passed by keyword. The results are JAX arrays either way.
    """

    def decorate(function: Function) -> Function:
        compiled = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def call(*arrays: Any, **options: Any) -> Any:
            if not can_take(arrays):
                return compiled(*arrays, **options)
            with quietly():
                return jax.device_put(function(*jax.tree.map(np.asarray, arrays), **options))

        return cast(Function, call)

    return decorate


def quietly() -> np.errstate:
    """Within this, NumPy gives NaN, infinity and wrapped integers in silence, as JAX does."""
    return np.errstate(all="ignore")


def squared_lengths(x: Any) -> Any:
    """The sum of squares along the last axis. NumPy would write all the squares out first."""
    return jnp.square(x).sum(axis=-1) if isinstance(x, jax.Array) else np.vecdot(x, x)


def while_loop(
    running: Callable[[State], Any], step: Callable[[State], State], state: State
) -> State:
    """`jax.lax.while_loop`, or Python's own loop over a state that holds no JAX array."""
    if namespace(*jax.tree.leaves(state)) is jnp:
        return jax.lax.while_loop(running, step, state)
    while running(state):
        state = step(state)
    return state


def repeat(times: int, step: Callable[[State], State], state: State) -> State:
    """Applies `step` so many times: by `jax.lax.fori_loop`, or in Python for a NumPy state."""
    if namespace(*jax.tree.leaves(state)) is jnp:
        return jax.lax.fori_loop(0, times, lambda _, state: step(state), state)
    for _ in range(times):
        state = step(state)
    return state
