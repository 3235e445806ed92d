"""Rebuilding a video encoder for `load_model`, and running it on a user's frames."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import numpy as np
from jaxtyping import Float, PyTree

from prh_jax.errors import require
from prh_jax.models import readout
from prh_jax.studies.video_models import checks, registry
from prh_jax.studies.video_models.config import ConvModel


def module_of(card: Mapping[str, Any], config: Mapping[str, Any], params: PyTree) -> nn.Module:
    """The module of a checkpoint, made by the objective that its `model.json` names."""
    name, record = card["keys"]["model"], card.get("objective")
    # A workdir may come from someone else, so it never says which code to run.
    require(
        name in registry.names(),
        f"This model was trained with the objective {name}, which is not registered; before "
        "load_model, import the config file that registers it, or runpy.run_path it.",
    )
    objective = registry.from_settings(name, record["settings"] if record else config)
    shape = tuple(card["module"]["frame_shape"])
    model = ConvModel(tuple(config["model"]["channels"]), config["model"]["latent"])
    with checks.blaming(name, objective, "module"):
        module = objective.module(shape, model)
    require(
        not record or checks.is_same_module(module, params, shape, record),
        f"The objective {name} makes another module than the one that was trained; register it "
        "as it was then.",
    )
    return module


def read_frames(
    module: nn.Module, params: PyTree, shape: tuple[int, ...], inputs: Any
) -> dict[str, Float[np.ndarray, "n d"]]:
    """The activations at every point, for uint8 frames of the `shape` that were trained on."""
    frames = np.asarray(inputs)
    frames = frames[..., None] if frames.ndim == 3 else frames
    require(
        frames.dtype == np.uint8 and frames.shape[1:] == shape,
        f"Frames are {frames.dtype} {frames.shape}; this model takes uint8 (n, *{shape}).",
    )
    require(len(frames), "There are no frames to read; give at least one.")
    return readout.read_frames(module, params, frames)
