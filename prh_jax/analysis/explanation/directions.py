"""Directions along which both models order the rows alike, and those that one model has alone."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from prh_jax.analysis.corrections import holm
from prh_jax.analysis.explanation.halves import Halves
from prh_jax.maps import ridge

COLUMNS = ["kind", "correlation", "share_a", "share_b", "p_value"]
COLUMNS += ["low_rows", "high_rows", "vector_a", "vector_b"]
_COMPONENTS, _MOST_SHARED, _MOST_PRIVATE, _END = 256, 5, 3, 10
# Where equal models have noise of their own, what neither predicts of the other varies along any
# direction by up to twice that noise. A private direction must stand well clear of that.
_ABOVE_NOISE = 3
# Even where the models share nothing, a direction that is predicted less well than this is private.
_LEAST_R2 = 0.1


class Components(NamedTuple):
    """A model's rows along the principal axes of its explored rows."""

    values: Float[np.ndarray, "n r"]
    axes: Float[np.ndarray, "d r"]
    variance: float  # of all its features, on the held-out rows


def _components(x: np.ndarray, halves: Halves, rng: np.random.Generator) -> Components:
    from sklearn.utils.extmath import randomized_svd  # a second to import

    x = x - x[halves.explored].mean(axis=0, dtype=float)
    x /= np.abs(x).max() or 1
    count = min(_COMPONENTS, x.shape[1], len(halves.explored) - 1)
    seed = rng.integers(2**31)
    _, singular, axes = randomized_svd(x[halves.explored], count, n_iter=1, random_state=seed)
    axes = axes[singular > 1e-5 * singular[0]].T
    return Components(x @ axes, axes, x[halves.held_out].var(axis=0).sum())


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if x.std() and y.std() else 0.0


def _part(side: str, model: Components, weights: np.ndarray, halves: Halves) -> dict[str, Any]:
    """The columns that describe one model's part in a direction."""
    weights = weights / np.linalg.norm(weights)
    variance = (model.values[halves.held_out] @ weights).var()
    share = variance / model.variance if model.variance else 0.0
    return {f"share_{side}": share, f"vector_{side}": model.axes @ weights}


def _ends(places: Float[np.ndarray, " n"]) -> dict[str, np.ndarray]:
    order = np.argsort(places, kind="stable")
    return {"low_rows": order[:_END], "high_rows": order[::-1][:_END]}


def _shared(a: Components, b: Components, halves: Halves) -> list[dict[str, Any]]:
    """The first pairs of a canonical correlation analysis, with a ridge against overfitting."""
    x, y = a.values[halves.explored], b.values[halves.explored]
    scale_a, scale_b = ((z.var(axis=0) + z.var(axis=0).mean()) ** -0.5 for z in (x, y))
    left, _, right = np.linalg.svd((x * scale_a).T @ (y * scale_b), full_matrices=False)
    found = []
    for u, v in zip(left.T[:_MOST_SHARED] * scale_a, right * scale_b, strict=False):
        in_a, in_b = ((z - z.mean()) / (z.std() or 1) for z in (a.values @ u, b.values @ v))
        s, t = (z[halves.held_out] - z[halves.held_out].mean() for z in (in_a, in_b))
        p_value = halves.p_above_zero(s * t, halves.held_out)
        found.append(
            {"kind": "shared", "correlation": _correlation(s, t), "p_value": p_value}
            | _part("a", a, u, halves)
            | _part("b", b, v, halves)
            | _ends(in_a + in_b)
        )
    return found


def _private(
    side: str, own: Components, other: Components, most_r2: float, halves: Halves
) -> list[dict[str, Any]]:
    """The directions of `own` with most variance, of which `other` predicts under `most_r2`."""
    explored, held_out = halves.explored, halves.held_out
    units = np.unique(halves.units[explored], return_inverse=True)[1]
    fitted = ridge.fit(other.values[explored], own.values[explored], None, units)
    residuals = own.values - fitted.transform(other.values)
    x, r = own.values[explored], residuals[explored]
    count = min(_MOST_PRIVATE, x.shape[1] // 2)
    directions = np.linalg.eigh(r.T @ r - (1 - most_r2) * x.T @ x)[1][:, ::-1]
    x, r = own.values[held_out] @ directions, residuals[held_out] @ directions
    x, r = x - x.mean(axis=0), r - r.mean(axis=0)
    noise = np.square(r[:, count:]).mean(axis=1)
    found = []
    for weights, whole, left in zip(directions.T[:count], x.T, r.T, strict=False):
        margins = left**2 - (1 - most_r2) * whole**2, left**2 - _ABOVE_NOISE * noise
        p_value = max(halves.p_above_zero(each, held_out) for each in margins)
        correlation = _correlation(whole, whole - left)
        found.append(
            {"kind": f"only_{side}", "correlation": correlation, "p_value": p_value}
            | _part(side, own, weights, halves)
            | _ends(own.values @ weights)
        )
    return found


def _confirmed(found: list[dict[str, Any]], alpha: float) -> list[dict[str, Any]]:
    p_values = holm(np.array([row["p_value"] for row in found]))
    return [row | {"p_value": p} for row, p in zip(found, p_values, strict=True) if p <= alpha]


def table(
    x: np.ndarray, y: np.ndarray, halves: Halves, alpha: float, rng: np.random.Generator
) -> pd.DataFrame:
    """`Explanation.directions`."""
    a, b = _components(x, halves, rng), _components(y, halves, rng)
    if not (a.axes.size and b.axes.size):  # a constant layer
        return pd.DataFrame(columns=COLUMNS)
    shared = _shared(a, b, halves)
    # If the models share every direction equally little, none is more private than another.
    most_r2 = max(max(row["correlation"] for row in shared) ** 2 / 2, _LEAST_R2)
    private = [*_private("a", a, b, most_r2, halves), *_private("b", b, a, most_r2, halves)]
    return pd.DataFrame([*_confirmed(shared, alpha), *_confirmed(private, alpha)], columns=COLUMNS)
