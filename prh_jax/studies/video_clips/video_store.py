"""Decoded videos, mapped into memory, and the clips that a split of them gives."""

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from prh_jax import array_bytes
from prh_jax.studies.video_clips import clips

Paths = dict[str, epath.Path]
# A file's record in `metadata.json`: the fields of `Video`, or its name and its `problem`.
Entry = dict[str, Any]


class VideoFiles(NamedTuple):
    """The files to decode and their content digests, both by name, and the data directory."""

    paths: Paths
    digests: dict[str, str]
    data_dir: pathlib.Path


@dataclasses.dataclass(frozen=True)
class Video:
    """A usable video, whose frames are `length` rows of its store's, from `start`."""

    name: str
    start: int
    length: int
    fps: float
    sha256: str
    revised: bool = False  # see `video_decoder.is_revised`


@dataclasses.dataclass(frozen=True)
class Store:
    """An entry for each file, and the frames of the usable ones, end to end."""

    entries: list[Entry]
    frames: np.ndarray

    @property
    def videos(self) -> list[Video]:
        starts = np.cumsum([0, *(entry.get("length", 0) for entry in self.entries)]).tolist()
        located = zip(starts, self.entries, strict=False)
        return [Video(start=start, **entry) for start, entry in located if "problem" not in entry]

    @property
    def skipped(self) -> tuple[tuple[str, str], ...]:
        return tuple((x["name"], x["problem"]) for x in self.entries if "problem" in x)

    def select(
        self, videos: Sequence[Video], held_out: np.ndarray, notes: Sequence[str]
    ) -> clips.Clips:
        """These videos as clips, with no frame copied. A clip's label is its subfolder."""
        lengths = np.array([video.length for video in videos])
        starts = np.cumsum(lengths) - lengths
        shifts = np.array([video.start for video in videos]) - starts
        rows = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        names = np.array([video.name for video in videos])
        contents = [video.sha256 + "revised" * video.revised for video in videos]
        if self.skipped:
            notes = [*notes, f"{len(self.skipped):,} clip(s) could not be used and were skipped."]
        firsts = np.unique([video.sha256 for video in videos], return_index=True)[1]
        return clips.Clips(
            frames=clips.LazyFrames(self.frames, rows),
            starts=starts,
            lengths=lengths,
            fps=np.array([video.fps for video in videos]),
            labels=np.array([video.name.rpartition("/")[0] for video in videos]),
            names=names,
            held_out=held_out,
            fingerprint=array_bytes.digest(names, contents, lengths, held_out),
            notes=tuple(notes),
            skipped=self.skipped,
            copies=tuple(np.delete(np.arange(len(videos)), firsts).tolist()),
        )


# Chooses which of some videos to use and which to hold out, and returns `Store.select` of them.
Split = Callable[[Store, list[Video]], clips.Clips]
