"""The size of a video network, from its config."""

import itertools
from collections.abc import Sequence

from prh_jax.studies.training_limits import Network
from prh_jax.studies.video_clips import clips


def autoencoder(
    channels: Sequence[int], latent: int, colours: int, size: int = clips.SIZE
) -> Network:
    maps = [count * (size >> (i + 1)) ** 2 for i, count in enumerate(channels)]
    kernels = sum(16 * a * b for a, b in itertools.pairwise((colours, *channels)))
    pixels = colours * size**2
    activations = 9 * sum(maps) + 8 * pixels + 4 * latent
    return Network(2 * (kernels + maps[-1] * latent), activations, pixels)
