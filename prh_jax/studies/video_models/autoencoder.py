"""The objective that rebuilds each frame from its latent, and knows nothing of time."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, UInt8

from prh_jax.models.convnet import Autoencoder
from prh_jax.studies.video_models.config import ConvModel
from prh_jax.studies.video_models.objective import Objective
from prh_jax.studies.video_models.registry import register


@register("autoencoder")
class Reconstruction(Objective):
    """Mean squared error per pixel, on the scale of 0 to 1."""

    reconstructs = True

    def module(self, frame_shape: tuple[int, ...], model: ConvModel) -> nn.Module:
        return Autoencoder(frame_shape, model.channels, model.latent)

    def loss(
        self,
        module: nn.Module,
        variables: PyTree,
        batch: UInt8[Array, "batch height width colours"],
        key: Array,
        state: dict[str, PyTree],
    ) -> tuple[Float[Array, ""], dict[str, PyTree]]:
        rebuilt = module.apply(variables, batch)[0]
        return jnp.square(rebuilt - batch / 255).mean(), state
