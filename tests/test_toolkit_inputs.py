"""What the metrics and the probes say of input that they cannot take."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracles
import pandas as pd
import pytest
from scipy import sparse

from prh_jax import divide_rows, maps, metrics, probes
from prh_jax.settings.known_metrics import BUILT_IN

A, B = oracles.related(0)
LABELS = A[:, 0] > 0
TEXT = [f"subject {row % 10}" for row in range(199)]


@pytest.mark.parametrize(
    "groups",
    [
        [*TEXT, None],
        [*TEXT, float("nan")],
        pd.Series([*TEXT, None]),
        pd.Series([*TEXT, None], dtype="string"),
        pd.Categorical([*TEXT, None]),
        np.r_[np.arange(199) % 10, np.nan],
    ],
)
def test_a_missing_group_is_named_by_its_row(groups):
    for name, call in (
        ("groups", lambda: probes.cross_validate(A, LABELS, groups=groups)),
        ("groups", lambda: metrics.calibrate(A, B, groups=groups)),
        ("exclude", lambda: metrics.mutual_knn(A, B, exclude=groups)),
    ):
        with pytest.raises(ValueError, match=f"{name} has a missing value at row 199"):
            call()


def masked(x):
    x = np.ma.masked_array(x, copy=True)
    x[17] = np.ma.masked
    return x


@pytest.mark.parametrize("form", [masked, lambda x: list(masked(x))])
def test_masked_features_are_not_data(form):
    pairs = [getattr(metrics, name) for name in BUILT_IN if hasattr(metrics, name)]
    pairs += [metrics.calibrate, metrics.interval, metrics.layer_grid, maps.fit]
    pairs += [maps.cross_validate, metrics.RunningCKA().update, probes.RidgeProbe().fit]
    calls = [lambda x, pair=pair: pair(x, B) for pair in pairs]
    calls += [lambda x, pair=pair: pair(B, x) for pair in pairs]
    calls += [
        lambda x: metrics.layer_grid({"top": x}, [B]),
        lambda x: metrics.layer_grid([B], [B, x]),
        lambda x: metrics.difference(B, B, x),
        lambda x: metrics.nearest_neighbors(x),
        lambda x: metrics.tied_share(x),
        lambda x: metrics.preprocess(x, "whiten"),
        lambda x: metrics.residualize(x, B),
        lambda x: metrics.residualize(B, x),
        lambda x: probes.cross_validate(x, LABELS),
        lambda x: probes.fit_linear_svm(x, LABELS),
        lambda x: probes.SVMProbe().fit(x, LABELS),
        lambda x: probes.RidgeProbe().fit(A, B).predict(x),
        lambda x: probes.RidgeProbe().fit(B, A).score(B, x),
        lambda x: maps.fit(A, B).transform(x),
        divide_rows,
    ]
    for call in calls:
        with pytest.raises(ValueError, match="has a missing value at row 17, which is masked"):
            call(form(A))


def test_masked_labels_are_not_data():
    for call in (
        lambda y: probes.cross_validate(A, y),
        lambda y: probes.cross_validate(A, LABELS, groups=y),
        lambda y: probes.SVMProbe().fit(A, y),
        lambda y: probes.RidgeProbe().fit(A, B, sample_weight=y),
        lambda y: maps.cross_validate(A, B, groups=y),
        lambda y: metrics.calibrate(A, B, blocks=y),
        lambda y: metrics.mutual_knn(A, B, exclude=y),
    ):
        with pytest.raises(ValueError, match="has a missing value at row 17, which is masked"):
            call(masked(np.arange(200) % 10))


def test_an_array_with_nothing_masked_is_data():
    assert metrics.cka(np.ma.masked_invalid(A), B) == pytest.approx(oracles.cka(A, B), abs=1e-5)


def test_pandas_na_is_not_data():
    table = pd.DataFrame(A).convert_dtypes()
    assert metrics.cka(table, B) == pytest.approx(oracles.cka(A, B), abs=1e-5)
    table.iloc[17, 1] = pd.NA
    for call in (metrics.cka, metrics.mutual_knn, maps.fit, probes.RidgeProbe().fit):
        with pytest.raises(ValueError, match="NaN"):
            call(table, B)


def test_groups_of_mixed_types():
    with pytest.raises(ValueError, match="groups holds labels of type int and str"):
        probes.cross_validate(A, LABELS, groups=pd.Series([*TEXT, 3]))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array])
def test_a_sparse_matrix_is_called_one(kind):
    for call in (
        lambda x: metrics.cka(x, B),
        lambda x: metrics.layer_grid([x], [B]),
        lambda x: metrics.calibrate(B, x),
        lambda x: probes.cross_validate(x, LABELS),
        lambda x: probes.fit_linear_svm(x, LABELS),
    ):
        with pytest.raises(ValueError, match=r"is a sparse matrix.*\.toarray\(\)"):
            call(kind(A))


def test_a_sparse_tensor_is_called_one():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match=r"a is a sparse matrix.*\.to_dense\(\)"):
        metrics.cka(torch.tensor(A).to_sparse(), B)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_float8_scores_as_its_values_do(dtype, array):
    narrow = A.astype(dtype)
    same = narrow.astype(np.float32)
    for function in (metrics.cka, metrics.mutual_knn, metrics.rsa, metrics.svcca):
        assert function(array(narrow), B) == pytest.approx(float(function(same, B)), abs=1e-6)
    ours, expected = (probes.cross_validate(x, LABELS).accuracy for x in (array(narrow), same))
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(("value", "words"), [(0, "all zero"), (3, "the same in every column")])
def test_rsa_names_a_row_without_a_correlation(value, words):
    flat = np.where(np.arange(200)[:, None] == 17, value, B)
    with pytest.warns(RuntimeWarning, match=f"b has row 17 {words}") as caught:
        assert np.isnan(metrics.rsa(A, flat))
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match=rf"b\['last'\] has row 17 {words}"):
        metrics.layer_grid([A], {"first": B, "last": flat}, metric="rsa")


def test_an_unknown_option_names_the_function_and_its_options():
    with pytest.raises(TypeError, match="mutual_knn has no option 'topk'; its options are k, sim"):
        metrics.mutual_knn(A, B, topk=5)
    with pytest.raises(TypeError, match="procrustes has no option 'k'; it takes none"):
        metrics.calibrate(A, B, metric="procrustes", k=5)
    with pytest.raises(TypeError, match="cross_validate has no option 'cv'; its options are folds"):
        probes.cross_validate(A, LABELS, cv=5)
    for name in BUILT_IN:
        with pytest.raises(TypeError, match=f"^{name} has no option 'topk'"):
            metrics.layer_grid([A], [B], metric=name, topk=5)
        if hasattr(metrics, name):
            with pytest.raises(TypeError, match=f"^{name} has no option 'topk'"):
                getattr(metrics, name)(A, B, topk=5)


def test_a_frame_may_mix_booleans_with_numbers():
    a, b = np.random.default_rng(0).normal(size=(2, 50, 2))
    frame = pd.DataFrame({"size": a[:, 0], "is_red": a[:, 1] > 0})
    assert metrics.cka(frame, b) == metrics.cka(np.c_[a[:, 0], a[:, 1] > 0], b)


def test_an_svm_predicts_from_bfloat16():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(50, 2)), jnp.bfloat16)
    y = np.asarray(x[:, 0] > 0)
    probe = probes.SVMProbe().fit(x, y)
    np.testing.assert_array_equal(probe.predict(x), probe.predict(np.asarray(x, np.float32)))
