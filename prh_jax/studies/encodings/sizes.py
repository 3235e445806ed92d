"""The memory that each stage of the `encodings` study needs."""

from prh_jax.analysis import limits
from prh_jax.analysis.limits import Need
from prh_jax.metrics.core import Job
from prh_jax.studies import training_limits
from prh_jax.studies.encodings.config import EncodingsConfig
from prh_jax.studies.game_models import sizes


def check(config: EncodingsConfig) -> int:
    """Refuses a run that a metric or the memory cannot take. Gives how many seeds train at once."""
    model, n, encodings = config.model, config.num_games, config.encodings()
    shapes = sizes.shapes_of(encodings)
    network = sizes.transformer(model.width, model.layers, model.heads, shapes)
    shape = f"width {model.width} and {model.layers} layer(s) of {model.heads} head(s)"
    widths, networks = (model.width,) * (2 * model.layers), len(encodings) + 1
    # Each network, trained and untrained, at every turn and in eight views.
    held = 4 * n * sum(widths) * 2 * networks * (config.move + 3 + 8)
    # Taking out the inputs keeps five folds' factors of them, in float64.
    confounds = 8 * 10 * n * (shapes.one_hot + 2 * shapes.vocabulary + 81)
    jobs = (
        Job(n, widths, widths, 10),
        Job(n // 2, widths[:1], widths[:1], config.analysis.permutations + 1),
    )
    scoring = max(max(limits.metric_bytes(config, job).values()) for job in jobs)
    needs = [
        training_limits.training(network, config.num_seeds, config.train, shape),
        Need(
            f"Comparing num_games={n} at {shape}, with {limits.describe(config.analysis)},",
            "use fewer games, a smaller model or a shorter ladder",
            held + confounds,
            max(scoring, training_limits.reading(network)),
        ),
    ]
    rows = networks * len(config.metrics) * (config.num_checkpoints + 19 * len(widths))
    compiler = training_limits.COMPILER_PER_LAYER * model.layers * networks
    tables = training_limits.tables(config, networks, rows)
    limits.require_room(needs, [tables], training_limits.COMPILER + compiler)
    return training_limits.at_once(network, config.num_seeds, config.train)
