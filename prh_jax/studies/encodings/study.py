"""Which encodings of the same games lead networks to converge, and which do not?"""

import functools
import itertools

import numpy as np
import pandas as pd
from etils import epath

from prh_jax.analysis import alignment
from prh_jax.errors import require
from prh_jax.models.transformer import residual_points
from prh_jax.studies import fitting
from prh_jax.studies.encodings import geometry, report, use
from prh_jax.studies.encodings.config import EncodingsConfig
from prh_jax.studies.game_models import data, networks, reading, sizes
from prh_jax.studies.game_models.data import Dataset
from prh_jax.studies.game_models.networks import Network
from prh_jax.studies.game_models.reading import Reader
from prh_jax.studies.game_rules import checks, rungs
from prh_jax.studies.game_rules.encoding import Encoding
from prh_jax.studies.game_rules.world import Games
from prh_jax.studies.result import Result
from prh_jax.studies.runs import Run, open_run
from prh_jax.training import loop
from prh_jax.workdir import tables
from prh_jax.workdir.tables import Tables

# One seed's networks, each with its reader, by the name of their encoding.
Networks = dict[str, tuple[Network, Reader]]

# Training stops at the first of this many evenly spaced steps where the loss is low enough.
_CHECKS = 8
# Sampled games are drawn this many times over, since some end early or begin as others do.
_SPARE = 3


@checks.blaming()
def run(config: EncodingsConfig, workdir: epath.PathLike) -> Result:
    """Trains a network on each encoding for each seed, and compares it with `one_token`'s."""
    at_once = check_memory(config)  # these first, so that a refused run leaves no workdir behind
    batch = config.train.batch_size
    wanted = _SPARE * _most_games(config)
    ours = data.dataset_of(config.encodings(), config.data, batch, config.num_games, wanted)
    other = data.dataset_of([rungs.negative_control(ours.world)], config.data, batch, 1)
    undecided = reading.undecided_games(ours.held_out, config.move)
    require(
        len(undecided) >= config.num_games,
        f"num_games={config.num_games} exceeds the {len(undecided)} different ways in which "
        f"held-out games play their first {config.move} moves; lower it, or raise move.",
    )
    games = undecided[: config.num_games]
    galleries = [x for x in config.gallery_sizes if 2 * config.analysis.k < x <= len(undecided) / 2]
    trained_on = [(each, dataset) for dataset in (ours, other) for each in dataset.encodings]
    with open_run(config, workdir) as run:
        run.note(*ours.notes)
        if not ours.is_built_in:
            run.use_own_code()
        parts: list[Tables] = []
        by_seed: dict[int, Networks] = {seed: {} for seed in config.seeds}
        for encoding, dataset in trained_on:
            reader = Reader(encoding, games, config.move)
            for network in _train(run, config, dataset, encoding, at_once):
                by_seed[network.seed][encoding.name] = network, reader
                parts.append(_competence(network, dataset.least_loss, config))
        for seed, models in by_seed.items():
            parts += [
                run.stage(f"alignment seed{seed}", _align, models, games, config),
                run.stage(f"layers seed{seed}", _layers, models, games, config),
                run.stage(f"use seed{seed}", _use, models, games, config),
            ]
            if galleries:
                given = models, undecided[: 2 * max(galleries)], galleries, config
                parts.append(run.stage(f"gallery sizes seed{seed}", _by_gallery, *given))
        made = tables.concat(parts)
        made["alignment"] = alignment.raw_scores(made["calibration"])
        made["verdict"] = geometry.judge(made["calibration"])
        if galleries:
            made["gallery_verdict"] = geometry.judge(made["gallery_sizes"], "n")
        about = {"optimum": ours.least_loss, "world": ours.describe()}
        return run.finish([made, _summarise(made, config)], report.build, **about)


def _most_games(config: EncodingsConfig) -> int:
    """Half of a gallery's games choose the pair of layers, and the others are scored."""
    return max(config.num_games, 2 * max(config.gallery_sizes, default=0))


def check_memory(config: EncodingsConfig) -> int:
    """Refuses a run that does not fit. Returns how many seeds should train side by side."""
    encodings, points = config.encodings(), residual_points(config.model.layers)
    encodings.append(rungs.negative_control(encodings[0].world))
    # Each network, trained and untrained, is held at every turn and in eight views.
    copies = 2 * len(encodings) * (config.move + 3 + 8)
    # For the galleries, one is read at every turn, and all are held at the deciding token.
    reading_all = (2 * config.move + 6 + len(encodings)) * _most_games(config) // config.num_games
    copies = max(copies, reading_all)
    return sizes.check(config, encodings, [config.model.width], points[1:], copies)


