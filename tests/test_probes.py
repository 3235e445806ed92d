"""The linear SVM against scikit-learn, SciPy and float64 NumPy."""

import dataclasses
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from scipy.optimize import nnls
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from prh_jax.models.transformer import Transformer
from prh_jax.probes import cross_validate, fit_linear_svm
from prh_jax.studies.game_models.data import split
from prh_jax.studies.game_rules import tictactoe

# Tests keep to a few shapes, because compiling takes far longer than solving.
RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 12)).astype(np.float32)
SCORES = (X @ RNG.normal(size=(12, 6))).reshape(240, 2, 3)
LABELS = (SCORES + 2 * RNG.normal(size=SCORES.shape)).argmax(-1)
SEPARABLE = np.where(SCORES[..., 0] > 0, 2, 0)


def signs(labels):
    return np.where(labels.T[:, None] == np.arange(3)[:, None], 1.0, -1.0).reshape(-1, len(labels))


def design(x):
    return np.c_[np.float32(x), np.ones(len(x))]


def coefficients(svm):
    weights = np.concatenate([svm.weights, svm.bias[..., None]], axis=-1, dtype=np.float64)
    return weights.reshape(-1, weights.shape[-1])


def objective(weights, x, labels, c=1.0, power=2):
    slack = np.maximum(1 - signs(labels) * (weights @ design(x).T), 0)
    return (weights**2).sum(1) / 2 + c * (slack**power).sum(1)


def exact_minimum(x, labels, c=1.0):
    """The squared hinge's dual is a non-negative least-squares problem."""
    minima = []
    for y in signs(labels):
        matrix = np.r_[design(x).T * y, np.eye(len(y)) / np.sqrt(2 * c)]
        target = np.r_[np.zeros(x.shape[1] + 1), np.full(len(y), np.sqrt(2 * c))]
        alpha = nnls(matrix, target, maxiter=100 * len(y))[0]
        minima.append(alpha.sum() - np.sum((matrix @ alpha) ** 2) / 2)
    return np.array(minima)


def liblinear(x, labels, **options):
    models = [LinearSVC(random_state=0, **options).fit(x, column) for column in labels.T]
    return np.concatenate([np.c_[m.coef_, m.intercept_] for m in models]), models


@pytest.mark.parametrize("c", [0.01, 1.0, 100.0])
def test_matches_linear_svc(c):
    svm = fit_linear_svm(X, LABELS, c=c)
    weights, models = liblinear(X, LABELS, C=c, dual=False, tol=1e-8)
    assert svm.weights.shape == (2, 3, 12) and svm.bias.shape == svm.converged.shape == (2, 3)
    assert svm.converged.all()
    ours, theirs = objective(coefficients(svm), X, LABELS, c), objective(weights, X, LABELS, c)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert np.mean(svm.predict(X) == np.stack([m.predict(X) for m in models], 1)) >= 0.995


@pytest.mark.parametrize("c", [0.1, 1.0])
def test_plain_hinge_matches_linear_svc(c):
    svm = fit_linear_svm(X, LABELS, c=c, loss="hinge")
    weights, _ = liblinear(X, LABELS, C=c, loss="hinge", tol=1e-6, max_iter=10**6)
    assert svm.converged.all()
    ours, theirs = (objective(w, X, LABELS, c, power=1) for w in (coefficients(svm), weights))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_matches_linear_svc_on_transformer_activations():
    games = split(tictactoe.WORLD.all_games(), 0.01, 0)[0][:2240]
    tokens, labels = (
        tictactoe.TEXT.encode(games),
        tictactoe.WORLD.states(games).reshape(-1, 9, 9)[:, -1, [0, 4]],
    )
    model = Transformer(vocabulary=10, context=37, width=64, layers=1, heads=1)
    forward = jax.jit(lambda key: model.init_with_output(key, tokens)[0][1]["final_ln"].mean(1))
    x = np.asarray(forward(jax.random.key(0)))
    x = StandardScaler().fit(x[:192]).transform(x)
    svm = fit_linear_svm(x[:192], labels[:192])
    weights, models = liblinear(x[:192], labels[:192], dual=False)
    assert svm.converged.all()
    ours, theirs = (objective(w, x[:192], labels[:192]) for w in (coefficients(svm), weights))
    assert np.all(ours <= theirs * 1.001)
    accuracy = np.mean(np.asarray(svm.predict(x[192:])) == labels[192:], axis=0)
    expected = [m.score(x[192:], y) for m, y in zip(models, labels[192:].T, strict=True)]
    np.testing.assert_allclose(accuracy, expected, atol=0.005)


