"""A contrastive encoder against an autoencoder on Moving MNIST. Windows are in frames.

python -m prh_jax.main --config=moving_mnist[:smoke|:paper] [--config.data.path=NPY_OR_IDX_FOLDER]
"""

from prh_jax.config import TemporalConfig, VideoData

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> TemporalConfig:
    return {
        "default": TemporalConfig(),
        "smoke": TemporalConfig.smoke(VideoData(num_clips=80), dts=(1.0, 4.0)),
        "paper": TemporalConfig.paper(
            VideoData(num_clips=10_000, download=True), dts=tuple(map(float, range(1, 21)))
        ),
    }[variant]
