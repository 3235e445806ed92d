"""SVCCA: canonical correlation analysis of the top singular vectors of each layer."""

import numbers
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.metrics.core import Definition, Job, Plan, score_pair
from prh_jax.metrics.hsic.linear_kernel import cross_product
from prh_jax.metrics.numerics.factorisations import singular_values
from prh_jax.metrics.numerics.subspaces import Subspace, top_subspace, warn_if_saturated

# For an interval, SVCCA's directions in a part of the rows are sought among this many times as many
# of the whole sample's, which spares a decomposition of the full width for every part.
_CANDIDATES = 12


def _mean_correlation(a: Subspace, b: Subspace) -> Array:
    correlations = jnp.minimum(singular_values(cross_product(a.basis, b.basis)), 1)
    rank = jnp.minimum(a.rank, b.rank)
    return jnp.where(rank > 0, correlations.sum() / rank, jnp.nan)


def plan(job: Job, *, dim: int = 10, standardize: bool = False) -> Plan:
    if not isinstance(dim, numbers.Integral) or dim < 1:
        raise ValueError(f"dim={dim} is impossible; it must be a whole number, at least 1.")
    warn_if_saturated("SVCCA", job, dim)
    return Plan(lambda x, _: top_subspace(x, int(dim), bool(standardize)), _mean_correlation)


def _directions(width: int, *, dim: int = 10, standardize: bool = False) -> int:
    return min(width, dim)


def _components(*, dim: int = 10, standardize: bool = False) -> int | None:
    return None if standardize else _CANDIDATES * dim


DEFINITION = Definition(
    plan, settings={"dim": "svcca_dim"}, fitted=True, directions=_directions, components=_components
)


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
    return score_pair(plan, a, b, dim=dim, standardize=standardize)
