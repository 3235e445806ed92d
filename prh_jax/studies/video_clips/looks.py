"""What the encoders are shown of each frame: its size, its colours and their layout."""

import dataclasses
import functools

import numpy as np
import scipy
from jaxtyping import Float, UInt8

from prh_jax.studies.video_clips.clips import SIZE, Clips, LazyFrames
from prh_jax.studies.video_clips.config import VideoData

Frames = UInt8[np.ndarray, "*frames side side channels"]

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
# A frame's colour layout is its lowest 4 x 4 spatial frequencies, in each channel.
_FREQUENCIES, _COLOUR_LEVELS = 4, 4


@functools.cache
def _waves(side: int) -> Float[np.ndarray, "frequencies side"]:
    return scipy.fft.dct(np.eye(side, dtype=np.float32), axis=0, norm="ortho")[:_FREQUENCIES]


def layout(frames: np.ndarray) -> Float[np.ndarray, "*frames channels frequencies frequencies"]:
    waves = _waves(frames.shape[-2])
    return waves @ np.moveaxis(frames, -1, -3) @ waves.T


def colours(frames: Frames) -> Float[np.ndarray, "n bins"]:
    """The square root of each frame's histogram of colours, wherever in it they lie."""
    channels = frames.shape[-1]
    bins = frames // (256 // _COLOUR_LEVELS) @ _COLOUR_LEVELS ** np.arange(channels)
    counts = [np.bincount(x.ravel(), minlength=_COLOUR_LEVELS**channels) for x in bins]
    return np.sqrt(counts, dtype=np.float32)


def changed(frames: Frames, frame_size: int, look: str) -> Frames:
    x = frames.astype(np.float32)
    while x.shape[-2] > frame_size:
        x = x[..., ::2, :, :] + x[..., 1::2, :, :]
        x = (x[..., ::2, :] + x[..., 1::2, :]) / 4
    if look == "grey" and x.shape[-1] == len(_LUMA):
        # Three equal channels let an encoder start from the weights that it has in colour.
        x = (x @ _LUMA)[..., None].repeat(len(_LUMA), axis=-1)
    if look == "no_layout":
        waves = _waves(frame_size)
        x += 128 - np.moveaxis(waves.T @ layout(x) @ waves, -3, -1)
    return x.clip(0, 255).round().astype(np.uint8)


def shown(clips: Clips, data: VideoData) -> Clips:
    """The clips as `data.frame_size` and `data.look` ask. Frames are changed as they are read."""
    if (data.frame_size, data.look) == (SIZE, "colour"):
        return clips
    change = functools.partial(changed, frame_size=data.frame_size, look=data.look)
    frames = LazyFrames(clips.frames, np.arange(clips.frames.shape[0]), change)
    return dataclasses.replace(clips, frames=frames)
