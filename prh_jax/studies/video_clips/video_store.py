"""Decodes a set of videos once, and maps their frames into memory from then on."""

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Callable, Sequence

import numpy as np
from absl import logging
from etils import epath

from prh_jax import arrays
from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips import clips, storage


@dataclasses.dataclass(frozen=True)
class Video:
    name: str
    start: int
    length: int
    fps: float
    sha256: str
    revised: bool = False  # see `video_decoder.is_revised`

    @property
    def label(self) -> str:
        return self.name.rpartition("/")[0]


@dataclasses.dataclass(frozen=True)
class Store:
    frames: np.ndarray
    videos: list[Video]
    skipped: tuple[tuple[str, str], ...]
    earlier: "Store | None" = None  # what revision 1 of the decoder made of the same folder

    def split(self, choose: Callable[["Store"], clips.Clips]) -> clips.Clips:
        """`choose(self)`, which also carries the clips that an older workdir was trained on."""
        current = choose(self)
        if self.earlier is None:
            return current
        unchanged = {video.name for video in self.earlier.videos}
        changed = [v.name for v in self.videos if v.revised or v.name not in unchanged]
        if changed and self.earlier.videos:
            # If the earlier clips are too few to split, no model was trained on them.
            with contextlib.suppress(UserError):
                earlier = choose(self.earlier)
                note = (
                    f"These models were trained by an earlier release, which left out or misread "
                    f"{len(changed):,} clip(s), such as {changed[0]}. The run keeps that release's "
                    "clips and split; to train on the corrected data, choose another --workdir."
                )
                earlier = dataclasses.replace(earlier, notes=(note, *earlier.notes))
                return dataclasses.replace(current, earlier=earlier)
        return current

    def select(
        self, videos: Sequence[Video], held_out: np.ndarray, notes: Sequence[str]
    ) -> clips.Clips:
        lengths = np.array([video.length for video in videos])
        starts = np.cumsum(lengths) - lengths
        shifts = np.array([video.start for video in videos]) - starts
        names = np.array([video.name for video in videos])
        contents = [video.sha256 + "revised" * video.revised for video in videos]
        if self.skipped:
            notes = [*notes, f"{len(self.skipped):,} clip(s) could not be used and were skipped."]
        return clips.Clips(
            frames=clips.Rows(self.frames, np.arange(lengths.sum()) + np.repeat(shifts, lengths)),
            starts=starts,
            lengths=lengths,
            fps=np.array([video.fps for video in videos]),
            labels=np.array([video.label for video in videos]),
            names=names,
            held_out=held_out,
            fingerprint=arrays.digest(names, contents, lengths, held_out),
            notes=tuple(notes),
            skipped=self.skipped,
        )


def load(paths: dict[str, epath.Path], data_dir: str) -> Store:
    """The frames of the named files. After any change to the files, they are decoded again."""
    require(
        importlib.util.find_spec("array_record"),
        "Video files are stored with array-record, which is not installed and has no build for "
        "Windows. Use Linux, WSL or macOS, or --config=moving_mnist.",
    )
    from prh_jax.studies.video_clips import video_cache

    # A file name that is not UTF-8 could not be written into a report.
    paths = {os.fsencode(name).decode(errors="backslashreplace"): paths[name] for name in paths}
    current, earlier = video_cache.load(paths, storage.data_dir(data_dir))
    store = _index(*current)
    if store.skipped:
        require(
            len(store.videos) >= 4,
            f"Only {len(store.videos)} of {len(paths)} videos can be used "
            f"({': '.join(store.skipped[0])}); give at least 4 whole videos of 2 frames or more.",
        )
    for name, problem in store.skipped:
        logging.warning("Skipping %s: %s.", name, problem)
    if earlier is not None:
        return dataclasses.replace(store, earlier=_index(*earlier))
    # Revision 1's frames are not stored, but the files that it took give its split and fingerprint.
    taken = video_cache.taken_by_revision_1(paths)
    videos = [dataclasses.replace(v, revised=False) for v in store.videos if v.name in taken]
    return dataclasses.replace(store, earlier=dataclasses.replace(store, videos=videos))


def _index(entries: list[dict], frames: np.ndarray) -> Store:
    usable = [entry for entry in entries if "problem" not in entry]
    skipped = tuple((entry["name"], entry["problem"]) for entry in entries if "problem" in entry)
    starts = np.cumsum([0] + [entry["length"] for entry in usable])[:-1].tolist()
    videos = [Video(start=start, **entry) for start, entry in zip(starts, usable, strict=True)]
    return Store(frames, videos, skipped)
