"""What is left of a representation once known confounds are taken out."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from prh_jax import arrays
from prh_jax.backend import float64
from prh_jax.metrics import inputs, permutations
from prh_jax.metrics.inputs import Matrix, Named
from prh_jax.metrics.preprocessing import each_layer

# Ridge penalties, relative to the confounds' top squared singular value. The first is about 0.
_PENALTIES = np.logspace(-12, 2, 29)[:, None]
_MOST_COLUMNS = 8192
# With this many rows for each confound, plain least squares hardly overfits, so no ridge is used.
_ROWS_FOR_PLAIN = 50


class _Fold(NamedTuple):
    """The SVD, U S Vᵀ, of a fold's training confounds, which every layer's regression shares."""

    held_out: Bool[np.ndarray, " n"]
    u: Float[np.ndarray, "train rank"]
    singular: Float[np.ndarray, " rank"]
    projected: Float[np.ndarray, "test rank"]  # the held-out confounds times V


def _columns(values: Any, name: str, n: int) -> Float[np.ndarray, "n p"]:
    """One confound as columns of a design matrix: numbers as they are, and labels one-hot."""
    array = np.asarray(arrays.as_array(values, name))
    if array.ndim not in (1, 2) or len(array) != n:
        raise ValueError(f"{name} has shape {array.shape}; expected ({n},) or ({n}, columns).")
    if array.dtype.kind in "biufV" and str(getattr(values, "dtype", "")) != "category":
        inputs.require_finite({name: array})
        return array.astype(float).reshape(n, -1)
    codes = np.asarray(arrays.as_codes(values, name, n))
    if codes.max() >= min(_MOST_COLUMNS, n - 1):
        raise ValueError(
            f"{name} has {codes.max() + 1:,} classes in {n:,} rows, which is too many."
        )
    return 1.0 * (codes[:, None] == np.arange(codes.max() + 1))


def _design(confounds: Any, n: int) -> Float[np.ndarray, "n p"]:
    if hasattr(confounds, "keys") and np.ndim(confounds) != 1:  # a dict, or a pandas DataFrame
        parts = [_columns(confounds[key], f"confounds[{key!r}]", n) for key in confounds]
    else:
        parts = [_columns(confounds, "confounds", n)]
    if not parts:
        raise ValueError("confounds has no columns.")
    design = np.hstack(parts)
    varies = np.ptp(design, axis=0) > 0
    return design[:, varies] / design[:, varies].std(axis=0)


def _fold(design: Float[np.ndarray, "n p"], held_out: Bool[np.ndarray, " n"]) -> _Fold:
    design = design - design[~held_out].mean(axis=0)
    u, singular, vt = float64.svd(design[~held_out])
    kept = singular > 1e-7 * singular.max(initial=0)
    return _Fold(held_out, u[:, kept], singular[kept], design[held_out] @ vt[kept].T)


def _residual(layer: Matrix, folds: list[_Fold]) -> Float[np.ndarray, "n d"]:
    x = np.asarray(layer, np.float64)
    left = np.empty(x.shape, np.float32)
    for held_out, u, singular, projected in folds:
        means = x[~held_out].mean(axis=0)
        train = x[~held_out] - means
        parts = float64.product(u.T, train)
        # Generalised cross-validation: the training error over the squared degrees of freedom left.
        shrinkage = singular**2 / (singular**2 + _PENALTIES * singular.max(initial=0) ** 2)
        explained = np.square(parts).sum(axis=1)
        unexplained = np.square(train - float64.product(u, parts)).sum()
        errors = unexplained + np.square(1 - shrinkage) @ explained
        freedom = len(train) - 1 - shrinkage.sum(axis=1)
        best = int(np.where(freedom >= 1, errors / np.maximum(freedom, 1) ** 2, np.inf).argmin())
        best = best if len(train) < _ROWS_FOR_PLAIN * len(singular) else 0
        left[held_out] = x[held_out] - means - projected * (shrinkage[best] / singular) @ parts
    return left


def _warn_if_errors_align(residuals: list[np.ndarray], confounds: int) -> None:
    """Two models' residuals have fitting errors in the same rows, which CKA takes for alignment.

    With d effective dimensions, that adds about 1.6 (confounds + 1) d / n standard errors.
    """
    for x in residuals:
        rows = x[:: max(len(x) // 256, 1)].astype(float)
        products = rows @ rows.T
        square = np.square(products[np.triu_indices(len(rows), 1)]).mean()
        # d is the mean squared length, squared, over `square`.
        if 2 * (confounds + 1) * products.diagonal().mean() ** 2 > len(x) * square:
            return inputs.warn(
                f"{len(x):,} rows are few for so many confounds and features. Two models' "
                "residuals will share the fit's errors, which CKA can take for a significant "
                "alignment; use more rows, or mutual kNN."
            )


def residualize(
    x: Any, confounds: Any, *, folds: int = 5, blocks: Any = None, seed: int = 0
) -> Any:
    """Takes out of a representation what a linear map of the confounds predicts.

        residual[i] = x[i] - confounds[i] W - c,  with W and c fitted on the other folds' rows

    Fitted on its own rows, a map of many confounds would take out real signal too. The map is by
    least squares or, with under 50 rows for each confound, by ridge with a penalty chosen by
    generalised cross-validation. Only the linear effect goes: add squares or bins for the rest.

    Two models' residuals share the errors of the fit, which a permutation test does not allow for.
    A warning says when that matters. For classes, `calibrate`'s `groups` is an exact test.

    Args:
        x: An [n, d] array; or layers, as a list or a dict of those or as one [n, layers, d] array.
        confounds: [n] or [n, p] numbers, such as each caption's length or another model's features;
            [n] text labels, which count as classes; or a dict or a DataFrame of those.
        folds: How many parts the rows are split into.
        blocks: A label for each row. Rows that share one stay in one fold.
        seed: Fixes the folds.

    Returns:
        NumPy float32 features, in the form and the shape of `x`.

    Example:
        >>> length, a, b = np.random.default_rng(0).normal(size=(3, 500, 1))
        >>> a, b = a + 3 * length, b + 3 * length  # they share the length, and nothing else
        >>> round(float(metrics.cka(a, b)), 1)
        0.8
        >>> round(float(metrics.cka(residualize(a, length), residualize(b, length))), 1)
        0.0

    References:
        Chernozhukov et al., "Double/Debiased Machine Learning for Treatment and Structural
        Parameters", 2018, for cross-fitting.
    """

    def change(layers: Named) -> list[np.ndarray]:
        n = inputs.row_count(layers)
        design = _design(confounds, n)
        units = permutations.codes(blocks, "blocks", n)
        units = np.arange(n) if units is None else units
        count = units.max() + 1
        if not isinstance(folds, int | np.integer) or not 2 <= folds <= count:
            raise ValueError(
                f"folds={folds} is impossible; it must be a whole number from 2 to {count}, the "
                "number of rows or blocks."
            )
        fold_of_row = np.random.default_rng(seed).permutation(count)[units] % folds
        fitted = [_fold(design, fold_of_row == fold) for fold in range(folds)]
        residuals = [_residual(layer, fitted) for layer in layers.values()]
        _warn_if_errors_align(residuals, design.shape[1])
        return residuals

    return each_layer(x, change)
