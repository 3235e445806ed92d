"""CKA for a kernel that is a function of Euclidean distance, a block of Gram rows at a time."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.backend import devices
from prh_jax.metrics.core import Job, Permutation, Plan
from prh_jax.metrics.hsic import kernels, panels
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.distances import squared_distances


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function of the Euclidean distance between two rows.

    Attributes:
        points: `points(x, sigma)` centres the rows and scales them to the kernel's unit of length.
        of_squares: The kernel's value at each squared distance. It must be 0 at 0.
        floor: Squared distances below this need only be accurate relative to it, not to themselves.
    """

    points: Callable[[Array, Array | None], Array]
    of_squares: Callable[[Array], Array]
    floor: float

    def rows(self, points: Array, rows: Array) -> Float[Array, "rows n"]:
        """These rows of the uncentred Gram matrix."""
        own = rows[:, None] == jnp.arange(len(points))
        squares = squared_distances(points[rows], points, own, jnp.float32(self.floor))
        return self.of_squares(squares)


class LazyGram(NamedTuple):
    """A centred Gram matrix that is not stored: any of its rows can be computed from the points."""

    kernel: Kernel
    points: Float[Array, "n d"]
    terms: Float[Array, " n"]  # from `kernels.centring_terms`
    diagonal: Float[Array, ""]  # the diagonal's weight: 0 for the unbiased estimator, or else 1
    norm: Float[Array, ""]

    def permuted(self, permutation: Permutation) -> "LazyGram":
        return self._replace(points=self.points[permutation], terms=self.terms[permutation])

    def rows(self, rows: Array) -> Float[Array, "rows n"]:
        weight = jnp.where(rows[:, None] == jnp.arange(len(self.points)), self.diagonal, 1)
        return (self.kernel.rows(self.points, rows) - self.terms[rows, None] - self.terms) * weight


def _inner_product(a: LazyGram, b: LazyGram) -> Array:
    n = len(a.points)
    count, size = kernels.row_blocks(n)

    # Without the checkpoint, a gradient would keep every block, and so several n x n matrices.
    @jax.checkpoint
    def block(i: Array, a: LazyGram, b: LazyGram) -> Array:
        places = i * size + jnp.arange(size)
        rows = jnp.minimum(places, n - 1)
        return jnp.where(places < n, (a.rows(rows) * b.rows(rows)).sum(axis=1), 0).sum()

    return devices.split_map(block, count, a, b).sum()


@jax.jit(static_argnums=3)
def _prepare_lazy(kernel: Kernel, x: Array, sigma: Array | None, unbiased: bool) -> LazyGram:
    points, n = kernel.points(x, sigma), len(x)
    count, size = kernels.row_blocks(n)

    @jax.checkpoint
    def row_sums(i: Array, points: Array) -> Array:
        return kernel.rows(points, jnp.minimum(i * size + jnp.arange(size), n - 1)).sum(axis=1)

    sums = devices.split_map(row_sums, count, points).ravel()[:n]
    terms = kernels.centring_terms(sums, unbiased)
    gram = LazyGram(kernel, points, terms, jnp.float32(not unbiased), jnp.float32(1))
    norm = kernels.above_rounding(jnp.sqrt(_inner_product(gram, gram)), terms)
    return gram._replace(norm=jnp.where(jnp.isfinite(points).all(), norm, jnp.nan))


@jax.jit(static_argnums=3)
def _prepare_gram(kernel: Kernel, x: Array, sigma: Array | None, unbiased: bool) -> kernels.Gram:
    return kernels.centred_gram(kernel.rows(kernel.points(x, sigma), jnp.arange(len(x))), unbiased)


@dataclasses.dataclass(frozen=True)
class _Options:
    kernel: Kernel
    unbiased: bool
    sigma: float | None


class ByPoints(_Options, Plan[LazyGram]):
    """Keeps the points, and computes both Gram matrices again for every comparison."""

    def prepare(self, x: Matrix, side: int) -> LazyGram:
        return _prepare_lazy(self.kernel, centring.whole(x), self.sigma, self.unbiased)

    @staticmethod
    def compare(a: LazyGram, b: LazyGram) -> Array:
        return _inner_product(a, b) / a.norm / b.norm


class ByPanels(ByPoints, panels.PanelPlan[LazyGram]):
    """Keeps the points, and computes a's Gram matrices once, a panel at a time."""

    @staticmethod
    def gram_rows(state: LazyGram, rows: Array) -> Float[Array, "rows n"]:
        return state.rows(rows) / state.norm


class ByGrams(_Options, kernels.StoredGrams):
    def prepare(self, x: Matrix, side: int) -> kernels.Gram:
        return _prepare_gram(self.kernel, centring.whole(x), self.sigma, self.unbiased)


def plan(job: Job, kernel: Kernel, unbiased: bool = False, sigma: float | None = None) -> Plan:
    """Stores the Gram matrices if each is used again and all fit, or else computes the fewest."""
    layers = len(job.widths_a + job.widths_b)
    if (job.repeats > 1 or layers > 2) and kernels.grams_fit(job.n, layers):
        return ByGrams(kernel, unbiased, sigma)
    if panels.count(job) < job.repeats * len(job.widths_a) - 1:
        return ByPanels(kernel, unbiased, sigma)
    return ByPoints(kernel, unbiased, sigma)
