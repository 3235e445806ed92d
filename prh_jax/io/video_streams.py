"""Opens a video and yields its frames as a player shows them, or says why it cannot be used."""

import contextlib
import re
from collections.abc import Iterator

import av
import numpy as np
from av.container import Container, InputContainer
from av.format import Flags
from av.sidedata.sidedata import SideDataContainer
from etils import epath

# PyAV 18 refuses metadata that is not UTF-8. PyAV 19 accepts it, and has dropped the argument.
LENIENT_METADATA: dict = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)


class Unusable(Exception):
    """Says why a video is skipped."""


@contextlib.contextmanager
def opened(path: epath.Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # With no protocol allowed, FFmpeg cannot open the files or URLs that a playlist names.
    closed = {"protocol_whitelist": "none"}
    try:
        if not path.stat().length:
            raise Unusable("the file is empty")
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=closed, **LENIENT_METADATA) as container,
        ):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise Unusable("it has no video stream")
            if stream.codec_context is None:
                raise Unusable("PyAV has no decoder for its video")
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise Unusable(f"cannot be read: {error.strerror or error}") from error


def has(container: Container, flags: Flags) -> bool:
    return bool(container.format.flags & flags.value)  # type: ignore[operator]


def frame_rate(stream: av.VideoStream) -> float:
    if has(stream.container, Flags.no_timestamps):
        # A raw stream such as .h264 has FFmpeg's default average of 25, so ask its codec first.
        return float(stream.codec_context.framerate or stream.average_rate or 0)
    return float(stream.average_rate or stream.guessed_rate or 0)


def frames_of(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Every frame. Raises `Unusable` at damage within the video, or if its end is missing."""
    reached: dict[str, float] = {}  # the latest time, in seconds, of each type of stream
    started, damage = False, None
    for packet in container.demux():
        tick, kind = packet.dts if packet.pts is None else packet.pts, packet.stream.type
        if tick is not None:
            end = float((tick + (packet.duration or 0)) * packet.time_base)
            reached[kind] = max(reached.get(kind, 0.0), end)
        if packet.stream.index != stream.index:
            continue
        if damage and packet.size:
            raise Unusable(f"cannot be read: {damage}, at {reached.get(kind, 0.0):.1f} s")
        started |= packet.is_keyframe
        try:
            yield from stream.decode(packet)
        except av.FFmpegError as error:
            # A recording may start before a keyframe, and stop part of the way through a packet.
            # Losing those frames leaves no gap, so damage counts only if more video follows it.
            damage = error.strerror if started else None
    _check_length(container, stream, reached)


def _check_length(
    container: InputContainer, stream: av.VideoStream, reached: dict[str, float]
) -> None:
    """Raises `Unusable` if the packets end before 90% of the duration in the file's header."""
    if promised := _stream_seconds(container, stream):
        # Some formats give every stream the length of the longest. A timecode track is left out:
        # its one packet spans the whole clip, however little of the clip is there.
        end = max(reached.get("video", 0.0), reached.get("audio", 0.0))
    else:
        promised = (container.duration or 0) / av.time_base
        end = max(reached.values(), default=0.0)
    rate = frame_rate(stream)
    if rate and end + 1 / rate < 0.9 * promised:
        raise Unusable(f"truncated: it ends at {end:.1f} s of {promised:.1f} s")


def _stream_seconds(container: InputContainer, stream: av.VideoStream) -> float | None:
    """The length of the video stream by the file's header, if that gives one."""
    # FFmpeg shortens the duration of a truncated AVI to fit the file, but not its frame count.
    ticks = stream.frames if container.format.name == "avi" else stream.duration
    if ticks and stream.time_base:
        return float(ticks * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        # Matroska's tag, which an editor may have copied from the longer video that it cut.
        seconds = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
        return min(seconds, (container.duration or 0) / av.time_base)
    return None


def display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """The 2 x 2 matrix M by which a player shows the pixel at (x, y) at (x, y) @ M."""
    # `frame.side_data` makes a reference cycle, which would keep full-size frames in memory.
    stored = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if stored is None:
        return np.eye(2)
    return np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2].astype(float)


def as_displayed(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The frame turned and mirrored as its display matrix says, to the nearest right angle."""
    (a, b), (c, d) = matrix
    if abs(b) + abs(c) > abs(a) + abs(d):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
