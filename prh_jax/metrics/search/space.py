"""Scales and centres rows into points, on which the chosen similarity is safe in float32."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.backend import devices, host, sharded
from prh_jax.backend.sharded import ShardedRows
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.float32 import EPS, padded, round_up, usual_width

SIMILARITIES = ("cosine", "dot", "euclidean")


class Space(NamedTuple):
    """The points to search. In JAX they are zero-padded, so similar shapes share one program."""

    points: Float[Any, "N D"]
    # Added to every squared distance from the row: 1 for an all-zero row under cosine, else 0. Left
    # at the centre of the unit sphere, such a row would be a near neighbour of every row. This puts
    # it at cosine 0 to them all.
    extra_square: Float[Any, " N"]
    labels: Int[Any, " N"]  # a row's neighbours never share its label; -1 marks padding
    noise: Float[Any, " N"]  # how far the point moves if the input is off by one float32 step
    origin: Float[Any, " D"]  # under cosine, `points + origin` are the unit vectors
    width: Float[Any, ""]  # the number of features before padding
    finite: Bool[Any, ""]  # whether the input was free of NaN and infinity

    @property
    def xp(self) -> Any:
        """NumPy or `jax.numpy`, whichever holds the points."""
        return host.namespace(self.points)

    def half_squares(self) -> Float[Any, " N"]:
        """‖x‖² / 2 of each point, the term that turns a product into a distance."""
        return (host.squared_lengths(self.points) + self.extra_square) / 2


def _centred(x: Any, real: Any) -> tuple[Any, Any]:
    """`x` less the mean of its `real` (unpadded) rows, and that mean. NumPy overwrites `x`."""
    # Subtracting a typical row first keeps a large offset out of the sum, where it would round.
    count = real.sum().astype(np.float32)
    first = centring.usual_row(x, count)
    x -= first
    x = _without_padding(x, real)
    mean = x.sum(axis=0) / count
    x -= mean
    return _without_padding(x, real), first + mean


def _without_padding(x: Any, real: Any) -> Any:
    # A NumPy search has no padding.
    return x if isinstance(x, np.ndarray) else jnp.where(real, x, 0)


def _embed(x: Any, labels: Any, width: Any, similarity: str, center: bool) -> Space:
    xp, real = host.namespace(x), labels[:, None] >= 0
    by_row = similarity == "cosine" and not center
    peak = xp.maximum(x.max(axis=1, keepdims=True), -x.min(axis=1, keepdims=True))
    peak = peak if by_row else peak.max()
    # Scaling by a power of two is exact, and keeps the squares from overflowing or vanishing.
    x = x * xp.ldexp(np.float32(1), -xp.frexp(peak)[1].clip(-126, 126))
    length = magnitude = xp.sqrt(host.squared_lengths(x))
    finite = xp.isfinite(magnitude).all()
    if center or similarity == "euclidean":
        x, _ = _centred(x, real)
        length = xp.sqrt(host.squared_lengths(x))
    noise, extra_square, origin = EPS * magnitude, xp.zeros_like(length), xp.zeros_like(x[0])
    if similarity == "cosine":
        extra_square, length = (length == 0).astype(x.dtype), xp.where(length > 0, length, np.inf)
        # Cosine ranks neighbours as distance between unit vectors does. Centring those changes no
        # distance, and keeps products accurate when rows lie in a narrow cone, as an LLM's do.
        x /= length[:, None]
        x, origin = _centred(x, real)
        noise = noise / length
    # Non-finite input is labelled as padding, or every row would go on to the slow last pass.
    return Space(x, extra_square, xp.where(finite, labels, -1), noise, origin, width, finite)


_embed_compiled = jax.jit(_embed, static_argnames=("similarity", "center"))


def embed(x: Any, labels: Matrix | None, similarity: str, center: bool, on_host: bool) -> Space:
    """The rows as a `Space`: in NumPy if `on_host`, or else padded and on the devices."""
    n, width = x.shape
    labels = np.arange(n, dtype=np.int32) if labels is None else labels
    x = np.asarray(x) if on_host else x
    if (center or similarity == "euclidean") and not isinstance(x, ShardedRows):
        x = centring.whole(x)
    if isinstance(x, np.ndarray) and sharded.outgrows_device(x.size):
        return embed(sharded.divide_rows(x), labels, similarity, center, on_host)
    if isinstance(x, ShardedRows):
        labels = x.padded(np.asarray(labels), -1)
        return _embed_compiled(x.rows, labels, np.float32(width), similarity, center)
    if on_host:
        with host.quietly():
            x = np.ascontiguousarray(x, np.float32)
            return _embed(x, labels, np.float32(width), similarity, center)
    size = round_up(n, math.lcm(256 if n <= 4096 else 512, 32 * devices.device_count()))
    labels = host.namespace(labels).pad(labels, (0, size - n), constant_values=-1)
    x = padded(x, size, usual_width(width))
    return _embed_compiled(x, labels, np.float32(width), similarity, center)
