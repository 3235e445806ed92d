"""The inputs on which a model is tried before any work. `readers` says what the trial shows."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from prh_jax.errors import UserError
from prh_jax.extraction import media_batches, readers, text_batches, towers
from prh_jax.extraction.records import MAX_TOKENS, Batch


def example(module: Any, processor: Any, modality: str) -> Batch:
    """It is made up, so that what the trial decides does not depend on the user's inputs."""
    if modality == "text":
        return text_batches.Texts(module, processor, MAX_TOKENS).example()
    random = np.random.default_rng(0)
    if modality == "image":
        item, prepare = random.random((224, 224, 3)), media_batches.photos(processor)
    else:
        item = random.normal(0, 0.1, processor.sampling_rate)
        prepare = media_batches.Sounds(processor, None)
    return Batch([[0]], *prepare(item))


def _beside(arguments: Any, other: torch.Tensor) -> tuple[Any, Any]:
    """The arguments alone, and in a batch after a copy whose main input is `other`."""
    main = towers.main_input(arguments)
    if isinstance(arguments, dict):
        copy = {key: other if value is main else value for key, value in arguments.items()}
        return arguments, media_batches.joined([copy, arguments])
    return arguments, torch.cat([other, main])


def _varied(arguments: Any) -> tuple[Any, Any]:
    """The other input differs in every pixel or sample, or in every token but the first."""
    main = towers.main_input(arguments)
    if main.is_floating_point():
        noise = torch.randn(main.shape, generator=torch.Generator().manual_seed(0))
        return _beside(arguments, main + noise.to(main))
    return _beside(arguments, torch.cat([main[:, :1], (main[:, 1:] - 1).abs()], dim=1))


def of_tensors(
    module: Any, inputs: Any, prepare: media_batches.Prepare, batch_size: int | None
) -> tuple[Any, Any]:
    """The trial of a module with no processor. Only its user knows what it can be given."""
    first, *second = (
        x.arguments for x in itertools.islice(media_batches.batches(inputs, prepare, 1), 2)
    )
    if towers.is_known(module):
        return _varied(first)
    if batch_size == 1:
        return first, first
    if second and media_batches.shapes(second[0]) == media_batches.shapes(first):
        main, other = towers.main_input(first), towers.main_input(second[0])
        if not torch.equal(main, other):
            return first, media_batches.joined([second[0], first])
    main = towers.main_input(first)
    return _beside(first, main.roll(1, dims=1) if main.ndim > 2 else main)


def tried(
    name: str,
    module: Any,
    processor: Any,
    modality: str,
    prefix: str = "",
    layers: Sequence[str] | None = None,
    pooling: str | None = None,
) -> readers.Reader:
    """The reader of a model that has a processor, or one line if it needs more than that gives."""
    try:
        trial = _varied(example(module, processor, modality).arguments)
        return readers.reader(module, trial, modality, prefix, layers, pooling)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except UserError as refusal:
        raise UserError(f"{name}: {refusal}") from None
    except Exception as error:
        reason = " ".join(str(error).split()).split(". ")[0].rstrip(".")[:200]
        raise UserError(
            f"{name} cannot be run on {modality} alone: its {type(module).__name__} raises "
            f"{type(error).__name__} ({reason}); choose another model."
        ) from error


def widths(name: str, module: Any, processor: Any, modality: str) -> tuple[int, ...]:
    with towers.evaluating(module):
        return tried(name, module, processor, modality).widths
