"""A user's own metric gets what a built-in one gets."""

import functools
import math
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import programs
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from prh_jax import cli, metrics, studies, sweep
from prh_jax.config import CompareConfig
from prh_jax.errors import UserError
from prh_jax.metrics import intervals
from prh_jax.settings.known_metrics import METRICS
from prh_jax.studies import runs
from prh_jax.workdir import ownership

EXAMPLE = programs.TESTS.parent / "examples" / "own_metric.py"


@pytest.fixture(autouse=True)
def forget_registered_metrics():
    before = dict(METRICS)
    yield
    METRICS.clear()
    METRICS.update(before)


@pytest.fixture
def layers():
    a, b = oracles.related(0, 80, 6, 5)
    noise = np.random.default_rng(1).normal(size=(3, 80, 6))
    return {"low": noise[0], "top": a}, {"top": b, "mid": noise[1], "low": noise[2]}


def numpy_cka(a, b):
    a -= a.mean(axis=0)
    b -= b.mean(axis=0)
    return float(np.sum((a.T @ b) ** 2) / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b))


def jax_cka(a, b):
    a, b = a.at[:].add(-a.mean(axis=0)), b.at[:].add(-b.mean(axis=0))
    return jnp.sum((a.T @ b) ** 2) / jnp.linalg.norm(a.T @ a) / jnp.linalg.norm(b.T @ b)


def unit_kernel(x):
    x = x - x.mean(axis=0)
    return x @ x.T / np.linalg.norm(x @ x.T)


FORMS = {
    "numpy": numpy_cka,
    "jax": jax_cka,
    "jitted": jax.jit(jax_cka),
    "built in": metrics.cka,
    "prepared": metrics.Metric(prepare=unit_kernel, compare=np.vdot),
    "permuted": metrics.Metric(
        prepare=unit_kernel, compare=np.vdot, permute=lambda k, order: k[order][:, order]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_metric_calibrates_as_the_built_in_one(layers, form):
    before = layers[0]["top"].copy()
    null = {"permutations": 19, "groups": np.arange(80) % 2}
    found = metrics.calibrate(*layers, metric=FORMS[form], **null)
    expected = metrics.calibrate(*layers, metric="cka", **null)
    for field in ("grid", "null", "grid_chance", "calibrated", "p_value"):
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field), atol=1e-5)
    assert found.best_pair == (1, 0) and found.best_names == ("top", "top")
    grid = metrics.layer_grid(*layers, metric=FORMS[form])
    np.testing.assert_allclose(grid, expected.grid, atol=1e-5)
    np.testing.assert_array_equal(layers[0]["top"], before)


def test_a_jax_metric_composes_with_jit(layers):
    a, b = layers[0]["top"], layers[1]["top"]
    grid = jax.jit(lambda a, b: metrics.layer_grid(a, b, metric=jax_cka))(a, b)
    assert grid[0, 0] == pytest.approx(oracles.cka(a, b), abs=1e-5)


def test_options_reach_the_function_that_names_them(layers):
    def predictivity(a, b, penalty=1.0):
        return Ridge(penalty).fit(a, b).score(a, b)

    a, b = layers[0]["top"], layers[1]["top"]
    metrics.register("ridge", predictivity, penalty=50.0)
    for metric, options in [(predictivity, {"penalty": 50.0}), ("ridge", {})]:
        found = metrics.layer_grid(a, b, metric=metric, **options)
        assert found[0, 0] == pytest.approx(predictivity(a, b, 50.0), abs=1e-6)
    two_steps = metrics.Metric(
        prepare=lambda x, kind: pdist(x, kind),
        compare=lambda a, b, power: np.corrcoef(a, b)[0, 1] ** power,
    )
    found = metrics.layer_grid(a, b, metric=two_steps, kind="cosine", power=2)
    expected = np.corrcoef(pdist(a, "cosine"), pdist(b, "cosine"))[0, 1] ** 2
    assert found[0, 0] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(TypeError, match="ridge has no option 'k'; its options are penalty"):
        metrics.calibrate(a, b, metric="ridge", k=3)


