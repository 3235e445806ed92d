"""Any folder of videos, nested or flat. A clip's label is the subfolder that holds it."""

import os

import numpy as np

from prh_jax.config.temporal import VideoData
from prh_jax.data import clips, storage, video_store
from prh_jax.errors import require


def load(data: VideoData) -> clips.Clips:
    paths = list(filter(video_store.is_video, storage.list_files(data.path, "data.path")))
    require(
        paths,
        f"{data.path} holds no videos ({', '.join(video_store.SUFFIXES)}); "
        "give data.path a folder that does.",
    )
    root = storage.absolute(data.path)
    store = video_store.load({os.fspath(p.relative_to(root)): p for p in paths}, data.data_dir)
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
    return store.select(store.videos, held_out, notes)
