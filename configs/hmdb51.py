"""A contrastive encoder against an autoencoder on HMDB51. Windows are in seconds.

python -m prh_jax.main --config=hmdb51[:smoke|:paper] --config.data.path=hmdb51/ \
    --config.data.splits=splits/
"""

from prh_jax.config import TemporalConfig, VideoData

VARIANTS = ("smoke", "default", "paper")
PUBLISHED_WINDOWS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)


def get_config(variant: str = "default") -> TemporalConfig:
    data = VideoData(source="hmdb51")
    default = TemporalConfig(data=data, dts=PUBLISHED_WINDOWS, gallery_frames=10)
    default.train.steps = 300  # nine colour models must fit in ten minutes on two cores
    return {
        "default": default,
        "smoke": TemporalConfig.smoke(data, dts=(0.25, 1.0)),
        "paper": TemporalConfig.paper(data, dts=PUBLISHED_WINDOWS),
    }[variant]
