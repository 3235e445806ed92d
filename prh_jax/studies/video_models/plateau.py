"""The rule that says when a video encoder's held-out loss has stopped falling."""

from typing import Any

import numpy as np
import pandas as pd

from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models.config import VideoStudyConfig
from prh_jax.training.loop import Trained

_FRAMES = 1024


def late_share(history: pd.DataFrame, guess: float) -> float:
    """The share of the held-out loss's fall from `guess` that came in the second half of training.

    It is NaN until the loss is 5% below `guess`, since a curve that has yet to fall is flat too.
    """
    losses, steps = history["eval_loss"], history["step"]
    best, halfway = losses.min(), losses[2 * steps <= steps.max()].min()
    return (halfway - best) / (guess - best) if best < 0.95 * guess else np.nan


class Plateau:
    """An encoder has reached it once its `late_share` is under `share`.

    That is looked for at each multiple of `every` steps.
    """

    def __init__(self, clips: Clips, config: VideoStudyConfig, share: float, every: int) -> None:
        self._share, self._every = share, every
        self.checks = range(every, config.train.steps, every)
        rng = np.random.default_rng(config.data.split_seed)
        frames = batches.sampler(clips, _FRAMES, held_out=True).frames(rng)
        # The losses of guessing: the mean frame as the reconstruction, or a positive at random.
        self._guesses = {
            "autoencoder": (frames / np.float32(255)).var(axis=0).mean(),
            "contrastive": np.log(config.train.batch_size - 1),
        }

    def done(self, trained: Trained) -> bool:
        """Whether to stop. Never at the first check, where a long Δt's loss may only be stalled."""
        return trained.steps > self._every and self.outcome(trained)["reached"]

    def outcome(self, trained: Trained) -> dict[str, Any]:
        """The model's row of `plateaus.csv`. A user's objective guesses as it did untrained."""
        losses = trained.history["eval_loss"]
        guess = self._guesses.get(trained.keys["model"], losses.iloc[0])
        share = late_share(trained.history, guess)
        return {
            **trained.keys,
            "steps": trained.steps,
            "loss": losses.iloc[-1],
            "guess": guess,
            "late_share": share,
            "reached": share < self._share,
        }
