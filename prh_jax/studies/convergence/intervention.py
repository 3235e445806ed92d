"""Does the text model use its board? Adds a probe's direction to its residual stream, to see.

A move is spelled `X22`: the model predicts the row at the player's token, and the column at the
row's. A "push" adds, at each of those tokens, the direction of a probe for "this cell is taken".
"""

import dataclasses
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int, PyTree

from prh_jax import probes
from prh_jax.analysis.alignment import Rows
from prh_jax.models import readout
from prh_jax.models.transformer import residual_points
from prh_jax.studies.convergence.config import ConvergenceConfig
from prh_jax.studies.game_models.networks import Network
from prh_jax.studies.game_rules.encoding import Encoding
from prh_jax.studies.game_rules.tictactoe import EMPTY, TEXT, WORLD
from prh_jax.studies.game_rules.world import Games, cut
from prh_jax.workdir.tables import Tables


def applies_to(encoding: Encoding) -> bool:
    return (encoding.world.name, encoding.name) == (WORLD.name, TEXT.name)


@dataclasses.dataclass(frozen=True)
class Questions:
    """Game prefixes, each followed by a move on a random cell, which may be free or taken."""

    tokens: Int[np.ndarray, "n time"]
    places: Int[np.ndarray, "n 2"]  # token positions of that move's player and row
    cell: Rows
    taken: Int[np.ndarray, "n 9"]

    @classmethod
    def of(cls, games: Games, rng: np.random.Generator) -> "Questions":
        rows, played = np.arange(len(games)), rng.integers(1, WORLD.lengths(games))
        taken = (WORLD.states(games)[rows, played - 1] != EMPTY).reshape(-1, 9).astype(int)
        cell = rng.integers(9, size=len(games))
        asked = cut(games, played)
        asked[rows, played] = cell
        return cls(TEXT.encode(asked), 4 * played[:, None] + [1, 2], cell, taken)


def move_probability(
    model: nn.Module, params: PyTree, tokens: Array, places: Array, pushes: dict[str, Array]
) -> Float[Array, " n"]:
    """P(row) P(column | row) of each asked move, with [n, 2, width] `pushes` added by point."""
    at = jax.nn.one_hot(places, tokens.shape[1])
    spread = {point: jnp.einsum("npt,npd->ntd", at, push) for point, push in pushes.items()}
    logits, _ = model.apply(params, tokens, spread)
    rows = jnp.arange(len(tokens))[:, None]
    return jax.nn.softmax(logits)[rows, places, tokens[rows, places + 1]].prod(axis=1)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(min=1e-30)


def probe_directions(
    x: np.ndarray, taken: np.ndarray, c: float
) -> tuple[Float[np.ndarray, "9 d"], float]:
    """Unit vectors towards "taken" for each cell, and the typical length of the centred rows."""
    x = x - x.mean(axis=0)
    spread = float(np.sqrt(np.square(x).sum(axis=1).mean()))
    # Scaling each coordinate apart would give a direction in another space than the stream's.
    svm = probes.fit_linear_svm(x * x.shape[1] ** 0.5 / spread, taken, c=c, num_classes=2)
    return _unit(np.asarray(svm.weights)[:, 1]), spread


def push_cells(network: Network, games: Games, config: ConvergenceConfig) -> Tables:
    """The probability of playing a cell, before and after a push that says it is taken or free."""
    model, params, seed = network.trained.model, network.trained.params(), network.seed
    rng = np.random.default_rng(seed)
    fitting, asked = (Questions.of(half, rng) for half in np.array_split(games, 2))
    read = readout.read_tokens(
        model, params, fitting.tokens, dict(zip(("player", "row"), fitting.places.T, strict=True))
    )
    was_taken = asked.taken[np.arange(len(asked.cell)), asked.cell] == 1
    points, rows = residual_points(config.model.layers)[1:], []

    def probability(point: str, push: np.ndarray) -> np.ndarray:
        pushes = {each: (push * (each == point)).astype(np.float32) for each in points}
        return readout.in_batches(
            move_probability, model, params, asked.tokens, asked.places, pushes
        )

    for point in points:
        fits = [
            probe_directions(read[token][point], fitting.taken, config.probe.c)
            for token in ("player", "row")
        ]
        by_cell = np.stack([fit[0] for fit in fits], axis=1)
        spread = np.array([fit[1] for fit in fits])
        other = (asked.cell + rng.integers(1, 9, len(asked.cell))) % 9
        directions = {
            "probe": by_cell[asked.cell],
            "other_cell": by_cell[other],
            "random": _unit(rng.normal(size=by_cell[other].shape)),
        }
        scale = np.where(was_taken, -1, 1)[:, None, None] * spread[:, None]
        before = probability(point, 0 * directions["probe"])
        for (name, direction), size in itertools.product(directions.items(), config.push_sizes):
            after = probability(point, size * scale * direction)
            for action, chosen in (("fill", ~was_taken), ("empty", was_taken)):
                keys = {"point": point, "action": action, "direction": name, "size": size}
                rows.append(keys | {"before": before[chosen].mean(), "after": after[chosen].mean()})
    return {"interventions": pd.DataFrame(rows).assign(model="text", seed=seed)}
