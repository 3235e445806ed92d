import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small_task
from flax.traverse_util import flatten_dict
from scipy import special, stats

from prh_jax import metrics, probes
from prh_jax.backend import cpu_layers, devices, layers
from prh_jax.models import convnet, readout, transformer
from prh_jax.models.convnet import Autoencoder, Encoder
from prh_jax.models.transformer import Transformer, probe_points
from prh_jax.studies.game_models.data import split
from prh_jax.studies.game_rules import tictactoe
from prh_jax.training.step import initial_params


def network(modality, width=16):
    sizes = {"text": (10, 37), "image": (4, 82)}[modality]
    model = Transformer(*sizes, width=width, layers=2, heads=2)
    return model, initial_params(model, np.random.default_rng(0))


@pytest.fixture(scope="module")
def games():
    return split(tictactoe.WORLD.all_games(), 0.1, 0)[1][:5000]


@pytest.mark.parametrize(
    ("module", "name", "model", "changed"),
    [
        (transformer, "KERNEL_INIT", Transformer(3, 5, 2, 1, 1), 5),
        (transformer, "EMBEDDING_INIT", Transformer(3, 7, 2, 1, 1), 2),
        (convnet, "CONV_INIT", Autoencoder((2, 2, 1), (3,), 5), 2),
        (convnet, "DENSE_INIT", Encoder((2, 2, 1), (3,), 7), 1),
    ],
)
def test_editing_an_initialiser_changes_the_initial_weights(
    monkeypatch, module, name, model, changed
):
    # No other test uses these sizes, whose edited `init` stays in JAX's cache.
    monkeypatch.setattr(module, name, nn.initializers.constant(7))
    params = initial_params(model, np.random.default_rng(0))
    assert sum((x == 7).all() for x in jax.tree.leaves(params)) == changed


@pytest.mark.slow
@pytest.mark.parametrize("model", [Transformer(16, 16, 32, 1, 2), Autoencoder((8, 8, 3), (16,), 8)])
def test_initial_weights_are_normal_with_he_or_lecun_or_unit_variance(model):
    for path, x in flatten_dict(initial_params(model, np.random.default_rng(0))).items():
        if path[-1] in ("scale", "bias"):
            assert (x == (path[-1] == "scale")).all()
            continue
        variance = (2 if x.ndim == 4 else 1) / np.prod(x.shape[:-1])
        unit = x.ravel() / (1 if path[-1] == "embedding" else variance**0.5)
        assert stats.kstest(unit, "norm").pvalue > 1e-3, path
        assert np.abs(unit).max() > 2.3, path  # beyond the bound of a truncated normal


def test_every_point_is_causal_and_the_residuals_add_up(games):
    model, params = network("text")
    tokens = tictactoe.TEXT.encode(games[:4])
    changed = tokens.copy()
    changed[:, 20:] = (changed[:, 20:] + 1) % 10
    apply = jax.jit(model.apply)
    before, after = (jax.device_get(apply(params, x)[1]) for x in (tokens, changed))
    assert len(probe_points(2)) == 17 and set(before) == set(probe_points(2))
    for point in before:
        np.testing.assert_array_equal(before[point][:, :20], after[point][:, :20])
        assert not np.allclose(before[point][:, 20], after[point][:, 20])
    for total, parts in {
        "layer0_post_attn": ("embedding", "layer0_attn"),
        "layer1_post_mlp": ("layer1_post_attn", "layer1_mlp_proj"),
    }.items():
        np.testing.assert_allclose(before[total], sum(before[part] for part in parts), atol=1e-5)


def test_readouts(games):
    model, params = network("text")
    tokens, last = tictactoe.TEXT.encode(games[:45]), 4 * tictactoe.WORLD.lengths(games[:45]) - 1
    assert (tokens[np.arange(45), last] != 1).all()
    read = readout.read_tokens(model, params, tokens, {"last": last})
    table, positions = (params["params"][name]["embedding"] for name in ("tokens", "positions"))
    embedded = table[tokens] + positions
    assert tuple(read["mean"]) == probe_points(2)
    np.testing.assert_allclose(read["mean"]["embedding"], embedded.mean(axis=1), atol=1e-5)
    np.testing.assert_allclose(read["last"]["embedding"], embedded[np.arange(45), last], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("modality", "published"), [("text", 0.545), ("image", 0.522)])
def test_the_embedding_probe_scores_as_published(games, modality, published):
    model, params = network(modality)
    x = readout.read_tokens(model, params, getattr(tictactoe, modality.upper()).encode(games), {})[
        "mean"
    ]
    result = probes.cross_validate(
        x["embedding"], tictactoe.WORLD.states(games).reshape(-1, 9, 9)[:, -1]
    )
    assert result.accuracy.mean() == pytest.approx(published, abs=0.015)


