"""Maps against scikit-learn, SciPy and refits by brute force."""

import jax
import numpy as np
import pytest
import scipy.linalg
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score, top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import GroupKFold, KFold

from prh_jax import maps, metrics, probes
from prh_jax.maps import left_out, ridge, scoring

KINDS = ["ridge", "orthogonal"]
SHAPES = [(120, 10, 7), (60, 200, 9), (60, 8, 150), (50, 90, 120), (51, 40, 40), (41, 40, 5)]


def pair(n=120, width_a=10, width_b=7, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(n, 5))
    return [
        shared @ rng.normal(size=(5, width)) + noise * rng.normal(size=(n, width))
        for width in (width_a, width_b)
    ]


def default_penalties(a):
    return np.logspace(-6, 3, 10) * np.square(a - a.mean(axis=0)).sum() / min(a.shape)


@pytest.mark.oracle
@pytest.mark.parametrize("shape", SHAPES)
def test_every_fold_of_a_ridge_map_is_scikit_learns(shape):
    a, b = pair(*shape)
    result = maps.cross_validate(a, b, folds=3, seed=1)
    for fold, (train, test) in enumerate(KFold(3, shuffle=True, random_state=1).split(a)):
        peer = RidgeCV(default_penalties(a[train])).fit(a[train], b[train])
        predicted, mean = peer.predict(a[test]), b[train].mean(axis=0)
        assert result.penalty[fold] == pytest.approx(peer.alpha_)
        expected = r2_score(b[test], predicted, multioutput="variance_weighted")
        assert result.r2[fold] == pytest.approx(expected, abs=1e-8)
        cosines = cosine_similarity(predicted - mean, b[test] - mean)
        for k in (1, 5, 10):
            expected = top_k_accuracy_score(np.arange(len(test)), cosines, k=k)
            assert result.recall[k][fold] == pytest.approx(expected)
            assert result.chance[k][fold] == k / len(test) == k / result.gallery[fold]


@pytest.mark.oracle
@pytest.mark.parametrize("width", [4, 39, 100])
@pytest.mark.parametrize("sizes", [[1] * 40, [1, 2, 2, 3, 1, 3, 8, 20]])
def test_left_out_errors_are_those_of_fitting_again(width, sizes):
    x, y = pair(40, width, 3)
    rng = np.random.default_rng(1)
    groups, weights = rng.permutation(np.repeat(range(len(sizes)), sizes)), rng.uniform(0.2, 3, 40)
    penalties = np.array([1e-3, 1.0, 300.0])
    expected = np.zeros((3, 3))
    for row, penalty in zip(expected, penalties, strict=True):
        for out in groups == np.unique(groups)[:, None]:
            peer = Ridge(penalty).fit(x[~out], y[~out], weights[~out])
            row += weights[out] @ np.square(y[out] - peer.predict(x[out]))
    np.testing.assert_allclose(ridge.path(x, y, penalties, groups, weights).errors, expected, 1e-3)


@pytest.mark.slow
def test_a_large_map_scores_a_sample_of_whole_groups(monkeypatch):
    a, b = pair(3000, 300, 8, noise=4)
    exact = maps.fit(a, b)
    monkeypatch.setattr(left_out, "_PRODUCTS", 1)
    assert maps.fit(a, b).penalty == exact.penalty
    groups = np.arange(3000) % 600
    _, sizes = np.unique(groups[left_out.rows_to_score(groups, 1)], return_counts=True)
    assert sizes.tolist() == [5] * 103


@pytest.mark.oracle
def test_an_orthogonal_map_is_scipys():
    a, b = pair(80, 6, 6)
    centred = a - a.mean(axis=0)
    rotation, trace = scipy.linalg.orthogonal_procrustes(centred, b - b.mean(axis=0))
    expected = rotation * trace / np.square(centred).sum()
    np.testing.assert_allclose(maps.fit(a, b, "orthogonal").weights, expected, atol=1e-12)


@pytest.mark.parametrize(("n", "narrow", "wide"), [(60, 5, 12), (20, 5, 300)])
def test_an_orthogonal_map_embeds_and_projects(n, narrow, wide):
    rng = np.random.default_rng(0)
    a, embedding = rng.normal(size=(n, narrow)), np.linalg.qr(rng.normal(size=(wide, narrow)))[0]
    b = 7 * a @ embedding.T - 3
    for x, y in ((a, b), (b, a)):
        np.testing.assert_allclose(maps.fit(x[5:], y[5:], "orthogonal").transform(x[:5]), y[:5])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_more_features_than_rows_cost_nothing(kind):
    a, b = pair(60)
    rng = np.random.default_rng(1)
    wide = [x @ np.linalg.qr(rng.normal(size=(500, x.shape[1])))[0].T for x in (a, b)]
    options = {"penalties": np.logspace(-2, 4, 7)} if kind == "ridge" else {}
    narrow, result = (maps.cross_validate(*x, kind, **options) for x in ((a, b), wide))
    np.testing.assert_allclose(result.r2, narrow.r2, atol=1e-8)
    np.testing.assert_allclose(result.recall[1], narrow.recall[1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES[:2])
@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: (a + 1e8, b - 1e7),
        lambda a, b: ((a * 1e30).astype(np.float32), (b * 1e-30).astype(np.float32)),
        lambda a, b: ((a * 1e-30).astype(np.float32), (b * 1e30).astype(np.float32)),
    ],
)
def test_units_and_offsets_do_not_matter(kind, shape, change):
    a, b = pair(*shape)
    expected, result = (maps.cross_validate(*x, kind) for x in ((a, b), change(a, b)))
    np.testing.assert_allclose(result.r2, expected.r2, atol=1e-5)
    np.testing.assert_allclose(result.recall[5], expected.recall[5])


