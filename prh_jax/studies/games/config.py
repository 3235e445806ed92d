"""Settings of the `games` study, which `--config=tictactoe` and `connect_four` run."""

import dataclasses
import itertools
import math
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.settings.common import ANY_FLOAT32, MAX_STEPS, Train, check_limit, setting
from prh_jax.studies.game_models.config import GameStudyConfig


@dataclasses.dataclass
class GamesConfig(GameStudyConfig):
    """Trains a transformer on each of two encodings of a world, then probes and compares them.

    It also has `world`, `encodings`, `data`, `model`, `probe`, `readouts` and `num_games`, and the
    settings of every study that trains. `--config=NAME --help` describes each.

    Attributes:
        text_steps_ratio: The share of `train.steps` given to the encoding named "text", which is
            learnt sooner than a picture.
        text_muon_rate_ratio: That model's own `train.muon_rate_ratio`.
        num_samples: How many sequences are sampled from each model, to count whole games.
        move: The models are also compared after so many moves, at the token that decides the next.
        text_steps: Sets `text_steps_ratio` from a number of steps. It is an argument and no field,
            so a flag that changes `train.steps` scales both models.

    Example:
        >>> config = GamesConfig(train=Train(steps=3800), text_steps=2000)
        >>> config.train_for("text").steps, config.train_for("image").steps
        (2000, 3800)
    """

    study: ClassVar[str] = "games"
    training_fields: ClassVar[tuple[str, ...]] = (
        "world",
        "encodings",
        "seed",
        "data",
        "model",
        "train",
        "text_steps_ratio",
        "text_muon_rate_ratio",
    )

    text_steps_ratio: float = setting(1.0, above=0, most=MAX_STEPS)
    text_muon_rate_ratio: float = setting(2.0, above=0, most=ANY_FLOAT32)
    num_samples: int = setting(128, least=1, most=10**6)
    _: dataclasses.KW_ONLY
    move: int = setting(6, least=1, most=1000)
    text_steps: dataclasses.InitVar[int | None] = None

    def __post_init__(self, text_steps: int | None) -> None:
        if text_steps is not None:
            require(self.text_steps_ratio == 1, "Give text_steps or text_steps_ratio, not both.")
            self.text_steps_ratio = _shortest_ratio(text_steps, self.train.steps)

    def train_for(self, encoding: str) -> Train:
        """How the model of this encoding is trained."""
        if encoding != "text":
            return self.train
        steps = math.ceil(self.train.steps * self.text_steps_ratio)
        return dataclasses.replace(
            self.train, steps=steps, muon_rate_ratio=self.text_muon_rate_ratio
        )

    def validate(self) -> None:
        super().validate()
        self._check_width("model.width", self.model.width)
        text_steps = self.train_for("text").steps
        check_limit("train.steps * text_steps_ratio", text_steps, MAX_STEPS, "lower either")


def _shortest_ratio(part: int, whole: int) -> float:
    """The decimal of the fewest digits for which ceil(whole * ratio) is `part`."""
    for name, steps in (("text_steps", part), ("train.steps", whole)):
        require(
            1 <= steps <= MAX_STEPS and steps % 1 == 0,
            f"{name}={steps} is impossible; it must be a whole number from 1 to {MAX_STEPS:,}.",
        )
    ratios = (part * 10**digits // whole / 10**digits for digits in itertools.count())
    # Rounding can lift an exact ratio's product just past `part`; a ratio just below then serves.
    candidates = (*itertools.islice(ratios, 12), (part - 0.5) / whole)
    return next(ratio for ratio in candidates if math.ceil(whole * ratio) == part)


@dataclasses.dataclass
class TicTacToeConfig(GamesConfig):
    """`GamesConfig`, under the name that the workdirs of `--config=tictactoe` record.

    Example:
        >>> TicTacToeConfig().world
        'tictactoe'
    """

    study: ClassVar[str] = "tictactoe"
