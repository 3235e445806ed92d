"""A coarse upper bound on the memory of a study of video, from its config alone."""

import itertools
from collections.abc import Sequence

from prh_jax.analysis import limits
from prh_jax.analysis.limits import Need
from prh_jax.backend import threads
from prh_jax.metrics.core import Job
from prh_jax.studies import training_limits
from prh_jax.studies.video_models.config import VideoStudyConfig


def check(
    config: VideoStudyConfig,
    frame_shape: tuple[int, int, int],
    alike: int,
    gallery_frames: int,
    held: Sequence[Need],
) -> int:
    """Refuses a study that does not fit. Returns how many of `alike` models should train at once.

    `gallery_frames` is 0 while it is unknown. `held` is in memory throughout.
    """
    model, windows, (side, _, colours) = config.model, len(config.dts), frame_shape
    pixels, latent = colours * side**2, model.latent
    maps = [count * (side >> (i + 1)) ** 2 for i, count in enumerate(model.channels)]
    kernels = sum(16 * a * b for a, b in itertools.pairwise((colours, *model.channels)))
    autoencoder = training_limits.NetworkSize(
        f"model.channels={model.channels} and model.latent={latent}",
        parameters=2 * (kernels + maps[-1] * latent),
        # The last term is the contrastive loss's matrices of every frame against every other.
        activations=9 * sum(maps) + 8 * pixels + 4 * latent + 5 * config.train.batch_size,
        input_bytes=pixels,
    )
    analyses = []
    if n := gallery_frames:
        what, remedy = f"a gallery of {n:,} frames", "lower gallery_clips"
        jobs = [Job(n, (latent,), (w,), config.analysis.permutations + 1) for w in (latent, pixels)]
        comparing = limits.comparison(config, jobs, what, remedy, at_once=threads.streams())
        # The pixels, and up to three encoders' latents for each Δt and before training.
        features = 4 * n * (2 * pixels + 3 * latent * (windows + 1))
        # The frames, their reconstructions and the errors, which are in float64.
        rebuilding = Need(f"Reconstructing {what}", remedy, 28 * n * pixels)
        analyses = [comparing._replace(host=comparing.host + features), rebuilding]
    return training_limits.check(config, autoencoder, windows + 1, alike, analyses, held)
