"""The untrained twin of a user's module: the same architecture, freshly initialised."""

import copy
import inspect
import re
from typing import Any

import torch
from torch import nn

from prh_jax.errors import require
from prh_jax.extraction import towers

# A frozen batch norm keeps its trained numbers in buffers of these names.
_FROZEN = re.compile(r"weight|bias|gamma|beta|running_mean|running_var")
# Buffers of these names come from a formula, such as sinusoidal positions, and are kept.
_COMPUTED = re.compile(r"(^|_)(pe|pos|position|positional|freqs?|cos|sin|window|filt|fb)(_|$)")


def _initialise_bare(name: str, weight: torch.Tensor) -> None:
    """Initialises a tensor that no `reset_parameters` covers, such as a class token."""
    if name.endswith(("bias", "beta", "running_mean")):
        nn.init.zeros_(weight)
    elif weight.ndim == 1 and name.endswith(("weight", "gamma", "scale", "running_var")):
        nn.init.ones_(weight)
    else:
        nn.init.normal_(weight, std=0.02)


def _is_fixed(name: str, buffer: torch.Tensor) -> bool:
    """Whether a buffer is a mask, a table of positions, or the means of the colour channels."""
    is_mask = ((buffer == 0) | (buffer.abs() == 1) | (buffer <= -1e4)).all()
    is_colours = buffer.numel() <= 3 and name.endswith(("mean", "std"))
    return bool(is_mask or is_colours or _COMPUTED.search(name))


def _as_timm_builds(model: Any) -> None:
    """Initialises a timm model as its constructor does.

    The model does not keep the constructor's arguments, so a default one of its architecture may
    have other shapes. Its own initialisers run first, and the default's tensors replace what fits.
    """
    import timm

    owner = model if hasattr(model, "_init_weights") else inspect.getmodule(type(model))
    if hasattr(model, "init_weights"):
        model.init_weights()
    elif initialise := getattr(owner, "_init_weights", None):
        takes_name = "name" in inspect.signature(initialise).parameters
        for name, layer in model.named_modules():
            initialise(layer, **({"name": name} if takes_name else {}))
    architecture = getattr(model, "pretrained_cfg", {}).get("architecture", "")
    if timm.is_model(architecture):
        built = timm.create_model(architecture).state_dict()
        for name, tensor in model.state_dict().items():
            if name in built and built[name].shape == tensor.shape:
                tensor.copy_(built[name])
            elif name in built and built[name].min() == built[name].max():
                tensor.fill_(built[name].max())


def _reset(module: Any) -> None:
    """Reinitialises a module in place. Children go first, since a parent may override theirs."""
    if towers.is_transformers(module):
        built = type(module)(copy.deepcopy(module.config)).state_dict()
        own = module.state_dict()
        if built.keys() == own.keys() and all(built[k].shape == own[k].shape for k in own):
            module.load_state_dict(built)
            return
    for child in module.children():
        _reset(child)
    for method in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, method):
            getattr(module, method)()
    if towers.is_timm(module):
        _as_timm_builds(module)


def twin(module: Any, seed: int) -> nn.Module:
    """A copy in which no trained weight or running statistic is left."""
    torch.default_generator.manual_seed(seed)
    if towers.is_transformers(module):
        return type(module)(copy.deepcopy(module.config)).to(module.dtype)
    # On the host, so that a seed gives the same weights on every device.
    fresh = copy.deepcopy(module).cpu()
    trained, weights = module.state_dict(), dict(fresh.named_parameters(remove_duplicate=False))
    # What is not in the state dict cannot have been loaded from a checkpoint.
    stored = weights | {k: x for k, x in fresh.named_buffers() if k in trained}
    stored = {name: tensor for name, tensor in stored.items() if tensor.is_floating_point()}
    with torch.no_grad():
        # Whatever is still NaN after `_reset` has no initialiser of its own.
        for tensor in stored.values():
            tensor.fill_(torch.nan)
        _reset(fresh)
        current = fresh.state_dict()
        for path in stored:
            tensor, name = current.get(path, stored[path]), path.rpartition(".")[2]
            if not tensor.isnan().any():
                continue
            # GPT-2's causal mask is a buffer called "bias".
            is_frozen = _FROZEN.fullmatch(name) and tensor.squeeze().ndim <= 1
            if path in weights or is_frozen:
                _initialise_bare(name, tensor)
                continue
            require(
                _is_fixed(name, trained[path]),
                f"The buffer {path!r} may hold trained numbers, and nothing resets it; give its "
                "module a reset_parameters(), or register it with persistent=False if it is "
                "fixed, or pass a newly built module in place of untrained=True.",
            )
            tensor.copy_(trained[path])
    return fresh
