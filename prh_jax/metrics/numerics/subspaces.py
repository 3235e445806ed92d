"""A layer's top singular vectors, the start of SVCCA and PWCCA."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices, devices, host
from prh_jax.metrics import inputs, reuse
from prh_jax.metrics.core import Job, Permutation
from prh_jax.metrics.hsic.linear_kernel import cross_product
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring, factorisations, krylov
from prh_jax.metrics.numerics.centring import Centring
from prh_jax.metrics.numerics.float32 import EPS, dot

_QR_ROWS = 2**13
# A float64 covariance gives six digits of singular values down to this fraction of the largest.
_RESOLVED = 1e-5
# A float32 SVD gives five digits of singular values down to one part in this many of the largest.
_SPAN = 100


class Subspace(NamedTuple):
    basis: Float[Any, "n r"]  # orthonormal columns; zero past the rank
    loadings: Float[Any, "r d"] | None  # the features in that basis, which PWCCA weighs by
    rank: Int[Any, ""]

    def permuted(self, permutation: Permutation) -> "Subspace":
        return self._replace(basis=self.basis[permutation])


@jax.jit
def _extend_triangle(x: Array, triangle: Array | None, centre: Centring) -> Array:
    """The R of a QR decomposition of the rows so far, updated with one more chunk.

    A float32 covariance would be cheaper, but would lose singular values under 3e-4 of the largest.
    """
    rows = centre(x) if triangle is None else jnp.concatenate([triangle, centre(x)])
    return factorisations.qr_triangle(rows)


def _has_massive(lengths: Any, dim: int) -> Any:
    """Whether under `dim` columns dwarf the rest, so float32 would lose some top directions."""
    ordinary = (lengths > lengths.max() / 1000).sum()
    return (ordinary < (lengths > 0).sum()) & (ordinary < dim)


def _next_singular_vectors(
    triangle: Array, values: Array, vt: Array, known: Array
) -> tuple[Array, Array, Array]:
    """Keeps the first `known` singular values and right vectors, and finds the next without them.

    The last result is how many are now known: those within `_SPAN` of the largest new value.
    """
    is_known = jnp.arange(len(values)) < known
    right, inverse = is_known[:, None] * vt, jnp.where(is_known, 1 / values, 0)
    left, rest = dot(triangle, right.T) * inverse, triangle
    # The second round takes out what rounding left of the massive columns in the first.
    for _ in range(2):
        rest -= dot(dot(rest, right.T), right)
        rest -= dot(left, dot(left.T, rest))
    new_values, new_vt = krylov.traced_top_singular_vectors(rest, len(values))
    # A massive column would magnify even the rounding of its weight in a new vector.
    new_vt -= dot(dot(dot(new_vt, triangle.T), left) * inverse, right)
    values = jnp.where(is_known, values, jnp.roll(new_values, known))
    vt = jnp.where(is_known[:, None], vt, jnp.roll(new_vt, known, axis=0))
    # A NaN counts as resolved, or the caller's loop would never end.
    is_resolved = ~(new_values < new_values[0] / _SPAN)
    return values, vt, known + is_resolved.sum(dtype=np.int32)


def _top_singular_vectors(triangle: Array, dim: int) -> tuple[Array, Array, Array]:
    """The top `dim` singular values and right vectors, and the scale of each one's rounding error.

    QR rounds each column in proportion to its own size, but an SVD rounds all in proportion to the
    largest. Where massive columns would thus hide the rest, it is repeated on what they leave.
    """
    lengths = jnp.linalg.norm(triangle, axis=0)
    massive = _has_massive(lengths, dim)
    values, vt, _ = jax.lax.while_loop(
        lambda found: found[2] < jnp.where(massive, dim, 1),
        lambda found: _next_singular_vectors(triangle, *found),
        (jnp.zeros(dim, np.float32), jnp.zeros((dim, len(lengths)), np.float32), jnp.int32(0)),
    )
    return values, vt, jnp.where(massive, jnp.abs(vt * lengths).sum(axis=1), values[0])


def _whitening(top: tuple[Any, Any, Any], scale: Any, noise: Any, n: Any) -> tuple[Any, Any, Any]:
    """Returns the map from centred rows to their left singular vectors, the loadings, and a mask.

    `top` comes from `_top_singular_vectors`, of columns that were divided by `scale`. The mask
    keeps the directions that stand above rounding error; the map and the loadings are 0 for the
    others.
    """
    values, vt, size = top
    xp, width = host.namespace(values), vt.shape[1]
    # Below these, a direction is the rounding of the arithmetic or of the input.
    arithmetic = 2 * EPS * max(width, 64) ** 0.5 * size
    rounding = xp.linalg.norm(vt * noise / scale, axis=1) * (n**0.5 + width**0.5) / 2
    kept = (values > xp.maximum(arithmetic, rounding)) & (xp.arange(len(values)) < n - 1)
    whiten = xp.where(kept, vt.T / scale[:, None] / values, 0)
    return whiten, (kept * values)[:, None] * vt * scale, kept


@jax.jit(static_argnums=(3, 4))
def _directions(
    triangle: Array, centre: Centring, n: Array, dim: int, balance: bool
) -> tuple[Array, Array, Array]:
    """`_whitening`, from the R of the centred rows. `balance` scales columns to equal length."""
    triangle = jnp.where(jnp.isfinite(triangle).all(), triangle, 0)
    width = triangle.shape[1]
    scale = jnp.linalg.norm(triangle, axis=0) if balance else jnp.ones(width, jnp.float32)
    scale = jnp.where(scale > 0, scale, 1)
    return _whitening(_top_singular_vectors(triangle / scale, dim), scale, centre.noise, n)


@jax.jit
def _project(x: Array, centre: Centring, whiten: Array) -> Array:
    return dot(centre(x), whiten)


@jax.jit
def _assemble(pieces: list[Array], loadings: Array | None, kept: Array) -> Subspace:
    """The `Subspace`, from the chunks of projected rows."""
    # Dividing by small singular values magnified the rounding, so orthonormalise once more.
    basis = jnp.concatenate(pieces)
    basis = basis - basis.mean(axis=0)
    inverse = factorisations.inverse_cholesky(cross_product(basis, basis) + jnp.diag(~kept))
    return Subspace(dot(basis, inverse.T), loadings, kept.sum())


def _on_host(x: np.ndarray, dim: int, each: bool, balance: bool) -> Subspace | None:
    """`subspace` in NumPy, or None for a layer that only the streamed QR can resolve.

    A covariance in float64 resolves as much as a QR in float32 does, in a tenth of the time.
    """
    centre = centring.fit_on_host(x, each)
    if not np.isfinite(centre.gain).all():
        return None
    rows = x.astype(np.float64)
    rows -= rows.mean(axis=0)
    rows *= centre.gain
    lengths = np.sqrt(np.einsum("ij,ij->j", rows, rows))
    scale = np.where(balance & (lengths > 0), lengths, 1)
    values, vt = krylov.top_singular_vectors(rows / scale if balance else rows, dim)
    massive = not balance and _has_massive(lengths, dim)
    if massive and values[-1] < _RESOLVED * values[0]:
        return None
    size = np.abs(vt * lengths).sum(axis=1) if massive else values[0]
    with host.quietly():
        whiten, loadings, kept = _whitening((values, vt, size), scale, centre.noise, len(x))
    parts = (rows @ whiten).astype(np.float32), loadings.astype(np.float32), np.int32(kept.sum())
    return Subspace(*parts)


def subspace(x: Matrix, dim: int, standardize: bool = False, weighted: bool = False) -> Subspace:
    """The top `dim` left singular vectors of the centred `x`; with `weighted`, its loadings too."""
    x = x if weighted else centring.widened(x)
    # If every direction is kept, scaling columns changes no span, and huge ones hide no others.
    balance = standardize or (weighted and dim >= x.shape[1])
    dim = min(dim, *x.shape)
    if host.can_take(x) and choices.factorisation_runs_uncompiled(len(x), x.shape[1], dim):
        found = _on_host(np.asarray(centring.whole(x), np.float32), dim, standardize, balance)
        if found is not None:
            return found if weighted else found._replace(loadings=None)
    centre = centring.fit(x, each=standardize)
    triangle = centring.accumulate(
        lambda piece, triangle: _extend_triangle(piece, triangle, centre),
        centring.chunks(x, max(_QR_ROWS, 8 * x.shape[1])),
    )
    whiten, loadings, kept = _directions(triangle, centre, np.float32(len(x)), dim, balance)
    pieces = [jax.block_until_ready(_project(p, centre, whiten)) for p in centring.chunks(x)]
    return _assemble(pieces, loadings if weighted else None, kept)


def top_subspace(x: Matrix, dim: int, standardize: bool = False) -> Subspace:
    """`subspace`, cached inside `reuse.neighbours_remembered` if it is far smaller than `x`."""
    if x.shape[1] <= 16 * dim:
        return subspace(x, dim, standardize)
    options = {"dim": dim, "standardize": standardize}
    # The side is given as 0 for both a and b, since only neighbours depend on it.
    return reuse.SEARCHES.get(lambda x, _: subspace(x, dim, standardize), x, 0, options)


def warn_if_saturated(name: str, job: Job, dim: int) -> None:
    """Warns if there are so few rows for `dim` directions that a CCA would score noise highly."""
    dim = min(dim, max(job.widths_a + job.widths_b))
    if job.n < 5 * dim:
        inputs.warn(
            f"{name} on {job.n} rows and {dim} directions is saturated: independent noise would "
            f"score about {min(0.9 * (dim / job.n) ** 0.5, 1):.1f} or more. Use at least "
            f"{5 * dim} rows or fewer directions, and read the score against `calibrate`."
        )


def principal_components(x: np.ndarray, count: int) -> np.ndarray:
    """The rows along their top `count` principal axes, up to scale; a narrower `x` as it is."""
    if x.shape[1] <= count:
        return x
    top = subspace(x, count, weighted=True)
    return np.asarray(top.basis) * np.linalg.norm(np.asarray(top.loadings), axis=1)


@devices.on_any_mesh
def numerical_rank(x: Any, *, dim: int = 10) -> Int[Array, ""]:
    """How many of the top `dim` directions of the centred features stand above rounding."""
    (x,) = inputs.as_matrices({"x": x}).values()
    return host.as_jax(top_subspace(x, dim).rank)
