"""Information imbalance: how far a's nearest neighbours are from being near in b.

Distances are taken in float64, since the score rests on which of them are equal.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.backend import devices, float64
from prh_jax.metrics import inputs
from prh_jax.metrics.core import Job, Measure, without_gradient
from prh_jax.metrics.hsic import kernels
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.float32 import dot

Block = Float[Array, "rows n"]
_EPS64 = float(np.finfo(np.float64).eps)


def _points(x: Array) -> Float[Array, "n d"]:
    """The rows in float64, near the origin and at most 1 in size; NaN if any is not finite."""
    x = jax.lax.stop_gradient(x)
    finite = jnp.isfinite(x.astype(jnp.float32)).all()
    x = x.astype(jnp.float64)
    x = x - centring.usual_row(x)
    peak = jnp.abs(x).max()
    return jnp.where(finite, x / jnp.where(peak > 0, peak, 1), jnp.nan)


def _squares(points: Array, rows: Array) -> tuple[Block, Block]:
    """Squared distances from `rows`, infinite to themselves, and the gap within which two tie."""
    lengths = jnp.square(points).sum(axis=1)
    squares = jnp.maximum(lengths[rows, None] + lengths - 2 * dot(points[rows], points.T), 0)
    gap = max(points.shape[1], 64) * _EPS64 * (lengths[rows, None] + squares)
    return jnp.where(rows[:, None] == jnp.arange(len(points)), jnp.inf, squares), gap


def _nearest(squares: Block, gap: Block) -> Block:
    """Each row's weight on its nearest neighbour, shared equally among those that tie."""
    tied = squares <= squares.min(axis=1, keepdims=True) + gap
    return tied.astype(jnp.float32) / tied.sum(axis=1, keepdims=True, dtype=jnp.float32)


def _nearness(below: Array, through: Array, n: int) -> Array:
    """1 - 2 rank / n, where rows that tie for the ranks `below` + 1 to `through` get their mean."""
    return (n - 1 - below - through).astype(jnp.float32) / n


def _all_nearness(squares: Block, gap: Block) -> Block:
    """`_nearness` of every row to each query, by the rank of its distance."""
    # Floats that are not negative sort as their bits do, and integers sort several times faster.
    keys, low, high = (
        jax.lax.bitcast_convert_type(x, jnp.int64) for x in (squares, squares - gap, squares + gap)
    )
    ordered = jax.lax.sort(keys, is_stable=False)
    count = jax.vmap(lambda row, bounds: jnp.searchsorted(row, bounds))
    return _nearness(count(ordered, low), count(ordered, high + 1), squares.shape[1])


def _over_blocks(function: Any, *points: Array) -> Array:
    """`function(squares, gap, ...)` of each layer's `_squares`, for all rows, a block at a time."""
    n = len(points[0])
    count, size = kernels.row_blocks(n)

    def block(i: Array, *points: Array) -> Array:
        rows = jnp.minimum(i * size + jnp.arange(size), n - 1)
        return function(*(part for x in points for part in _squares(x, rows)))

    values = devices.split_map(block, count, *points)
    finite = jnp.stack([jnp.isfinite(x[0, 0]) for x in points]).all()
    return jnp.where(finite, values.reshape(-1, *values.shape[2:])[:n], jnp.nan)


@jax.jit(static_argnames="side")
def _matrix(x: Array, side: int) -> kernels.Gram:
    """For a, the `_nearest` weights / n; for b, the nearness. Their product is 1 - imbalance."""
    if side == 0:
        return kernels.Gram(_over_blocks(_nearest, _points(x)) / len(x))
    return kernels.Gram(_over_blocks(_all_nearness, _points(x)))


@jax.jit
def _one_pair(a: Array, b: Array) -> Array:
    """The imbalance, with no n x n matrix."""

    def of_rows(squares_a: Block, gap_a: Block, squares: Block, gap: Block) -> Array:
        weights = _nearest(squares_a, gap_a)

        def by_counting() -> Array:
            # An int64 index would fail to compile inside a caller's 32-bit `jax.jit`.
            place = jax.lax.argmax(weights, 1, jnp.int32)[:, None]
            own, near = (jnp.take_along_axis(x, place, axis=1) for x in (squares, gap))
            below, through = (squares < own - near).sum(axis=1), (squares <= own + near).sum(axis=1)
            return _nearness(below, through, squares.shape[1])

        def by_sorting() -> Array:
            return (weights * _all_nearness(squares, gap)).sum(axis=1)

        # A row with one nearest neighbour needs one rank, which takes no sort.
        return jax.lax.cond((weights.max(axis=1) < 1).any(), by_sorting, by_counting)

    return 1 - _over_blocks(of_rows, _points(a), _points(b)).mean()


class InformationImbalance(Measure, kernels.StoredGrams):
    """1 - the imbalance, for grids and nulls. One pair alone needs no n x n matrix."""

    symmetric = False

    def plan(self, job: Job) -> Self:
        kernels.require_room("information_imbalance over a grid or a null", job)
        return self

    def prepare(self, x: Matrix, side: int) -> kernels.Gram:
        return float64.program(_matrix, x, side=side)

    def scratch_bytes(self, job: Job) -> int:
        """A block's float64 distances, their bounds and their sorted copy."""
        return 8 * 8 * job.n * kernels.row_blocks(job.n)[1]


@with_checked_options
@devices.on_any_mesh
def information_imbalance(a: Float[Any, "n da"], b: Float[Any, "n db"]) -> Float[Array, ""]:
    """How much of b's geometry is missing from a. It is directed, and lower means more alike.

        information_imbalance = 2 / n x the mean over i of rank_B(i, nearest_A(i))

    nearest_A(i) is the row nearest to row i in a, and rank_B(i, j) is 1 if j is nearest to i in b,
    2 if it is next, and so on. Distances are Euclidean. Where they tie, the score is the mean over
    every way to break the ties, so that ties create no alignment.

    `layer_grid`, `calibrate`, the intervals and the studies all report 1 - information_imbalance,
    since they take a higher score to mean more alike.

    Args:
        a: The representation that chooses the neighbours, with a row for each sample.
        b: The same samples, in the same order, in the representation that ranks them.

    Returns:
        2 / n if a predicts b's neighbours perfectly, and about 1 if it says nothing of them.

    Example:
        >>> whole = np.random.default_rng(0).normal(size=(500, 3))
        >>> part = whole[:, :1]  # the whole predicts its part better than the part does the whole
        >>> round(float(information_imbalance(whole, part)), 1)
        0.2
        >>> round(float(information_imbalance(part, whole)), 1)
        0.7

    References:
        Glielmo, Zeni, Cheng, Csányi and Laio, "Ranking the information content of distance
        measures", 2022.
    """
    a, b = inputs.as_matrices({"a": a, "b": b}).values()
    score = float64.program(_one_pair, a, b)
    inputs.explain_nan(score, {"a": a}, {"b": b})
    return without_gradient(score, a, b)
