"""Arrays as bytes: their digest, and the content of their file. Loads no JAX."""

import hashlib
import io
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """A short digest of arrays, strings and numbers. Workdirs store it, so it must not change."""
    found = hashlib.sha256()
    for x in map(np.asarray, parts):
        found.update(f"{x.dtype}{x.shape}".encode())
        found.update(np.ravel(x).view(np.uint8).data)
    return found.hexdigest()[:16]


def to_npz(*unnamed: np.ndarray, **named: Any) -> bytes:
    """The content of the file that `np.savez` would write."""
    saved = io.BytesIO()
    np.savez(saved, *unnamed, **named)
    return saved.getvalue()