@pytest.mark.parametrize("scale", [1e4, 1e5])
def test_the_default_penalties_reach_below_a_massive_feature(scale):
    b = np.random.default_rng(0).normal(size=(300, 16))
    a = b * np.where(np.arange(16) == 5, scale, 1)
    assert maps.cross_validate(a, b).r2.mean() > 0.999
    assert metrics.linear_predictivity(a, b) > 0.999
    assert probes.RidgeProbe().fit(a[:200], b[:200, 0]).score(a[200:], b[200:, 0]) > 0.999


def test_a_massive_activation_does_not_hide_the_other_features():
    a, b = pair(300, 60)
    massive = np.c_[a, 3000 * np.random.default_rng(1).normal(size=300)].astype(np.float32)
    assert maps.cross_validate(massive, b).r2.mean() > maps.cross_validate(a, b).r2.mean() - 0.02


def test_groups_keep_copies_from_the_test_fold_and_from_the_choice_of_penalty():
    rng = np.random.default_rng(0)
    a, b = (np.repeat(rng.normal(size=(40, width)), 4, axis=0) for width in (50, 6))
    groups = np.repeat([f"photo {i}" for i in range(40)], 4)
    assert maps.cross_validate(a, b).r2.mean() > 0.8
    result = maps.cross_validate(a, b, groups=groups)
    assert -0.4 < result.r2.mean() < 0
    assert maps.fit(a, b, groups=groups).penalty > 1e5 * maps.fit(a, b).penalty
    train, _ = next(GroupKFold(5, shuffle=True, random_state=0).split(a, groups=groups))
    assert result.penalty[0] == maps.fit(a[train], b[train], groups=groups[train]).penalty


def test_the_test_fold_has_no_say_in_its_penalty():
    a, b = pair()
    _, test = next(KFold(5, shuffle=True, random_state=0).split(a))
    before = maps.cross_validate(a, b).penalty
    a[test], b[test] = 1e3 * a[test], -1e3 * b[test]
    after = maps.cross_validate(a, b).penalty
    assert after[0] == before[0] and (after[1:] != before[1:]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_constant_side_scores_chance(kind):
    a, b = pair()
    result = maps.cross_validate(np.full_like(a, 0.1), b, kind)
    assert (result.r2 <= 0).all()
    with pytest.warns(RuntimeWarning, match="b is constant") as caught:
        reverse = maps.cross_validate(a, np.full_like(b, 0.1), kind)
    assert np.isnan(reverse.r2).all() and caught[0].filename == __file__
    for k in (1, 5, 10):
        np.testing.assert_allclose([result.recall[k], reverse.recall[k]], k / 24)


def test_copies_in_the_gallery_share_the_credit(monkeypatch):
    monkeypatch.setattr(scoring, "_COSINES_AT_ONCE", 500)
    rows = np.tile(np.random.default_rng(0).normal(size=(9, 33)), (8, 1))
    np.testing.assert_allclose(
        scoring.Ranks.of(rows, rows).hits(), np.tile([1 / 8, 5 / 8, 1], (72, 1))
    )


def test_a_fitted_map_can_be_traced():
    a, b = pair()
    fitted = maps.fit(a, b)
    for traced in (jax.jit(fitted.transform)(a), jax.jit(maps.LinearMap.transform)(fitted, a)):
        np.testing.assert_allclose(traced, fitted.transform(a), atol=1e-4)
    gradient = jax.grad(lambda x: fitted.transform(x).sum())(a[:1])
    np.testing.assert_allclose(gradient[0], fitted.weights.sum(axis=1), atol=1e-5)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, jax.numpy.bfloat16])
def test_any_real_type_is_taken(dtype):
    a, b = pair()
    expected = maps.fit((a > 0).astype(float), b).weights
    np.testing.assert_allclose(maps.fit((a > 0).astype(dtype), b.tolist()).weights, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: maps.fit(a, b.T), "120 rows and b has 7.*transposed"),
        (lambda a, b: maps.fit(a, b[:, 0]), r"b has shape \(120,\)"),
        (lambda a, b: maps.fit(a * np.nan, b), "a holds NaN"),
        (lambda a, b: maps.fit(a.astype(str), b), "expected real numbers"),
        (lambda a, b: maps.fit(a, b, "rigid"), "'ridge' or 'orthogonal'"),
        (lambda a, b: maps.fit(a, b, penalties=[1, 0]), "positive"),
        (lambda a, b: maps.fit(a, b, "orthogonal", penalties=1), "has no penalty"),
        (lambda a, b: maps.fit(a, b).transform(b), "7 features, but the map was fitted on 10"),
        (lambda a, b: jax.jit(maps.fit)(a, b), "fit outside jax.jit"),
        (lambda a, b: maps.cross_validate(a, b, groups=a[:, 0] > 0), r"groups \(2\), not 5"),
        (lambda a, b: maps.cross_validate(a, b, groups=[1, 2]), "each of 120 rows"),
    ],
)
def test_a_mistake_gets_one_line(call, message):
    with pytest.raises(ValueError, match=message):
        call(*pair())
