"""Fetches a file whose checksum is known."""

import http.client
import pathlib
import urllib.request
from collections.abc import Iterator

import tqdm

from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips import storage

_REMEDY = "run again, or fetch the file yourself and pass it as --config.data.path."


def fetch(url: str, sha256: str, target: pathlib.Path) -> None:
    """Downloads `url` unless `target` is there. Only a whole, correct file gets that name."""
    with storage.locked(target):
        if target.exists():
            require(
                storage.sha256(target) == sha256,
                f"{target} has the wrong SHA-256; delete it to download it again.",
            )
            return
        with storage.staged(target) as partial:
            with partial.open("wb") as file:
                file.writelines(_chunks(url))
            found = storage.sha256(partial)
            require(found == sha256, f"{url} has SHA-256 {found}, not {sha256}; {_REMEDY}")


def _chunks(url: str) -> Iterator[bytes]:
    received = 0
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            size = int(response.headers.get("Content-Length", 0))
            with tqdm.tqdm(desc=url, total=size, unit="B", unit_scale=True, disable=None) as bar:
                while chunk := response.read(1 << 20):
                    received += len(chunk)
                    bar.update(len(chunk))
                    yield chunk
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"Cannot download {url} ({error}); {_REMEDY}") from error
    require(received >= size, f"{url} was cut off at {received:,} of {size:,} bytes; {_REMEDY}")