def test_ties_in_real_activations_create_no_alignment(games):
    model, params = network("image")
    games = games[:500]
    x = readout.read_tokens(model, params, tictactoe.IMAGE.encode(games), {})["mean"]["embedding"]
    # One value for each length, but for the rounding of sums taken in different orders.
    assert len(np.unique(x, axis=0)) > 5 == len(np.unique(tictactoe.WORLD.lengths(games)))
    for center in (False, True):
        assert metrics.tied_share(x, center=center) > 0.95
        result = metrics.calibrate(x, x, groups=tictactoe.WORLD.lengths(games), center=center)
        assert abs(result.score - result.chance) < 4 * result.null.std()


@pytest.mark.slow
def test_samples_follow_the_model():
    model, params = network("text")
    tokens = readout.sample(model, params, start=0, count=400, seed=0)
    logits = jax.jit(model.apply)(params, tokens[:1])[0][0, 0]
    shares = np.bincount(tokens[:, 1], minlength=10) / 400
    np.testing.assert_allclose(shares, special.softmax(logits), atol=0.07)


def values_and_gradients(function, *inputs):
    def total(*inputs):
        result = function(*inputs)
        return jnp.sin(result).sum(), result

    with jax.default_matmul_precision("highest"):
        return jax.tree.leaves(jax.jit(jax.grad(total, range(len(inputs)), has_aux=True))(*inputs))


def test_attention_by_products_equals_the_library():
    qkv = np.random.default_rng(0).normal(size=(2, 7, 3, 2, 4)).astype(np.float32)

    def library(qkv):
        return jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)

    ours, theirs = (values_and_gradients(f, qkv) for f in (cpu_layers.attention, library))
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 8), (8, 3), (400, 3), (260, 256)])
def test_the_cpu_product_equals_the_library(inputs, outputs):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, inputs)).astype("f4")
    kernel = rng.normal(size=(inputs, outputs)).astype("f4") / inputs**0.5
    found, expected = (values_and_gradients(f, x, kernel) for f in (cpu_layers.product, jnp.matmul))
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=2e-5 * np.abs(theirs).max())


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (3, 16), (3, 20), (20, 4)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_cpu_convolution_equals_the_library(stride, inputs, outputs):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 8, 6, inputs)).astype(np.float32)
    kernel = rng.normal(size=(2 * stride, 2 * stride, inputs, outputs)).astype("f4") / inputs

    def library(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, layout)

    expected = values_and_gradients(library, x, kernel)
    for matmul in (jnp.matmul, cpu_layers.product):
        convolve = functools.partial(cpu_layers.convolve, stride=stride, matmul=matmul)
        ours = values_and_gradients(convolve, x, kernel)
        for mine, theirs in zip(ours, expected, strict=True):
            np.testing.assert_allclose(mine, theirs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Transformer(4, 6, 8, 1, 2), Autoencoder((8, 8, 1), (4, 20), 3)])
def test_models_keep_every_kind_of_derivative_outside_the_training_step(model):
    rng = np.random.default_rng(0)
    params, x = initial_params(model, rng), rng.integers(4, size=model.example().shape, dtype="u1")

    def gradient(params, x=x):
        return jax.grad(lambda params: jnp.sin(model.apply(params, x)[0]).sum())(params)

    # The gradient's derivative along itself, in forward and in reverse mode.
    plain = jax.jit(gradient)(params)
    forward = jax.jit(lambda p: jax.jvp(gradient, (p,), (plain,))[1])(params)
    (reverse,) = jax.jit(lambda p: jax.vjp(gradient, p)[1](plain))(params)
    with layers.reverse_mode_only():
        tuned = jax.jit(gradient)(params)
    with jax.set_mesh(devices.make_mesh(1)):
        mapped = jax.shard_map(gradient, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        shared = jax.jit(mapped)(params, x)
    for found, expected in ((forward, reverse), (tuned, plain), (shared, plain)):
        found, expected = small_task.flat(found), small_task.flat(expected)
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has written-out gradients")
def test_a_model_traced_for_training_is_traced_again_for_other_uses():
    model = Transformer(4, 6, 8, 1, 2)
    params, apply = initial_params(model, np.random.default_rng(0)), jax.jit(model.apply)
    with layers.reverse_mode_only():
        assert "custom_vjp" in str(jax.make_jaxpr(apply)(params, model.example()))
    assert "custom_vjp" not in str(jax.make_jaxpr(apply)(params, model.example()))


@pytest.mark.slow
def test_nanogpts_initialiser_and_tied_head():
    model = Transformer(50, 40, 128, 2, 4, initializer="nanogpt", tied_head=True)
    tokens = np.arange(40)[None]
    (logits, points), variables = model.init_with_output(jax.random.key(0), tokens)
    weights = variables["params"]
    table, mlp = weights["tokens"]["embedding"], weights["layer1"]["mlp"]
    deviations = [float(x.std()) for x in (table, mlp["fc"]["kernel"], mlp["proj"]["kernel"])]
    assert deviations == pytest.approx([0.02, 0.02, 0.01], rel=0.05) and "lm_head" not in weights
    np.testing.assert_allclose(logits, np.asarray(points["final_ln"]) @ table.T, atol=1e-5)