AWKWARD = {
    "large": (X * 1e3, LABELS),
    "small": (X * 1e-6, LABELS),
    "unscaled columns": (X * np.logspace(-3, 3, 12), LABELS),
    "offset": (X + 1e3, LABELS),
    "rank deficient": (100 * np.tile(X[:, :4], 3), LABELS),
    "constant columns": (np.where(np.arange(12) % 2, X, 7), LABELS),
    "zeros": (0 * X, LABELS),
    "separable": (X, SEPARABLE),
    "hard margin": (X * 1e3, SEPARABLE),
    "wide": (X.reshape(20, -1), LABELS[:20]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_input_reaches_the_minimum(name):
    x, labels = AWKWARD[name]
    svm = fit_linear_svm(x, labels, num_classes=3)
    assert svm.converged.all()
    ours = objective(coefficients(svm), x, labels)
    np.testing.assert_allclose(ours, exact_minimum(x, labels), rtol=1e-3)


@pytest.mark.parametrize("max_iterations", [1, 3, 10])
def test_gap_bounds_the_true_excess_when_stopped_early(max_iterations):
    svm = fit_linear_svm(30 * X, SEPARABLE, max_iterations=max_iterations)
    excess = objective(coefficients(svm), 30 * X, SEPARABLE) / exact_minimum(30 * X, SEPARABLE) - 1
    assert excess.max() > 0.01
    assert np.all(excess <= np.ravel(svm.gap) + 1e-5)
    assert not np.ravel(svm.converged)[excess > 1e-3].any()


def test_absent_class_is_never_predicted():
    svm = fit_linear_svm(X, SEPARABLE)
    favoured = dataclasses.replace(svm, bias=np.float32([0, 1e3, 0]) + svm.bias)
    assert set(np.unique(favoured.predict(X))) == {0, 2}
    np.testing.assert_array_equal(fit_linear_svm(X, 0 * LABELS + 2).predict(1e3 * X), 2)


def test_one_target_has_the_closed_form():
    # Symmetry gives b = 0, and ½w² + 2(1 - w)² is least at w = 0.8.
    svm = fit_linear_svm([[-1.0], [1.0]], [0, 1])
    np.testing.assert_allclose(svm.weights, [[[-0.8], [0.8]]], rtol=1e-5)
    np.testing.assert_allclose(svm.bias, [[0, 0]], atol=1e-6)
    assert svm.predict([[3.0], [-3.0]]).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.int8])
def test_any_real_dtype(dtype):
    x = np.round(8 * X)
    svm = fit_linear_svm(x.astype(dtype), LABELS.astype(dtype))
    np.testing.assert_array_equal(svm.weights, fit_linear_svm(jax.device_put(x), LABELS).weights)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = np.round(8 * X)
    tensor = torch.tensor(x, dtype=torch.bfloat16, requires_grad=True)
    svm = fit_linear_svm(tensor, torch.tensor(LABELS))
    np.testing.assert_array_equal(svm.weights, fit_linear_svm(x, LABELS).weights)


@jax.jit
def traced_fit(x, labels):
    return fit_linear_svm(x, labels, num_classes=3)


def test_under_jit():
    for x, labels in [(X, LABELS), AWKWARD["hard margin"]]:
        svm = traced_fit(x, labels)
        assert svm.converged.all()
        ours = objective(coefficients(svm), x, labels)
        np.testing.assert_allclose(ours, exact_minimum(x, labels), rtol=1e-3)


