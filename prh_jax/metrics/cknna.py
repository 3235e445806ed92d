"""CKNNA: CKA restricted to shared neighbours, computed on the [n, k] lists."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from prh_jax.arrays import with_checked_options
from prh_jax.backend import choices
from prh_jax.backend.ring import Ring, Shard, block_size, on_shards
from prh_jax.metrics.core import Job, Permutation, score_pair
from prh_jax.metrics.hsic.kernels import unbiased_hsic
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.knn import NeighbourMeasure, contains, lists_back
from prh_jax.metrics.neighbours import Neighbours
from prh_jax.metrics.numerics.float32 import clipped
from prh_jax.metrics.search.space import Space

_ROUNDING = 1e-5


class SparseKernel(NamedTuple):
    """A Gram matrix K that keeps only the entries of each row's k nearest neighbours."""

    neighbours: Neighbours
    values: Float[Array, "n k"]
    mutual: Bool[Array, "n k"]  # whether the neighbour lists this row too
    scale: Float[Array, ""]  # 1 / sqrt(HSIC(K, K))

    def permuted(self, permutation: Permutation) -> "SparseKernel":
        values, mutual = self.values[permutation], self.mutual[permutation]
        return SparseKernel(self.neighbours.permuted(permutation), values, mutual, self.scale)


def _hsic(a: SparseKernel, b: SparseKernel) -> Array:
    """The unbiased HSIC of K and L, each masked to the neighbours that both sides list."""
    lists_a, lists_b = a.neighbours.indices, b.neighbours.indices
    k = jnp.where(contains(lists_b, lists_a), a.values, 0)
    l_rows = jnp.where(contains(lists_a, lists_b), b.values, 0).sum(axis=1)

    def gather_transposed(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (lists_a == slot[0][:, None]) * slot[1][:, None], None

    # Similarity is symmetric, so L[j, i] is L[i, j] where i and j list each other on both sides.
    slots = (lists_b.T, (b.values * b.mutual).T)
    l_transposed = jax.lax.scan(gather_transposed, jnp.zeros_like(k), slots)[0] * a.mutual
    product = (k * l_rows[lists_a]).sum()
    return unbiased_hsic((k * l_transposed).sum(), product, k.sum(), l_rows.sum(), len(k))


def _similarities(space: Space, lists: Array) -> Float[Array, "n k"]:
    """The inner product of each row with each of its listed neighbours."""
    n, k = lists.shape

    def on_device(ring: Ring, shard: Shard, origin: Array, lists: Array) -> Array:
        def products(rows: Array) -> Array:
            queries = ring.fetch(shard, rows) + origin
            theirs = (ring.owned(shard, lists[rows]) * queries[:, None]).sum(axis=-1)
            return ring.sum(theirs) + (queries * origin).sum(axis=1, keepdims=True)

        most = min(choices.queries_per_reranking(k * shard.shape[1]), len(shard) // k)
        return jax.lax.map(products, ring.all_rows(shard, block_size(shard, most)).clip(max=n - 1))

    return on_shards(on_device, space.points, space.origin, lists).reshape(-1, k)[:n]


@jax.jit
def _sparse_kernel(found: Neighbours, space: Space) -> SparseKernel:
    k, values = found.indices.shape[1], _similarities(space, found.indices)
    kernel = SparseKernel(found, values, lists_back(found.indices, found.indices), jnp.float32(1))
    own = _hsic(kernel, kernel)
    # Where ties were broken at random, HSIC(K, K) is noise about zero, of the order of k times a
    # squared similarity. Dividing by that would make a large score out of nothing.
    floor = found.tied.mean() * 8 * k * jnp.square(values).mean()
    return kernel._replace(scale=jnp.where(own > floor, jax.lax.rsqrt(own), 0))


class CKNNA(NeighbourMeasure[SparseKernel]):
    differentiable = True  # through the similarities, with the neighbours held fixed

    def plan(self, job: Job) -> Self:
        if job.n < 4 or self.k == 1:
            raise ValueError("CKNNA needs at least 4 rows and k of at least 2.")
        return super().plan(job)

    def prepare(self, x: Matrix, side: int) -> SparseKernel:
        return _sparse_kernel(*self.run(x, side))

    @staticmethod
    def compare(a: SparseKernel, b: SparseKernel) -> Array:
        valid = a.neighbours.valid & b.neighbours.valid
        score = _hsic(a, b) * a.scale * b.scale
        ceiling = jnp.where(score < 1 + _ROUNDING, 1, jnp.inf).astype(score.dtype)
        return jnp.where(valid, clipped(score, -math.inf, ceiling), jnp.nan)

    def final(self, scores: Matrix) -> Matrix:
        # Masked HSIC is no inner product, so a score can truly exceed 1. `compare` has clipped
        # only those that exceed it by rounding.
        return scores


@with_checked_options
def cknna(
    a: Float[Any, "n da"],
    b: Float[Any, "n db"],
    *,
    k: int = 10,
    similarity: str = "cosine",
    center: bool = False,
    seed: int = 0,
    exclude: Any = None,
) -> Float[Array, ""]:
    """Centred kernel nearest-neighbour alignment: CKA on the pairs of rows that are neighbours.

        cknna = s(K, L) / sqrt(s(K, K) s(L, L))

    K and L are the two matrices of similarities between rows. s is their unbiased HSIC, after
    zeroing each entry that is not among its row's k nearest in both. Under "euclidean" the entries
    are inner products of the centred rows.

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.
        k: How many neighbours each row has.
        similarity: What makes rows near: "cosine", "dot" or "euclidean".
        center: Whether to subtract the mean row first.
        seed: Fixes the random order of rows that are tied to within rounding.
        exclude: A label for each row, such as its clip. A row's neighbours never share its label.

    Returns:
        A score that is 1 for equal representations and near 0 for unrelated ones.

    Example:
        >>> a = np.random.default_rng(0).normal(size=(100, 4))
        >>> round(float(cknna(a, 3 * a)), 3)
        1.0

    References:
        Huh, Cheung, Wang and Isola, "The Platonic Representation Hypothesis", 2024.
    """
    return score_pair(
        CKNNA, a, b, k=k, similarity=similarity, center=center, seed=seed, exclude=exclude
    )
