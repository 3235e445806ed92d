"""Tells the videos in a folder from its other files."""

import collections
from collections.abc import Sequence

from etils import epath

from prh_jax.studies.video_clips import storage

# Meant as video, so one that cannot be read is named in the report.
_VIDEO = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .vob .webm .wmv"
# Not opened. Data sets keep millions of these beside their videos, and an archive is no one video.
_OTHER = (
    ".bmp .jpeg .jpg .mpo .png .tif .tiff .webp .flac .m4a .mp3 .wav .csv .json .md .srt .tsv .txt "
    ".vtt .xml .h5 .npy .npz .pkl .pt .7z .gz .rar .tar .zip"
)


def is_video(path: epath.Path) -> bool:
    """Goes by the suffix where that is a common one, and otherwise by what PyAV finds."""
    suffix = path.suffix.lower()
    if suffix in _VIDEO.split():
        return True
    if suffix in _OTHER.split() or not storage.stamp(path)[0]:
        return False
    from prh_jax.studies.video_clips import video_decoder

    return video_decoder.holds_video(path)


def count_by_suffix(paths: Sequence[epath.Path]) -> str:
    """Such as "12 .jpg, 1 .txt"."""
    counts = collections.Counter(path.suffix.lower() or "with no suffix" for path in paths)
    common = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(5))
    # A file name that is not UTF-8 could not be written into a report.
    return common.encode(errors="backslashreplace").decode() + ", and others" * (len(counts) > 5)
