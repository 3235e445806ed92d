"""A matrix's few top singular vectors, without decomposing all of it where that is safe.

NumPy works in float64, and so may square the matrix. JAX works in float32, and may not.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from prh_jax.metrics.numerics.factorisations import qr, svd
from prh_jax.metrics.numerics.float32 import EPS, dot

Top = tuple[Float[np.ndarray, " count"], Float[np.ndarray, "count d"]]

_MOST_STEPS = 12
# The greatest angle, in radians, between the subspace that is found and the true one.
_ANGLE = 2e-5
_MOST_RESTARTS = 3


def _block_size(count: int) -> int:
    return 2 * count + 4


def _is_worth_trying(shape: tuple[int, ...], count: int) -> bool:
    """Unless its whole basis would be far smaller than the matrix, the iteration saves nothing."""
    return 3 * _MOST_STEPS * _block_size(count) < min(shape)


def _by_block_krylov(x: Float[np.ndarray, "n d"], count: int) -> Top | None:
    """Block Lanczos on xᵀx, or None if it does not converge, as where the spectrum is flat.

    By Davis and Kahan's theorem, the angle is at most the residual over the gap to the next value.
    """
    basis = images = np.empty((0, x.shape[1]))
    block = np.random.default_rng(0).standard_normal((_block_size(count), x.shape[1]))
    for _ in range(_MOST_STEPS):
        # The second round takes out what rounding left of the earlier directions in the first.
        for _ in range(2):
            block = np.linalg.qr((block - block @ basis.T @ basis).T)[0].T
        basis, images = np.vstack([basis, block]), np.vstack([images, block @ x.T @ x])
        squares, vectors = np.linalg.eigh(basis @ images.T)
        squares, vectors = squares[::-1], vectors.T[::-1][:count]
        residuals = vectors @ images - squares[:count, None] * (vectors @ basis)
        if (np.linalg.norm(residuals, axis=1) < _ANGLE * (squares[:count] - squares[count])).all():
            return np.sqrt(squares[:count].clip(min=0)), vectors @ basis
        block = images[-len(block) :]
    return None


def _by_gram_matrix(x: Float[np.ndarray, "n d"], count: int) -> Top:
    tall = len(x) >= x.shape[1]
    gram = x.T @ x if tall else x @ x.T
    wanted = len(gram) - count, len(gram) - 1
    squares, vectors = scipy.linalg.eigh(gram.T, subset_by_index=wanted, overwrite_a=True)
    values, vt = np.sqrt(squares[::-1].clip(min=0)), np.ascontiguousarray(vectors.T[::-1])
    return values, vt if tall else vt @ x / np.where(values > 0, values, 1)[:, None]


def top_singular_vectors(x: Float[np.ndarray, "n d"], count: int) -> Top:
    """The top singular values and right vectors.

    Squaring halves the digits, so values under 1e-8 of the first are noise, as are their vectors.
    """
    found = _by_block_krylov(x, count) if _is_worth_trying(x.shape, count) else None
    return found or _by_gram_matrix(x, count)


def _krylov_basis(x: Float[Array, "n d"], start: Float[Array, "d block"]) -> Float[Array, "d _"]:
    """Orthonormal columns that span `start`, xᵀx `start`, (xᵀx)² `start` and so on."""
    width, size = start.shape

    def extend(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, block = state
        # A matrix of low rank leaves only rounding of a block, which takes a third round.
        block = jax.lax.fori_loop(0, 3, lambda _, y: qr(y - dot(basis, dot(basis.T, y)))[0], block)
        basis = jax.lax.dynamic_update_slice_in_dim(basis, block, step * size, axis=1)
        return basis, dot(x.T, qr(dot(x, block))[0])

    empty = jnp.zeros((width, _MOST_STEPS * size), np.float32)
    return jax.lax.fori_loop(0, _MOST_STEPS, extend, (empty, start))[0]


def traced_top_singular_vectors(x: Float[Array, "n d"], count: int) -> tuple[Array, Array]:
    """`top_singular_vectors` in JAX. Their error is a few float32 steps of the largest value."""

    def of_whole() -> tuple[Array, Array]:
        _, values, vt = svd(x)
        return values[:count], vt[:count]

    if not _is_worth_trying(x.shape, count):
        return of_whole()
    size = _block_size(count)

    def restart(state: tuple) -> tuple:
        basis = _krylov_basis(x, state[1].T)
        u, values, vt = svd(dot(x, basis))
        values, vt = values[:size], dot(vt[:size], basis.T)
        residuals = jnp.linalg.norm(dot(u.T[:size], x) - values[:, None] * vt, axis=1)
        allowed = jnp.maximum(_ANGLE * (values - values[count]), 16 * EPS * values[0])
        return values, vt, (residuals <= allowed)[:count].all(), state[3] + 1

    guess = np.random.default_rng(0).standard_normal((size, x.shape[1]), np.float32)
    values, vt, has_converged, _ = jax.lax.while_loop(
        lambda state: ~state[2] & (state[3] < _MOST_RESTARTS),
        restart,
        (np.zeros(size, np.float32), guess, np.False_, np.int32(0)),
    )
    return jax.lax.cond(has_converged, lambda: (values[:count], vt[:count]), of_whole)
