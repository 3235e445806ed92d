"""The metrics' matrix factorisations. None hands LAPACK a batch, which can deadlock a CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.backend import threads
from prh_jax.metrics.numerics.float32 import EPS, dot


@threads.one_matrix_at_a_time
def qr_triangle(matrix: Float[Array, "n d"]) -> Float[Array, "r d"]:
    return jnp.linalg.qr(matrix, mode="r")


@threads.one_matrix_at_a_time
def qr(matrix: Float[Array, "n d"]) -> tuple[Array, Array]:
    return jnp.linalg.qr(matrix)


@threads.one_matrix_at_a_time
def svd(matrix: Float[Array, "n d"]) -> tuple[Array, Array, Array]:
    """The thin decomposition U, S, Vᵀ of a finite matrix."""
    u, values, vt = jnp.linalg.svd(matrix, full_matrices=False)
    return u, values, vt


@threads.one_matrix_at_a_time
def _values_alone(matrix: Float[Array, "n d"]) -> Float[Array, " r"]:
    return jnp.linalg.svdvals(matrix)


def singular_values(matrix: Float[Array, "n d"]) -> Float[Array, " r"]:
    """The singular values; all NaN for a non-finite matrix, on which LAPACK might never return."""
    finite = jnp.isfinite(matrix).all()
    values = _values_alone(jnp.where(finite, matrix, 0))
    return jnp.where(finite, values, jnp.nan)


@jax.custom_jvp
def nuclear_norm(matrix: Float[Array, "n d"]) -> Float[Array, ""]:
    """The sum of the singular values."""
    return singular_values(matrix).sum()


@nuclear_norm.defjvp
def _nuclear_slope(matrices: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    """The gradient is U Vᵀ. JAX's own rule would hand LAPACK a batch under `jax.vmap`."""
    finite = jnp.isfinite(matrices[0]).all()
    u, values, vt = svd(jnp.where(finite, matrices[0], 0))
    # A singular value of 0 is a kink, like that of |x|, and its vectors are arbitrary.
    slope = dot(u * (values > 4 * EPS * values[0]), vt)
    return jnp.where(finite, values.sum(), jnp.nan), (slope * changes[0]).sum()


@jax.custom_jvp
def in_own_span(rows: Float[Array, "n d"]) -> Float[Array, "n n"]:
    """n rows of more than n features, rotated into n features with the same inner products.

    The derivative holds the rotation fixed, which is right for any score that ignores rotations.
    QR's own derivative is infinite for linearly dependent rows, which centred rows always are.
    """
    return qr_triangle(rows.T).T


@in_own_span.defjvp
def _span_slope(rows: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    basis, triangle = qr(rows[0].T)
    return triangle.T, dot(changes[0], basis)


@threads.one_matrix_at_a_time
def inverse_cholesky(matrix: Float[Array, "r r"]) -> Float[Array, "r r"]:
    """L⁻¹, for the lower triangular L with L Lᵀ = `matrix`."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)
