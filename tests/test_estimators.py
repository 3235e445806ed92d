"""The probes as scikit-learn estimators, and continuous targets in `compare`."""

import pathlib

import numpy as np
import pandas as pd
import programs
import pytest
import study_checks
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import check_estimator

from prh_jax.errors import UserError
from prh_jax.io.features import feature_files
from prh_jax.io.labels import row_labels
from prh_jax.probes import RidgeProbe, SVMProbe

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 6))
Y = X[:, :3] + RNG.normal(size=(150, 3)) * [0.1, 1, 5]
WORDS = np.array(["cat", "dog", "owl"])[
    (X[:, :3] + RNG.normal(size=(150, 3)) + [1, 0, 0]).argmax(1)
]
WEIGHTS = RNG.uniform(0, 3, 150) ** 2 * (np.arange(150) > 4)
COPIES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "The penalty is chosen by leaving out one row at a time, as in RidgeCV. A weighted row "
        "leaves whole, whereas a repeated row leaves its copies behind, so the choices differ."
    )
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("probe", "expected"), [(SVMProbe(), {}), (RidgeProbe(1.0), {}), (RidgeProbe(), COPIES)]
)
def test_scikit_learns_checks(probe, expected):
    results = check_estimator(probe, expected_failed_checks=expected)
    assert {each["check_name"] for each in results if each["status"] == "xfail"} == set(expected)


@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
def test_a_weighted_svm_reaches_liblinears_objective(loss):
    probe = SVMProbe(0.5, loss=loss).fit(X, WORDS, WEIGHTS)
    peer = LinearSVC(C=0.5, loss=loss, tol=1e-7, max_iter=10**6, random_state=0)
    peer.fit(X, WORDS, WEIGHTS)

    def objective(fitted):
        signs = np.where(WORDS[:, None] == fitted.classes_, 1, -1)
        slack = np.maximum(1 - signs * fitted.decision_function(X), 0)
        penalty = np.square(fitted.coef_).sum(axis=1) + fitted.intercept_**2
        return penalty / 2 + 0.5 * WEIGHTS @ slack ** (1 if loss == "hinge" else 2)

    np.testing.assert_allclose(objective(probe), objective(peer), rtol=1e-3)
    assert np.all(objective(probe) <= (1 + probe.gap_ + 1e-5) * objective(peer))


@pytest.mark.parametrize("class_weight", ["balanced", {"owl": 9}])
def test_a_class_weight_is_a_weight_on_its_rows(class_weight):
    expected = SVMProbe().fit(X, WORDS, compute_sample_weight(class_weight, WORDS))
    probe = SVMProbe(class_weight=class_weight).fit(X, WORDS)
    np.testing.assert_allclose(probe.coef_, expected.coef_, atol=1e-5)
    assert (probe.predict(X) == "owl").sum() > (SVMProbe().fit(X, WORDS).predict(X) == "owl").sum()


@pytest.mark.parametrize("classes", [[False, True], [-7, 10**12], [1.0, 3.0], ["été", "hiver"]])
def test_labels_come_back_as_given(classes):
    labels = pd.Series(np.array(classes)[(X[:, 0] > 0).astype(int)])
    predicted = (
        SVMProbe().fit(pd.DataFrame(X), labels).predict(10 * np.eye(6)[[0, 0]] * [[-1], [1]])
    )
    assert predicted.tolist() == classes


