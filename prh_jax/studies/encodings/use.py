"""Model stitching and activation patching: can `one_token`'s network use another's activations?

That network has one token for each move, so all of its activations at a layer can be replaced.
The other's are mapped into its space by ridge, fitted on half of the games and tested on the rest.
"""

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PyTree

from prh_jax import maps
from prh_jax.models import readout
from prh_jax.studies.game_models.legality import legal_after
from prh_jax.studies.game_models.networks import Network
from prh_jax.studies.game_models.reading import Reading
from prh_jax.studies.game_rules.encoding import tokenise
from prh_jax.studies.game_rules.world import Games

Stream = Float[np.ndarray, "n turns d"]


def _next_token(model: nn.Module, params: PyTree, tokens: Array, pushes: PyTree) -> Array:
    return jax.nn.softmax(model.apply(params, tokens, pushes)[0][:, -1])


def translate(source: Stream, target: Stream, shuffle: np.random.Generator | None = None) -> Stream:
    """The second half of `source`, mapped into `target`'s space by a fit on the first half.

    One matrix serves all turns, and each turn has its own offset. With `shuffle`, the map is fitted
    on randomly paired games, as a control.
    """
    half = len(source) // 2
    source = source - source[:half].mean(axis=0)
    offsets = target[:half].mean(axis=0)
    wanted = target[:half] - offsets
    wanted = wanted if shuffle is None else shuffle.permutation(wanted)
    fitted = maps.fit(np.concatenate(source[:half]), np.concatenate(wanted))
    mapped = fitted.transform(np.concatenate(source[half:]))
    return offsets + np.reshape(mapped, target[half:].shape)


class Host:
    """The trained `one_token` network, ready to have its activations replaced in the test games."""

    def __init__(self, network: Network, own: Reading, games: Games, move: int) -> None:
        self._model, self._params = network.trained.model, network.trained.params()
        self._own, self._half, self._seed = own.by_turn, len(games) // 2, network.seed
        tested = games[self._half :]
        self._tokens = tokenise(network.encoding, tested)[:, : move + 1]
        self._legal = legal_after(network.encoding.world, tested, np.full(len(tested), move))

    def _moves(self, point: str, stream: Stream) -> Float[np.ndarray, "n num_moves"]:
        """The probability of each next move, once `stream` replaces the last turns at `point`."""
        pushes = {name: np.zeros_like(x[self._half :]) for name, x in self._own.items()}
        turns = stream.shape[1]
        pushes[point][:, -turns:] = stream - self._own[point][self._half :, -turns:]
        found = readout.in_batches(_next_token, self._model, self._params, self._tokens, pushes)
        return found[:, -self._legal.shape[1] :]

    def stitched(self, point: str, source: Stream, shuffle: np.random.Generator | None) -> float:
        """The probability of a legal move, when mapped `source` replaces every token at `point`."""
        moves = self._moves(point, translate(source, self._own[point], shuffle))
        return float((moves * self._legal).sum(axis=1).mean())

    def patched(self, point: str, source: Stream, shuffle: np.random.Generator | None) -> float:
        """How far play follows a donor game, whose activation replaces only the deciding token's.

        Of the probability on moves that are legal in just one of the two games, this is the share
        on the donor's. It is 0 if the patch is ignored, and 0.5 if it carries no information.
        """
        mapped = translate(source[:, -1:], self._own[point][:, -1:], shuffle)
        moves, donor = self._moves(point, np.roll(mapped, 1, axis=0)), np.roll(self._legal, 1, 0)
        telling = moves[donor != self._legal].sum()
        return float(moves[donor & ~self._legal].sum() / telling) if telling else np.nan

    def test(self, name: str, trained: Reading, untrained: Reading) -> pd.DataFrame:
        """The rows of `use.csv` for the source `name`: trained, untrained and shuffled."""
        rng = np.random.default_rng(self._seed)
        sources = {
            "trained": (trained, None),
            "untrained": (untrained, None),
            "shuffled": (trained, rng),
        }
        return pd.DataFrame(
            {
                **{"model": name, "seed": self._seed, "source": state, "point": point},
                "stitched_legal": self.stitched(point, reading.by_turn[point], shuffle),
                "patch_followed": self.patched(point, reading.by_turn[point], shuffle),
            }
            for state, (reading, shuffle) in sources.items()
            for point in self._own
        )
