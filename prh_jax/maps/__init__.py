"""Linear maps from one space to another, and how well they translate held-out rows."""

from prh_jax.maps.fitting import fit
from prh_jax.maps.linear_map import LinearMap
from prh_jax.maps.retrieving import Retrieval, retrieval
from prh_jax.maps.unpaired import UnpairedMap, fit_unpaired
from prh_jax.maps.validation import CrossValidation, cross_validate

__all__ = [
    "CrossValidation",
    "LinearMap",
    "Retrieval",
    "UnpairedMap",
    "cross_validate",
    "fit",
    "fit_unpaired",
    "retrieval",
]
