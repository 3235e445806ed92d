"""Rows as points whose nearness is the chosen similarity, and how far rounding can move them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.backend import host
from prh_jax.backend.sharded import ShardedRows
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.float32 import EPS, padded, round_up, usual_width

SIMILARITIES = ("cosine", "dot", "euclidean")


class Space(NamedTuple):
    """The points. JAX's are padded with zeros, so that similar shapes share a compiled search."""

    points: Float[Any, "N D"]
    # Added to every squared distance from the row: 1 for an all-zero row under cosine, else 0.
    # Such a row has no direction. At the centre of the unit sphere it would be near to all rows,
    # and this puts it at cosine 0 to them.
    extra_square: Float[Any, " N"]
    labels: Int[Any, " N"]  # a row's neighbours never share its label; -1 marks padding
    noise: Float[Any, " N"]  # how far one rounding of the input moves the point
    origin: Float[Any, " D"]  # the mean taken from `points`, where the similarity depends on it
    width: Float[Any, ""]
    finite: Bool[Any, ""]

    @property
    def xp(self) -> Any:
        """NumPy or `jax.numpy`, whichever holds the points."""
        return host.namespace(self.points)

    def half_squares(self) -> Float[Any, " N"]:
        return (host.squared_lengths(self.points) + self.extra_square) / 2


def _centred(x: Any, real: Any) -> tuple[Any, Any]:
    """`x` less the mean of its real rows, and that mean. NumPy overwrites `x`."""
    # Subtracting a row first is exact for a constant matrix and keeps a large offset out of sums.
    count = real.sum().astype(np.float32)
    first = centring.usual_row(x, count)
    x -= first
    x = _without_padding(x, real)
    mean = x.sum(axis=0) / count
    x -= mean
    return _without_padding(x, real), first + mean


def _without_padding(x: Any, real: Any) -> Any:
    # Only a compiled search has any.
    return x if isinstance(x, np.ndarray) else jnp.where(real, x, 0)


def _embed(x: Any, labels: Any, width: Any, similarity: str, center: bool) -> Space:
    xp, real = host.namespace(x), labels[:, None] >= 0
    by_row = similarity == "cosine" and not center
    peak = xp.maximum(x.max(axis=1, keepdims=True), -x.min(axis=1, keepdims=True))
    peak = peak if by_row else peak.max()
    # A power of two scales exactly, and keeps every square within range.
    x = x * xp.ldexp(np.float32(1), -xp.frexp(peak)[1].clip(-126, 126))
    length = magnitude = xp.sqrt(host.squared_lengths(x))
    finite = xp.isfinite(magnitude).all()
    if center or similarity == "euclidean":
        x, _ = _centred(x, real)
        length = xp.sqrt(host.squared_lengths(x))
    noise, extra_square, origin = EPS * magnitude, xp.zeros_like(length), xp.zeros_like(x[0])
    if similarity == "cosine":
        extra_square, length = (length == 0).astype(x.dtype), xp.where(length > 0, length, np.inf)
        # Cosine ranks as distance on the sphere does. Distances survive centring, which keeps the
        # products accurate when the rows lie in a narrow cone, as a language model's do.
        x /= length[:, None]
        x, origin = _centred(x, real)
        noise = noise / length
    # Without its labels, input that is not finite is all padding, which is quick to search.
    return Space(x, extra_square, xp.where(finite, labels, -1), noise, origin, width, finite)


_embed_compiled = jax.jit(_embed, static_argnames=("similarity", "center"))


def embed(x: Matrix, labels: Matrix | None, similarity: str, center: bool, on_host: bool) -> Space:
    n, width = x.shape
    labels = np.arange(n, dtype=np.int32) if labels is None else labels
    if isinstance(x, ShardedRows):
        labels = x.padded(labels, -1)
        return _embed_compiled(x.rows, labels, np.float32(width), similarity, center)
    x = np.asarray(x) if on_host else x
    if center or similarity == "euclidean":
        x = centring.whole(x)
    if on_host:
        with host.quietly():
            x = np.ascontiguousarray(x, np.float32)
            return _embed(x, labels, np.float32(width), similarity, center)
    size = round_up(n, 256 if n <= 4096 else 512)
    labels = host.namespace(labels).pad(labels, (0, size - n), constant_values=-1)
    x = padded(x, size, usual_width(width))
    return _embed_compiled(x, labels, np.float32(width), similarity, center)
