"""Batches of photos, clips, sounds and tensors.

Each input is prepared alone, and only those of one shape share a batch, so none is padded to suit
another. A mask could not undo such padding: wav2vec2's first layer normalises over its whole input.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from prh_jax.errors import require
from prh_jax.extraction import inputs as kinds
from prh_jax.extraction import towers
from prh_jax.extraction.records import FRAMES, POSITIONAL, Arguments, Batch, Options
from prh_jax.io import media

# Turns one input into a batch of one, whose `rows` are left empty.
Prepare = Callable[[Any], Batch]


def _mask(arguments: Arguments) -> torch.Tensor | None:
    """The processor's mask of real positions, or None. SigLIP 2 and w2v-BERT pad a lone input."""
    for key in ("attention_mask", "pixel_attention_mask"):
        if key in arguments and arguments[key].ndim == 2:
            return arguments[key].bool().cpu()
    return None


def _on_host(item: Any) -> Any:
    return item.numpy(force=True) if isinstance(item, torch.Tensor) else item


def photo(processor: Any, item: Any) -> Batch:
    image = media.read_image(_on_host(item))
    arguments = dict(processor(images=[image], return_tensors="pt"))
    pixels = arguments.get("pixel_values")
    require(
        pixels is None or (pixels.ndim <= 4 and len(pixels) == 1),
        f"{type(processor).__name__} makes several tiles or frames of one photo, so no layer "
        "holds the features of a whole photo; choose another model for images.",
    )
    return Batch([], arguments, _mask(arguments))


def clip(module: Any, processor: Any, item: Any) -> Batch:
    """Prepares a clip for a video model, as frames that span it."""
    frames = media.read_frames(_on_host(item), towers.clip_length(module) or FRAMES)
    return Batch([], dict(processor([frames], return_tensors="pt")))


def frames(processor: Any, count: int, item: Any) -> Batch:
    """Prepares a clip for an image model, as `count` consecutive inputs of a batch."""
    parts = [photo(processor, x).arguments for x in media.read_frames(_on_host(item), count)]
    if len(set(map(shapes, parts))) > 1:
        raise media.Unreadable("has frames of different sizes")
    arguments = joined(parts)
    return Batch([], arguments, _mask(arguments))


@dataclasses.dataclass
class Sounds:
    """Prepares sounds, and counts those that it had to cut."""

    extractor: Any
    own_rate: int | None
    cut: list[bool] = dataclasses.field(default_factory=list)  # threads may all append to a list

    @property
    def window(self) -> int | None:
        """The fixed number of samples to which the extractor pads or cuts a sound, or None."""
        if hasattr(self.extractor, "num_mel_bins") and hasattr(self.extractor, "max_length"):
            # The Audio Spectrogram Transformer counts frames of 10 ms.
            return self.extractor.max_length * self.extractor.sampling_rate // 100
        return getattr(self.extractor, "n_samples", None)

    @property
    def limit(self) -> int:
        # CLAP's extractor would take a random part of a longer sound.
        most = self.window or getattr(self.extractor, "nb_max_samples", None)
        return most or media.MAX_SECONDS * self.extractor.sampling_rate

    def __call__(self, item: Any) -> Batch:
        rate = self.extractor.sampling_rate
        wave = media.read_sound(_on_host(item), rate, self.own_rate)
        self.cut.append(len(wave) > self.limit)
        wave = wave[: self.limit]
        arguments = dict(self.extractor(wave, sampling_rate=rate, return_tensors="pt"))
        # Whisper's padding can be masked, as its positions are times. AST's and CLAP's are patches.
        if hasattr(self.extractor, "n_samples"):
            return Batch([], arguments, torch.arange(self.extractor.n_samples)[None] < len(wave))
        mask = _mask(arguments)
        return Batch([], arguments, None if mask is None or mask.all() else mask)


def tensors(options: Options, item: Any) -> Batch:
    """Prepares an input for a module with no processor."""
    item = kinds.transformed(item, options)
    named = item if hasattr(item, "keys") else {POSITIONAL: item}
    arguments = {key: _batch_of_one(named[key]) for key in named}
    return Batch([], arguments, _mask(arguments))


def _batch_of_one(item: Any) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item[None]
    require(
        not isinstance(item, Image) and np.asarray(item).dtype.kind in "fiub",
        f"The module has no processor for an input of type {type(item).__name__}; give arrays, or "
        "a transform that turns one input into a tensor.",
    )
    return torch.from_numpy(np.array(item))[None]


def shapes(arguments: Arguments) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in arguments.values())


def joined(batches: Sequence[Arguments]) -> Arguments:
    return {key: torch.cat([each[key] for each in batches]) for key in batches[0]}


def batches(inputs: Any, prepare: Prepare, size: int, threads: int = 0) -> Iterator[Batch]:
    """Takes `size` inputs at a time, and yields a batch for each shape among them."""
    ready = kinds.prepared_ahead(inputs, prepare, threads, ahead=2 * max(size, threads))
    prepared = (batch._replace(rows=[[row]]) for row, batch in enumerate(ready))
    while some := list(itertools.islice(prepared, size)):
        groups: dict[tuple, list[Batch]] = {}
        for one in some:
            groups.setdefault((shapes(one.arguments), one.mask is None), []).append(one)
        for group in groups.values():
            rows, arguments, masks = zip(*group, strict=True)
            mask = None if masks[0] is None else torch.cat(masks)
            yield Batch([each[0] for each in rows], joined(arguments), mask)


def check_files(inputs: Any) -> None:
    """Refuses a missing file before any work is done."""
    for row, item in enumerate(inputs):
        if media.is_file_name(item) and not os.path.exists(item):
            raise media.refusal(row, item, media.Unreadable("does not exist"))
