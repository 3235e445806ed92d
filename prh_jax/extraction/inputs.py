"""What kind of inputs were given, and whether the model reads that kind."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from PIL import Image

from prh_jax.errors import require
from prh_jax.io import media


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
    require(len(inputs) > 0, "There are no inputs; give at least one text, image or sound.")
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
    return "audio" if getattr(item, "ndim", None) == 1 else None


def modality(inputs: Any, readable: Sequence[str], chosen: str | None, name: str) -> str:
    """The modality in which the model `name` is to read the inputs, judged by the first."""
    first = inputs[0]
    found = chosen or _evident(first)
    if found is None and isinstance(first, str):
        named = media.modality_of_file(first)
        is_text = "text" in readable or not (named or os.path.isfile(first))
        found = named if named in readable else "text" if is_text else named
    if found is None:
        found = next((kind for kind in ("image", "audio") if kind in readable), None)
    require(
        found in readable,
        f"{name} reads {' or '.join(readable)}, and the first input is "
        f"{found or f'of type {type(first).__name__}'}; give other inputs or another model.",
    )
    return str(found)
