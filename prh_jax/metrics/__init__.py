"""Alignment between two representations of the same samples. See docs/metrics.md.

Rows are paired samples; widths may differ. The names in `__all__` are public; the modules are not.
"""

from prh_jax.metrics.calibration import Calibration, calibrate
from prh_jax.metrics.cca import pwcca, svcca
from prh_jax.metrics.centred_kernel import cka
from prh_jax.metrics.grid import layer_grid
from prh_jax.metrics.knn import cycle_knn, edit_distance_knn, lcs_knn, mutual_knn
from prh_jax.metrics.linear import procrustes
from prh_jax.metrics.neighbours import nearest_neighbors, tied_share
from prh_jax.metrics.similarity_ranks import rsa
from prh_jax.metrics.sparse_cka import cknna

__all__ = [
    "Calibration",
    "calibrate",
    "cka",
    "cknna",
    "cycle_knn",
    "edit_distance_knn",
    "layer_grid",
    "lcs_knn",
    "mutual_knn",
    "nearest_neighbors",
    "procrustes",
    "pwcca",
    "rsa",
    "svcca",
    "tied_share",
]
