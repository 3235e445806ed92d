"""Video that revision 1 of the decoder stored, and the workdirs that were trained on it."""

import hashlib
import json
import os
import pathlib
import shutil
import tarfile

import numpy as np
import pytest
from etils import epath
from video_helpers import cut_last_packet, noise, quadrants, ramp, write_video

from prh_jax import array_bytes, cli, studies
from prh_jax.studies.video_clips import clips, video_builder, video_decoder, video_folder
from prh_jax.studies.video_clips.config import VideoData

STORED = pathlib.Path(__file__).parent / "released/67ed751/stored.tar.xz"


def released_key(files, *revision):
    stamps = [
        (file.name, str(file), ((info := file.stat()).st_size, info.st_mtime_ns, info.st_mode))
        for file in files
    ]
    return array_bytes.digest(repr(stamps), *revision)


def revision_1_fingerprint(files, lengths):
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    held_out = clips.hold_out(np.array(contents), 0.2, 0)
    return array_bytes.digest([file.name for file in files], contents, lengths, held_out)


def digests(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.glob("1.0.0/*")}


def frames_of(collection, name):
    index = collection.names.tolist().index(name)
    return collection.frames[collection.starts[index] + np.arange(collection.lengths[index])]


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that have been decoded in full."""
    names, decode = [], video_decoder.decode
    monkeypatch.setattr(video_decoder, "decode", lambda p: names.append(p.name) or decode(p))
    return names


@pytest.fixture
def released(tmp_path):
    """The release's settings, its stored video, and the fingerprint in its workdir."""
    with tarfile.open(STORED) as archive:
        archive.extractall(tmp_path, filter="data")
    videos, (stored,) = tmp_path / "inputs/clips", tmp_path.glob("data/prh_videos/*/")
    # The key holds each file's path and time, which unpacking has changed.
    stored = stored.rename(stored.with_name(released_key(sorted(videos.iterdir()))))
    data = VideoData(source="video", path=str(videos), data_dir=str(tmp_path / "data"))
    return data, stored, json.loads((tmp_path / "video/data.json").read_text())["fingerprint"]


def test_sound_video_is_used_in_place_and_checked_once(released, decoded, monkeypatch):
    data, stored, fingerprint = released
    before = digests(stored)
    collection = video_folder.load(data)
    assert collection.fingerprint == fingerprint
    assert collection.frames[:].tobytes() == (stored / "1.0.0/frames.uint8").read_bytes()
    monkeypatch.delattr(video_decoder, "is_revised")
    resumed = video_folder.load(data, trained_on=fingerprint)
    assert (resumed.fingerprint, resumed.notes) == (fingerprint, collection.notes)
    assert decoded == ["broken.mp4"]
    assert digests(stored) == before and list(stored.parent.glob("*/")) == [stored]


@pytest.mark.parametrize("still_stored", [True, False])
def test_a_workdir_keeps_its_clips_when_more_can_be_read(released, decoded, still_stored):
    data, stored, fingerprint = released
    old_frames = (stored / "1.0.0/frames.uint8").read_bytes()
    write_video(f"{data.path}/3a.m4v", ramp(6), 10)
    if not still_stored:
        shutil.rmtree(stored)
    collection = video_folder.load(data)
    assert len(collection.names) == 7 and collection.fingerprint != fingerprint
    assert ("0.avi" in decoded) != still_stored
    assert video_folder.load(data, "other clips").fingerprint == collection.fingerprint
    earlier = video_folder.load(data, trained_on=fingerprint)
    assert earlier.fingerprint == fingerprint and earlier.frames[:].tobytes() == old_frames
    assert "1 clip(s), such as 3a.m4v" in earlier.notes[0]


@pytest.mark.slow
def test_a_released_workdir_resumes_after_more_of_its_folder_can_be_read(released, tmp_path):
    data, _, fingerprint = released
    write_video(f"{data.path}/3a.m4v", ramp(6), 10)
    overrides = {"model.channels": "4,4,4", "model.latent": "8", "dts": "0.5", "analysis.k": "4"}
    overrides |= {"metrics": "mutual_knn", "data.path": data.path, "data.data_dir": data.data_dir}
    studies.run(cli.read_request("video:smoke", overrides).config, tmp_path / "video")
    results = json.loads((tmp_path / "video/results.json").read_text())
    assert results["complete"] and results["clips"]["train"] + results["clips"]["held_out"] == 6
    assert any("such as 3a.m4v" in note for note in results["notes"])
    assert json.loads((tmp_path / "video/data.json").read_text())["fingerprint"] == fingerprint


