"""Training a transformer on one encoding of the games, and reading it."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from prh_jax.analysis.alignment import Rows, Side
from prh_jax.backend import cluster
from prh_jax.models import readout
from prh_jax.models.transformer import Transformer
from prh_jax.studies import fitting
from prh_jax.studies.game_models import cards
from prh_jax.studies.game_models.config import GameStudyConfig, TransformerStudyConfig
from prh_jax.studies.game_models.data import Dataset
from prh_jax.studies.game_rules.encoding import Encoding, is_game, positions, tokenise
from prh_jax.studies.game_rules.world import Games, one_hot
from prh_jax.studies.runs import Run
from prh_jax.training import loop, objectives
from prh_jax.training.trainee import Task


@dataclasses.dataclass(frozen=True)
class Network:
    """A trained transformer and the encoding that it reads."""

    trained: loop.Trained
    encoding: Encoding

    @property
    def seed(self) -> int:
        return self.trained.keys["seed"]

    def read(self, games: Games, step: int | None, played: Rows | None = None) -> dict[str, Side]:
        """Activations at checkpoint `step`: "mean" over tokens, and "last" at move `played`."""
        played = self.encoding.world.lengths(games) if played is None else played
        places = {"last": positions(self.encoding, games, played)}
        tokens = tokenise(self.encoding, games)
        read = readout.read_tokens(self.trained.model, self.trained.params(step), tokens, places)
        state = "untrained" if step == 0 else "trained"
        return {name: Side(self.encoding.name, state, self.seed, x) for name, x in read.items()}

    def legal_share(self, games: Games, count: int) -> float:
        """The share of `count` sampled sequences that are legal games; `games` gives token 0."""
        start = int(tokenise(self.encoding, games[:1])[0, 0])
        tokens = readout.sample(self.trained.model, self.trained.params(), start, count, self.seed)
        return float(is_game(self.encoding, tokens).mean())


def checkpoint_steps(steps: int, count: int) -> list[int]:
    """`count` steps to measure at: 0, then log-spaced from a hundredth of `steps` to the end."""
    spaced = np.geomspace(steps, steps / 100, count - 1)
    return sorted({0, *spaced.round().astype(int).tolist()})


def tasks_of(
    run: Run,
    config: TransformerStudyConfig,
    dataset: Dataset,
    encoding: Encoding,
    seeds: Sequence[int],
    snapshots: Collection[int],
    **shape: Any,
) -> list[Task]:
    """A transformer of this encoding to train, for each seed. `shape` overrides `config.model`."""
    model, batch_size = dataclasses.replace(config.model, **shape), config.train.batch_size
    tokens, held_out = tokenise(encoding, dataset.training), tokenise(encoding, dataset.evaluation)
    first = Task(
        keys={"model": encoding.name, **shape},
        model=Transformer(len(encoding.vocabulary), tokens.shape[1], **dataclasses.asdict(model)),
        objective=objectives.NextToken(),
        draw=lambda rng: tokens[rng.integers(len(tokens), size=batch_size)],
        held_out=list(held_out.reshape(-1, batch_size, tokens.shape[1])),
        snapshots=snapshots,
    )

    def of_seed(seed: int) -> Task:
        task = dataclasses.replace(first, keys={**first.keys, "seed": seed})
        folder = run.path / "checkpoints" / task.name
        card = cluster.from_leader(
            lambda: cards.entries(folder, encoding, dataset.training, tokens)
        )
        return dataclasses.replace(task, card=card)

    return [of_seed(seed) for seed in seeds]


def pairs(
    run: Run,
    config: GameStudyConfig,
    dataset: Dataset,
    at_once: int,
    snapshots: Collection[int] = (),
    **shape: int,
) -> Iterator[tuple[int, list[Network]]]:
    """Each seed with its two networks, which are trained `at_once` seeds at a time, as needed.

    `shape` overrides `config.model`, and joins the networks' keys.
    """
    for start in range(0, config.num_seeds, at_once):
        seeds, sides = config.seeds[start : start + at_once], []
        for encoding in dataset.encodings:
            tasks = tasks_of(run, config, dataset, encoding, seeds, snapshots, **shape)
            trained = fitting.fit(run, tasks, config.train_for(encoding.name), at_once)
            sides.append([Network(each, encoding) for each in trained])
        yield from zip(seeds, map(list, zip(*sides, strict=True)), strict=True)


def raw_tokens(encoding: Encoding, games: Games, seed: int) -> Side:
    """The input itself as a representation: every token, one-hot."""
    features = one_hot(tokenise(encoding, games), len(encoding.vocabulary))
    return Side(f"{encoding.name}_tokens", "untrained", seed, {"input": features})
