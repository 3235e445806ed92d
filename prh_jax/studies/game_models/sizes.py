"""A coarse upper bound on the memory of a study of games, from its config and a few games."""

from collections.abc import Sequence

from prh_jax.analysis import limits, peak_memory
from prh_jax.analysis.limits import Need
from prh_jax.backend import threads
from prh_jax.metrics.core import Job
from prh_jax.studies import training_limits
from prh_jax.studies.game_models.config import GameStudyConfig, TransformerStudyConfig
from prh_jax.studies.game_rules import checks
from prh_jax.studies.game_rules.encoding import Encoding, tokenise


def check(
    config: TransformerStudyConfig,
    encodings: Sequence[Encoding],
    trained_widths: Sequence[int],
    points: Sequence[str],
    copies: int,
    samples: int = 0,
) -> int:
    """Refuses a study that does not fit. Returns how many seeds should train side by side.

    The study trains a model of each width on each encoding. It holds at most `copies` sets of
    [num_games, width] activations at the named `points`, and draws `samples` games from a model.
    """
    n, width, layers = config.num_games, max(trained_widths), config.model.layers
    world, heads = encodings[0].world, config.model.heads
    models = len(encodings) * len(trained_widths)
    games = checks.check_world(world)
    shapes = [(tokenise(each, games).shape[1], len(each.vocabulary)) for each in encodings]
    tokens, vocabulary = map(max, zip(*shapes, strict=True))
    one_hot = max(length * symbols for length, symbols in shapes)
    per_token = width * (20 * layers + 8) + heads * tokens * (layers + 2) + 4 * vocabulary
    network = training_limits.NetworkSize(
        f"width {width} and {layers} layer(s) of {heads} head(s)",
        parameters=12 * layers * width**2 + (tokens + 2 * vocabulary) * width,
        activations=tokens * per_token,
        input_bytes=tokens,
        compiled_layers=layers * models,
    )
    widths = tuple(vocabulary if x == "lm_head" else width * 4 ** ("mlp_fc" in x) for x in points)
    widest = (max(*widths, one_hot),)
    # The whole grid is scored once, and the null of its best pair on half of the games.
    jobs = Job(n, widths, widths, 10), Job(n // 2, widest, widest, config.analysis.permutations + 1)
    what, remedy = f"num_games={n} at {network.described}", "use fewer games or a smaller model"
    analyses = [limits.comparison(config, jobs, what, remedy, at_once=threads.streams())]
    if isinstance(config, GameStudyConfig):
        states = world.states(games)
        problems = states[0, 0].size * (int(states.max()) + 1)  # each class of each cell
        probes = peak_memory.probes(n, widths, problems, config.probe.num_folds)
        analyses.append(Need(f"Probing {what}", remedy, 2 * n * states[0].nbytes, probes))
    sampled = config.data.train_games if world.all_games() is None else 0
    analyses += [
        Need(f"Sampling data.train_games={sampled}", "lower it", 5 * tokens * sampled),
        # The sampler draws every token's noise at once, in float64, for both networks.
        Need(f"Drawing num_samples={samples}", "lower it", 24 * one_hot * samples),
    ]
    # A seed's tables have a row for each pair of points, by metric, readout and state.
    rows = 4 * config.num_seeds * len(config.metrics) * len(points) ** 2
    features = 4 * n * (copies * sum(widths) + 2 * one_hot)
    held = Need(f"Reading {what}", remedy, features + peak_memory.TABLE_ROW_BYTES * rows)
    return training_limits.check(config, network, models, config.num_seeds, analyses, [held])
