"""Reading a network at the token where it decides the next move."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from prh_jax.analysis.alignment import Rows, Side
from prh_jax.models import readout
from prh_jax.models.transformer import residual_points
from prh_jax.studies.game_models.legality import legal_after
from prh_jax.studies.game_models.networks import Network
from prh_jax.studies.game_rules.encoding import Encoding, continuations, positions, tokenise
from prh_jax.studies.game_rules.world import Games, count_moves, cut, one_hot

READOUTS = ("decision", "last", "mean")


def undecided_games(held_out: Games, move: int) -> Games:
    """The games that last beyond `move` moves, with distinct prefixes: equal rows would tie."""
    lasting = held_out[count_moves(held_out) > move]
    return lasting[np.sort(np.unique(lasting[:, :move], axis=0, return_index=True)[1])]


def decision_tokens(encoding: Encoding, games: Games, played: int) -> Rows:
    """For each game, the first token position whose next token depends on the move to be played."""
    legal = legal_after(encoding.world, games, np.full(len(games), played))
    rows, longer = continuations(cut(games, played), played, legal)
    tokens = tokenise(encoding, longer)
    differs, time = tokens != tokens[np.searchsorted(rows, rows)], tokens.shape[1]
    first = np.full(len(games), time)
    np.minimum.at(first, rows, np.where(differs.any(axis=1), differs.argmax(axis=1), time))
    return first - 1


@dataclasses.dataclass(frozen=True)
class Reading:
    """A network's residual stream after each attention and each MLP.

    Attributes:
        sides: By readout: at the token that decides the next move, at the last token that writes
            the move before, and averaged over the whole game.
        by_turn: For each point, the stream at the token that decides each move so far.
        logits: The network's output at the deciding token.
    """

    sides: dict[str, Side]
    by_turn: dict[str, Float[np.ndarray, "n turns d"]]
    logits: Float[np.ndarray, "n vocabulary"]


def _at(model: nn.Module, params: PyTree, tokens: Array, places: Int[Array, "n places"]) -> PyTree:
    """For each residual point and the logits: the activations at `places`, and their mean."""
    _, points = model.apply(params, tokens)
    return {
        name: (jnp.take_along_axis(points[name], places[..., None], axis=1), points[name].mean(1))
        for name in (*residual_points(model.layers)[1:], "lm_head")
    }


class Reader:
    """Reads the networks of one encoding on the same games, after `move` moves."""

    def __init__(self, encoding: Encoding, games: Games, move: int) -> None:
        self.tokens = tokenise(encoding, games)
        deciding = [decision_tokens(encoding, games, played) for played in range(move + 1)]
        self.decision = deciding[-1]
        last = positions(encoding, games, np.full(len(games), move))
        self._places = np.column_stack([*deciding, last])

    def tokens_seen(self) -> Float[np.ndarray, "n features"]:
        """The tokens up to the deciding one, one-hot."""
        seen = np.where(np.arange(self.tokens.shape[1]) <= self.decision[:, None], self.tokens, -1)
        return one_hot(seen, int(seen.max()) + 1)

    def read(self, network: Network, step: int) -> Reading:
        """The network's activations at checkpoint `step`, or at its last if it stopped earlier."""
        model, step = network.trained.model, min(step, network.trained.steps)
        params = network.trained.params(step)
        found = readout.in_batches(_at, model, params, self.tokens, self._places)
        points, state = residual_points(model.layers)[1:], "trained" if step else "untrained"
        layers = {
            "decision": {point: found[point][0][:, -2] for point in points},
            "last": {point: found[point][0][:, -1] for point in points},
            "mean": {point: found[point][1] for point in points},
        }
        return Reading(
            sides={x: Side(network.encoding.name, state, network.seed, layers[x]) for x in layers},
            by_turn={point: found[point][0][:, :-1] for point in points},
            logits=found["lm_head"][0][:, -2],
        )
