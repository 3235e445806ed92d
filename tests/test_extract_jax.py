"""`extract` of linen modules, NNX modules and functions, against forward passes in NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_networks as networks
import numpy as np
import programs
import pytest
from flax import nnx
from jax_networks import Linen, Nnx, X, assert_same, by_hand, variables
from PIL import Image

from prh_jax import extract
from prh_jax.errors import UserError


@pytest.mark.parametrize("batch_size", [1, 5, 13, None])
@pytest.mark.parametrize("kind", ["linen", "nnx", "function"])
def test_it_equals_a_plain_forward_pass(kind, batch_size):
    networks.check(kind, batch_size)


@pytest.mark.slow
def test_four_devices_give_the_same_without_pytorch():
    out, _ = programs.finish(programs.start(devices=4, module="jax_networks"))
    assert out.split() == ["4", "False"]


@pytest.mark.parametrize("n", [1, 2, 3, 4, 8])
def test_every_row_is_read_once_by_one_program(n):
    sizes = []

    def double(x):
        sizes.append(len(x))
        return {"z": 2 * x, "a": x}

    rows = np.arange(n, dtype=np.float32)[:, None]
    for given in (rows, list(rows)):
        assert_same(extract(double, given, batch_size=4), {"z": 2 * rows, "a": rows})
    # Each call traces the batch, and the next size up to find the batch axis.
    assert len(sizes) == 4 and sizes[0] <= 4


def test_products_are_asked_for_in_full_float32():
    seen = set()

    class Recording(nn.Module):
        @nn.compact
        def __call__(self, x):
            (product,) = jax.make_jaxpr(lambda x: x @ x.T)(x).eqns[-1:]
            seen.add(product.params["precision"])
            return nn.Dense(2)(x)

    x = np.eye(3, dtype="f")
    weights = Recording().init(jax.random.key(0), x)
    assert seen == {None}
    extract(Recording(), x, variables=weights)
    assert (jax.lax.Precision.HIGHEST,) * 2 in seen


def test_an_nnx_module_is_left_as_it_was():
    module = networks.as_nnx(variables())
    before = nnx.clone(module)
    extract(module, X)
    extract(module, X, untrained=True)
    assert type(module.block) is networks.NnxBlock and not module.block.drop.deterministic
    np.testing.assert_array_equal(module(X), before(X))


def test_layers_are_chosen_by_their_paths():
    found = extract(Linen().bind(variables()), X, layers=["head", "block/mlp"])
    assert_same(found, {name: by_hand(variables())[name] for name in ("head", "block/mlp")})
    with pytest.raises(UserError, match="no layer 'block.mlp'.*'block/mlp'"):
        extract(Linen(), X, variables=variables(), layers=["block.mlp"])


def test_a_twin_has_the_modules_own_initialisers():
    twin = extract(Linen(), X, untrained=True, seed=4)
    assert_same(twin, by_hand(Linen().init(jax.random.key(4), X, train=False)))
    trained = networks.as_nnx(variables())
    assert_same(extract(trained, X, untrained=True, seed=4), extract(Nnx(nnx.Rngs(4)), X))


def test_an_nnx_twin_keeps_no_trained_part_that_its_constructor_was_given():
    class Wrapper(nnx.Module):
        def __init__(self, inner, rngs):
            self.inner = inner

        def __call__(self, x):
            return self.inner(x)

    trained = Wrapper(networks.as_nnx(variables()), None)
    with pytest.warns(UserWarning, match="default initialisers"):
        twin = extract(trained, X, untrained=True, seed=4)
    np.testing.assert_allclose(twin["output"], extract(Nnx(nnx.Rngs(4)), X)["output"], atol=1e-6)
    trained.token = nnx.Param(jnp.ones(3))
    with pytest.raises(UserError, match="Only the constructor of Wrapper can draw token"):
        extract(trained, X, untrained=True)


class Tokens(nn.Module):
    deterministic: bool = False

    @nn.compact
    def __call__(self, input_ids):
        x = nn.Embed(9, 3, name="words")(input_ids)
        x += nn.Embed(4, 3, name="places")(jnp.arange(4))
        self.sow("intermediates", "sum", x)
        shared = nn.Dense(3, name="shared")
        return shared(nn.Dropout(0.5, deterministic=self.deterministic, name="drop")(shared(x)))


@pytest.mark.parametrize(
    "pooling, pool",
    [
        (None, lambda x: x.mean(axis=0)),
        ("max", lambda x: x.max(axis=0)),
        ("cls", lambda x: x[0]),
        ("last", lambda x: x[-1]),
        ("mean_after_first", lambda x: x[min(len(x) - 1, 1) :].mean(axis=0)),
    ],
)
def test_padding_is_left_out(pooling, pool):
    ids = np.random.default_rng(0).integers(9, size=(7, 4))
    mask = np.arange(4) < np.array([4, 1, 2, 3, 4, 2, 1])[:, None]
    mask[2] = mask[2, ::-1]
    given = Tokens(True).init(jax.random.key(0), ids)
    inputs = {"input_ids": ids, "attention_mask": mask}
    # The batch has as many rows as the table of places, which is still no layer.
    found = extract(Tokens(), inputs, variables=given, pooling=pooling, batch_size=4)
    assert set(found) == {"words", "shared#1", "shared#2", "drop", "sum", "output"}
    states = np.asarray(Tokens(True).apply(given, ids))
    expected = [pool(x[real]) for x, real in zip(states, mask, strict=True)]
    np.testing.assert_allclose(found["output"], expected, atol=1e-6)


def test_layers_in_a_scan_and_a_remat():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(3, name="mlp")(x), None

    class Deep(nn.Module):
        @nn.compact
        def __call__(self, x):
            axes = {"variable_axes": {"params": 0, "intermediates": 0}}
            stack = nn.scan(Step, **axes, split_rngs={"params": True}, length=2)
            return nn.remat(nn.Dense)(2, name="head")(stack(name="stack")(x, None)[0])

    given = {"params": Deep().init(jax.random.key(0), X)["params"]}
    found = extract(Deep(), X, variables=given)
    assert list(found) == ["stack/mlp#1", "stack/mlp#2", "stack#1", "stack#2", "head", "output"]
    first = given["params"]["stack"]["mlp"]["kernel"][0]
    np.testing.assert_allclose(found["stack#1"], X.mean(axis=1) @ first, atol=1e-6)

    class Rematted(nnx.Module):
        def __init__(self, rngs):
            self.inner, self.outer = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)

        def __call__(self, x):
            return self.outer(nnx.remat(lambda layer, x: layer(x))(self.inner, x))

    module = Rematted(nnx.Rngs(0))
    expected = np.asarray(module(X)).mean(axis=1)
    assert_same(extract(module, X), {"outer": expected, "output": expected})


def test_a_transform_gets_a_photo_as_an_image(tmp_path):
    paths = [tmp_path / f"{shade}.png" for shade in (10, 200, 30)]
    for path in paths:
        Image.new("L", (4, 6), int(path.stem)).save(path)
    found = extract(lambda x: x, paths, transform=lambda image: np.asarray(image, np.float32))
    assert_same(found, {"output": np.repeat([[10], [200], [30]], 3, axis=1)})


class AlwaysTraining(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=False)(x)


@pytest.mark.parametrize(
    "model, inputs, options, message",
    [
        (lambda x: x - x.mean(axis=0), X, {}, "mixes the inputs"),
        (lambda x: x - x.mean(axis=0), X[:2], {}, "mixes the inputs"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), X, {}, "random numbers"),
        (AlwaysTraining(), X, {"variables": {}}, "argument `train`"),
        (Linen(), X, {}, "needs variables="),
        (Linen(), X[..., :2], {"variables": variables()}, "variables do not fit Linen"),
        (jnp.sum, X, {}, "no array with a row for each input"),
        (jnp.log, X, {}, "not finite at output, for input 0"),
        (jnp.sin, X, {"untrained": True}, "is a function"),
        (jnp.sin, ["a text"], {}, "no processor"),
        (jnp.sin, [X[0], X[0, :2]], {}, r"Input 1 has shape \(2, 3\), and input 0 has \(5, 3\)"),
        (jnp.sin, {"a": X, "b": X[:2]}, {}, "a row for each input"),
        (jnp.sin, X, {"revision": "main"}, "revision pins"),
        (Linen, X, {}, "is of type"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(model, inputs, options, message):
    with pytest.raises(UserError, match=message) as error:
        extract(model, inputs, **options)
    assert "\n" not in str(error.value)
