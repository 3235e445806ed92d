"""Rows as points whose nearness is the chosen similarity, and how far rounding can move them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from prh_jax.metrics.core import EPS, round_up

SIMILARITIES = ("cosine", "dot", "euclidean")


class Space(NamedTuple):
    """Points padded with zeros, so that inputs of similar shape share one compiled search."""

    points: Float[Array, "N D"]
    # Squared length along an axis of the row's own. It puts a zero row at cosine 0 to all others.
    lift: Float[Array, " N"]
    labels: Int[Array, " N"]  # a row's neighbours never share its label; -1 marks padding
    noise: Float[Array, " N"]  # how far one rounding of the input moves the point
    origin: Float[Array, " D"]  # the mean taken from `points`, where the similarity depends on it
    width: Float[Array, ""]
    finite: Bool[Array, ""]


def _length(x: Array) -> Array:
    """Row norms that neither overflow nor underflow."""
    peak = jnp.abs(x).max(axis=1)
    return peak * jnp.linalg.norm(x / jnp.where(peak > 0, peak, 1)[:, None], axis=1)


def _centred(x: Array) -> tuple[Array, Array]:
    # Subtracting a row first is exact for a constant matrix and keeps a large offset out of sums.
    shifted = x - x[0]
    mean = shifted.mean(axis=0)
    return shifted - mean, x[0] + mean


@jax.jit(static_argnames=("similarity", "center"))
def embed(x: Array, labels: Array | None, similarity: str, center: bool) -> Space:
    n, width = x.shape
    x = x.astype(jnp.float32)
    finite = jnp.isfinite(x).all()
    x = jnp.where(finite, x, 0)
    magnitude = _length(x)
    if center or similarity == "euclidean":
        x, _ = _centred(x)
        length = _length(x)
    else:
        length = magnitude
    scale = length if similarity == "cosine" else jnp.full(n, length.max())
    lift = (scale == 0) & (similarity == "cosine")
    scale = jnp.where(scale > 0, scale, jnp.inf)
    points, origin = x / scale[:, None], jnp.zeros(width, jnp.float32)
    if similarity == "cosine":
        # Cosine ranks as distance on the sphere does. Distances survive centring, which keeps the
        # products accurate when the rows lie in a narrow cone, as a language model's do.
        points, origin = _centred(points)
    rows, columns = (0, round_up(n, 256 if n <= 4096 else 512) - n), (0, -width % 32)
    return Space(
        points=jnp.pad(points, (rows, columns)),
        lift=jnp.pad(lift.astype(jnp.float32), rows),
        labels=jnp.pad(jnp.arange(n) if labels is None else labels, rows, constant_values=-1),
        noise=jnp.pad(EPS * magnitude / scale, rows),
        origin=jnp.pad(origin, columns),
        width=jnp.float32(width),
        finite=finite,
    )
