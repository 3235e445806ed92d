"""Any folder of videos, nested or flat. A clip's label is the subfolder that holds it."""

import collections
import functools
import os
from collections.abc import Sequence

import numpy as np
from etils import epath

from prh_jax.errors import require
from prh_jax.studies.video_clips import clips, storage, video_files
from prh_jax.studies.video_clips.config import VideoData
from prh_jax.studies.video_clips.video_store import Store, Video


def load(data: VideoData, trained_on: str | None = None) -> clips.Clips:
    found = storage.list_files(data.path, "data.path")
    paths = list(filter(video_files.is_video, found))
    others = sorted(set(found) - set(paths))
    kinds = _count_by_suffix(others) or "none"
    require(
        paths,
        f"{data.path} holds no videos (other files: {kinds}); give data.path a folder that does.",
    )
    root = storage.absolute(data.path)
    named = {os.fspath(path.relative_to(root)): path for path in paths}
    notes = [f"Left out {len(others):,} other file(s) that hold no video: {kinds}."] * bool(others)
    return video_files.load(
        named, data.data_dir, functools.partial(_at_random, data, notes), trained_on
    )


def _at_random(
    data: VideoData, more_notes: list[str], store: Store, videos: list[Video]
) -> clips.Clips:
    """Holds out random videos. Identical files stay on one side of the split."""
    contents = np.array([video.sha256 for video in videos])
    held_out = clips.hold_out(contents, data.held_out_fraction, data.split_seed)
    notes = [
        f"{held_out.sum():,} of {len(held_out):,} videos are held out at random. Files cut from "
        "one recording may fall on both sides."
    ]
    if copies := len(contents) - len(set(contents)):
        notes.append(
            f"{copies:,} file(s) are copies of another, and stay on its side of the split."
        )
    return store.select(videos, held_out, notes + more_notes)


def _count_by_suffix(paths: Sequence[epath.Path]) -> str:
    """How many files have each suffix, as in "12 .jpg, 1 .txt"."""
    counts = collections.Counter(path.suffix.lower() or "with no suffix" for path in paths)
    common = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(5))
    # A file name that is not UTF-8 could not be written into a report.
    return common.encode(errors="backslashreplace").decode() + ", and others" * (len(counts) > 5)
