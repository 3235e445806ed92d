"""Decodes a set of videos once, and maps their frames into memory from then on."""

import dataclasses
import os
import shutil
from collections.abc import Sequence

import numpy as np
from absl import logging
from etils import epath

from prh_jax.data import clips, storage
from prh_jax.errors import require

SUFFIXES = (".avi", ".mp4", ".mov", ".mkv", ".webm")


@dataclasses.dataclass(frozen=True)
class Video:
    name: str
    start: int
    length: int
    fps: float
    sha256: str

    @property
    def label(self) -> str:
        return self.name.rpartition("/")[0]


@dataclasses.dataclass(frozen=True)
class Store:
    frames: np.ndarray
    videos: list[Video]
    skipped: tuple[tuple[str, str], ...]

    def select(
        self, videos: Sequence[Video], held_out: np.ndarray, notes: Sequence[str]
    ) -> clips.Clips:
        lengths = np.array([video.length for video in videos])
        starts = np.cumsum(lengths) - lengths
        shifts = np.array([video.start for video in videos]) - starts
        names = np.array([video.name for video in videos])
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
            fingerprint=clips.fingerprint(names, [v.sha256 for v in videos], lengths, held_out),
            notes=tuple(notes),
            skipped=self.skipped,
        )


def is_video(path: epath.Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def load(paths: dict[str, epath.Path], data_dir: str) -> Store:
    """The frames of the named files. Any change to the files selects a new TFDS config."""
    from prh_jax.data import video_builder  # Loads TFDS and PyAV, which only real video needs.

    # A file name that is not UTF-8 could not be written into a report.
    paths = {os.fsencode(name).decode(errors="backslashreplace"): paths[name] for name in paths}
    key = clips.fingerprint(repr([(n, os.fspath(p), storage.stamp(p)) for n, p in paths.items()]))
    root = storage.data_dir(data_dir)
    folder = root / video_builder.PrhVideos.name / key
    with storage.locked(folder):
        for abandoned in folder.glob("incomplete.*"):
            shutil.rmtree(abandoned)
        config = video_builder.VideosConfig(name=key, paths=paths)
        builder = video_builder.PrhVideos(data_dir=root, config=config, file_format="array_record")
        builder.prepare()
        videos, skipped = _index(builder.info.metadata["videos"])
        shape = (sum(video.length for video in videos), clips.SIZE, clips.SIZE, 3)
        # ArrayRecord is compressed, and too slow to serve single frames to a training step.
        flat = folder / str(builder.version) / "frames.uint8"
        if storage.stamp(epath.Path(flat))[0] != np.prod(shape):
            with storage.staged(flat) as partial, partial.open("wb") as file:
                file.writelines(run.tobytes() for run in builder.runs())
    return Store(np.asarray(np.memmap(flat, np.uint8, "r", shape=shape)), videos, skipped)


def _index(entries: list[dict]) -> tuple[list[Video], tuple[tuple[str, str], ...]]:
    usable = [entry for entry in entries if "problem" not in entry]
    skipped = tuple((entry["name"], entry["problem"]) for entry in entries if "problem" in entry)
    if skipped:
        require(
            len(usable) >= 4,
            f"Only {len(usable)} of {len(entries)} videos can be used ({': '.join(skipped[0])}); "
            "give at least 4 whole videos of 2 frames or more.",
        )
    for name, problem in skipped:
        logging.warning("Skipping %s: %s.", name, problem)
    starts = np.cumsum([0] + [entry["length"] for entry in usable])[:-1].tolist()
    return [Video(start=start, **e) for start, e in zip(starts, usable, strict=True)], skipped
