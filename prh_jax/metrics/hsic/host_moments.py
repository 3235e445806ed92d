"""Linear CKA's d x d products in NumPy, which unlike XLA computes only half of a symmetric one."""

import numpy as np

from prh_jax.backend import choices, host
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.float32 import EPS

_PAIRS = (0, 1), (0, 0), (1, 1)


def _is_ordinary(own: np.ndarray, first: np.ndarray, n: int) -> bool:
    """Whether a layer's AᵀA is safe in float32: in range, with no column that is only rounding."""
    squares = np.diagonal(own).astype(float)
    faint = (squares > 0) & (np.sqrt(squares / n) <= 16 * EPS * np.abs(first))
    return bool(1e-12 < squares.max() < 1e15) and not faint.any()


def traces(*pair: np.ndarray) -> list[float] | None:
    """‖AᵀB‖², ‖AᵀA‖² and ‖BᵀB‖² of the centred features, in one pass over the rows.

    Returns None for extreme or non-finite features, which need the scaling of `centring`.
    """
    n, size = len(pair[0]), choices.rows_per_chunk() // 2
    firsts = [centring.usual_row(x) for x in pair]
    buffers = [np.empty((min(size, n), x.shape[1]), np.float32) for x in pair]
    sums = [np.zeros(x.shape[1]) for x in pair]
    # Only a sum of many chunks needs float64, and converting takes as long as centring does.
    dtype = np.float32 if n <= 64 * size else np.float64
    products = [np.zeros((len(sums[i]), len(sums[j])), dtype) for i, j in _PAIRS]
    with host.quietly():
        for start in range(0, n, size):
            rows = [buffer[: n - start] for buffer in buffers]
            for x, first, shifted, total in zip(pair, firsts, rows, sums, strict=True):
                np.subtract(x[start : start + size], first, out=shifted, casting="same_kind")
                total += np.ones(len(shifted), np.float32) @ shifted
            for product, (i, j) in zip(products, _PAIRS, strict=True):
                product += rows[i].T @ rows[j]
        if not all(map(_is_ordinary, products[1:], firsts, (n, n))):
            return None
    for product, (i, j) in zip(products, _PAIRS, strict=True):
        product -= np.outer(sums[i].astype(dtype), (sums[j] / n).astype(dtype))
    return [np.vecdot(x, x).sum(dtype=float) for x in products]
