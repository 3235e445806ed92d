"""Running a model over many inputs, in float32 and over the whole mesh."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from prh_jax.backend import choices, devices
from prh_jax.models.transformer import probe_points

Layers = dict[str, Float[np.ndarray, "n d"]]


@jax.jit(static_argnums=(0, 1))
def _apply(function: Callable, model: nn.Module, params: PyTree, batch: PyTree) -> PyTree:
    with jax.default_matmul_precision("highest"):
        return devices.replicate(function(model, params, *batch))


@devices.on_any_mesh
def in_batches(function: Callable, model: nn.Module, params: PyTree, *inputs: PyTree) -> PyTree:
    """`function(model, params, *inputs)` as NumPy arrays, computed a batch of rows at a time.

    The last batch is padded, so that any number of rows needs only one compilation.
    """
    n = len(jax.tree.leaves(inputs)[0])
    size = devices.device_count() * choices.readout_rows()
    params = devices.put(params, P())
    outputs = []
    for start in range(0, n, size):
        rows = np.minimum(np.arange(start, start + size), n - 1)
        batch = devices.put(jax.tree.map(lambda x, rows=rows: x[rows], inputs), P(devices.AXIS))
        outputs.append(jax.device_get(_apply(function, model, params, batch)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:n], *outputs)


def _pool(model: nn.Module, params: PyTree, tokens: Array, places: dict[str, Array]) -> PyTree:
    _, points = model.apply(params, tokens)
    rows = jnp.arange(len(tokens))
    pooled = {
        name: jax.tree.map(lambda x, at=at: x[rows, at], points) for name, at in places.items()
    }
    return pooled | {"mean": jax.tree.map(functools.partial(jnp.mean, axis=1), points)}


def read_tokens(
    model: nn.Module,
    params: PyTree,
    tokens: Int[np.ndarray, "n time"],
    places: Mapping[str, Int[np.ndarray, " n"]],
) -> dict[str, Layers]:
    """Activations by readout and then by point.

    The readouts are "mean", over time, and each entry of `places`: a token index for each row.
    """
    pooled = in_batches(_pool, model, params, tokens, dict(places))
    order = probe_points(model.layers)
    return {name: {point: layers[point] for point in order} for name, layers in pooled.items()}


def _points(model: nn.Module, params: PyTree, frames: Array) -> Any:
    return model.apply(params, frames)[1]


def read_frames(model: nn.Module, params: PyTree, frames: np.ndarray) -> Layers:
    return in_batches(_points, model, params, frames)


def output(model: nn.Module, params: PyTree, inputs: Array) -> Any:
    return model.apply(params, inputs)[0]


def _complete(model: nn.Module, params: PyTree, tokens: Array, noise: Array) -> Array:
    def extend(place: Array, tokens: Array) -> Array:
        logits = output(model, params, tokens)[:, place - 1]
        return tokens.at[:, place].set((logits + noise[:, place]).argmax(-1).astype(tokens.dtype))

    return jax.lax.fori_loop(1, tokens.shape[1], extend, tokens)


def sample(
    model: nn.Module, params: PyTree, start: int, count: int, seed: int
) -> Int[np.ndarray, "count time"]:
    """Sequences drawn from the model at temperature 1, by the Gumbel-max trick."""
    noise = np.random.default_rng(seed).gumbel(size=(count, model.context, model.vocabulary))
    tokens = np.full((count, model.context), start, np.int32)
    return in_batches(_complete, model, params, tokens, noise.astype(np.float32))
