"""Small Flax networks with dropout and batch norm, and their forward passes written out by hand.

`python -m jax_networks` checks `extract` on all of this process's devices.
"""

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

from prh_jax import extract

X = np.random.default_rng(0).normal(size=(13, 5, 3)).astype(np.float32)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, name="norm")(x)
        return nn.Dropout(0.5, deterministic=not train, name="drop")(nn.Dense(4, name="mlp")(x))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.relu(nn.Dense(6, kernel_init=nn.initializers.normal(3), name="body")(x))
        return nn.Dense(2, name="head")(Block(name="block")(x, train).mean(axis=1))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.mlp = nnx.BatchNorm(6, rngs=rngs), nnx.Linear(6, 4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.mlp(self.norm(x)))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Linear(3, 6, kernel_init=nn.initializers.normal(3), rngs=rngs)
        self.block, self.head = NnxBlock(rngs), nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.block(nn.relu(self.body(x))).mean(axis=1))


def variables(seed=0):
    """As after training, no bias is zero and no running variance is one."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: Linen().init(jax.random.key(0), X, train=False))
    made = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)
    return made | {"batch_stats": jax.tree.map(np.exp, made["batch_stats"])}


def as_nnx(given):
    module = Nnx(nnx.Rngs(0))
    for collection in given.values():
        nnx.update(module, jax.tree.map(jax.numpy.asarray, collection))
    return module


def by_hand(given, x=X):
    def dense(x, weights):
        return x @ weights["kernel"] + weights["bias"]

    params, statistics = given["params"], given["batch_stats"]["block"]["norm"]
    body, norm = dense(x.astype(float), params["body"]), params["block"]["norm"]
    standard = (body.clip(0) - statistics["mean"]) / np.sqrt(statistics["var"] + 1e-5)
    normed = standard * norm["scale"] + norm["bias"]
    block = dense(normed, params["block"]["mlp"]).mean(axis=1)
    layers = {"body": body.mean(axis=1), "block/norm": normed.mean(axis=1)}
    layers |= dict.fromkeys(("block/mlp", "block/drop", "block"), block)
    return layers | dict.fromkeys(("head", "output"), dense(block, params["head"]))


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in found.items():
        assert values.dtype == np.float32
        np.testing.assert_allclose(values, expected[name], atol=1e-4, rtol=1e-5)


def check(kind, batch_size, given=None):
    given, expected = given or variables(), by_hand(variables())
    if kind == "linen":
        found = extract(Linen(), X, variables=given, batch_size=batch_size)
    elif kind == "nnx":
        found = extract(as_nnx(given), X, batch_size=batch_size)
    else:
        found = extract(lambda x: Linen().apply(given, x, train=False), X, batch_size=batch_size)
        expected = {"output": expected["output"]}
    assert_same(found, expected)


if __name__ == "__main__":
    import sys

    from jax.sharding import PartitionSpec as P

    for kind in ("linen", "nnx", "function"):
        for batch_size in (1, 6, None):
            check(kind, batch_size)
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    sharded = jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, P(*[None] * (x.ndim - 1), "model"))),
        variables(),
    )
    check("linen", 6, sharded)
    with jax.set_mesh(mesh):
        check("linen", 6, sharded)
        extract(Linen(), X, untrained=True)
    print(jax.device_count(), "torch" in sys.modules)
