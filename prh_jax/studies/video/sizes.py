"""The memory that each stage of a video study needs, from the config alone."""

from etils import epath

from prh_jax.analysis import limits
from prh_jax.analysis.limits import Need
from prh_jax.metrics.core import Job
from prh_jax.studies import training_limits
from prh_jax.studies.training_limits import Network
from prh_jax.studies.video.config import TemporalConfig
from prh_jax.studies.video_clips import clips, moving_mnist
from prh_jax.studies.video_models.sizes import autoencoder

# The reference is in most pairs, so what is prepared of it is kept, in this much memory.
SHARED_BYTES = 2**26


def _is_generated(config: TemporalConfig) -> bool:
    data = config.data
    from_digits = epath.Path(data.path).is_dir() if data.path else not data.download
    return data.source == "moving_mnist" and from_digits


def _generated_gallery(config: TemporalConfig) -> int | None:
    """Its number of frames; None if it is too small to score, which `draw_gallery` will explain."""
    held_out = round(config.data.num_clips * config.data.held_out_fraction)
    count = min(config.gallery_clips, held_out) * min(config.gallery_frames, moving_mnist.LENGTH)
    return count if count > max(config.analysis.k, 3) else None


def _colours(config: TemporalConfig) -> int:
    return 1 if config.data.source == "moving_mnist" else 3


def _training(config: TemporalConfig) -> tuple[Network, int]:
    """The larger network with its loss, and the most models of one kind."""
    network = autoencoder(config.model.channels, config.model.latent, _colours(config))
    # The contrastive loss holds several matrices of every frame against every other.
    network = network._replace(activations=network.activations + 5 * config.train.batch_size)
    # The reference has one more seed, for the ceiling.
    return network, (config.num_seeds + 1) * len(config.dts)


def models_at_once(config: TemporalConfig) -> int:
    return training_limits.at_once(*_training(config), config.train)


def check(config: TemporalConfig, gallery: int | None = None) -> None:
    """Refuses a video study that a metric or the memory cannot take.

    It is called before the clips are loaded, and again with the number of frames in the `gallery`.
    """
    model, train, data = config.model, config.train, config.data
    colours = _colours(config)
    network, pixels = autoencoder(model.channels, model.latent, colours), colours * clips.SIZE**2
    shape = f"model.channels={model.channels} and model.latent={model.latent}"
    needs = [training_limits.training(*_training(config), train, shape)]
    held = [training_limits.tables(config, len(config.dts) + 1)]
    if gallery is None and _is_generated(config):
        # A twentieth more than the frames, for each clip's digits and positions.
        frames = 1.05 * data.num_clips * moving_mnist.LENGTH * pixels
        held.append(Need(f"Generating data.num_clips={data.num_clips}", "lower it", frames))
        gallery = _generated_gallery(config)
    if gallery is not None:
        repeats = config.analysis.permutations + 1
        jobs = [Job(gallery, (model.latent,), (w,), repeats) for w in (model.latent, pixels)]
        # At each Δt, both objectives' latents and the twin's; and the two untrained encoders'.
        latents = 3 * len(config.dts) + 2
        features = 4 * gallery * (pixels + model.latent * latents) + SHARED_BYTES
        work = f"a gallery of {gallery:,} frames"
        remedy = "lower gallery_clips or gallery_frames"
        needs += [
            Need(
                f"Comparing {work}, with {limits.describe(config.analysis)},",
                f"{remedy} or one of these, or use fewer metrics",
                features,
                training_limits.metrics_at_once(
                    [limits.metric_bytes(config, job) for job in jobs], gallery
                ),
            ),
            # The frames, their reconstructions and the errors, which are in float64.
            Need(
                f"Reconstructing {work}",
                remedy,
                4 * 6 * gallery * pixels,
                training_limits.reading(network),
            ),
        ]
        held.append(Need(f"Holding {work}", remedy, gallery * pixels))
    limits.require_room(needs, held, training_limits.COMPILER)
