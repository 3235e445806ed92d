"""Layers in the forms that XLA runs quickly on a CPU. `layers.py` chooses when to use them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Matrix = Float[Array, "rows columns"]
Heads = Float[Array, "batch time heads size"]
Projections = Float[Array, "batch time qkv=3 heads size"]
Images = Float[Array, "batch height width channels"]


@jax.custom_vjp
def product(x: Matrix, kernel: Matrix) -> Matrix:
    """`x @ kernel`. JAX's own gradient of the kernel is transposed, which slows the optimiser."""
    return x @ kernel


def _transposed_product(x: Matrix, y: Matrix) -> Matrix:
    """xᵀy. Over many rows, it is quickest with the narrower on the left, and a wide xᵀ stored.

    The barriers stop XLA from folding those transposes back into the product.
    """
    barrier = jax.lax.optimization_barrier
    if len(x) <= x.shape[1]:
        return x.T @ y
    if x.shape[1] > y.shape[1]:
        return barrier(_transposed_product(y, x)).T
    return (barrier(x.T) if x.shape[1] >= 256 else x.T) @ y


def _product_backward(saved: tuple[Matrix, Matrix], gradient: Matrix) -> tuple[Matrix, Matrix]:
    x, kernel = saved
    return gradient @ kernel.T, _transposed_product(x, gradient)


product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _product_backward)


@jax.custom_vjp
def attention(qkv: Projections) -> Heads:
    """Causal attention, with a backward pass that never transposes a [time, time] matrix.

    Automatic differentiation makes two products that do, and a CPU runs those at half the speed.
    """
    return attend(qkv)[0]


def attend(qkv: Projections) -> tuple[Heads, tuple[Array, ...]]:
    """The output of causal attention, and the residuals that its backward pass needs."""
    time, size, dtype = qkv.shape[1], qkv.shape[-1], qkv.dtype
    q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
    k_t, v_t = (qkv[:, :, i].transpose(0, 2, 3, 1) for i in (1, 2))
    q = q * size**-0.5
    mask = jnp.where(jnp.tri(time, dtype=bool).T, 0, -1e30).astype(dtype)
    scores = jnp.einsum("bhks,bhqs->bhkq", k, q) + mask
    weights = jnp.exp(scores - scores.max(axis=-2, keepdims=True))  # [keys, queries]
    norm = 1 / weights.sum(axis=-2, keepdims=True)
    mixed = (v_t @ weights) * norm
    return mixed.transpose(0, 3, 1, 2), (q, k_t, v, weights, norm, mixed)


def _attend_backward(saved: tuple[Array, ...], gradient: Heads) -> tuple[Projections]:
    q, k_t, v, weights, norm, mixed = saved
    d_mixed, scale = gradient.transpose(0, 2, 3, 1) * norm, q.shape[-1] ** -0.5
    d_scores = weights * (v @ d_mixed - (d_mixed * mixed).sum(axis=-2, keepdims=True))
    d_q = scale * (k_t @ d_scores).transpose(0, 3, 1, 2)
    d_k = (d_scores @ q).swapaxes(1, 2)
    d_v = (weights @ d_mixed.swapaxes(2, 3)).swapaxes(1, 2)
    return (jnp.stack([d_q, d_k, d_v], axis=2),)


attention.defvjp(attend, _attend_backward)


def convolve(x: Images, kernel: Array, stride: int, matmul: Callable[..., Matrix]) -> Images:
    """A convolution with "SAME" padding, a stride of 1 or 2, and a kernel of twice the stride.

    It is one matrix product (im2col). Inside the loop over training steps, a CPU takes twenty
    times as long over the gradients of XLA's own convolution.
    """
    cells = _space_to_depth(x, stride)
    batch, rows, columns, inputs = cells.shape
    # On cells, every such convolution has a 2 x 2 kernel and a stride of 1.
    outputs = kernel.shape[-1]
    weights = kernel.reshape(2, stride, 2, -1).swapaxes(1, 2).reshape(2, 2, inputs, outputs)
    offsets = ((0, 0), (0, 1), (1, 0), (1, 1))
    # Either the inputs or the outputs are held once for each offset: choose the narrower.
    if inputs <= outputs:
        shifted = [cells[:, i : i + rows - 1, j : j + columns - 1] for i, j in offsets]
        patches = jnp.stack(shifted, axis=3).reshape(-1, 4 * inputs)
        result = matmul(patches, weights.reshape(-1, outputs))
        return result.reshape(batch, rows - 1, columns - 1, outputs)
    terms = matmul(cells.reshape(-1, inputs), weights.transpose(2, 0, 1, 3).reshape(inputs, -1))
    terms = terms.reshape(batch, rows, columns, 2, 2, outputs)
    first, *rest = (terms[:, i : i + rows - 1, j : j + columns - 1, i, j] for i, j in offsets)
    return sum(rest, first)


def _space_to_depth(x: Images, stride: int) -> Images:
    """The padded image, with each cell of stride x stride pixels folded into the channels."""
    batch, height, width, _ = x.shape
    rows, columns, edges = height // stride + 1, width // stride + 1, (stride // 2, 1)
    x = jnp.pad(x, ((0, 0), edges, edges, (0, 0))).reshape(batch, rows, stride, columns, -1)
    return jnp.stack(jnp.unstack(x, axis=2), axis=3).reshape(batch, rows, columns, -1)
