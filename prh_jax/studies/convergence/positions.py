"""Alignment and board probes move by move, read at the last token that writes each move."""

import itertools

import numpy as np
import pandas as pd
from jaxtyping import Int

from prh_jax.analysis import alignment, probing
from prh_jax.analysis.alignment import Null, Rows
from prh_jax.errors import require
from prh_jax.models.transformer import residual_points
from prh_jax.studies.convergence.config import ConvergenceConfig
from prh_jax.studies.game_models.data import Dataset
from prh_jax.studies.game_models.networks import Network
from prh_jax.studies.game_rules.world import Games, World, board_ids
from prh_jax.workdir.tables import Tables


def lasting_games(dataset: Dataset, config: ConvergenceConfig) -> Games:
    """Held-out games that last for all of `config.moves`, so that each move has the same rows."""
    last = max(config.moves)
    games = dataset.held_out[dataset.world.lengths(dataset.held_out) >= last][: config.num_games]
    require(
        len(games) > 2 * config.analysis.k + 2,
        f"Only {len(games)} held-out games last for {last} moves; lower moves, or raise num_games.",
    )
    return games


def align(pair: list[Network], games: Games, config: ConvergenceConfig) -> Tables:
    """One network against the other after each of `config.moves`."""
    rows = []
    for step, move in itertools.product((config.train.steps, 0), config.moves):
        a, b = (network.read(games, step, np.full(len(games), move))["last"] for network in pair)
        for metric in config.metrics:
            found = alignment.headline(a, b, metric, Null(), config, interval=False)
            rows.append(found.row | {"readout": f"move{move}", "move": move, "step": step})
    return {"moves": pd.DataFrame(rows)}


def board_targets(
    world: World, games: Games, played: Rows, rng: np.random.Generator
) -> dict[str, Int[np.ndarray, "n cells"]]:
    """Probe targets for the board after `played` moves: the world's labellings, and a control.

    The control, "shuffled", maps each distinct board to another at random, so a probe can only
    memorise it. That changes how common each class is, so it has its own majority baseline.
    """
    boards = world.states(games)[np.arange(len(games)), played - 1]
    distinct, position = np.unique(boards.reshape(len(games), -1), axis=0, return_inverse=True)
    targets = world.board_labels(boards, played) | {"shuffled": rng.permutation(distinct)[position]}
    return {name: labels.reshape(len(games), -1) for name, labels in targets.items()}


def probe(pair: list[Network], games: Games, config: ConvergenceConfig) -> Tables:
    """Probes of the board from the residual stream, at a random move so that both players occur."""
    world, rng = pair[0].encoding.world, np.random.default_rng(pair[0].seed)
    moves = rng.integers(1, world.lengths(games), endpoint=True)
    targets = board_targets(world, games, moves, rng)
    groups = board_ids(world.states(games)[np.arange(len(games)), moves - 1])
    points = residual_points(config.model.layers)
    rows = []
    for network, step in itertools.product(pair, (config.train.steps, 0)):
        side = network.read(games, step, moves)["last"].only(*points)
        for target, labels in targets.items():
            table = probing.probe_points(
                side, labels, groups, config.probe.num_folds, config.probe.c
            )
            rows.append(table.assign(readout="move", target=target, step=step))
    return {"probes": pd.concat(rows)}
