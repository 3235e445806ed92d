"""The examples on which a model is run before any real work. `readers` says what they reveal."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from prh_jax.errors import UserError
from prh_jax.extraction import media_batches, readers, text_batches, towers
from prh_jax.extraction.records import MAX_TOKENS, Arguments, Options

# One input alone, and a batch of two that ends with it.
Examples = tuple[Arguments, Arguments]


def synthetic_input(module: Any, processor: Any, modality: str) -> Arguments:
    """A made-up input, so that no choice of the dry run depends on the user's."""
    if modality == "text":
        return text_batches.Texts(module, processor, MAX_TOKENS).example().arguments
    random = np.random.default_rng(0)
    if modality == "image":
        return media_batches.photo(processor, random.random((224, 224, 3))).arguments
    if modality == "video":
        return media_batches.clip(module, processor, random.random((2, 224, 224, 3))).arguments
    sound = random.normal(0, 0.1, processor.sampling_rate)
    return media_batches.Sounds(processor, None)(sound).arguments


def _paired_with(arguments: Arguments, other: torch.Tensor) -> Examples:
    """The input alone, and after a copy of it whose tokens, pixels or samples are `other`."""
    main = towers.main_input(arguments)
    copy = {key: other if value is main else value for key, value in arguments.items()}
    return arguments, media_batches.joined([copy, arguments])


def _paired_with_noise(arguments: Arguments) -> Examples:
    """Pairs an input with one that differs in every pixel or sample, or every later token."""
    main = towers.main_input(arguments)
    if main.is_floating_point():
        noise = torch.randn(main.shape, generator=torch.Generator().manual_seed(0))
        return _paired_with(arguments, main + noise.to(main))
    return _paired_with(arguments, torch.cat([main[:, :1], (main[:, 1:] - 1).abs()], dim=1))


def examples_from(module: Any, inputs: Any, options: Options) -> Examples:
    """Examples for a module with no processor, from the user's inputs: others may not be valid."""
    singly = media_batches.batches(inputs, functools.partial(media_batches.tensors, options), 1)
    first, *second = (x.arguments for x in itertools.islice(singly, 2))
    if towers.is_transformers_or_timm(module):
        return _paired_with_noise(first)
    if options.batch_size == 1:
        return first, first
    main = towers.main_input(first)
    is_same_shape = second and media_batches.shapes(second[0]) == media_batches.shapes(first)
    if is_same_shape and not torch.equal(main, towers.main_input(second[0])):
        return first, media_batches.joined([second[0], first])
    return _paired_with(first, main.roll(1, dims=1) if main.ndim > 2 else main)


def first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).split(". ")[0].rstrip(".")


def make_reader(
    name: str,
    module: Any,
    processor: Any,
    modality: str,
    prefix: str = "",
    layers: Sequence[str] | None = None,
    pooling: str | None = None,
) -> readers.Reader:
    """The reader of a model that has a processor. Refuses one that needs further inputs to run."""
    try:
        examples = _paired_with_noise(synthetic_input(module, processor, modality))
        return readers.reader(module, examples, modality, prefix, layers, pooling)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except UserError as refusal:
        raise UserError(f"{name}: {refusal}") from None
    except Exception as error:
        raise UserError(
            f"{name} cannot be run on {modality} alone: its {type(module).__name__} raises "
            f"{type(error).__name__} ({first_sentence(error):.200}); choose another model."
        ) from error
