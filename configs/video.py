"""A contrastive encoder against an autoencoder on any folder of videos. Windows are in seconds.

python -m prh_jax.main --config=video[:smoke|:paper] --config.data.path=my_clips/
"""

from prh_jax.config import TemporalConfig, VideoData

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> TemporalConfig:
    data = VideoData(source="video")
    return {
        "default": TemporalConfig(data=data, dts=(0.25, 1.0, 4.0), gallery_frames=10),
        "smoke": TemporalConfig.smoke(data, dts=(0.25, 1.0)),
        "paper": TemporalConfig.paper(data, dts=(0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)),
    }[variant]
