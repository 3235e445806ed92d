"""Atomic writes to local and bucket paths."""

import json
import os
import uuid
from typing import Any

from etils import epath


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def write(path: epath.PathLike, content: bytes | str) -> None:
    """Writes a file so that a reader sees the old content or the new, never a part."""
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}.partial"
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)


def write_json(path: epath.PathLike, value: Any) -> None:
    write(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: epath.PathLike) -> Any:
    return json.loads(epath.Path(path).read_bytes())
