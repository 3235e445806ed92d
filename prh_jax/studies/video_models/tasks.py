"""What the training loop needs to train one video encoder."""

import functools
from typing import Any

import numpy as np
from jaxtyping import PyTree

from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models import checks
from prh_jax.studies.video_models.config import VideoStudyConfig
from prh_jax.studies.video_models.objective import Objective
from prh_jax.training.trainee import Task


def task_of(
    keys: dict[str, Any], objective: Objective, clips: Clips, config: VideoStudyConfig, held: int
) -> Task:
    """The task of the model that `keys` names, whose loss is evaluated on `held` held-out frames.

    `keys["dt"]` is None if the objective uses no window.
    """
    size, shape = config.train.batch_size, tuple(clips.frames.shape[1:])
    window = None if keys["dt"] is None else batches.windows(clips, keys["dt"])
    training, held_out = (batches.sampler(clips, size, window, held_out=x) for x in (False, True))

    def draw(rng: np.random.Generator, sampler: batches.Sampler) -> PyTree:
        with checks.blaming(keys["model"], objective, "draw"):
            return objective.draw(rng, sampler)

    # Every seed's model is evaluated on the same batches.
    rng = np.random.default_rng(config.data.split_seed)
    return Task(
        keys={name: value for name, value in keys.items() if value is not None},
        model=objective.module(shape, config.model),
        objective=objective,
        draw=functools.partial(draw, sampler=training),
        held_out=[draw(rng, held_out) for _ in range(-(-held // size))],
        example=np.zeros((1, *shape), np.uint8),
    )
