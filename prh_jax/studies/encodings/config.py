"""Settings of the `encodings` study."""

import dataclasses
import itertools
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.settings.common import ANY_FLOAT32, MAX_MODELS, METRICS, Train, check_limit, setting
from prh_jax.studies.game_models.config import (
    NUM_GAMES,
    GameData,
    TransformerModel,
    TransformerStudyConfig,
)
from prh_jax.studies.game_rules import registry, rungs
from prh_jax.studies.game_rules.encoding import Encoding

# The rungs of the default ladder that cannot be made for every world.
_WORLDS_OWN = ("text", "board_scan", "image")


@dataclasses.dataclass
class EncodingsConfig(TransformerStudyConfig):
    """Finds where, on a ladder of encodings of one world, networks converge and where they stop.

    Every run also trains `one_token`, with which each rung is compared, and the two controls.

    Attributes:
        data: How the games are split.
        model: The size of every transformer.
        ladder: The names of the encodings, in the order of the figures. Yours may be among them.
            Any of `text`, `board_scan` and `image` that the world lacks is left out.
        pair: Two of them to compare with each other as well, or none.
        target_excess: A model stops once its held-out loss is within this many nats a game of the
            optimum. It is checked at each eighth of `train.steps`, which is the most that it takes.
        move: The networks are compared after this many moves. After 3 or 6, Tic-Tac-Toe's sheet
            of boards has shown the whole position and nothing of the next move.
        num_games: How many held-out games are analysed. They differ within their first moves.
        num_checkpoints: How many log-spaced steps of training are measured, with step 0.
        world: The name of a built-in world, or of one that the config file registers.
        gallery_sizes: The gain is measured again among so many games. A size is left out unless
            twice as many differ within their first moves.

    Example:
        >>> EncodingsConfig(ladder=("ciphered", "text"), pair=()).target_excess
        0.2
    """

    study: ClassVar[str] = "encodings"
    training_fields: ClassVar[tuple[str, ...]] = (
        "world",
        "data",
        "model",
        "train",
        "target_excess",
    )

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
    move: int = setting(6, least=2, most=1000)
    num_games: int = setting(2000, least=64, most=NUM_GAMES)
    num_checkpoints: int = setting(6, least=2, most=1000)
    world: str = "tictactoe"
    gallery_sizes: tuple[int, ...] = setting(
        (250, 500, 1000, 2000, 4000), least=32, most=NUM_GAMES, optional=True
    )

    def _present(self, names: tuple[str, ...]) -> list[str]:
        known = registry.names_in(self.world)
        return [name for name in names if name in known or name not in _WORLDS_OWN]

    def encodings(self) -> list[Encoding]:
        """The encodings of the world that are trained: `one_token`, its twin, and `ladder`."""
        names = rungs.OneToken.name, rungs.Twin.name, *self._present(self.ladder)
        return [registry.find(self.world, name, self.data.with_result) for name in names]

    def pairs(self) -> list[tuple[str, str]]:
        """The encodings that are compared: `one_token` with each other, and then `pair`."""
        others = rungs.Twin.name, *self._present(self.ladder), rungs.Stranger.name
        pair = self._present(self.pair)
        return [(rungs.OneToken.name, x) for x in others] + list(itertools.pairwise(pair))

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        for always in (rungs.OneToken, rungs.Twin, rungs.Stranger):
            require(
                always.name not in self.ladder,
                f"Every run trains {always.name}; leave it out of ladder.",
            )
        require(not self.data.with_result, "data.with_result is not for this study; leave it out.")
        anchor, twin, *ladder = self.encodings()
        require(
            isinstance(anchor, rungs.OneToken) and isinstance(twin, rungs.Twin),
            f"This study makes its own {anchor.name} and {twin.name}; give yours another name.",
        )
        check_limit("move", self.move, anchor.world.max_length - 2)
        models = self.num_seeds * (len(ladder) + 3)
        check_limit("num_seeds * (len(ladder) + 3)", models, MAX_MODELS, "use fewer seeds")
        require(
            len(self.pair) in (0, 2) and set(self._present(self.pair)) <= set(self.ladder),
            f"pair={','.join(self.pair)} must name two of ladder={','.join(self.ladder)}; for no "
            "pair, pass --config.pair= with no value.",
        )
        self._check_width("model.width", self.model.width)
