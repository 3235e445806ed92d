"""Alignment as a loss."""

import functools
import runpy
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from scipy.spatial.distance import pdist
from test_deadlock import lapack_operands
from tiers import slow_but

from prh_jax import metrics


def rbf(a, b, unbiased=False):
    """The default width is the median distance between distinct rows."""
    a, b = (x / np.median(pdist(x)[pdist(x) > 0]) for x in (a, b))
    return oracles.cka(a, b, "rbf", unbiased, sigma=1.0)


def cka(**options):
    return functools.partial(metrics.cka, **options), functools.partial(oracles.cka, **options)


LOSSES = {
    "cka": cka(),
    "unbiased_cka": cka(unbiased=True),
    "rbf_cka": (functools.partial(metrics.cka, kernel="rbf"), rbf),
    "unbiased_rbf_cka with a sigma": cka(kernel="rbf", unbiased=True, sigma=3.0),
    "procrustes": (metrics.procrustes, oracles.procrustes),
    "distance_correlation": (metrics.distance_correlation, oracles.distance_correlation),
}
ROWS = np.arange(40)


def cases(width):
    """Pairs of one shape, to share a program. The steps keep copies of a row together."""
    a, b = oracles.related(0, 40, width, width + 3)
    steps = [np.random.default_rng(0).normal(size=x.shape) for x in (a, b)]
    return {
        "ordinary": (a, b, *steps),
        "duplicates": (a[ROWS % 25], b[ROWS // 2], steps[0][ROWS % 25], steps[1][ROWS // 2]),
        "low rank": (a[:, :2] @ a[:2], b[:, :3] @ b[:3], *steps),
        "dead units": (a * (np.arange(width) % 2), b, *steps),
        "offset": (a + 1000, b, *steps),
        "huge and tiny": (a * 1e20, b * 1e-20, steps[0] * 1e20, steps[1] * 1e-20),
    }


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "width"),
    slow_but(
        [*((name, 6) for name in LOSSES), ("cka", 50), ("unbiased_cka", 50), ("procrustes", 50)],
        ("cka", 6),
    ),
)
def test_gradients_agree_with_finite_differences(name, width):
    (function, oracle), given = LOSSES[name], cases(width)
    if "sigma" in name:
        del given["huge and tiny"]
    a, b, *steps = map(np.stack, zip(*given.values(), strict=True))
    both = jax.jit(jax.vmap(jax.value_and_grad(function, argnums=(0, 1))))
    scores, gradients = both(np.float32(a), np.float32(b))
    assert np.isfinite(gradients[0]).all() and np.isfinite(gradients[1]).all()
    for i, case in enumerate(given):
        pair = [x[i] - x[i].mean(axis=0) for x in (a, b)]
        assert scores[i] == pytest.approx(oracle(*pair), abs=1e-4), case
        for side in range(2):
            gradient, step = np.float64(gradients[side][i]), steps[side][i]
            ahead, behind = (
                oracle(*(x + size * step if j == side else x for j, x in enumerate(pair)))
                for size in (1e-7, -1e-7)
            )
            error = (gradient * step).sum() - (ahead - behind) / 2e-7
            # A random step changes a score by about this much.
            assert abs(error) < 2e-3 * np.linalg.norm(gradient) * step.std(), (case, side)


@pytest.mark.slow
def test_rows_that_differ_by_rounding_do_not_blow_up_a_gradient():
    a, b = (np.float32(x) for x in oracles.related(0, 40, 6, 9))
    a[:, 0] = 0
    a[1] = a[0]
    gradient = jax.jit(jax.grad(metrics.distance_correlation))
    copies = gradient(a, b)
    a[1, 0] = 1e-12
    np.testing.assert_allclose(gradient(a, b), copies, atol=1e-6)


@pytest.mark.slow
def test_a_grid_has_the_gradient_of_its_pairs():
    a, b = (np.float32(x) for x in oracles.related(0, 40, 6, 9))
    grid = functools.partial(metrics.layer_grid, metric="distance_correlation")
    found = jax.jit(jax.grad(lambda a: grid([a], [b, b]).mean()))(a)
    expected = jax.jit(jax.grad(metrics.distance_correlation))(a, b)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("width", [12, 50])
def test_no_gradient_of_procrustes_hands_lapack_a_batch(width):
    x = np.zeros((3, 40, width), np.float32)
    for function in (
        jax.vmap(jax.grad(metrics.procrustes, argnums=(0, 1))),
        jax.grad(lambda a, b: jax.vmap(metrics.procrustes)(a, b).sum()),
        jax.grad(lambda a, b: metrics.layer_grid(list(a), list(b), metric="procrustes").sum()),
    ):
        assert set(lapack_operands(function, x, x)) == {2}


@pytest.mark.parametrize("name", ["mutual_knn", "svcca", "pwcca", "rsa", "information_imbalance"])
def test_a_metric_with_no_gradient_says_so_but_can_be_logged(name):
    a, b = (np.float32(x) for x in oracles.related(0))
    function = getattr(metrics, name)
    for loss in (function, lambda a, b: metrics.layer_grid(a, b, metric=name).sum()):
        with pytest.raises(ValueError, match="^This metric has no gradient; for a loss, use cka"):
            jax.eval_shape(jax.grad(jax.jit(loss)), a, b)
    logged = jax.grad(jax.jit(lambda a: (a.sum(), function(a, b))), has_aux=True)
    assert jax.eval_shape(logged, a)[1].shape == ()


@pytest.mark.parametrize("name", ["linear_predictivity", "unit_matching"])
@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_metric_that_cannot_be_traced_says_so(name, transform):
    with pytest.raises(ValueError, match=f"^{name} .* cannot be traced by jax.jit, vmap or grad"):
        transform(getattr(metrics, name))(*oracles.related(0))


@pytest.mark.slow
def test_the_example_raises_its_students_held_out_cka():
    path = Path(__file__).parents[1] / "examples" / "distillation.py"
    before, after = runpy.run_path(str(path))["main"]()
    assert after > max(before + 0.2, 0.8)
    assert len(path.read_text().splitlines()) < 60
