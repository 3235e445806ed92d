"""How well a model keeps the rules: the probability that the next move it writes is legal."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from prh_jax.models import readout
from prh_jax.studies.game_rules.encoding import Encoding, Tokens, continuations, positions, tokenise
from prh_jax.studies.game_rules.world import Games, World, cut, turns


def legal_after(
    world: World, games: Games, played: Int[np.ndarray, " n"]
) -> Bool[np.ndarray, "n num_moves"]:
    """The moves that each game allows after `played` of its moves."""
    found = np.zeros((len(games), world.num_moves), bool)
    for turn, _, legal in turns(world, games):
        found[played == turn] = legal[played == turn]
    return found


@dataclasses.dataclass(frozen=True)
class LegalMoves:
    """Every legal move in some positions, written out as tokens.

    Attributes:
        position: Which position each row continues.
        tokens: The position's real game, with the row's move in place of the real next one.
        scored: The tokens that write that move.
    """

    position: Int[np.ndarray, " m"]
    tokens: Tokens
    scored: Bool[np.ndarray, "m time"]

    @classmethod
    def of(
        cls, encoding: Encoding, games: Games, played: Int[np.ndarray, " n"]
    ) -> "LegalMoves | None":
        """Returns None if later moves overwrite a move's tokens: it cannot be scored alone."""
        so_far = cut(games, played)
        rows, longer = continuations(so_far, played, legal_after(encoding.world, games, played))
        real, before = tokenise(encoding, games)[rows], tokenise(encoding, so_far)[rows]
        after, time = tokenise(encoding, longer), np.arange(real.shape[1])
        start = positions(encoding, so_far, played)[rows, None]
        end = positions(encoding, longer, played[rows] + 1)[:, None]
        is_real = (longer == cut(games, played + 1)[rows]).all(axis=1)
        if ((after == real) | (time > end))[is_real].all():
            # The moves are written one after another, so all tokens since the last one count.
            own = time > start
        else:
            # They are interleaved, as boards side by side are when a sheet is scanned by rows.
            changed = np.zeros((len(games), len(time)), bool)
            np.logical_or.at(changed, rows, after != before)
            own = changed[rows]
        scored = own & (time <= end)
        if (scored & (after != real))[is_real].any():
            return None
        tokens = np.where(scored, after, real)
        # Moves that an encoding writes alike would otherwise be counted once each.
        first = np.unique(np.column_stack([rows, tokens, scored]), axis=0, return_index=True)[1]
        return cls(rows[first], tokens[first], scored[first])

    def probability(self, model: nn.Module, params: PyTree) -> float:
        """The probability of each move's tokens, summed within a position, then averaged."""
        each = readout.in_batches(_probability, model, params, self.tokens, self.scored)
        return float(np.bincount(self.position, each).mean())


def _probability(
    model: nn.Module,
    params: PyTree,
    tokens: Int[Array, "batch time"],
    scored: Bool[Array, "batch time"],
) -> Float[Array, " batch"]:
    log_p = jax.nn.log_softmax(model.apply(params, tokens[:, :-1])[0])
    chosen = jnp.take_along_axis(log_p, tokens[:, 1:, None].astype(int), axis=2)[..., 0]
    return jnp.exp(chosen.sum(axis=1, where=scored[:, 1:]))
