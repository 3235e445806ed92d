"""`interval` and `difference`. tests/real_size/test_best_pair.py simulates their error rates."""

import numpy as np
import pytest
from scipy import stats

from prh_jax import metrics
from prh_jax.metrics import intervals, pairs
from prh_jax.metrics.intervals import best_pair
from prh_jax.metrics.intervals.pair_terms import Totals

ROWS = 256


def views(*noises, seed=0):
    rng = np.random.default_rng(seed)
    world = rng.normal(size=(ROWS, 6))
    return [(world + noise * rng.normal(size=world.shape)).astype(np.float32) for noise in noises]


def mean_of(values):
    """The contest of a plain mean, whose interval and paired test SciPy knows."""
    zeros = np.zeros(len(values))
    spread = Totals(values / len(values), zeros, zeros, zeros[:, None], len(values), 0)
    return best_pair.Contest(values.mean(), (0, 0), [spread], np.zeros(1))


def test_the_test_of_two_plain_means_is_students_paired_one():
    rng = np.random.default_rng(0)
    a = rng.normal(size=4000)
    b = a + 0.004 + 0.1 * rng.normal(size=4000)
    expected = stats.ttest_rel(a, b)
    low, high, p_value = best_pair.contrast(mean_of(a), mean_of(b))
    np.testing.assert_allclose([low, high], expected.confidence_interval(), atol=1e-5)
    assert p_value == pytest.approx(expected.pvalue, rel=0.01)


def test_the_lower_bound_of_independent_tied_means_is_sidaks():
    values = np.random.default_rng(0).normal(size=(10, 4000))
    spreads = [mean_of(each).spreads[0] for each in values]
    low, _ = best_pair.bounds(best_pair.Contest(0.0, (0, 0), spreads, np.zeros(10)))
    assert -low * 4000**0.5 == pytest.approx(stats.norm.ppf(0.96 ** (1 / 10)), abs=0.08)


@pytest.mark.parametrize("metric", ["mutual_knn", "cka"])
def test_an_interval_is_about_the_metrics_own_score(metric):
    a, b = views(0.5, 0.5)
    usual, wide = (metrics.interval(a, b, metric, level) for level in (0.95, 0.999))
    assert usual.score == pytest.approx(float(getattr(metrics, metric)(a, b)), abs=1e-6)
    assert wide.low < usual.low < usual.score < usual.high < wide.high


def test_tied_layers_lower_the_bound_and_far_worse_ones_do_not():
    a, *tied = views(*[0.5] * 9)
    found = metrics.interval({"only": a}, dict(enumerate(tied)), "cka")
    best = tied[found.best_names[1]]
    alone = metrics.interval(a, best, "cka")
    assert found.best_names[0] == "only" and found.score == pytest.approx(alone.score)
    assert found.low < alone.low - 0.002 and found.high == pytest.approx(alone.high)
    padded = metrics.interval(a, np.stack([*views(*[5] * 7), best], axis=1), "cka")
    assert padded.low == pytest.approx(alone.low)


def test_a_difference_is_paired_and_changes_sign_with_its_sides():
    x, a = views(0.5, 0.5)
    b = x + 1.03 * (a - x)
    found, swapped = (metrics.difference(x, *pair, "cka") for pair in ((a, b), (b, a)))
    assert metrics.interval(x, a, "cka").low < metrics.interval(x, b, "cka").score
    assert 0 < found.low < found.difference < found.high and found.p_value < 1e-6
    assert (swapped.low, swapped.high) == pytest.approx((-found.high, -found.low))
    assert swapped.p_value == pytest.approx(found.p_value)


@pytest.mark.parametrize("metric", ["mutual_knn", "cka"])
def test_a_model_does_not_differ_from_itself(metric):
    x, *layers = views(0.5, 0.5, 0.5)
    found = metrics.difference(x, layers, layers, metric)
    assert (found.difference, found.p_value) == (0, 1) and found.low <= 0 <= found.high


def test_copies_of_a_row_in_a_block_add_no_certainty():
    a, b = views(0.5, 0.5)
    copies = np.arange(ROWS) % 32
    once = metrics.interval(a[:32], b[:32], "cka")
    blocked = metrics.interval(a[copies], b[copies], "cka", blocks=[f"clip {i}" for i in copies])
    assert (blocked.low, blocked.high) == pytest.approx((once.low, once.high), abs=1e-5)


def test_a_plain_function_has_an_interval_and_a_difference():
    def correlation(a, b, column=0):
        return np.corrcoef(a[:, column], b[:, column])[0, 1]

    x, a, b = views(0, 1, 3)
    found = metrics.interval(x, a, correlation, column=1)
    expected = stats.pearsonr(x[:, 1], a[:, 1]).confidence_interval()
    np.testing.assert_allclose([found.low, found.high], expected, atol=0.04)
    assert metrics.difference(x, [a, b], b, correlation).low > 0


@pytest.mark.parametrize("metric", ["mutual_knn", lambda a, b: np.corrcoef(a.T[0], b.T[0])[0, 1]])
def test_a_contest_comes_back_whole_from_its_bytes(metric):
    a, *layers = views(*[0.5] * 4)
    found = pairs.score([(a, layers)], pairs.Protocol(metric, {}, permutations=19)).of_score
    assert len(found.spreads) > 1
    assert best_pair.bounds(best_pair.Contest.from_bytes(found.to_bytes())) == best_pair.bounds(
        found
    )


def test_a_constant_layer_gives_no_number():
    x, a = views(0.5, 0.5)
    with pytest.warns(RuntimeWarning, match="constant"):
        assert np.isnan(metrics.difference(x, a, np.ones_like(a), "cka").p_value)
        assert metrics.interval(x, [np.ones_like(a), a], "cka").best_names == (0, 1)


def test_bad_input_is_named():
    x, a = views(0.5, 0.5)
    with pytest.raises(ValueError, match="level=95 is impossible"):
        metrics.interval(x, a, level=95)
    with pytest.raises(ValueError, match="x has 256 rows and b has 255"):
        metrics.difference(x, a, a[1:], "cka")
    with pytest.raises(ValueError, match="needs 10 rows or blocks"):
        metrics.interval(x, a, "cka", blocks=np.arange(ROWS) % 4)


@pytest.mark.parametrize("metric", ["cka", "mutual_knn"])
def test_memory_mapped_layers_do_not_take_each_others_spreads(metric):
    a, *layers = views(0.1, 0.1, 0.5, 1, 2)
    shared = {}
    found = [intervals.spreads(a, x.view(np.memmap), metric, shared=shared) for x in layers]
    for (spread,), x in zip(found, layers, strict=True):
        assert spread.variance() == intervals.spreads(a, x, metric)[0].variance()


def test_cka_of_many_rows_has_the_spread_that_float64_products_give(monkeypatch):
    a, b = views(0.5, 1)
    a[:, 2] += 1000
    expected = intervals.spreads(a, b, "cka")[0].variance().estimate
    monkeypatch.setattr(intervals.kernel_terms, "_BATCH_ENTRIES", 64 * ROWS)
    found = intervals.spreads(1e20 * a.astype(float), b, "cka")[0].variance().estimate
    assert found == pytest.approx(expected, rel=1e-4)
