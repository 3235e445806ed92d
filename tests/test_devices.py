import functools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import on_devices
import programs
import pytest
import small_task
import threadpoolctl

from prh_jax import metrics, probes
from prh_jax.backend import devices, threads
from prh_jax.config import Train
from prh_jax.models.convnet import Autoencoder
from prh_jax.models.transformer import Transformer
from prh_jax.training import objectives, step


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    programs.finish(programs.start(folder, devices=8, module="on_devices"))
    return folder


@pytest.fixture(scope="module")
def found(eight):
    with jax.default_matmul_precision("highest"):
        return on_devices.measure(), json.loads((eight / "found.json").read_text())


@pytest.mark.slow
def test_losses_and_metrics_are_the_same_on_one_device_and_on_eight(found):
    one, many = found
    assert one["neighbours"] == many["neighbours"]
    for name in set(one) - {"flops", "frames"}:
        np.testing.assert_allclose(many[name], one[name], rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_each_device_holds_and_works_on_its_own_share_of_the_batch(found):
    one, many = found
    assert (one["frames"], many["frames"]) == ([16], [2] * 8)
    if jax.default_backend() == "cpu":
        assert all(many["flops"][name] < flops / 3 for name, flops in one["flops"].items())


@pytest.mark.slow
def test_a_checkpoint_from_eight_devices_resumes_on_one(eight, tmp_path):
    assert (eight / "checkpoints" / "text-seed0" / "30").exists()
    with jax.default_matmul_precision("highest"):
        resumed, whole = small_task.fit(eight), small_task.fit(tmp_path)
    np.testing.assert_allclose(resumed.history.iloc[:, 3:], whole.history.iloc[:, 3:], rtol=1e-5)
    np.testing.assert_allclose(*(small_task.flat(x.params()) for x in (resumed, whole)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_programs_lower_for_accelerators(platform, monkeypatch):
    # The code picks an accelerator's convolution, attention, block sizes and dtype by this.
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))

    def lowered(function, *arguments):
        exported = jax.export.export(jax.jit(function), platforms=[platform])(*arguments)
        assert exported.platforms == (platform,)
        return exported.mlir_module()

    def advance(recipe, state, batches):
        return step.advance(recipe, state, batches, 1)[1]

    # Shapes that no other test uses, so that no trace made for a CPU is reused.
    size = {"tpu": 24, "cuda": 40}[platform]
    recipe = step.Recipe.of(Transformer(4, 82, size, 2, 2), objectives.NextToken(), Train())
    state = step.initialise(recipe, np.random.default_rng(0))
    assert "bf16" in lowered(functools.partial(advance, recipe, state), np.zeros((2, 8, 82), "i1"))
    for _, recipe, state, batches in on_devices.video_steps():
        exact = step.Recipe.of(recipe.model, recipe.objective, Train(steps=size, dtype="float32"))
        text = lowered(functools.partial(advance, exact, state), batches)
        products = [x for x in text.splitlines() if ".dot_general" in x or ".convolution" in x]
        assert products and all("HIGHEST" in line for line in products)
        recipe = step.Recipe.of(recipe.model, recipe.objective, Train(steps=size))
        assert "convolution" in lowered(functools.partial(advance, recipe, state), batches)

    x, labels = np.zeros((100 * size, 5), np.float32), np.zeros((100 * size, 9), np.int32)
    assert "dot_general" not in lowered(metrics.tied_share, x)  # so few rows take no tiles
    many = np.tile(x, (20, 1))
    (product, *others) = re.findall("stablehlo.dot_general.*", lowered(metrics.tied_share, many))
    assert {"tpu": "xbf16>", "cuda": "xf16>"}[platform] in product and not others
    svm = functools.partial(probes.fit_linear_svm, num_classes=3)
    for text in (
        lowered(metrics.cka, x, x),
        lowered(lambda x, labels: svm(x, labels).weights, x, labels),
    ):
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_training_with_an_accelerators_layers_follows_the_cpus(monkeypatch):
    def losses(**settings):
        rng, train = np.random.default_rng(0), Train(steps=6, **settings)
        frames = rng.integers(256, size=(8, 16, 16, 1), dtype=np.uint8)
        for model, objective, batch in (
            (Transformer(10, 37, 16, 1, 2), objectives.NextToken(), small_task.TOKENS[:8]),
            (Autoencoder((16, 16, 1), (4, 4), 8), on_devices.Reconstruction(), frames),
        ):
            recipe = step.Recipe.of(model, objective, train)
            yield step.advance(recipe, step.initialise(recipe, rng), np.stack([batch] * 6), 6)[1]

    expected = np.array([*losses(dtype="float32")])
    assert (expected[:, -1] < 0.97 * expected[:, 0]).all()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # Another `eval_every` is another recipe, so that the CPU's trace is not reused.
    np.testing.assert_allclose([*losses(dtype="float32", eval_every=7)], expected, rtol=1e-3)
    rounded = np.array([*losses(eval_every=7)])
    assert 1e-5 < np.abs(rounded / expected - 1).max() < 0.03


def allowed(_=None):
    found = threadpoolctl.threadpool_info()
    return {library["num_threads"] for library in found if library["user_api"] == "blas"}


def test_workers_share_the_blas_threads_and_give_them_back(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 2)

    def nested(_):
        return threads.concurrently(allowed, range(2))

    threads.concurrently(allowed, range(2))  # loads every library that the limit applies to
    with threadpoolctl.threadpool_limits(4, "blas"):
        assert threads.concurrently(nested, range(3)) == [[{2}, {2}]] * 3
        assert threads.concurrently(allowed, range(1)) == [{4}]
        with pytest.raises(ZeroDivisionError):
            threads.concurrently(lambda x: 1 / x, range(2))
        assert allowed() == {4}


@pytest.fixture
def four_blas_threads():
    threads._blas_libraries()
    with threadpoolctl.threadpool_limits(None):  # only to restore the numbers
        # From a thread that ends, since threadpoolctl heeds no other while that one lives.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpoolctl.threadpool_limits, 4, "blas").result()
        yield


def test_a_call_keeps_its_share_of_blas_when_an_earlier_one_ends(monkeypatch, four_blas_threads):
    monkeypatch.setattr(devices, "cores", lambda: 2)
    first_began, second_began = threading.Event(), threading.Event()

    def until_the_second_begins(_):
        first_began.set()
        assert second_began.wait(60)

    def after_the_first_ends(_):
        second_began.set()
        first.result(60)
        return allowed()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(threads.concurrently, until_the_second_begins, range(2))
        assert first_began.wait(60)
        assert threads.concurrently(after_the_first_ends, range(2)) == [{2}, {2}]
        assert allowed() == {4}
