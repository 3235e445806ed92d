import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import pdist
from tiers import slow_but

from prh_jax import config, metrics
from prh_jax.metrics import registry
from prh_jax.metrics.core import Job
from prh_jax.metrics.custom import CustomMeasure
from prh_jax.settings.known_metrics import BUILT_IN

FUNCTIONS = {name: getattr(metrics, name, None) for name in BUILT_IN} | {
    "unbiased_cka": functools.partial(metrics.cka, unbiased=True),
    "rbf_cka": functools.partial(metrics.cka, kernel="rbf"),
    "information_imbalance": lambda a, b: 1 - metrics.information_imbalance(a, b),
}
BY_RANKS = {"information_imbalance"} | {x for x in FUNCTIONS if registry.find(x).neighbours}
GLOBAL = [name for name in FUNCTIONS if name not in BY_RANKS]
DIRECTED = {name for name, entry in BUILT_IN.items() if entry.directed}
ON_HOST = {"linear_predictivity", "unit_matching"}
REFERENCE = json.loads((Path(__file__).parent / "reference_metrics.json").read_text())
seeds = st.integers(0, 2**31 - 1)


def close(name):
    return lambda value: pytest.approx(float(value), abs=1e-3 if name not in GLOBAL else 1e-4)


def test_the_configs_offer_every_metric():
    config.Config(metrics=tuple(BUILT_IN)).validate()
    assert not any(isinstance(registry.find(name), CustomMeasure) for name in BUILT_IN)


@pytest.mark.filterwarnings("ignore:.*saturated")
@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - ON_HOST))
@pytest.mark.parametrize("job", [Job(200, (8,), (8,)), Job(200, (512,) * 3, (512,), 201)])
def test_a_second_call_finds_its_comparison_in_the_jit_cache(name, job):
    first, second = (registry.find(name).plan(job) for _ in range(2))
    assert {first.compare} == {second.compare}


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:.*saturated")
@pytest.mark.parametrize(
    "case", slow_but(REFERENCE, REFERENCE[0]), ids=lambda case: f"n={case['n']}"
)
def test_reference_values(case):
    pair = oracles.related(*(case[key] for key in ("seed", "n", "dim_a", "dim_b", "noise")))
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in pair)
    for name, value in case["values"].items():
        options = {"sigma": 1.0} if name == "rbf_cka" else {}
        assert FUNCTIONS[name](a, b, **options) == close(name)(value), name


@pytest.mark.oracle
@pytest.mark.parametrize("widths", [(12, 20), (20, 12)])
def test_pwcca_matches_its_paper(widths):
    a, b = oracles.related(0, 200, *widths)
    assert metrics.pwcca(a, b) == pytest.approx(oracles.pwcca(a, b), abs=1e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_cka_matches_the_dense_formula(kernel, unbiased):
    a, b = oracles.related(1)
    expected = oracles.cka(a, b, kernel, unbiased)
    assert metrics.cka(a, b, kernel=kernel, unbiased=unbiased) == pytest.approx(expected, abs=1e-5)


@pytest.mark.oracle
@pytest.mark.slow
def test_rbf_cka_over_several_blocks_and_with_a_wide_sigma():
    a, b = oracles.related(2, 2101)
    expected = oracles.cka(a, b, "rbf", True, 4.0)
    assert metrics.cka(a, b, kernel="rbf", unbiased=True, sigma=4.0) == close("cka")(expected)
    a, b = oracles.related(2)
    assert metrics.cka(a, b, kernel="rbf", sigma=1e5) == close("cka")(oracles.cka(a, b))


@pytest.mark.oracle
@pytest.mark.slow
def test_streamed_metrics_over_several_chunks():
    a, b = oracles.related(3, 70_001)
    x, y = a - a.mean(0), b - b.mean(0)
    expected = np.sum((x.T @ y) ** 2) / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)
    assert metrics.cka(a, b) == pytest.approx(expected, abs=1e-5)
    assert metrics.svcca(a, b) == pytest.approx(oracles.svcca(a, b), abs=1e-4)


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize("unbiased", [False, True])
def test_cka_of_layers_wide_enough_to_be_halved(unbiased):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(400, 131))
    b = a @ rng.normal(size=(131, 140)) + 5 * rng.normal(size=(400, 140))
    expected = close("cka")(oracles.cka(a, b, "linear", unbiased))
    assert metrics.cka(a, b, unbiased=unbiased) == expected
    assert metrics.layer_grid([a], [b], metric="cka", unbiased=unbiased)[0, 0] == expected


@pytest.mark.oracle
def test_svcca_keeps_faint_directions_and_drops_absent_ones():
    a, b = oracles.related(4)
    graded = a * np.logspace(0, -4, 12) @ stats.ortho_group.rvs(12, random_state=0)
    assert metrics.svcca(graded, b) == pytest.approx(oracles.svcca(graded, b), abs=1e-3)
    thin = (a[:, :3] @ a[:3] + 100).astype(np.float32)
    tops = np.linalg.svd(b - b.mean(0), full_matrices=False)[0][:, :10]
    assert metrics.svcca(thin, b) == close("svcca")(oracles.svcca(a[:, :3], tops))
    assert metrics.svcca(a * np.logspace(-5, 5, 12), b, standardize=True) == close("svcca")(
        oracles.svcca(stats.zscore(a), stats.zscore(b))
    )


@pytest.mark.oracle
def test_rsa_averages_tied_ranks():
    a, b = oracles.related(5)
    a[100:] = a[:100]
    expected = stats.spearmanr(pdist(a, "correlation").round(12), pdist(b, "correlation"))
    assert metrics.rsa(a, b) == close("rsa")(expected.statistic)


