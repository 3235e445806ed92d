"""A convolutional encoder for video frames, its mirror image, and the autoencoder of the two."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from prh_jax.backend.layers import convolve, dot_general

Frames = UInt8[Array, "batch height width colours"]
Pictures = Float[Array, "batch height width colours"]
Latent = Float[Array, "batch latent"]

CONV_INIT = nn.initializers.variance_scaling(2.0, "fan_in", "normal")  # He's, for a ReLU
DENSE_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "normal")  # LeCun's


class _ConvNet(nn.Module):
    """The sizes that an encoder and its decoder share.

    Attributes:
      frame_shape: the height, width and colours of a frame.
      channels: the channels after each of the encoder's convolutions.
      latent: the size of the vector that stands for a frame.
      dtype: the type in which the layers compute. Parameters and outputs are always float32.
    """

    frame_shape: tuple[int, ...]
    channels: tuple[int, ...]
    latent: int
    dtype: DTypeLike = "float32"

    def example(self) -> Frames:
        """A dummy input for `init`."""
        return jnp.zeros((1, *self.frame_shape), jnp.uint8)


def _dense(features: int, dtype: DTypeLike, name: str) -> nn.Dense:
    return nn.Dense(
        features, dtype=dtype, kernel_init=DENSE_INIT, dot_general=dot_general, name=name
    )


def _conv(features: int, stride: int, dtype: DTypeLike, name: str) -> nn.Conv:
    return nn.Conv(
        features,
        kernel_size=(2 * stride, 2 * stride),
        strides=stride,
        dtype=dtype,
        kernel_init=CONV_INIT,
        conv_general_dilated=convolve,
        name=name,
    )


class Encoder(_ConvNet):
    """4 x 4 convolutions of stride 2, one for each entry of `channels`, then a linear map.

    Args:
        frame_shape: The height, width and colours of a frame.
        channels: The channels after each convolution, which a ReLU follows.
        latent: The size of the vector that stands for a frame.
        dtype: The type in which the layers compute. Parameters and outputs are float32.

    Example:
        >>> import jax
        >>> encoder, frames = Encoder((16, 16, 1), (4, 8), 5), jnp.zeros((3, 16, 16, 1), "uint8")
        >>> (_, activations), _ = encoder.init_with_output(jax.random.key(0), frames)
        >>> activations["latent"].shape
        (3, 5)
    """

    @nn.compact
    def __call__(self, frames: Frames) -> tuple[Latent, dict[str, Latent]]:
        """The latent vectors, and the activations by point, of which "latent" is the only one."""
        x = frames.astype(self.dtype) / 255
        for i, features in enumerate(self.channels):
            x = nn.relu(_conv(features, stride=2, dtype=self.dtype, name=f"down{i}")(x))
        x = x.reshape(len(x), -1)
        latent = _dense(self.latent, dtype=self.dtype, name="latent")(x)
        latent = latent.astype(jnp.float32)
        return latent, {"latent": latent}


def _depth_to_space(x: Float[Array, "batch h w 4*c"]) -> Float[Array, "batch 2*h 2*w c"]:
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height, width, 2, 2, -1).transpose(0, 1, 3, 2, 4, 5)
    return x.reshape(batch, 2 * height, 2 * width, -1)


class Decoder(_ConvNet):
    """A linear map, then 2 x 2 convolutions whose channels become 2 x 2 pixels (pixel shuffle)."""

    @nn.compact
    def __call__(self, latent: Latent) -> Pictures:
        height, width = (size >> len(self.channels) for size in self.frame_shape[:2])
        size = height * width * self.channels[-1]
        x = _dense(size, dtype=self.dtype, name="expand")(latent)
        x = x.reshape(len(x), height, width, -1)
        for i, features in enumerate((*self.channels[-2::-1], self.frame_shape[2])):
            x = _conv(4 * features, stride=1, dtype=self.dtype, name=f"up{i}")(nn.relu(x))
            x = _depth_to_space(x)
        return x.astype(jnp.float32)


class Autoencoder(_ConvNet):
    """An `Encoder`, then a `Decoder`."""

    @nn.compact
    def __call__(self, frames: Frames) -> tuple[Pictures, dict[str, Latent]]:
        """The reconstructions, on the scale of 0 to 1, and the encoder's activations by point."""
        sizes = (self.frame_shape, self.channels, self.latent, self.dtype)
        latent, activations = Encoder(*sizes, name="encoder")(frames)
        return Decoder(*sizes, name="decoder")(latent), activations
