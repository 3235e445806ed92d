"""Any folder of videos, nested or flat. A clip's label is the subfolder that holds it."""

import os

import numpy as np

from prh_jax.errors import require
from prh_jax.studies.video_clips import clips, storage, video_files, video_store
from prh_jax.studies.video_clips.config import VideoData


def load(data: VideoData) -> clips.Clips:
    found = storage.list_files(data.path, "data.path")
    paths = list(filter(video_files.is_video, found))
    others = sorted(set(found) - set(paths))
    kinds = video_files.count_by_suffix(others) or "none"
    require(
        paths,
        f"{data.path} holds no videos (other files: {kinds}); give data.path a folder that does.",
    )
    root = storage.absolute(data.path)
    store = video_store.load({os.fspath(p.relative_to(root)): p for p in paths}, data.data_dir)
    notes = [f"Left out {len(others):,} other file(s) that hold no video: {kinds}."] * bool(others)
    return store.split(lambda videos: _at_random(videos, data, notes))


def _at_random(store: video_store.Store, data: VideoData, more_notes: list[str]) -> clips.Clips:
    contents = np.array([video.sha256 for video in store.videos])
    held_out = clips.hold_out(contents, data.held_out_fraction, data.split_seed)
    notes = [
        f"{held_out.sum():,} of {len(held_out):,} videos are held out at random. Files cut from "
        "one recording may fall on both sides."
    ]
    if copies := len(contents) - len(set(contents)):
        notes.append(
            f"{copies:,} file(s) are copies of another, and stay on its side of the split."
        )
    return store.select(store.videos, held_out, notes + more_notes)
