"""The one training loop: resumable, pre-emptible, and the same on any number of devices."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from etils import epath
from jaxtyping import PyTree

from prh_jax.backend import cluster, devices, preemption
from prh_jax.errors import Preempted, require
from prh_jax.settings.common import Train
from prh_jax.training import progress
from prh_jax.training.checkpoints import Checkpoints
from prh_jax.training.step import advance, advance_together
from prh_jax.training.trainee import Task, Trainee
from prh_jax.workdir import files, ownership


@dataclasses.dataclass(frozen=True)
class Trained:
    """A model whose training has finished: its rows of `training.csv`, and its checkpoints."""

    keys: Mapping[str, Any]
    model: nn.Module
    history: pd.DataFrame
    folder: epath.Path

    @property
    def steps(self) -> int:
        return int(self.history["step"].iloc[-1])

    def params(self, step: int | None = None) -> PyTree:
        """The parameters at a snapshot, or at the end."""
        with Checkpoints(self.folder) as checkpoints:
            return checkpoints.restore(self.steps if step is None else step)["params"]


def _history(task: Task, losses: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """A row for each evaluation, with the mean training loss since the previous one."""
    steps = np.flatnonzero(~np.isnan(losses["eval_loss"]))
    since_last = [part.mean() for part in np.split(losses["train_loss"], steps[1:])[:-1]]
    columns = {"train_loss": [np.nan, *since_last], "eval_loss": losses["eval_loss"][steps]}
    return pd.DataFrame({**task.keys, "step": steps, **columns})


def _write_card(task: Task, workdir: epath.Path) -> None:
    """Writes `model.json`, from which `load_model` rebuilds the module."""
    folder = f"checkpoints/{task.name}"
    # Orbax deletes the numbered folders that it finds here, whoever made them.
    require(
        ownership.recorded(workdir, f"{folder}/model.json")
        or not any(name.isdigit() for name in files.matching(workdir / folder, "*")),
        f"{workdir / folder} holds checkpoints that no run wrote; move it, or choose another "
        "--workdir.",
    )
    defaults = {field.name: field.default for field in dataclasses.fields(task.model)}
    module = {x: getattr(task.model, x) for x in sorted({*defaults} - {"parent", "name"})}
    if stored := files.read_record(workdir / folder / "model.json", ["module"]):
        # A stored card is not rewritten merely because its module has gained a field.
        module = {x: v for x, v in module.items() if x in stored["module"] or v != defaults[x]}
    card = {"keys": dict(task.keys), "class": type(task.model).__name__, "module": module}
    ownership.write(workdir, {f"{folder}/model.json": files.to_json(card | dict(task.card))})


def _program(trainee: Trainee) -> Hashable:
    """A grouping key: models with equal keys can be trained together, under `jax.vmap`."""
    leaves, structure = jax.tree.flatten(trainee.task.held_out[0])
    return trainee.recipe, trainee.step, trainee.stops(), structure, tuple(map(np.shape, leaves))


def _advance(group: Sequence[Trainee], batches: list[PyTree], count: int) -> list[tuple]:
    recipe, states = group[0].recipe, [each.state for each in group]
    if len(group) == 1:
        return [advance(recipe, states[0], batches[0], np.int32(count))]
    return advance_together(recipe, states, batches, np.int32(count))


def _run(group: Sequence[Trainee], events: epath.Path) -> None:
    """Trains models that share a `_program`, until every kept step has a checkpoint."""
    step, stops = group[0].step, group[0].stops()
    if not stops:
        return
    coming = [each.batches(step, stops[0]) for each in group]
    with contextlib.ExitStack() as stack:
        displays = [progress.display(events / x.task.name, step, stops[-1]) for x in group]
        shows = [stack.enter_context(display) for display in displays]
        for stop, following in zip(stops, [*stops[1:], None], strict=True):
            results = _advance(group, coming, stop - group[0].step)
            # The host draws the next batches while the devices work on these.
            coming = [each.batches(stop, following) for each in group] if following else []
            for each, show, result in zip(group, shows, results, strict=True):
                show(stop, **each.reach(stop, *result))
            stopping = preemption.requested()
            for each in group:
                if stop in each.saves or stopping:
                    each.save()
            if stopping:
                raise Preempted


def fit(
    tasks: Sequence[Task], train: Train, workdir: epath.Path, until: int | None = None
) -> list[Trained]:
    """Trains the tasks' models, or finishes training them, under `workdir/checkpoints`.

    Models of the same shape at the same step are trained together. Each has its own batches, keys
    and checkpoints, so it ends as it would have alone, up to rounding. `until` is a snapshot step
    at which to pause; the learning rate still follows the schedule for `train.steps`.
    """
    until = until or train.steps
    folders = [workdir / "checkpoints" / task.name for task in tasks]
    for task in tasks:
        cluster.from_leader(functools.partial(_write_card, task, workdir))
    with preemption.deferred(), contextlib.ExitStack() as stack:
        stores = [
            stack.enter_context(Checkpoints(folder, keep=task.kept_steps(train)))
            for task, folder in zip(tasks, folders, strict=True)
        ]
        stack.enter_context(devices.training_mesh(train.batch_size))
        groups = collections.defaultdict(list)
        for task, checkpoints in zip(tasks, stores, strict=True):
            for damaged in checkpoints.set_aside_damaged():
                progress.say(f"note: {damaged} is damaged and set aside; any lost steps run again.")
            if task.missing_steps(train, checkpoints.steps(), until):
                trainee = Trainee(task, train, checkpoints, until)
                groups[_program(trainee)].append(trainee)
        for group in groups.values():
            _run(group, workdir / "tensorboard")
        losses = [checkpoints.restore(until)["losses"] for checkpoints in stores]
    preemption.check()
    return [
        Trained(task.keys, task.model, _history(task, own), folder)
        for task, own, folder in zip(tasks, losses, folders, strict=True)
    ]


def fit_until(
    done: Callable[[Trained], bool],
    checks: Collection[int],
    tasks: Sequence[Task],
    train: Train,
    workdir: epath.Path,
) -> list[Trained]:
    """Early stopping: trains each model until `done` holds at a step in `checks`, or to the end.

    The checkpoints of those steps are kept, so a resumed run stops each model at the same step.
    """
    waiting = [dataclasses.replace(x, snapshots={*x.snapshots, *checks}) for x in tasks]
    trained: dict[str, Trained] = {}
    for step in sorted({*checks, train.steps}):
        names = [task.name for task in waiting]
        trained.update(zip(names, fit(waiting, train, workdir, step), strict=True))
        if not (waiting := [task for task in waiting if not done(trained[task.name])]):
            break
    return list(trained.values())