@pytest.mark.parametrize("metric", ["cka", numpy_cka])
def test_one_array_of_layers_is_its_list(metric):
    a, b = np.random.default_rng(0).normal(size=(2, 60, 3, 4))
    b[:, 0] = a[:, 2]
    found = metrics.calibrate(a, jnp.asarray(b[:, :2]), metric=metric, permutations=19)
    expected = [[oracles.cka(a[:, i], b[:, j]) for j in range(2)] for i in range(3)]
    np.testing.assert_allclose(found.grid, expected, atol=1e-5)
    assert found.best_names == found.best_pair == (2, 0)


def test_the_calibrated_score_follows_the_maximum(layers):
    def scaled(a, b):
        return 100 * numpy_cka(a, b) - 7

    run = functools.partial(metrics.calibrate, *layers, permutations=19)
    bounded = run(metric=metrics.Metric(compare=scaled, maximum=93))
    assert bounded.calibrated == pytest.approx(run(metric=numpy_cka).calibrated)
    unbounded = run(metric=metrics.Metric(compare=scaled, maximum=math.inf))
    assert unbounded.calibrated == pytest.approx(unbounded.score - unbounded.threshold)
    with pytest.warns(RuntimeWarning, match="above the metric's maximum of 1"):
        assert run(metric=scaled).calibrated == unbounded.calibrated


def test_its_interval_is_that_of_the_same_built_in_metric():
    def procrustes(a, b):
        a, b = a - a.mean(axis=0), b - b.mean(axis=0)
        return np.linalg.norm(a.T @ b, "nuc") / np.linalg.norm(a) / np.linalg.norm(b)

    a, b = oracles.related(0, 120, 4, 3)
    found, expected = (
        [spread.interval(0) for spread in intervals.spreads(a, b, m, subsamples=3, excess=True)]
        for m in (procrustes, "procrustes")
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_metric_that_refuses_fewer_rows_only_loses_its_interval():
    a, b = oracles.related(0, 120, 4, 3)
    with pytest.warns(RuntimeWarning, match="no interval.*IndexError"):
        assert intervals.spreads(a, b, lambda a, b: a[100, 0] * b[100, 0]) == [None]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda a, b: a[:, 0] * b[:, 0], r"one real number, but returned an array of shape \(80,"),
        (lambda a, b: (0.5, 0.01), "returned a tuple"),
        (lambda a, b: None, "type NoneType"),
        (lambda a, b: math.inf, "returned infinity"),
        (lambda a, b: a - b, r"\(test_own_metric.py, line \d+\) raised ValueError: operands"),
        (lambda a: 0, "raised TypeError.*takes 1 positional argument"),
        (3, "function of two arrays.*type int"),
        ("ckaa", "not one of mutual_knn"),
    ],
)
def test_an_ordinary_mistake_gets_one_line(layers, metric, message):
    with pytest.raises(UserError, match=message) as caught:
        metrics.calibrate(*layers, metric=metric)
    assert "\n" not in str(caught.value)


def test_nan_and_a_distance_draw_warnings(layers):
    def only_narrow(a, b):
        return numpy_cka(a, b) if b.shape[1] == 5 else math.nan

    with pytest.warns(RuntimeWarning, match=r"only_narrow returned NaN for a\['low'\] and b\['mid"):
        assert metrics.calibrate(*layers, metric=only_narrow).best_names == ("top", "top")
    with pytest.warns(RuntimeWarning, match="if it is a distance, negate it"):
        metrics.calibrate(*(x["top"] for x in layers), metric=lambda a, b: 1 - numpy_cka(a, b))


@pytest.mark.parametrize(("name", "message"), [("cka", "built-in"), ("a,b", "cannot name")])
def test_a_name_that_cannot_be_had_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        metrics.register(name, numpy_cka)


@pytest.fixture
def files(tmp_path):
    for name, x in zip("ab", oracles.related(0, 100, 6, 5), strict=True):
        np.save(tmp_path / f"{name}.npy", x)
    return {name: str(tmp_path / f"{name}.npy") for name in "ab"}


