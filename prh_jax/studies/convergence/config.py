"""Settings of the `convergence` study."""

import dataclasses
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.settings.common import ANY_FLOAT32, MAX_MODELS, METRICS, check_limit, setting
from prh_jax.studies.game_models.config import (
    MAX_WIDTH,
    NUM_GAMES,
    READOUTS,
    GameStudyConfig,
    TransformerModel,
)
from prh_jax.studies.game_rules import registry


@dataclasses.dataclass
class ConvergenceConfig(GameStudyConfig):
    """Measures the alignment of two encodings' models against their width and their training.

    The fields that it shares with `GamesConfig` mean the same. Both models are trained alike.

    Attributes:
        widths: The widths that are trained, in place of `model.width`.
        num_checkpoints: How many log-spaced steps of training are measured, with step 0.
        moves: The moves after which the widest models are compared.
        push_sizes: The lengths of the pushes along a probe, in typical activations. They are made
            in the text model of Tic-Tac-Toe alone.

    Example:
        >>> ConvergenceConfig(widths=(32, 64)).seeds
        range(0, 3)
    """

    study: ClassVar[str] = "convergence"
    training_fields: ClassVar[tuple[str, ...]] = (
        "world",
        "encodings",
        "seed",
        "data",
        "model",
        "train",
        "widths",
        "num_checkpoints",
    )

    num_seeds: int = setting(3, least=2, most=1000)
    metrics: tuple[str, ...] = setting(("mutual_knn", "cka"), among=METRICS)
    readouts: tuple[str, ...] = setting(READOUTS, among=READOUTS)
    num_games: int = setting(2000, least=64, most=NUM_GAMES)
    widths: tuple[int, ...] = setting((16, 32, 64), least=2, most=MAX_WIDTH)
    num_checkpoints: int = setting(5, least=2, most=1000)
    moves: tuple[int, ...] = setting((3, 4, 5, 6, 7), least=1, below=10**6)
    push_sizes: tuple[float, ...] = setting((0.25, 0.5, 1.0), above=0, most=ANY_FLOAT32)

    def validate(self) -> None:
        super().validate()
        models = self.num_seeds * len(self.widths)
        check_limit("num_seeds * len(widths)", models, MAX_MODELS, "use fewer seeds or widths")
        longest = registry.find(self.world, self.encodings[0]).world.max_length
        require(
            max(self.moves) <= longest,
            f"moves={max(self.moves)} is impossible; a game of {self.world} has at most {longest}.",
        )
        require(len(self.widths) > 1, "widths needs at least two values to show a trend.")
        require(
            self.model.width == TransformerModel.width,
            "model.width has no effect in the convergence study; set widths instead.",
        )
        for width in self.widths:
            self._check_width("widths", width)
