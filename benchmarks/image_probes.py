"""Probes of the image model, as its recipe goes from ours to the write-up's, a step at a time.

    python -m benchmarks.image_probes [--steps 1000]

A curve counts as flat if no point reads the final board with an accuracy over 0.7. The write-up's
best is 0.63. docs/results.md has the findings.
"""

import argparse
from pathlib import Path

import pandas as pd

from prh_jax import cli
from prh_jax.analysis import probing
from prh_jax.config import GamesConfig
from prh_jax.studies import fitting
from prh_jax.studies.game_models import data, networks
from prh_jax.studies.runs import open_run

FOLDER, GAMES, FLAT = Path("runs/image_probes"), 2000, 0.7
# Each keeps the changes before it.
CHANGES = {
    "ours": {},
    "initializer": {"model.initializer": "nanogpt"},
    "tied_head": {"model.tied_head": "true"},
    "one_head": {"model.heads": "1"},
    "optimizer": {
        "train.optimizer": "adamw",
        "train.learning_rate": "3e-4",
        "train.schedule": "cosine",
        "train.final_rate_ratio": "0.1",
        "train.warmup_fraction": "0.2",
    },
    "width": {"model.width": "256"},
}


def curves(name: str, settings: dict[str, str | None]) -> pd.DataFrame:
    """The mean accuracy at each point, trained and untrained, by the `tictactoe` study's probes."""
    config = cli.read_request("tictactoe", settings).config
    assert isinstance(config, GamesConfig)
    dataset = data.load(config)
    games, image = dataset.held_out[:GAMES], dataset.encodings[1]
    board = dataset.world.states(games)[:, -1].reshape(len(games), -1)
    with open_run(config, FOLDER / name) as run:
        tasks = networks.tasks_of(run, config, dataset, image, [config.seed], ())
        (trained,) = fitting.fit(run, tasks, config.train, 1)
    sides = (networks.Network(trained, image).read(games, step)["mean"] for step in (None, 0))
    probe = config.probe
    table = pd.concat(probing.probe_points(x, board, None, probe.num_folds, probe.c) for x in sides)
    means = table.groupby(["state", "point"], sort=False)["accuracy"].mean().reset_index()
    excess = trained.history["eval_loss"].iloc[-1] - dataset.least_loss
    return means.assign(change=name, excess_loss=excess)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="1000")
    settings, parts = {"train.steps": parser.parse_args().steps}, []
    for name, change in CHANGES.items():
        settings |= change
        parts.append(curves(name, settings))
        pd.concat(parts).to_csv(FOLDER / "curves.csv", index=False)
        best = parts[-1].groupby("state")["accuracy"].max()
        verdict = "flat" if best["trained"] <= FLAT else "not flat"
        print(f"{name}: {verdict}; the best accuracy is {best.round(3).to_dict()}", flush=True)


if __name__ == "__main__":
    main()
