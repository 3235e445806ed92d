"""One video file -> upright 64 x 64 colour frames, evenly spaced in time."""

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from etils import epath
from jaxtyping import UInt8

from prh_jax.data.clips import SIZE

Frames = UInt8[np.ndarray, "time 64 64 3"]

# PyAV 18 refuses metadata that is not UTF-8. PyAV 19 accepts it, and has dropped the argument.
_LENIENT: dict = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


class Unusable(Exception):
    """Says why a video is skipped."""


def decode(path: epath.Path) -> tuple[Frames, float]:
    """Returns the frames and their rate, or raises `Unusable`."""
    # A playlist under a video's name must not make FFmpeg open the addresses in it.
    offline = {"protocol_whitelist": "file"}
    try:
        if not path.stat().length:
            raise Unusable("the file is empty")
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=offline, **_LENIENT) as container,
        ):
            return _decode(container)
    except (av.FFmpegError, OSError) as error:
        raise Unusable(f"cannot be read: {error.strerror or error}") from error


def _decode(container: av.container.InputContainer) -> tuple[Frames, float]:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise Unusable("it has no video stream")
    reformatter, pixels, times, reached = VideoReformatter(), bytearray(), [], 0.0
    # Sound counts towards the time reached, since a container's duration covers it too.
    for packet in container.demux(stream, *container.streams.audio):
        tick = packet.dts if packet.pts is None else packet.pts
        if tick is not None:
            reached = max(reached, float((tick + (packet.duration or 0)) * packet.time_base))
        if packet.stream.type != "video":
            continue
        for frame in stream.decode(packet):
            small = reformatter.reformat(
                frame, SIZE, SIZE, "rgb24", interpolation="AREA", threads=1
            )
            pixels += np.rot90(small.to_ndarray(), round(frame.rotation / 90)).tobytes()
            times.append(frame.time)
    rate = float(stream.average_rate or stream.guessed_rate or 0)
    promised = _promised_seconds(container, stream)
    if rate and reached + 1 / rate < 0.9 * promised:
        raise Unusable(f"truncated: it ends at {reached:.1f} s of {promised:.1f} s")
    if len(times) < 2:
        raise Unusable(f"it has {'one frame' if times else 'no frames'}, so no positive pair")
    frames = np.frombuffer(pixels, np.uint8).reshape(-1, SIZE, SIZE, 3)
    return _evenly_spaced(frames, np.array(times, float), rate)


def _promised_seconds(container: av.container.InputContainer, stream: av.VideoStream) -> float:
    # FFmpeg shortens the duration of a truncated AVI to fit the file, but not its frame count.
    ticks = stream.frames if container.format.name == "avi" else stream.duration
    if ticks and stream.time_base:
        return float(ticks * stream.time_base)
    return (container.duration or 0) / av.time_base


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
