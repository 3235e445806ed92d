"""Decoded video in the data directory, and the upgrade of what an older decoder stored there."""

import os
import pathlib
import shutil
from typing import NamedTuple

import numpy as np
from absl import logging
from etils import epath

from prh_jax import arrays
from prh_jax.studies.video_clips import clips, storage, video_builder, video_decoder
from prh_jax.studies.video_clips.video_builder import Decoded, PrhVideos
from prh_jax.workdir import files

Paths = dict[str, epath.Path]


class Stored(NamedTuple):
    entries: list[dict]  # for each file: its length, rate and digest, or why it was skipped
    frames: video_decoder.Frames  # of all the usable files, end to end


def load(paths: Paths, root: pathlib.Path) -> tuple[Stored, Stored | None]:
    """The decoded files, and what revision 1 of the decoder made of them if that is stored too.

    Revision 1's data is used in place if all of it is right. Otherwise its sound clips are copied
    to a new folder beside the corrected ones, and it stays for the models that it trained.
    """
    digests = {name: storage.content_digest(path) for name, path in paths.items()}
    old_paths = taken_by_revision_1(paths)
    old_folder, sound = _folder(root, old_paths), {}
    if old := _stored_from(old_folder, old_paths, digests):
        with storage.locked(old_folder):
            sound = _sound_videos(old, old_folder, old_paths)
        if sound.keys() == paths.keys():
            return old, old
    by_time = _stored_from(_folder(root, paths, video_decoder.REVISION), paths, digests)
    # Nothing records the content of a file that was skipped, so it is tried again.
    skipped = [entry for entry in by_time.entries if "problem" in entry] if by_time else []
    if by_time and not any(_is_outdated(entry, paths[entry["name"]]) for entry in skipped):
        return by_time, old
    folder = root / PrhVideos.name / arrays.digest(repr(digests), video_decoder.REVISION)
    with storage.locked(folder):
        return _prepare(folder, paths, sound), old


def taken_by_revision_1(paths: Paths) -> Paths:
    suffixes = (".avi", ".mp4", ".mov", ".mkv", ".webm")
    return {name: path for name, path in paths.items() if path.suffix.lower() in suffixes}


def _folder(root: pathlib.Path, paths: Paths, *revision: int) -> pathlib.Path:
    """Where earlier releases stored these files: by path, size and time, and then by revision."""
    stamps = [(name, os.fspath(path), storage.stamp(path)) for name, path in paths.items()]
    return root / PrhVideos.name / arrays.digest(repr(stamps), *revision)


def _stored_from(folder: pathlib.Path, paths: Paths, digests: dict[str, str]) -> Stored | None:
    """What an earlier release's folder holds, if it was decoded from files of this content.

    An archive or `cp -p` can put another video in a file's place, with the same size and time.
    """
    if not (folder / str(PrhVideos.VERSION)).exists():
        return None
    with storage.locked(folder):
        stored = _prepare(folder, paths, {})
    local = [x for x in stored.entries if "sha256" in x and not files.is_remote(paths[x["name"]])]
    return stored if all(x["sha256"] == digests[x["name"]] for x in local) else None


def _prepare(folder: pathlib.Path, paths: Paths, decoded: dict[str, Decoded]) -> Stored:
    """Opens a folder, and first fills it if it is new. The caller holds its lock."""
    for abandoned in folder.glob("incomplete.*"):
        shutil.rmtree(abandoned)
    config = video_builder.VideosConfig(name=folder.name, paths=paths, decoded=decoded)
    builder = PrhVideos(data_dir=folder.parents[1], config=config, file_format="array_record")
    builder.prepare()
    entries = builder.info.metadata["videos"]
    shape = (sum(entry.get("length", 0) for entry in entries), clips.SIZE, clips.SIZE, 3)
    if not shape[0]:
        return Stored(entries, np.empty(shape, np.uint8))  # An empty file cannot be mapped.
    # ArrayRecord is compressed, and too slow to serve single frames to a training step.
    flat = folder / str(builder.version) / "frames.uint8"
    if storage.stamp(epath.Path(flat))[0] != np.prod(shape):
        with storage.staged(flat) as partial, partial.open("wb") as file:
            file.writelines(run.tobytes() for run in builder.runs())
    return Stored(entries, np.asarray(np.memmap(flat, np.uint8, "r", shape=shape)))


def _sound_videos(old: Stored, folder: pathlib.Path, paths: Paths) -> dict[str, Decoded]:
    """The videos that this decoder would store as revision 1 did. The check is made once."""
    record = folder / f"outdated-at-revision-{video_decoder.REVISION}.json"
    if not record.exists():
        logging.info("Checking %d videos that an earlier release decoded.", len(paths))
        names = [e["name"] for e in old.entries if _is_outdated(e, paths[e["name"]])]
        files.write_json(record, names)
    outdated = set(files.read_json(record))
    ends = np.cumsum([entry.get("length", 0) for entry in old.entries])
    return {
        entry["name"]: (entry, frames)
        for entry, frames in zip(old.entries, np.split(old.frames, ends[:-1]), strict=True)
        if entry["name"] not in outdated
    }


def _is_outdated(entry: dict, path: epath.Path) -> bool:
    was_skipped = "problem" in entry
    try:
        return bool(video_decoder.decode(path)) if was_skipped else video_decoder.is_revised(path)
    except video_decoder.Unusable:
        return not was_skipped
