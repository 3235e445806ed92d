"""Tells videos from other files, and loads a set of them as clips, decoding each only once."""

import importlib.util
import os

from absl import logging
from etils import epath

from prh_jax.errors import require
from prh_jax.studies.video_clips import storage
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_clips.video_store import Paths, Split, VideoFiles

# A file with one of these suffixes is a video, and the report names it if it cannot be read.
_VIDEO = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .vob .webm .wmv"
# These are never opened: data sets keep millions of such files beside their videos.
_OTHER = (
    ".bmp .jpeg .jpg .mpo .png .tif .tiff .webp .flac .m4a .mp3 .wav .csv .json .md .srt .tsv .txt "
    ".vtt .xml .h5 .npy .npz .pkl .pt .7z .gz .rar .tar .zip"
)


def is_video(path: epath.Path) -> bool:
    """Whether a file is a video: by its suffix if that is common, or else by decoding a little."""
    suffix = path.suffix.lower()
    if suffix in _VIDEO.split():
        return True
    if suffix in _OTHER.split() or not storage.stamp(path)[0]:
        return False
    from prh_jax.studies.video_clips import video_decoder

    return video_decoder.holds_video(path)


def load(paths: Paths, data_dir: str, split: Split, trained_on: str | None) -> Clips:
    """The named files as clips. After any change to the files, they are decoded again.

    `trained_on` is the fingerprint of the clips that the workdir's models were trained on, if any.
    """
    require(
        importlib.util.find_spec("array_record"),
        "Video files are stored with array-record, which is not installed and has no build for "
        "Windows. Use Linux, WSL or macOS, or --config=moving_mnist.",
    )
    from prh_jax.studies.video_clips import migrations, video_builder, video_decoder

    # A file name that is not UTF-8 could not be written into a report.
    paths = {os.fsencode(name).decode(errors="backslashreplace"): paths[name] for name in paths}
    root = storage.data_dir(data_dir)
    given = VideoFiles(paths, {name: storage.content_digest(x) for name, x in paths.items()}, root)
    store, decoded = migrations.reusable(given)
    folder = video_builder.folder_for(root, given.digests, video_decoder.REVISION)
    store = store or video_builder.open_store(folder, paths, decoded)
    if store.skipped:
        require(
            len(store.videos) >= 4,
            f"Only {len(store.videos)} of {len(paths)} videos can be used "
            f"({': '.join(store.skipped[0])}); give at least 4 whole videos of 2 frames or more.",
        )
    for name, problem in store.skipped:
        logging.warning("Skipping %s: %s.", name, problem)
    current = split(store, store.videos)
    if trained_on in (None, current.fingerprint):
        return current
    earlier = migrations.revision_1_clips(given, store, split)
    return earlier if earlier and earlier.fingerprint == trained_on else current
