"""Moving MNIST (Srivastava, Mansimov and Salakhutdinov, 2015), read from a file or generated."""

import errno
import pathlib

import numpy as np
from jaxtyping import Int, UInt8

from prh_jax import array_bytes
from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips import clips, digits, download, storage
from prh_jax.studies.video_clips.config import VideoData

URL = "http://www.cs.toronto.edu/~nitish/unsupervised_video/mnist_test_seq.npy"
SHA256 = "c2a3e8d3939c001ab77bf543f130157424efa486bb4d0974d2cebb773b13f8b3"
LENGTH = 20
STEP = 0.1


def load(data: VideoData, trained_on: str | None = None) -> clips.Clips:
    """`trained_on` matters only to the sources that decode video: see `video_files.load`."""
    if data.path:
        path = storage.absolute(data.path)
        require(path.exists(), f"data.path={data.path} does not exist; check the path.")
        if path.is_dir():
            return _generate(*digits.read_mnist(data.path), data, "MNIST digits")
        return _read(storage.local_copy(path, data.data_dir), data)
    if data.download:
        target = storage.data_dir(data.data_dir) / "downloads" / "mnist_test_seq.npy"
        download.fetch(URL, SHA256, target)
        return _read(target, data)
    origin = "of scikit-learn's 8 x 8 digits, enlarged: they are stand-ins for MNIST"
    return _generate(*digits.stand_ins(), data, origin)


def trajectories(rng: np.random.Generator, count: int) -> Int[np.ndarray, "count 20 2 2"]:
    """The corner pixels of two digits that move in straight lines and bounce off the walls."""
    position = rng.random((count, 2, 2))
    angle = rng.uniform(0, 2 * np.pi, (count, 2))
    velocity = STEP * np.stack([np.sin(angle), np.cos(angle)], axis=-1)
    path = []
    for _ in range(LENGTH):
        position = np.clip(position + velocity, 0, 1)
        velocity = np.where((position == 0) | (position == 1), -velocity, velocity)
        path.append(position)
    return ((clips.SIZE - digits.SIZE) * np.stack(path, axis=1)).astype(np.int64)


def render(
    pairs: UInt8[np.ndarray, "count 2 28 28"], positions: Int[np.ndarray, "count time 2 2"]
) -> UInt8[np.ndarray, "count time 64 64"]:
    count, length = positions.shape[:2]
    frames = np.zeros((count, length, clips.SIZE, clips.SIZE), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(
        frames, (digits.SIZE, digits.SIZE), axis=(2, 3), writeable=True
    )
    # About 64 clips at a time keep the temporary arrays within a core's cache.
    for some in np.array_split(np.arange(count), count // 64 + 1):
        corners = positions[some].transpose(2, 3, 0, 1)  # digit, axis, clip, time
        first, second = ((some[:, None], np.arange(length), *corner) for corner in corners)
        windows[first] = pairs[some, :1]
        windows[second] = np.maximum(windows[second], pairs[some, 1:])
    return frames


def _generate(images: np.ndarray, classes: np.ndarray, data: VideoData, origin: str) -> clips.Clips:
    count, rng = data.num_clips, np.random.default_rng([data.split_seed, 1])
    held_out = clips.hold_out(np.arange(count), data.held_out_fraction, data.split_seed)
    reserved = clips.hold_out(np.arange(len(images)), data.held_out_fraction, data.split_seed)
    chosen = np.where(
        held_out[:, None],
        rng.choice(np.flatnonzero(reserved), (count, 2)),
        rng.choice(np.flatnonzero(~reserved), (count, 2)),
    )
    pairs, positions = images[chosen], trajectories(rng, count)
    return clips.Clips(
        frames=render(pairs, positions).reshape(-1, clips.SIZE, clips.SIZE, 1),
        **clips.of_equal_length(count, LENGTH),
        labels=np.array([f"{low}+{high}" for low, high in np.sort(classes[chosen])]),
        held_out=held_out,
        fingerprint=array_bytes.digest(pairs, classes[chosen], positions, held_out),
        notes=(
            f"The {count:,} sequences were generated from {len(images):,} {origin}.",
            "Held-out clips use digit images that no training clip uses.",
        ),
        digits=classes[chosen],
        positions=positions.reshape(-1, 2, 2),
    )


def _read(path: pathlib.Path, data: VideoData) -> clips.Clips:
    try:
        stored = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError) as error:
        unmapped = isinstance(error, OSError) and error.errno == errno.ENOMEM
        require(not unmapped, f"There is no memory to map {path}; raise `ulimit -v`.")
        raise UserError(
            f"{path} is not a whole .npy file of numbers ({error}); download it again, or save "
            "a uint8 array with numpy.save."
        ) from error
    require(
        stored.dtype == np.uint8
        and stored.shape[2:] in ((64, 64), (64, 64, 1), (1, 64, 64))
        and min(stored.shape[:2]) >= 2,
        f"{path} holds {stored.dtype} of shape {stored.shape}; give uint8 from 0 to 255, shaped "
        "(frames, clips, 64, 64) or (clips, frames, 64, 64), with at least 2 frames and 4 clips.",
    )
    rows = np.arange(stored.shape[0] * stored.shape[1]).reshape(stored.shape[:2])
    time_first = _is_time_first(stored)
    rows = rows.T if time_first else rows
    count, length = len(rows), len(rows.T)
    held_out = clips.hold_out(np.arange(count), data.held_out_fraction, data.split_seed)
    return clips.Clips(
        frames=clips.LazyFrames(stored.reshape(-1, clips.SIZE, clips.SIZE, 1), rows.ravel()),
        **clips.of_equal_length(count, length),
        labels=np.full(count, ""),
        held_out=held_out,
        fingerprint=array_bytes.digest(storage.sha256(path), held_out),
        notes=(
            f"{path.name} was read {'time' if time_first else 'clip'} first, as {count:,} clips "
            f"of {length} frames.",
            "The file does not name its digits, so a digit image may occur in both a training "
            "clip and a held-out clip.",
        ),
    )


def _is_time_first(stored: np.ndarray) -> bool:
    """Time is the axis of length 20, or failing that the one along which frames change less."""
    first, second = stored.shape[:2]
    if (first == LENGTH) != (second == LENGTH):
        return first == LENGTH
    corner = stored[:16, :16].astype(np.int16)
    return np.abs(np.diff(corner, axis=0)).mean() <= np.abs(np.diff(corner, axis=1)).mean()
