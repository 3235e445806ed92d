"""Repeated rows, and blocks of unequal sizes, in the nulls and the intervals."""

import warnings

import numpy as np
import oracles
import pytest
from scipy.spatial.distance import pdist

from benchmarks.discoveries import CLIPS, PHOTOS, ROWS, SPEAKERS, clustered, walks
from prh_jax import metrics
from prh_jax.analysis import Comparison, Representation
from prh_jax.backend import sharded
from prh_jax.config import Analysis
from prh_jax.metrics import permutations, repeats


def same_sets(found, labels):
    return np.array_equal(found[:, None] == found, labels[:, None] == labels)


@pytest.mark.parametrize("metric", ["mutual_knn", "cycle_knn", "cka"])
@pytest.mark.parametrize("side", [1, -1])
def test_photos_against_the_wrong_captions_are_as_with_blocks(metric, side):
    rng = np.random.default_rng(0)
    pair = (clustered(rng, PHOTOS, 0), clustered(rng, PHOTOS))[::side]
    found = metrics.calibrate(*pair, metric=metric)
    told = metrics.calibrate(*pair, metric=metric, blocks=PHOTOS)
    np.testing.assert_array_equal(found.null, told.null)
    assert found.calibrated == 0 and found.p_value > 0.05
    assert metrics.calibrate(*pair, metric=metric, blocks=np.arange(ROWS)).p_value == 1 / 201


@pytest.mark.parametrize("count", [4, 10])
def test_groups_that_cut_across_the_repeats_leave_chance_low(count):
    rng = np.random.default_rng(0)
    photos = np.repeat(rng.normal(size=(200, 8)), 5, axis=0)
    captions, groups = photos + rng.normal(size=photos.shape) / 2, rng.integers(count, size=1000)
    plain = metrics.calibrate(photos, captions, metric="cka")
    grouped = metrics.calibrate(photos, captions, metric="cka", groups=groups)
    assert grouped.score == plain.score and grouped.chance < plain.chance + 0.12


@pytest.mark.slow
def test_groups_that_cut_across_the_repeats_still_remove_their_confound():
    found = []
    for rng in map(np.random.default_rng, range(20)):
        kind, photos, captions = rng.integers(4, size=100), *rng.normal(size=(2, 100, 8))
        groups = np.where(rng.random(500) < 0.8, kind.repeat(5), rng.integers(4, size=500))
        # Each side knows its own labels, and the two are linked through `groups` alone.
        a = (photos + 3 * np.eye(4, 8)[kind]).repeat(5, axis=0)
        b = captions.repeat(5, axis=0) + 3 * np.eye(4, 8)[groups] + rng.normal(size=(500, 8))
        with warnings.catch_warnings(action="ignore"):
            results = (metrics.calibrate(a, b, metric="cka", groups=x) for x in (None, groups))
            found.append([x.p_value <= 0.05 for x in results])
    plain, grouped = np.sum(found, axis=0)
    assert plain == 20 and grouped <= 3


def test_one_large_set_of_blank_rows_is_pointed_out():
    a, b = oracles.related(0, 500)
    a[40:100] = 0
    with pytest.warns(RuntimeWarning, match="60 rows, from row 40, repeat one sample"):
        metrics.calibrate(a, b, metric="cka", permutations=19)
    assert not repeats.caution(PHOTOS)


def test_photos_against_their_own_captions_are_alike():
    rng = np.random.default_rng(0)
    photos = clustered(rng, PHOTOS, 0)
    captions = photos + 0.7 * rng.normal(size=photos.shape)
    assert metrics.calibrate(photos, captions).p_value == 1 / 201
    assert metrics.interval(photos, captions) == metrics.interval(photos, captions, blocks=PHOTOS)


@pytest.mark.parametrize("classes", [2, 10, 60])
@pytest.mark.parametrize("metric", ["mutual_knn", "cka"])
def test_class_indicators_are_like_features_that_hold_the_classes(classes, metric):
    rng = np.random.default_rng(0)
    label = rng.permutation(ROWS) % classes
    indicators = np.eye(classes, 64)[label]
    assert metrics.calibrate(indicators, clustered(rng, label), metric=metric).p_value == 1 / 201


