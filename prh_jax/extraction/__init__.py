"""Features of networks. PyTorch, transformers and Flax are loaded only for a model of theirs."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from prh_jax.errors import require
from prh_jax.extraction.records import FRAMES, MAX_TOKENS, Extracted, ModelInfo, Options

__all__ = [
    "Extracted",
    "ModelInfo",
    "extract",
    "inspect_model",
    "is_torch_module",
    "revision_of",
    "run",
]


def _require_extra() -> None:
    for package in ("torch", "transformers"):
        require(
            importlib.util.find_spec(package),
            f"Extracting features needs {package}; run `pip install 'prh_jax[extract]'`.",
        )


def inspect_model(name: str | os.PathLike[str], trust_remote_code: bool = False) -> ModelInfo:
    """Checks that a model can be read, and says what it reads, without loading its weights."""
    _require_extra()
    from prh_jax.extraction import hub

    return hub.inspect_model(os.path.expanduser(name), trust_remote_code)


def revision_of(name: str) -> str:
    """The commit that NAME#revision stands for now."""
    _require_extra()
    from prh_jax.extraction import hub

    return hub.revision_of(name)


def is_torch_module(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def run(model: Any, inputs: Iterable[Any], variables: Any = None, **options: Any) -> Extracted:
    """`extract` for a study: it also returns the model's size, and notes in place of warnings."""
    checked, is_name = Options(**options), isinstance(model, str | os.PathLike)
    if not (is_name or is_torch_module(model)):
        from prh_jax.extraction import jax_pipeline

        return jax_pipeline.extract(model, variables, inputs, checked)
    require(variables is None, "Only a linen module takes variables; leave them out.")
    if is_name:
        _require_extra()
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
    variables: Any = None,
    revision: str | None = None,
    frames: int = FRAMES,
) -> dict[str, Float[np.ndarray, "n d"]]:
    """Every layer's features of some inputs, from a pretrained model or a network of your own.

    An input's features do not depend on the other inputs or on the batch size, beyond rounding.
    An encoder-decoder is read at its encoder, and a model such as CLIP at the tower that suits
    the inputs. A named model needs the `extract` extra, and uses a GPU if PyTorch has one. A JAX
    network needs no PyTorch, and runs over the mesh that is set, or else over all devices.

    Args:
      model: a name on the Hugging Face Hub (timm's start with "timm/"), or a folder that
        `save_pretrained` wrote; a linen, NNX or torch module, which runs in evaluation mode and is
        left as it was; or a JAX function from a batch to an array or a dict of arrays.
      inputs: one for each row: texts, paths of images, sounds or clips, PIL images, or arrays of
        pixels or samples. A module or a function is given arrays as they are. For a JAX network
        they may be a dict of arrays, in which "attention_mask" or "mask" is 0 at padding.
      pooling: how a layer's positions become one vector: "mean" or "max" over those that are not
        padding, the first ("cls"), the "last", or all side by side ("flatten"). By default the
        class token of a vision transformer that has one; for a decoder "mean_after_first", since
        its first token is an attention sink; and otherwise the mean.
      untrained: whether to give the same architecture random weights, as a control.
      layers: names from the model's `named_modules()`, or some of "layer0", "layer1"... and
        "final". By default all of those, which only models of transformers and timm have. A Flax
        module's layers are its submodules' paths, such as "block/mlp", and then "output".
      seed: the seed of the untrained weights.
      batch_size: the most inputs to run at once. The default suits the modality and the device.
      trust_remote_code: whether a repository may run its own Python code.
      modality: "text", "image", "audio" or "video", where the inputs could be taken for another.
      max_tokens: texts are cut to this, or to the model's own limit if that is lower. A warning
        says how many were cut.
      sampling_rate: of sounds that are given as arrays, in hertz. By default the model's own.
      transform: for a module or a function, turns one input into an array or a dict of arrays,
        with no batch axis. It is given an image's file as an RGB image; with `sampling_rate`, a
        sound's as mono samples; and with `modality="video"`, a clip's as an array of frames.
      dtype: the precision in which a named model runs, whatever its checkpoint's. "bfloat16" and
        "float16" halve its memory, and their rounding shows in the third digit.
      variables: a linen module's, such as `{"params": ..., "batch_stats": ...}`.
      revision: a branch, tag or commit of a model on the Hub. "NAME#revision" says the same.
      frames: how many evenly spaced frames of a clip an image model reads. Their features are
        averaged. A video model reads as many as it was trained on.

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
      >>> import flax.linen as nn
      >>> network, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3)]), np.ones((5, 4))
      >>> list(extract(network, x, variables=network.init(jax.random.key(0), x)))
      ['layers_0', 'layers_2', 'output']

    References:
      Huh, Cheung, Wang and Isola (2024), The Platonic Representation Hypothesis.
    """
    if revision is not None:
        require(
            isinstance(model, str) and "#" not in model,
            "revision pins a model that is given by its name on the Hub, with no # in it.",
        )
        model = f"{model}#{revision}"
    extracted = run(
        model,
        inputs,
        variables,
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
        frames=frames,
    )
    for note in extracted.notes:
        warnings.warn(note, stacklevel=2)
    return extracted.layers
