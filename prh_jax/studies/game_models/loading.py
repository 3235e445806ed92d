"""`TrainedModel.activations` for a transformer: checks the games, tokenises them and runs it."""

from typing import Any

import flax.linen as nn
import numpy as np
from jaxtyping import Float, PyTree

from prh_jax.errors import UserError, require
from prh_jax.models import readout
from prh_jax.studies.game_models.config import READOUTS
from prh_jax.studies.game_rules.encoding import Encoding, positions, tokenise
from prh_jax.studies.game_rules.world import Games, World, first_illegal_move, move_dtype


def _checked(games: np.ndarray, world: World) -> Games:
    stopped = games < 0
    require(
        games.shape[1:] == (world.max_length,)
        and ((games >= -1) & (games < world.num_moves)).all()
        and not (stopped[:, 0].any() or (stopped[:, :-1] & ~stopped[:, 1:]).any()),
        f"An array of games has {world.max_length} columns of moves from 0 to "
        f"{world.num_moves - 1}, with -1 only after a game's last move.",
    )
    if mistake := first_illegal_move(world, games):
        row, reason = mistake
        raise UserError(f"Row {row} is not a game: {reason}.")
    return games.astype(move_dtype(world))


def read_games(
    module: nn.Module, params: PyTree, encoding: Encoding, texts: Any, how: str
) -> dict[str, Float[np.ndarray, "n d"]]:
    """The activations at every point for one game, or several, as strings or as an array."""
    require(how in READOUTS, f"readout={how!r} is not one of {', '.join(READOUTS)}.")
    if isinstance(texts, np.ndarray) and texts.dtype.kind in "iu":
        games = _checked(texts, encoding.world)
    else:
        games = encoding.world.parse([texts] if isinstance(texts, str) else list(texts))
    require(len(games), "There are no games to read; give at least one.")
    places = {"last": positions(encoding, games, encoding.world.lengths(games))}
    return readout.read_tokens(module, params, tokenise(encoding, games), places)[how]
