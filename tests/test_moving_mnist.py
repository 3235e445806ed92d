import gzip
import hashlib
import http.server
import io
import math
import pickle
import struct
import threading

import numpy as np
import pytest
from video_helpers import mock_bucket, real_data

from prh_jax.errors import UserError
from prh_jax.studies.video_clips import digits, moving_mnist
from prh_jax.studies.video_clips.config import VideoData

SEQUENCES = np.random.default_rng(0).integers(256, size=(20, 6, 64, 64), dtype=np.uint8)


def as_clips(collection):
    return collection.frames[collection.starts[:, None] + np.arange(collection.lengths[0])][..., 0]


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def idx(tmp_path):
    """Fifty images, each with its own number in the top left pixel and labelled number % 10."""
    images = np.random.default_rng(0).integers(100, size=(50, 28, 28), dtype=np.uint8)
    images[:, 0, 0] = 200 + np.arange(50)
    content = struct.pack(">4I", 2051, 50, 28, 28) + images.tobytes()
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(content)
    labels = struct.pack(">2I", 2049, 50) + bytes(i % 10 for i in range(50))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(labels)
    return images


def test_motion_is_that_of_the_original_generator():
    rng = np.random.default_rng(3)
    starts, angles = rng.random((40, 2, 2)), 2 * math.pi * rng.random((40, 2))
    found = moving_mnist.trajectories(np.random.default_rng(3), 40)
    for clip, digit, axis in np.ndindex(40, 2, 2):
        x, speed = starts[clip, digit, axis], (math.sin, math.cos)[axis](angles[clip, digit])
        for time in range(20):
            x += 0.1 * speed
            if x <= 0 or x >= 1:
                x, speed = (0 if x <= 0 else 1), -speed
            assert found[clip, time, digit, axis] == int(36 * x)


def test_frames_show_the_recorded_digits_and_held_out_images_are_unseen(tmp_path, idx):
    collection = moving_mnist.load(VideoData(path=str(tmp_path), num_clips=100))
    assert "from 50 MNIST digits" in collection.notes[0]
    used = {False: set(), True: set()}
    paths = collection.positions.reshape(100, 20, 2, 2)
    for clip, (frames, path) in enumerate(zip(as_clips(collection), paths, strict=True)):
        apart = np.argmax((path[:, 0] != path[:, 1]).any(axis=1))
        numbers = [int(frames[apart, y, x]) - 200 for y, x in path[apart]]
        assert collection.digits[clip].tolist() == [number % 10 for number in numbers]
        used[bool(collection.held_out[clip])].update(numbers)
        for frame, corners in zip(frames, path, strict=True):
            layers = np.zeros((2, 64, 64), np.uint8)
            for layer, number, (y, x) in zip(layers, numbers, corners, strict=True):
                layer[y : y + 28, x : x + 28] = idx[number]
            assert (frame == layers.max(axis=0)).all()
    assert collection.held_out.sum() == 20
    assert not used[False] & used[True]


def test_stand_ins_are_declared_and_follow_the_split_seed():
    first, again, other = (
        moving_mnist.load(VideoData(num_clips=8, split_seed=seed)) for seed in (0, 0, 1)
    )
    assert "stand-ins" in first.notes[0]
    assert first.frames.shape == (160, 64, 64, 1) and first.frames.dtype == np.uint8
    assert first.frames.max() > 240 and (first.frames == again.frames).all()
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_real_mnist_has_its_known_labels():
    images, labels = digits.read_mnist(str(real_data("mnist")))
    assert images.shape == (10000, 28, 28)
    assert labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert images.mean() / 255 == pytest.approx(0.1325, abs=1e-4)


def test_faults_in_an_idx_folder(tmp_path, idx):
    data = VideoData(path=str(tmp_path))
    packed = tmp_path / "t10k-images-idx3-ubyte.gz"
    packed.write_bytes(packed.read_bytes()[:500])
    with pytest.raises(UserError, match="not a whole MNIST IDX file"):
        moving_mnist.load(data)
    (tmp_path / "t10k-labels.idx1-ubyte").unlink()
    with pytest.raises(UserError, match="add t10k-labels"):
        moving_mnist.load(data)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="holds no MNIST file"):
        moving_mnist.load(VideoData(path=str(tmp_path / "empty")))
    with pytest.raises(UserError, match="does not exist"):
        moving_mnist.load(VideoData(path=str(tmp_path / "absent")))


