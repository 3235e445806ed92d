"""Convolution and attention, each in the form that XLA runs fastest on the device at hand."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Heads = Float[Array, "batch time heads size"]
Projections = Float[Array, "batch time qkv=3 heads size"]


def convolve(x: Float[Array, "batch height width inputs"], kernel: Array, stride: int) -> Array:
    """A convolution with "SAME" padding, whose kernel is twice its stride on each side."""
    if jax.default_backend() == "cpu":
        return convolve_by_product(x, kernel, stride)
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)


def convolve_by_product(x: Array, kernel: Array, stride: int) -> Array:
    """Inside a loop, a CPU takes twenty times as long over XLA's own convolution as over this."""
    batch, height, width, _ = x.shape
    rows, columns, edges = height // stride, width // stride, (stride // 2, stride - stride // 2)
    # As cells of stride x stride pixels, each patch is 2 x 2 cells.
    x = jnp.pad(x, ((0, 0), edges, edges, (0, 0))).reshape(batch, rows + 1, stride, columns + 1, -1)
    cells = x.swapaxes(2, 3).reshape(batch, rows + 1, columns + 1, -1)
    inputs, outputs = cells.shape[-1], kernel.shape[-1]
    weights = kernel.reshape(2, stride, 2, -1).swapaxes(1, 2).reshape(4, inputs, outputs)
    corners = [(slice(i, i + rows), slice(j, j + columns)) for i in (0, 1) for j in (0, 1)]
    # Either the inputs or the outputs are held four times over: choose the narrower.
    if inputs <= outputs:
        patches = jnp.concatenate([cells[:, i, j] for i, j in corners], axis=-1)
        result = patches.reshape(-1, 4 * inputs) @ weights.reshape(-1, outputs)
        return result.reshape(batch, rows, columns, outputs)
    terms = cells.reshape(-1, inputs) @ weights.swapaxes(0, 1).reshape(inputs, -1)
    terms = terms.reshape(*cells.shape[:3], 4, outputs)
    first, *rest = (terms[:, i, j, corner] for corner, (i, j) in enumerate(corners))
    return sum(rest, first)


def causal_attention(qkv: Projections) -> Heads:
    if jax.default_backend() == "cpu":
        return attend_by_products(qkv)
    return jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)


@jax.custom_vjp
def attend_by_products(qkv: Projections) -> Heads:
    """Its gradient is written out so that no product transposes a [time, time] matrix.

    Automatic differentiation asks for two that do, which a CPU runs at half the speed.
    """
    return _attend(qkv)[0]


def _attend(qkv: Projections) -> tuple[Heads, tuple[Array, ...]]:
    time, size, dtype = qkv.shape[1], qkv.shape[-1], qkv.dtype
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    q_t, k_t, v_t = qkv.transpose(2, 0, 3, 4, 1)
    scores = k @ (q_t * size**-0.5) + jnp.where(jnp.tri(time, dtype=bool).T, 0, -1e30).astype(dtype)
    weights = jnp.exp(scores - scores.max(axis=-2, keepdims=True))  # [keys, queries]
    norm = 1 / weights.sum(axis=-2, keepdims=True)
    mixed = (v_t @ weights) * norm
    return mixed.transpose(0, 3, 1, 2), (q, k_t, v, weights, norm, mixed)


def _attend_backward(saved: tuple[Array, ...], gradient: Heads) -> tuple[Projections]:
    q, k_t, v, weights, norm, mixed = saved
    d_mixed, scale = gradient.transpose(0, 2, 3, 1) * norm, q.shape[-1] ** -0.5
    d_scores = weights * (v @ d_mixed - (d_mixed * mixed).sum(axis=-2, keepdims=True))
    d_q = scale * (k_t @ d_scores).transpose(0, 3, 1, 2)
    d_k = scale * (d_scores @ q).swapaxes(1, 2)
    d_v = (weights @ d_mixed.swapaxes(2, 3)).swapaxes(1, 2)
    return (jnp.stack([d_q, d_k, d_v], axis=2),)


attend_by_products.defvjp(_attend, _attend_backward)
