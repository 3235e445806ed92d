"""Connect Four on 6 rows and 7 columns, with two encodings: move text, and a film of the board.

It has far too many games to list, so they are sampled, each move uniformly from the legal ones.
Nothing here is more than a user could write in a config file.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.studies.game_rules.encoding import Encoding, Tokens
from prh_jax.studies.game_rules.world import Games, States, World

ROWS, COLUMNS = 6, 7
CELLS = ROWS * COLUMNS
EMPTY, FIRST, SECOND = 0, 1, 2


def _has_four(discs: Bool[np.ndarray, "n rows columns"]) -> Bool[np.ndarray, " n"]:
    _, rows, columns = discs.shape
    # Each cell's bit, with a spare bit above every column so that no line runs on into the next.
    places = np.arange(rows)[::-1, None] + (rows + 1) * np.arange(columns, dtype=np.int64)
    # The distance in bits between neighbours: upwards, sideways, and along the two diagonals.
    directions = np.array([1, rows + 1, rows, rows + 2])
    bits = (discs.reshape(-1, rows * columns) @ (1 << places).ravel())[:, None]
    pairs = bits & bits >> directions
    return (pairs & pairs >> 2 * directions).any(axis=1)


class ConnectFour(World):
    """Connect Four, played at random until one side has four in a line or the board is full.

    A move is the cell where a disc lands, from 0 to 41 by rows from the top, so that at most 7 of
    the 42 moves are legal. A state is the 6 x 7 board, with 0 for an empty cell, 1 for the first
    player's disc and 2 for the second's. Games are written as "d1 d2 e1": the column, and the row
    from the bottom.

    Example:
        >>> world = ConnectFour()
        >>> world.states(world.parse(["d1 d2 e1"]))[0, -1, -2:].tolist()
        [[0, 0, 0, 2, 0, 0, 0], [0, 0, 0, 1, 1, 0, 0]]
    """

    name, title = "connect_four", "Connect Four"
    shape = ROWS, COLUMNS
    num_moves = max_length = CELLS
    move_names = tuple(column + row for row in "654321" for column in "abcdefg")

    def start(self) -> Int[np.ndarray, "rows columns"]:
        return np.full(self.shape, EMPTY, np.int8)

    def legal_moves(self, states: States, turn: int) -> Bool[np.ndarray, "n cells"]:
        supported = np.pad(states[:, 1:] != EMPTY, ((0, 0), (0, 1), (0, 0)), constant_values=True)
        won = _has_four(states == FIRST + (turn - 1) % 2)
        return ((states == EMPTY) & supported).reshape(-1, self.num_moves) & ~won[:, None]

    def play(self, states: States, moves: Int[np.ndarray, " n"], turn: int) -> States:
        states[np.arange(len(states)), *np.divmod(moves, self.shape[1])] = FIRST + turn % 2
        return states

    def facts(self, games: Games) -> dict[str, np.ndarray]:
        board = self.states(games)[:, -1]
        return {
            "final_board": board,
            "column_heights": (board != EMPTY).sum(axis=1).astype(np.float32),
            "length": self.lengths(games).astype(np.float32),
            "winner": FIRST * _has_four(board == FIRST) + SECOND * _has_four(board == SECOND),
        }


class SmallConnectFour(ConnectFour):
    """Connect Four on 4 rows and 5 columns, which a small network can learn on a CPU."""

    name, title = "connect_four_small", "Connect Four on 4 x 5"
    shape = 4, 5
    num_moves = max_length = 20
    move_names = tuple(column + row for row in "4321" for column in "abcde")


class Text(Encoding):
    """`;d1d2e1...`: each move's column and row, padded with spaces."""

    name, vocabulary = "text", "; abcdefg123456"

    def encode(self, games: Games) -> Tokens:
        # The move -1 takes the last word, which is blank.
        words = [*self.world.move_names, "  "]
        spelled = np.array([[self.vocabulary.index(letter) for letter in word] for word in words])
        return np.pad(spelled[games].reshape(len(games), -1), ((0, 0), (1, 0)))

    def decided_at(self, games: Games) -> Int[np.ndarray, " cells"]:
        """Each move's row digit."""
        return 2 * np.arange(self.world.max_length) + 2


def _patch_symbols() -> list[str]:
    """Every column that a board can hold, from the bottom up: ".", "x", "o", "xx", "xo", ..."""
    stacks = (f"{number:b}"[1:] for number in range(1, 2 ** (ROWS + 1)))
    return [stack.replace("0", "x").replace("1", "o") or "." for stack in stacks]


class Image(Encoding):
    """A frame of the whole board after each move, and empty frames after the last: 295 tokens.

    A token is a patch of 6 x 1 pixels, as a vision transformer takes patches. Single pixels would
    make 1,765 tokens a game, and attention costs the square of that.
    """

    name, vocabulary = "image", (*_patch_symbols(), ";")

    def _frames(self, games: Games) -> Int[np.ndarray, "n cells rows columns"]:
        return self.world.states(games) * (games >= 0)[:, :, None, None]

    def encode(self, games: Games) -> Tokens:
        frames = self._frames(games)
        patches = np.zeros((len(games), CELLS, COLUMNS), np.int8)
        for row in reversed(range(ROWS)):
            # A column's discs, read as base-2 digits 1 and 2, give its index in the vocabulary.
            pixels = frames[:, :, row]
            patches = np.where(pixels == EMPTY, patches, 2 * patches + pixels)
        start = self.vocabulary.index(";")
        return np.pad(patches.reshape(len(games), -1), ((0, 0), (1, 0)), constant_values=start)

    def decided_at(self, games: Games) -> Int[np.ndarray, " cells"]:
        """Each frame's last patch."""
        return COLUMNS * (np.arange(CELLS) + 1)

    def draw(self, games: Games) -> Float[np.ndarray, "n height width"]:
        """The frames in reading order, six to a row."""
        shades = np.array([0.6, 1.0, 0.0])[self._frames(games)]
        ruled = np.pad(shades, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
        sheet = ruled.reshape(-1, 7, 6, ROWS + 1, COLUMNS + 1).transpose(0, 1, 3, 2, 4)
        return sheet.reshape(len(games), 7 * (ROWS + 1), -1)[:, :-1, :-1]


WORLD = ConnectFour()
TEXT, IMAGE = Text(WORLD), Image(WORLD)
ENCODINGS = TEXT, IMAGE, Text(SmallConnectFour())
