"""Opens the decoded video of earlier releases, and gives their workdirs the clips they trained on.

Those releases named a folder of decoded video by its files' paths, sizes and times. The first also
had revision 1 of the decoder, which took five suffixes, misread some videos and skipped others.
"""

import dataclasses
import os
import pathlib

import numpy as np
from absl import logging
from etils import epath

from prh_jax.errors import UserError
from prh_jax.studies.video_clips import clips, storage, video_builder, video_decoder
from prh_jax.studies.video_clips.video_builder import Decoded
from prh_jax.studies.video_clips.video_store import Entry, Paths, Split, Store, VideoFiles
from prh_jax.workdir import files

_REVISION_1_SUFFIXES = (".avi", ".mp4", ".mov", ".mkv", ".webm")


def reusable(given: VideoFiles) -> tuple[Store | None, dict[str, Decoded]]:
    """An earlier store that is right for all the files, or else the videos to copy from one."""
    folder, old = _open_earlier(given, _taken_by_revision_1(given.paths))
    correct = _still_correct(old, folder, given.paths) if old else {}
    if correct.keys() == given.paths.keys():
        return old, {}
    _, store = _open_earlier(given, given.paths, video_decoder.REVISION)
    # No digest was recorded for a file that was skipped, so it is tried again.
    skipped = [entry for entry in store.entries if "problem" in entry] if store else []
    is_outdated = any(_is_outdated(entry, given.paths[entry["name"]]) for entry in skipped)
    return None if is_outdated else store, correct


def revision_1_clips(given: VideoFiles, store: Store, split: Split) -> clips.Clips | None:
    """The clips and split that revision 1 made of these files, if they differ from `store`'s."""
    taken = _taken_by_revision_1(given.paths)
    _, old = _open_earlier(given, taken)
    # If its frames were deleted, today's stand in. The files that it took still give its split.
    old = old or store
    videos = [dataclasses.replace(x, revised=False) for x in old.videos if x.name in taken]
    names = {video.name for video in videos}
    changed = [video.name for video in store.videos if video.revised or video.name not in names]
    if not changed or not videos:
        return None
    try:
        earlier = split(old, videos)
    except UserError:  # They are too few to split, so no model was trained on them.
        return None
    note = (
        f"These models were trained by an earlier release, which left out or misread "
        f"{len(changed):,} clip(s), such as {changed[0]}. The run keeps that release's "
        "clips and split; to train on the corrected data, choose another --workdir."
    )
    return dataclasses.replace(earlier, notes=(note, *earlier.notes))


def _taken_by_revision_1(paths: Paths) -> Paths:
    return {name: x for name, x in paths.items() if x.suffix.lower() in _REVISION_1_SUFFIXES}


def _open_earlier(
    given: VideoFiles, paths: Paths, *revision: int
) -> tuple[pathlib.Path, Store | None]:
    """An earlier release's folder for `paths`, and its store if the files' contents still match.

    An archive or `cp -p` can put another video in a file's place, with the same size and time.
    """
    stamps = [(name, os.fspath(path), storage.stamp(path)) for name, path in paths.items()]
    folder = video_builder.folder_for(given.data_dir, stamps, *revision)
    if not (folder / str(video_builder.PrhVideos.VERSION)).exists():
        return folder, None
    store = video_builder.open_store(folder, paths, {})
    local = [video for video in store.videos if not files.is_remote(paths[video.name])]
    return folder, store if all(x.sha256 == given.digests[x.name] for x in local) else None


def _still_correct(old: Store, folder: pathlib.Path, paths: Paths) -> dict[str, Decoded]:
    """The videos of revision 1's store that today's decoder would give too. Checked only once."""
    record = folder / f"outdated-at-revision-{video_decoder.REVISION}.json"
    with storage.locked(folder):
        if not record.exists():
            logging.info("Checking %d videos that an earlier release decoded.", len(old.entries))
            names = [x["name"] for x in old.entries if _is_outdated(x, paths[x["name"]])]
            files.write_json(record, names)
    outdated = set(files.read_json(record))
    ends = np.cumsum([entry.get("length", 0) for entry in old.entries])
    return {
        entry["name"]: (entry, frames)
        for entry, frames in zip(old.entries, np.split(old.frames, ends[:-1]), strict=True)
        if entry["name"] not in outdated
    }


def _is_outdated(entry: Entry, path: epath.Path) -> bool:
    """Whether decoder revision 1 skipped a file that now decodes, or may have misread one."""
    was_skipped = "problem" in entry
    try:
        return bool(video_decoder.decode(path)) if was_skipped else video_decoder.is_revised(path)
    except video_decoder.Unusable:
        return not was_skipped
