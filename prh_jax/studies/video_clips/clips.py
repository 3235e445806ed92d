"""A collection of clips, whatever its source, and its split into training and held-out clips."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt8

from prh_jax.errors import require

SIZE = 64


@dataclasses.dataclass(frozen=True)
class LazyFrames:
    """`change(array[rows])`, read only when indexed, so that a mapped array stays on disk."""

    array: Any  # uint8 [stored, 64, 64, channels]
    rows: Int[np.ndarray, " total"]
    change: Callable[[np.ndarray], np.ndarray] = np.asanyarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self[:1].shape[1:])

    def __getitem__(self, index: Any) -> UInt8[np.ndarray, "... side side channels"]:
        return self.change(self.array[self.rows[index]])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Clips:
    """Clips laid end to end: clip c is `frames[starts[c] : starts[c] + lengths[c]]`.

    Attributes:
      fps: Frames a second, or 1 where time is counted in frames.
      held_out: The evaluation clips. All others are training clips.
      fingerprint: A digest of the content and the split, but not of where the files lie.
      notes: Sentences about the data that a report should repeat.
      skipped: The name of each clip that could not be used, and the reason.
      sources: The video that each clip was cut from, where that is known.
      copies: The clips whose files equal that of an earlier clip.
      digits: The classes of a generated clip's two digits.
      positions: The (row, column) of the top left corner of each digit, in pixels.
    """

    frames: UInt8[np.ndarray, "total 64 64 channels"] | LazyFrames
    starts: Int[np.ndarray, " clips"]
    lengths: Int[np.ndarray, " clips"]
    fps: Float[np.ndarray, " clips"]
    labels: Shaped[np.ndarray, " clips"]
    names: Shaped[np.ndarray, " clips"]
    held_out: Bool[np.ndarray, " clips"]
    fingerprint: str
    notes: tuple[str, ...] = ()
    skipped: tuple[tuple[str, str], ...] = ()
    sources: Shaped[np.ndarray, " clips"] | None = None
    copies: tuple[int, ...] = ()
    digits: Int[np.ndarray, "clips 2"] | None = None
    positions: Int[np.ndarray, "total 2 2"] | None = None


def of_equal_length(count: int, length: int) -> dict[str, Any]:
    """The `Clips` fields that locate and name `count` clips of `length` frames, with fps = 1."""
    return {
        "starts": np.arange(count) * length,
        "lengths": np.full(count, length),
        "fps": np.ones(count),
        "names": np.char.add("sequence ", np.arange(count).astype(str)),
    }


def hold_out(
    groups: Shaped[np.ndarray, " clips"], fraction: float, seed: int
) -> Bool[np.ndarray, " clips"]:
    """Holds out whole groups: about `fraction` of the clips, with at least two on each side."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(sizes))
    # A group that holds half the clips goes last, or it could leave too few on either side.
    order = order[np.argsort(2 * sizes[order] >= len(groups), kind="stable")]
    taken = np.cumsum(sizes[order])
    allowed = np.flatnonzero((taken >= 2) & (taken <= len(groups) - 2))
    require(
        allowed.size,
        f"{len(groups)} usable clip(s) from {len(sizes)} distinct source(s) cannot give 2 "
        "training and 2 held-out clips; add clips, or cut a long video into several files.",
    )
    last = allowed[np.argmin(np.abs(taken[allowed] - fraction * len(groups)))]
    return np.isin(group, order[: last + 1])
