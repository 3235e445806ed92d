"""Changes of a representation that a finding should survive. They run in float64."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from prh_jax.backend import float64
from prh_jax.backend.float64 import product
from prh_jax.metrics import inputs
from prh_jax.metrics.inputs import Matrix, Named
from prh_jax.settings.known_metrics import PREPROCESSING

Features = Float[np.ndarray, "n d"]

# The least relative error to assume: features computed in float32 have it, however stored.
_LEAST_ROUNDING = 1e-6
_BLOCK_VALUES = 2**22


def each_layer(x: Any, change: Callable[[Named], list[Features]]) -> Any:
    """Gives the checked layers of `x` to `change`, and returns its results in the form of `x`."""
    layers = inputs.as_matrices(inputs.as_layers(x, "x"))
    if inputs.is_traced(layers):
        raise TypeError("Preprocessing runs on the host; call it outside jax.jit and jax.grad.")
    inputs.require_finite(layers)
    changed = change(layers)
    if isinstance(x, Mapping):
        return dict(zip(x, changed, strict=True))
    if list(layers) == ["x"]:
        return changed[0]
    return changed if isinstance(x, Sequence) else np.stack(changed, axis=1)


def _standardized(x: Matrix) -> tuple[Features, Float[np.ndarray, " d"]]:
    """The columns at zero mean and unit variance; and each one's root mean square over its sd.

    The second says how much standardising has magnified that column's rounding error.
    """
    x = np.array(x, np.float64)
    means = x.mean(axis=0)
    x -= means
    deviations = np.sqrt(np.square(x).mean(axis=0))
    # Scaled up, the rounding of a constant column would count as much as a real unit.
    constant = deviations <= 2e-7 * np.abs(means)
    deviations[constant] = np.inf
    return x / deviations, np.where(constant, 0, np.hypot(1, means / deviations))


def _whitened(x: Matrix, name: str, dim: int | None) -> Features:
    precision = float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0
    z, sizes = _standardized(x)
    n, width = z.shape
    variances, vectors = float64.eigh((product(z.T, z) if width <= n else product(z, z.T)) / n)
    variances, vectors = variances[::-1], vectors[:, ::-1]
    kept = variances > _LEAST_ROUNDING**2 * max(variances[0], 1)
    variances, vectors = variances[kept], vectors[:, kept]
    axes = vectors if width <= n else product(z.T, vectors) / np.sqrt(n * variances)
    # A layer norm's output has a direction that holds only rounding, which must not be blown up.
    rounding = max(precision / 2, _LEAST_ROUNDING) ** 2 * (np.square(sizes) @ np.square(axes))
    variances, axes = variances[variances > rounding], axes[:, variances > rounding]
    if dim is None and len(variances) > 0.9 * n:
        dim = n // 2
        inputs.warn(
            f"{name} spans {len(variances):,} directions with {n:,} rows, and whitening them all "
            f"would put every row equally far from every other. The leading {dim:,} were kept."
        )
    return product(product(z, axes[:, :dim] / np.sqrt(variances[:dim])), axes[:, :dim].T)


def _outlier_limit(layers: list[Matrix]) -> float:
    """The mean over rows of the 0.95 quantile of |x|, with the layers' rows side by side."""
    step = max(1, _BLOCK_VALUES // sum(x.shape[1] for x in layers))
    blocks = (
        np.hstack([np.asarray(x[start : start + step], np.float32) for x in layers])
        for start in range(0, len(layers[0]), step)
    )
    return float(np.concatenate([np.quantile(np.abs(x), 0.95, axis=1) for x in blocks]).mean())


def _platonic(layers: Named) -> list[Features]:
    """Clips outliers and normalises rows. Layers of one width share a limit, as in platonic-rep."""
    matrices = list(layers.values())
    shared = _outlier_limit(matrices) if len({x.shape for x in matrices}) == 1 else None
    changed = []
    for name, x in layers.items():
        limit = _outlier_limit([x]) if shared is None else shared
        if limit == 0:
            raise ValueError(
                f"{name} is so sparse that clamping at the 0.95 quantile leaves only zeros; use "
                "another preprocessing."
            )
        clamped = np.clip(np.asarray(x, np.float32), -limit, limit) / np.float32(limit)
        changed.append(clamped / np.linalg.norm(clamped, axis=1, keepdims=True).clip(min=1e-12))
    return changed


def preprocess(x: Any, kind: str = "standardize", *, dim: int | None = None) -> Any:
    """Rescales a representation, to check that a finding does not rest on a few large units.

        center:      x - mean
        standardize: z = (x - mean) / sd, for each unit; a constant unit becomes 0
        whiten:      z cov(z)^(-1/2), so that every direction has a variance of 1
        platonic:    clip(x, -c, c), then each row at unit length

    For "platonic", c is the mean over rows of each row's 0.95 quantile of absolute values, as in
    platonic-rep. Layers of one width share their c, so pass a model's layers together.

    Args:
        x: An [n, d] array; or layers, as a list or a dict of those or as one [n, layers, d] array.
        kind: "center", "standardize", "whiten", "platonic" or "none".
        dim: For "whiten", how many leading directions to keep. By default it keeps all that hold
            more than rounding. Where those number over 0.9 n it keeps n / 2, with a warning,
            because n rows whitened in n directions are all equally far apart.

    Returns:
        NumPy float32 features, in the form and the shape of `x`.

    Example:
        >>> preprocess([[1, 10, 5], [3, 30, 5]], "standardize").tolist()
        [[-1.0, -1.0, 0.0], [1.0, 1.0, 0.0]]

    References:
        Kessy, Lewin and Strimmer, "Optimal Whitening and Decorrelation", 2018: "whiten" is ZCA-cor.
        Huh, Cheung, Wang and Isola, "The Platonic Representation Hypothesis", 2024.
    """
    if kind not in PREPROCESSING:
        raise ValueError(f"kind={kind!r} is not one of {', '.join(PREPROCESSING)}.")
    if dim is not None and (kind != "whiten" or not isinstance(dim, int | np.integer) or dim < 1):
        raise ValueError(f"dim={dim} is impossible; it is a whole number from 1, for 'whiten'.")

    def change(name: str, layer: Matrix) -> Matrix:
        if kind == "center":
            return np.asarray(layer, np.float64) - np.asarray(layer, np.float64).mean(axis=0)
        if kind == "standardize":
            return _standardized(layer)[0]
        return _whitened(layer, name, dim) if kind == "whiten" else layer

    if kind == "platonic":
        return each_layer(x, _platonic)
    return each_layer(
        x, lambda layers: [np.asarray(change(*each), np.float32) for each in layers.items()]
    )
