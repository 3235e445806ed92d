"""The settings by which a survey and a trajectory read their samples and models."""

from prh_jax.extraction import records
from prh_jax.settings.common import Config

POOLINGS = ("auto", *records.POOLINGS)
MOST_TOKENS, MOST_FRAMES = 2**20, 1024


class FeaturesConfig(Config):
    """The fields that both have. `SurveyConfig` explains them.

    Each declares them itself, since a dataclass's base would decide the order of its arguments.
    """

    table: str
    media: str
    texts_per_sample: int
    max_samples: int
    baselines: bool
    groups: str
    blocks: str
    exclude: str
    layers: tuple[str, ...]
    max_tokens: int
    frames: int
    text_pooling: str
    image_pooling: str
    audio_pooling: str
    batch_size: int
    dtype: str
    trust_remote_code: bool

    def pooling(self, modality: str) -> str | None:
        """`extract`'s pooling for a column. A clip is pooled as an image is."""
        chosen = getattr(self, f"{'image' if modality == 'video' else modality}_pooling")
        return None if chosen == "auto" else chosen
