"""Centring and storing Gram matrices, and the unbiased estimator of HSIC."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.backend import devices
from prh_jax.metrics.core import Job, Permutation
from prh_jax.metrics.hsic import panels
from prh_jax.metrics.numerics.float32 import EPS

# The most entries of all layers' stored matrices together: 2 GiB, or two layers of 16,384 rows.
MAX_ENTRIES = 2**29


def unbiased_hsic(trace: Array, product: Array, sum_k: Array, sum_l: Array, n: int) -> Array:
    """n (n - 3) times the unbiased HSIC of Song et al. (2012), for Gram matrices K and L.

    With their diagonals zeroed, the arguments are tr(KL) and the sums of KL's, K's and L's entries.
    """
    return trace + (sum_k / (n - 1)) * (sum_l / (n - 2)) - 2 * product / (n - 2)


def centre_block(block: Array, own: Array, row_terms: Array, terms: Array, unbiased: bool) -> Array:
    """Centres some rows of a Gram matrix by its `centring_terms`. `own` marks the diagonal."""
    block = block - row_terms[:, None] - terms
    return jnp.where(own, 0, block) if unbiased else block


def centring_terms(sums: Array, unbiased: bool) -> Array:
    """t such that K[i, j] - t[i] - t[j] is centred, or U-centred (Székely and Rizzo, 2014).

    `sums` are those of K's rows, without the diagonal if `unbiased`. Either form of HSIC is then
    the plain inner product of two centred Gram matrices.
    """
    n = len(sums)
    if unbiased:
        return (sums - sums.sum() / (2 * (n - 1))) / (n - 2)
    return (sums - sums.mean() / 2) / n


def above_rounding(norm: Array, terms: Array) -> Array:
    """A centred Gram matrix's norm, or NaN if it is only the rounding error of centring.

    That happens when all rows are equally far apart. Dividing by it would score pure noise.
    """
    return jnp.where(norm > 32 * EPS * len(terms) ** 0.5 * jnp.linalg.norm(terms), norm, jnp.nan)


class Gram(NamedTuple):
    """An n x n matrix, scaled so that the inner product of two is their score."""

    matrix: Float[Array, "n n"]

    def permuted(self, permutation: Permutation) -> "Gram":
        return Gram(self.matrix[permutation][:, permutation])


def _norm(matrix: Array) -> Array:
    return jnp.sqrt(jnp.square(matrix).sum(axis=1).sum())


def unit_gram(matrix: Array) -> Gram:
    return Gram(matrix / _norm(matrix))


def centred_gram(kernel: Array, unbiased: bool) -> Gram:
    own = jnp.eye(len(kernel), dtype=bool)
    # The diagonal is masked before summing: a huge entry there would round away the row's others.
    terms = centring_terms(jnp.where(own & unbiased, 0, kernel).sum(axis=1), unbiased)
    matrix = centre_block(kernel, own, terms, terms, unbiased)
    return Gram(matrix / above_rounding(_norm(matrix), terms))


def row_blocks(n: int) -> tuple[int, int]:
    """(how many blocks, rows in each) to compute an n x n matrix about 16 MB at a time."""
    count = max(math.ceil(n / max(2**22 // n, 64)), devices.device_count())
    return count, -(-n // count)


class StoredGrams(panels.PanelPlan[Gram]):
    """A plan that keeps each layer's n x n matrix. Subclasses say how to `prepare` it."""

    stores_grams = True

    @staticmethod
    def compare(a: Gram, b: Gram) -> Array:
        return (a.matrix * b.matrix).sum(axis=1).sum()

    @staticmethod
    def gram_rows(state: Gram, rows: Array) -> Float[Array, "rows n"]:
        return state.matrix[rows]


def require_room(name: str, job: Job) -> None:
    """Refuses a job that is too large for a metric that must keep a matrix of each layer."""
    layers = len(job.widths_a + job.widths_b)
    limit = int((MAX_ENTRIES / layers) ** 0.5)
    if not 3 <= job.n <= limit:
        raise ValueError(
            f"{name} is quadratic in rows: with {layers} layers it takes from 3 to {limit:,} rows, "
            f"not {job.n:,}. Use fewer rows or layers, or another metric."
        )


def grams_fit(n: int, layers: int) -> bool:
    """Whether all the layers' Gram matrices fit in 1 GiB, and so can be stored."""
    return layers * n * n <= 2**28