def test_invalid_traced_input_gives_nan():
    svm = traced_fit(np.where(X > 3, np.inf, X), LABELS)
    assert np.isnan(svm.weights).all() and not svm.converged.any()
    svm = traced_fit(X, LABELS + [0, 1])
    assert svm.converged.tolist() == [[True] * 3, [False] * 3]
    assert np.isnan(svm.weights[1]).all()


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowers_with_full_precision_products(platform):
    weights = jax.jit(lambda x, labels: traced_fit(x, labels).weights)
    module = jax.export.export(weights, platforms=[platform])(X, LABELS).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": LABELS[1:]}, "240 rows and labels has 239"),
        ({"x": X[:, 0]}, "matrix"),
        ({"x": np.where(X > 3, np.nan, X)}, "finite"),
        ({"x": np.float64(X) * 1e300}, "finite"),
        ({"x": X * 1j}, "real"),
        ({"labels": LABELS - 1}, "negative"),
        ({"labels": LABELS / 2}, "whole numbers"),
        ({"labels": LABELS.astype(str)}, "integers"),
        ({"num_classes": 2}, "out of range"),
        ({"c": 0}, "c must be positive"),
        ({"loss": "logistic"}, "loss must be"),
    ],
)
@pytest.mark.parametrize("function", [fit_linear_svm, cross_validate])
def test_refuses_bad_input(function, changes, message):
    with pytest.raises(ValueError, match=message):
        function(**{"x": X, "labels": LABELS, **changes})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2"),
        ({"folds": 241}, r"rows \(240\)"),
        ({"groups": np.arange(240) % 4}, r"groups \(4\)"),
        ({"groups": np.arange(239)}, "each of 240 rows"),
    ],
)
def test_refuses_impossible_folds(options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(X, LABELS, **options)


# Unequal groups, so that training folds need padding.
GROUPS = np.repeat(list("abcde"), [30, 40, 50, 55, 65])


@pytest.mark.oracle
@pytest.mark.parametrize("groups", [None, GROUPS])
def test_cross_validation_matches_a_scikit_learn_pipeline(groups):
    # Group "e" is far from the rest, so statistics that leaked from it would change the fit.
    x = (X + 5 * (GROUPS == "e")[:, None]) * np.logspace(-4, 4, 12) + 10
    # Both sides solve tightly, so that every prediction can be compared.
    result = cross_validate(x, LABELS, groups=groups, c=0.01, seed=3, tolerance=1e-6)
    folds = (KFold if groups is None else GroupKFold)(5, shuffle=True, random_state=3)
    probe = make_pipeline(StandardScaler(), LinearSVC(C=0.01, dual=False, tol=1e-8))
    for ours, model in [(result.accuracy, probe), (result.majority, DummyClassifier())]:
        theirs = [cross_val_score(model, x, y, groups=groups, cv=folds) for y in LABELS.T]
        np.testing.assert_allclose(ours, np.transpose(theirs))
    assert result.converged.shape == (5, 2, 3) and result.converged.all()


def test_rounding_is_not_amplified_into_a_feature():
    x = np.float32(0.3) + np.spacing(np.float32(0.3)) * np.float32(SEPARABLE)
    result = cross_validate(x, SEPARABLE)
    np.testing.assert_array_equal(result.accuracy, result.majority)
    assert cross_validate(1e-30 * SEPARABLE, SEPARABLE).accuracy.min() == 1


@pytest.mark.slow
def test_import_is_light():
    heavy = "{'flax', 'matplotlib', 'sklearn', 'tensorflow_datasets'}"
    code = f"import sys, prh_jax.probes; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.oracle
def test_groups_of_unequal_size_keep_a_subjects_label_out_of_its_own_training_set():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(24), rng.integers(3, 30, 24))
    x = rng.normal(size=(24, 64))[subjects] + 0.3 * rng.normal(size=(len(subjects), 64))
    y = rng.integers(0, 3, 24)[subjects]
    result = cross_validate(x, y, groups=subjects, c=0.01, tolerance=1e-6)
    probe = make_pipeline(StandardScaler(), LinearSVC(C=0.01, dual=False, tol=1e-8))
    folds = GroupKFold(5, shuffle=True, random_state=0)
    expected = cross_val_score(probe, x, y, groups=subjects, cv=folds)
    np.testing.assert_allclose(result.accuracy[:, 0], expected)
    assert expected.mean() < 0.6 < 0.95 < cross_validate(x, y).accuracy.mean()


@pytest.mark.oracle
@pytest.mark.parametrize(
    "x",
    [
        X.astype(np.float64) + 1e9,
        X + np.float32(1e6),
        X * np.float32(np.r_[1e4, 1e4, np.ones(10)]),
        np.where(np.arange(X.size).reshape(X.shape) == 3, np.float32(1e4), X),
        (X * 1e4).astype(np.float16),
    ],
    ids=["float64 offset", "float32 offset", "massive columns", "massive value", "float16"],
)
def test_cross_validation_of_hard_features_equals_float64(x):
    probe = make_pipeline(StandardScaler(), LinearSVC(C=0.01, dual=False, tol=1e-8))
    folds = KFold(5, shuffle=True, random_state=0)
    expected = [cross_val_score(probe, x.astype(np.float64), y, cv=folds) for y in LABELS.T]
    result = cross_validate(x, LABELS, c=0.01, tolerance=1e-6)
    np.testing.assert_allclose(result.accuracy, np.transpose(expected))
