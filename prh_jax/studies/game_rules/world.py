"""A world: the rules of a game, from which its games, states and facts all follow."""

import abc
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.errors import UserError, require

# A game is a row of move numbers, with -1 after its last move.
Games = Int[np.ndarray, "n max_length"]
States = Int[np.ndarray, "n *board"]


class World(abc.ABC):
    """The rules of a game. Subclass it, set three attributes, and write three methods.

    A move is a number from 0 to `num_moves` - 1. A game is a row of `max_length` moves, with -1
    after its last. A state is an array of small integers from 0, such as a board; probes predict
    each of its cells. `start`, `legal_moves` and `play` are the rules, and the last two work on a
    batch of states. A game ends when no move is legal, or after `max_length` moves.

    Unless `move_weights` gives other odds, each move is drawn uniformly from the legal ones, so the
    least possible loss is

        mean over games of the sum over their turns of ln(number of legal moves).

    Attributes:
        name: What configs and checkpoints call the world: lower-case letters, digits and "_".
        num_moves: How many different moves there are.
        max_length: The most moves in one game.
        title: What the report calls the world. The default is its name.
        move_names: How each move is written for `parse`. The default is its number.

    Example:
        >>> class Queue(World):  # three people arrive in any order; the state is each one's place
        ...     name, num_moves, max_length = "queue", 3, 3
        ...     def start(self):
        ...         return np.zeros(3, int)
        ...     def legal_moves(self, states, turn):
        ...         return states == 0
        ...     def play(self, states, moves, turn):
        ...         states[np.arange(len(states)), moves] = turn + 1
        ...         return states
        >>> games = Queue().parse(["2 0 1"])
        >>> Queue().states(games)[0].tolist()
        [[0, 0, 1], [2, 0, 1], [2, 3, 1]]
        >>> round(Queue().least_loss(games), 4)  # ln 6
        1.7918
    """

    name: str
    num_moves: int
    max_length: int
    title: str = ""
    move_names: Sequence[str] = ()

    @abc.abstractmethod
    def start(self) -> Int[np.ndarray, "*board"]:
        """The state before the first move. The report draws it in this shape."""

    @abc.abstractmethod
    def legal_moves(self, states: States, turn: int) -> Bool[np.ndarray, "n num_moves"]:
        """Which moves each state allows after `turn` moves: none, where the game is over."""

    @abc.abstractmethod
    def play(self, states: States, moves: Int[np.ndarray, " n"], turn: int) -> States:
        """The states after one legal move each. `turn` counts from 0; `states` may be changed."""

    def move_weights(self, states: States, turn: int) -> Float[np.ndarray, "n num_moves"]:
        """How likely each legal move is to be drawn, as positive numbers on any scale."""
        return np.ones((len(states), self.num_moves))

    def all_games(self) -> Games | None:
        """Every finished game, if there are few enough to list; each is then equally likely."""
        return None

    def sample(self, count: int, rng: np.random.Generator) -> Games:
        """Draws `count` finished games with `rng` alone. Override `least_loss` with it."""
        if (listed := self.all_games()) is not None:
            return listed[rng.integers(len(listed), size=count)]
        games = np.full((count, self.max_length), -1, move_dtype(self))
        for turn, states, legal in turns(self, games):
            weights = _weights(self, states, legal, turn)
            # The argmax of uniform ** (1 / weight) picks each move in proportion to its weight.
            draws = rng.random(legal.shape) ** (weights.max(axis=1, keepdims=True) / weights)
            chosen = np.where(legal, draws, -1).argmax(axis=1)
            games[:, turn] = np.where(legal.any(axis=1), chosen, -1)
        return games

    def least_loss(self, games: Games) -> float:
        """The mean of -ln p(game) over `games`, in nats, where p is how `sample` draws them."""
        if (listed := self.all_games()) is not None:
            return math.log(len(listed))
        odds = []
        for turn, states, legal in turns(self, games):
            weights = _weights(self, states, legal, turn)
            played = weights[np.arange(len(games)), games[:, turn]]
            odds.append(np.where(legal.any(axis=1), (weights * legal).sum(axis=1) / played, 1))
        return float(np.log(odds).sum(axis=0).mean())

    def facts(self, games: Games) -> dict[str, np.ndarray]:
        """What layers are compared with, by name: an array with a row for each game.

        Integers are classes, and are made one-hot. Floats are used as they are.
        """
        return {"final_board": self.states(games)[:, -1], "length": self.lengths(games)}

    def board_labels(self, states: States, played: Int[np.ndarray, " n"]) -> dict[str, States]:
        """Ways to label the cells after `played` moves, which `convergence` probes in turn."""
        return {"board": states}

    def lengths(self, games: Games) -> Int[np.ndarray, " n"]:
        """The number of moves in each game."""
        return count_moves(games)

    def states(self, games: Games) -> Int[np.ndarray, "n max_length *board"]:
        """The state after each move. The last one repeats once a game has stopped."""
        after = [_start(self, len(games))]
        for turn in range(self.max_length):
            after.append(_play(self, after[-1], games[:, turn], turn))
        return np.stack(after[1:], axis=1)

    def parse(self, texts: Sequence[str]) -> Games:
        """Games, finished or not, from strings of `move_names` with spaces between."""
        numbers = {name: move for move, name in enumerate(names_of_moves(self))}
        games = np.full((len(texts), self.max_length), -1, move_dtype(self))
        for game, text in zip(games, texts, strict=True):
            if not isinstance(text, str):
                raise UserError(f"A game is one string of moves, not a value of {type(text)}.")
            words = text.split()
            require(
                0 < len(words) <= self.max_length,
                f"{_not_a_game(text)}: it has {len(words)} moves; give 1 to {self.max_length}.",
            )
            for word in words:
                if word not in numbers:
                    known = textwrap.shorten(" ".join(numbers), 60)
                    raise UserError(f"{_not_a_game(text)}: {word[:20]!r} is not one of {known}.")
            game[: len(words)] = [numbers[word] for word in words]
        if mistake := first_illegal_move(self, games):
            row, reason = mistake
            raise UserError(f"{_not_a_game(texts[row])}: {reason}.")
        return games


