"""The orthogonal Procrustes map, with one overall scale."""

import numpy as np
from jaxtyping import Float

from prh_jax.backend import float64
from prh_jax.maps import inputs
from prh_jax.maps.linear_map import LinearMap


def _in_own_span(x: Float[np.ndarray, "n d"]) -> tuple[np.ndarray, np.ndarray | None]:
    """Wide rows in an orthonormal basis of their span, and that basis. It spares a d x d SVD."""
    if x.shape[1] <= len(x):
        return x, None
    basis, triangle = float64.qr(x.T)
    return triangle.T, basis


def fit(a: Float[np.ndarray, "n d_a"], b: Float[np.ndarray, "n d_b"]) -> LinearMap:
    """W = s U Vᵀ, where AᵀB = U Σ Vᵀ and s is the scale with the least squared error."""
    (a, mean_a), (b, mean_b) = inputs.centre(a), inputs.centre(b)
    (a, basis_a), (b, basis_b) = _in_own_span(a), _in_own_span(b)
    u, values, vt = float64.svd(float64.product(a.T, b))
    # Past the rank, any rotation fits as well as another, and would only add noise to new rows.
    kept = values > values[0] * max(*a.shape, b.shape[1]) * np.finfo(np.float64).eps
    u, vt = u[:, kept], vt[kept]
    scale = values[kept].sum() / np.square(float64.product(a, u)).sum() if kept.any() else 0.0
    u = u if basis_a is None else basis_a @ u
    vt = vt if basis_b is None else vt @ basis_b.T
    return LinearMap(mean_a, mean_b, u, scale * vt, np.nan)
