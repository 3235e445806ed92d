"""`preprocess` and `residualize`, against scikit-learn and float64 NumPy."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler

from prh_jax import metrics

KINDS = ["center", "standardize", "whiten", "platonic"]


def features(n=300, d=12, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)) @ rng.normal(size=(d, d)) + rng.normal(size=d)


@pytest.mark.parametrize("scale", [1, 1e-20, 1e20])
def test_the_kinds_agree_with_their_definitions(scale):
    x = features() * np.logspace(0, 4, 12) + 1e3
    z = StandardScaler().fit_transform(x)
    np.testing.assert_allclose(metrics.preprocess(scale * x, "standardize"), z, atol=1e-5)
    whitened = z @ linalg.fractional_matrix_power(z.T @ z / len(z), -0.5)
    np.testing.assert_allclose(metrics.preprocess(scale * x, "whiten"), whitened, atol=1e-4)
    centred = metrics.preprocess(scale * x, "center")
    np.testing.assert_allclose(centred, scale * (x - x.mean(axis=0)), rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_layers_come_back_in_the_form_that_they_were_given(kind):
    x = features().reshape(300, 2, 6)
    before, stacked = x.copy(), metrics.preprocess(x, kind)
    named = metrics.preprocess({"low": x[:, 0], "top": x[:, 1]}, kind)
    listed = metrics.preprocess([x[:, 0], x[:, 1]], kind)
    assert (
        stacked.shape == x.shape and stacked.dtype == np.float32 and list(named) == ["low", "top"]
    )
    np.testing.assert_array_equal(named["top"], stacked[:, 1])
    np.testing.assert_array_equal(listed[0], stacked[:, 0])
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("kind", ["standardize", "whiten"])
def test_a_constant_unit_or_layer_becomes_zero(kind):
    x = np.hstack([features(), np.full((300, 1), 0.1)])
    assert not metrics.preprocess(x, kind)[:, -1].round(6).any()
    assert not metrics.preprocess(x[:, -1:], kind).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_whitening_does_not_blow_up_rounding(dtype):
    x = np.random.default_rng(0).normal(size=(300, 12))
    normed = (x - x.mean(axis=1, keepdims=True)).astype(dtype)  # of rank 11, as after a layer norm
    variances = np.linalg.eigvalsh(np.cov(metrics.preprocess(normed, "whiten").T, ddof=0))
    np.testing.assert_allclose(variances, [0] + [1] * 11, atol=1e-4)


def test_whitening_keeps_a_geometry_when_there_are_more_units_than_rows():
    x = np.random.default_rng(0).normal(size=(40, 100))
    with pytest.warns(RuntimeWarning, match="The leading 20 were kept"):
        whitened = metrics.preprocess(x, "whiten")
    u = np.linalg.svd(StandardScaler().fit_transform(x))[0][:, :20]
    np.testing.assert_allclose(whitened @ whitened.T / 40, u @ u.T, atol=1e-5)
    assert np.linalg.matrix_rank(metrics.preprocess(x, "whiten", dim=5), tol=1e-3) == 5


def test_platonic_shares_one_limit_between_layers():
    # Row r is r times 0, -1, ..., -21, so its 0.95 quantile is 19.95 r: 49.875 on average.
    x = -np.outer([1, 2, 3, 4], np.arange(22.0)).reshape(4, 2, 11)
    clamped = np.maximum(x, -49.875)
    expected = clamped / np.linalg.norm(clamped, axis=-1, keepdims=True)
    np.testing.assert_allclose(metrics.preprocess(x, "platonic"), expected, rtol=1e-6)


def test_platonic_clamps_unequal_layers_apart():
    x = np.outer([1, 2, 3, 4], np.arange(21.0))
    clamped = np.minimum(x, 19 * 2.5)
    expected = clamped / np.linalg.norm(clamped, axis=-1, keepdims=True)
    found = metrics.preprocess({"l": x, "m": 1000 * x[:, :5]}, "platonic")
    np.testing.assert_allclose(found["l"], expected, rtol=1e-6)


def test_residuals_are_those_of_a_regression_on_the_other_folds():
    rng = np.random.default_rng(0)
    confounds, fold = rng.normal(size=(300, 3)) * [1, 1e4, 1e-4] + 7, np.arange(300) % 5
    x = 20 * StandardScaler().fit_transform(confounds) @ rng.normal(size=(3, 12)) + features()
    expected = np.empty_like(x)
    for held_out in fold == np.arange(5)[:, None]:
        scaled = StandardScaler().fit_transform(confounds)
        fitted = LinearRegression().fit(scaled[~held_out], x[~held_out])
        expected[held_out] = x[held_out] - fitted.predict(scaled[held_out])
    np.testing.assert_allclose(metrics.residualize(x, confounds, blocks=fold), expected, atol=1e-4)


@pytest.mark.parametrize("columns", [1, 100, 240, 1000])
def test_unrelated_confounds_take_nothing_out_however_many_they_are(columns):
    x, confounds = features(), np.random.default_rng(1).normal(size=(300, columns))
    left = metrics.residualize(x, confounds)
    assert np.var(left - (x - x.mean(axis=0))) < 0.05 * x.var(axis=0).mean()


def test_classes_and_tables_are_confounds():
    rng = np.random.default_rng(0)
    kind, length = rng.integers(3, size=300), rng.normal(size=300)
    x = np.array([[0, 5], [9, -2], [1, 1]])[kind] + length[:, None]
    table = pd.DataFrame({"kind": np.array(["a", "b", "c"])[kind], "length": length, "same": 1})
    for given in (table, dict(table), table.assign(kind=pd.Categorical(kind))):
        assert np.abs(metrics.residualize({"top": x}, given)["top"]).max() < 1e-4
    assert np.abs(metrics.residualize(x, table["kind"]) - length[:, None]).mean() < 0.15
    assert metrics.residualize(x, np.ones(300)).std() == pytest.approx(x.std(axis=0).mean(), 0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.preprocess(features(), "zscore"), "not one of none, center"),
        (lambda: metrics.preprocess(features(), "center", dim=3), "for 'whiten'"),
        (lambda: metrics.preprocess(np.eye(50), "platonic"), "leaves only zeros"),
        (lambda: metrics.preprocess([[1, np.nan], [0, 1]], "center"), "holds NaN"),
        (lambda: metrics.residualize(features(), np.ones(299)), r"expected \(300,\)"),
        (lambda: metrics.residualize(features(), np.full(300, np.nan)), "confounds holds NaN"),
        (lambda: metrics.residualize(features(), np.arange(300).astype(str)), "too many"),
        (lambda: metrics.residualize(features(), np.ones(300), folds=1), "from 2 to 300"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("width", "is_misleading"), [(8, False), (256, True)])
def test_residuals_warn_where_their_fitting_errors_would_pass_for_alignment(width, is_misleading):
    rng = np.random.default_rng(0)
    kind = rng.integers(10, size=500)
    sides = [rng.normal(size=(10, width))[kind] + rng.normal(size=(500, width)) for _ in "ab"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        a, b = (metrics.residualize(x, kind.astype(str)) for x in sides)
    assert any("share the fit's errors" in str(x.message) for x in caught) == is_misleading
    found = metrics.calibrate(a, b, metric="unbiased_cka")
    assert (found.excess > 4 * found.null.std()) == is_misleading
