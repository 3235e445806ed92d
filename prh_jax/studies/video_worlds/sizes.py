"""The memory that each stage of the `video_worlds` study needs."""

from prh_jax.analysis import limits
from prh_jax.analysis.limits import Need
from prh_jax.metrics.core import Job
from prh_jax.studies import training_limits
from prh_jax.studies.video_models import sizes
from prh_jax.studies.video_worlds.config import VideoWorldsConfig
from prh_jax.studies.video_worlds.scenes import LENGTH


def check(config: VideoWorldsConfig) -> int:
    """Refuses a run that a metric or the memory cannot take. Gives how many train at once."""
    model, data, train = config.model, config.data, config.train
    network = sizes.autoencoder(model.channels, model.latent, 3, data.frame_size)
    network = network._replace(activations=network.activations + 5 * train.batch_size)
    pixels, n = 3 * data.frame_size**2, LENGTH * config.gallery_clips
    alike, windows = config.num_seeds * len(config.dts), len(config.dts)
    job = Job(n, (model.latent,), (pixels,), config.analysis.permutations + 1)
    shape = f"model.channels={model.channels} and model.latent={model.latent}"
    needs = [
        training_limits.training(network, alike, train, shape),
        Need(
            f"Comparing a gallery of {n:,} frames, with {limits.describe(config.analysis)},",
            "lower gallery_clips or one of these",
            4 * n * (pixels + 2 * model.latent * (windows + 2)),
            max(*limits.metric_bytes(config, job).values(), training_limits.reading(network)),
        ),
    ]
    # One world at a time. Half as much again as its frames, for the backgrounds and the truth.
    frames = 1.5 * data.num_clips * LENGTH * pixels
    held = [
        Need(f"Generating data.num_clips={data.num_clips}", "lower it", frames),
        training_limits.tables(config, len(config.worlds) * (windows + 1)),
    ]
    limits.require_room(needs, held, training_limits.COMPILER)
    return training_limits.at_once(network, alike, train)
