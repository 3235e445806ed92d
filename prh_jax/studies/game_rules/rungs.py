"""The encodings of the `encodings` study, from one token a move to pixels, and its controls.

Each is a one-to-one code for Tic-Tac-Toe's games, so all their models have the same least loss.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.studies.game_rules.encoding import Encoding, Tokens
from prh_jax.studies.game_rules.tictactoe import EMPTY, WORLD, Image
from prh_jax.studies.game_rules.world import Games, States, World

_START, _OVER, _FIRST_SYMBOL = 0, 1, 2


def _written(symbols: Int[np.ndarray, "n time"], played: Bool[np.ndarray, "n time"]) -> Tokens:
    tokens = np.where(played, _FIRST_SYMBOL + symbols, _OVER)
    return np.pad(tokens, ((0, 0), (1, 0)), constant_values=_START)


class OneToken(Encoding):
    """`;587......`: a token for each move's cell. Other encodings are compared with this one."""

    name, vocabulary = "one_token", ";.123456789"

    def symbols(self, games: Games) -> Int[np.ndarray, "n 9"]:
        return games

    def encode(self, games: Games) -> Tokens:
        return _written(self.symbols(games), games >= 0)

    def decided_at(self, games: Games) -> Int[np.ndarray, " 9"]:
        return 1 + np.arange(9)


class Twin(OneToken):
    """The positive control: `one_token` again. Its name seeds other weights and other batches."""

    name = "one_token_twin"


class Ciphered(OneToken):
    """Each turn has its own cipher of the cells, so a token means nothing without its position."""

    name, vocabulary = "ciphered", ";.abcdefghi"

    def symbols(self, games: Games) -> Int[np.ndarray, "n 9"]:
        # Affine maps modulo 9, all different. Each factor is prime to 9, so each is one to one.
        factors = np.array([1, 2, 4, 5, 7, 8, 2, 4, 5])
        return (factors * games + np.array([0, 3, 7, 1, 5, 8, 4, 2, 6])) % 9


class Chained(OneToken):
    """Each cell minus the previous one, modulo 9, so decoding a move takes all earlier tokens."""

    name, vocabulary = "chained", ";.012345678"

    def symbols(self, games: Games) -> Int[np.ndarray, "n 9"]:
        return np.diff(games, axis=1, prepend=0) % 9


class RowColumn(Encoding):
    """`;223231...`: two tokens for each move, so no one token decides it."""

    name, vocabulary = "row_column", ";.123"

    def encode(self, games: Games) -> Tokens:
        digits = np.stack(np.divmod(games, 3), axis=2).reshape(len(games), -1)
        return _written(digits, games.repeat(2, axis=1) >= 0)

    def decided_at(self, games: Games) -> Int[np.ndarray, " 9"]:
        return 2 + 2 * np.arange(9)


class BoardScan(Image):
    """The pixels of `image`, but scanned one whole board at a time."""

    name = "board_scan"

    def encode(self, games: Games) -> Tokens:
        boards = np.where(games[:, :, None, None] >= 0, self.world.states(games), np.int8(EMPTY))
        start = self.vocabulary.index(";")
        return np.pad(boards.reshape(-1, 81), ((0, 0), (1, 0)), constant_values=start)

    def decided_at(self, games: Games) -> Int[np.ndarray, " 9"]:
        return 9 + 9 * np.arange(9)


class OtherRules(World):
    """Nine moves on the same cells, where no cell is ever taken and no one wins.

    A move is four times as likely in the last move's row, and again in the column of the move
    before. Any game of Tic-Tac-Toe could begin one of these, so a model of this world can read
    them all, though it has no use for their boards. A state is the last two cells; 9 is none.
    """

    name, title = "other_rules", "Tic-Tac-Toe's cells under other rules"
    num_moves = max_length = 9

    def start(self) -> Int[np.ndarray, " 2"]:
        return np.full(2, 9, np.int8)

    def legal_moves(self, states: States, turn: int) -> Bool[np.ndarray, "n 9"]:
        return np.ones((len(states), 9), bool)

    def play(self, states: States, moves: Int[np.ndarray, " n"], turn: int) -> States:
        return np.column_stack([moves, states[:, 0]])

    def move_weights(self, states: States, turn: int) -> Float[np.ndarray, "n 9"]:
        row, column = np.divmod(np.arange(9), 3)
        in_row = row == states[:, :1] // 3
        in_column = (column == states[:, 1:] % 3) & (turn > 1)
        return 4.0**in_row * 4.0**in_column


class Stranger(OneToken):
    """The negative control: `one_token`'s vocabulary, on games of `OtherRules`."""

    name = "other_rules"


ANCHOR, POSITIVE, NEGATIVE = OneToken(WORLD), Twin(WORLD), Stranger(OtherRules())
ENCODINGS = (
    *(ANCHOR, POSITIVE, NEGATIVE),
    *(kind(WORLD) for kind in (Ciphered, Chained, RowColumn, BoardScan)),
)
