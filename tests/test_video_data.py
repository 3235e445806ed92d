import csv
import dataclasses
import os
import shutil
import signal
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
import scipy.io.wavfile
from etils import epath
from video_helpers import mock_bucket, ramp, real_data, write_video

from prh_jax.errors import UserError
from prh_jax.studies.video_clips import batches, hmdb51, video_builder, video_decoder, video_folder
from prh_jax.studies.video_clips.config import VideoData

VIDEOS = {
    "-a [1].AVI": (5, 10, (48, 80)),
    "b.mp4": (12, 30000 / 1001, (120, 90)),
    "cats/c.MOV": (2, 24, (32, 32)),
    "cats/deep/d.mkv": (9, 60, (64, 64)),
    "dogs/é.webm": (7, 25, (48, 80)),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for index, (name, (length, fps, size)) in enumerate(VIDEOS.items()):
        write_video(folder / name, ramp(length, 50 * index, size), fps)
    for stray in (".DS_Store", "._b.mp4", "notes.txt"):
        (folder / stray).write_text("not a video")
    return folder


@pytest.fixture
def folder(tmp_path, originals):
    return shutil.copytree(originals, tmp_path / "videos")


@pytest.fixture
def data(tmp_path, folder):
    return VideoData(source="video", path=str(folder), data_dir=str(tmp_path / "data"))


def assert_holds_the_originals(collection):
    assert collection.names.tolist() == list(VIDEOS)
    assert collection.lengths.tolist() == [length for length, _, _ in VIDEOS.values()]
    assert collection.fps == pytest.approx([fps for _, fps, _ in VIDEOS.values()], rel=1e-3)
    for index, (start, length) in enumerate(
        zip(collection.starts, collection.lengths, strict=True)
    ):
        frames = collection.frames[start + np.arange(length)]
        assert frames.dtype == np.uint8
        assert np.abs(frames.astype(int) - ramp(length, 50 * index, (64, 64))).max() < 7


def test_a_mixed_folder_keeps_each_clips_frames_and_rate(data):
    collection = video_folder.load(data)
    assert_holds_the_originals(collection)
    assert collection.labels.tolist() == ["", "", "cats", "cats/deep", "dogs"]
    assert collection.held_out.sum() == 2 and collection.skipped == ()


def test_a_bucket_serves_as_the_folder(data, folder, monkeypatch):
    mock_bucket(monkeypatch, folder.parent)
    data.path = "gs://bucket/videos"
    assert_holds_the_originals(video_folder.load(data))


def test_unusable_clips_are_named_skipped_and_counted(data, folder, monkeypatch):
    monkeypatch.setattr(video_builder, "_SOURCE_BYTES_PER_SHARD", 1)
    monkeypatch.setattr(video_builder, "_FRAMES_PER_RECORD", 4)
    write_video(folder / "still.mp4", ramp(1), 25)
    (folder / "cut.mp4").write_bytes((folder / "b.mp4").read_bytes()[:600])
    (folder / "empty.mkv").touch()
    (folder / "gone.avi").symlink_to("nowhere")
    (folder / "cats/loop").symlink_to(folder)
    collection = video_folder.load(data)
    assert_holds_the_originals(collection)
    reasons = dict(collection.skipped)
    assert sorted(reasons) == ["cut.mp4", "empty.mkv", "gone.avi", "still.mp4"]
    assert "one frame" in reasons["still.mp4"] and "cannot be read" in reasons["cut.mp4"]
    assert "4 clip(s) could not be used" in collection.notes[-1]
    assert video_folder.load(data).skipped == collection.skipped


def test_every_video_that_pyav_reads_is_taken_and_other_files_are_counted(data, folder):
    more = ["e.m4v", "f.MTS", "g.ts", "h.mpg", "i.wmv", "j.flv", "k.h264", "l.gif"]
    for index, name in enumerate(more):
        write_video(folder / name, ramp(6, 30 * index), 25)
    shutil.copy(folder / "b.mp4", folder / "m.insv")
    shutil.copy(folder / "b.mp4", folder / "no suffix")
    write_video(folder / "still.gif", ramp(1), 25)
    matplotlib.image.imsave(folder / "poster.png", ramp(1)[0])
    shutil.copy(folder / "poster.png", folder / "poster.thm")
    scipy.io.wavfile.write(folder / "voice.snd", 8000, np.zeros(8000, np.int16))
    (folder / "about.nfo").write_text("FFmpeg plays this text as a video.\n" * 2000)
    (folder / "list.ffconcat").write_text("ffconcat version 1.0\nfile b.mp4\n")
    (folder / "script.ts").write_text("let x = 1;\n")
    os.mkfifo(folder / "pipe")
    collection = video_folder.load(data)
    assert dict(zip(collection.names, collection.lengths, strict=True)) == {
        **{name: length for name, (length, _, _) in VIDEOS.items()},
        **dict.fromkeys(more, 6),
        **dict.fromkeys(["m.insv", "no suffix"], 12),
    }
    assert collection.skipped == ()
    assert "Left out 9 other file(s) that hold no video: 1 .nfo, " in collection.notes[-1]


def test_decoding_happens_once_until_the_folder_changes(data, folder, monkeypatch):
    first = video_folder.load(data)
    (folder / "notes.txt").write_text("Other files may change.")
    with monkeypatch.context() as patch:
        patch.delattr(video_decoder, "decode")
        # The flat copy is made again from the ArrayRecord files.
        os.truncate(next(epath.Path(data.data_dir).glob("prh_videos/*/1.0.0/frames.uint8")), 10)
        assert_holds_the_originals(video_folder.load(data))
        assert video_folder.load(dataclasses.replace(data, split_seed=1)).fingerprint != (
            first.fingerprint
        )
    data.path = str(moved := folder.rename(folder.with_name("moved")))
    assert video_folder.load(data).fingerprint == first.fingerprint
    write_video(moved / "b.mp4", ramp(12, red=255), 30)
    changed = video_folder.load(data)
    assert changed.fingerprint != first.fingerprint
    assert changed.frames[changed.starts[1]][..., 0].min() > 245


def test_copies_of_a_video_stay_on_one_side(data, folder):
    shutil.copy(folder / "b.mp4", folder / "b2.mp4")
    for data.split_seed in range(6):
        collection = video_folder.load(data)
        assert len(set(collection.held_out[np.char.startswith(collection.names, "b")])) == 1


def test_the_gallery_has_one_copy_of_a_video(data, folder):
    for path in list(folder.rglob("*.*")):
        shutil.copy(path, path.with_stem(f"{path.stem} again"))
    collection = video_folder.load(data)
    assert 2 * len(batches.gallery(collection, 100, 1, 0)) == collection.held_out.sum()


def test_folders_that_cannot_serve(data, folder):
    with pytest.raises(UserError, match="is remote"):
        video_folder.load(dataclasses.replace(data, data_dir="gs://bucket/data"))
    with pytest.raises(UserError, match="pass a writable folder"):
        video_folder.load(dataclasses.replace(data, data_dir=str(folder / "notes.txt")))
    data.path = str(folder / "cats")
    with pytest.raises(UserError, match="2 training and 2 held-out"):
        video_folder.load(data)
    data.path = str(few := folder / "few")
    with pytest.raises(UserError, match="is not a folder"):
        video_folder.load(data)
    few.mkdir()
    for load in (video_folder.load, hmdb51.load):
        with pytest.raises(UserError, match="holds no"):
            load(data)
    (few / "a.mp4").write_text("not a video")
    with pytest.raises(UserError, match=r"Only 0 of 1 videos can be used \(a.mp4: cannot be read"):
        video_folder.load(data)


LOAD = """
import os, socket, sys
from prh_jax.config import VideoData
from prh_jax.studies.video_clips import hmdb51, moving_mnist, video_folder
assert not {"av", "jax", "tensorflow_datasets"} & set(sys.modules)

def guard(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        os._exit(3)
    if event == "os.rename" and sys.argv[3] in str(args[0]):
        os.kill(os.getpid(), 9)

sys.addaudithook(guard)
print(video_folder.load(VideoData(path=sys.argv[1], data_dir=sys.argv[2])).fingerprint)
assert "tensorflow" not in sys.modules
"""


@pytest.mark.slow
def test_processes_share_a_data_dir_after_a_kill_with_no_network_or_tensorflow(data, tmp_path):
    def start(die_on_renaming):
        command = [sys.executable, "-c", LOAD, data.path, data.data_dir, die_on_renaming]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    with start("incomplete.") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert list(tmp_path.glob("data/prh_videos/*/incomplete.*"))
    processes = [start("no such file") for _ in range(2)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    collection = video_folder.load(data)
    assert_holds_the_originals(collection)
    assert outputs == [collection.fingerprint + "\n"] * 2
    assert [path.name for path in tmp_path.glob("data/prh_videos/*/*")] == ["1.0.0"]
    assert list(tmp_path.glob("data/prh_videos/*/1.0.0/prh_videos-train.array_record-*"))


def clip_name(source, label, take=0):
    return f"{label}/{source}_{label}_f_cm_np1_le_med_{take}.avi"


FLAGS = {
    clip_name("-Film_(1)!#[&;", "run"): 1,
    clip_name("-Film_(1)!#[&;", "ride_bike"): 2,
    clip_name("Race", "run"): 1,
    clip_name("Race", "run", 1): 0,
    clip_name("Tour", "ride_bike"): 2,
    clip_name("Absent", "run"): 1,
}


@pytest.fixture
def hmdb(tmp_path):
    (tmp_path / "splits").mkdir()
    for index, name in enumerate([*list(FLAGS)[:-1], clip_name("Unlisted", "run")]):
        write_video(tmp_path / "hmdb 51" / name, ramp(3, 40 * index), 30)
    for name, flag in FLAGS.items():
        label, file = name.split("/")
        with (tmp_path / f"splits/{label}_test_split2.txt").open("a") as lines:
            lines.write(f"{file} {flag} \r\n")
    return VideoData(source="hmdb51", path=f"{tmp_path}/hmdb 51", data_dir=f"{tmp_path}/data")


def test_official_lists_decide_the_split_of_a_partial_copy(hmdb, tmp_path):
    hmdb.splits, hmdb.split = str(tmp_path / "splits"), 2
    collection = hmdb51.load(hmdb)
    assert dict(zip(collection.names, collection.held_out, strict=True)) == {
        name: flag == 2 for name, flag in list(FLAGS.items())[:-1] if flag
    }
    reds = collection.frames[collection.starts][..., 0].mean(axis=(1, 2))
    assert reds == pytest.approx([40 * list(FLAGS).index(n) for n in collection.names], abs=5)
    for fact in (
        "1 more as unused",
        "1 of 6 listed",
        "1 clip(s) are in no",
        "1 held-out clip(",
    ):
        assert fact in " ".join(collection.notes)
    (tmp_path / "hmdb 51" / clip_name("Tour", "ride_bike")).unlink()
    with pytest.raises(UserError, match="leaves 2 training and 1 held-out"):
        hmdb51.load(hmdb)
    (tmp_path / "splits/run_test_split2.txt").write_text("<html>")
    with pytest.raises(UserError, match="has the line '<html>'"):
        hmdb51.load(hmdb)
    with pytest.raises(UserError, match="holds no <class>_test_split1.txt"):
        hmdb51.load(dataclasses.replace(hmdb, split=1))


def test_without_lists_no_source_is_on_both_sides(hmdb):
    for hmdb.split_seed in range(6):
        collection = hmdb51.load(hmdb)
        sources = np.array([name.split("/")[1][:4] for name in collection.names])
        assert not set(sources[collection.held_out]) & set(sources[~collection.held_out])
    assert "6,760 of 6,766 clips are missing" in collection.notes[1]


def test_clips_outside_their_class_folders_are_refused(hmdb, tmp_path):
    name = clip_name("Race", "run")
    (tmp_path / "hmdb 51" / name).rename(tmp_path / "hmdb 51" / name.removeprefix("run/"))
    with pytest.raises(UserError, match="Race_run.* is not in the folder of its class"):
        hmdb51.load(hmdb)


def test_only_archives_that_are_still_packed_get_the_command(hmdb, tmp_path):
    for name in ("hmdb51_org.rar", "run.rar", "test_train_splits.rar"):
        (tmp_path / "hmdb 51" / name).touch()
    assert len(hmdb51.load(hmdb).names) == 6
    (tmp_path / "hmdb 51/golf.rar").touch()
    command = f"find '{hmdb.path}' -iname '*.rar' -execdir unrar x -o- {{}} ';'"
    with pytest.raises(UserError, match="golf.rar") as error:
        hmdb51.load(hmdb)
    assert str(error.value).endswith(f"with: {command}")
    shutil.rmtree(hmdb.path)
    os.mkdir(hmdb.path)
    (tmp_path / "hmdb 51/hmdb51_org.rar").touch()
    with pytest.raises(UserError) as error:
        hmdb51.load(hmdb)
    assert str(error.value).endswith(f"with: {command} && {command}")


def test_real_clips_decode_to_the_frame_counts_of_their_manifest(tmp_path):
    given, root = real_data("hmdb51"), tmp_path / "hmdb51"
    for folder in ("videos", "splits"):  # and not the clips that the manifest leaves out
        shutil.copytree(given / folder, root / folder, copy_function=shutil.copyfile)
    rows = csv.DictReader((given / "manifest.tsv").read_text().splitlines(), delimiter="\t")
    manifest = {row["file"].removeprefix("videos/"): row for row in rows}
    data = VideoData(source="hmdb51", path=str(root), data_dir=str(tmp_path))
    whole = hmdb51.load(data)
    assert len(manifest) == 16 and set(whole.fps) == {30} and len(set(whole.labels)) == 12
    assert dict(zip(whole.names, whole.lengths, strict=True)) == {
        name: int(row["decoded_frames"]) for name, row in manifest.items()
    }
    data.path = str(root / "videos")
    assert hmdb51.load(data).fingerprint == whole.fingerprint
    official = hmdb51.load(dataclasses.replace(data, splits=str(root / "splits")))
    assert "10 training and 5 held-out clips, and marks 1 more" in official.notes[0]
    assert "6,750 of 6,766" in official.notes[1]
    assert official.held_out.tolist() == [manifest[n]["split1_flag"] == "2" for n in official.names]


def test_the_real_first_split_shares_the_sources_of_457_test_clips():
    flags = hmdb51.read_split(str(real_data("hmdb51") / "splits"), 1)
    train, test = ([hmdb51.source(n) for n in flags if flags[n] == flag] for flag in "12")
    assert (len(flags), len(train), len(test)) == (6766, 3570, 1530)
    assert np.isin(test, train).sum() == 457
