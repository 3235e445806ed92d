"""Your own world or encoding, for the studies of games. See docs/extending.md. Loads no JAX."""

from prh_jax.studies.game_rules.connect_four import ConnectFour
from prh_jax.studies.game_rules.encoding import Encoding
from prh_jax.studies.game_rules.registry import register
from prh_jax.studies.game_rules.tictactoe import TicTacToe
from prh_jax.studies.game_rules.world import World

__all__ = ["ConnectFour", "Encoding", "TicTacToe", "World", "register"]
