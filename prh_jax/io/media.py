"""Reads photos, sounds and clips from files or arrays. Loads no PyTorch."""

import itertools
import os
from pathlib import Path, PurePath
from typing import Any

import av
import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image, ImageOps

from prh_jax.errors import UserError, require
from prh_jax.io import video_streams
from prh_jax.io.video_streams import LENIENT_METADATA

_SUFFIXES = {
    "image": ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .heic .jp2",
    "audio": ".wav .flac .ogg .oga .opus .mp3 .m4a .aac .aif .aiff .au .wma .sph .caf .amr",
    "video": ".mp4 .m4v .avi .mov .mkv .webm .mpg .mpeg .wmv .flv .ogv .3gp",
}
# The modalities whose inputs are files.
KINDS = tuple(_SUFFIXES)
_MODALITY = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# Attention's cost is quadratic in the length, and no speech model is trained on longer sounds.
MAX_SECONDS = 60
# Speech models read windows of 25 ms, so a shorter sound gives them no frame at all.
MIN_SECONDS = 0.025
_OGG_PAGE = 2**16  # no page of an Ogg file has more bytes


class Unreadable(Exception):
    """Why an input cannot be used. The message completes "The file ..." or "Input 3 ..."."""


def modality_of_file(name: str | os.PathLike[str]) -> str | None:
    """One of `KINDS` or None, by the suffix of a file's name."""
    return _MODALITY.get(os.path.splitext(name)[1].lower())