def test_a_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), SVMProbe())
    grid = {"svmprobe__c": [1e-4, 1.0]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(X * 1e4 + 1e6, X[:, 0] > 1)
    assert search.best_params_ == {"svmprobe__c": 1.0} and search.best_score_ > 0.93


def test_an_unfinished_fit_warns():
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        SVMProbe(max_iterations=1).fit(X, WORDS)


@pytest.mark.parametrize("rows", [150, 7])
def test_each_target_gets_ridgecvs_penalty(rows):
    penalties, data = np.logspace(-2, 3, 6), (X[-rows:], Y[-rows:], WEIGHTS[-rows:] + 0.1)
    probe = RidgeProbe(penalties).fit(*data)
    peer = RidgeCV(penalties, alpha_per_target=True).fit(*data)
    assert probe.penalty_.tolist() == peer.alpha_.tolist() and len(set(peer.alpha_)) > 1
    np.testing.assert_allclose(probe.predict(X), peer.predict(X), atol=1e-8)
    single = RidgeProbe(3).fit(X, Y[:, 0], WEIGHTS)
    np.testing.assert_allclose(single.predict(X), Ridge(3).fit(X, Y[:, 0], WEIGHTS).predict(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RidgeProbe().fit(X, WORDS), "use SVMProbe"),
        (lambda: RidgeProbe().fit(X, Y, -WEIGHTS), "not negative"),
        (lambda: SVMProbe().fit(X, Y[:, 0]), "continuous"),
        (lambda: SVMProbe().fit(X, WORDS, WORDS == "cat"), "only one class"),
        (lambda: SVMProbe(class_weight={"cat": -1}).fit(X, WORDS), "class_weight must be finite"),
        (lambda: SVMProbe(c=0).fit(X, WORDS), "c must be positive"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class TestContinuousTargets:
    IDS = [f"s{i}" for i in range(150)]
    TABLE = pd.DataFrame(
        {
            "id": IDS,
            "animal": WORDS,
            "mass": Y[:, 0],
            "age": np.arange(150) % 30,
            "dose": X[:, 1] > 0,
        }
    ).assign(dose=lambda table: table["dose"] / 2)

    @pytest.fixture(autouse=True)
    def features(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        np.savez("a.npz", top=X, noise=np.roll(X, 1, axis=0), ids=self.IDS)

    def read(self, path, *continuous):
        features = feature_files.read_features("a.npz")
        return row_labels.read_row_labels(path, features, "labels", continuous)

    @pytest.mark.parametrize(
        ("continuous", "classes", "quantities"),
        [
            (["none"], ("animal", "age", "dose"), []),
            (["auto"], ("animal", "age", "dose"), ["mass"]),
            (["all"], ("animal",), ["mass", "age", "dose"]),
            (["age", "mass"], ("animal", "dose"), ["mass", "age"]),
        ],
    )
    def test_the_field_says_which_columns_are_quantities(self, continuous, classes, quantities):
        self.TABLE[::-1].to_csv("y.csv", index=False)
        labels = self.read("y.csv", *continuous)
        assert labels.names == classes and [x.name for x in labels.quantities] == quantities
        for column in labels.quantities:
            np.testing.assert_allclose(column.values, self.TABLE[column.name])
        asked = [name for name in self.TABLE if f"continuous={name}." in " ".join(labels.notes)]
        assert asked == ["age", "dose"] * (continuous == ["auto"])

    def test_an_array_of_measurements_may_repeat_by_chance(self):
        np.save("y.npy", np.r_[Y[1:2], Y[1:]].astype(np.float32))
        labels = self.read("y.npy", "auto")
        assert labels.codes.shape == (150, 0) and len(labels.quantities) == 3

    @pytest.mark.parametrize(
        ("cell", "continuous", "message"),
        [
            ("", "mass", r"no value in row 2, counting from 0 \(line 4\)"),
            ("1,5", "all", "has '1,5' in row 2"),
            ("inf", "mass", "write a finite number"),
            ("1", "weight", "no column 'weight'.*'animal', 'mass'"),
        ],
    )
    def test_a_bad_value_is_named(self, cell, continuous, message):
        table = self.TABLE.astype({"mass": object})
        table.loc[2, "mass"] = cell
        table.to_csv("y.csv", index=False)
        with pytest.raises(UserError, match=message):
            self.read("y.csv", continuous)

    @pytest.mark.slow
    @pytest.mark.parametrize("columns", [["mass"], ["animal", "mass"]])
    def test_compare_probes_them(self, columns):
        self.TABLE[columns].to_csv("y.csv", index=False)
        flags = {"a": "a.npz", "b": "a.npz", "labels": "y.csv", "metrics": "cka"}
        workdir = programs.run("compare", pathlib.Path("run").absolute(), **flags)
        assert "R² of a ridge probe" in study_checks.check_contract(workdir, ["probes"])
        table = programs.table(workdir, "probes")
        assert table["target"].unique().tolist() == columns
        r2 = table[table["target"] == "mass"].groupby("point")["r2"].mean()
        peer = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-6, 3, 10) * 120))
        predicted = cross_val_predict(peer, X, Y[:, 0], cv=KFold(5, shuffle=True, random_state=0))
        assert r2["top"] == pytest.approx(r2_score(Y[:, 0], predicted)) and r2["noise"] < 0.05
