"""The error of ridge regression on each row, or group of rows, had it been left out of the fit.

No fit is repeated. With the hat matrix H = U diag(1 - shrinkage) Uᵀ and the residuals E of the fit
to all rows, the residuals of a group g under the fit to the others are exactly (I - H_gg)⁻¹ E_g.
"""

import numpy as np
from jaxtyping import Float, Int

# Scoring a row costs one product with the coefficients for each penalty, which for a wide map would
# be most of the work. Many targets also average out the noise, so fewer rows then suffice.
_PRODUCTS = 2**28
_LEAST_ROWS, _LEAST_GROUPS = 512, 8


def rows_to_score(groups: Int[np.ndarray, " n"], coefficients: int) -> Int[np.ndarray, " m"]:
    """All rows, or a fixed random sample of whole groups where the map is large.

    They come in order of their group's size, and then of their group.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(0).permutation(len(sizes))
    wanted = max(_LEAST_ROWS, _PRODUCTS // coefficients)
    count = max(_LEAST_GROUPS, int(np.searchsorted(sizes[order].cumsum(), wanted)) + 1)
    rows = np.flatnonzero(np.isin(groups, order[:count]))
    return rows[np.lexsort((groups[rows], sizes[groups[rows]]))]


def squared_errors(
    left: Float[np.ndarray, "m r"],
    intercept: Float[np.ndarray, "m 1"],
    targets: Float[np.ndarray, "r t"],
    y: Float[np.ndarray, "m t"],
    shrinkages: Float[np.ndarray, "penalties r"],
    groups: Int[np.ndarray, " m"],
) -> Float[np.ndarray, "penalties t"]:
    """The left-out squared error of each penalty on each target, summed over the rows.

    `left` is U, `intercept` is the intercept's unit vector and `targets` is UᵀY. The rows must be
    in the order that `rows_to_score` gives.
    """
    # The intercept is one more direction, which no penalty shrinks.
    left = np.hstack([left, intercept])
    targets, shrinkages = np.pad(targets, ((0, 1), (0, 0))), np.pad(shrinkages, ((0, 0), (0, 1)))
    # A residual is that of least squares plus what the penalty takes away. Written so, nothing
    # cancels where the fit is nearly exact, and each penalty's product can be in float32.
    unit = np.maximum(np.abs(y).max(axis=0), np.abs(targets).max(axis=0))
    unit[unit == 0] = 1
    targets = targets / unit
    least_squares = (y / unit - left @ targets).astype(np.float32)
    narrow_left, narrow_targets = left.astype(np.float32), targets.astype(np.float32)

    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    batch_sizes, starts = np.unique(sizes[groups], return_index=True)
    batches = list(zip(batch_sizes, map(slice, starts, [*starts[1:], None]), strict=True))
    errors = np.zeros((len(shrinkages), y.shape[1]))
    for error, shrinkage in zip(errors, shrinkages, strict=True):
        residuals = narrow_left @ (shrinkage.astype(np.float32)[:, None] * narrow_targets)
        residuals += least_squares
        for size, rows in batches:
            u, e = (x[rows].reshape(-1, size, x.shape[1]) for x in (left, residuals))
            error += _sum_of_squares(u, e, 1 - shrinkage)
    return np.nan_to_num(errors, nan=np.inf) * unit**2


def _sum_of_squares(
    left: Float[np.ndarray, "groups size r"],
    residuals: Float[np.ndarray, "groups size t"],
    kept: Float[np.ndarray, " r"],
) -> Float[np.ndarray, " t"]:
    """The sum of squares of the left-out residuals (I - H_gg)⁻¹ E_g, over groups of one size."""
    _, size, rank = left.shape
    # Keeps I - H invertible where a penalty is too small to show in float64.
    one = 1 + 1e-14
    if size == 1:
        leverage = np.einsum("gr,gr,r->g", left[:, 0], left[:, 0], kept)
        inflation = (np.maximum(one - leverage, one - 1) ** -2).astype(np.float32)
        return inflation @ np.square(residuals[:, 0])
    root = left * np.sqrt(kept)
    if size <= rank:
        held_out = np.linalg.solve(one * np.eye(size) - root @ root.mT, residuals)
    else:  # Woodbury's identity, so that no matrix grows with the square of a group's size
        inner = one * np.eye(rank) - root.mT @ root
        held_out = residuals + root @ np.linalg.solve(inner, root.mT @ residuals)
    return np.square(held_out).sum(axis=(0, 1))
