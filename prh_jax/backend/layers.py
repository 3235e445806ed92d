"""Products, attention and convolution: the library's on an accelerator, and quicker ones on a CPU.

Both forms of each compute the same function, to rounding.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from prh_jax.backend import cpu_layers
from prh_jax.backend.cpu_layers import Heads, Images, Projections

# Part of `jax.jit`'s cache key, so a model that was traced for training is never reused elsewhere.
_reverse_mode_only = jax.make_user_context(default_value=False)


def reverse_mode_only() -> contextlib.AbstractContextManager[Any]:
    """Promises that code traced in this context is differentiated only by `jax.grad` or `jax.vjp`.

    A CPU then gets layers with a `custom_vjp`. They are quicker, but `jax.jvp` cannot pass through
    them, so the training step enters this context and a user's `apply` does not.
    """
    return _reverse_mode_only(True)


def dot_general(x: Array, kernel: Array, *args: Any, **options: Any) -> Array:
    """`nn.Dense`'s `dot_general`."""
    if jax.default_backend() == "cpu" and _reverse_mode_only.value:
        return cpu_layers.product(x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], -1)
    return jax.lax.dot_general(x, kernel, *args, **options)


def causal_attention(qkv: Projections) -> Heads:
    """softmax(q kᵀ / √size) v for each head, in which no position sees a later one."""
    if jax.default_backend() != "cpu":
        return jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
    return cpu_layers.attention(qkv) if _reverse_mode_only.value else cpu_layers.attend(qkv)[0]


def convolve(
    x: Images, kernel: Array, strides: Sequence[int], *args: Any, **options: Any
) -> Images:
    """`nn.Conv`'s `conv_general_dilated`, for "SAME" padding and a kernel of twice the stride."""
    if jax.default_backend() != "cpu":
        return jax.lax.conv_general_dilated(x, kernel, strides, *args, **options)
    matmul = cpu_layers.product if _reverse_mode_only.value else jnp.matmul
    return cpu_layers.convolve(x, kernel, strides[0], matmul)