def _excess(trained: loop.Trained, optimum: float) -> float:
    return float(trained.history["eval_loss"].iloc[-1]) - optimum


def _train(
    run: Run, config: EncodingsConfig, dataset: Dataset, encoding: Encoding, at_once: int
) -> list[Network]:
    def competent(trained: loop.Trained) -> bool:
        return _excess(trained, dataset.least_loss) <= config.target_excess

    stops = {-(-config.train.steps * i // _CHECKS) for i in range(1, _CHECKS)}
    steps = networks.checkpoint_steps(config.train.steps, config.num_checkpoints)
    tasks = networks.tasks_of(run, config, dataset, encoding, config.seeds, steps)
    trained = fitting.fit(run, tasks, config.train, at_once, stops, competent)
    return [Network(each, encoding) for each in trained]


def _competence(network: Network, optimum: float, config: EncodingsConfig) -> Tables:
    trained, excess = network.trained, _excess(network.trained, optimum)
    row = {"steps": trained.steps, "excess_loss": excess, "reached": excess <= config.target_excess}
    return {
        "training": trained.history.assign(excess_loss=trained.history["eval_loss"] - optimum),
        "competence": pd.DataFrame([{**trained.keys, **row}]),
    }


def _align(models: Networks, games: Games, config: EncodingsConfig) -> Tables:
    """Scores at the deciding token for every checkpoint; for other readouts, the first and last."""
    parts = []
    for step in networks.checkpoint_steps(config.train.steps, config.num_checkpoints):
        read = {
            name: reader.read(network, step).sides for name, (network, reader) in models.items()
        }
        readouts = reading.READOUTS if step in (0, config.train.steps) else reading.READOUTS[:1]
        parts += [
            geometry.best_pair(read[a][x], read[b][x], games, config).assign(readout=x, step=step)
            for x in readouts
            for a, b in config.pairs()
        ]
    return {"calibration": pd.concat(parts)}


def _by_gallery(
    models: Networks, games: Games, counts: list[int], config: EncodingsConfig
) -> Tables:
    """Scores at the deciding token, before and after training, among each count of games."""
    readers = {name: Reader(x.encoding, games, config.move) for name, (x, _) in models.items()}
    parts = []
    for step in (0, config.train.steps):
        read = {x: readers[x].read(models[x][0], step).sides["decision"] for x in models}
        for count, (a, b) in itertools.product(counts, config.pairs()):
            rows = np.arange(2 * count)
            found = geometry.best_pair(read[a].take(rows), read[b].take(rows), games[rows], config)
            parts.append(found.assign(readout="decision", step=step))
    return {"gallery_sizes": pd.concat(parts)}


def _layers(models: Networks, games: Games, config: EncodingsConfig) -> Tables:
    @functools.cache
    def views(name: str, step: int) -> geometry.Views:
        network, reader = models[name]
        return geometry.views(reader.read(network, step), reader, games, config)

    parts = [
        geometry.by_layer(views(a, step), views(b, step), games, config)
        for step in (config.train.steps, 0)
        for a, b in config.pairs()
    ]
    return {"layers": pd.concat(parts)}


def _use(models: Networks, games: Games, config: EncodingsConfig) -> Tables:
    """Stitches and patches each network into `one_token`'s, itself included as an upper bound."""
    end, (anchor, reader) = config.train.steps, models[rungs.OneToken.name]
    host = use.Host(anchor, reader.read(anchor, end), games, config.move)
    parts = [
        host.test(name, reader.read(network, end), reader.read(network, 0))
        for name, (network, reader) in models.items()
    ]
    return {"use": pd.concat(parts)}


def _summarise(made: Tables, config: EncodingsConfig) -> Tables:
    rows = [
        (f"{x.model} excess loss", x.seed, x.excess_loss) for x in made["competence"].itertuples()
    ]
    table = made["calibration"]
    ends = table["step"].isin([0, config.train.steps]) & (table["readout"] == "decision")
    for row in table[ends & (table["metric"] == config.metrics[0])].itertuples():
        name = f"calibrated {row.metric}, {row.model_a} with {row.model_b}, {row.state_a}"
        rows.append((name, row.seed_a, row.calibrated))
    return {"summary": pd.DataFrame(rows, columns=["quantity", "seed", "value"])}
