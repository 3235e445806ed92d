"""Photos and sounds, as cameras and recorders save them."""

import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from prh_jax.io import media
from prh_jax.io.media import unreadable

RGB = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
GREY = RGB[..., 0]
CODECS = {"wav": "pcm_s16le", "aiff": "pcm_s16be", "flac": "flac", "mp3": "libmp3lame"}
CODECS |= {"ogg": "libopus", "m4a": "aac"}


def tone(rate, seconds=3):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)).astype(np.float32)


def write_sound(path, channels, rate):
    layout = ["mono", "stereo"][len(channels) - 1]
    with av.open(path, "w") as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.stack(channels), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("stored", "suffix", "shown"),
    [
        (GREY, "png", GREY[..., None]),
        (GREY.astype(np.uint16) * 257, "png", GREY[..., None]),
        (GREY.astype(np.int32) * 257, "tiff", GREY[..., None]),
        (GREY.astype(np.float32) / 255, "tiff", GREY[..., None]),
        (np.dstack([RGB, 255 * (GREY > 99).astype(np.uint8)]), "png", None),
    ],
)
def test_a_photo_is_read_as_a_viewer_shows_it(tmp_path, stored, suffix, shown):
    Image.fromarray(stored).save(tmp_path / f"x.{suffix}")
    shown = np.where(GREY[..., None] > 99, RGB, 255) if shown is None else shown
    np.testing.assert_array_equal(
        media.read_image(tmp_path / f"x.{suffix}"), np.broadcast_to(shown, RGB.shape)
    )


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "x.png", exif=exif)
    np.testing.assert_array_equal(media.read_image(tmp_path / "x.png"), RGB)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_stereo_at_any_rate_becomes_the_mean_of_its_channels(tmp_path, rate):
    channels = [1.5 * tone(rate), 0.5 * tone(rate)]
    path = write_sound(tmp_path / "x.wav", channels, rate)
    for item in (path, np.stack(channels), (np.stack(channels, 1) * 2**15).astype(np.int16)):
        wave = media.read_sound(item, 16000, rate)
        assert wave.shape == (48000,) and wave.dtype == np.float32
        np.testing.assert_allclose(wave[200:-200], tone(16000)[200:-200], atol=2e-3)


@pytest.mark.parametrize("suffix", CODECS)
def test_a_truncated_sound_is_told_from_a_whole_one(tmp_path, suffix):
    path = write_sound(tmp_path / f"x.{suffix}", [tone(48000)], 48000)
    assert unreadable(path, "audio") is None
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert unreadable(path, "audio").startswith(("is truncated", "cannot be read"))


def test_a_long_recording_of_unknown_size_is_read_only_as_far_as_needed(tmp_path):
    path = write_sound(tmp_path / "x.wav", [tone(8000, 200)], 8000)
    whole = path.read_bytes()
    path.write_bytes(whole[:4] + b"\xff" * 4 + whole[8:])
    assert 60 < len(media.read_sound(path, 8000)) / 8000 < 63


def test_each_kind_of_unusable_file_has_its_reason(tmp_path):
    photo = tmp_path / "x.jpg"
    assert unreadable(photo, "image") == "does not exist"
    assert unreadable(tmp_path, "audio") == "is a folder"
    Image.fromarray(RGB).save(photo)
    assert unreadable(photo, "image") is None
    assert unreadable(photo, "audio") == "holds no sound"
    photo.write_bytes(photo.read_bytes()[:1200])
    assert "truncated" in unreadable(photo, "image")
    photo.write_text("<html>Not found</html>")
    assert "not an image" in unreadable(photo, "image")
    photo.write_text("")
    assert unreadable(photo, "image") == "is empty"
    click = write_sound(tmp_path / "x.wav", [tone(8000)[:9]], 8000)
    assert "less than 25 ms" in unreadable(click, "audio")


def test_reading_tables_and_files_loads_no_framework():
    program = "import sys, prh_jax.io.tables.sample_table; from prh_jax import extract\n"
    command = [sys.executable, "-c", program + "print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(loaded)


def test_a_sound_whose_title_is_not_utf8_is_read(tmp_path):
    plain = write_sound(tmp_path / "plain.wav", [tone(16000)], 16000)
    assert b"Lavf" in plain.read_bytes()
    (tmp_path / "latin.wav").write_bytes(plain.read_bytes().replace(b"Lavf", b"caf\xe9"))
    found = media.read_sound(tmp_path / "latin.wav", 16000)
    np.testing.assert_allclose(found, tone(16000), atol=1e-4)
