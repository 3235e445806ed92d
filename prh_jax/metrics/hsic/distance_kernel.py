"""The cosine between two centred kernels that are functions of distance, in blocks of rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.backend import devices
from prh_jax.metrics.core import Job, Order, Plan
from prh_jax.metrics.hsic import kernels, panels
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.distances import squared_distances


class Implicit(NamedTuple):
    """What is needed to compute any rows of a centred kernel."""

    points: Float[Array, "n d"]
    terms: Float[Array, " n"]
    diagonal: Float[Array, ""]  # 0 for the unbiased estimator, which leaves it out; else 1
    norm: Float[Array, ""]

    def permuted(self, order: Order) -> "Implicit":
        return self._replace(points=self.points[order], terms=self.terms[order])


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel of Euclidean distance. It is static under `jax.jit`.

    Attributes:
        points: `points(x, width)` gives the rows in the kernel's own units.
        of_squares: The kernel's value at each squared distance. It must be 0 at 0.
        floor: The squared distance below which the kernel needs no relative accuracy.
    """

    points: Callable[[Array, Array | None], Array]
    of_squares: Callable[[Array], Array]
    floor: float

    def rows(self, points: Array, rows: Array) -> Float[Array, "rows n"]:
        own = rows[:, None] == jnp.arange(len(points))
        squares = squared_distances(points[rows], points, own, jnp.float32(self.floor))
        return self.of_squares(squares)

    def centred_rows(self, x: Implicit, rows: Array) -> Float[Array, "rows n"]:
        weight = jnp.where(rows[:, None] == jnp.arange(len(x.points)), x.diagonal, 1)
        return (self.rows(x.points, rows) - x.terms[rows, None] - x.terms) * weight

    def unit_rows(self, x: Implicit, rows: Array) -> Float[Array, "rows n"]:
        return self.centred_rows(x, rows) / x.norm

    def inner_product(self, a: Implicit, b: Implicit) -> Array:
        n = len(a.points)
        count, size = kernels.row_blocks(n)

        # Without the checkpoint, a gradient would keep every block, and so several n x n matrices.
        @jax.checkpoint
        def block(i: Array, a: Implicit, b: Implicit) -> Array:
            places = i * size + jnp.arange(size)
            rows = jnp.minimum(places, n - 1)
            products = self.centred_rows(a, rows) * self.centred_rows(b, rows)
            return jnp.where(places < n, products.sum(axis=1), 0).sum()

        return devices.split_map(block, count, a, b).sum()

    def compare(self, a: Implicit, b: Implicit) -> Array:
        return self.inner_product(a, b) / a.norm / b.norm


@jax.jit(static_argnums=(0, 3))
def _prepare_implicit(kernel: Kernel, x: Array, width: Array | None, unbiased: bool) -> Implicit:
    points, n = kernel.points(x, width), len(x)
    count, size = kernels.row_blocks(n)

    @jax.checkpoint
    def row_sums(i: Array, points: Array) -> Array:
        return kernel.rows(points, jnp.minimum(i * size + jnp.arange(size), n - 1)).sum(axis=1)

    sums = devices.split_map(row_sums, count, points).ravel()[:n]
    terms = kernels.centring_terms(sums, unbiased)
    centred = Implicit(points, terms, jnp.float32(not unbiased), jnp.float32(1))
    norm = kernels.above_rounding(jnp.sqrt(kernel.inner_product(centred, centred)), terms)
    return centred._replace(norm=jnp.where(jnp.isfinite(points).all(), norm, jnp.nan))


@jax.jit(static_argnums=(0, 3))
def _prepare_gram(kernel: Kernel, x: Array, width: Array | None, unbiased: bool) -> kernels.Gram:
    return kernels.centred_gram(kernel.rows(kernel.points(x, width), jnp.arange(len(x))), unbiased)


def plan(job: Job, kernel: Kernel, unbiased: bool = False, width: float | None = None) -> Plan:
    """Keeps each layer's kernel if it will be used again and fits, and otherwise its points."""
    layers = len(job.widths_a + job.widths_b)
    stored = (job.repeats > 1 or layers > 2) and kernels.grams_fit(job.n, layers)

    def prepare(x: Matrix, side: int) -> kernels.Gram | Implicit:
        form = _prepare_gram if stored else _prepare_implicit
        return form(kernel, centring.whole(x), width, unbiased)

    if stored:
        return kernels.gram_plan(prepare)
    # Without panels, a's kernels are computed again for every order and every layer of b.
    if panels.count(job) < job.repeats * len(job.widths_a) - 1:
        return Plan(prepare, kernel.compare, panels.Null(kernel.unit_rows), recomputes=True)
    return Plan(prepare, kernel.compare)
