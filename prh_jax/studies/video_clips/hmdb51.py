"""HMDB51 (Kuehne et al., 2011) as `<class>/<clip>.avi`, whole or in part."""

import dataclasses
import functools
import os
import re
import shlex

import numpy as np
from etils import epath

from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips import clips, storage, video_files
from prh_jax.studies.video_clips.config import VideoData
from prh_jax.studies.video_clips.video_store import Store, Video

TOTAL = 6766
# What follows the source and the class in a clip's name.
_TAGS = r"_[a-z]_[cn]m_np\d+_[a-z]+_[a-z]+_\d+\.\w+$"
_UNUSED, _TRAIN, _TEST = "0", "1", "2"


def load(data: VideoData, trained_on: str | None = None) -> clips.Clips:
    paths = _find_clips(data.path)
    if data.splits:
        split = functools.partial(_official, data, set(paths), read_split(data.splits, data.split))
    else:
        split = functools.partial(_by_source, data, len(paths))
    found = video_files.load(paths, data.data_dir, split, trained_on)
    return dataclasses.replace(found, sources=np.array(list(map(source, found.names))))


def _by_source(data: VideoData, present: int, store: Store, videos: list[Video]) -> clips.Clips:
    """Holds out whole source videos, since clips that were cut from one are near-duplicates."""
    sources = np.array([source(video.name) for video in videos])
    held_out = clips.hold_out(sources, data.held_out_fraction, data.split_seed)
    notes = [
        f"No split lists were given: {held_out.sum():,} of {len(held_out):,} clips are held out "
        "by source video, so no source is on both sides."
    ]
    if present < TOTAL:
        notes.append(f"This copy is partial: {TOTAL - present:,} of {TOTAL:,} clips are missing.")
    return store.select(videos, held_out, notes)


def source(name: str) -> str:
    """The video that a clip was cut from: its file name up to the class and the five tags."""
    label, _, file = name.rpartition("/")
    return re.sub(f"_{re.escape(label)}{_TAGS}", "", file)


def read_split(folder: str, split: int) -> dict[str, str]:
    """The official lists' flag (unused, train or test) for each `<class>/<clip>.avi`."""
    paths, ending = storage.list_files(folder, "data.splits"), f"_test_split{split}.txt"
    lists = [path for path in paths if path.name.endswith(ending)]
    if not lists:
        _refuse_archives([path for path in paths if path.suffix.lower() == ".rar"], folder)
    require(lists, f"{folder} holds no <class>{ending}; give data.splits the official lists.")
    flags = {}
    for path in lists:
        lines = path.read_bytes().decode("utf-8-sig", errors="replace").splitlines()
        for line in filter(str.strip, lines):
            entry = re.fullmatch(r"(.*\S)\s+([012])\s*", line)
            if not entry:
                raise UserError(
                    f"{path} has the line {line[:80]!r}, not '<clip>.avi <0, 1 or 2>'; "
                    "unpack the official lists again."
                )
            flags[f"{path.name.removesuffix(ending)}/{entry[1]}"] = entry[2]
    return flags


def _official(
    data: VideoData, present: set[str], flags: dict[str, str], store: Store, videos: list[Video]
) -> clips.Clips:
    videos = [video for video in videos if flags.get(video.name) in (_TRAIN, _TEST)]
    held_out = np.array([flags[video.name] == _TEST for video in videos], bool)
    counts = f"{(~held_out).sum():,} training and {held_out.sum():,} held-out clips"
    require(
        min(held_out.sum(), (~held_out).sum()) >= 2,
        f"Official split {data.split} leaves {counts} of the {len(present):,} in {data.path}, and "
        "each side needs 2; add clips as <class>/<clip>.avi, or leave out data.splits.",
    )
    unused = sum(flags.get(name) == _UNUSED for name in present)
    notes = [f"Official split {data.split} gives {counts}, and marks {unused:,} more as unused."]
    if missing := flags.keys() - present:
        notes.append(
            f"This copy is partial: {len(missing):,} of {len(flags):,} listed clips are missing."
        )
    if unlisted := present - flags.keys():
        notes.append(f"{len(unlisted):,} clip(s) are in no split list, and were left out.")
    sources = np.array([source(video.name) for video in videos])
    if shared := np.isin(sources[held_out], sources[~held_out]).sum():
        notes.append(
            f"{shared:,} held-out clip(s) were cut from a video that also gave a training clip; "
            "without data.splits, clips are held out by source."
        )
    return store.select(videos, held_out, notes)


def _find_clips(folder: str) -> dict[str, epath.Path]:
    found = storage.list_files(folder, "data.path")
    videos = list(filter(video_files.is_video, found))
    classes = {path.parent.name for path in videos}
    archives = [p for p in found if p.suffix.lower() == ".rar" and "split" not in p.stem]
    outer = [path for path in archives if path.stem.startswith("hmdb51")]
    inner = [path for path in archives if path not in outer and path.stem not in classes]
    _refuse_archives(inner if inner or videos else outer, folder)
    require(videos, f"{folder} holds no <class>/<clip>.avi; give data.path the unpacked HMDB51.")
    paths: dict[str, epath.Path] = {}
    for path in videos:
        name = f"{path.parent.name}/{path.name}"
        require(
            source(name) != path.name or not re.search(_TAGS, name),
            f"{path} is not in the folder of its class, by which its source video is known; "
            "arrange the clips as <class>/<clip>.avi.",
        )
        first = paths.setdefault(name, path)
        require(first == path, f"{first} and {path} are one clip; give data.path a single copy.")
    return paths


def _refuse_archives(archives: list[epath.Path], folder: str) -> None:
    if not archives:
        return
    root = shlex.quote(os.fspath(storage.absolute(folder)))
    command = f"find {root} -iname '*.rar' -execdir unrar x -o- {{}} ';'"
    if archives[0].stem.startswith("hmdb51"):  # An archive of archives needs two passes.
        command = f"{command} && {command}"
    raise UserError(
        f"{folder} holds {len(archives)} RAR archive(s) still packed, such as {archives[0].name}; "
        f"unpack them with: {command}"
    )
