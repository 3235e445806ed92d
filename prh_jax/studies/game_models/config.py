"""Settings that the studies of games share."""

import dataclasses

from prh_jax.errors import require
from prh_jax.settings.common import ANY_FLOAT32, ANY_SEED, MAX_FOLDS, Train, TrainingConfig, setting
from prh_jax.studies.game_rules import registry

NUM_GAMES = 255_168  # of Tic-Tac-Toe; no study analyses more
MAX_WIDTH = 8192
READOUTS = ("mean", "last")


@dataclasses.dataclass
class GameData:
    """How a world's games are split between training and analysis.

    Attributes:
        train_fraction: The share of all possible games that training may see.
        split_seed: Chooses them.
        with_result: Whether the text of a game of Tic-Tac-Toe ends with its result.
        train_games: How many training games are sampled, in a world that cannot list its games.

    Example:
        >>> GameData(train_fraction=0.9, train_games=20_000).train_games
        20000
    """

    train_fraction: float = setting(0.1, least=1e-4, below=1)
    split_seed: int = setting(0, least=0, most=ANY_SEED)
    with_result: bool = False
    train_games: int = setting(50_000, least=1, most=10**7)


@dataclasses.dataclass
class TransformerModel:
    """The size of both transformers.

    Attributes:
        width: The width of the residual stream. The MLP is four times as wide.
        layers: The number of blocks.
        heads: Attention heads in each block, which must divide the width.
        initializer: "lecun" draws kernels of variance 1 / fan-in, and embeddings of variance 1.
            "nanogpt" draws all with a deviation of 0.02, as the write-up did, and learns slower.
        tied_head: Whether the output layer shares the tokens' embeddings, as in the write-up.

    Example:
        >>> TransformerModel(width=128).layers
        2
    """

    width: int = setting(64, least=2, most=MAX_WIDTH)
    layers: int = setting(2, least=1, most=128)
    heads: int = setting(4, least=1, most=MAX_WIDTH)
    initializer: str = setting("lecun", among=("lecun", "nanogpt"))
    tied_head: bool = False


@dataclasses.dataclass
class Probe:
    """The linear SVMs that predict each cell of the board from a point's activations.

    Attributes:
        num_folds: Folds of the cross-validation.
        folds: "plain" folds, or "grouped" ones, in which no board is in two folds; or both.
        c: The SVM's C. A smaller one regularises more.

    Example:
        >>> Probe(folds=("plain", "grouped")).num_folds
        5
    """

    num_folds: int = setting(5, least=2, most=MAX_FOLDS)
    folds: tuple[str, ...] = setting(("plain",), among=("plain", "grouped"))
    c: float = setting(1.0, above=0, most=ANY_FLOAT32)


class TransformerStudyConfig(TrainingConfig):
    """A study that trains transformers on games. Each subclass declares these fields itself."""

    data: GameData
    model: TransformerModel
    num_games: int

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        # The best pair is scored on half of the games, and k must leave most of those out.
        require(
            self.analysis.k < self.num_games // 4,
            f"analysis.k={self.analysis.k} must be under a quarter of num_games={self.num_games}.",
        )

    def _check_width(self, name: str, width: int) -> None:
        require(
            width % self.model.heads == 0,
            f"{name}={width} must be a multiple of model.heads={self.model.heads}.",
        )


@dataclasses.dataclass
class GameStudyConfig(TransformerStudyConfig):
    """What `GamesConfig` and `ConvergenceConfig` share.

    Attributes:
        data: How the games are split.
        model: The size of both transformers.
        probe: The probes of the board.
        readouts: How a game's activations become one row: their "mean" over all tokens, or "last",
            those of the token at which the last move is decided.
        num_games: How many held-out games are analysed.
        world: The name of a built-in world, or of one that the config file registers.
        encodings: The names of the two encodings of that world whose models are compared.
    """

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
    num_games: int = setting(5000, least=64, most=NUM_GAMES)
    world: str = dataclasses.field(default="tictactoe", kw_only=True)
    encodings: tuple[str, ...] = dataclasses.field(default=("text", "image"), kw_only=True)

    def train_for(self, encoding: str) -> Train:
        """How the model of this encoding is trained."""
        return self.train

    def validate(self) -> None:
        super().validate()
        require(
            len(self.encodings) == 2,
            f"encodings={','.join(self.encodings)} must name the two that are compared.",
        )
        for name in self.encodings:
            registry.find(self.world, name, self.data.with_result)
        # Other worlds' games are counted when they are split, at the start of the run.
        held_out = NUM_GAMES - round(NUM_GAMES * self.data.train_fraction)
        require(
            self.num_games <= held_out or self.world != GameStudyConfig.world,
            f"num_games={self.num_games} exceeds the {held_out} held-out games; lower it or "
            "data.train_fraction.",
        )
        require(
            self.probe.num_folds <= self.num_games // 10,
            f"probe.num_folds={self.probe.num_folds} must be at most a tenth of "
            f"num_games={self.num_games}.",
        )
