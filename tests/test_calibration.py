import numpy as np
import oracles
import pytest
from tiers import slow_but

from prh_jax import metrics
from prh_jax.metrics import calibration, grid, permutations
from prh_jax.settings.known_metrics import BUILT_IN

# Of 200 tests at the 5% level, a binomial count falls in this range 99.7% of the time.
ABOUT_ALPHA = range(3, 21)


def rejections(draw, trials=200, **options):
    rng = np.random.default_rng(0)
    results = (
        metrics.calibrate(draw(rng), draw(rng), permutations=99, seed=seed, **options)
        for seed in range(trials)
    )
    return sum(result.p_value <= 0.05 for result in results)


@pytest.mark.simulation
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("metric", ["mutual_knn", "cka"])
def test_noise_is_rejected_at_alpha(metric, layers):
    count = rejections(lambda rng: list(rng.normal(size=(layers, 200, 12))), metric=metric)
    assert count in ABOUT_ALPHA


@pytest.mark.slow
def test_groups_remove_a_shared_label():
    group = np.arange(200) % 4

    def draw(rng):
        return 3 * rng.normal(size=(4, 12))[group] + rng.normal(size=(200, 12))

    assert rejections(draw, trials=20) == 20
    assert rejections(draw, groups=group) in ABOUT_ALPHA


@pytest.mark.slow
def test_blocks_are_the_null_for_random_walks():
    clip = np.arange(200) // 10

    def draw(rng):
        steps = rng.normal(size=(20, 10, 12))
        return (3 * rng.normal(size=(20, 1, 12)) + steps.cumsum(axis=1)).reshape(200, 12)

    assert rejections(draw, trials=20) == 20
    assert rejections(draw, blocks=clip) in ABOUT_ALPHA


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["rbf_cka", "rsa", "information_imbalance"])
@pytest.mark.parametrize("n", [6, 7])
def test_a_folded_kernel_counts_each_pair_once(metric, n):
    a, b = oracles.related(0, n)
    orders = permutations.draw(n, 3, None, None, 0)
    relabelled = grid.permuted_grids(a, b, metric, orders)
    recomputed = [metrics.layer_grid([a], [b[order]], metric=metric) for order in orders]
    np.testing.assert_allclose(relabelled, recomputed, atol=2e-5)


@pytest.mark.parametrize("metric", slow_but(BUILT_IN, "mutual_knn", "cka", "svcca"))
def test_relabelling_equals_recomputing(metric):
    a, b = oracles.related(0)
    orders = permutations.draw(200, 2, None, None, 0)
    relabelled = grid.permuted_grids(a, b, metric, orders)
    recomputed = [metrics.layer_grid([a], [b[order]], metric=metric) for order in orders]
    np.testing.assert_allclose(relabelled, recomputed, atol=2e-5)


def test_permutations_keep_groups_and_the_order_inside_blocks():
    block, place = np.arange(24) % 8, np.arange(24) // 8
    orders = permutations.draw(24, 50, block % 2, block, 0)
    assert (np.sort(orders) == np.arange(24)).all()
    assert (place[orders] == place).all()
    assert (block[orders] % 2 == block % 2).all()
    assert (np.ptp(block[orders].reshape(-1, 3, 8), axis=1) == 0).all()
    assert set(orders[:, 0]) == {0, 2, 4, 6}


def test_the_statistics_by_hand():
    scores = np.array([0.6, *np.arange(39) / 100]).reshape(-1, 1, 1)
    result = calibration.summarise(scores, alpha=0.05)
    assert (result.threshold, result.p_value) == (0.37, 1 / 40)
    assert result.chance == pytest.approx(0.19)
    assert result.calibrated == pytest.approx(0.23 / 0.63)


def test_a_real_alignment_does_not_raise_chance():
    scores = np.random.default_rng(0).normal(size=(40, 3, 3)) / 100
    scores[0, 1, 2] = 0.9
    result = calibration.summarise(scores, alpha=0.05)
    assert result.chance == pytest.approx(scores[1:].max(axis=(1, 2)).mean(), abs=2e-3)