def _not_a_game(text: str) -> str:
    return f"{textwrap.shorten(text, 60)!r} is not a game"


def names_of_moves(world: World) -> list[str]:
    return list(world.move_names) or [str(move) for move in range(world.num_moves)]


def move_dtype(world: World) -> np.dtype:
    return np.min_scalar_type(-world.num_moves)


def returned(value: Any, source: str, shape: tuple[int | None, ...], kinds: str) -> np.ndarray:
    """A user's `value` as an array. Refuses another shape (None is any size) or dtype kind."""
    wanted = {"b": "booleans", "iu": "integers", "fiu": "numbers"}[kinds]
    wanted += f" of shape {shape}".replace("None", "any")
    try:
        array = np.asarray(value)
    except ValueError:
        raise UserError(
            f"{source} returned rows of unequal length; pad them to {wanted}."
        ) from None
    fits = array.ndim == len(shape) and all(
        size in (None, found) for size, found in zip(shape, array.shape, strict=True)
    )
    if not fits or array.dtype.kind not in kinds:
        found = "None" if value is None else f"{array.dtype} of shape {array.shape}"
        raise UserError(f"{source} returned {found}; it must return {wanted}.")
    return array


def _start(world: World, count: int) -> States:
    return np.repeat(np.asarray(world.start())[None], count, axis=0)


def _play(world: World, states: States, moves: Int[np.ndarray, " n"], turn: int) -> States:
    """`world.play`, on the games that have a move at this turn."""
    rows, after = np.flatnonzero(moves >= 0), states.copy()
    if len(rows):
        # Moves are stored in a byte where they fit, and a user's arithmetic on that would overflow.
        played = world.play(states[rows], moves[rows].astype(int), turn)
        source = f"{type(world).__name__}.play"
        after[rows] = returned(played, source, (len(rows), *states.shape[1:]), "iu")
    return after


def _weights(
    world: World, states: States, legal: Bool[np.ndarray, "n num_moves"], turn: int
) -> Float[np.ndarray, "n num_moves"]:
    """`world.move_weights`, checked. Illegal moves get filler weights, which keep ratios finite."""
    rows, weights = np.flatnonzero(legal.any(axis=1)), np.ones(legal.shape)
    if len(rows):
        source = f"{type(world).__name__}.move_weights"
        given = returned(world.move_weights(states[rows], turn), source, legal[rows].shape, "fiu")
        require(
            (np.isfinite(given) & (given > 0))[legal[rows]].all(),
            f"{source} gave a legal move a weight that is not above 0; make such a move illegal.",
        )
        largest = np.where(legal[rows], given, 0).max(axis=1, keepdims=True)
        weights[rows] = np.where(legal[rows], given, largest)
    return weights


def turns(
    world: World, games: Games
) -> Iterator[tuple[int, States, Bool[np.ndarray, "n num_moves"]]]:
    """Yields each turn with the states and the legal moves before it.

    The turn's own moves are read only afterwards, so the caller may write them into `games`.
    """
    states, source = _start(world, len(games)), f"{type(world).__name__}.legal_moves"
    rows = np.arange(len(games))
    for turn in range(world.max_length):
        legal = np.zeros((len(games), world.num_moves), bool)
        if len(rows):
            allowed = world.legal_moves(states[rows], turn)
            legal[rows] = returned(allowed, source, (len(rows), world.num_moves), "b")
        yield turn, states, legal
        states = _play(world, states, games[:, turn], turn)
        rows = np.flatnonzero(games[:, turn] >= 0)


def first_illegal_move(world: World, games: Games) -> tuple[int, str] | None:
    """The row of a move that the rules do not allow, and the reason, if there is such a move."""
    for turn, _, legal in turns(world, games):
        moves = games[:, turn]
        if (illegal := (moves >= 0) & ~legal[np.arange(len(games)), moves]).any():
            row = int(illegal.argmax())
            cause = "" if legal[row].any() else ", since the game is over"
            return row, f"move {turn + 1} is illegal{cause}"
    return None


def count_moves(games: Games) -> Int[np.ndarray, " n"]:
    return (games >= 0).sum(axis=1)


def cut(games: Games, played: Int[np.ndarray, " n"] | int) -> Games:
    """The games as they stood after `played` moves."""
    return np.where(np.arange(games.shape[1]) < np.reshape(played, (-1, 1)), games, -1)


def one_hot(codes: Int[np.ndarray, "n ..."], classes: int) -> np.ndarray:
    """Each row's codes, one-hot and concatenated: [n, codes in a row x classes]."""
    return (codes[..., None] == np.arange(classes)).astype(np.float32).reshape(len(codes), -1)


def fact_features(world: World, games: Games) -> dict[str, np.ndarray]:
    """The world's facts as [n, d] features."""
    facts = {name: np.asarray(x) for name, x in world.facts(games).items()}
    return {
        name: x.astype(np.float32).reshape(len(x), -1)
        if x.dtype.kind == "f"
        else one_hot(x, int(x.max()) + 1)
        for name, x in facts.items()
    }


def board_ids(states: States) -> Int[np.ndarray, " n"]:
    """An integer for each row of `states`, equal where the states are equal."""
    # The numbers decide which fold a board falls in, so their order is part of the results.
    return np.unique(states.reshape(len(states), -1)[:, ::-1], axis=0, return_inverse=True)[1]