def test_misread_and_wrongly_skipped_clips_are_corrected(tmp_path, decoded):
    folder = tmp_path / "videos"
    for index in range(4):
        write_video(folder / f"{index}.mp4", ramp(4, 60 * index), 25)
    write_video(folder / "mirrored.mov", quadrants(), 25, mirror=True)
    cut_last_packet(
        write_video(folder / "cut.mp4", noise(8), 25, options={"movflags": "faststart"})
    )
    paths = {file.name: epath.Path(file) for file in sorted(folder.iterdir())}
    # Revision 1 took the mirror for a half turn, and skipped the cut clip.
    upright = quadrants(size=(64, 64))
    digest = hashlib.sha256(paths["mirrored.mov"].read_bytes()).hexdigest()
    entry = {"name": "mirrored.mov", "length": 2, "fps": 25.0, "sha256": digest}
    wrong = {
        "mirrored.mov": (entry, upright[:, ::-1, ::-1]),
        "cut.mp4": ({"name": "cut.mp4", "problem": "cannot be read"}, upright[:0]),
    }
    key = released_key(sorted(folder.iterdir()))
    config = video_builder.VideosConfig(name=key, paths=paths, decoded=wrong)
    video_builder.PrhVideos(data_dir=tmp_path, config=config, file_format="array_record").prepare()
    before = digests(tmp_path / "prh_videos" / key)
    decoded.clear()

    data = VideoData(source="video", path=str(folder), data_dir=str(tmp_path))
    collection = video_folder.load(data)
    assert set(decoded) == set(wrong) and collection.skipped == ()
    assert (
        np.abs(frames_of(collection, "mirrored.mov").astype(int) - upright[:, :, ::-1]).mean() < 4
    )
    usable = [path for name, path in paths.items() if name != "cut.mp4"]
    earlier = video_folder.load(data, revision_1_fingerprint(usable, [4, 4, 4, 4, 2]))
    assert np.array_equal(frames_of(earlier, "mirrored.mov"), wrong["mirrored.mov"][1])
    assert "2 clip(s)" in earlier.notes[0]
    assert before.items() <= digests(tmp_path / "prh_videos" / key).items()
    data.data_dir = str(tmp_path / "fresh")
    fresh = video_folder.load(data)
    assert fresh.fingerprint == collection.fingerprint
    assert np.array_equal(fresh.frames[:], collection.frames[:])


@pytest.mark.parametrize("key_ends", [None, (), (2,)], ids=["now", "revision 1", "revision 2"])
def test_a_video_replaced_at_the_same_size_and_time_is_decoded_again(tmp_path, decoded, key_ends):
    files = [tmp_path / f"videos/{index}.avi" for index in range(4)]
    for index, file in enumerate(files):
        write_video(file, ramp(3, 60 * index), 25)
        os.truncate(file, 2**15)
        os.utime(file, (0, 0))
    data = VideoData(source="video", path=f"{tmp_path}/videos", data_dir=f"{tmp_path}/data")
    first = video_folder.load(data)
    if key_ends is not None:
        stamps = [(x.name, str(x), (2**15, 0, x.stat().st_mode)) for x in files]
        (stored,) = tmp_path.glob("data/prh_videos/*/")
        stored.rename(stored.with_name(array_bytes.digest(repr(stamps), *key_ends)))
    assert video_folder.load(data).fingerprint == first.fingerprint and len(decoded) == 4
    shutil.copy2(files[3], files[0])
    assert np.array_equal(frames_of(video_folder.load(data), "0.avi"), frames_of(first, "3.avi"))


def test_a_corrected_clip_changes_the_fingerprint(tmp_path):
    for index in range(4):
        write_video(tmp_path / f"videos/{index}.mov", ramp(3, 60 * index), 25, mirror=index == 2)
    data = VideoData(source="video", path=f"{tmp_path}/videos", data_dir=f"{tmp_path}/data")
    collection = video_folder.load(data)
    fingerprint = revision_1_fingerprint(sorted(tmp_path.glob("videos/*")), [3] * 4)
    earlier = video_folder.load(data, trained_on=fingerprint)
    assert earlier.fingerprint == fingerprint != collection.fingerprint
    assert np.array_equal(earlier.held_out, collection.held_out)
