"""A model from a workdir, ready to give its activations."""

import dataclasses
from typing import Any

import flax.linen as nn
import numpy as np
from etils import epath
from jaxtyping import Float, PyTree

from prh_jax import workdir
from prh_jax.errors import require
from prh_jax.models.transformer import Transformer
from prh_jax.studies.game_models import cards as game_cards
from prh_jax.studies.game_models.loading import read_games
from prh_jax.studies.game_rules.encoding import Encoding
from prh_jax.studies.video_models import loading as video_loading
from prh_jax.training.checkpoints import Checkpoints
from prh_jax.workdir import files


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """What `load_model` returns.

    Attributes:
        name: The encoding or the video objective that the model was trained with.
        step: How many steps of training it has had.
        module: `module.apply(params, inputs)` returns the output and the activations by point.
        params: Its Flax variables.
        with_result: Whether its run set `data.with_result`.
        encoding: For a model of games, its encoding, whose `world` is the game.
        frame_shape: For a model of video, the shape of one frame.
    """

    name: str
    step: int
    module: nn.Module
    params: PyTree = dataclasses.field(repr=False)
    with_result: bool = dataclasses.field(default=False, repr=False)
    encoding: Encoding | None = dataclasses.field(default=None, repr=False)
    frame_shape: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    def activations(
        self, inputs: Any, readout: str = "mean"
    ) -> dict[str, Float[np.ndarray, "n d"]]:
        """One row for each input, at every probe point.

        Args:
            inputs: For a model of games, whatever its encoding, strings of moves: "X22 O32 X31" in
                Tic-Tac-Toe and "d1 d2 e1" in Connect Four; or an array such as `World.sample`
                gives. A game may be unfinished, but must keep the rules.
                A model trained `with_result` sees the result of each game that has one.
                For a model of video, uint8 frames [n, 64, 64, channels].
            readout: "mean" averages over a game's tokens, and "last" takes the token at which its
                last move is decided. A model of video ignores it.

        Returns:
            The activations by the name of their point, in the order of the forward pass.
        """
        if self.encoding is not None:
            return read_games(self.module, self.params, self.encoding, inputs, readout)
        return video_loading.read_frames(self.module, self.params, self.frame_shape, inputs)


def load(folder: epath.Path, step: int | None) -> TrainedModel:
    """The model in a workdir's `checkpoints/NAME`, at `step` or else at its latest."""
    settings = workdir.read_description(folder.parent.parent)["config"]
    card = files.read_json(folder / "model.json")
    model = card["keys"]["model"]
    fields: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in card["module"].items()
    }
    with Checkpoints(folder) as checkpoints:
        steps = checkpoints.steps()
        step = max(steps, default=0) if step is None else step
        require(step in steps, f"{folder} has no checkpoint at step {step}, only at {steps}.")
        params = checkpoints.restore(step)["params"]
    if "frame_shape" in fields:
        module = video_loading.module_of(card, settings, params)
        return TrainedModel(model, step, module, params, frame_shape=fields["frame_shape"])
    with_result = settings["data"].get("with_result", False)
    encoding = game_cards.encoding_of(card, with_result)
    return TrainedModel(model, step, Transformer(**fields), params, with_result, encoding)
