"""A float64 matrix's few top singular vectors, without decomposing all of it where that is safe."""

import numpy as np
import scipy
from jaxtyping import Float

Top = tuple[Float[np.ndarray, " count"], Float[np.ndarray, "count d"]]

_MOST_STEPS = 12
# The greatest angle, in radians, between the subspace that is found and the true one.
_ANGLE = 2e-5


def _by_block_krylov(x: Float[np.ndarray, "n d"], count: int) -> Top | None:
    """Block Lanczos on xᵀx, or None if it does not converge, as where the spectrum is flat.

    By Davis and Kahan's theorem, the angle is at most the residual over the gap to the next value.
    """
    basis = images = np.empty((0, x.shape[1]))
    block = np.random.default_rng(0).standard_normal((2 * count + 4, x.shape[1]))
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
    # Unless its whole basis would be far smaller than the matrix, the iteration saves nothing.
    is_worth_trying = 3 * _MOST_STEPS * (2 * count + 4) < min(x.shape)
    return (_by_block_krylov(x, count) if is_worth_trying else None) or _by_gram_matrix(x, count)
