"""Small videos for tests, and the way to the real data."""

import os
import pathlib
from fractions import Fraction

import av
import numpy as np
import pytest
from etils.epath import backend, gpath

CODECS = {".avi": "mpeg4", ".webm": "libvpx"}


def write_video(path, frames, fps, *, times=None, rotation=0, options=None):
    """Encodes uint8 frames [time, height, width, 3], shown at `times` seconds if given."""
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rate = Fraction(fps).limit_denominator(1001)
    with av.open(os.fspath(path), "w", options=options) as container:
        stream = container.add_stream(CODECS.get(path.suffix.lower(), "libx264"), rate=rate)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.bit_rate = 2_000_000
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = index if times is None else round(times[index] * rate)
            frame.time_base = 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def ramp(length, red=0, size=(48, 80)):
    """Flat frames: red names the clip, and green is ten times the frame's index."""
    frames = np.full((length, *size, 3), (red, 0, 128), np.uint8)
    frames[..., 1] = 10 * np.arange(length)[:, None, None]
    return frames


def mock_bucket(monkeypatch, folder):
    """Serves gs://bucket from a local folder, for reading."""

    class Bucket:
        def __getattr__(self, name):
            method = getattr(backend.os_backend, name)
            return lambda path, *args: method(path.replace("gs://bucket", str(folder)), *args)

    local = gpath._GPath._backend.fget
    chosen = property(lambda path: Bucket() if str(path).startswith("gs://") else local(path))
    monkeypatch.setattr(gpath._GPath, "_backend", chosen)


def real_data(name):
    if "PRH_TEST_DATA" not in os.environ:
        pytest.skip(f"set PRH_TEST_DATA to a folder that holds the real {name}/")
    return pathlib.Path(os.environ["PRH_TEST_DATA"]) / name
