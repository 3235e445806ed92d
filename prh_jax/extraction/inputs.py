"""The inputs of any model: their modality, and preparing them one by one. Loads no PyTorch."""

import collections
import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from prh_jax.errors import require
from prh_jax.extraction.records import Options
from prh_jax.io import media

Ready = TypeVar("Ready")


def as_sequence(inputs: Any) -> Any:
    """The inputs as a list, or as the array that they are, so that `inputs[0]` is the first."""
    require(
        isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping | set),
        f"The inputs are one {type(inputs).__name__}; give a list with one input for each row.",
    )
    require(
        not hasattr(inputs, "columns"), "The inputs are a whole table; give one of its columns."
    )
    # A pandas column is indexed by its labels, which need not be 0, 1, 2...
    if hasattr(inputs, "iloc") or not hasattr(inputs, "shape"):
        inputs = list(inputs)
    require(len(inputs) > 0, "There are no inputs; give at least one text, image, sound or clip.")
    return inputs


def _evident(item: Any) -> str | None:
    """The modality that an input shows by its type or its file, or None if it could be several."""
    if isinstance(item, Image.Image):
        return "image"
    if isinstance(item, str):
        # A caption may end in ".jpg", but it is then not the name of a file.
        return (os.path.isfile(item) and media.modality_of_file(item)) or None
    if isinstance(item, os.PathLike):
        return media.modality_of_file(item)
    return {1: "audio", 4: "video"}.get(getattr(item, "ndim", 0))


def with_video(readable: Sequence[str]) -> tuple[str, ...]:
    """A model of images reads a clip too, frame by frame."""
    return tuple(dict.fromkeys([*readable, *["video"] * ("image" in readable)]))


def tower_for(modality: str, readable: Sequence[str]) -> str:
    """The modality of the tower that reads such inputs."""
    return "image" if modality == "video" and "video" not in readable else modality


def modality(inputs: Any, own: Sequence[str], chosen: str | None, name: str) -> str:
    """The modality of the inputs, judged by the first. The model `name` must be able to read it."""
    first, readable = inputs[0], with_video(own)
    found = chosen or _evident(first)
    if found is None and isinstance(first, str):
        named = media.modality_of_file(first)
        is_text = "text" in readable or not (named or os.path.isfile(first))
        found = named if named in readable else "text" if is_text else named
    if found is None:
        found = next((kind for kind in media.KINDS if kind in readable), None)
    require(
        found in readable,
        f"{name} reads {' or '.join(own)}, and the first input is "
        f"{found or f'of type {type(first).__name__}'}; give other inputs or another model.",
    )
    return str(found)


def transformed(item: Any, options: Options) -> Any:
    """An input after the user's `transform`, if there is one, which gets a file's content."""
    if options.transform is None:
        return item
    is_file = media.is_file_name(item) and (not isinstance(item, str) or os.path.isfile(item))
    kind = (options.modality or media.modality_of_file(item)) if is_file else None
    if kind == "image":
        item = media.read_image(item)
    elif kind == "video" == options.modality:
        item = np.stack([np.asarray(frame) for frame in media.read_frames(item, options.frames)])
    elif kind == "audio" and options.sampling_rate:
        item = media.read_sound(item, options.sampling_rate)
    return options.transform(item)


def prepared_ahead(
    inputs: Any, prepare: Callable[[Any], Ready], threads: int, ahead: int
) -> Iterator[Ready]:
    """Each input in turn, while `threads` prepare the next so many. With none, nothing is early."""

    def one(row: int) -> Ready:
        try:
            return prepare(inputs[row])
        except media.Unreadable as reason:
            raise media.refusal(row, inputs[row], reason) from None

    if not threads:
        yield from map(one, range(len(inputs)))
        return
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    tasks = (pool.submit(one, row) for row in range(len(inputs)))
    try:
        pending = collections.deque(itertools.islice(tasks, ahead))
        while pending:
            pending.extend(itertools.islice(tasks, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
