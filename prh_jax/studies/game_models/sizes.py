"""The memory that each stage of a study of games needs, from its config and a few games."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prh_jax.analysis import limits, peak_memory
from prh_jax.analysis.limits import Need
from prh_jax.metrics.core import Job
from prh_jax.models.transformer import probe_points
from prh_jax.studies import training_limits
from prh_jax.studies.game_models.config import GameStudyConfig
from prh_jax.studies.game_rules import checks, registry
from prh_jax.studies.game_rules.encoding import Encoding, tokenise
from prh_jax.studies.training_limits import Network


class Shapes(NamedTuple):
    """The sizes that a world and the largest of its encodings set."""

    tokens: int
    vocabulary: int
    one_hot: int  # the width of a game's one-hot tokens: the widest features from no network
    board_problems: int  # a probe solves one for each class of each cell
    states: int  # the bytes of all the states of a game
    sampled: int  # the bytes of each sampled training game, with its tokens


def _shapes(config: GameStudyConfig) -> Shapes:
    with_result = config.data.with_result
    return shapes_of([registry.find(config.world, name, with_result) for name in config.encodings])


def shapes_of(encodings: Sequence[Encoding]) -> Shapes:
    world = encodings[0].world
    games = checks.check_world(world)
    states = world.states(games)
    tokens = np.array([tokenise(each, games).shape[1] for each in encodings])
    symbols = np.array([len(each.vocabulary) for each in encodings])
    return Shapes(
        tokens=int(tokens.max()),
        vocabulary=int(symbols.max()),
        one_hot=int((tokens * symbols).max()),
        board_problems=states[0, 0].size * (int(states.max()) + 1),
        states=states[0].nbytes,
        sampled=4 * (world.max_length + int(tokens.max())) * (world.all_games() is None),
    )


def transformer(width: int, layers: int, heads: int, shapes: Shapes) -> Network:
    tokens, vocabulary = shapes.tokens, shapes.vocabulary
    per_token = width * (20 * layers + 8) + heads * tokens * (layers + 2) + 4 * vocabulary
    parameters = 12 * layers * width**2 + (tokens + 2 * vocabulary) * width
    return Network(parameters, tokens * per_token, tokens)


def _aligning(config: GameStudyConfig, widths: tuple[int, ...], raw: int, gains: bool) -> int:
    n, repeats = config.num_games, config.analysis.permutations + 1
    widest = (max(*widths, raw),)
    # The whole grid; the choice of a pair on half the games; its null on the other half.
    jobs = [Job(n, widths, widths), Job(n // 2, widths, widths, 10)]
    jobs.append(Job(n // 2, widest, widest, repeats))
    gain_rows = n // 2 if gains else 0
    return training_limits.metrics_at_once(
        [limits.metric_bytes(config, job) for job in jobs], gain_rows
    )


def seeds_at_once(config: GameStudyConfig, width: int) -> int:
    model = config.model
    network = transformer(width, model.layers, model.heads, _shapes(config))
    return training_limits.at_once(network, config.num_seeds, config.train)


def check(
    config: GameStudyConfig, trained: Sequence[int], checkpoints: int = 0, samples: int = 0
) -> None:
    """Refuses a study of games that a metric or the memory cannot take.

    `trained` are the widths. The study either measures several `checkpoints` of each model, or
    keeps the untrained one beside it and draws `samples` games.
    """
    model, n, shapes = config.model, config.num_games, _shapes(config)
    width = max(trained)
    network = transformer(width, model.layers, model.heads, shapes)
    widths = tuple(
        shapes.vocabulary if point == "lm_head" else width * (4 if "mlp_fc" in point else 1)
        for point in probe_points(model.layers)
    )
    # Both readouts of both networks, and of any untrained ones.
    pair = 4 * 4 * n * sum(widths)
    held = pair if checkpoints else 2 * pair
    shape = f"width {width} and {model.layers} layer(s) of {model.heads} head(s)"
    games, remedy = f"num_games={n} at {shape}", "use fewer games or a smaller model"
    probes = peak_memory.probes(n, widths, shapes.board_problems, config.probe.num_folds)
    training = training_limits.training(network, config.num_seeds, config.train, shape)
    sampled = config.data.train_games
    needs = [
        Need(f"Sampling data.train_games={sampled}", "lower it", sampled * shapes.sampled),
        # The last seed's activations are still held while the next seed trains.
        training._replace(host=training.host + (held if config.num_seeds > 1 else 0)),
        Need(f"Reading {games}", remedy, held + pair, 2 * training_limits.reading(network)),
        Need(f"Probing {games}", remedy, held + 2 * n * shapes.states, probes),
        Need(
            f"Comparing {games}, with {limits.describe(config.analysis)},",
            "lower one of these, or use fewer metrics",
            held + pair // 2 + 2 * 4 * n * shapes.one_hot,
            _aligning(config, widths, shapes.one_hot, gains=not checkpoints),
        ),
    ]
    if samples:
        # Every token's noise is drawn at once, in float64, for both networks.
        noise = 2 * 12 * shapes.one_hot * samples
        needs.append(Need(f"Drawing num_samples={samples}", "lower it", noise))
    compiler = training_limits.COMPILER + training_limits.COMPILER_PER_LAYER * model.layers * len(
        trained
    )
    # A seed's tables have a row for each pair of points, or for each width and checkpoint.
    rows = len(trained) * (checkpoints or len(widths) ** 2)
    rows *= 2 * len(config.metrics) * len(config.readouts)
    limits.require_room(needs, [training_limits.tables(config, 2 * len(trained), rows)], compiler)
