"""Initial weights, drawn on the host.

They are then the same on every device and JAX version, and spare a compilation that on a CPU takes
longer than the training step's.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import PyTree


def initial_params(model: nn.Module, rng: np.random.Generator) -> PyTree:
    def draw(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        match path[-1].key:
            case "scale":
                return np.ones(like.shape, like.dtype)
            case "bias":
                return np.zeros(like.shape, like.dtype)
            case "kernel":  # He's variance for convolutions, LeCun's for dense layers
                variance = (2 if like.ndim == 4 else 1) / math.prod(like.shape[:-1])
            case _:  # embeddings: with nanoGPT's 0.02 the text model learns several times slower
                variance = 1
        return rng.normal(0, variance**0.5, like.shape).astype(like.dtype)

    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), model.example()))
    return jax.tree.map_with_path(draw, shapes)
