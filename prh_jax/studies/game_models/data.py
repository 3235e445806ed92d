"""A study's games: those that its models train on, and others that they never see."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import UInt64

from prh_jax.errors import require
from prh_jax.studies.game_models.config import GameData, GameStudyConfig
from prh_jax.studies.game_rules import checks, registry
from prh_jax.studies.game_rules.encoding import Encoding
from prh_jax.studies.game_rules.world import Games, World

LOSS_GAMES = 1024
# Games are drawn in batches of one size, so that asking for more leaves the first ones the same.
_GAMES_A_DRAW = 4096
# A small world repeats its games. Sampling gives up after this many times the expected draws.
_PATIENCE = 20


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A world's games, split into training and held-out games.

    Attributes:
        encodings: Those that are compared.
        training: The games that the models learn from.
        held_out: At least `num_games` different games, none of which is a training game.
        evaluation: The held-out games on which the loss is measured, in whole batches. A likely
            game may come twice, as it does in training.
        notes: What the user should know about the encodings.
    """

    encodings: list[Encoding]
    training: Games
    held_out: Games
    evaluation: Games
    notes: list[str]

    @property
    def world(self) -> World:
        return self.encodings[0].world

    @property
    def is_built_in(self) -> bool:
        return all(map(registry.is_built_in, self.encodings))

    @property
    def least_loss(self) -> float:
        return float(self.world.least_loss(self.evaluation))

    def describe(self) -> dict[str, Any]:
        """The world's entry in `results.json`, so that a report needs none of the world's code."""
        listed = self.world.all_games()
        return {
            "title": str(self.world.title or self.world.name),
            "encodings": [each.name for each in self.encodings],
            "board_shape": np.shape(self.world.start()),
            "num_games": None if listed is None else len(listed),
        }


def split(games: Games, train_fraction: float, seed: int) -> list[Games]:
    """The training games and the held-out games, each in random order."""
    shuffled = np.random.default_rng(seed).permutation(games)
    return np.split(shuffled, [round(len(games) * train_fraction)])


def _hashes(games: Games, seed: int) -> UInt64[np.ndarray, " n"]:
    """A 64-bit hash of each game's moves and `seed`."""
    mixed = np.full(len(games), seed % 2**64, np.uint64)
    for moves in games.T:
        mixed = (mixed + (moves.astype(np.int64) + 2).astype(np.uint64)) * np.uint64(
            0xBF58476D1CE4E5B9
        )
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(32)
    return mixed


def _distinct(games: Games) -> Games:
    return games[np.sort(np.unique(_hashes(games, 0), return_index=True)[1])]


def _draw(
    world: World, data: GameData, held_out: bool, count: int, keep: Callable = lambda games: games
) -> Games:
    """At least `count` sampled games from the training or held-out part, if there are so many.

    A game's hash says which part it belongs to, so no game is in both. Dropping the training games
    from a second sample would instead leave the held-out part short of likely games.
    """
    rng = np.random.default_rng([data.split_seed, held_out])
    share = 1 - data.train_fraction if held_out else data.train_fraction
    found = np.zeros((0, world.max_length), np.int8)
    for _ in range(_PATIENCE * int(1 + count / share / _GAMES_A_DRAW)):
        games = world.sample(_GAMES_A_DRAW, rng)
        games = checks.finished_games(world, games, "sample", _GAMES_A_DRAW)
        trains = _hashes(games, data.split_seed) / 2.0**64 < data.train_fraction
        found = keep(np.concatenate([found, games[trains != held_out]]))
        if len(found) >= count:
            break
    return found


def encodings_of(config: GameStudyConfig) -> list[Encoding]:
    return [registry.find(config.world, x, config.data.with_result) for x in config.encodings]


def load(config: GameStudyConfig) -> Dataset:
    """Checks the config's world and encodings, and splits the games."""
    return dataset_of(encodings_of(config), config.data, config.train.batch_size, config.num_games)


def dataset_of(
    encodings: list[Encoding], data: GameData, batch: int, num_games: int, wanted: int = 0
) -> Dataset:
    """Checks these encodings and their world, and holds out at least `num_games` games.

    It holds out `wanted` games, if that is more and the world has so many.
    """
    world, evaluated = encodings[0].world, -(-LOSS_GAMES // batch) * batch
    trial = checks.check_world(world)
    notes = [note for each in encodings for note in checks.check_encoding(each, trial)]
    if (listed := world.all_games()) is not None:
        games = checks.finished_games(world, listed, "all_games", None)
        require(
            len(_distinct(games)) == len(games),
            f"{type(world).__name__}.all_games lists a game twice; list each once.",
        )
        training, held_out = split(games, data.train_fraction, data.split_seed)
        evaluation = held_out
    else:
        training = _draw(world, data, False, data.train_games)[: data.train_games]
        held_out = _draw(world, data, True, max(num_games, wanted), _distinct)
        evaluation = _draw(world, data, True, evaluated)
    require(
        len(training),
        f"data.train_fraction={data.train_fraction} leaves no training games; raise it.",
    )
    require(
        len(held_out) >= num_games,
        f"num_games={num_games} exceeds the {len(held_out)} different held-out games found "
        f"in {world.name}; lower it or data.train_fraction.",
    )
    evaluation = np.resize(evaluation, (evaluated, world.max_length))
    return Dataset(encodings, training, held_out, evaluation, notes)
