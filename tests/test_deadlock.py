"""Batched LAPACK calls can deadlock XLA's thread pool, and Ctrl-C must not wait for workers."""

import functools
import json
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import oracles
import pytest

from prh_jax import metrics, probes
from prh_jax.backend import devices, threads

SIDE_BY_SIDE = """
import concurrent.futures
import json
import numpy as np
from prh_jax import metrics

r = np.random.default_rng(0)
a, b = (list(r.random((25, 400, 32), np.float32)) for _ in "ab")
wide = list(r.random((2, 400, 256), np.float32))
jobs = [(a, b, "svcca"), (wide, wide, "procrustes")] * 2
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    results = pool.map(lambda x: metrics.calibrate(*x[:2], metric=x[2], permutations=19), jobs)
print(json.dumps([[x.score, *x.null, *x.grid.flat] for x in results]))
"""


def lapack_operands(function, *arguments):
    """The number of axes of the first operand of each LAPACK call in the CPU's program."""
    text = jax.export.export(jax.jit(function), platforms=["cpu"])(*arguments).mlir_module()
    return [shape.count("x") for shape in re.findall(r"@lapack_.*? : \(tensor<(.*?)>", text)]


@pytest.mark.parametrize("metric", ["svcca", "pwcca", "procrustes"])
def test_no_grid_hands_lapack_a_batch_even_under_vmap(metric):
    layers = [np.zeros((3, 700, 12), np.float32)] * 2
    grid = jax.vmap(functools.partial(metrics.layer_grid, metric=metric))
    assert set(lapack_operands(grid, layers, layers)) == {2}


@pytest.mark.slow
def test_no_other_metric_or_probe_hands_lapack_a_batch():
    x, labels = np.zeros((3, 40, 50), np.float32), np.zeros((3, 40), np.int32)
    assert set(lapack_operands(jax.vmap(metrics.procrustes), x, x)) == {2}
    svm = jax.vmap(functools.partial(probes.fit_linear_svm, num_classes=2))
    assert set(lapack_operands(lambda *data: svm(*data).weights, x[..., :5], labels)) == {2}
    for metric in ("cka", "rbf_cka", "rsa", "cknna"):
        grid = jax.vmap(functools.partial(metrics.layer_grid, metric=metric))
        assert not lapack_operands(grid, x, x)


@pytest.mark.slow
def test_nulls_finish_side_by_side_in_the_callers_threads():
    out = subprocess.check_output([sys.executable, "-c", SIDE_BY_SIDE], text=True, timeout=400)
    svcca, procrustes, *again = json.loads(out)
    assert [svcca, procrustes] == again
    assert 0.1 < svcca[0] < 0.25 and procrustes[0] == pytest.approx(1, abs=1e-4)


def test_a_metric_that_factorises_has_a_gradient():
    a, b = (x.astype(np.float32) for x in oracles.related(0))
    step = np.random.default_rng(0).normal(size=a.shape)
    ahead, behind = (oracles.procrustes(a + size * step, b) for size in (1e-5, -1e-5))
    slope = (jax.grad(metrics.procrustes)(a, b) * step).sum()
    assert slope == pytest.approx((ahead - behind) / 2e-5, rel=1e-2)


def test_an_interruption_does_not_wait_for_workers_and_stops_nested_ones(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 2)
    # Both inner workers must have begun: one that had not would be cancelled, and end its caller.
    running = threading.Barrier(3)
    release, finished, begun = threading.Event(), threading.Event(), []

    def inner(item):
        begun.append(item)
        running.wait(60)
        release.wait(60)

    def outer(interrupts):
        if interrupts:
            running.wait(60)
            raise KeyboardInterrupt
        try:
            threads.concurrently(inner, range(50))
        finally:
            finished.set()

    with pytest.raises(KeyboardInterrupt):
        threads.concurrently(outer, [False, True])
    assert not finished.is_set()
    release.set()
    assert finished.wait(60) and len(begun) == 2
