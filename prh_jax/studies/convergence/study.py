"""Do the models of two encodings converge as they grow and learn, and towards what?"""

import dataclasses
import itertools

import numpy as np
import pandas as pd
from etils import epath

from prh_jax.analysis import alignment, verdict
from prh_jax.analysis.alignment import Null, Rows, Side
from prh_jax.models.transformer import probe_points, residual_points
from prh_jax.studies.convergence import intervention, positions, report
from prh_jax.studies.convergence.config import ConvergenceConfig
from prh_jax.studies.game_models import data, networks, sizes
from prh_jax.studies.game_models.networks import Network
from prh_jax.studies.game_rules import checks
from prh_jax.studies.game_rules.world import Games, fact_features
from prh_jax.studies.result import Result
from prh_jax.studies.runs import open_run
from prh_jax.workdir import tables
from prh_jax.workdir.tables import Tables


@checks.blaming()
def run(config: ConvergenceConfig, workdir: epath.PathLike) -> Result:
    """Trains a pair of models for each width and seed, and measures them as they learn."""
    # These three come first, so that a refused run leaves no workdir behind.
    at_once = check_memory(config)
    dataset = data.load(config)
    lasting = positions.lasting_games(dataset, config)
    games, optimum = dataset.held_out[: config.num_games], dataset.least_loss
    steps = networks.checkpoint_steps(config.train.steps, config.num_checkpoints)
    with open_run(config, workdir) as run:
        run.note(*dataset.notes)
        if not dataset.is_built_in:
            run.use_own_code()
        if not any(map(intervention.applies_to, dataset.encodings)):
            run.note(
                "Pushes along a probe are written for the text encoding of Tic-Tac-Toe alone, so "
                "this run makes none and push_sizes has no effect."
            )
        parts, pairs = [], {}
        for width in config.widths:
            for seed, pair in networks.pairs(run, config, dataset, at_once, steps, width=width):
                pairs[width, seed] = pair
                name = f"scale width{width} seed{seed}"
                parts.append(run.stage(name, _scale, pair, games, optimum, config))

        for (width, seed), pair in pairs.items():
            other = seed + 1 if seed + 1 in config.seeds else config.seed
            if other == seed - 1:  # with two seeds, this pair was compared already
                continue
            name = f"ceiling width{width} seed{seed} seed{other}"
            parts.append(run.stage(name, _ceiling, pair, pairs[width, other], games, config))

        for seed in config.seeds:
            pair = pairs[max(config.widths), seed]
            found = [
                run.stage(f"truth seed{seed}", _truth, pair, games, config),
                run.stage(f"moves seed{seed}", positions.align, pair, lasting, config),
                run.stage(f"boards seed{seed}", positions.probe, pair, games, config),
                *(
                    run.stage(f"pushes seed{seed}", intervention.push_cells, each, games, config)
                    for each in pair
                    if intervention.applies_to(each.encoding)
                ),
            ]
            widest = tables.concat(found)
            parts.append({name: t.assign(width=max(config.widths)) for name, t in widest.items()})

        made = tables.concat(parts)
        made["alignment"] = alignment.raw_scores(made["calibration"])
        parts = [made, conclude(made["calibration"])]
        return run.finish(parts, report.build, optimum=optimum, world=dataset.describe())


def check_memory(config: ConvergenceConfig) -> int:
    """Refuses a run that does not fit. Returns how many seeds should train side by side."""
    points = probe_points(config.model.layers)
    # Two readouts of two networks at one checkpoint, and at the next as they are read.
    return sizes.check(config, data.encodings_of(config), config.widths, points, copies=8)


def measure(a: Side, b: Side, lengths: Rows, config: ConvergenceConfig) -> pd.DataFrame:
    """Calibrated alignment at the best pair of points, and between the final residual streams."""
    null = Null("length", groups=lengths)
    last = residual_points(config.model.layers)[-1]
    pairs = {"best": (a, b), "last_residual": (a.only(last), b.only(last))}

    def calibrate(metric: str) -> pd.DataFrame:
        found = (
            alignment.headline(*pair, metric, null, config, interval=False)
            for pair in pairs.values()
        )
        return pd.DataFrame(each.row for each in found).assign(pair=list(pairs))

    return pd.concat(alignment.by_metric(calibrate, config))


