"""Features of pretrained models. PyTorch and transformers are loaded only when a model is."""

import importlib.util
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from prh_jax.errors import require
from prh_jax.extraction.records import MAX_TOKENS, Extracted, ModelInfo, Options

__all__ = ["Extracted", "ModelInfo", "extract", "inspect_model", "run"]


def _require_extra(model: Any) -> None:
    is_name = isinstance(model, str | os.PathLike)
    for package in ("torch", "transformers") if is_name else ("torch",):
        require(
            importlib.util.find_spec(package),
            f"Extracting features needs {package}; run `pip install 'prh_jax[extract]'`.",
        )


def inspect_model(name: str | os.PathLike[str], trust_remote_code: bool = False) -> ModelInfo:
    """Checks that a model can be read, and says what it reads, without loading its weights."""
    _require_extra(name)
    from prh_jax.extraction import hub

    return hub.inspect_model(os.path.expanduser(name), trust_remote_code)


def run(model: Any, inputs: Iterable[Any], **options: Any) -> Extracted:
    """`extract` for a study: it also returns the model's size, and notes in place of warnings."""
    checked = Options(**options)
    _require_extra(model)
    from prh_jax.extraction import pipeline

    return pipeline.extract(model, inputs, checked)


def extract(
    model: Any,
    inputs: Iterable[Any],
    *,
    pooling: str | None = None,
    untrained: bool = False,
    layers: Sequence[str] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    modality: str | None = None,
    max_tokens: int = MAX_TOKENS,
    sampling_rate: int | None = None,
    transform: Callable[[Any], Any] | None = None,
    dtype: str = "float32",
) -> dict[str, Float[np.ndarray, "n d"]]:
    """Every layer's features of texts, images or sounds, from a pretrained model.

    An input's features do not depend on the other inputs or on the batch size, beyond rounding.
    An encoder-decoder is read at its encoder, and a model such as CLIP at the tower that suits
    the inputs. A GPU is used if PyTorch has one. It needs the `extract` extra.

    Args:
      model: a name on the Hugging Face Hub (timm's start with "timm/"), a folder that
        `save_pretrained` wrote, or a torch module, which is left as it was.
      inputs: one for each row: texts, paths of images or sounds, PIL images, or arrays of pixels
        or samples. A torch module is given arrays as they are.
      pooling: how a layer's positions become one vector: "mean" or "max" over those that are not
        padding, the first ("cls"), the "last", or all side by side ("flatten"). By default the
        class token of a vision transformer that has one; for a decoder "mean_after_first", since
        its first token is an attention sink; and otherwise the mean.
      untrained: whether to give the same architecture random weights, as a control.
      layers: names from the model's `named_modules()`, or some of "layer0", "layer1"... and
        "final". By default all of those, which only models of transformers and timm have.
      seed: the seed of the untrained weights.
      batch_size: the most inputs to run at once. The default suits the modality and the device.
      trust_remote_code: whether a repository may run its own Python code.
      modality: "text", "image" or "audio", where the inputs could be taken for another.
      max_tokens: texts are cut to this, or to the model's own limit if that is lower. A warning
        says how many were cut.
      sampling_rate: of sounds that are given as arrays, in hertz. By default the model's own.
      transform: for a torch module, turns one input into a tensor or a dict of tensors, with no
        batch axis. It is given the path of an image as an RGB image.
      dtype: the precision in which a named model runs, whatever its checkpoint's. "bfloat16" and
        "float16" halve its memory, and their rounding shows in the third digit.

    Returns:
      A float32 array [n, d] for each layer, in order. "layer0" is the embeddings, "layerN" the
      output of block N, and "final" the state after the last norm, if one follows the blocks.

    Raises:
      UserError: if the model cannot be loaded or read rightly, or an input cannot be read.

    Example:
      >>> texts = ["A dog runs on the beach.", "Two children play chess."]
      >>> layers = extract("sentence-transformers/all-MiniLM-L6-v2", texts)  # doctest: +SKIP
      >>> len(layers), layers["layer6"].shape  # doctest: +SKIP
      (7, (2, 384))

    References:
      Huh, Cheung, Wang and Isola (2024), The Platonic Representation Hypothesis.
    """
    extracted = run(
        model,
        inputs,
        modality=modality,
        pooling=pooling,
        untrained=untrained,
        layers=layers,
        seed=seed,
        batch_size=batch_size,
        trust_remote_code=trust_remote_code,
        max_tokens=max_tokens,
        sampling_rate=sampling_rate,
        transform=transform,
        dtype=dtype,
    )
    for note in extracted.notes:
        warnings.warn(note, stacklevel=2)
    return extracted.layers
