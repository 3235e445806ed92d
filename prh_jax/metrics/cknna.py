"""CKNNA: CKA restricted to shared neighbours, computed on the [n, k] lists."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from prh_jax.arrays import with_checked_options
from prh_jax.backend import sharded
from prh_jax.metrics.core import Job, Order, Plan, score_pair
from prh_jax.metrics.hsic.kernels import unbiased_hsic
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.knn import contains, definition, lists_back
from prh_jax.metrics.neighbours import Neighbours, finder
from prh_jax.metrics.numerics.bounds import clipped
from prh_jax.metrics.search import sharded_passes
from prh_jax.metrics.search.space import Space

_ROUNDING = 1e-5


class SparseKernel(NamedTuple):
    neighbours: Neighbours
    values: Float[Array, "n k"]
    returned: Bool[Array, "n k"]  # whether the neighbour lists this row too
    scale: Float[Array, ""]  # 1 / sqrt(s(K, K))

    def permuted(self, order: Order) -> "SparseKernel":
        neighbours = self.neighbours.permuted(order)
        return SparseKernel(neighbours, self.values[order], self.returned[order], self.scale)


def _hsic(a: SparseKernel, b: SparseKernel) -> Array:
    lists_a, lists_b = a.neighbours.indices, b.neighbours.indices
    k = jnp.where(contains(lists_b, lists_a), a.values, 0)
    l_rows = jnp.where(contains(lists_a, lists_b), b.values, 0).sum(axis=1)

    def gather_transposed(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (lists_a == slot[0][:, None]) * slot[1][:, None], None

    # Similarity is symmetric, so L[j, i] is L[i, j] wherever both sides return the neighbour.
    slots = (lists_b.T, (b.values * b.returned).T)
    l_transposed = jax.lax.scan(gather_transposed, jnp.zeros_like(k), slots)[0] * a.returned
    product = (k * l_rows[lists_a]).sum()
    return unbiased_hsic((k * l_transposed).sum(), product, k.sum(), l_rows.sum(), len(k))


def _similarities(space: Space, lists: Array) -> Float[Array, "n k"]:
    points = space.points[: len(lists)] + space.origin
    return jax.lax.map(lambda slot: (points * points[slot]).sum(axis=1), lists.T).T


@jax.jit(static_argnums=2)
def _weigh(found: Neighbours, space: Space, is_sharded: bool) -> SparseKernel:
    k = found.indices.shape[1]
    values = (sharded_passes.similarities if is_sharded else _similarities)(space, found.indices)
    kernel = SparseKernel(found, values, lists_back(found.indices, found.indices), jnp.float32(1))
    own = _hsic(kernel, kernel)
    # Random ties leave s(K, K) as noise about zero, of order k times a squared value.
    # Dividing by that would make a large score out of nothing.
    floor = found.tied.mean() * 8 * k * jnp.square(values).mean()
    return kernel._replace(scale=jnp.where(own > floor, jax.lax.rsqrt(own), 0))


def _compare(a: SparseKernel, b: SparseKernel) -> Array:
    valid = a.neighbours.valid & b.neighbours.valid
    score = _hsic(a, b) * a.scale * b.scale
    # s is no inner product, so a score can truly exceed 1. Only a rounded 1 is brought back.
    ceiling = jnp.where(score < 1 + _ROUNDING, 1, jnp.inf).astype(score.dtype)
    return jnp.where(valid, clipped(score, -math.inf, ceiling), jnp.nan)


def plan(job: Job, **options: Any) -> Plan:
    if job.n < 4 or options.get("k") == 1:
        raise ValueError("CKNNA needs at least 4 rows and k of at least 2.")
    find = finder(job.n, **options)

    def prepare(x: Matrix, side: int) -> SparseKernel:
        return _weigh(*find(x, side), sharded.is_sharded(x))

    # The gradient is that of the similarities, with the neighbours held fixed.
    return Plan(prepare, _compare, differentiable=True, divides=True, bounds=(-math.inf, math.inf))


DEFINITION = definition(plan, interval="weighted neighbours")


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
        plan, a, b, k=k, similarity=similarity, center=center, seed=seed, exclude=exclude
    )