def _compare(
    a: Network, b: Network, step: int, games: Games, config: ConvergenceConfig
) -> pd.DataFrame:
    sides_a, sides_b = a.read(games, step), b.read(games, step)
    lengths = a.encoding.world.lengths(games)
    rows = [
        measure(sides_a[r], sides_b[r], lengths, config).assign(readout=r) for r in config.readouts
    ]
    return pd.concat(rows).assign(width=a.trained.keys["width"], step=step)


def _scale(pair: list[Network], games: Games, optimum: float, config: ConvergenceConfig) -> Tables:
    """A pair's alignment at each checkpoint, and its mean held-out loss above the optimum."""
    history = pd.concat([network.trained.history for network in pair])
    excess = history.groupby("step")["eval_loss"].mean() - optimum
    rows = [
        _compare(pair[0], pair[1], step, games, config).assign(excess_loss=excess[step])
        for step in networks.checkpoint_steps(config.train.steps, config.num_checkpoints)
    ]
    return {"calibration": pd.concat(rows), "training": history}


def _ceiling(
    pair: list[Network], others: list[Network], games: Games, config: ConvergenceConfig
) -> Tables:
    """Each network against its own encoding's under another seed: the most that could be hoped."""
    twins = zip(pair, others, strict=True)
    rows = [_compare(a, b, config.train.steps, games, config) for a, b in twins]
    return {"calibration": pd.concat(rows)}


def _truth(pair: list[Network], games: Games, config: ConvergenceConfig) -> Tables:
    """Every point against the world's facts and the input tokens, after and before training."""
    rows = []
    for network, step in itertools.product(pair, (config.train.steps, 0)):
        tokens = networks.raw_tokens(network.encoding, games, network.seed)
        facts = fact_features(network.encoding.world, games) | {"tokens": tokens.layers["input"]}
        truth = dataclasses.replace(tokens, model="truth", layers=facts)
        sides = network.read(games, step)
        for readout, metric in itertools.product(config.readouts, config.metrics):
            grid = alignment.grid(sides[readout], truth, metric, config)
            rows.append(grid.assign(readout=readout, step=step))
    return {"truth": pd.concat(rows)}


def _gain_and_trend(rows: pd.DataFrame) -> pd.DataFrame:
    """For each seed: the gain from training at the greatest width, and the trend with width.

    The trend is the least-squares slope of the trained networks' score on log2 of the width.
    """
    values = rows.set_index(["step", "width", "seed_a"])["calibrated"].sort_index()
    untrained, trained = (values[step].unstack() for step in (0, rows["step"].max()))
    widths = np.log2(trained.index.to_numpy(float))
    widths -= widths.mean()
    trend = widths @ trained.to_numpy() / (widths @ widths)
    return pd.DataFrame({"gain": (trained - untrained).iloc[-1], "trend": trend})


def judge(across: pd.DataFrame) -> pd.DataFrame:
    """`verdict.csv`: two encodings converge if both the gain and the trend are above zero."""
    keys = ["pair", "readout", "metric"]
    by_seed = across.groupby(keys, sort=False).apply(_gain_and_trend).reset_index()
    return verdict.judge(by_seed, keys, ["gain", "trend"])


def conclude(calibration: pd.DataFrame) -> Tables:
    """The verdict and the summary, from the rows that compare one encoding with the other."""
    across = calibration[calibration["model_a"] != calibration["model_b"]]
    ends = across[(across["pair"] == "best") & across["step"].isin([0, across["step"].max()])]
    summary = []
    for row in ends.itertuples():
        name = f"calibrated {row.metric} ({row.readout}), width {row.width}, {row.state_a}"
        summary.append((name, row.seed_a, row.calibrated))
    return {
        "verdict": judge(across),
        "summary": pd.DataFrame(summary, columns=["quantity", "seed", "value"]),
    }
