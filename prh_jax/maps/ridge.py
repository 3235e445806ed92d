"""Ridge regression for every penalty at once, from one eigendecomposition.

With the centred features written as X = U √Λ Vᵀ and Z = UᵀY, the penalty α gives the weights
V √Λ (Λ + α)⁻¹ Z. Only the diagonal in the middle depends on α.

The work is in float64. XᵀX squares the condition number, and a transformer's few
massive activations would leave float32 no digits for the other features.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from prh_jax.backend import float64
from prh_jax.backend.float64 import product
from prh_jax.maps import inputs, left_out
from prh_jax.maps.linear_map import LinearMap


class Spectrum(NamedTuple):
    """The module docstring's Λ, V and Z, without the directions in which X has no variance."""

    values: Float[np.ndarray, " r"]
    directions: Float[np.ndarray, "d r"]
    targets: Float[np.ndarray, "r t"]
    left: Float[np.ndarray, "n r"] | None  # U, where the factorisation gives it at no extra cost


class Path(NamedTuple):
    """The fit for each penalty, and the squared error that it makes on rows left out."""

    mean_x: Float[np.ndarray, " d"]
    mean_y: Float[np.ndarray, " t"]
    spectrum: Spectrum
    penalties: Float[np.ndarray, " penalties"]
    errors: Float[np.ndarray, "penalties t"]

    def coefficients(self, penalty: float | Float[np.ndarray, " t"]) -> Float[np.ndarray, "r t"]:
        values = self.spectrum.values[:, None]
        return np.sqrt(values) / (values + penalty) * self.spectrum.targets


def factorise(x: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n t"]) -> Spectrum:
    """Decomposes the smaller of XᵀX and XXᵀ."""
    wide = x.shape[1] >= len(x) - 1
    values, vectors = float64.eigh(product(x, x.T) if wide else product(x.T, x))
    kept = values > values[-1] * len(values) * np.finfo(np.float64).eps
    values, vectors = values[kept], vectors[:, kept]
    whiten = vectors / np.sqrt(values)
    if wide:
        return Spectrum(values, product(x.T, whiten), product(vectors.T, y), vectors)
    return Spectrum(values, vectors, product(whiten.T, product(x.T, y)), None)


def default_penalties(
    values: Float[np.ndarray, " r"], size: int
) -> Float[np.ndarray, " penalties"]:
    """Powers of ten times the mean of `size` eigenvalues, so that units do not matter.

    They start at 1e-6, or lower where a few massive features put the mean far above the median.
    """
    if len(values) == 0:
        return np.logspace(-6, 3, 10)
    mean = values.sum() / size
    lowest = np.clip(np.floor(np.log10(np.median(values) / mean)) - 3, -14, -6)
    return mean * 10 ** np.arange(lowest, 4)


def path(
    x: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, "n t"],
    penalties: Float[np.ndarray, " penalties"] | None = None,
    groups: Int[np.ndarray, " n"] | None = None,
    weights: Float[np.ndarray, " n"] | None = None,
) -> Path:
    """Fits y from x with an intercept. The `weights` of the rows must be positive."""
    (x, mean_x), (y, mean_y) = inputs.centre(x, weights), inputs.centre(y, weights)
    intercept = np.ones((len(x), 1))
    if weights is not None:
        intercept = np.sqrt(weights)[:, None]
        x, y = x * intercept, y * intercept
    spectrum = factorise(x, y)
    values = spectrum.values
    if penalties is None:
        penalties = default_penalties(values, min(x.shape))
    if len(penalties) == 1 or len(values) == 0 or len(x) < 2:
        return Path(mean_x, mean_y, spectrum, penalties, np.zeros((len(penalties), y.shape[1])))

    # A single group cannot be left out, so its rows are.
    groups = np.arange(len(x)) if groups is None or np.ptp(groups) == 0 else groups
    rows = left_out.rows_to_score(groups, spectrum.targets.size)
    if spectrum.left is None:
        left = product(x[rows], spectrum.directions) / np.sqrt(values)
    else:
        left = spectrum.left[rows]
    intercept = intercept[rows] / np.linalg.norm(intercept)
    shrinkages = penalties[:, None] / (values + penalties[:, None])
    errors = left_out.squared_errors(
        left, intercept, spectrum.targets, y[rows], shrinkages, groups[rows]
    )
    return Path(mean_x, mean_y, spectrum, penalties, errors)


def fit(
    a: Float[np.ndarray, "n d_a"],
    b: Float[np.ndarray, "n d_b"],
    penalties: Float[np.ndarray, " penalties"] | None = None,
    groups: Int[np.ndarray, " n"] | None = None,
) -> LinearMap:
    """The map with the one penalty that is best for all of b's features together."""
    fits = path(a, b, penalties, groups)
    penalty = float(fits.penalties[fits.errors.sum(axis=1).argmin()])
    coefficients = fits.coefficients(penalty)
    return LinearMap(fits.mean_x, fits.mean_y, fits.spectrum.directions, coefficients, penalty)
