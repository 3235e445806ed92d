"""A pre-norm decoder-only transformer that exposes every probe point."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from prh_jax.models import layers

BLOCK_POINTS = (
    "pre_attn_norm",
    "attn",
    "post_attn",
    "pre_ffn_norm",
    "mlp_fc",
    "mlp_proj",
    "post_mlp",
)
_PLAIN: tuple = (layers.plain_product, nn.gelu, partial(nn.LayerNorm, use_bias=False))
_FOR_CPU: tuple = (layers.product, layers.gelu, layers.LayerNorm)


def probe_points(layers: int) -> tuple[str, ...]:
    """The names of the probe points, in the order of the forward pass."""
    inner = (f"layer{i}_{point}" for i in range(layers) for point in BLOCK_POINTS)
    return ("embedding", *inner, "final_ln", "lm_head")


def residual_points(layers: int) -> tuple[str, ...]:
    """The probe points that lie on the residual stream."""
    return tuple(p for p in probe_points(layers) if p == "embedding" or "_post_" in p)


class Transformer(nn.Module):
    """Predicts each next token.

    `push` adds an array of shape [batch, time, width] to the activations at a named point.
    """

    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    dtype: Any = "float32"
    cpu_gradients: bool = False

    def example(self) -> Int[Array, "1 time"]:
        return jnp.zeros((1, self.context), jnp.int8)

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch time"], push: Mapping[str, Array] | None = None
    ) -> tuple[Float[Array, "batch time vocabulary"], dict[str, Float[Array, "batch time _"]]]:
        batch, time = tokens.shape
        activations = {}
        product, gelu, make_norm = _FOR_CPU if self.cpu_gradients else _PLAIN

        def point(name: str, x: Array) -> Array:
            if push and name in push:
                x = x + push[name].reshape(x.shape)
            activations[name] = x.reshape(batch, time, -1)
            return x

        def dense(name: str, features: int, x: Array) -> Array:
            layer = nn.Dense(features, False, self.dtype, dot_general=product, name=name)
            return layer(x)

        def norm(name: str, x: Array) -> Array:
            return point(name, make_norm(dtype=self.dtype, name=name)(x))

        unit = nn.initializers.normal(1.0)
        table = self.param("tokens", unit, (self.vocabulary, self.width))
        positions = self.param("positions", unit, (self.context, self.width))
        # A product, since the gradient of a gather is a slow scatter.
        x = product(jax.nn.one_hot(tokens.ravel(), self.vocabulary, dtype=table.dtype), table)
        x = point("embedding", (x.reshape(batch, time, -1) + positions[:time]).reshape(x.shape))
        for i in range(self.layers):
            at = f"layer{i}_"
            h = dense(at + "qkv", 3 * self.width, norm(at + "pre_attn_norm", x))
            h = layers.causal_attention(h.reshape(batch, time, 3, self.heads, -1)).reshape(x.shape)
            h = point(at + "attn", dense(at + "attn", self.width, h))
            x = point(at + "post_attn", x + h)
            h = dense(at + "mlp_fc", 4 * self.width, norm(at + "pre_ffn_norm", x))
            h = dense(at + "mlp_proj", self.width, gelu(point(at + "mlp_fc", h)))
            x = point(at + "post_mlp", x + point(at + "mlp_proj", h))
        logits = dense("lm_head", self.vocabulary, norm("final_ln", x))
        point("lm_head", logits.astype(jnp.float32))
        return activations["lm_head"], activations
