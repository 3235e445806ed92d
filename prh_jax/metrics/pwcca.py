"""PWCCA: canonical correlations, weighted by how much of a layer each direction explains."""

from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics.core import Job, Measure, Plan, score_pair
from prh_jax.metrics.hsic.linear_kernel import cross_product
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import factorisations
from prh_jax.metrics.numerics.float32 import dot
from prh_jax.metrics.numerics.subspaces import Subspace, subspace, warn_if_saturated


class PWCCA(Measure, Plan[Subspace]):
    fitted = True

    def plan(self, job: Job) -> Self:
        warn_if_saturated("PWCCA", job, max(job.widths_a + job.widths_b))
        return self

    def prepare(self, x: Matrix, side: int) -> Subspace:
        return subspace(x, x.shape[1], weighted=True)

    @staticmethod
    def compare(a: Subspace, b: Subspace) -> Array:
        assert a.loadings is not None
        rank = jnp.minimum(a.rank, b.rank)
        cross = jnp.where(rank > 0, cross_product(a.basis, b.basis), 0)
        variates, correlations, _ = factorisations.svd(cross)
        weights = jnp.abs(dot(variates.T, a.loadings)).sum(axis=1)
        weights = jnp.where(jnp.arange(len(weights)) < rank, weights, 0)
        return (weights * jnp.minimum(correlations, 1)).sum() / weights.sum()

    def directions(self, width: int) -> int:
        return width


@with_checked_options
def pwcca(a: Float[Any, "n da"], b: Float[Any, "n db"]) -> Float[Array, ""]:
    """Projection-weighted canonical correlation analysis.

        pwcca = Σ_i w_i ρ_i / Σ_i w_i, with w_i = Σ_j |⟨h_i, a_j⟩|

    ρ_i is the i-th canonical correlation, h_i is a's i-th canonical variate and a_j is its j-th
    centred feature. The weights come from a alone, so the score is not symmetric.

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.

    Returns:
        A score from 0 to 1. It means little unless there are many more rows than features.

    Example:
        >>> a = np.random.default_rng(0).normal(size=(100, 2))
        >>> round(float(pwcca(a, a @ [[2, 1], [0, 3]])), 3)
        1.0

    References:
        Morcos, Raghu and Bengio, "Insights on representational similarity in neural networks with
        canonical correlation", 2018.
    """
    return score_pair(PWCCA, a, b)
