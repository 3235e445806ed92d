import os
from fractions import Fraction

import av
import numpy as np
import pytest
from etils import epath
from video_helpers import cut_last_packet, noise, quadrants, ramp, write_video

from prh_jax.studies.video_clips import video_decoder

HEADER_FIRST = {"movflags": "faststart"}


def decode(path):
    return video_decoder.decode(epath.Path(path))


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv", "webm"])
def test_a_video_cut_in_half_is_unusable_though_it_opens(tmp_path, suffix):
    options = HEADER_FIRST if suffix == "mp4" else None
    path = write_video(tmp_path / f"a.{suffix}", noise(40), 25, options=options)
    assert len(decode(path)[0]) == 40
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(video_decoder.Unusable, match="truncated|cannot be read"):
        decode(path)


@pytest.mark.parametrize(
    ("rotation", "corner"), [(0, (8, 8)), (90, (56, 8)), (180, (56, 56)), (-90, (8, 56))]
)
def test_a_phones_rotation_is_applied(tmp_path, rotation, corner):
    frames = np.zeros((2, 48, 80, 3), np.uint8)
    frames[:, :24, :40] = 255
    path = write_video(tmp_path / "a.mov", frames, 30, rotation=rotation)
    decoded, _ = decode(path)
    assert decoded[0][corner].min() > 240 and decoded.mean() == pytest.approx(64, abs=3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_frame_rate_is_made_constant(tmp_path, suffix):
    times = np.r_[np.arange(15) / 30, 0.5 + np.arange(6) / 5]
    path = write_video(tmp_path / f"a.{suffix}", ramp(21), 30, times=times)
    frames, fps = decode(path)
    shown = np.rint(frames[..., 1].mean(axis=(1, 2)) / 10).astype(int)
    assert fps == pytest.approx(20 / 1.5, rel=0.01)
    assert np.abs(times[shown] - np.arange(21) / fps).max() < 0.2


@pytest.mark.parametrize("suffix", ["mov", "mkv", "avi"])
def test_sound_that_outlasts_the_picture_is_no_truncation(tmp_path, suffix):
    with av.open(str(path := tmp_path / f"a.{suffix}"), "w") as container:
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        picture = container.add_stream("mpeg4", rate=10, width=80, height=48)
        for pixels in ramp(10):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(picture.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(sound.encode(silence))
    frames, fps = decode(path)
    assert (len(frames), fps) == (10, 10)


def test_frames_that_an_edit_list_trims_are_no_truncation(tmp_path):
    path = write_video(tmp_path / "a.mp4", ramp(20), 10, times=np.arange(-12, 8) / 10)
    frames, fps = decode(path)
    assert fps == 10
    assert np.rint(frames[..., 1].mean(axis=(1, 2)) / 10).tolist() == list(range(12, 20))


@pytest.mark.parametrize("suffix", ["mov", "mkv"])
@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_all_eight_orientations(tmp_path, rotation, mirror, suffix):
    path = write_video(tmp_path / f"a.{suffix}", quadrants(), 30, rotation=rotation, mirror=mirror)
    turned = np.rot90(quadrants(size=(64, 64)), rotation // 90, axes=(1, 2))
    expected = turned[:, :, ::-1] if mirror else turned
    assert np.abs(decode(path)[0].astype(int) - expected).mean() < 4
    assert video_decoder.is_revised(epath.Path(path)) == mirror


def test_the_orientation_in_each_frames_exif_block(tmp_path):
    # Motion JPEG from a camera: each frame has an EXIF block, here of orientation 6, clockwise.
    exif = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0"
    segment = b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif
    with av.open(str(path := tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("mjpeg", rate=10, width=80, height=48, pix_fmt="yuvj420p")
        for pixels in quadrants():
            (plain,) = stream.encode(av.VideoFrame.from_ndarray(pixels))
            packet = av.Packet(bytes(plain)[:2] + segment + bytes(plain)[2:])
            packet.stream, packet.pts, packet.dts = stream, plain.pts, plain.dts
            container.mux(packet)
    expected = np.rot90(quadrants(size=(64, 64)), -1, axes=(1, 2))
    assert np.abs(decode(path)[0].astype(int) - expected).mean() < 4


def write_with_a_longer_stream(path, kind):
    """Two seconds of video, beside six of a smaller video or of subtitles."""
    with av.open(str(path), "w") as container:
        main = container.add_stream("mpeg4", rate=10, width=64, height=64)
        if kind == "video":
            other = container.add_stream("mpeg4", rate=10, width=16, height=16)
            for pixels in np.zeros((60, 16, 16, 3), np.uint8):
                container.mux(other.encode(av.VideoFrame.from_ndarray(pixels)))
        else:
            (subtitles := path.with_suffix(".srt")).write_text(
                "1\n00:00:00,000 --> 00:00:06,000\nHello\n"
            )
            with av.open(str(subtitles)) as source:
                other = container.add_stream_from_template(source.streams[0])
                packet = next(source.demux())
                packet.stream = other
                container.mux(packet)
        for index, pixels in enumerate(noise(20)):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = index, Fraction(1, 10)
            container.mux(main.encode(frame))
        container.mux(main.encode())
    return path


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("kind", ["video", "subtitles"])
def test_a_longer_stream_of_any_kind_is_no_truncation(tmp_path, kind, tagged):
    path = write_with_a_longer_stream(tmp_path / "a.mkv", kind)
    if not tagged:  # Not every writer records the length of each stream.
        path.write_bytes(path.read_bytes().replace(b"DURATION", b"SOMEWORD"))
    frames, fps = decode(path)
    assert (len(frames), fps) == (20, 10)


@pytest.mark.parametrize("kind", ["video", "subtitles"])
def test_a_longer_stream_does_not_hide_a_truncation(tmp_path, kind):
    path = write_with_a_longer_stream(tmp_path / "a.mkv", kind)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(video_decoder.Unusable, match="truncated: .* of 2.0 s"):
        decode(path)


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("suffix", ["mp4", "mov", "avi", "mkv", "webm", "flv"])
def test_a_clip_that_lacks_the_end_of_its_last_packet_is_kept(tmp_path, suffix, length):
    options = HEADER_FIRST if suffix in ("mp4", "mov") else None
    path = write_video(tmp_path / f"a.{suffix}", noise(length), 25, options=options)
    whole, _ = decode(path)
    frames, fps = decode(cut_last_packet(path))
    assert len(frames) >= length - 1 and fps == pytest.approx(25)
    # The last packet may be a B-frame, which is shown up to three frames before the end.
    assert np.array_equal(frames[: length - 4], whole[: length - 4])


def test_damage_within_a_clip_is_named(tmp_path):
    path = write_video(tmp_path / "a.mp4", noise(40), 25)
    with av.open(str(path)) as container:
        place = list(container.demux())[20].pos
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 64)
    with pytest.raises(video_decoder.Unusable, match=r"cannot be read: .*, at \d\.\d s"):
        decode(path)


def test_recordings_put_end_to_end_keep_their_rate(tmp_path):
    path = write_video(tmp_path / "a.MTS", ramp(10), 25)
    path.write_bytes(path.read_bytes() * 2)
    frames, fps = decode(path)
    assert fps == 25
    assert np.rint(frames[..., 1].mean(axis=(1, 2)) / 10).tolist() == [*range(10)] * 2


def test_a_bare_stream_has_the_rate_that_its_codec_records(tmp_path):
    frames, fps = decode(write_video(tmp_path / "a.h264", ramp(12), 10))
    assert (len(frames), fps) == (12, 10)
