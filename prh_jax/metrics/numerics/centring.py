"""Centres and scales features of any magnitude in float32, in chunks to avoid a whole copy."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from prh_jax.backend import choices, host
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics.float32 import EPS, padded, usual_width

# The nine rows that `usual_row` reads, as fractions of n. Uneven, in case the data is periodic.
_PLACES = np.array([[0.03, 0.38, 0.71], [0.14, 0.47, 0.83], [0.26, 0.59, 0.97]], np.float32)
_SAMPLE_ROWS = 256


class Centring(NamedTuple):
    """The map `(x - first - offset) * gain`, whose values lie within [-1, 1]."""

    first: Float[Array, " d"]  # from `usual_row`
    offset: Float[Array, " d"]
    gain: Float[Array, " d"]  # 0 for a column that is constant to rounding; NaN if not finite
    noise: Float[Array, " d"]  # one float32 step of the input, in the map's units

    def __call__(self, x: Array) -> Array:
        return (x.astype(jnp.float32) - self.first - self.offset) * self.gain


def usual_row(x: Matrix, n: int | Array | None = None) -> Any:
    """A typical row, to subtract before summing: each column's median over nine of the rows.

    Subtracting it removes a large offset exactly. Any one row would too, unless it held a huge
    activation, as a language model's first token does: that would round every other row away. Rows
    from `n` onwards are padding.
    """
    xp: Any = np if isinstance(x, np.ndarray) else jnp

    def median(a: Any, b: Any, c: Any) -> Any:
        return xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))

    rows = x[(_PLACES.T * (len(x) if n is None else n)).astype(np.int32)]
    return median(*median(*rows))


def _narrowed(piece: Matrix, x: Matrix) -> Matrix:
    """A piece of `x`. If its dtype is more precise than float32, it is shifted and then cast."""
    if x.dtype.itemsize < (4 if x.dtype.kind in "iu" else 8):
        return piece
    # Cast first, values such as 1e9 + noise would lose the noise.
    if isinstance(x, Array):
        return (piece.astype(float) - usual_row(x).astype(float)).astype(jnp.float32)
    narrow = np.empty(piece.shape, np.float32)
    with np.errstate(all="ignore"):
        return np.subtract(piece, usual_row(x), out=narrow, dtype=np.float64, casting="unsafe")


def chunks(x: Matrix, rows: int | None = None) -> Iterator[Matrix]:
    """`x` in chunks of rows that float32 can hold: see `_narrowed`. A traced array is one chunk."""
    rows = rows or (choices.rows_per_chunk() if len(x) > 2 * choices.rows_per_chunk() else len(x))
    if isinstance(x, jax.core.Tracer) or (isinstance(x, Array) and len(x) <= rows):
        yield _narrowed(x, x)
        return
    for start in range(0, len(x), rows):
        yield _narrowed(x[start : start + rows], x)


def whole(x: Matrix) -> Matrix:
    """`x` as a single chunk, which callers may safely cast to float32."""
    return next(chunks(x, len(x)))


def widened(x: Matrix) -> Matrix:
    """A small layer, zero-padded to `usual_width`. A large one is not worth the copy."""
    return padded(whole(x), len(x), usual_width(x.shape[1])) if x.size <= 2**21 else x


def column_summary(x: Matrix, first: Matrix) -> tuple[Any, Any]:
    """The sum and the greatest absolute value of each column of `x - first`."""
    shifted = x.astype(jnp.float32) - first
    return shifted.sum(axis=0), abs(shifted).max(axis=0)


def from_summary(first: Any, total: Any, reach: Any, n: int | Array, each: bool) -> Centring:
    """The centring of n rows, given their `column_summary`. `each` scales columns separately."""
    xp = host.namespace(first, total)
    noise = EPS * (abs(first) + reach)
    varies = reach > 8 * noise
    scale = 2 * (reach if each else xp.where(varies, reach, 0).max())
    gain = xp.where(xp.isfinite(total).all(), xp.where(varies, 1 / scale, 0), np.nan)
    # No score depends on the gain, whose derivative would overflow for very large or small values.
    gain = jax.lax.stop_gradient(gain) if xp is jnp else gain
    return Centring(first, total / n, gain, noise * gain)


def fit_on_host(x: np.ndarray, each: bool = False) -> Centring:
    """`fit` in NumPy, for a layer that has been through `whole`."""
    first = usual_row(x).astype(np.float32)
    with host.quietly():
        return from_summary(first, *column_summary(x, first), len(x), each)


def fit_traced(x: Array, n: int | None = None) -> Centring:
    """`fit`, inside `jax.jit`, on all the rows or on the first `n`."""
    first = jax.lax.stop_gradient(usual_row(x, n)).astype(jnp.float32)
    x = x if n is None else jnp.where(jnp.arange(len(x))[:, None] < n, x, first)
    return from_summary(first, *column_summary(x, first), n or len(x), each=False)


def sample(x: Matrix, n: int | None = None) -> Matrix:
    """A fixed sample of up to 256 of the first `n` rows, shifted as `chunks` shifts them."""
    n = n or len(x)
    rows = np.random.default_rng(0).choice(n, min(n, _SAMPLE_ROWS), replace=False)
    return _narrowed(x[rows], x)


def trimmed(centre: Centring, sample: Matrix) -> Centring:
    """`centre`, with a trimmed mean as its origin: that of the half of `sample` nearest the mean.

    It is for metrics that do not depend on the origin. One huge activation drags the plain mean far
    from every other row, and their products then lose the digits that tell them apart.
    """
    rows = jnp.asarray(sample, jnp.float32)
    nearer = jnp.argsort(jnp.square(centre(rows)).sum(axis=1))[: -(-len(sample) // 2)]
    return centre._replace(offset=(rows[nearer] - centre.first).mean(axis=0))


@jax.jit
def _summarise(x: Array, before: tuple[Array, Array, Array] | None) -> tuple[Array, Array, Array]:
    first, total, reach = before or (usual_row(x).astype(jnp.float32), 0, 0)
    more, further = column_summary(x, first)
    return first, total + more, jnp.maximum(reach, further)


def accumulate(step: Callable, pieces: Iterator) -> Any:
    """Folds `step(piece, state)` over the pieces. It waits, so the device holds only one piece."""
    state = None
    for piece in pieces:
        state = step(piece, jax.block_until_ready(state))
    return state


def fit(x: Matrix, each: bool = False) -> Centring:
    """The centring of `x`, with one scale for the whole matrix, or with `each` one a column."""
    return _finish(*accumulate(_summarise, chunks(x)), np.float32(len(x)), each)


_finish = jax.jit(from_summary, static_argnums=4)
