"""Features on which float32 goes wrong unless it is handled with care, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import stats
from scipy.spatial.distance import pdist
from tiers import slow_but

from prh_jax import metrics
from prh_jax.analysis import peak_memory
from prh_jax.metrics import core, reuse
from prh_jax.metrics.core import Job
from prh_jax.metrics.hsic import folding, kernels, linear_kernel, panels
from prh_jax.metrics.numerics import krylov, subspaces
from prh_jax.settings.common import Analysis


def rsa(a, b):
    return stats.spearmanr(pdist(a, "correlation"), pdist(b, "correlation")).statistic


def stored(metric, **options):
    return lambda a, b: metrics.calibrate(a, b, metric=metric, permutations=19, **options).score


def wide(x):
    """The same kernel, from more columns than rows."""
    return np.tile(x, 8)


MEASURES = {
    "cka": (metrics.cka, oracles.cka),
    "unbiased": (functools.partial(metrics.cka, unbiased=True), oracles.u_centred_cka),
    "unbiased, wide": (
        lambda a, b: metrics.cka(wide(a), wide(b), unbiased=True),
        oracles.u_centred_cka,
    ),
    "rbf": (
        functools.partial(metrics.cka, kernel="rbf"),
        functools.partial(oracles.cka, kernel="rbf"),
    ),
    "rbf, stored": (
        stored("rbf_cka", unbiased=True),
        functools.partial(oracles.cka, kernel="rbf", unbiased=True),
    ),
    "rsa": (metrics.rsa, rsa),
    "svcca": (metrics.svcca, oracles.svcca),
    "procrustes": (metrics.procrustes, oracles.procrustes),
}
# Where to change the features, by what factor, and what to add.
MASSIVE = {
    "one value": (np.s_[5, 3], 1, 1e4),
    "one value of the first row": (np.s_[0, 3], 1, 1e5),
    "twenty values": (np.s_[np.arange(20), np.arange(20)], 1, 1e4),
    "the first row": (np.s_[0], 1e4, 0),
    "every tenth row": (np.s_[::10, 3], 1, 1e4),
    "every other row": (np.s_[::2], 1, 1e3 * np.cos(np.arange(32))),
    "two columns' means": (np.s_[:, 4:6], 1, 1e4),
    "a column's spread": (np.s_[:, 3], 1e5, 0),
}


def massive(kind, dtype=np.float32, n=200):
    where, factor, shift = MASSIVE[kind]
    pair = oracles.related(0, n, 32, 32)
    for x in pair:
        x[where] = x[where] * factor + shift
    return [x.astype(dtype) for x in pair]


def exact(oracle, *arrays):
    return pytest.approx(oracle(*(x.astype(np.float64) for x in arrays)), abs=2e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("name", slow_but(MEASURES, "cka", "unbiased"))
def test_massive_activations_on_one_side_or_both(name):
    ours, oracle = MEASURES[name]
    plain = oracles.related(0, 200, 32, 32)[1].astype(np.float32)
    for kind in MASSIVE:
        a, b = massive(kind)
        assert ours(a, b) == exact(oracle, a, b), kind
        assert ours(a, plain) == exact(oracle, a, plain), kind


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", ["unbiased", "rbf", "rsa"])
def test_massive_activations_in_half_precision(name, dtype):
    ours, oracle = MEASURES[name]
    for kind in ("one value", "every tenth row", "two columns' means"):
        a, b = massive(kind, dtype)
        assert ours(a, b) == exact(oracle, a, b), kind


@pytest.mark.oracle
def test_pwcca_keeps_the_directions_beside_a_massive_column():
    a, b = oracles.related(0)
    scaled = b * np.r_[1e7, np.ones(19)]
    assert metrics.pwcca(a, scaled) == exact(oracles.pwcca, a, b)


@pytest.mark.slow
def test_unbiased_cka_with_a_massive_value_over_several_chunks():
    a, b = massive("one value of the first row", n=8300)
    # The terms of Song et al., each from its d x d form, in extended precision.
    x, y = (np.longdouble(v - np.median(v, axis=0)) for v in (a, b))

    def hsic(x, y, n=8300):
        own_x, own_y = (x * x).sum(1), (y * y).sum(1)
        s, t = x @ x.sum(0) - own_x, y @ y.sum(0) - own_y
        trace = np.square(x.T @ y).sum() - own_x @ own_y
        return trace + s.sum() * t.sum() / (n - 1) / (n - 2) - 2 * s @ t / (n - 2)

    expected = float(hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)))
    assert metrics.cka(a, b, unbiased=True) == pytest.approx(expected, abs=2e-4)


@pytest.mark.oracle
def test_the_unbiased_null_with_a_massive_value():
    a, b = massive("one value")
    order = np.random.default_rng(0).permutation(200)
    metric = linear_kernel.plan(core.Job(200, (32,), (32,)), unbiased=True)
    score = metric.compare(metric.prepare(a, 0), metric.prepare(b, 1).permuted(order))
    assert score == exact(oracles.u_centred_cka, a, b[order])


@pytest.mark.oracle
def test_a_massive_first_row_does_not_round_the_others_neighbours():
    x = oracles.related(0)[0].astype(np.float32)
    x[0] *= 1e5
    found = metrics.nearest_neighbors(x, similarity="euclidean")[1:]
    assert (found == oracles.neighbours(x, similarity="euclidean")[1:]).mean() > 0.99


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["cka", "rsa"])
def test_integers_with_more_digits_than_float32(name):
    ours, oracle = MEASURES[name]
    a, b = oracles.related(0)
    counts = np.round(10 * a).astype(np.int32)
    assert ours(counts + 2**30, b) == exact(oracle, counts, b)


@pytest.mark.oracle
def test_rsa_ranks_no_rounding_among_one_hot_rows():
    labels = np.random.default_rng(0).integers(0, 32, 256)
    x, other = np.eye(32)[labels], oracles.related(0, 256)[0] + labels[:, None] * np.arange(12)
    assert metrics.rsa(x, x[:, ::-1]) == pytest.approx(1, abs=1e-6)
    assert metrics.rsa(np.eye(768, dtype=np.float32)[labels * 7], x) == pytest.approx(1, abs=1e-6)
    expected = stats.spearmanr(pdist(labels[:, None]) > 0, pdist(other, "correlation")).statistic
    assert metrics.rsa(x, other) == pytest.approx(expected, abs=1e-5)


@pytest.mark.oracle
def test_rsa_ties_the_equal_overlaps_of_multi_hot_rows():
    rng = np.random.default_rng(0)
    a = rng.permuted(np.tile(np.arange(32) < 5, (200, 1)), axis=1)
    b = np.c_[a[:, :16], rng.permuted(a[:, 16:], axis=1)]
    expected = stats.spearmanr(pdist(a, "cityblock"), pdist(b, "cityblock")).statistic
    assert metrics.rsa(a, b) == pytest.approx(expected, abs=1e-5)


def test_rsa_with_two_massive_columns_among_768():
    a, b = oracles.related(0, 200, 768, 768)
    a[:, :2] += 1e4
    b[:, 5:7] *= 1e4
    a, b = a.astype(np.float32), b.astype(np.float32)
    assert metrics.rsa(a, b) == exact(rsa, a, b)
    assert jax.jit(metrics.rsa)(a, b) == exact(rsa, a, b)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_unbiased_cka_of_equidistant_rows_is_undefined(kernel):
    with pytest.warns(RuntimeWarning, match="degenerate"):
        score = metrics.cka(np.eye(200), oracles.related(0)[1], kernel=kernel, unbiased=True)
    assert np.isnan(score)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cka", "unbiased_cka"])
def test_one_very_wide_layer_makes_no_square_matrix(metric):
    n, width = 20_000, 50_257
    narrow, logits = (jax.ShapeDtypeStruct((n, d), np.float32) for d in (64, width))
    grid = jax.jit(functools.partial(metrics.layer_grid, metric=metric))
    memory = grid.lower([narrow] * 2 + [logits], [narrow] * 3).compile().memory_analysis()
    # Centred copies of the wide layer; its d x d product alone would be 2.5 times its size.
    assert memory.temp_size_in_bytes < 2 * 4 * n * width + 2**30
    assert not linear_kernel.wants_grams(core.Job(n, (768,) * 12 + (width,), (768,) * 12, 201))


@pytest.mark.slow
@pytest.mark.parametrize("unbiased", [False, True])
def test_wide_layers_whose_kernels_cannot_be_kept(unbiased, monkeypatch):
    monkeypatch.setattr(linear_kernel, "wants_grams", lambda job: False)
    a, b = oracles.related(0, 50, 700, 20)
    expected = [[oracles.cka(x, y, unbiased=unbiased) for y in (a + 1, a**2)] for x in (a, b)]
    grid = metrics.layer_grid([a, b], [a + 1, a**2], metric="cka", unbiased=unbiased)
    np.testing.assert_allclose(grid, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("metric", ["cka", "unbiased_cka", "rbf_cka", "distance_correlation"])
def test_a_null_in_panels_is_that_of_stored_kernels(metric, count, monkeypatch):
    layers = [x for seed in range(3) for x in oracles.related(seed, 101, 300, 310)]
    arguments = {"metric": metric, "permutations": 19, "groups": np.arange(101) % 2}
    stored = metrics.calibrate(layers[:5], layers[4:], **arguments)
    calls = []
    monkeypatch.setattr(kernels, "grams_fit", lambda n, layers: False)
    monkeypatch.setattr(linear_kernel, "wants_grams", lambda job: False)
    monkeypatch.setattr(linear_kernel, "_grams_are_cheaper", lambda job, passes: True)
    monkeypatch.setattr(panels, "count", lambda job, symmetric=True: count)
    monkeypatch.setattr(panels, "block_rows", lambda n, widths: 3 + len(widths))
    make = panels._panel
    monkeypatch.setattr(panels, "_panel", lambda *given: calls.append(given) or make(*given))
    result = metrics.calibrate(layers[:5], layers[4:], **arguments)
    assert len(calls) > 4 if count > 1 else len(calls) == 1
    for field in ("grid", "grid_chance", "null"):
        np.testing.assert_allclose(getattr(result, field), getattr(stored, field), atol=1e-5)
    # A grid alone takes the same way, unless it is traced.
    grid, before = functools.partial(metrics.layer_grid, metric=metric), len(calls)
    np.testing.assert_allclose(grid(layers[:5], layers[4:]), stored.grid, atol=1e-5)
    assert len(calls) > before or (count > 1 and metric in ("rbf_cka", "distance_correlation"))
    np.testing.assert_allclose(jax.jit(grid)(layers[:5], layers[4:]), stored.grid, atol=1e-5)
    of_constants = jax.jit(lambda: grid(layers[:5], layers[4:]))
    np.testing.assert_allclose(of_constants(), stored.grid, atol=1e-5)


def test_two_large_models_take_one_pass_over_their_kernels_and_fit_in_16_gib():
    job = Job(10_000, (4096,) * 33, (4096,) * 33, 201)
    assert panels.count(job) == 1
    assert linear_kernel.plan(job._replace(repeats=1), False) == linear_kernel.ByPanels(False)
    assert sum(peak_memory.metric("cka", job, Analysis())) < 16 * 2**30


@pytest.mark.parametrize(
    "n, layers, width, count",
    [
        (3700, 12, 768, 1),  # kernels of 0.3 GiB
        (10_000, 12, 768, 3),  # 2.2 GiB, in panels of 1 GiB
        (20_000, 33, 4096, 5),  # 24.6 GiB, in panels of half the features' 10.1 GiB
    ],
)
def test_kernels_far_larger_than_the_features_make_several_panels(n, layers, width, count):
    assert panels.count(Job(n, (width,) * layers, (width,), 201)) == count


@pytest.mark.oracle
@pytest.mark.parametrize("scale, on_host", [(1e4, True), (1e7, False)])
def test_massive_columns_need_the_slow_decomposition_only_past_float64(scale, on_host):
    a, b = (x.astype(np.float32) for x in oracles.related(0))
    a[:, 2] *= scale
    assert (subspaces._on_host(a, 10, False, False) is not None) == on_host
    expected = oracles.svcca(a.astype(float), b.astype(float))
    assert metrics.svcca(a, b) == pytest.approx(expected, abs=2e-5)


@pytest.mark.oracle
@pytest.mark.parametrize("scales", [[1e7], [1e6, 1e6], [1e9, 1e6, 3e3], 10.0 ** np.arange(1, 8)])
def test_traced_svcca_resolves_massive_columns_without_float64(scales):
    a, b = (x.astype(np.float32) for x in oracles.related(0))
    a[:, : len(scales)] *= np.float32(scales)
    assert "f64" not in jax.jit(metrics.svcca).lower(a, b).as_text()
    expected = oracles.svcca(a.astype(float), b.astype(float))
    assert jax.jit(metrics.svcca)(a, b) == pytest.approx(expected, abs=2e-5)


def test_a_study_decomposes_a_wide_layer_once(monkeypatch):
    a, b = oracles.related(0, 200, 170, 180)
    find, calls = subspaces.subspace, []
    monkeypatch.setattr(subspaces, "subspace", lambda *given: calls.append(1) or find(*given))
    with reuse.neighbours_remembered():
        metrics.mutual_knn(a, b)
        assert metrics.svcca(a, b) == pytest.approx(oracles.svcca(a, b), abs=2e-5)
        assert subspaces.numerical_rank(b) == 10 and len(calls) == 2
        assert subspaces.numerical_rank(b, dim=3) == 3


@pytest.mark.slow
def test_layers_too_large_to_stack_keep_their_places(monkeypatch):
    monkeypatch.setattr(metrics.grid, "_STACK_ENTRIES", 2 * 200 * 64 + 2)
    layers = [x for seed in range(3) for x in oracles.related(seed, dim_b=70)]
    expected = [[oracles.cka(x, y) for y in layers[:3]] for x in layers]
    result = metrics.calibrate(layers, layers[:3], metric="cka", permutations=19)
    np.testing.assert_allclose(result.grid, expected, atol=1e-5)


HOST_CASES = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1000,
    "low rank": lambda x: x[:, :3] @ x[:3],
    "wide": lambda x: x[:15],
    "massive column": lambda x: x * np.where(np.arange(x.shape[1]) == 2, 1e6, 1),
    "column of rounding": lambda x: np.where(np.arange(x.shape[1]) == 2, 1e8 + 8 * (x > 0), x),
    "tiny": lambda x: x * 1e-25,
}


@pytest.mark.parametrize("case", HOST_CASES)
@pytest.mark.parametrize("metric", [metrics.cka, metrics.svcca])
@pytest.mark.filterwarnings("ignore:.*saturated")
def test_the_host_gives_what_the_compiled_program_does(metric, case):
    a, b = oracles.related(0)
    a = HOST_CASES[case](a).astype(np.float32)
    b = b[: len(a)].astype(np.float32)
    np.testing.assert_allclose(metric(a, b), jax.jit(metric)(a, b), atol=2e-5)


@pytest.mark.parametrize("decay", [0, 0.5])
def test_top_directions_by_iteration_or_else_exactly(decay):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 400)) * np.arange(1, 401) ** -decay
    x[:, 7] *= 1e3
    assert (krylov._by_block_krylov(x, 3) is not None) == (decay > 0)
    (values, vt), (_, expected, expected_vt) = krylov.top_singular_vectors(x, 3), np.linalg.svd(x)
    np.testing.assert_allclose(values, expected[:3], rtol=1e-7)
    assert np.abs(vt @ expected_vt[3:].T).max() < 2e-5


@pytest.mark.slow
@pytest.mark.oracle
def test_traced_krylov_decomposes_the_whole_matrix_only_where_it_fails(monkeypatch):
    svd, whole = krylov.svd, []

    def counted(matrix):
        if matrix.shape[1] == 400:
            jax.debug.callback(lambda: whole.append(1))
        return svd(matrix)

    monkeypatch.setattr(krylov, "svd", counted)
    find = jax.jit(lambda x: krylov.traced_top_singular_vectors(x, 3))
    left, right = stats.ortho_group.rvs(400, 2, random_state=0)
    places = np.arange(1, 401)
    for spectrum, is_hard in (
        (places**-0.5, False),
        (np.r_[30, places[1:] ** -0.3], False),
        (np.r_[3, 2, 1, np.zeros(397)], False),
        (1 - (places / 400) ** 2, True),
    ):
        whole.clear()
        values, vt = jax.device_get(find(np.float32(left * spectrum @ right)))
        jax.effects_barrier()
        assert bool(whole) == is_hard
        np.testing.assert_allclose(values, spectrum[:3], rtol=1e-5)
        # Float32 resolves a direction to about its own step, over the gap to the next value.
        gap = (spectrum[2] - spectrum[3]) / spectrum[0]
        assert np.abs(vt @ right[3:].T).max() < 2e-5 + 1e-6 / gap


@pytest.mark.oracle
@pytest.mark.parametrize("n", [7, 300])
def test_a_folded_matrix_is_the_whole_one(n):
    x = oracles.related(0, n)[0].astype(np.float32)
    whole, order = x.astype(float) @ x.T, np.random.default_rng(0).permutation(n)

    @jax.jit
    def unfolded(x, order):
        folded = folding.gram(x)
        return folded.permuted(order).rows(np.arange(n)), folded.inner_product(folded)

    rows, squares = unfolded(x, order)
    np.testing.assert_allclose(rows, whole[order][:, order], atol=1e-5 * whole.max())
    assert squares == pytest.approx(np.square(whole).sum(), rel=1e-5)
