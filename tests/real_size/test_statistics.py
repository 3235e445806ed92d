"""Seeded simulations of what the intervals and the nulls promise.

The metrics that split the rows score 160 parts of each sample, which is too slow to simulate here.
`python -m benchmarks.coverage` does that.
"""

import numpy as np
import pytest

from benchmarks import discoveries, explanations
from benchmarks.coverage import WORLDS, coverage, of_maps, simulate
from prh_jax import metrics

pytestmark = pytest.mark.simulation

BY_PAIRS = ["mutual_knn", "cknna", "lcs_knn", "edit_distance_knn"]
BY_PAIRS += ["cka", "unbiased_cka", "rbf_cka", "rsa", "distance_correlation"]


def check(found):
    print(f"\n{found.round(3)}")
    assert found["coverage"].between(0.92, 0.98).all(), found


@pytest.mark.parametrize(
    ("world", "names", "trials"),
    [
        # At 300 trials, one true rate of 95% in a hundred would fall outside the bounds by chance.
        ("wide", [*BY_PAIRS, "cycle_knn"], 600),
        ("heavy_tails", ["mutual_knn", "cka"], 600),
        ("unrelated", ["mutual_knn", "cka"], 600),
        ("other_clips", ["mutual_knn", "cka"], 600),
        ("uneven_clips", ["mutual_knn", "cka"], 600),
        # Its rate is the nearest to a bound, so it needs the most precise estimate.
        ("other_clips", ["rsa"], 1500),
    ],
)
def test_a_scores_interval_covers(world, names, trials):
    check(coverage(simulate(WORLDS[world], names, trials)))


@pytest.mark.parametrize("world", ["classes", "clips", "uneven_clips"])
# CKA's rates are the nearest to a bound, so they need the most precise estimate.
@pytest.mark.parametrize(("name", "trials"), [("mutual_knn", 400), ("cka", 1500)])
def test_a_gains_interval_covers(world, name, trials):
    check(coverage(simulate(WORLDS[world], [name], trials, gain=True), "gain"))


@pytest.mark.parametrize("case", discoveries.GAINS)
def test_a_surveys_gain_allows_for_the_twins_seeds(case):
    found = discoveries.gains(discoveries.GAINS[case], "mutual_knn", 200)
    print(f"{case}: covered {found['covers'].mean():.3f}")
    assert 0.92 <= found["covers"].mean() <= 0.98


def missed(world, kind, reason):
    return pytest.param(world, kind, marks=pytest.mark.xfail(reason=reason, strict=True))


@pytest.mark.parametrize(
    ("world", "kind"),
    [
        *((world, "orthogonal") for world in ("weak", "clips", "classes")),
        ("clips", "ridge"),
        missed("weak", "ridge", "the intervals of R² cover 0.91"),
        missed("classes", "ridge", "those of the recalls cover up to 0.99"),
    ],
)
def test_a_maps_intervals_cover(world, kind):
    check(of_maps(WORLDS[world], kind, 400).to_frame("coverage"))


@pytest.mark.parametrize("metric", ["mutual_knn", "cka"])
@pytest.mark.parametrize("case", discoveries.UNRELATED)
def test_the_default_null_rejects_unrelated_data_at_its_level(case, metric):
    rate = np.mean(discoveries.p_values(case, metric, 600) <= 0.05)
    print(f"{metric}, {case}: rejected {rate:.3f}")
    assert 0.01 <= rate <= 0.07


def test_a_survey_of_unrelated_models_seldom_finds_a_pair():
    rate = np.mean(discoveries.least_corrected(30, "mutual_knn", 300) <= 0.05)
    print(f"30 unrelated models: found a pair in {rate:.3f}")
    assert 0.01 <= rate <= 0.07


@pytest.mark.parametrize("case", explanations.EQUAL)
def test_equal_models_are_seldom_given_a_story(case):
    found = explanations.stories(case, 200)
    print(f"{case}:\n{found.round(3)}")
    assert found["any story"] <= 0.07 and 0.92 <= found["coverage"] <= 0.98


@pytest.mark.parametrize("kind", explanations.PLANTED)
def test_an_explanation_recovers_what_was_planted(kind):
    assert explanations.recovered(kind, 200) >= 0.95


UNEQUAL = np.repeat(np.arange(24), [6, 8, 16] * 8)
NULLS = {
    "plain": (np.arange(240), {}),
    "groups": (np.arange(240) % 5, {"groups": np.arange(240) % 5}),
    "blocks": (np.arange(240) // 10, {"blocks": np.arange(240) // 10}),
    "exclude": (np.arange(240) // 10, {"exclude": np.arange(240) // 10}),
    "exclude, unequal": (UNEQUAL, {"exclude": UNEQUAL}),
}


@pytest.mark.parametrize("null", NULLS)
def test_a_null_rejects_independent_data_at_its_level(null):
    (labels, given), rng = NULLS[null], np.random.default_rng(0)
    # Rows that share a label depend on each other: about a centre, or along a walk from it.
    mix = np.eye(240) if "groups" in given else np.tril(labels[:, None] == labels)

    def layers():
        centres = 3 * rng.normal(size=(2, labels.max() + 1, 256))[:, labels]
        return list((centres + mix @ rng.normal(size=(2, 240, 256))).astype(np.float32))

    names = ["mutual_knn"] if "exclude" in given else ["mutual_knn", "cka"]
    rejected = {name: [] for name in names}
    for seed in range(600):
        a, b = layers(), layers()
        results = (
            metrics.calibrate(a, b, metric=name, permutations=39, seed=seed, **given)
            for name in names
        )
        for name, result in zip(names, results, strict=True):
            # Ties count against a finding, so a score that takes few values is rejected less often
            # than alpha. Counted for it, they must bring the rate up again.
            rejected[name].append((result.p_value <= 0.05, (result.null > result.score).sum() <= 1))
    rates = {name: np.mean(found, axis=0) for name, found in rejected.items()}
    print(rates)
    assert all(rate <= 0.07 and with_ties >= 0.02 for rate, with_ties in rates.values()), rates
