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


def load_model(
    path: epath.PathLike,
    model: str,
    *,
    seed: int | None = None,
    dt: float | None = None,
    width: int | None = None,
    step: int | None = None,
    world: str | None = None,
) -> TrainedModel:
    """Loads a model that a study trained.

    A checkpoint names its world and encoding, or its video objective. If they are your own, run
    the config file that registers them first.

    Args:
        path: The study's workdir.
        model: The name of an encoding, such as "text" or "image", or of a video objective, such as
            "autoencoder" or "contrastive".
        seed: The default is the run's first.
        dt: Chooses among the models of a study that trained one for each window.
        width: Chooses among the models of `convergence`.
        step: The default is the latest checkpoint. Step 0 is the untrained network.
        world: Chooses among the models of `video_worlds`.

    Returns:
        The model, whose `activations` gives a row for each input at every point.

    Raises:
        UserError: If no model or several fit, or if what the checkpoint names is not registered or
            has changed since training.

    Example:
        >>> model = load_model("runs/tictactoe", "image")  # doctest: +SKIP
        >>> model.activations(["X22 O32 X31"])["final_ln"].shape  # doctest: +SKIP
        (1, 64)
    """
    path = epath.Path(path)
    settings = workdir.read_description(path)["config"]
    seed = settings["seed"] if seed is None else seed
    wanted = {"model": model, "seed": seed, "dt": dt, "width": width, "world": world}
    cards = {file.parent: files.read_json(file) for file in path.glob("checkpoints/*/model.json")}
    matches = [
        folder
        for folder, card in cards.items()
        if all(
            value in (None, (card | card["module"] | card["keys"]).get(key))
            for key, value in wanted.items()
        )
    ]
    require(
        len(matches) == 1,
        f"{len(matches)} models in {path} fit that request; name one of: "
        + ", ".join(sorted(folder.name for folder in matches or cards)),
    )
    card = cards[matches[0]]
    fields: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in card["module"].items()
    }
    with Checkpoints(matches[0]) as checkpoints:
        steps = checkpoints.steps()
        step = max(steps, default=0) if step is None else step
        require(step in steps, f"{matches[0]} has no checkpoint at step {step}, only at {steps}.")
        params = checkpoints.restore(step)["params"]
    if "frame_shape" in fields:
        module = video_loading.module_of(card, settings, params)
        return TrainedModel(model, step, module, params, frame_shape=fields["frame_shape"])
    with_result = settings["data"].get("with_result", False)
    encoding = game_cards.encoding_of(card, with_result)
    return TrainedModel(model, step, Transformer(**fields), params, with_result, encoding)