def test_labels_in_other_codes_are_no_repeats():
    rng = np.random.default_rng(0)
    label, other = rng.integers(40, size=ROWS), rng.integers(3, size=ROWS)
    one_hot = np.eye(40)[label]
    codes = (
        -metrics.preprocess(one_hot, "standardize"),
        np.hstack([one_hot, np.eye(3)[other]]),
        rng.normal(size=(10, 32))[label % 10],
        1.0 * (label[:, None] != label),
    )
    assert [repeats.find([x]) for x in codes] == [None] * 4
    assert same_sets(repeats.find([rng.integers(2, size=(40, 64))[label]]), label)


@pytest.mark.parametrize(("offset", "rounding"), [(0, 0), (0, 1e-4), (1e3, 0)])
@pytest.mark.parametrize("width", [4, 32])
def test_copies_are_found_in_any_order_and_through_rounding(offset, rounding, width):
    rng = np.random.default_rng(0)
    labels = rng.permutation(SPEAKERS)
    x = offset + clustered(rng, labels, rounding)[:, :width]
    assert same_sets(repeats.find([np.ones((ROWS, 3)), x]), labels)
    assert same_sets(repeats.find([sharded.divide_rows(x - offset)]), labels)


def test_different_samples_are_no_copies():
    rng = np.random.default_rng(0)
    along = rng.random((5000, 1))
    curve, with_outlier = np.sin(along * np.arange(1, 9)), rng.normal(size=(ROWS, 8))
    with_outlier[0] = 1e4
    assert [repeats.find([x]) for x in (along, curve, with_outlier)] == [None] * 3
    assert repeats.find([clustered(rng, PHOTOS, 0), clustered(rng, PHOTOS)]) is None


def test_repeats_join_blocks_unless_they_would_chain_them_all():
    speaker, sentence, twice = np.arange(ROWS) // 10, np.arange(ROWS) % 31, np.arange(ROWS)
    twice[-1] = 0
    assert repeats.as_blocks([sentence], None, speaker, None) is speaker
    assert same_sets(repeats.as_blocks([sentence, speaker], None, None, None), speaker)
    assert same_sets(repeats.as_blocks([twice], None, speaker, None), speaker % 29)
    assert repeats.as_blocks([speaker], speaker, None, None) is None


def test_a_comparison_keeps_repeats_together():
    rng = np.random.default_rng(0)
    a, b = (Representation("x", {"top": clustered(rng, PHOTOS, noise)}) for noise in (0, 0.7))
    row = Comparison(settings=Analysis(permutations=39)).headline(a, b).iloc[0]
    assert row["calibrated"] == 0 and row["chance"] > 0.3


@pytest.mark.parametrize("labels", [SPEAKERS, CLIPS], ids=["geometric", "all_different"])
@pytest.mark.parametrize("role", ["blocks", "exclude"])
def test_blocks_of_any_sizes_are_scored_on_every_row(labels, role):
    rng = np.random.default_rng(0)
    a, unrelated = walks(rng, labels), walks(rng, labels)
    b = a + 0.3 * rng.normal(size=a.shape)
    found, apart = (metrics.calibrate(a, x, **{role: labels}) for x in (b, unrelated))
    options = {"exclude": labels} if role == "exclude" else {}
    assert found.score == pytest.approx(float(metrics.mutual_knn(a, b, **options)))
    assert found.p_value == 1 / 201 and apart.calibrated == 0
    # What unrelated walks really score is the oracle for chance.
    assert found.chance == pytest.approx(apart.score, abs=0.06) and found.null.min() >= 0


def test_the_sizes_of_blocks_do_not_widen_an_interval():
    a, b = oracles.related(0, ROWS)  # whose rows are in truth independent
    plain, blocked = metrics.interval(a, b), metrics.interval(a, b, blocks=SPEAKERS)
    assert blocked.high - blocked.low == pytest.approx(plain.high - plain.low, rel=0.35)


def test_blocks_are_cut_only_where_few_could_swap():
    assert permutations.swappable_rows(ROWS, None, np.arange(ROWS) // 7, None) is None
    rows = permutations.swappable_rows(ROWS, None, CLIPS, None)
    assert np.bincount(CLIPS[rows]).tolist() == np.repeat([1, 5, 10, 15, 20], 5)[1:].tolist()
    assert (permutations.places_in(CLIPS)[rows] == permutations.places_in(CLIPS[rows])).all()


@pytest.mark.slow
def test_dissimilarities_take_unequal_blocks():
    a, b = oracles.related(0, ROWS)
    options = {"metric": "rsa", "blocks": CLIPS, "permutations": 19}
    given = metrics.calibrate(pdist(a, "correlation"), b, precomputed="a", **options)
    np.testing.assert_allclose(given.null, metrics.calibrate(a, b, **options).null, atol=1e-4)
