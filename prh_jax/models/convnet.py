"""A convolutional encoder for video frames, and the autoencoder built on it."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from prh_jax.models.convolution import convolve, convolve_on_cpu
from prh_jax.models.layers import product

Frames = UInt8[Array, "batch height width colours"]


def _depth_to_space(x: Array) -> Array:
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height, width, 2, 2, -1).transpose(0, 1, 3, 2, 4, 5)
    return x.reshape(batch, 2 * height, 2 * width, -1)


class _ConvNet(nn.Module):
    frame_shape: tuple[int, ...]
    channels: tuple[int, ...]
    latent: int
    dtype: Any = "float32"
    cpu_gradients: bool = False

    def example(self) -> Frames:
        return jnp.zeros((1, *self.frame_shape), jnp.uint8)

    def _conv(self, name: str, x: Array, features: int, stride: int) -> Array:
        def convolution(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
            return (convolve_on_cpu if self.cpu_gradients else convolve)(x, kernel, stride)

        size = (2 * stride, 2 * stride)
        return nn.Conv(
            features, size, dtype=self.dtype, conv_general_dilated=convolution, name=name
        )(x)

    def _dense(self, name: str, x: Array, features: int) -> Array:
        multiply = product if self.cpu_gradients else None
        return nn.Dense(features, dtype=self.dtype, dot_general=multiply, name=name)(x)

    def _encode(self, frames: Frames) -> Float[Array, "batch latent"]:
        x = frames.astype(self.dtype) / 255
        for i, features in enumerate(self.channels):
            x = nn.relu(self._conv(f"down{i}", x, features, stride=2))
        return self._dense("latent", x.reshape(len(x), -1), self.latent).astype(jnp.float32)


class Encoder(_ConvNet):
    """4 x 4 convolutions of stride 2, one for each entry of `channels`, then a linear map."""

    @nn.compact
    def __call__(self, frames: Frames) -> tuple[Float[Array, "batch latent"], dict[str, Array]]:
        latent = self._encode(frames)
        return latent, {"latent": latent}


class Autoencoder(_ConvNet):
    """The same encoder, then its mirror image. The output is on the scale of 0 to 1."""

    @nn.compact
    def __call__(self, frames: Frames) -> tuple[Array, dict[str, Array]]:
        latent = self._encode(frames)
        height, width = (size >> len(self.channels) for size in self.frame_shape[:2])
        x = self._dense("expand", latent, height * width * self.channels[-1])
        x = x.reshape(len(x), height, width, -1)
        for i, features in enumerate((*self.channels[-2::-1], self.frame_shape[2])):
            x = _depth_to_space(self._conv(f"up{i}", nn.relu(x), 4 * features, stride=1))
        return x.astype(jnp.float32), {"latent": latent}
