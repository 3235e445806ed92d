"""One model in training: its task, its state, its losses so far, and its checkpoints."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from prh_jax.backend import choices, devices
from prh_jax.errors import require
from prh_jax.settings.common import Train
from prh_jax.training.checkpoints import Checkpoints
from prh_jax.training.objectives import Objective, PlainLoss
from prh_jax.training.step import Recipe, State, evaluate, initialise

_BATCHES = P(None, devices.AXIS)
# A loss this many times the untrained network's has diverged, though it may never overflow.
_DIVERGED = 50


@dataclasses.dataclass(frozen=True)
class Task:
    """A model to train.

    Attributes:
        keys: What tells it from the run's other models: `model`, `seed`, and perhaps more.
        model: The network, in float32.
        objective: Its loss.
        draw: Makes a training batch from a generator that the seed and the step determine.
        held_out: Evaluation batches, each shaped like a training batch.
        snapshots: Steps whose checkpoints are kept, besides the first and the last.
        example: An input on which to initialise the model. The default is `model.example()`.
        card: Entries of the checkpoint's `model.json`, beside or in place of the usual ones.
    """

    keys: Mapping[str, Any]
    model: nn.Module
    objective: Objective | PlainLoss
    draw: Callable[[np.random.Generator], PyTree]
    held_out: list[PyTree]
    snapshots: Collection[int] = ()
    example: PyTree = None
    card: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        rest = (f"{key}{value}" for key, value in self.keys.items() if key != "model")
        return "-".join([self.keys["model"], *rest])

    def kept_steps(self, train: Train) -> set[int]:
        return {0, *self.snapshots, train.steps}

    def missing_steps(self, train: Train, present: Collection[int], until: int) -> set[int]:
        return {step for step in self.kept_steps(train) if step <= until and step not in present}


def stack(batches: list[PyTree]) -> PyTree:
    """Batches as [count, batch, ...] on the mesh, each divided between the devices."""
    return devices.put(jax.tree.map(lambda *parts: np.stack(parts), *batches), _BATCHES)


def _resume(fresh: State, saved: PyTree, step: int) -> State:
    """A checkpoint holds flat lists, since Orbax would not give named tuples back as they were."""
    moments = jax.tree.unflatten(jax.tree.structure(fresh.optimiser), saved["optimiser"])
    carried = jax.tree.unflatten(jax.tree.structure(fresh.carried), saved.get("state", []))
    restored = {"params": saved["params"], "optimiser": moments, "carried": carried}
    return fresh._replace(**devices.put(restored | {"step": np.int32(step)}, P()))


class Trainee:
    """A model at the last checkpoint before the first kept step that has none.

    Attributes:
        step: How many steps it has taken.
        end: The last kept step, up to `until`, that has no checkpoint.
    """

    def __init__(self, task: Task, train: Train, checkpoints: Checkpoints, until: int) -> None:
        self.task, self._train, self._checkpoints = task, train, checkpoints
        self._present = checkpoints.steps()
        missing = task.missing_steps(train, self._present, until)
        earlier = [step for step in self._present if step < min(missing)]
        self.step, self.end = max(earlier, default=0), max(missing)

        self.recipe = Recipe.of(task.model, task.objective, train)
        # Models of different kinds never share a seed's draws, which would align them at the start.
        self._stream = [task.keys["seed"], zlib.crc32(task.keys["model"].encode())]
        self.state = initialise(self.recipe, np.random.default_rng(self._stream), task.example)
        self._held_out = stack(task.held_out)
        if earlier:
            saved = checkpoints.restore(self.step)
            self.state, self._losses = _resume(self.state, saved, self.step), saved["losses"]
        else:
            self._losses = {
                "train_loss": np.zeros(train.steps),
                "eval_loss": np.full(train.steps + 1, np.nan),
            }
            self._evaluate()
            self.save()

    @functools.cached_property
    def _evaluations(self) -> set[int]:
        return self._every(self._train.eval_every)

    @functools.cached_property
    def saves(self) -> set[int]:
        return self._every(self._train.checkpoint_every)

    def _every(self, period: int) -> set[int]:
        return {*range(0, self._train.steps, period), *self.task.kept_steps(self._train)}

    def stops(self) -> tuple[int, ...]:
        """Where each call to the devices ends. A call ends early where the host has work to do."""
        stops = self._evaluations | self.saves | self._every(choices.steps_per_call())
        return tuple(sorted(stop for stop in stops if self.step < stop <= self.end))

    def batches(self, start: int, stop: int) -> PyTree:
        """The batches of one call. Slots that it does not use repeat the first."""
        rngs = (np.random.default_rng([*self._stream, 1 + i]) for i in range(start, stop))
        drawn = [self.task.draw(rng) for rng in rngs]
        return stack(drawn + drawn[:1] * (choices.steps_per_call() - len(drawn)))

    def _evaluate(self) -> float:
        loss = float(evaluate(self.recipe, self.state, self._held_out))
        self._losses["eval_loss"][self.step] = loss
        return loss

    def reach(self, step: int, state: State, losses: jax.Array) -> dict[str, float]:
        """Takes the result of a call, and gives the losses to show. Refuses one that diverged."""
        recent = np.asarray(losses)[: step - self.step]
        self._losses["train_loss"][self.step : step] = recent
        self.step, self.state = step, state
        measured = {"train_loss": float(recent.mean())}
        if step in self._evaluations:
            measured["eval_loss"] = self._evaluate()
        worst, untrained = np.max(list(measured.values())), self._losses["eval_loss"][0]
        require(
            np.isfinite(worst) and recent.mean() <= _DIVERGED * max(untrained, 1),
            f"{self.task.name} diverged by step {step} (loss {worst:.3g}); its earlier checkpoints "
            f"are kept. Lower train.learning_rate={self._train.learning_rate}, in a new --workdir.",
        )
        return measured

    def save(self) -> None:
        if self.step in self._present:
            return
        stored = {"params": self.state.params, "optimiser": jax.tree.leaves(self.state.optimiser)}
        if carried := jax.tree.leaves(self.state.carried):
            stored["state"] = carried
        self._checkpoints.save(self.step, stored | {"losses": self._losses})
