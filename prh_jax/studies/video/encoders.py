"""Training the encoders of one objective: one for each seed, and for each Δt if it uses Δt."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from prh_jax.backend import cluster
from prh_jax.errors import require
from prh_jax.studies import fitting
from prh_jax.studies.runs import Run
from prh_jax.studies.video.config import TemporalConfig
from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models import checks, registry
from prh_jax.studies.video_models.plateau import Plateau
from prh_jax.studies.video_models.tasks import task_of
from prh_jax.training.loop import Trained
from prh_jax.training.trainee import Task

# By Δt. The one model of an objective that does not use Δt is under None.
ByWindow = dict[float | None, Trained]

_HELD_OUT_FRAMES = 512  # for the held-out loss
_TRIAL_WINDOW = 4  # in frames; fixed, so that changing `dts` leaves the trial step as it was


class Encoders:
    """The encoders of one objective. Checks the objective at once, and trains models on request."""

    def __init__(
        self, name: str, seeds: range, config: TemporalConfig, clips: Clips, run: Run, at_once: int
    ) -> None:
        self.name, self._config, self._clips, self._run = name, config, clips, run
        self.objective = registry.from_config(name, dataclasses.asdict(config))
        self._trained: dict[tuple[int, float | None], Trained] = {}
        rule = config.plateau, config.plateau_every
        self.plateau = Plateau(clips, config, *rule) if config.plateau else None
        if self.objective.uses_dt:
            self._check_windows()
        # Only a user's objective needs a record, since only its code can change between runs.
        self.record: dict[str, Any] | None = None
        self._first_records: dict[str, Any] = {}
        if name not in registry.BUILT_IN:
            self.record, self._first_records = cluster.from_leader(self._try_out)
        # The size of a user's network is unknown, and its loss may not work under `jax.vmap`.
        alone = self.record and not config.train.side_by_side
        self._seeds, self._at_once = seeds, 1 if alone else at_once

    def of_seed(self, seed: int) -> ByWindow:
        """The seed's trained models by Δt. Later seeds' may be trained in the same program."""
        windows = [float(dt) for dt in self._config.dts] if self.objective.uses_dt else [None]
        while any((seed, dt) not in self._trained for dt in windows):
            waiting = (x for x in itertools.product(self._seeds, windows) if x not in self._trained)
            chosen = list(itertools.islice(waiting, self._at_once))
            tasks = [self._task(*each) for each in chosen]
            stopping = (self.plateau.checks, self.plateau.done) if self.plateau else ()
            trained = fitting.fit(self._run, tasks, self._config.train, self._at_once, *stopping)
            self._trained.update(zip(chosen, trained, strict=True))
        return {dt: self._trained[seed, dt] for dt in windows}

    def _check_windows(self) -> None:
        clips, dt = self._clips, min(self._config.dts)
        short = batches.windows(clips, dt) < 1
        require(
            (~short & ~clips.held_out).sum() >= 2 and (~short & clips.held_out).any(),
            f"dts holds {dt:g} {self._config.dt_unit}, less than a frame of most clips (down to "
            f"{clips.fps.min():g} a second), so they have no positive pair; use a longer window.",
        )

    def _try_out(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The objective's record from a trial step, and those that stored models began with."""
        config, clips = self._config, self._clips
        window = np.minimum(_TRIAL_WINDOW, clips.lengths - 1) if self.objective.uses_dt else None
        sampler = batches.sampler(clips, config.train.batch_size, window)
        record = checks.try_out(self.name, self.objective, config.model, sampler)
        return record, checks.require_unchanged(self._run.path, self.name, record)

    def _task(self, seed: int, dt: float | None) -> Task:
        config, clips = self._config, self._clips
        if dt is not None and (slow := (batches.windows(clips, dt) == 0).sum()):
            self._run.note(f"At Δt = {dt:g}, {slow} clips are too slow to hold a positive pair.")
        keys = {"model": self.name, "dt": dt, "seed": seed}
        task = task_of(keys, self.objective, clips, config, _HELD_OUT_FRAMES)
        if not self.record:
            return task
        # JSON may not hold a user's module's fields, so loading asks the objective for the module.
        record = self._first_records.get(task.name, self.record)
        card = {"module": {"frame_shape": tuple(clips.frames.shape[1:])}, "objective": record}
        return dataclasses.replace(task, card=card)
