"""One model in training: its task, its state, its losses so far, and its checkpoints."""

import dataclasses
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
from prh_jax.training.objectives import Objective
from prh_jax.training.optimisers import optimiser
from prh_jax.training.step import Recipe, State, evaluate, initialise

_BATCHES = P(None, devices.AXIS)
# Training has diverged once its loss is this many times the initial loss, even if still finite.
_DIVERGED = 50


@dataclasses.dataclass(frozen=True)
class Task:
    """A model to train.

    Attributes:
        keys: What identifies it within the run: `model`, `seed`, and perhaps `dt` or `width`.
        model: The network, in float32.
        objective: Its loss.
        draw: Draws a training batch, with a NumPy generator seeded by the seed and the step.
        held_out: Evaluation batches, each shaped like a training batch.
        snapshots: Steps whose checkpoints are kept, besides the first and the last.
        example: An input on which to initialise the model. The default is `model.example()`.
        card: Entries of the checkpoint's `model.json`, beside or in place of the usual ones.
    """

    keys: Mapping[str, Any]
    model: nn.Module
    objective: Objective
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
    """The batches stacked as [count, batch, ...], with the batch axis sharded over the mesh."""
    return devices.put(jax.tree.map(lambda *parts: np.stack(parts), *batches), _BATCHES)


class Trainee:
    """A model that trains until each of its kept steps, up to `until`, has a checkpoint.

    It resumes from the latest checkpoint that comes before all the missing ones.

    Attributes:
        step: How many steps it has taken.
        end: The last of the missing steps, at which training stops.
    """

    def __init__(self, task: Task, train: Train, checkpoints: Checkpoints, until: int) -> None:
        self.task, self._train, self._checkpoints = task, train, checkpoints
        self._present = checkpoints.steps()
        missing = task.missing_steps(train, self._present, until)
        earlier = [step for step in self._present if step < min(missing)]
        self.step, self.end = max(earlier, default=0), max(missing)

        self.saves = self._every(train.checkpoint_every)
        self._evaluations = self._every(train.eval_every)

        self.recipe = Recipe.of(task.model, task.objective, train)
        # The model's name joins the seed, or two kinds of model would start with equal weights.
        self._stream = [task.keys["seed"], zlib.crc32(task.keys["model"].encode())]
        self.state = initialise(self.recipe, np.random.default_rng(self._stream), task.example)
        self._held_out = stack(task.held_out)
        if earlier:
            self._resume()
        else:
            self._start()

    def _start(self) -> None:
        steps = self._train.steps
        self._losses = {"train_loss": np.zeros(steps), "eval_loss": np.full(steps + 1, np.nan)}
        loss = self._evaluate()
        if self._present:
            # Step 0 was lost. Other weights in its place would be a false untrained control.
            stored = self._checkpoints.restore(self._present[0])["losses"]["eval_loss"][0]
            require(
                np.isclose(loss, stored, rtol=1e-4, atol=0),
                f"{self.task.name} has lost its checkpoint of step 0, and its seed now draws other "
                "initial weights than it was trained from; restore it, or use a new --workdir.",
            )
        self.save()

    def _resume(self) -> None:
        saved = self._checkpoints.restore(self.step, optimiser(self._train))
        carried = jax.tree.unflatten(jax.tree.structure(self.state.carried), saved.get("state", []))
        restored = {"params": saved["params"], "optimiser": saved["optimiser"], "carried": carried}
        restored["step"] = np.int32(self.step)
        self.state = self.state._replace(**devices.put(restored, P()))
        self._losses = saved["losses"]

    def _every(self, period: int) -> set[int]:
        """The steps that are multiples of `period`, and those whose checkpoints are kept."""
        return {*range(0, self._train.steps, period), *self.task.kept_steps(self._train)}

    def stops(self) -> tuple[int, ...]:
        """The step at which each call to `advance` ends. Evaluating or saving ends one early."""
        stops = self._evaluations | self.saves | self._every(choices.steps_per_call())
        return tuple(sorted(stop for stop in stops if self.step < stop <= self.end))

    def batches(self, start: int, stop: int) -> PyTree:
        """The batches of these steps, padded to a fixed count so that `advance` compiles once."""
        rngs = (np.random.default_rng([*self._stream, 1 + i]) for i in range(start, stop))
        drawn = [self.task.draw(rng) for rng in rngs]
        return stack(drawn + drawn[:1] * (choices.steps_per_call() - len(drawn)))

    def _evaluate(self) -> float:
        loss = float(evaluate(self.recipe, self.state, self._held_out))
        self._losses["eval_loss"][self.step] = loss
        return loss

    def reach(self, step: int, state: State, losses: jax.Array) -> dict[str, float]:
        """Records the result of `advance`, and returns the losses to log. Raises on divergence."""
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
