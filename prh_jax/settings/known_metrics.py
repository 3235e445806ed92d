"""Every metric that has a name: the one list of the built-in ones, and those that users register.

It lies outside `prh_jax.metrics`, and names each class by text, so that `--help`, a config's
checks and a report can read it without loading JAX.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class BuiltIn(NamedTuple):
    """Where a metric's arithmetic is, and what a report says of the metric."""

    title: str
    module: str  # its file in `prh_jax/metrics/`
    measure: str  # the `Measure` class in that file
    preset: Mapping[str, Any] = {}  # the options that the name stands for
    directed: bool = False  # whether its score changes when a and b swap places
    high_chance: bool = False  # whether noise scores well above 0, with no unbiased form to offer
    bias_remedy: str = ""  # how to get its unbiased form, as the end of a sentence


BUILT_IN = {
    "mutual_knn": BuiltIn("mutual kNN", "mutual_knn", "MutualKNN"),
    "cycle_knn": BuiltIn("cycle kNN", "cycle_knn", "CycleKNN", directed=True),
    "cknna": BuiltIn("CKNNA", "cknna", "CKNNA"),
    "lcs_knn": BuiltIn("LCS kNN", "lcs_knn", "LcsKNN"),
    "edit_distance_knn": BuiltIn("edit-distance kNN", "edit_distance_knn", "EditDistanceKNN"),
    "cka": BuiltIn("CKA", "cka", "CKA", bias_remedy="add unbiased_cka to `metrics`"),
    "unbiased_cka": BuiltIn("unbiased CKA", "cka", "CKA", preset={"unbiased": True}),
    "rbf_cka": BuiltIn(
        "RBF CKA",
        "cka",
        "CKA",
        preset={"kernel": "rbf"},
        bias_remedy="use metrics.cka(a, b, kernel='rbf', unbiased=True)",
    ),
    "svcca": BuiltIn("SVCCA", "svcca", "SVCCA", high_chance=True),
    "pwcca": BuiltIn("PWCCA", "pwcca", "PWCCA", directed=True, high_chance=True),
    "procrustes": BuiltIn("Procrustes", "procrustes", "Procrustes", high_chance=True),
    "rsa": BuiltIn("RSA", "rsa", "RSA"),
    "distance_correlation": BuiltIn(
        "distance correlation", "distance_correlation", "DistanceCorrelation", high_chance=True
    ),
    "information_imbalance": BuiltIn(
        "1 - information imbalance", "information_imbalance", "InformationImbalance", directed=True
    ),
    "linear_predictivity": BuiltIn(
        "linear predictivity", "linear_predictivity", "LinearPredictivity", directed=True
    ),
    "unit_matching": BuiltIn("unit matching", "unit_matching", "UnitMatching", high_chance=True),
}
# `metrics.register` adds a user's `Metric` here, so a config field that holds this dict accepts it.
METRICS: dict[str, Any] = dict(BUILT_IN)
# The kinds that `metrics.preprocess` takes.
PREPROCESSING = ("none", "center", "standardize", "whiten", "platonic")


class _Titles(dict[str, str]):
    def __missing__(self, name: str) -> str:
        # A report is drawn from the tables alone, perhaps where the metric was never registered.
        return name


TITLES = _Titles({name: entry.title for name, entry in BUILT_IN.items()})


def is_directed(name: str) -> bool:
    return name in BUILT_IN and BUILT_IN[name].directed
