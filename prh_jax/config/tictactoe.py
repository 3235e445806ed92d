"""Settings of the two Tic-Tac-Toe studies."""

import dataclasses
from typing import ClassVar

from prh_jax.config.common import METRICS, Train, TrainingConfig, setting
from prh_jax.errors import require

NUM_GAMES = 255_168
READOUTS = ("mean", "last")


@dataclasses.dataclass
class GameData:
    train_fraction: float = setting(0.1, least=1e-4, below=1)
    split_seed: int = setting(0, least=0)
    with_result: bool = False


@dataclasses.dataclass
class TransformerModel:
    width: int = setting(64, least=2)
    layers: int = setting(2, least=1)
    heads: int = setting(4, least=1)


@dataclasses.dataclass
class Probe:
    num_folds: int = setting(5, least=2)
    folds: tuple[str, ...] = setting(("plain",), among=("plain", "grouped"))
    c: float = setting(1.0, above=0)


@dataclasses.dataclass
class GameConfig(TrainingConfig):
    train: Train = dataclasses.field(
        default_factory=lambda: Train(
            steps=2000,
            learning_rate=6e-3,
            optimizer="muon",
            schedule="linear",
            final_rate_ratio=0.0,
            eval_every=300,
        )
    )
    data: GameData = dataclasses.field(default_factory=GameData)
    model: TransformerModel = dataclasses.field(default_factory=TransformerModel)
    probe: Probe = dataclasses.field(default_factory=Probe)
    readouts: tuple[str, ...] = setting(("mean",), among=READOUTS)
    num_games: int = setting(5000, least=64)

    def validate(self) -> None:
        super().validate()
        held_out = NUM_GAMES - round(NUM_GAMES * self.data.train_fraction)
        require(
            self.num_games <= held_out,
            f"num_games={self.num_games} exceeds the {held_out} held-out games; lower it or "
            "data.train_fraction.",
        )
        # Intervals are taken on subsamples of a quarter of the games.
        require(
            self.analysis.k < self.num_games // 4,
            f"analysis.k={self.analysis.k} must be under a quarter of num_games={self.num_games}.",
        )
        require(
            self.probe.num_folds <= self.num_games // 10,
            f"probe.num_folds={self.probe.num_folds} must be at most a tenth of "
            f"num_games={self.num_games}.",
        )

    def _check_width(self, name: str, width: int) -> None:
        require(
            width % self.model.heads == 0,
            f"{name}={width} must be a multiple of model.heads={self.model.heads}.",
        )


@dataclasses.dataclass
class TicTacToeConfig(GameConfig):
    study: ClassVar[str] = "tictactoe"
    training_fields: ClassVar[tuple[str, ...]] = (
        "seed",
        "data",
        "model",
        "train",
        "text_steps_ratio",
        "text_muon_rate_ratio",
    )

    # Text is learnt sooner, and at a higher rate. These give its model a share of `train.steps`,
    # and its own `train.muon_rate_ratio`.
    text_steps_ratio: float = setting(1.0, above=0)
    text_muon_rate_ratio: float = setting(2.0, above=0)
    num_samples: int = setting(128, least=1)

    def validate(self) -> None:
        super().validate()
        self._check_width("model.width", self.model.width)


@dataclasses.dataclass
class ConvergenceConfig(GameConfig):
    study: ClassVar[str] = "convergence"
    training_fields: ClassVar[tuple[str, ...]] = (
        "seed",
        "data",
        "model",
        "train",
        "widths",
        "num_checkpoints",
    )

    num_seeds: int = setting(3, least=2)
    metrics: tuple[str, ...] = setting(("mutual_knn", "cka"), among=METRICS)
    readouts: tuple[str, ...] = setting(READOUTS, among=READOUTS)
    num_games: int = setting(2000, least=64)
    widths: tuple[int, ...] = setting((16, 32, 64), least=2)
    num_checkpoints: int = setting(5, least=2)
    moves: tuple[int, ...] = setting((3, 4, 5, 6, 7), least=1, below=10)
    push_sizes: tuple[float, ...] = setting((0.25, 0.5, 1.0), above=0)

    def validate(self) -> None:
        super().validate()
        require(len(self.widths) > 1, "widths needs at least two values to show a trend.")
        require(
            self.model.width == TransformerModel.width,
            "model.width has no effect in the convergence study; set widths instead.",
        )
        for width in self.widths:
            self._check_width("widths", width)
