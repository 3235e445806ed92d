"""Fetches a file whose checksum is known."""

import http.client
import pathlib
import shutil
import urllib.request

import tqdm

from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips import storage

_REMEDY = "run again, or fetch the file yourself and pass it as --config.data.path."


def fetch(url: str, sha256: str, target: pathlib.Path) -> None:
    """Downloads `url` to `target` unless it is there, and checks its digest either way."""
    with storage.locked(target):
        if target.exists():
            require(
                storage.sha256(target) == sha256,
                f"{target} has the wrong SHA-256; delete it to download it again.",
            )
            return
        with storage.staged(target) as partial:
            _download(url, partial)
            found = storage.sha256(partial)
            require(found == sha256, f"{url} has SHA-256 {found}, not {sha256}; {_REMEDY}")


def _download(url: str, path: pathlib.Path) -> None:
    with path.open("wb") as file:
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                size = response.length or 0
                with tqdm.tqdm.wrapattr(response, "read", size, desc=url, disable=None) as source:
                    shutil.copyfileobj(source, file)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"Cannot download {url} ({error}); {_REMEDY}") from error
        received = file.tell()
    require(received >= size, f"{url} was cut off at {received:,} of {size:,} bytes; {_REMEDY}")
