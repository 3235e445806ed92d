"""Tic-Tac-Toe as a world, with its encodings: move text, and pictures of the boards.

A move is a cell, from 0 to 8 by rows. X moves first.
"""

import functools
import textwrap
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.errors import UserError, require
from prh_jax.studies.game_rules.encoding import Encoding, Tokens
from prh_jax.studies.game_rules.world import Games, States, World

X, O, EMPTY = 0, 1, 2  # noqa: E741
X_WINS, O_WINS, DRAW, UNFINISHED = 0, 1, 2, 3
RESULTS = ("1-0", "0-1", "1/2-1/2")

_CELLS = [row + column for row in "123" for column in "123"]
# A player's cells are kept as a number with one bit for each; an octal digit is then a row.
_BITS = 1 << np.arange(9)
_LINES = np.array([0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124])
_HAS_LINE = (np.arange(512)[:, None] & _LINES == _LINES).any(axis=1)


class TicTacToe(World):
    """Tic-Tac-Toe, in which each of the 255,168 games is equally likely.

    A move is a cell, from 0 to 8 by rows. A state is the 3 x 3 board, with 0 for X, 1 for O and 2
    for an empty cell. Games are written as "X22 O32 X31": the player, the row and the column.

    Example:
        >>> world = TicTacToe()
        >>> games = world.parse(["X22 O32 X31"])
        >>> games.tolist()
        [[4, 7, 6, -1, -1, -1, -1, -1, -1]]
        >>> world.states(games)[0, -1].tolist()
        [[2, 2, 2], [2, 0, 2], [0, 1, 2]]
    """

    name, title = "tictactoe", "Tic-Tac-Toe"
    num_moves = max_length = 9

    def start(self) -> Int[np.ndarray, "3 3"]:
        return np.full((3, 3), EMPTY, np.int8)

    def legal_moves(self, states: States, turn: int) -> Bool[np.ndarray, "n 9"]:
        cells = states.reshape(-1, 9)
        won = _HAS_LINE[(cells == (turn - 1) % 2) @ _BITS]
        return (cells == EMPTY) & ~won[:, None]

    def play(self, states: States, moves: Int[np.ndarray, " n"], turn: int) -> States:
        states[np.arange(len(states)), moves // 3, moves % 3] = turn % 2
        return states

    def all_games(self) -> Games:
        """All 255,168 games, shortest first."""
        return _all_games()

    def facts(self, games: Games) -> dict[str, np.ndarray]:
        boards = self.states(games)
        return {
            "final_board": boards[:, -1],
            # For each cell, how many moves it stayed empty.
            "move_order": (boards == EMPTY).sum(axis=1).astype(np.float32),
            "length": self.lengths(games),
            "outcome": outcomes(games),
        }

    def board_labels(self, states: States, played: Int[np.ndarray, " n"]) -> dict[str, States]:
        """As X, O or empty; and as mine, theirs or empty, where "mine" has just moved."""
        swapped = (states != EMPTY) & (played[:, None, None] % 2 == 0)
        return {"x_o_empty": states, "mine_theirs_empty": np.where(swapped, 1 - states, states)}

    def parse(self, texts: Iterable[str]) -> Games:
        """Games, finished or not, from text such as `X22 O32 X31`. A true result may follow."""
        return np.array([_parse_game(text) for text in texts], np.int8).reshape(-1, 9)


class Text(Encoding):
    """`;X22 O32 X31 ...`, padded with spaces to 37 tokens, or to 44 `with_result`.

    An unfinished game has no result, so only spaces follow its last move.
    """

    name, vocabulary = "text", "; 0123XO/-"

    def __init__(self, world: World, with_result: bool = False) -> None:
        super().__init__(world)
        self.with_result = with_result

    def _ids(self, text: str) -> list[int]:
        return [self.vocabulary.index(character) for character in text]

    def encode(self, games: Games) -> Tokens:
        start, space = self._ids("; ")
        # By player, then by move; the move -1 takes the last word, which is blank.
        words = [[*(self._ids(f"{who}{cell} ") for cell in _CELLS), [space] * 4] for who in "XO"]
        tokens = np.full((len(games), 44 if self.with_result else 37), space, np.int8)
        tokens[:, 0] = start
        tokens[:, 1:37] = np.array(words, np.int8)[np.arange(9) % 2, games].reshape(-1, 36)
        if self.with_result:
            spelled = np.array([self._ids(result.ljust(7)) for result in (*RESULTS, "")], np.int8)
            places = 4 * self.world.lengths(games)[:, None] + 1 + np.arange(7)
            np.put_along_axis(tokens, places, spelled[outcomes(games)], axis=1)
        return tokens

    def decided_at(self, games: Games) -> Int[np.ndarray, " 9"]:
        """Each move's column digit."""
        return 4 * np.arange(9) + 3


class Image(Encoding):
    """A 3 x 3 sheet of the boards after each move, grey after the last, scanned by pixel row."""

    # b(lanc) is X, n(oir) is O and g(ris) is empty, so a cell's value is its token.
    name, vocabulary = "image", "bng;"

    def _boards(self, games: Games) -> Int[np.ndarray, "n 9 3 3"]:
        return np.where(games[:, :, None, None] >= 0, self.world.states(games), np.int8(EMPTY))

    def _sheets(self, games: Games) -> Int[np.ndarray, "n 9 9"]:
        boards = self._boards(games)
        return boards.reshape(-1, 3, 3, 3, 3).transpose(0, 1, 3, 2, 4).reshape(-1, 9, 9)

    def encode(self, games: Games) -> Tokens:
        pixels = self._sheets(games).reshape(-1, 81)
        return np.pad(pixels, ((0, 0), (1, 0)), constant_values=self.vocabulary.index(";"))

    def decided_at(self, games: Games) -> Int[np.ndarray, " 9"]:
        """Each board's last pixel. The upper rows of the boards beside it come before that."""
        sheet_row, sheet_column = np.divmod(np.arange(9), 3)
        return 1 + 9 * (3 * sheet_row + 2) + 3 * sheet_column + 2

    def draw(self, games: Games) -> Float[np.ndarray, "n height width"]:
        shades = np.array([1.0, 0.0, 0.6])[self._sheets(games)].repeat(3, axis=1).repeat(3, axis=2)
        return np.insert(np.insert(shades, [9, 18], np.nan, axis=1), [9, 18], np.nan, axis=2)


class BoardScan(Image):
    """The pixels of `image`, but scanned one whole board at a time."""

    name = "board_scan"

    def encode(self, games: Games) -> Tokens:
        start = self.vocabulary.index(";")
        return np.pad(self._boards(games).reshape(-1, 81), ((0, 0), (1, 0)), constant_values=start)

    def decided_at(self, games: Games) -> Int[np.ndarray, " 9"]:
        return 9 + 9 * np.arange(9)


WORLD = TicTacToe()
ENCODINGS = TEXT, IMAGE, BOARD_SCAN = Text(WORLD), Image(WORLD), BoardScan(WORLD)


@functools.cache
def _all_games() -> Games:
    games = np.full((1, 9), -1, np.int8)
    held = np.zeros((1, 2), np.int16)  # each player's cells, one bit a cell
    finished = []
    for move in range(9):
        parent, cell = np.nonzero(held.sum(axis=1)[:, None] >> np.arange(9) & 1 == 0)
        games, held = games[parent], held[parent]
        games[:, move] = cell
        held[:, move % 2] |= 1 << cell
        over = _HAS_LINE[held[:, move % 2]] | (move == 8)
        finished.append(games[over])
        games, held = games[~over], held[~over]
    result = np.concatenate(finished)
    result.flags.writeable = False
    return result


def outcomes(games: Games) -> Int[np.ndarray, " n"]:
    bits = np.where(games >= 0, 1 << games.clip(0).astype(np.int16), 0)
    wins = [_HAS_LINE[bits[:, player::2].sum(axis=1)] for player in (X, O)]
    return np.select([*wins, WORLD.lengths(games) == 9], [X_WINS, O_WINS, DRAW], UNFINISHED)


def _parse_game(text: str) -> list[int]:
    example = "as in 'X22 O32 X31'"
    if not isinstance(text, str):
        raise UserError(f"A game is one string, {example}, not a value of {type(text)}.")
    refusal = f"{textwrap.shorten(text, 60)!r} is not a game"
    moves = text.removeprefix(";").split()
    written = moves.pop() if moves and moves[-1] in RESULTS else None
    require(moves, f"{refusal}: it has no moves; write them {example}.")
    game: list[int] = []
    held, result = [0, 0], None  # each player's cells, one bit a cell
    for turn, move in enumerate(moves):
        player = turn % 2
        require(not result, f"{refusal}: it ends {result} at move {turn}; remove what follows.")
        require(
            move[0] == "XO"[player] and move[1:] in _CELLS,
            f"{refusal}: move {turn + 1} must be {'XO'[player]}, then a row and a column from 1 "
            f"to 3, {example}.",
        )
        cell = _CELLS.index(move[1:])
        require(cell not in game, f"{refusal}: move {turn + 1}, {move}, is on a taken cell.")
        game.append(cell)
        held[player] |= 1 << cell
        result = RESULTS[player] if _HAS_LINE[held[player]] else None
        result = result or (RESULTS[DRAW] if len(game) == 9 else None)
    require(
        written in (None, result),
        f"{refusal}: its moves give {result or 'no result yet'}; correct or remove {written}.",
    )
    return game + [-1] * (9 - len(game))
