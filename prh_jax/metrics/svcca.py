"""SVCCA: canonical correlation analysis of the top singular vectors of each layer."""

import dataclasses
import numbers
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics.core import Job, Measure, Plan, score_pair
from prh_jax.metrics.hsic.linear_kernel import cross_product
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics.factorisations import singular_values
from prh_jax.metrics.numerics.subspaces import Subspace, top_subspace, warn_if_saturated

# An interval scores many subsamples. Each one's top directions are sought among this many times as
# many principal components of the whole sample, which spares it a decomposition of the full width.
_CANDIDATES = 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class SVCCA(Measure, Plan[Subspace]):
    dim: int = 10
    standardize: bool = False

    settings = {"dim": "svcca_dim"}
    fitted = True

    def plan(self, job: Job) -> Self:
        if not isinstance(self.dim, numbers.Integral) or self.dim < 1:
            raise ValueError(
                f"dim={self.dim} is impossible; it must be a whole number, at least 1."
            )
        warn_if_saturated("SVCCA", job, self.dim)
        return self

    def prepare(self, x: Matrix, side: int) -> Subspace:
        return top_subspace(x, int(self.dim), bool(self.standardize))

    @staticmethod
    def compare(a: Subspace, b: Subspace) -> Array:
        correlations = jnp.minimum(singular_values(cross_product(a.basis, b.basis)), 1)
        rank = jnp.minimum(a.rank, b.rank)
        return jnp.where(rank > 0, correlations.sum() / rank, jnp.nan)

    def directions(self, width: int) -> int:
        return min(width, self.dim)

    def components(self) -> int | None:
        return None if self.standardize else _CANDIDATES * self.dim


@with_checked_options
def svcca(
    a: Float[Any, "n da"], b: Float[Any, "n db"], *, dim: int = 10, standardize: bool = False
) -> Float[Array, ""]:
    """The mean canonical correlation between the top singular vectors of two representations.

        svcca = mean of the singular values of U_Aᵀ U_B

    U_A and U_B hold the top `dim` left singular vectors of the centred features. Directions past
    the numerical rank are dropped.

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.
        dim: How many directions of each side to keep.
        standardize: Whether to scale each feature to unit variance first.

    Returns:
        A score from 0 to 1. Unrelated representations score about 0.9 sqrt(dim / n).

    Example:
        >>> a = np.random.default_rng(0).normal(size=(100, 2))
        >>> round(float(svcca(a, a @ [[2, 1], [0, 3]], dim=2)), 3)
        1.0

    References:
        Raghu, Gilmer, Yosinski and Sohl-Dickstein, "SVCCA: Singular Vector Canonical Correlation
        Analysis for Deep Learning Dynamics and Interpretability", 2017.
    """
    return score_pair(SVCCA, a, b, dim=dim, standardize=standardize)