@pytest.mark.parametrize(
    "stored", [SEQUENCES, SEQUENCES.swapaxes(0, 1), SEQUENCES.swapaxes(0, 1)[:, :, None]]
)
def test_a_file_is_mapped_whichever_axis_is_first(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    collection = moving_mnist.load(VideoData(path=str(tmp_path / "a.npy")))
    assert (as_clips(collection) == SEQUENCES.swapaxes(0, 1)).all()
    assert not collection.frames.array.flags.writeable, "a copy in memory would be writeable"


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_time_is_the_smoother_axis_when_the_shape_does_not_say(tmp_path, axes):
    sequences = as_clips(moving_mnist.load(VideoData(num_clips=20)))
    np.save(tmp_path / "a.npy", sequences.transpose(*axes, 2, 3))
    assert (as_clips(moving_mnist.load(VideoData(path=str(tmp_path / "a.npy")))) == sequences).all()


def test_a_files_fingerprint_follows_content_and_split_but_not_place(tmp_path):
    edited = SEQUENCES.copy()
    edited[7, 3, 5, 5] ^= 1
    for name, array in {"a": SEQUENCES, "b": SEQUENCES, "c": edited}.items():
        np.save(tmp_path / name, array)
    a, b, c, resplit = (
        moving_mnist.load(VideoData(path=f"{tmp_path}/{name}.npy", held_out_fraction=share))
        for name, share in [("a", 0.2), ("b", 0.2), ("c", 0.2), ("a", 0.5)]
    )
    assert a.fingerprint == b.fingerprint not in (c.fingerprint, resplit.fingerprint)


BAD_FILES = {
    "truncated": (npy(SEQUENCES)[:9999], "not a whole .npy"),
    "empty": (b"", "not a whole .npy"),
    "pickle": (pickle.dumps([1]), "not a whole .npy"),
    "objects": (npy(np.array([{}])), "not a whole .npy"),
    "floats": (npy(SEQUENCES[:2] / 255), "holds float64"),
    "one frame": (npy(SEQUENCES[:1]), "at least 2 frames"),
    "three clips": (npy(SEQUENCES[:, :3]), "2 training and 2 held-out"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, fault):
    content, message = BAD_FILES[fault]
    (tmp_path / "a.npy").write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        moving_mnist.load(VideoData(path=str(tmp_path / "a.npy")))
    assert "\n" not in str(error.value)


def test_a_file_in_a_bucket_is_copied_to_be_mapped(tmp_path, monkeypatch):
    mock_bucket(monkeypatch, tmp_path)
    np.save(tmp_path / "a.npy", SEQUENCES)
    collection = moving_mnist.load(VideoData(path="gs://bucket/a.npy", data_dir=str(tmp_path)))
    assert (as_clips(collection) == SEQUENCES.swapaxes(0, 1)).all()


@pytest.fixture
def server(monkeypatch):
    content = npy(SEQUENCES)

    class Handler(http.server.BaseHTTPRequestHandler):
        status, body, requests = 200, content, 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(self.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(self.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(moving_mnist, "URL", f"http://127.0.0.1:{httpd.server_port}/a.npy")
        monkeypatch.setattr(moving_mnist, "SHA256", hashlib.sha256(content).hexdigest())
        yield Handler
        httpd.shutdown()


def test_the_download_happens_once_and_is_checked_every_time(tmp_path, server):
    data = VideoData(download=True, data_dir=str(tmp_path))
    for _ in range(2):
        assert (as_clips(moving_mnist.load(data)) == SEQUENCES.swapaxes(0, 1)).all()
    assert server.requests == 1
    np.save(tmp_path / "downloads/mnist_test_seq.npy", SEQUENCES // 2)
    with pytest.raises(UserError, match="wrong SHA-256"):
        moving_mnist.load(data)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, npy(SEQUENCES)[:1000], "cut off at 1,000 of 491,648 bytes"),
        (200, npy(SEQUENCES // 2), "has SHA-256"),
        (404, b"", "Cannot download .*404"),
    ],
    ids=["cut off", "wrong checksum", "not found"],
)
def test_a_failed_download_leaves_nothing_behind(tmp_path, server, status, body, message):
    data = VideoData(download=True, data_dir=str(tmp_path))
    server.status, server.body = status, body
    with pytest.raises(UserError, match=message):
        moving_mnist.load(data)
    assert {path.suffix for path in (tmp_path / "downloads").iterdir()} <= {".lock"}
    server.status, server.body = 200, npy(SEQUENCES)
    assert moving_mnist.load(data).frames.shape == (120, 64, 64, 1)
