"""What the Δt study needs of a way to train a video encoder."""

import abc
from typing import Any, ClassVar

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, PyTree

from prh_jax.models.convnet import Encoder
from prh_jax.studies.video_clips.batches import Sampler
from prh_jax.studies.video_models.config import ConvModel


class Objective(abc.ABC):
    """A way to train a video encoder: a Flax module, how to draw a batch, and a loss.

    Subclass it, write `loss` and whichever other methods you need, and give the class a name with
    `register`. Annotated attributes are its settings. One without a default is read from the
    config's field of the same name, so that flags and sweeps can set it.

    Step t of training is

        batch = draw(rng_t, sampler)
        (value, state), gradient = value_and_grad(loss)(module, variables, batch, key_t, state)

    followed by the optimiser's update. The seed and t alone determine rng_t and key_t, and the
    state is saved with every checkpoint, so a killed run resumes to the same result.

    Attributes:
        uses_dt: Whether `draw` depends on the window Δt. If so, a model is trained for each of the
            config's `dts`; if not, one model serves them all.
        reconstructs: Whether the module's output is its input frames, on the scale of 0 to 1. If
            so, the report shows the reconstructions and their error.

    Example:
        >>> import jax
        >>> from prh_jax import config, video
        >>> class Denoising(video.Objective):
        ...     def loss(self, module, variables, batch, key, state):
        ...         noise = jax.random.bernoulli(key, 0.1, batch.shape)
        ...         clean, _ = module.apply(variables, batch)
        ...         noisy, _ = module.apply(variables, batch * ~noise)
        ...         return ((clean - noisy) ** 2).mean(), state
        >>> Denoising().module((64, 64, 1), config.ConvModel(latent=8)).latent
        8

    References:
        Pommeret, The Temporal Cave (MIT 6.7960), for the study that an objective takes part in.
    """

    uses_dt: ClassVar[bool] = False
    reconstructs: ClassVar[bool] = False

    def module(self, frame_shape: tuple[int, ...], model: ConvModel) -> nn.Module:
        """The network. The default is the contrastive encoder's, whose output is its latent.

        Args:
            frame_shape: (height, width, colours).
            model: The config's `model` fields, `channels` and `latent`.

        Returns:
            A module that maps uint8 frames [n, height, width, colours] to a pair: any output that
            the loss needs, and a dict of activations. The study compares the entry "latent", of
            shape [n, d]. The module's own initialisers are used. If it has a field `dtype`, that
            is set to `train.dtype` during training steps.
        """
        return Encoder(frame_shape, model.channels, model.latent)

    def draw(self, rng: np.random.Generator, sampler: Sampler) -> PyTree:
        """One batch, drawn on the host. The default is `sampler.frames(rng)`.

        Args:
            rng: The only source of randomness that may be used.
            sampler: The training clips, or the held-out ones for the held-out loss.

        Returns:
            An array, or a tuple or dict of arrays, with the same shapes at every call. The first
            axis of each has length `sampler.batch_size`, and is sharded over the devices.
        """
        return sampler.frames(rng)

    def init_state(self, variables: PyTree) -> dict[str, PyTree]:
        """What the loss carries from one step to the next. The default is nothing.

        Args:
            variables: The module's initial Flax variables.

        Returns:
            A dict of arrays, or of trees of arrays.
        """
        return {}

    @abc.abstractmethod
    def loss(
        self, module: nn.Module, variables: PyTree, batch: Any, key: Array, state: dict[str, PyTree]
    ) -> tuple[Float[Array, ""], dict[str, PyTree]]:
        """The loss of the whole batch, on however many devices. It runs under `jax.jit`.

        Args:
            module: What `module` returned.
            variables: Its Flax variables. The gradient is taken in `variables["params"]`.
            batch: What `draw` returned.
            key: A JAX key, new at every step.
            state: What the step before returned, or `init_state` at the first.

        Returns:
            The loss, and the state for the next step. To update a collection of the module, such
            as "batch_stats", add it to the returned state under that name.
        """
