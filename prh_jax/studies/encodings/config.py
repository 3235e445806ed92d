"""Settings of the `encodings` study."""

import dataclasses
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.settings.common import (
    ANY_FLOAT32,
    MAX_MODELS,
    METRICS,
    Train,
    check_limit,
    setting,
)
from prh_jax.studies.game_models.config import (
    NUM_GAMES,
    GameData,
    TransformerModel,
    TransformerStudyConfig,
)
from prh_jax.studies.game_rules import registry, rungs
from prh_jax.studies.game_rules.encoding import Encoding


@dataclasses.dataclass
class EncodingsConfig(TransformerStudyConfig):
    """Finds where, on a ladder of encodings of Tic-Tac-Toe, networks converge and where they stop.

    Every run also trains `one_token`, with which each rung is compared, and the two controls.

    Attributes:
        data: How the games are split.
        model: The size of every transformer.
        ladder: The names of the encodings, in the order of the figures. Yours may be among them.
        pair: Two of them to compare with each other as well, or none.
        target_excess: A model stops once its held-out loss is within this many nats a game of the
            optimum. It is checked at each eighth of `train.steps`, which is the most that it takes.
        move: The networks are compared after this many moves. After 3 or 6, the sheet of boards
            has shown the whole position and nothing of the next move.
        num_games: How many held-out games are analysed. They differ within their first moves.
        num_checkpoints: How many log-spaced steps of training are measured, with step 0.

    Example:
        >>> EncodingsConfig(ladder=("ciphered", "text"), pair=()).target_excess
        0.2
    """

    study: ClassVar[str] = "encodings"
    training_fields: ClassVar[tuple[str, ...]] = ("data", "model", "train", "target_excess")

    num_seeds: int = setting(3, least=2, most=1000)
    metrics: tuple[str, ...] = setting(("mutual_knn", "cka"), among=METRICS)
    train: Train = dataclasses.field(
        default_factory=lambda: Train(
            steps=4000,
            learning_rate=6e-3,
            optimizer="muon",
            muon_rate_ratio=1.0,
            schedule="linear",
            final_rate_ratio=0.0,
        )
    )
    data: GameData = dataclasses.field(default_factory=lambda: GameData(train_fraction=0.5))
    model: TransformerModel = dataclasses.field(default_factory=TransformerModel)
    ladder: tuple[str, ...] = ("ciphered", "chained", "row_column", "text", "board_scan", "image")
    pair: tuple[str, ...] = setting(("text", "image"), optional=True)
    target_excess: float = setting(0.2, least=0, most=ANY_FLOAT32)
    move: int = setting(6, least=2, most=7)
    num_games: int = setting(2000, least=64, most=NUM_GAMES)
    num_checkpoints: int = setting(6, least=2, most=1000)

    def encodings(self) -> list[Encoding]:
        """The Tic-Tac-Toe encodings that are trained: `one_token`, its twin, and `ladder`."""
        world, with_result = rungs.ANCHOR.world.name, self.data.with_result
        ladder = (registry.find(world, name, with_result) for name in self.ladder)
        return [rungs.ANCHOR, rungs.POSITIVE, *ladder]

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        for always in (rungs.ANCHOR, rungs.POSITIVE, rungs.NEGATIVE):
            require(
                always.name not in self.ladder,
                f"Every run trains {always.name}; leave it out of ladder.",
            )
        require(not self.data.with_result, "data.with_result is not for this study; leave it out.")
        models = self.num_seeds * (len(self.encodings()) + 1)
        check_limit("num_seeds * (len(ladder) + 3)", models, MAX_MODELS, "use fewer seeds")
        require(
            len(self.pair) in (0, 2) and set(self.pair) <= set(self.ladder),
            f"pair={','.join(self.pair)} must name two of ladder={','.join(self.ladder)}; for no "
            "pair, pass --config.pair= with no value.",
        )
        self._check_width("model.width", self.model.width)