def is_file_name(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _check_file(path: Path) -> None:
    if not os.path.isfile(path):
        raise Unreadable("is a folder" if os.path.isdir(path) else "does not exist")
    if not path.stat().st_size:
        raise Unreadable("is empty")


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Pixels as uint8. White is 65535 in uint16, 1 in floats that never exceed 1, or else 255."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind in "fb":
        white = 1 if pixels.max() <= 1 else 255
    else:
        white = 65535 if pixels.dtype.itemsize == 2 and pixels.dtype.kind == "u" else 255
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise Unreadable(
            f"has values from {pixels.min():.3g} to {pixels.max():.3g}, where pixels that are not "
            "yet normalised run from 0 to 1 or to 255"
        )
    return np.round(pixels * (255 / white)).astype(np.uint8)


def _as_rgb(image: Image.Image) -> Image.Image:
    """The photo as a viewer shows it: upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    # Pillow would convert these by clipping, which turns a 16-bit photo white.
    if image.mode.startswith("I") or image.mode == "F":
        pixels = np.asarray(image)
        is_deep = image.mode == "I" and pixels.min() >= 0 and 255 < pixels.max() <= 65535
        image = Image.fromarray(_as_bytes(pixels.astype(np.uint16) if is_deep else pixels))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _image_of_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[-1] > 4:
        pixels = pixels.transpose(1, 2, 0)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] <= 4)
    if not (is_image and pixels.size and pixels.dtype.kind in "fiub"):
        raise Unreadable("is not an image: an array of height, width and up to four channels")
    return Image.fromarray(_as_bytes(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def read_image(item: Any) -> Image.Image:
    """An RGB image from a path, a PIL image or an array."""
    if not is_file_name(item):
        return _as_rgb(item if isinstance(item, Image.Image) else _image_of_array(np.asarray(item)))
    _check_file(Path(item))
    try:
        with Image.open(item) as image:
            return _as_rgb(image)
    except Image.UnidentifiedImageError:
        raise Unreadable("is not an image in a format that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unreadable(f"cannot be read as an image ({error})") from None


def _is_truncated(path: Path, missing_seconds: float) -> bool:
    """Whether a sound file is shorter than its header says. FFmpeg would raise no error."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        head = file.read(_OGG_PAGE)
        file.seek(max(size - _OGG_PAGE, 0))
        tail = file.read()
    if head.startswith((b"RIFF", b"FORM")):
        declared = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        # A recorder that writes to a pipe declares 2 GiB or more, since it cannot know the size.
        return size < declared < 2**31 - 2**16
    if head.startswith(b"OggS"):
        page = tail[tail.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    # Without one of these marks, the duration is a guess from the first frames' bit rate.
    return missing_seconds > 0.25 and any(mark in head for mark in (b"fLaC", b"Xing", b"Info"))


def _decode(path: Path, rate: int) -> np.ndarray:
    """A file's mono samples at `rate`. Decoding stops just after `MAX_SECONDS`."""
    _check_file(path)
    parts, seconds = [], 0.0
    try:
        with av.open(os.path.abspath(path), **LENIENT_METADATA) as container:
            if not container.streams.audio:
                raise Unreadable("holds no sound")
            resampler = av.AudioResampler(format="flt", rate=rate)
            for frame in container.decode(audio=0):
                parts += resampler.resample(frame)
                seconds += frame.samples / frame.sample_rate
                if seconds > MAX_SECONDS + 1:
                    break
            parts += resampler.resample(None)
            expected = min((container.duration or 0) / av.time_base, MAX_SECONDS)
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Unreadable(f"cannot be read as a sound ({reason})") from None
    if _is_truncated(path, expected - seconds):
        raise Unreadable("is truncated")
    # FFmpeg's own mix to mono is louder than the mean of the channels.
    mono = [part.to_ndarray().reshape(part.samples, -1).mean(axis=1) for part in parts]
    return np.concatenate([np.zeros(0, np.float32), *mono])


def _sound_of_array(wave: np.ndarray, rate: int, own_rate: int) -> np.ndarray:
    if wave.dtype.kind not in "fi" or wave.ndim not in (1, 2) or not wave.size:
        raise Unreadable("is not a sound: an array of samples, with or without an axis of channels")
    if wave.dtype.kind == "i":
        wave = wave / (np.iinfo(wave.dtype).max + 1)
    if wave.ndim == 2:
        wave = wave.mean(axis=int(np.argmin(wave.shape)))
    wave = wave[: (MAX_SECONDS + 1) * own_rate]
    if own_rate != rate:
        from scipy import signal

        wave = signal.resample_poly(wave, rate, own_rate)
    return wave.astype(np.float32)


def read_sound(item: Any, rate: int, own_rate: int | None = None) -> Float[np.ndarray, " samples"]:
    """Mono samples at `rate` from a path, or from an array that was sampled at `own_rate`."""
    if is_file_name(item):
        wave = _decode(Path(item), rate)
    else:
        wave = _sound_of_array(np.asarray(item), rate, own_rate or rate)
    if len(wave) < MIN_SECONDS * rate:
        raise Unreadable(f"holds less than {MIN_SECONDS * 1000:.0f} ms of sound")
    if not np.isfinite(wave).all():
        raise Unreadable("holds samples that are not finite")
    return wave


def _evenly_spaced(length: int, count: int) -> list[int]:
    """The middle frame of each of `count` equal parts of a clip. A short clip repeats frames."""
    if not length:
        raise Unreadable("has no frames")
    return [(2 * part + 1) * length // (2 * count) for part in range(count)]


def _frames_of_file(path: Path, count: int) -> list[np.ndarray]:
    _check_file(path)
    try:
        # A header's count of frames is often wrong, so a first pass counts them, and finds damage.
        with video_streams.opened(epath.Path(path)) as video:
            wanted = _evenly_spaced(sum(1 for _ in video_streams.frames_of(*video)), count)
        kept = {}
        with video_streams.opened(epath.Path(path)) as video:
            frames = itertools.islice(video_streams.frames_of(*video), wanted[-1] + 1)
            for place, frame in enumerate(frames):
                if place in wanted:
                    pixels = frame.to_ndarray(format="rgb24")
                    matrix = video_streams.display_matrix(frame)
                    kept[place] = video_streams.as_displayed(pixels, matrix)
    except video_streams.Unusable as reason:
        raise Unreadable(f"cannot be used as a video ({reason})") from None
    return [kept[place] for place in wanted]


def read_frames(item: Any, count: int) -> list[Image.Image]:
    """`count` evenly spaced RGB frames, from a path or from a sequence of images."""
    if is_file_name(item):
        return [read_image(frame) for frame in _frames_of_file(Path(item), count)]
    if getattr(item, "ndim", 4) != 4 or isinstance(item, Image.Image):
        raise Unreadable("is not a clip: an array of time, height, width and channels")
    return [read_image(item[place]) for place in _evenly_spaced(len(item), count)]


def modality_of_content(path: Path) -> str | None:
    """One of `KINDS` or None, for a file whose name does not say."""
    return next((kind for kind in ("image", "video", "audio") if not unreadable(path, kind)), None)


def unreadable(path: str | os.PathLike[str], modality: str) -> str | None:
    """Why a file cannot be used, such as "does not exist", or None if it can."""
    require(modality in KINDS, f"Only images, audio and video are files, and not {modality!r}.")
    try:
        if modality == "image":
            read_image(path)
        elif modality == "audio":
            read_sound(path, 16_000)
        else:
            read_frames(path, 1)
    except Unreadable as reason:
        return str(reason)
    return None


def refusal(row: int, item: Any, reason: Unreadable) -> UserError:
    name = f", {PurePath(item)}," if is_file_name(item) else ""
    return UserError(f"Input {row}{name} {reason}; mend it or leave it out.")
