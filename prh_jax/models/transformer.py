"""A pre-norm decoder-only transformer (GPT-2's, without biases) that exposes its activations.

A "point" is a named place in the forward pass whose activations can be read or changed.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from prh_jax.backend.layers import causal_attention, dot_general

Activations = Float[Array, "batch time _"]
# Records the activations at a named point, and returns them with any intervention added.
Point = Callable[[str, Activations], Activations]

KERNEL_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "normal")  # LeCun's
# With nanoGPT's standard deviation of 0.02, the text model learns several times more slowly.
EMBEDDING_INIT = nn.initializers.normal(1.0)
_NANOGPT_SCALE = 0.02

Initializer = nn.initializers.Initializer


class Initializers(NamedTuple):
    embedding: Initializer
    kernel: Initializer
    residual: Initializer  # of the kernels that write to the residual stream

    @classmethod
    def named(cls, name: str, layers: int) -> "Initializers":
        if name == "lecun":
            return cls(EMBEDDING_INIT, KERNEL_INIT, KERNEL_INIT)
        scales = _NANOGPT_SCALE, _NANOGPT_SCALE, _NANOGPT_SCALE / (2 * layers) ** 0.5
        return cls(*map(nn.initializers.normal, scales))


BLOCK_POINTS = (
    "pre_attn_norm",
    "attn",
    "post_attn",
    "pre_ffn_norm",
    "mlp_fc",
    "mlp_proj",
    "post_mlp",
)


def probe_points(layers: int) -> tuple[str, ...]:
    """The names of the points, in the order of the forward pass."""
    inner = (f"layer{i}_{point}" for i in range(layers) for point in BLOCK_POINTS)
    return ("embedding", *inner, "final_ln", "lm_head")


def residual_points(layers: int) -> tuple[str, ...]:
    """The points that lie on the residual stream."""
    return tuple(p for p in probe_points(layers) if p == "embedding" or "_post_" in p)


def _dense(features: int, dtype: DTypeLike, init: Initializer, name: str) -> nn.Dense:
    return nn.Dense(
        features,
        use_bias=False,
        dtype=dtype,
        kernel_init=init,
        dot_general=dot_general,
        name=name,
    )


class Attention(nn.Module):
    """Causal multi-head self-attention."""

    heads: int
    dtype: DTypeLike
    inits: Initializers

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        batch, time, width = x.shape
        qkv = _dense(3 * width, self.dtype, self.inits.kernel, "qkv")(x)
        mixed = causal_attention(qkv.reshape(batch, time, 3, self.heads, width // self.heads))
        return _dense(width, self.dtype, self.inits.residual, "out")(mixed.reshape(x.shape))


class Mlp(nn.Module):
    """Two dense layers with a GELU between them, four times as wide inside."""

    dtype: DTypeLike
    inits: Initializers

    @nn.compact
    def __call__(self, x: Activations, point: Point) -> Activations:
        width = x.shape[-1]
        x = point("mlp_fc", _dense(4 * width, self.dtype, self.inits.kernel, "fc")(x))
        return _dense(width, self.dtype, self.inits.residual, "proj")(nn.gelu(x))


class Block(nn.Module):
    """x + Attention(LayerNorm(x)), and then x + Mlp(LayerNorm(x))."""

    heads: int
    dtype: DTypeLike
    inits: Initializers

    @nn.compact
    def __call__(self, x: Activations, point: Point) -> Activations:
        h = nn.LayerNorm(use_bias=False, dtype=self.dtype, name="pre_attn_norm")(x)
        h = Attention(self.heads, self.dtype, self.inits, name="attn")(point("pre_attn_norm", h))
        x = point("post_attn", x + point("attn", h))

        h = nn.LayerNorm(use_bias=False, dtype=self.dtype, name="pre_ffn_norm")(x)
        h = Mlp(self.dtype, self.inits, name="mlp")(point("pre_ffn_norm", h), point)
        return point("post_mlp", x + point("mlp_proj", h))


class Transformer(nn.Module):
    """Predicts each next token.

    Attributes:
      vocabulary: the number of different tokens.
      context: the length of the longest sequence, in tokens.
      width: the size of the residual stream; a multiple of `heads`.
      layers: the number of blocks.
      heads: the number of attention heads in each block.
      dtype: the type in which the layers compute. Parameters and logits are always float32.
      initializer: "lecun", with embeddings of unit variance, or "nanogpt".
      tied_head: whether the logits are read with the tokens' embeddings.
    """

    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    dtype: DTypeLike = "float32"
    initializer: str = "lecun"
    tied_head: bool = False

    def example(self) -> Int[Array, "1 time"]:
        """A dummy input for `init`."""
        return jnp.zeros((1, self.context), jnp.int8)

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch time"], push: Mapping[str, Activations] | None = None
    ) -> tuple[Float[Array, "batch time vocabulary"], dict[str, Activations]]:
        """The logits of each next token, and the activations at every point.

        Args:
          tokens: the sequences, of at most `context` tokens.
          push: an intervention: for a point's name, what to add to the activations there.
        """
        activations = {}

        def point(name: str, x: Activations, layer: int | None = None) -> Activations:
            name = name if layer is None else f"layer{layer}_{name}"
            activations[name] = x + push[name] if push and name in push else x
            return activations[name]

        inits = Initializers.named(self.initializer, self.layers)
        embed = functools.partial(nn.Embed, features=self.width, embedding_init=inits.embedding)
        table = embed(self.vocabulary, name="tokens").embedding
        # Not a lookup, whose gradient is a scatter-add, which a GPU sums in no fixed order.
        x = nn.one_hot(tokens, self.vocabulary) @ table
        x = x + embed(self.context, name="positions")(jnp.arange(tokens.shape[1]))
        x = point("embedding", x)

        for i in range(self.layers):
            block = Block(self.heads, self.dtype, inits, name=f"layer{i}")
            x = block(x, functools.partial(point, layer=i))

        x = point("final_ln", nn.LayerNorm(use_bias=False, dtype=self.dtype, name="final_ln")(x))
        if self.tied_head:
            logits = x @ table.T
        else:
            logits = _dense(self.vocabulary, self.dtype, inits.kernel, "lm_head")(x)
        return point("lm_head", logits.astype(jnp.float32)), activations
