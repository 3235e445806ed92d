"""Images of digits, 28 x 28: MNIST from its IDX files, or scikit-learn's as stand-ins."""

import gzip
import re
import zlib

import numpy as np
import scipy.ndimage
from etils import epath
from jaxtyping import Int, UInt8

from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips import storage

SIZE = 28
Digits = tuple[UInt8[np.ndarray, "n 28 28"], Int[np.ndarray, " n"]]

_IDX_NAME = re.compile(r"(.*)(images|labels)[-.]idx[13]-ubyte(\.gz)?")


def stand_ins() -> Digits:
    """scikit-learn's 8 x 8 digits, enlarged to 20 x 20 and padded to 28 x 28, as MNIST's are."""
    from sklearn import datasets  # Takes a second, which other sources need not pay.

    bundle = datasets.load_digits()
    images = scipy.ndimage.zoom(bundle.images * (255 / 16), (1, 2.5, 2.5), order=1)
    return np.pad(images.round().astype(np.uint8), ((0, 0), (4, 4), (4, 4))), bundle.target


def read_mnist(folder: str) -> Digits:
    """The digits of all the IDX files in a folder. A file beside its own .gz counts once."""
    found = {
        (match[1], match[2]): path
        for path in storage.list_files(folder, "data.path")
        if (match := _IDX_NAME.fullmatch(path.name))
    }
    prefixes = sorted(prefix for prefix, kind in found if kind == "images")
    require(
        prefixes,
        f"{folder} holds no MNIST file such as t10k-images-idx3-ubyte.gz; give data.path a "
        "folder that does, or the file mnist_test_seq.npy.",
    )
    images, labels = [], []
    for prefix in prefixes:
        require(
            (prefix, "labels") in found,
            f"{folder} has {prefix}images but no labels; add {prefix}labels-idx1-ubyte.gz.",
        )
        images.append(_read_idx(found[prefix, "images"], (SIZE, SIZE)))
        labels.append(_read_idx(found[prefix, "labels"], ()))
        require(
            len(images[-1]) == len(labels[-1]),
            f"{found[prefix, 'images']} has {len(images[-1])} images but {len(labels[-1])} "
            "labels; download both files again.",
        )
    count = sum(map(len, images))
    require(count >= 4, f"{folder} holds only {count} digits; give at least 4.")
    return np.concatenate(images), np.concatenate(labels).astype(np.int64)


def _read_idx(path: epath.Path, item_shape: tuple[int, ...]) -> np.ndarray:
    try:
        raw = path.read_bytes()
        # Browsers unpack a .gz without renaming it, so the name says nothing.
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        magic, count, *shape = np.frombuffer(raw, ">u4", 2 + len(item_shape)).tolist()
        if (magic, tuple(shape)) != (0x801 + len(item_shape), item_shape):
            raise ValueError("unexpected header")
        return np.frombuffer(raw, np.uint8, offset=4 * (2 + len(shape))).reshape(count, *shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(
            f"{path} is not a whole MNIST IDX file ({error}); download it again."
        ) from error
