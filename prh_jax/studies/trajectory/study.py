"""The trajectory: score each step against the reference once, then test each against the first.

A step's features are never stored, only its scores. They are found again by the step's stamp, so a
run with one more step loads only that one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from prh_jax import array_bytes, workdir
from prh_jax.analysis import limits
from prh_jax.analysis.alignment import Side
from prh_jax.backend import memory, process
from prh_jax.errors import UserError, require
from prh_jax.metrics import repeats, reuse
from prh_jax.metrics.core import Job
from prh_jax.studies.model_features import baselines, features, inputs, pairs, store
from prh_jax.studies.model_features.features import Features
from prh_jax.studies.model_features.sources import FeatureFile, Layers
from prh_jax.studies.result import Result
from prh_jax.studies.runs import Run, open_run
from prh_jax.studies.trajectory import curves, report, steps
from prh_jax.studies.trajectory.config import TrajectoryConfig
from prh_jax.studies.trajectory.curves import Scored
from prh_jax.studies.trajectory.steps import Step
from prh_jax.workdir import ownership, tables
from prh_jax.workdir.tables import Tables


def _read(config: TrajectoryConfig) -> tuple[steps.Training, steps.Opener, inputs.Inputs]:
    """The steps, and the samples that both the reference and the first step can use."""
    training = steps.find(config)
    first = training.steps[0]
    samples = inputs.read_table(config, [config.reference, first.location])
    opener = steps.opener(training, samples, config)
    models = [inputs.resolve(config.reference, samples, config), opener.open(first)]
    return training, opener, inputs.check(config, samples, models)


def run(config: TrajectoryConfig, path: epath.PathLike) -> Result:
    process.leave_room_for_torch()
    # A mistake in the table or in a name is found before the workdir is touched.
    given = _read(config) if config.checkpoints else None
    with open_run(config, path) as run, reuse.neighbours_remembered():
        if given is None:
            from prh_jax.studies.trajectory import toy  # scikit-learn takes a second to import

            given = _read(toy.write(config, run.path))
        made = Trajectory(run, config, *given).tables()
        return run.finish([made], report.build)


class Trajectory:
    def __init__(
        self,
        run: Run,
        config: TrajectoryConfig,
        training: steps.Training,
        opener: steps.Opener,
        given: inputs.Inputs,
    ) -> None:
        self._run, self._config, self._training = run, config, training
        self._open, self._given = opener.open, given
        reference, first = given.models
        plain, notes = baselines.compute(given.samples, [first] * config.baselines)
        run.note(*given.notes, *notes)
        models = features.gather(run, config, given, [reference], plain)
        fixed, *self._baselines = (model.trained for model in models.values())
        self._reference = Side(fixed.model, "trained", config.seed, fixed.load())

        # All that a step's features depend on, besides its stamp.
        self._reading: list[Any] = [given.digest(confounds=False), opener.code(given.samples)]
        if not isinstance(first, FeatureFile):
            read = store.digest_inputs(given.samples, first.column, first.modality)
            self._reading += [store.recipe(config, first), array_bytes.digest(read)]
        # Only the step at hand is kept in memory.
        self._layers = functools.lru_cache(maxsize=1)(self._load)
        self._null, notes = given.null.with_repeats(self._repeats())
        run.note(*notes)
        units = array_bytes.digest(self._null.units(len(given.samples)))
        analysis = dataclasses.asdict(config.analysis)
        self._key = [self._reading, fixed.model, fixed.digest, units, config.seed, analysis]
        self._digest = functools.partial(array_bytes.digest, str(self._reading), fixed.digest)

    def _load(self, step: Step) -> Layers:
        source, samples = self._open(step), self._given.samples
        if isinstance(source, FeatureFile):
            rows = inputs.rows_in(source, samples, self._config.table or "the first step", "")
            require(
                (rows >= 0).all(),
                f"{source.path} lacks the sample {samples.ids[rows.argmin()]!r}, which the first "
                "step has; save the same samples at every step.",
            )
            layers = features.of_file(source, "trained", rows).load()
        else:
            found = store.extract(self._config, samples, source)
            self._run.note(*(x.replace(source.name, self._training.name) for x in found.notes))
            layers = found.layers
        a, b = ([x.shape[1] for x in side.values()] for side in (self._reference.layers, layers))
        job = Job(len(samples), tuple(a), tuple(b), self._config.analysis.permutations + 1)
        what = f"{len(samples):,} samples"
        limits.require_room([limits.comparison(self._config, [job], what, "lower max_samples")])
        return layers

    def _repeats(self) -> dict[str, np.ndarray | None]:
        """The repeated samples of the reference and the first step. All steps share one null."""
        first = self._training.steps[0]

        def find() -> Tables:
            sets = repeats.find([*self._layers(first).values()])
            return {"repeats": pd.DataFrame({"set": [] if sets is None else sets})}

        stored = self._run.stage("repeats", find, key=[self._reading, first.stamp], metrics=())
        sets = stored["repeats"]["set"].to_numpy(int)
        found = {
            self._reference.model: repeats.find([*self._reference.layers.values()]),
            self._training.name: sets if len(sets) else None,
        }
        named = zip(found, self._given.models, strict=False)
        return found | {name: None for name, model in named if inputs.reads_classes(model)}

    def _stages(self, name: str, stamp: str) -> dict[str, tuple[str, list[Any]]]:
        """The title and the key of the stage for each metric."""
        key = [self._key, self._training.name, stamp]
        return {metric: (f"{metric}, {name}", key) for metric in self._config.metrics}

    def _score(self, name: str, stamp: str, side: Callable[[], Side]) -> list[Scored]:
        def compute(metric: str) -> tuple[Tables, bytes]:
            pair, plain = (self._reference, side()), [x.model for x in self._baselines]
            found = pairs.score([pair], metric, self._null, self._config, plain)
            made, npz = found.packed()
            return made | pairs.along_layers(*pair, found, self._null, self._config), npz

        scored = []
        for metric, (title, key) in self._stages(name, stamp).items():
            stage = functools.partial(compute, metric)
            made, npz = self._run.stage_with_npz(title, stage, key, [metric])
            layers = made.pop("layers")
            scored.append(Scored(metric, pairs.Scores.unpacked(made, npz), layers))
        return scored

    def _of_step(self, step: Step) -> list[Scored]:
        def side() -> Side:
            return Side(self._training.name, "trained", self._config.seed, self._layers(step))

        return self._score(f"step {step.number}", step.stamp, side)

    def _of_baseline(self, baseline: Features) -> list[Scored]:
        side = Side(baseline.model, "trained", self._config.seed, baseline.load())
        return self._score(baseline.model, baseline.digest, lambda: side)

    def _steps_before(self) -> list[Step]:
        """The steps of the report that is in the workdir."""
        path = self._run.path
        if not (ownership.owns(path, "steps.csv") and workdir.read_results(path)):
            return []
        table = tables.read(path / "steps.csv")
        return list(map(Step, table["step"].tolist(), table["location"], table["stamp"]))

    def _deleted_steps(self, before: list[Step]) -> list[Step]:
        """Steps that were scored before and are gone, as when Orbax keeps only the latest few.

        They count only if other steps of that time remain, all unchanged: a rewritten one may be
        from another run.
        """
        present = self._training.steps
        numbers = {step.number for step in present}
        kept = [step for step in before if step.number in numbers]
        if not kept or not set(kept) <= set(present):
            return []

        def is_scored(step: Step) -> bool:
            stages = self._stages(f"step {step.number}", step.stamp).items()
            return all(self._run.has_stage(*stage, [metric]) for metric, stage in stages)

        return [step for step in before if step.number not in numbers and is_scored(step)]

    def tables(self) -> Tables:
        before = self._steps_before()
        deleted = self._deleted_steps(before)
        if deleted:
            self._run.note(
                f"{len(deleted)} steps have been deleted, and keep their earlier scores."
            )
        every, by_step = sorted([*deleted, *self._training.steps]), {}
        # The reference's Gram matrices and the like are kept, as they come first.
        with reuse.layers_remembered(memory.available().free / 8):
            plain = [each for baseline in self._baselines for each in self._of_baseline(baseline)]
            for step in every:
                try:
                    by_step[step] = self._of_step(step)
                except UserError as error:
                    if step is not every[-1] or not by_step:
                        raise
                    self._run.note(f"The latest step is left out, and may be unfinished. {error}")
        # A report that only gains steps need not be kept under `earlier/`.
        kept = [step.stamp for step in before if step in by_step]
        stamps = [step.stamp for step in by_step]
        self._run.use_data(self._digest(stamps), extends=self._digest(kept))
        made = curves.tabulate(by_step, plain, self._config.seed)
        return made | {"left_out": self._given.left_out}
