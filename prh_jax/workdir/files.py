"""Reading, atomic writing and listing of files, on a disk or in a bucket."""

import contextlib
import fnmatch
import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from typing import Any

from etils import epath

Json = dict[str, Any]


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def matching(folder: epath.Path, pattern: str) -> list[str]:
    """The names under a folder, such as "a/b.png", that match a pattern such as "*/*.png".

    epath's own `glob` would read brackets in the folder's path as part of the pattern.
    """
    if not folder.is_dir():
        return []
    first, _, rest = pattern.partition("/")
    names = sorted(fnmatch.filter((child.name for child in folder.iterdir()), first))
    if not rest:
        return names
    return [f"{name}/{inner}" for name in names for inner in matching(folder / name, rest)]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def json_digest(value: Any) -> str:
    return digest(json.dumps(value).encode())


def read(path: epath.Path) -> bytes | None:
    """The bytes of a file, or None where there is no file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def write(path: epath.PathLike, content: bytes | str) -> None:
    """Writes a file so that a reader sees the old content or the new, never a part."""
    path = epath.Path(path)
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # a bucket's writes are atomic already, and a rename would copy
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        # Names the user's path: the error itself names no file, or the temporary one.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def write_json(path: epath.PathLike, value: Any) -> None:
    write(path, to_json(value))


def parse_record(content: bytes | None, keys: Iterable[str]) -> Json | None:
    """The JSON object in `content`, or None unless it is whole and has all the keys."""
    try:
        record = json.loads(content or b"")
    except ValueError:
        return None
    return record if isinstance(record, dict) and set(keys) <= set(record) else None


def read_record(path: epath.Path, keys: Iterable[str]) -> Json | None:
    return parse_record(read(path), keys)


def read_json(path: epath.PathLike) -> Any:
    return json.loads(epath.Path(path).read_bytes())