def test_a_refitted_pca_gives_a_new_score_and_a_rerun_adds_no_file(files, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "prh_jax.reporting.drawing.draw",
        lambda path, build: ownership.write(path, {"report.html": "x"}),
    )
    (a, b), pca, workdir = map(np.load, files.values()), PCA(1), tmp_path / "run"
    metrics.register("projected", lambda a, b: numpy_cka(pca.transform(a), b))
    config = cli.read_request("compare", {"metrics": "projected", **files}).config
    config.analysis.permutations, config.analysis.subsamples = 19, 3

    def score():
        studies.run(config, workdir)
        found = programs.table(workdir, "calibration")["score"].item()
        assert found == pytest.approx(numpy_cka(pca.transform(a), b), abs=1e-5)
        return found

    pca.fit(a)
    first, written = score(), set(workdir.rglob("*.*")) - set(workdir.glob(".written/*"))
    assert score() == first
    assert set(workdir.rglob("*.*")) - set(workdir.glob(".written/*")) == written
    pca.fit(a * [0, 0, 0, 0, 0, 1])
    assert abs(score() - first) > 0.01
    assert programs.table(workdir / "earlier/1", "calibration")["score"].item() == first


def test_only_the_stages_of_a_users_metric_are_repeated(files, tmp_path):
    metrics.register("mine", numpy_cka)
    config, computed = CompareConfig(metrics=("cka", "mine"), **files), []

    def compute(name):
        computed.append(name)
        return {"t": pd.DataFrame({"x": [1]})}

    for _ in range(2):
        computed.clear()
        with runs.open_run(config, tmp_path / "run") as run:
            run.stage("all", compute, "all")
            for x in config.metrics:
                run.stage(x, compute, x, metrics=[x])
                run.stage("keyed", compute, f"keyed {x}", key=[x], metrics=[x])
    assert computed == ["all", "mine", "keyed mine"]
    assert len(list(tmp_path.glob("run/stages/*"))) == 2


@pytest.mark.slow
def test_the_example_prints_one_answer_twice(capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    plain, prepared = capsys.readouterr().out.splitlines()
    assert plain == prepared and plain.startswith("('late', 'only')")


@pytest.mark.slow
def test_a_sweep_scores_again_when_the_metric_or_the_features_change(files, tmp_path):
    config, workdir = tmp_path / "mine.py", tmp_path / "run"
    flags = [f"--config={config}", f"--workdir={workdir}", "--sweep=seed=0"]
    flags += ["--config.metrics=mantel", *(f"--config.{k}={v}" for k, v in files.items())]
    a, b = map(np.load, files.values())
    for distance in ("euclidean", "cosine"):
        config.write_text(EXAMPLE.read_text().replace('"euclidean"', repr(distance)))
        programs.finish(programs.start(*flags, module=sweep.__name__))
        row = programs.table(workdir, "calibration").iloc[0]
        expected = np.corrcoef(pdist(a, distance), pdist(b, distance))[0, 1]
        assert row["metric"] == "mantel" and row["score"] == pytest.approx(expected)
        assert row["chance"] < row["low"] < row["score"] < row["high"]
    assert "finished before" in programs.finish(programs.start(*flags, module=sweep.__name__))[0]

    np.save(files["b"], a)
    programs.finish(programs.start(*flags, module=sweep.__name__))
    assert programs.table(workdir, "calibration")["score"].item() == pytest.approx(1)

    draw = f"from prh_jax import report; print(report.draw({str(workdir / row['run'])!r}))"
    assert "mantel" in subprocess.check_output([sys.executable, "-c", draw], text=True)


def test_a_study_refuses_a_metric_that_says_it_cannot_fit(files, tmp_path):
    metrics.register("huge", metrics.Metric(compare=numpy_cka, memory=lambda n, width: n**8))
    with pytest.raises(UserError, match="huge"):
        studies.run(CompareConfig(metrics=("huge",), **files), tmp_path / "run")
    with pytest.raises(UserError, match="hugee is impossible; it must be one of .*, huge"):
        CompareConfig(metrics=("hugee",), **files).validate()
