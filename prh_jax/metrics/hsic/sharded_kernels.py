"""CKA where each device holds only its shard of the rows.

To permute b, its rows are sent to the devices that hold their new partners in a, a block at a time.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import devices, sharded
from prh_jax.backend.ring import Ring, Shard, block_size, on_shards
from prh_jax.metrics.core import Grids, Job, LoopPlan, Permutations, State
from prh_jax.metrics.hsic import kernels, linear_kernel, rbf_kernel
from prh_jax.metrics.hsic.distance_kernel import LazyGram
from prh_jax.metrics.hsic.linear_kernel import Moments
from prh_jax.metrics.inputs import Matrix, Named
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.distances import squared_distances

# A permutation of the padded rows, which leaves the padding in place; or None for no permutation.
Padded = Int[Any, " padded"] | None


class Linear(NamedTuple):
    """Uncentred features and their centring, which is applied a block at a time to avoid a copy."""

    rows: Float[Array, "padded d"]
    origin: Any  # from `linear_kernel.origin_of`
    norm: Float[Array, ""]


def _over_devices(ring: Ring, own: Moments) -> Moments:
    """`linear_kernel.merge` of every device's moments."""
    total = ring.sum(own)
    if total.terms is None:
        return total

    # The terms between devices come from passing each AᵀB round a ring. Taking them as a difference
    # of squared sums would lose them to rounding if one activation is huge.
    def pass_on(cross: Array, _: None) -> tuple[Array, Array]:
        cross = ring.pass_on(cross)
        return cross, (cross * own.cross).sum()

    between = jax.lax.scan(pass_on, own.cross, length=ring.size - 1)[1].sum()
    return Moments(total.cross, total.terms.at[0].add(ring.sum(between)))


def _linear_terms(a: Linear, b: Linear, permutation: Padded, n: int) -> Array:
    """`linear_kernel.terms_of` a and b permuted. The rows from `n` are padding."""

    def on_device(
        ring: Ring, shards: tuple[Shard, Shard], origins: tuple, permutation: Padded
    ) -> Array:
        first, second = shards
        turns = ring.exchanges(
            second, ring.all_rows(second, 1) if permutation is None else permutation
        )
        count, _, size = turns.shape

        def block(i: Array) -> Moments:
            x, y, rows = (
                jax.lax.dynamic_slice_in_dim(each, i * size, size)
                for each in (first, second, ring.own_rows(first))
            )
            y = y if permutation is None else ring.exchange(second, turns[i])
            left, right = (
                linear_kernel.as_factor(jnp.where(rows[:, None] < n, centre(part), 0), total)
                for part, (centre, total) in zip((x, y), origins, strict=True)
            )
            return linear_kernel.moments_of(left, right)

        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, 0))
        own = jax.lax.fori_loop(0, count, lambda i, x: linear_kernel.merge(x, block(i)), start)
        return linear_kernel.terms_of(_over_devices(ring, own))

    return on_shards(on_device, (a.rows, b.rows), (a.origin, b.origin), permutation)


@jax.jit(static_argnums=(1, 2))
def _fit_linear(x: Array, n: int, unbiased: bool) -> tuple[Any, Array]:
    """The `origin` and the `norm` of a `Linear`."""
    centre, sample = centring.fit_traced(x, n), centring.sample(x, n)
    layer = Linear(x, linear_kernel.origin_of(centre, sample, n, unbiased), jnp.float32(1))
    norm = linear_kernel.norm_of(_linear_terms(layer, layer, None, n), np.float32(n))
    return devices.replicate((layer.origin, norm))


@jax.jit(static_argnums=3)
def _compare_linear(a: Linear, b: Linear, permutation: Padded, n: int) -> Array:
    return (
        linear_kernel.hsic_of(_linear_terms(a, b, permutation, n), np.float32(n)) / a.norm / b.norm
    )


def _gaussian(ring: Ring, shard: Shard, rows: Array, n: int) -> Float[Array, "rows shard"]:
    """The uncentred Gram entries between these rows and the device's own; 0 for padding."""
    own, kernel = ring.own_rows(shard), rbf_kernel.GAUSSIAN
    real = (rows[:, None] < n) & (own < n)
    spared = (rows[:, None] == own) | ~real
    squares = squared_distances(ring.fetch(shard, rows), shard, spared, jnp.float32(kernel.floor))
    return kernel.of_squares(squares)