@pytest.mark.oracle
@pytest.mark.parametrize("k", [10, 50])
def test_per_row_scores(k):
    a, b = oracles.related(6)
    scores = metrics.mutual_knn(a, b, k=k, per_row=True)
    np.testing.assert_allclose(scores, oracles.overlap(a, b, k), atol=1e-6)


@pytest.mark.parametrize("name", slow_but(FUNCTIONS, "cka", "mutual_knn"))
@given(seed=seeds, power=st.integers(-12, 12))
def test_invariant_to_scale_and_row_order(name, seed, power):
    a, b = (x.astype(np.float32) for x in oracles.related(seed))
    order = np.random.default_rng(seed).permutation(len(a))
    if name == "linear_predictivity":  # its folds go by the rows' places
        order.sort()
    moved = FUNCTIONS[name](a[order] * np.float32(10.0**power), b[order] * np.float32(10.0**-power))
    assert moved == close(name)(FUNCTIONS[name](a, b))
    perfect = 1 - 2 / len(a) if name == "information_imbalance" else 1
    assert FUNCTIONS[name](a, a) == close(name)(perfect) or name == "cycle_knn"


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"rsa", "unit_matching"}))
@given(seed=seeds)
def test_invariant_to_rotation(name, seed):
    a, b = oracles.related(seed)
    # PWCCA's weights follow a's own axes, so only b may turn.
    turned = b @ stats.ortho_group.rvs(20, random_state=seed)
    assert FUNCTIONS[name](a, turned) == close(name)(FUNCTIONS[name](a, b))


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - DIRECTED))
@given(seed=seeds)
def test_symmetric(name, seed):
    a, b = oracles.related(seed)
    assert FUNCTIONS[name](b, a) == close(name)(FUNCTIONS[name](a, b))


@pytest.mark.parametrize("name", GLOBAL)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 2e3), (np.float64, 1e9)])
def test_invariant_to_a_large_offset(name, dtype, offset):
    a, b = oracles.related(7)
    assert FUNCTIONS[name]((a + offset).astype(dtype), b) == close(name)(FUNCTIONS[name](a, b))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.int64, ">f4"])
@pytest.mark.parametrize("name", ["cka", "mutual_knn"])
def test_any_real_dtype_even_where_its_squares_overflow(name, dtype):
    a, b = oracles.related(8)
    narrow = (a * 3000).astype(dtype)
    assert FUNCTIONS[name](narrow, b) == close(name)(FUNCTIONS[name](narrow.astype(float), b))


@pytest.mark.oracle
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    a, b = oracles.related(8)
    tensor = torch.tensor(a, dtype=torch.bfloat16, requires_grad=True)
    expected = oracles.cka(tensor.detach().double().numpy(), b)
    assert metrics.cka(tensor, torch.tensor(b)) == close("cka")(expected)
    assert metrics.layer_grid([tensor], [b], metric="cka")[0, 0] == close("cka")(expected)


@pytest.mark.parametrize("name", slow_but(sorted(set(FUNCTIONS) - ON_HOST), "cka"))
def test_under_jit_and_vmap_with_nan_for_bad_input(name):
    a, b = (x.astype(np.float32) for x in oracles.related(9))
    bad = a.copy()
    bad[3, 2] = np.nan
    scores = jax.jit(jax.vmap(FUNCTIONS[name], in_axes=(0, None)))(np.stack([a, bad]), b)
    assert scores[0] == close(name)(FUNCTIONS[name](a, b))
    assert np.isnan(scores[1])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bad_input_raises(name):
    a, b = oracles.related(9)
    with pytest.raises(ValueError, match="200 rows and b has 20;.*transposed"):
        FUNCTIONS[name](a, b.T)
    for value in (np.nan, np.inf, -np.inf):
        b[5, 1] = value
        with pytest.raises(ValueError, match="b holds NaN or infinity"):
            FUNCTIONS[name](a, b)


@pytest.mark.parametrize("name", GLOBAL)
def test_constant_input_is_nan_with_a_warning(name):
    a, b = oracles.related(9)
    with pytest.warns(RuntimeWarning, match="b is constant"):
        assert np.isnan(FUNCTIONS[name](a, np.tile(b[0], (200, 1))))


def test_limits_are_stated():
    a, b = oracles.related(9)
    for k in (0, 200, 2.5):
        with pytest.raises(ValueError, match="from 1 to 199"):
            metrics.mutual_knn(a, b, k=k)
    with pytest.raises(ValueError, match="16,384 rows"):
        metrics.rsa(np.ones((20_000, 2)), np.ones((20_000, 2)))
    with pytest.warns(RuntimeWarning, match="saturated"):
        metrics.svcca(a[:30], b[:30])


@pytest.mark.parametrize("name", slow_but(FUNCTIONS, "cka", "mutual_knn"))
def test_the_grid_equals_the_pairs(name):
    (a, b), (c, d) = oracles.related(10), oracles.related(11)
    left, right = [a, d, c], [b, b + d]
    expected = [[FUNCTIONS[name](x, y) for y in right] for x in left]
    np.testing.assert_allclose(metrics.layer_grid(left, right, metric=name), expected, atol=2e-5)


@pytest.mark.oracle
def test_the_grid_composes_with_jit():
    a, b = oracles.related(10)
    grid = jax.jit(functools.partial(metrics.layer_grid, metric="cka"))([a, b], [b])
    np.testing.assert_allclose(grid, [[oracles.cka(a, b)], [1]], atol=1e-5)


@pytest.mark.slow
def test_the_toolkit_imports_lightly():
    code = (
        "import sys; from prh_jax import metrics, probes;"
        "print(*{'flax', 'tensorflow_datasets', 'matplotlib', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
