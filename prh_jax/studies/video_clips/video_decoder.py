"""Decodes a video to 64 x 64 colour frames, as a player shows them, evenly spaced in time."""

import itertools
import re

import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.video.reformatter import VideoReformatter
from etils import epath
from jaxtyping import UInt8

from prh_jax.io.video_streams import (
    Unusable,
    as_displayed,
    display_matrix,
    frame_rate,
    frames_of,
    has,
    opened,
)
from prh_jax.studies.video_clips.clips import SIZE

Frames = UInt8[np.ndarray, "time 64 64 3"]

# Raise this with any change to what `decode` gives: stored video is kept by revision.
REVISION = 2

# Formats that FFmpeg opens as video, though they are still images or text files.
_NOT_VIDEO_FORMATS = re.compile(r"image2|.*_pipe|ico|fits|tty|bin|xbin|adf|idf")
# A longer step between timestamps marks a join of two recordings, as it does for `ffmpeg`.
_JOIN_SECONDS = 10


def decode(path: epath.Path) -> tuple[Frames, float]:
    """Returns the frames and their rate, or raises `Unusable`."""
    with opened(path) as (container, stream):
        reformatter, pixels, times = VideoReformatter(), bytearray(), []
        for frame in frames_of(container, stream):
            small = reformatter.reformat(
                frame, SIZE, SIZE, "rgb24", interpolation="AREA", threads=1
            )
            pixels += as_displayed(small.to_ndarray(), display_matrix(frame)).tobytes()
            times.append(frame.time)
        if len(times) < 2:
            raise Unusable(f"it has {'one frame' if times else 'no frames'}, so no positive pair")
        frames = np.frombuffer(pixels, np.uint8).reshape(-1, SIZE, SIZE, 3)
        rate, seconds = frame_rate(stream), np.array(times, float)
        if rate and _is_joined(container, seconds):
            return frames, rate
        return _evenly_spaced(frames, seconds, rate)


def holds_video(path: epath.Path) -> bool:
    """Whether a file starts with moving pictures. A still, or a song's cover, has one frame."""
    try:
        with opened(path) as (container, stream):
            if _NOT_VIDEO_FORMATS.fullmatch(container.format.name):
                return False
            return len(list(itertools.islice(frames_of(container, stream), 2))) == 2
    except Unusable:
        return False


def is_revised(path: epath.Path) -> bool:
    """Whether revision 1 of this decoder could misread a file. Only one frame is decoded.

    It took mirrors for rotations, and trusted the timing of raw streams and joined recordings.
    """
    with opened(path) as (container, stream):
        if has(container, Flags.no_timestamps | Flags.ts_discont):
            return True
        first = itertools.islice(frames_of(container, stream), 1)
        return any(a * d < b * c for (a, b), (c, d) in map(display_matrix, first))


def _is_joined(container: InputContainer, times: np.ndarray) -> bool:
    """Whether the timestamps jump, as they do where MPEG recordings were concatenated."""
    steps = np.diff(times)
    may_jump = has(container, Flags.ts_discont)
    return bool(may_jump and ((steps < 0) | (steps > _JOIN_SECONDS)).any())


def _evenly_spaced(frames: Frames, times: np.ndarray, rate: float) -> tuple[Frames, float]:
    """Resamples a video of variable frame rate at its mean rate, so that time is index / fps."""
    # AVI files attach their timestamps to the wrong frames; the decoder's order is right.
    times = np.sort(times) - times.min()
    index, timed = np.arange(len(frames)), times[-1] > 0
    if rate and (not timed or np.abs(times * rate - index).max() <= 1.5):
        return frames, rate
    if not timed:
        raise Unusable("it has neither a frame rate nor timestamps")
    rate = float(index[-1] / times[-1])
    return frames[np.searchsorted(times, (index + 0.5) / rate) - 1], rate
