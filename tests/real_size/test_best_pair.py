"""Seeded simulations of `interval` and `difference`, where the best layers must be chosen."""

import pytest

from benchmarks.best_pair import DIFFERENCES, INTERVALS, covered, rejected

pytestmark = pytest.mark.simulation


@pytest.mark.parametrize(
    ("metric", "case"),
    [
        ("mutual_knn", "1 x 5 tied layers, d > n"),
        ("mutual_knn", "12 x 12 tied layers"),
        ("cka", "2 x 10 tied layers"),
    ],
)
def test_an_interval_covers_the_best_pairs_mean(metric, case):
    rate = covered(INTERVALS[case], metric, 300)
    print(f"{metric}, {case}: covered {rate:.3f}")
    assert 0.92 <= rate <= 0.98


@pytest.mark.parametrize(
    ("metric", "case"),
    [
        ("mutual_knn", "one layer"),
        ("mutual_knn", "1 against 5 tied layers, d > n"),
        ("cka", "2 against 10 tied layers"),
    ],
)
def test_equal_models_seldom_differ(metric, case):
    rate = rejected(DIFFERENCES[case], metric, 300)
    print(f"{metric}, {case}: rejected {rate:.3f}")
    assert rate <= 0.07
