"""Drawing frames from clips: training batches, and the gallery on which encoders are compared."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips.clips import Clips, LazyFrames

Indices = Int[np.ndarray, " n"]


class Pairs(NamedTuple):
    """A batch in which rows 2i and 2i + 1 are two frames of one clip, at most Δt apart.

    Attributes:
        frames: The frames.
        clip: Each frame's clip, as `Sampler` numbers them.
        index: Each frame's place in its clip.
        window: Δt as a number of that clip's frames.

    Example:
        >>> frames = np.zeros((2, 64, 64, 1), np.uint8)
        >>> pairs = Pairs(frames, np.array([0, 0]), np.array([5, 7]), np.array([4, 4]))
        >>> pairs.index[1::2] - pairs.index[::2]
        array([2])
    """

    frames: UInt8[Any, "batch height width colours"]
    clip: Int[Any, " batch"]
    index: Int[Any, " batch"]  # type: ignore[assignment]
    window: Int[Any, " batch"]


def windows(clips: Clips, dt: float) -> Indices:
    """Δt as a number of each clip's own frames, at most the whole clip."""
    return np.minimum(np.floor(dt * clips.fps + 1e-6), clips.lengths - 1).astype(int)


class Sampler:
    """The clips from which an objective may draw a batch: the training ones, or the held-out ones.

    The study makes it and hands it to `Objective.draw`. Its clips are numbered from 0. Use `frames`
    or `pairs`, or build another kind of batch from `lengths`, `windows` and `read`.

    Args:
        frames: uint8 frames [total, height, width, colours], with the clips laid end to end.
        starts: The row of each clip's first frame.
        lengths: Each clip's number of frames.
        batch_size: The length that a batch's first axis must have.
        windows: Δt as a number of each clip's frames, from 1 to its length less one; None for an
            objective that does not use Δt.

    Example:
        >>> frames = np.zeros((30, 64, 64, 1), np.uint8)
        >>> sampler = Sampler(frames, np.array([0, 10]), np.array([10, 20]), 4, np.array([1, 1]))
        >>> pairs = sampler.pairs(np.random.default_rng(0))
        >>> pairs.frames.shape, abs(pairs.index[::2] - pairs.index[1::2]).tolist()
        ((4, 64, 64, 1), [1, 1])
    """

    def __init__(
        self,
        frames: UInt8[np.ndarray, "total height width colours"] | LazyFrames,
        starts: Int[np.ndarray, " clips"],
        lengths: Int[np.ndarray, " clips"],
        batch_size: int,
        windows: Int[np.ndarray, " clips"] | None = None,
    ) -> None:
        self._frames, self._starts, self._windows = frames, starts, windows
        self.lengths, self.batch_size = lengths, batch_size

    @property
    def windows(self) -> Int[np.ndarray, " clips"]:
        """Δt as a number of each clip's own frames."""
        if self._windows is None:
            raise UserError("This objective draws by Δt; set uses_dt = True in its class.")
        return self._windows

    def read(
        self, clip: Int[np.ndarray, "..."], index: Int[np.ndarray, "..."]
    ) -> UInt8[np.ndarray, "... height width colours"]:
        """The frames at these places.

        Args:
            clip: Numbers of clips.
            index: Places within them, from 0. It is broadcast against `clip`.

        Returns:
            A frame for each place.
        """
        # Past its end a clip runs into the next, which may be held out.
        require(
            ((index >= 0) & (index < self.lengths[clip])).all(),
            "sampler.read was asked for a frame outside its clip; keep index from 0 to "
            "sampler.lengths[clip] - 1.",
        )
        return self._frames[self._starts[clip] + index]

    def frames(self, rng: np.random.Generator) -> UInt8[np.ndarray, "batch height width colours"]:
        """A random frame from each of `batch_size` clips, which differ if there are enough.

        Args:
            rng: The source of randomness.

        Returns:
            The frames.
        """
        clip = self._choose_clips(rng, self.batch_size)
        return self.read(clip, rng.integers(self.lengths[clip]))

    def pairs(self, rng: np.random.Generator, frames_per_clip: int = 2) -> Pairs:
        """Random frames, each with a partner drawn evenly from the other frames within Δt of it.

        Args:
            rng: The source of randomness.
            frames_per_clip: Twice the number of pairs from each clip. With more than one pair, a
                batch also holds frames of one clip that are further than Δt apart.

        Returns:
            `batch_size` frames, with each pair in adjacent rows.
        """
        require(
            frames_per_clip > 0 and frames_per_clip % 2 == self.batch_size % frames_per_clip == 0,
            f"frames_per_clip={frames_per_clip} must be even and divide "
            f"train.batch_size={self.batch_size}.",
        )
        chosen = self._choose_clips(rng, self.batch_size // frames_per_clip)
        clip = np.repeat(chosen, frames_per_clip // 2)
        length, window = self.lengths[clip], self.windows[clip]
        anchor = rng.integers(length)
        first, last = np.maximum(anchor - window, 0), np.minimum(anchor + window, length - 1)
        partner = rng.integers(first, last)
        partner += partner >= anchor  # a frame is never its own partner
        index, clip = np.stack([anchor, partner], axis=1).ravel(), np.repeat(clip, 2)
        places = (x.astype(np.int32) for x in (clip, index, self.windows[clip]))
        return Pairs(self.read(clip, index), *places)

    def _choose_clips(self, rng: np.random.Generator, count: int) -> Indices:
        return rng.choice(len(self.lengths), count, replace=count > len(self.lengths))


def sampler(
    clips: Clips, batch_size: int, window: Indices | None = None, *, held_out: bool = False
) -> Sampler:
    """A `Sampler` of the training or held-out clips, without those too short for a pair in Δt."""
    usable = (clips.held_out == held_out) & (window is None or window > 0)
    window = None if window is None else window[usable]
    return Sampler(clips.frames, clips.starts[usable], clips.lengths[usable], batch_size, window)


def gallery(
    clips: Clips, max_clips: int, max_frames: int, seed: int
) -> Int[np.ndarray, "clips frames"]:
    """The rows of evenly spaced frames of held-out clips, the same number from each.

    That number is at most the clips' median length, and shorter clips are left out. So are copies
    of a clip, which would be its neighbours in every model.
    """
    held_out = np.random.default_rng(seed).permutation(np.flatnonzero(clips.held_out))
    held_out = held_out[~np.isin(held_out, clips.copies)]
    longest_first = np.sort(clips.lengths[held_out])[::-1]
    count = min(max_frames, longest_first[len(held_out) // 2])
    chosen = held_out[clips.lengths[held_out] >= count][:max_clips]
    spread = np.linspace(0, clips.lengths[chosen] - 1, count, axis=1).round().astype(int)
    return clips.starts[chosen, None] + spread
