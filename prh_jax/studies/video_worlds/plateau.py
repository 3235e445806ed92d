"""Training a world's encoders until their held-out loss has stopped falling."""

import dataclasses
import functools

import numpy as np
import pandas as pd

from prh_jax.studies.runs import Run
from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models import registry
from prh_jax.studies.video_worlds.config import VideoWorldsConfig
from prh_jax.training import loop
from prh_jax.training.loop import Trained
from prh_jax.training.trainee import Task

_HELD_OUT_FRAMES = 1024


def late_share(history: pd.DataFrame, guess: float) -> float:
    """Of all that the best held-out loss has gained on `guess`, the second half's share.

    It is NaN until the loss is a twentieth below `guess`: a curve that has yet to fall is flat too.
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
        # The losses of giving the mean frame, and of picking a partner at random.
        self._guesses = {
            "autoencoder": (frames / np.float32(255)).var(axis=0).mean(),
            "contrastive": np.log(config.train.batch_size - 1),
        }

    def train(self, name: str, windows: list[int | None], at_once: int) -> list[Trained]:
        """A model for each seed and window, in that order."""
        config, trained = self._config, []
        tasks = [self._task(name, seed, dt) for seed in config.seeds for dt in windows]
        checks = range(config.equal_steps, config.train.steps, config.equal_steps)
        for start in range(0, len(tasks), at_once):
            group = tasks[start : start + at_once]
            with self._run.timed(f"train {', '.join(task.name for task in group)}"):
                trained += loop.fit_until(self.done, checks, group, config.train, self._run.path)
        return trained

    def done(self, trained: Trained) -> bool:
        """Never at the first check, when a long window's loss may be resting on a ledge."""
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

    def _task(self, name: str, seed: int, dt: int | None) -> Task:
        config, clips, size = self._config, self._clips, self._config.train.batch_size
        objective = registry.from_config(name, dataclasses.asdict(config))
        window = None if dt is None else batches.windows(clips, dt)
        training, held_out = (
            batches.sampler(clips, size, window, held_out=x) for x in (False, True)
        )
        # Every seed's model is evaluated on the same batches.
        rng, shape = np.random.default_rng(config.data.split_seed), tuple(clips.frames.shape[1:])
        keys = {"model": name, "world": self._world} | ({} if dt is None else {"dt": dt})
        return Task(
            keys=keys | {"seed": seed},
            model=objective.module(shape, config.model),
            objective=objective,
            draw=functools.partial(objective.draw, sampler=training),
            held_out=[objective.draw(rng, held_out) for _ in range(-(-_HELD_OUT_FRAMES // size))],
        )
