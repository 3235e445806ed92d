"""A coarse upper bound on the memory of a study that trains its own models."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from prh_jax.analysis import limits
from prh_jax.analysis.limits import Need
from prh_jax.analysis.peak_memory import TABLE_ROW_BYTES
from prh_jax.backend import choices
from prh_jax.settings.common import TrainingConfig
from prh_jax.training import step


class NetworkSize(NamedTuple):
    described: str  # the settings that fix the size, as a refusal names them
    parameters: int
    activations: int  # values kept for the gradient, for each row of the batch
    input_bytes: int  # of each row
    compiled_layers: int = 0  # transformer blocks over all the run's programs, at 40 MiB each


def check(
    config: TrainingConfig,
    network: NetworkSize,
    models: int,
    alike: int,
    analyses: Sequence[Need],
    held: Sequence[Need] = (),
) -> int:
    """Refuses a study that does not fit. Returns how many models should train side by side.

    Each seed trains `models` networks, and `alike` of the run's networks can share one program.
    `analyses` are the stages after training, and `held` is in memory throughout.
    """
    train, weights = config.train, 4 * network.parameters
    activations = train.batch_size * network.activations
    activations *= choices.activation_bytes(step.training_dtype(train))
    # Every device holds the weights, two moments, the gradient, the update and a copy.
    if choices.devices_share_host_memory():
        each = len(limits.local_devices()) * 6 * weights + activations
    else:
        each = 6 * weights + activations // jax.device_count()
    at_once = min(train.side_by_side or choices.models_side_by_side(each), alike)
    several = at_once > 1
    # The host draws the next call's batches during this one, and keeps every step's loss.
    batches = 4 * choices.steps_per_call() * train.batch_size * network.input_bytes
    training = Need(
        f"Training{f' {at_once} models side by side' * several} at {network.described}, "
        f"with train.batch_size={train.batch_size},",
        "use a smaller model or batch" + ", or lower train.side_by_side" * several,
        host=at_once * (batches + 64 * train.steps) + 8 * weights,
        # Models side by side have their weights and moments both apart and stacked.
        device=at_once * (each + 3 * weights * several),
    )
    batch = 4 * choices.readout_rows() * network.activations
    reading = Need(f"Running a model at {network.described}", "use a smaller one", device=batch)
    rows = config.num_seeds * models * (train.steps // train.eval_every + 2)
    losses = Need(f"Keeping {rows:,} losses", "raise train.eval_every", TABLE_ROW_BYTES * rows)
    compiler = (400 + 40 * network.compiled_layers) * 2**20
    limits.require_room([training, reading, *analyses], [losses, *held], compiler)
    return at_once