def test_the_maximum_skips_undefined_and_immovable_pairs():
    a, b = oracles.related(1)
    group = np.arange(200) % 4
    label = np.eye(12)[group]
    with pytest.warns(RuntimeWarning, match=r"a\[0\] is constant"):
        result = metrics.calibrate([a * 0, label, a], [label, b], metric="cka", groups=group)
    assert result.best_pair == (2, 1)
    assert result.score == pytest.approx(oracles.cka(a, b), abs=1e-5)
    assert result.p_value == 1 / 201

    immovable = metrics.calibrate(label, label, metric="cka", groups=group)
    assert (immovable.p_value, immovable.calibrated) == (1, 0)
    with pytest.warns(RuntimeWarning, match="constant"):
        undefined = metrics.calibrate(a * 0, b, metric="cka")
    assert np.isnan(undefined.p_value) and undefined.best_pair is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"permutations": 18}, "use 19"),
        ({"groups": np.arange(200)}, "nothing to permute"),
        ({"groups": np.arange(200) % 2, "blocks": np.arange(200) // 10}, "spans"),
        ({"groups": [0, 1]}, "one label a row"),
        ({"metric": "ckaa"}, "not one of"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        metrics.calibrate(*oracles.related(0), **options)


def test_excluded_labels_do_not_lower_the_null():
    exclude = np.arange(200) % 3
    with pytest.warns(RuntimeWarning, match="pass the labels as `groups` too"):
        assert rejections(lambda rng: rng.normal(size=(200, 12)), trials=30, exclude=exclude) <= 5


def test_too_few_blocks_to_reach_significance_warn():
    a, _ = oracles.related(0)
    with pytest.warns(RuntimeWarning, match="only 24 ways"):
        metrics.calibrate(a, a, blocks=np.arange(200) // 50)


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize(("layers_a", "layers_b"), [(1, 1), (3, 2)])
def test_a_null_of_stored_kernels_over_several_blocks(layers_a, layers_b):
    rng, n = np.random.default_rng(0), 701
    # Few distinct values make the rounding of a long sum add up.
    label = np.eye(3)[rng.integers(3, size=n)] @ rng.normal(size=(3, 2 * n))
    layers = [label + i * rng.normal(size=label.shape) for i in range(3)]
    a, b, orders = layers[:layers_a], layers[:layers_b], permutations.draw(n, 2, None, None, 0)
    expected = [[[oracles.cka(x, y[order]) for y in b] for x in a] for order in orders]
    found = grid.permuted_grids(a, b, "cka", orders)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def walks(rng, clip):
    """A random walk for each label, wherever its rows are."""
    steps = rng.normal(size=(len(clip), 12))
    starts = 3 * rng.normal(size=(clip.max() + 1, 12))
    return starts[clip] + np.tril(clip[:, None] == clip) @ steps


CLIPS = {
    "equal": np.arange(200) // 10,
    "unequal": np.repeat(np.arange(24), [6, 8, 11] * 8),
    "interleaved": np.arange(200) % 20,
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", CLIPS)
def test_exclude_alone_moves_whole_clips(layout):
    clip = CLIPS[layout]
    assert rejections(lambda rng: walks(rng, clip), exclude=clip) in ABOUT_ALPHA
    a = walks(np.random.default_rng(0), clip)
    aligned = metrics.calibrate(a, a + np.random.default_rng(1).normal(size=a.shape), exclude=clip)
    assert aligned.p_value == 1 / 201


def test_exclude_alone_is_the_null_of_blocks():
    clip = CLIPS["equal"]
    np.testing.assert_array_equal(
        permutations.draw(200, 5, None, None, 0, exclude=clip),
        permutations.draw(200, 5, None, clip, 0),
    )


def test_an_excluded_label_takes_its_blocks_with_it():
    clip, video = np.arange(120) // 5, np.arange(120) // 15
    orders = permutations.draw(120, 30, None, clip, 0, exclude=video)
    assert (orders % 15 == np.arange(120) % 15).all()
    assert (np.ptp(video[orders].reshape(-1, 8, 15), axis=2) == 0).all()
    assert len(set(video[orders[:, 0]])) > 4


def test_groups_within_excluded_labels_are_shuffled_in_place():
    subject = np.arange(60) // 20
    orders = permutations.draw(60, 5, subject, None, 0, exclude=subject)
    assert (subject[orders] == subject).all() and (orders[1:] != np.arange(60)).mean() > 0.8


def test_too_few_excluded_labels_to_swap_say_so():
    few = np.repeat(range(5), range(1, 6))
    with pytest.warns(RuntimeWarning, match="shuffled within each label"):
        assert (few[permutations.draw(15, 5, None, None, 0, exclude=few)] == few).all()
