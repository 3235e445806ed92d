"""An encoding: how a world's games are written as the tokens that a transformer predicts."""

import abc
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from prh_jax.errors import UserError, require
from prh_jax.studies.game_rules.world import Games, World, move_dtype, returned, turns

Tokens = Int[np.ndarray, "n time"]

# `encode` may build every state of every game, which for all the training games would be gigabytes.
_GAMES_AT_ONCE = 8192


class Encoding(abc.ABC):
    """A world's games as tokens. Subclass it, set two attributes, and write two methods.

    Every game becomes a row of token numbers of one length. The first token is the same in all
    rows, since the model is given it and predicts the others.

    Args:
        world: The world whose games are encoded. Methods find it as `self.world`.

    Attributes:
        name: What configs, tables and `load_model` call the encoding and its model: lower-case
            letters, digits and "_".
        vocabulary: A symbol for each token number, with which the report spells games. A string
            is a sequence of one-character symbols.

    Example:
        >>> from prh_jax.games import TicTacToe
        >>> class Cells(Encoding):  # a start token, then one token for each move
        ...     name, vocabulary = "cells", ";.abcdefghi"
        ...     def encode(self, games):
        ...         return np.pad(games + 2, ((0, 0), (1, 0)))
        ...     def decided_at(self, games):
        ...         return 1 + np.arange(9)
        >>> cells = Cells(TicTacToe())
        >>> cells.spell(cells.encode(cells.world.parse(["X22 O11 X33"])))
        [';eai......']
    """

    name: str
    vocabulary: Sequence[str]

    def __init__(self, world: World) -> None:
        self.world = world

    @abc.abstractmethod
    def encode(self, games: Games) -> Tokens:
        """The tokens of each game. A game may be unfinished, or have no moves at all."""

    @abc.abstractmethod
    def decided_at(self, games: Games) -> Int[np.ndarray, "#n max_length"]:
        """For each move, the position of the last token that writes it, where it is decided.

        Return one row if it serves every game. Entries past a game's last move are ignored.
        """

    def draw(self, games: Games) -> Float[np.ndarray, "n height width"] | None:
        """A picture of each game for the report, from 0 (black) to 1 (white); NaN draws a line."""
        return None

    def spell(self, tokens: Tokens) -> list[str]:
        """Each row of tokens in the vocabulary's symbols."""
        gap = " " * any(len(symbol) > 1 for symbol in self.vocabulary)
        return [gap.join(self.vocabulary[token] for token in row) for row in tokens]


def tokenise(encoding: Encoding, games: Games) -> Tokens:
    """`encoding.encode(games)`, checked, and in the smallest dtype that holds the vocabulary."""
    source, size = f"{type(encoding).__name__}.encode", len(encoding.vocabulary)
    parts: list[Tokens] = []
    for start in range(0, len(games), _GAMES_AT_ONCE):
        part = games[start : start + _GAMES_AT_ONCE].astype(int)
        time = parts[0].shape[1] if parts else None
        tokens = returned(encoding.encode(part), source, (len(part), time), "iu")
        if len(outside := tokens[(tokens < 0) | (tokens >= size)]):
            raise UserError(
                f"{source} returned the token {outside[0]}, but its vocabulary has {size} symbols; "
                f"tokens must be from 0 to {size - 1}, also where a game has ended."
            )
        parts.append(tokens.astype(np.min_scalar_type(-size)))
    return np.concatenate(parts)


def positions(
    encoding: Encoding, games: Games, played: Int[np.ndarray, " n"]
) -> Int[np.ndarray, " n"]:
    """The token position at which move number `played` of each game is complete; 0 for no move."""
    source, found = f"{type(encoding).__name__}.decided_at", encoding.decided_at(games.astype(int))
    shape = games.shape[1:] if np.ndim(found) == 1 else games.shape
    decided = np.broadcast_to(returned(found, source, shape, "iu"), games.shape)
    return np.where(played > 0, decided[np.arange(len(games)), played - 1], 0)


def continuations(
    games: Games, played: Int[np.ndarray, " n"] | int, legal: Bool[np.ndarray, "n num_moves"]
) -> tuple[Int[np.ndarray, " m"], Games]:
    """Extends each game of `played` moves by each legal move. Returns source rows and new games."""
    rows, moves = np.nonzero(legal)
    longer = games[rows]
    longer[np.arange(len(rows)), np.broadcast_to(played, len(games))[rows]] = moves
    return rows, longer


def decode(encoding: Encoding, tokens: Tokens) -> Games:
    """The finished games whose encodings best match the tokens, found greedily with `encode`.

    Each turn takes the legal move that writes the fewest wrong tokens; among equals, the one that
    writes the most, so that "12" is not read as "1".
    """
    world = encoding.world
    games = np.full((len(tokens), world.max_length), -1, move_dtype(world))
    for turn, _, legal in turns(world, games):
        if not legal.any():
            break
        rows, longer = continuations(games, turn, legal)
        before, after = tokenise(encoding, games)[rows], tokenise(encoding, longer)
        require(
            before.shape[1] == after.shape[1] == tokens.shape[1],
            f"{type(encoding).__name__}.encode returned rows of {before.shape[1]} tokens for games "
            f"of {turn} moves, and of {tokens.shape[1]} for finished ones; pad all to one length.",
        )
        written = before != after
        wrong = (written & (after != tokens[rows])).sum(axis=1)
        cost = np.full(legal.shape, np.inf)
        cost[legal] = wrong * (tokens.shape[1] + 1) - written.sum(axis=1)
        games[:, turn] = np.where(legal.any(axis=1), cost.argmin(axis=1), -1)
    return games


def is_game(encoding: Encoding, tokens: Tokens) -> Bool[np.ndarray, " n"]:
    """Whether each row is exactly the encoding of a finished game."""
    parts = np.array_split(tokens, -(-len(tokens) // 512))  # each row is tried with every move
    return np.concatenate(
        [(tokenise(encoding, decode(encoding, part)) == part).all(axis=1) for part in parts]
    )
