"""HSIC from its terms, and the stored form of a kernel."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.metrics.core import Order


def unbiased_hsic(trace: Array, product: Array, sum_k: Array, sum_l: Array, n: int) -> Array:
    """n (n - 3) times the estimator of Song et al. (2012), for kernels with zero diagonals.

    The terms are tr(KL), the sum of KL's entries, and the sums of K and of L.
    """
    return trace + (sum_k / (n - 1)) * (sum_l / (n - 2)) - 2 * product / (n - 2)


def centre_block(block: Array, own: Array, row_terms: Array, terms: Array, unbiased: bool) -> Array:
    """Centres rows of a kernel, given `centring_terms`; `own` marks the diagonal."""
    block = block - row_terms[:, None] - terms
    return jnp.where(own, 0, block) if unbiased else block


def centring_terms(sums: Array, diagonal: Array, unbiased: bool) -> Array:
    """t such that K[i, j] - t[i] - t[j] is centred, or U-centred (Székely and Rizzo, 2014).

    Either form of HSIC is then the plain inner product of two centred kernels.
    """
    n = len(sums)
    if unbiased:
        sums = sums - diagonal
        return (sums - sums.sum() / (2 * (n - 1))) / (n - 2)
    return (sums - sums.mean() / 2) / n


class Gram(NamedTuple):
    """A centred n x n matrix of unit norm."""

    matrix: Float[Array, "n n"]

    def relabel(self, order: Order) -> "Gram":
        # The matrix is symmetric, and two gathers of whole rows beat one of single entries.
        return Gram(self.matrix[order].T[order])


def unit_gram(matrix: Array) -> Gram:
    return Gram(matrix / jnp.sqrt(jnp.square(matrix).sum(axis=1).sum()))


def centred_gram(kernel: Array, unbiased: bool) -> Gram:
    terms = centring_terms(kernel.sum(axis=1), jnp.diagonal(kernel), unbiased)
    return unit_gram(centre_block(kernel, jnp.eye(len(kernel), dtype=bool), terms, terms, unbiased))


def compare_grams(a: Gram, b: Gram) -> Array:
    return (a.matrix * b.matrix).sum(axis=1).sum()


def grams_fit(n: int, layers: int) -> bool:
    """Whether every layer's n x n kernel can be kept, in 1 GiB, for use over many permutations."""
    return layers * n * n <= 2**28