def _kernel_blocks(ring: Ring, shard: Shard) -> Int[Array, "blocks block"]:
    """All row indices, in blocks whose Gram entries take a small part of a shard's memory."""
    return ring.all_rows(shard, block_size(shard, min(max(shard.shape[1] // 16, 8), 512)))


def _inner_product(a: LazyGram, b: LazyGram, permutation: Padded, n: int) -> Array:
    """HSIC of a and b permuted. Each device sums the Gram columns of its own rows."""

    def on_device(
        ring: Ring, shards: list[Shard], terms: list[Array], diagonal: Array, permutation: Padded
    ) -> Array:
        first, second = shards
        if permutation is not None:
            turns = ring.exchanges(second, permutation)
            moved = jax.lax.map(lambda rows: ring.exchange(second, rows), turns)
            shards, terms = [first, moved.reshape(second.shape)], [terms[0], terms[1][permutation]]
        own = ring.own_rows(first)

        def block(rows: Array) -> Array:
            x, y = (
                _gaussian(ring, shard, rows, n) - t[rows, None] - t[own]
                for shard, t in zip(shards, terms, strict=True)
            )
            weight = jnp.where(rows[:, None] == own, diagonal, 1) * (rows[:, None] < n) * (own < n)
            return (weight * x * y).sum(axis=1).sum()

        return ring.sum(jax.lax.map(block, _kernel_blocks(ring, first)).sum())

    return on_shards(on_device, [a.points, b.points], [a.terms, b.terms], a.diagonal, permutation)


@jax.jit(static_argnums=(1, 2))
def _prepare_gaussian(x: Array, n: int, unbiased: bool, sigma: Any) -> LazyGram:
    def row_sums(ring: Ring, shard: Shard) -> Array:
        sums = jax.lax.map(
            lambda rows: _gaussian(ring, shard, rows, n).sum(1), _kernel_blocks(ring, shard)
        )
        return ring.sum(sums.ravel())

    points = devices.shard_rows(rbf_kernel.in_sigmas(x, sigma, n))
    terms = kernels.centring_terms(on_shards(row_sums, points)[:n], unbiased)
    padded = devices.replicate(jnp.pad(terms, (0, len(x) - n)))
    layer = LazyGram(rbf_kernel.GAUSSIAN, points, padded, jnp.float32(not unbiased), jnp.float32(1))
    norm = kernels.above_rounding(jnp.sqrt(_inner_product(layer, layer, None, n)), terms)
    return layer._replace(norm=jnp.where(jnp.isfinite(points).all(), norm, jnp.nan))


@jax.jit(static_argnums=3)
def _compare_gaussian(a: LazyGram, b: LazyGram, permutation: Padded, n: int) -> Array:
    return _inner_product(a, b, permutation, n) / a.norm / b.norm


def _sharded_rows(x: Matrix) -> Array:
    return sharded.divide_rows(x if sharded.is_sharded(x) else centring.whole(x)).rows


@dataclasses.dataclass(frozen=True)
class _ShardedPlan(LoopPlan[State]):
    n: int
    unbiased: bool

    accepts_sharded = True

    @abc.abstractmethod
    def compare(self, a: State, b: State, permutation: Padded = None) -> Array:
        """The score of a with `b[permutation]`, whose rows move a block at a time."""

    def scores(self, a: Named, b: Named, permutations: Permutations | None) -> Grids:
        first, second = ([self.prepare(x, i) for x in y.values()] for i, y in enumerate((a, b)))
        padding = np.arange(self.n, len(jax.tree.leaves(first)[0]), dtype=np.int32)
        each = [None] if permutations is None else (np.append(x, padding) for x in permutations)
        # One program at a time: each is as large as the features, and Ctrl-C can come between them.
        grids = [[float(self.compare(x, y, p)) for x in first for y in second] for p in each]
        return np.array(grids, np.float32).reshape(-1, len(a), len(b))


class ShardedLinear(_ShardedPlan[Linear]):
    def prepare(self, x: Matrix, side: int) -> Linear:
        rows = _sharded_rows(x)
        return Linear(rows, *_fit_linear(rows, self.n, self.unbiased))

    def compare(self, a: Linear, b: Linear, permutation: Padded = None) -> Array:
        return _compare_linear(a, b, permutation, self.n)


@dataclasses.dataclass(frozen=True)
class ShardedGaussian(_ShardedPlan[LazyGram]):
    sigma: float | None

    def prepare(self, x: Matrix, side: int) -> LazyGram:
        return _prepare_gaussian(_sharded_rows(x), self.n, self.unbiased, self.sigma)

    def compare(self, a: LazyGram, b: LazyGram, permutation: Padded = None) -> Array:
        return _compare_gaussian(a, b, permutation, self.n)


def linear_plan(job: Job, unbiased: bool) -> ShardedLinear:
    widest = max(job.widths_a + job.widths_b)
    if widest**2 > linear_kernel.MAX_PRODUCT:
        raise ValueError(
            f"Linear CKA of sharded rows keeps a d x d product on each device, so it takes widths "
            f"up to {int(linear_kernel.MAX_PRODUCT**0.5):,}, not {widest:,}."
        )
    return ShardedLinear(job.n, unbiased)
