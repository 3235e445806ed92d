"""Finds and runs a "tower": the part of a transformers or timm model that reads one modality."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from prh_jax.extraction.records import POSITIONAL, Arguments

_READS = {
    "input_ids": "text",
    "pixel_values": "image",
    "pixel_values_videos": "video",
    "input_values": "audio",
    "input_features": "audio",
}
# What models with a tower for each modality, such as CLIP, CLAP and LLaVA, call their towers.
_TOWERS = {
    "text": ("text_model", "language_model"),
    "image": ("vision_model", "vision_tower", "visual"),
    "audio": ("audio_model", "audio_tower"),
    "video": (),
}


def is_transformers(module: Any) -> bool:
    return hasattr(module, "main_input_name") and hasattr(module, "config")


def is_timm(module: Any) -> bool:
    # A model that was built from its class, and not by `create_model`, has no `pretrained_cfg`.
    is_timms = hasattr(module, "pretrained_cfg") or type(module).__module__.startswith("timm.")
    return is_timms and hasattr(module, "forward_features")


def is_transformers_or_timm(module: Any) -> bool:
    return is_transformers(module) or is_timm(module)


def takes(module: torch.nn.Module, argument: str) -> bool:
    return argument in inspect.signature(module.forward).parameters


def modality_of(module: Any) -> str | None:
    """The modality that a transformers or timm model reads, or None for any other module."""
    reads = "image" if is_timm(module) else _READS.get(getattr(module, "main_input_name", ""))
    return "video" if reads == "image" and clip_length(module) else reads


def clip_length(module: Any) -> int | None:
    """How many frames a video model was trained to read at once, or None for any other model."""
    config = getattr(module, "config", None)
    return getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)


def tower(model: Any, modality: str) -> Any:
    """The modality's own tower, or the encoder, or the whole model. None if it cannot read it."""
    main_input, base = model.main_input_name, model.base_model
    if is_timm(base):
        return base if modality == "image" else None
    for name in _TOWERS[modality]:
        if getattr(base, name, None) is not None:
            return getattr(base, name)
    if modality_of(model) != modality:
        return None
    # Unwrap to the base model, which in DPR is two wrappers deep. DINOv3's `base_model` is only its
    # blocks, so stop at anything that does not take the input.
    while (base := getattr(model, "base_model", model)) is not model and takes(base, main_input):
        model = base
    # The config of a T5 that was saved without its decoder still builds one, so ask the model too.
    has_both = hasattr(model, "encoder") and hasattr(model, "decoder")
    if has_both or getattr(model.config, "is_encoder_decoder", False):
        # A detector's encoder reads its backbone's maps and not pixels, so the whole model runs.
        return model.get_encoder() if takes(model.get_encoder(), main_input) else model
    return model


def path_to(part: torch.nn.Module, model: torch.nn.Module) -> str:
    """What `model.named_modules()` puts before the names of the layers of `part`."""
    name = next(name for name, module in model.named_modules() if module is part)
    return name and f"{name}."


def has_class_token(module: torch.nn.Module) -> bool:
    names = ("cls_token", "class_token", "class_embedding")
    return any(key.endswith(names) for key, _ in module.named_parameters())


def _every_patch(patches: torch.Tensor, noise: Any = None) -> tuple[torch.Tensor, ...]:
    """Replaces ViT-MAE's `random_masking`: keeps all the patches, in their order."""
    n, length, _ = patches.shape
    order = torch.arange(length, device=patches.device).expand(n, -1)
    return patches, patches.new_zeros(n, length), order


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Turns off dropout, batch statistics and masking, and leaves each layer as it was found."""
    modes = {layer: layer.training for layer in module.modules()}
    # A masked autoencoder shuffles a photo's patches and hides most, in evaluation mode too.
    maskers = [vars(layer) for layer in modes if type(layer).__name__ == "ViTMAEEmbeddings"]
    module.eval()
    for attributes in maskers:
        attributes["random_masking"] = _every_patch
    try:
        with torch.no_grad():
            yield
    finally:
        for attributes in maskers:
            del attributes["random_masking"]
        for layer, mode in modes.items():
            layer.training = mode


def main_input(arguments: Arguments) -> torch.Tensor:
    """The tokens, pixels or samples among a model's arguments."""
    return arguments[next((key for key in arguments if key in _READS), next(iter(arguments)))]


def moved(arguments: Arguments, module: torch.nn.Module) -> Arguments:
    """The arguments on the module's device, and in its precision.

    They are copies, since a module may change its input in place, and the dry run reuses inputs.
    """
    device = next(itertools.chain(module.parameters(), module.buffers(), arguments.values())).device
    floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    dtype = next(floats, torch.float32)
    return {
        key: tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)
        for key, tensor in arguments.items()
    }


def call(module: Any, arguments: Arguments, **extra: Any) -> Any:
    if not hasattr(module, "set_attention_type"):
        return _call(module, arguments, **extra)
    # One short text would otherwise switch BigBird to full attention for good.
    kind = module.attention_type
    try:
        return _call(module, arguments, **extra)
    finally:
        module.set_attention_type(kind)


def _call(module: Any, arguments: Arguments, **extra: Any) -> Any:
    if is_timm(module):
        return module(main_input(arguments))
    if is_transformers(module) and takes(module, "use_cache"):
        extra["use_cache"] = False
    if POSITIONAL in arguments:
        return module(arguments[POSITIONAL], **extra)
    if is_transformers(module):
        # A processor may give more than a tower takes.
        arguments = {k: v for k, v in arguments.items() if k in _READS or takes(module, k)}
    return module(**arguments, **extra)


def body(module: Any, arguments: Arguments, **extra: Any) -> Any:
    """Runs a transformers or timm model. The output is a dict with any "last_hidden_state"."""
    if not is_timm(module):
        return call(module, arguments, return_dict=True, **extra)
    features = module.forward_features(main_input(arguments))
    # The head is run for its hooks: some models have their last norm there, after the pooling.
    if hasattr(module, "forward_head"):
        module.forward_head(features)
    return {"last_hidden_state": features}
