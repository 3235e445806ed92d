"""Cross-validated ridge maps, with default arguments, against scikit-learn's `RidgeCV`."""

from collections.abc import Callable

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold

from benchmarks.timing import Case
from prh_jax import maps


def ridge_maps(n: int = 5000, d: int = 768) -> Case:
    """The peer gets the same folds and ten penalties, stays in float32, and retrieves nothing."""
    rng = np.random.default_rng(0)
    # Variance falls off as in a network's features, so that the penalty matters.
    a = (rng.standard_normal((n, d)) / np.arange(1, d + 1) ** 0.5).astype(np.float32)
    b = (a @ rng.standard_normal((d, d)) + 2 * rng.standard_normal((n, d))).astype(np.float32)

    def peer() -> list[float]:
        scores = []
        for train, test in KFold(5, shuffle=True, random_state=0).split(a):
            x = a[train]
            penalties = np.logspace(-6, 3, 10) * x.var(axis=0).mean() * len(x)
            predicted = RidgeCV(penalties).fit(x, b[train]).predict(a[test])
            scores.append(r2_score(b[test], predicted, multioutput="variance_weighted"))
        return scores

    return Case(
        "ridge map, 10 penalties, 5 folds",
        "RidgeCV",
        lambda: maps.cross_validate(a, b).r2,
        peer,
        lambda ours, theirs: np.allclose(ours, theirs, rtol=0, atol=1e-4),
    )


CASES: dict[str, Callable[[], Case]] = {"ridge_maps": ridge_maps}
