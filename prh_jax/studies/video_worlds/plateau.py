"""Training a world's encoders until their held-out loss has stopped falling."""

import dataclasses
import itertools

import numpy as np
import pandas as pd

from prh_jax.studies import fitting
from prh_jax.studies.runs import Run
from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models import registry
from prh_jax.studies.video_models.tasks import task_of
from prh_jax.studies.video_worlds.config import VideoWorldsConfig
from prh_jax.training.loop import Trained

_HELD_OUT_FRAMES = 1024


def late_share(history: pd.DataFrame, guess: float) -> float:
    """The share of the held-out loss's fall from `guess` that came in the second half of training.

    It is NaN until the loss is 5% below `guess`, since a curve that has yet to fall is flat too.
    """
    losses, steps = history["eval_loss"], history["step"]
    best, halfway = losses.min(), losses[2 * steps <= steps.max()].min()
    return (halfway - best) / (guess - best) if best < 0.95 * guess else np.nan


class Trainer:
    """Trains the encoders of one world."""

    def __init__(self, world: str, clips: Clips, config: VideoWorldsConfig, run: Run) -> None:
        self._world, self._clips, self._config, self._run = world, clips, config, run
        rng = np.random.default_rng(config.data.split_seed)
        frames = batches.sampler(clips, _HELD_OUT_FRAMES, held_out=True).frames(rng)
        # The losses of guessing: the mean frame as the reconstruction, or a positive at random.
        self._guesses = {
            "autoencoder": (frames / np.float32(255)).var(axis=0).mean(),
            "contrastive": np.log(config.train.batch_size - 1),
        }

    def train(self, name: str, windows: list[int | None], at_once: int) -> list[Trained]:
        """A model for each seed and window, in that order."""
        config, world = self._config, self._world
        objective = registry.from_config(name, dataclasses.asdict(config))
        keys = (
            {"model": name, "world": world, "dt": dt, "seed": seed}
            for seed, dt in itertools.product(config.seeds, windows)
        )
        tasks = [task_of(each, objective, self._clips, config, _HELD_OUT_FRAMES) for each in keys]
        checks = range(config.equal_steps, config.train.steps, config.equal_steps)
        return fitting.fit(self._run, tasks, config.train, at_once, checks, self.done)

    def done(self, trained: Trained) -> bool:
        """Whether to stop. Never at the first check, where a long Δt's loss may only be stalled."""
        return trained.steps > self._config.equal_steps and self.outcome(trained)["reached"]

    def outcome(self, trained: Trained) -> dict:
        """The model's row of `plateaus.csv`."""
        guess = self._guesses[trained.keys["model"]]
        share = late_share(trained.history, guess)
        return {
            **trained.keys,
            "steps": trained.steps,
            "loss": trained.history["eval_loss"].iloc[-1],
            "guess": guess,
            "late_share": share,
            "reached": share < self._config.plateau,
        }
