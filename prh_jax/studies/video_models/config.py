"""Settings that the studies of video share."""

import dataclasses
from typing import Protocol

from prh_jax.errors import require
from prh_jax.settings.common import TrainingConfig, setting


@dataclasses.dataclass
class ConvModel:
    """The size of the video encoders.

    Attributes:
        channels: The channels after each convolution. Each halves the frame's height and width.
        latent: The length of the vector that stands for a frame, which the study compares.

    Example:
        >>> 64 >> len(ConvModel().channels)  # the side of the last feature map
        4
    """

    channels: tuple[int, ...] = setting((16, 32, 64, 128), least=1, most=8192, repeats=True)
    latent: int = setting(256, least=1, most=65_536)


class _SplitClips(Protocol):
    split_seed: int


class VideoStudyConfig(TrainingConfig):
    """A study that trains video encoders. Each subclass declares these fields itself."""

    data: _SplitClips
    model: ConvModel
    dts: tuple[float, ...]
    frames_per_clip: int

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        batch, frames = self.train.batch_size, self.frames_per_clip
        require(frames % 2 == 0, f"frames_per_clip={frames} must be even: frames come in pairs.")
        require(
            batch % frames == 0 and batch >= 2 * frames,
            f"train.batch_size={batch} must be a multiple of frames_per_clip={frames}, "
            "and at least twice it.",
        )
