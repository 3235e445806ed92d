"""Rounding takes no score out of its range, and the clip that ensures it loses no gradient."""

import jax
import numpy as np
import pytest

from prh_jax import metrics
from prh_jax.metrics import grid
from prh_jax.metrics.numerics.float32 import clipped
from prh_jax.settings.known_metrics import BUILT_IN

# Several, since only some round upwards.
LAYERS = list(np.random.default_rng(0).normal(size=(12, 60, 8)).astype(np.float32))
QUICK = ("cka", "procrustes")


def assert_at_the_bound(scores):
    scores = np.asarray(scores, float)
    assert scores.max() <= 1 and scores.min() > 1 - 1e-5


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in BUILT_IN
        if name not in ("cycle_knn", "information_imbalance", "linear_predictivity")
    ],
)
def test_a_layer_against_itself_scores_at_most_one(name):
    if function := getattr(metrics, name, None):
        assert_at_the_bound([function(x, x) for x in LAYERS])
    null = grid.permuted_grids(LAYERS, LAYERS, name, np.tile(np.arange(len(LAYERS[0])), (2, 1)))
    assert_at_the_bound(np.diagonal(null, axis1=1, axis2=2))
    assert_at_the_bound(np.diagonal(metrics.layer_grid(LAYERS, LAYERS, metric=name)))


@pytest.mark.parametrize("name", QUICK)
def test_a_traced_score_is_at_most_one(name):
    score = jax.jit(lambda x: getattr(metrics, name)(x, 3 * x))
    assert_at_the_bound([score(x) for x in LAYERS])


@pytest.mark.parametrize("unbiased", [False, True])
def test_running_cka_is_at_most_one(unbiased):
    running = [metrics.RunningCKA(unbiased) for _ in LAYERS]
    for each, x in zip(running, LAYERS, strict=True):
        each.update(x, 3 * x.astype(float))
    assert_at_the_bound([each.result() for each in running])


@pytest.mark.slow
def test_cka_of_uncorrelated_features_is_not_negative():
    centred = (x - x.mean(axis=0) for x in LAYERS)
    bases = [np.tile(np.linalg.qr(x)[0], 30) for x in centred]  # wide, for the route by kernels
    scores = [float(metrics.cka(x[:, ::2], x[:, 1::2])) for x in bases]
    assert min(scores) >= 0 and max(scores) < 1e-5


@pytest.mark.parametrize("score", [0.5, 1.0, 1.000001])
def test_the_clip_keeps_first_and_second_derivatives(score):
    def cubed(x):
        return clipped(x**3, 0, 1)

    assert cubed(np.float32(score)) <= 1
    assert jax.grad(cubed)(score) == pytest.approx(3 * score**2)
    assert jax.hessian(cubed)(score) == pytest.approx(6 * score)
