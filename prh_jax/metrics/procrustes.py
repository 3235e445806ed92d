"""Procrustes similarity: how well a rotation lays one representation on another."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics.core import Job, Measure, Plan, score_pair
from prh_jax.metrics.hsic.linear_kernel import Factor, cross_product
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.factorisations import in_own_span, nuclear_norm


@jax.jit
def _centred(x: Array) -> Factor:
    """The centred rows and their Frobenius norm, rotated into n columns if there are more."""
    rows = centring.fit_traced(x)(x)
    if rows.shape[1] > len(rows):
        rows = in_own_span(rows)
    return Factor(rows, None, jnp.sqrt(jnp.square(rows).sum(axis=1).sum()))


class Procrustes(Measure, Plan[Factor]):
    differentiable = True
    fitted = True

    def plan(self, job: Job) -> Self:
        return self

    def prepare(self, x: Matrix, side: int) -> Factor:
        return _centred(centring.whole(x))

    @staticmethod
    def compare(a: Factor, b: Factor) -> Array:
        return nuclear_norm(cross_product(a.rows, b.rows)) / a.norm / b.norm


@with_checked_options
def procrustes(a: Float[Any, "n da"], b: Float[Any, "n db"]) -> Float[Array, ""]:
    """The cosine between two centred representations, after the best rotation of one.

        procrustes = ‖AᵀB‖_* / (‖A‖_F ‖B‖_F)

    ‖·‖_* is the sum of the singular values, and ‖·‖_F is the Frobenius norm. The score has a
    gradient, and so can be a loss.

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.

    Returns:
        A score from 0 to 1.

    Example:
        >>> triangle, turned = [[0, 0], [2, 0], [0, 1]], [[0, 0], [0, 2], [-1, 0]]
        >>> round(float(procrustes(triangle, turned)), 3)
        1.0

    References:
        Williams, Kunz, Kornblith and Linderman, "Generalized Shape Metrics on Neural
        Representations", 2021.
    """
    return score_pair(Procrustes, a, b)
