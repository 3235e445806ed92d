"""The encodings that the `encodings` study can make for any world, and its two controls.

Each is a one-to-one code for the world's games, so all their models have the same least loss.
"""

import math
import string

import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.studies.game_rules.encoding import Encoding, Tokens
from prh_jax.studies.game_rules.tictactoe import TicTacToe
from prh_jax.studies.game_rules.world import Games, States, World

_START, _OVER, _FIRST_SYMBOL = 0, 1, 2


def _written(symbols: Int[np.ndarray, "n time"], played: Bool[np.ndarray, "n time"]) -> Tokens:
    tokens = np.where(played, _FIRST_SYMBOL + symbols, _OVER)
    return np.pad(tokens, ((0, 0), (1, 0)), constant_values=_START)


def _numbers(start: int, count: int) -> tuple[str, ...]:
    return (";", ".", *map(str, range(start, start + count)))


def _columns(world: World) -> int:
    """The width of a grid of the moves: the board's if a move is a cell, or else a square's."""
    board = np.shape(world.start())
    is_cell = len(board) == 2 and math.prod(board) == world.num_moves
    return board[1] if is_cell else math.isqrt(world.num_moves - 1) + 1


class OneToken(Encoding):
    """`;587......`: a token for each move. Other encodings are compared with this one."""

    name = "one_token"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.vocabulary = self.symbols_of(world.num_moves)

    def symbols_of(self, count: int) -> tuple[str, ...]:
        return _numbers(1, count)

    def symbols(self, games: Games) -> Games:
        return games

    def encode(self, games: Games) -> Tokens:
        return _written(self.symbols(games), games >= 0)

    def decided_at(self, games: Games) -> Int[np.ndarray, " max_length"]:
        return 1 + np.arange(self.world.max_length)


class Twin(OneToken):
    """The positive control: `one_token` again. Its name seeds other weights and other batches."""

    name = "one_token_twin"


class Ciphered(OneToken):
    """Each turn has its own cipher of the moves, so a token means nothing without its position."""

    name = "ciphered"

    def symbols_of(self, count: int) -> tuple[str, ...]:
        letters = string.ascii_letters
        return (";", ".", *letters[:count]) if count <= len(letters) else _numbers(0, count)

    def symbols(self, games: Games) -> Games:
        """Affine maps modulo the number of moves. A factor that is prime to it is one to one."""
        count, turn = self.world.num_moves, np.arange(self.world.max_length)
        if self.world.name == TicTacToe.name:
            factors, shifts = np.array([[1, 2, 4, 5, 7, 8, 2, 4, 5], [0, 3, 7, 1, 5, 8, 4, 2, 6]])
        else:
            coprime = [x for x in range(1, count + 1) if math.gcd(x, count) == 1]
            factors, shifts = np.resize(coprime, len(turn)), turn * (turn + 1) // 2
        return (factors * games + shifts) % count


class Chained(OneToken):
    """Each move less the one before, modulo their number, so decoding takes all earlier tokens."""

    name = "chained"

    def symbols_of(self, count: int) -> tuple[str, ...]:
        return _numbers(0, count)

    def symbols(self, games: Games) -> Games:
        return np.diff(games, axis=1, prepend=0) % self.world.num_moves


class RowColumn(Encoding):
    """`;223231...`: two tokens for each move, so no one token decides it."""

    name = "row_column"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._columns = _columns(world)
        self.vocabulary = _numbers(1, max(self._columns, -(-world.num_moves // self._columns)))

    def encode(self, games: Games) -> Tokens:
        digits = np.stack(np.divmod(games, self._columns), axis=2).reshape(len(games), -1)
        return _written(digits, games.repeat(2, axis=1) >= 0)

    def decided_at(self, games: Games) -> Int[np.ndarray, " max_length"]:
        return 2 + 2 * np.arange(self.world.max_length)


class OtherRules(World):
    """Another game with a world's moves, where no move is ever ruled out and no one wins.

    A move is four times as likely in the last move's row, and again in the column of the move
    before. Any game of the world could begin one of these, so a model of this one can read them
    all, though it has no use for their boards. A state is the last two moves, plus one.
    """

    def __init__(self, world: World) -> None:
        self.name = "other_rules" + f"_of_{world.name}" * (world.name != TicTacToe.name)
        self.num_moves, self.max_length = world.num_moves, world.max_length
        self._columns = _columns(world)

    def start(self) -> Int[np.ndarray, " 2"]:
        return np.zeros(2, int)

    def legal_moves(self, states: States, turn: int) -> Bool[np.ndarray, "n num_moves"]:
        return np.ones((len(states), self.num_moves), bool)

    def play(self, states: States, moves: Int[np.ndarray, " n"], turn: int) -> States:
        return np.column_stack([moves + 1, states[:, 0]])

    def move_weights(self, states: States, turn: int) -> Float[np.ndarray, "n num_moves"]:
        row, column = np.divmod(np.arange(self.num_moves), self._columns)
        rows, columns = np.divmod(states - 1, self._columns)
        return 4.0 ** (row == rows[:, :1]) * 4.0 ** ((column == columns[:, 1:]) & (turn > 1))


class Stranger(OneToken):
    """The negative control: `one_token`'s vocabulary, on games of `OtherRules`."""

    name = "other_rules"


def negative_control(world: World) -> Encoding:
    return Stranger(OtherRules(world))


def of(world: World) -> tuple[Encoding, ...]:
    controls = Twin(world), negative_control(world)
    return OneToken(world), *controls, Ciphered(world), Chained(world), RowColumn(world)
