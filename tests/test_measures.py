"""Distance correlation, information imbalance, linear predictivity and unit matching."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import programs
import pytest
from tiers import slow_but

from prh_jax import maps, metrics
from prh_jax.analysis import peak_memory
from prh_jax.backend import choices
from prh_jax.config import Analysis
from prh_jax.errors import UserError
from prh_jax.maps import ridge
from prh_jax.metrics import intervals
from prh_jax.metrics.core import Job
from prh_jax.metrics.hsic import kernels

NAMES = ["distance_correlation", "information_imbalance", "linear_predictivity", "unit_matching"]
A, B = oracles.related(0)
ROW = np.arange(200)


def changed(x, rows, column, value):
    x = x.astype(np.float32)
    x[rows, column] = value
    return x


HARD = {
    "ordinary": (A, B),
    "float32 offset": (np.float32(A + 1e4), np.float32(B - 1e4)),
    "float64 offset": (A + 1e9, B - 1e9),
    "huge and tiny": (np.float32(A * 1e30), np.float32(B * 1e-30)),
    "duplicates": (A[ROW % 70], B[ROW // 3]),
    "integers": (np.int8(A.round()), np.int8(B.round())),
    "dead units": (changed(A, ROW, 3, 0), changed(B, ROW, 5, 7)),
    "massive values": (changed(A, 0, 3, 1e4), changed(B, ROW % 9 == 0, 5, 1e4)),
    "wide": oracles.related(1, 60, 150, 90, noise=2),
    "float16": (np.float16(A * 3000), np.float16(B * 3000)),
    "bfloat16": (A.astype(jnp.bfloat16), jnp.asarray(B, jnp.bfloat16)),
}


def exact(name, a, b):
    return getattr(oracles, name)(np.asarray(a, float), np.asarray(b, float))


@pytest.mark.parametrize("case", slow_but(HARD, "ordinary"))
@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_float64(name, case):
    a, b = HARD[case]
    expected = exact(name, a, b)
    assert getattr(metrics, name)(a, b) == pytest.approx(expected, abs=1e-4)
    # A grid of two pairs keeps each layer's matrix, and so takes another path.
    in_grid = 1 - expected if name == "information_imbalance" else expected
    np.testing.assert_allclose(metrics.layer_grid(a, [b, b], metric=name), in_grid, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distance_correlation", "information_imbalance"])
def test_over_several_blocks_of_rows(name, monkeypatch):
    monkeypatch.setattr(kernels, "row_blocks", lambda n: (4, 26))
    a, b = oracles.related(2, 101)
    a[1] = a[2] = a[0]  # only the first block has ties
    assert getattr(metrics, name)(a, b) == pytest.approx(exact(name, a, b), abs=1e-5)


def test_distance_correlation_of_a_factorial_design_is_zero():
    a, b = np.divmod(ROW[:, None], 20)
    assert metrics.distance_correlation(a, b) == pytest.approx(0, abs=1e-4)


def test_ties_create_no_information():
    for tied in (np.ones((200, 12)), np.eye(200)):
        assert metrics.information_imbalance(tied, tied) == pytest.approx(1, abs=1e-6)
        assert metrics.information_imbalance(tied, B) == pytest.approx(1, abs=1e-6)
        assert metrics.information_imbalance(A, tied) == pytest.approx(1, abs=1e-6)
    # By row number, both sides would choose the first rows.
    a, b = np.eye(12)[ROW % 5], np.eye(20)[ROW // 5 % 4]
    assert metrics.information_imbalance(a, b) == pytest.approx(1, abs=0.03)


def test_unit_matching_finds_the_best_of_all_matches():
    correlations = np.corrcoef(A[:, :4].T, B[:, :6].T)[:4, 4:]
    best = max(correlations[range(4), x].mean() for x in itertools.permutations(range(6), 4))
    assert metrics.unit_matching(A[:, :4], B[:, :6]) == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"folds": 3, "seed": 4}, {"penalties": 300.0}])
@pytest.mark.parametrize("labels", [None, ROW // 4])
def test_linear_predictivity_is_the_r2_of_the_ridge_map(labels, options):
    a, b = oracles.related(3, 200, 170, 20, noise=3)
    expected = maps.cross_validate(a, b, groups=labels, **options).r2.mean()
    found = metrics.linear_predictivity(a, b, exclude=labels, **options)
    assert found == pytest.approx(expected, abs=1e-6)


def test_exclude_stops_a_map_from_remembering_clips():
    rng, clip = np.random.default_rng(0), ROW // 5
    a, b = rng.normal(size=(2, 40, 50))[:, clip] + 0.1 * rng.normal(size=(2, 200, 50))
    assert metrics.linear_predictivity(a, b) > 0.9
    assert metrics.linear_predictivity(a, b, exclude=clip) < 0
    # Parts that ignored the labels would score near 1 too.
    (spread,) = intervals.spreads(a, b, "linear_predictivity", exclude=clip, subsamples=1)
    assert spread.halves.max() < 0


def test_the_null_of_linear_predictivity_factorises_each_fold_once(monkeypatch):
    calls, factorise = [], ridge.factorise
    monkeypatch.setattr(ridge, "factorise", lambda *x: calls.append(1) or factorise(*x))
    result = metrics.calibrate([A, B], [B, A], metric="linear_predictivity", permutations=19)
    assert len(calls) == 2 * 5 and result.p_value == 1 / 20


@pytest.mark.parametrize("labels", ["groups", "blocks"])
@pytest.mark.parametrize("name", NAMES)
def test_a_null_removes_what_its_labels_explain(name, labels):
    rng, label = np.random.default_rng(0), ROW // 10
    # Groups share a centre, and blocks a course over their ten rows.
    shared = rng.normal(size=(20, 12))[label if labels == "groups" else ROW % 10]
    a, b = 2 * shared + rng.normal(size=(2, 200, 12))
    plain = metrics.calibrate(a, b, metric=name, permutations=19)
    fair = metrics.calibrate(a, b, metric=name, permutations=19, **{labels: label})
    assert plain.calibrated > 0.5 and fair.calibrated < 0.05
    assert fair.chance == pytest.approx(fair.score, abs=0.02)


def test_limits_are_stated():
    def huge(*shape):
        return np.broadcast_to(np.float32(1), shape)

    with pytest.raises(ValueError, match="8,192 a side"):
        metrics.unit_matching(huge(4, 8193), huge(4, 8192))
    with pytest.raises(ValueError, match="at most 16,384 rows"):
        metrics.linear_predictivity(huge(20_000, 20_000), huge(20_000, 1))
    with pytest.raises(ValueError, match="to 16,384 rows"):
        metrics.layer_grid(huge(20_000, 2), huge(20_000, 2), metric="information_imbalance")
    with pytest.raises(ValueError, match="folds=5 needs 10 rows;"):
        metrics.linear_predictivity(A[:9], B[:9])
    with pytest.raises(ValueError, match="folds=1 is impossible"):
        metrics.linear_predictivity(A, B, folds=1)


@pytest.mark.parametrize("name", NAMES)
def test_the_memory_estimate_grows_with_the_job_and_takes_a_small_one(name):
    def estimate(n, width):
        return sum(peak_memory.metric(name, Job(n, (width,), (width,), 200), Analysis()))

    # The largest job's two layers alone take 64 MB.
    assert 0 < estimate(12, 4) < estimate(4000, 4) < estimate(4000, 2000) > 64e6


@pytest.mark.slow
def test_a_config_reports_each_with_its_interval(tmp_path):
    sides = {side: tmp_path / f"{side}.npy" for side in "ab"}
    np.save(sides["a"], A)
    np.save(sides["b"], B)
    quick = {"analysis__permutations": 19, "analysis__subsamples": 2}
    out = programs.run("compare", tmp_path / "out", metrics=",".join(NAMES), **sides, **quick)
    rows = programs.table(out, "calibration").set_index("metric").loc[NAMES]
    expected = np.array([exact(name, A, B) for name in NAMES])
    expected[1] = 1 - expected[1]
    np.testing.assert_allclose(rows["score"], expected, atol=1e-4)
    assert ((rows["low"] < rows["score"]) & (rows["score"] < rows["high"])).all()
    assert "distance correlation is biased upwards" in (out / "report.html").read_text()


@pytest.mark.parametrize("name", ["rsa", "information_imbalance"])
def test_a_device_with_no_float64_leaves_these_to_the_cpu(name, monkeypatch):
    metric = getattr(metrics, name)
    expected = metric(A, B), metrics.layer_grid(A, B, metric=name)
    monkeypatch.setattr(choices, "has_float64", lambda: False)
    assert (metric(A, B), metrics.layer_grid(A, B, metric=name)) == expected
    with pytest.raises(UserError, match="needs float64"):
        jax.jit(lambda a, b: metric(a, b))(A, B)


def test_a_tensor_on_a_gpu_is_brought_to_the_host():
    torch = pytest.importorskip("torch")

    class OnGpu:
        def detach(self):
            return self

        def cpu(self):
            return torch.tensor(A)

    assert metrics.cka(OnGpu(), B) == pytest.approx(oracles.cka(A, B), abs=1e-5)
