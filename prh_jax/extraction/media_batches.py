"""Photos, sounds and tensors as batches.

Each input is prepared alone, and only those of one shape share a batch, so none is padded to suit
another. No mask could undo that: wav2vec2's first layer normalises over the whole of its input.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from prh_jax.errors import require
from prh_jax.extraction.records import Batch
from prh_jax.io import media

# Gives the model's arguments for a batch of one, and its mask of what is not padding, or None.
Prepare = Callable[[Any], tuple[Any, torch.Tensor | None]]


def _mask(arguments: dict) -> torch.Tensor | None:
    """SigLIP 2 pads a photo's patches to a fixed number, and w2v-BERT its frames to an even one."""
    for key in ("attention_mask", "pixel_attention_mask"):
        if key in arguments and arguments[key].ndim == 2:
            return arguments[key].bool().cpu()
    return None


def _on_host(item: Any) -> Any:
    return item.numpy(force=True) if isinstance(item, torch.Tensor) else item


def photos(processor: Any) -> Prepare:
    def prepare(item: Any) -> tuple[Any, torch.Tensor | None]:
        image = media.read_image(_on_host(item))
        arguments = dict(processor(images=[image], return_tensors="pt"))
        pixels = arguments.get("pixel_values")
        require(
            pixels is None or (pixels.ndim <= 4 and len(pixels) == 1),
            f"{type(processor).__name__} makes several tiles or frames of one photo, so no layer "
            "holds the features of a whole photo; choose another model for images.",
        )
        return arguments, _mask(arguments)

    return prepare


@dataclasses.dataclass
class Sounds:
    """Prepares sounds, and counts those that it had to cut."""

    extractor: Any
    own_rate: int | None
    cut: int = 0

    @property
    def window(self) -> int | None:
        """The samples to which the extractor itself pads or cuts every sound, if it does."""
        if hasattr(self.extractor, "num_mel_bins") and hasattr(self.extractor, "max_length"):
            # The Audio Spectrogram Transformer counts frames of 10 ms.
            return self.extractor.max_length * self.extractor.sampling_rate // 100
        return getattr(self.extractor, "n_samples", None)

    @property
    def limit(self) -> int:
        # CLAP's extractor would take a random part of a longer sound.
        most = self.window or getattr(self.extractor, "nb_max_samples", None)
        return most or media.MAX_SECONDS * self.extractor.sampling_rate

    def __call__(self, item: Any) -> tuple[Any, torch.Tensor | None]:
        rate = self.extractor.sampling_rate
        wave = media.read_sound(_on_host(item), rate, self.own_rate)
        self.cut += len(wave) > self.limit
        wave = wave[: self.limit]
        arguments = dict(self.extractor(wave, sampling_rate=rate, return_tensors="pt"))
        # Whisper's positions run along time alone. Those of AST and CLAP, which also pad, do not.
        if hasattr(self.extractor, "n_samples"):
            return arguments, torch.arange(self.extractor.n_samples)[None] < len(wave)
        mask = _mask(arguments)
        return arguments, None if mask is None or mask.all() else mask


def tensors(transform: Callable[[Any], Any] | None) -> Prepare:
    """For a module that has no processor. `transform` is given a photo's file as an RGB image."""

    def prepare(item: Any) -> tuple[Any, torch.Tensor | None]:
        if transform is not None:
            is_photo = media.is_file_name(item) and media.modality_of_file(item) == "image"
            is_file = is_photo and (not isinstance(item, str) or os.path.isfile(item))
            item = transform(media.read_image(item) if is_file else item)
        if hasattr(item, "keys"):
            arguments = {key: _batch_of_one(item[key]) for key in item}
            return arguments, _mask(arguments)
        return _batch_of_one(item), None

    return prepare


def _batch_of_one(item: Any) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item[None]
    require(
        not isinstance(item, Image) and np.asarray(item).dtype.kind in "fiub",
        f"The module has no processor for an input of type {type(item).__name__}; give arrays, or "
        "a transform that turns one input into a tensor.",
    )
    return torch.from_numpy(np.array(item))[None]


def shapes(arguments: Any) -> tuple:
    values = arguments.values() if isinstance(arguments, dict) else [arguments]
    return tuple(value.shape for value in values)


def joined(arguments: Sequence[Any]) -> Any:
    if isinstance(arguments[0], dict):
        return {key: torch.cat([each[key] for each in arguments]) for key in arguments[0]}
    return torch.cat(list(arguments))


def _stacked(group: list[tuple[int, Any, torch.Tensor | None]]) -> Batch:
    rows, arguments, masks = zip(*group, strict=True)
    mask = None if masks[0] is None else torch.cat(masks)
    return Batch([[row] for row in rows], joined(arguments), mask)


def batches(inputs: Any, prepare: Prepare, size: int) -> Iterator[Batch]:
    """Holds no more than `size` prepared inputs at a time."""
    for start in range(0, len(inputs), size):
        groups: dict[tuple, list] = {}
        for row in range(start, min(start + size, len(inputs))):
            try:
                arguments, mask = prepare(inputs[row])
            except media.Unreadable as reason:
                raise media.refusal(row, inputs[row], reason) from None
            groups.setdefault((shapes(arguments), mask is None), []).append((row, arguments, mask))
        yield from map(_stacked, groups.values())


def check_files(inputs: Any) -> None:
    """Refuses a missing file before any work is done."""
    for row, item in enumerate(inputs):
        if media.is_file_name(item) and not os.path.exists(item):
            raise media.refusal(row, item, media.Unreadable("does not exist"))
