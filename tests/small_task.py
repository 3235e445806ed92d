"""A training run small enough to repeat, and to kill: `python -m small_task WORKDIR HOW STEP`."""

import dataclasses
import os
import signal
import sys

import jax
import numpy as np
import optax
from etils import epath

from prh_jax.backend import devices
from prh_jax.config import Train
from prh_jax.models.transformer import Transformer
from prh_jax.studies.game_rules import tictactoe
from prh_jax.training import loop, objectives
from prh_jax.training.trainee import Task

TRAIN = Train(steps=60, batch_size=8, eval_every=25, checkpoint_every=20, dtype="float32")
TOKENS = tictactoe.TEXT.encode(tictactoe.WORLD.all_games()[::997])


@dataclasses.dataclass(frozen=True)
class Noisy:
    """Takes a key and carries state, and each changes the weights that training ends with."""

    def init_state(self, variables):
        return {"average": variables, "steps": 0}

    def loss(self, module, variables, batch, key, state):
        tokens = batch * jax.random.bernoulli(key, 0.9, batch.shape)
        average = optax.incremental_update(variables, state["average"], 0.1)
        drift = optax.tree.norm(optax.tree.sub(variables, state["average"]), squared=True)
        loss, _ = objectives.NextToken().loss(module, variables, tokens, key, {})
        loss += drift * state["steps"]
        return loss, {"average": average, "steps": state["steps"] + 1}


def task(seed=0, on_draw=lambda: None, objective=Noisy(), width=8):  # noqa: B008
    def draw(rng):
        on_draw()
        return TOKENS[rng.integers(len(TOKENS), size=8)]

    model = Transformer(10, 37, width=width, layers=1, heads=1)
    return Task({"model": "text", "seed": seed}, model, objective, draw, [TOKENS[:8]])


def fit(workdir, train=TRAIN, **options):
    return loop.fit([task(**options)], train, epath.Path(workdir))[0]


def signal_at(name, step):
    """Sends this process the signal while the batch for that step is drawn."""
    count = iter(range(10**6))
    return lambda: next(count) == step and os.kill(os.getpid(), getattr(signal, name))


def kill_during_save(step):
    """Dies when the checkpoint is written but not yet renamed into place."""
    rename = os.rename

    def renamed(source, target, **options):
        if os.path.basename(target) == str(step):
            os.kill(os.getpid(), signal.SIGKILL)
        rename(source, target, **options)

    os.rename = renamed


def flat(params):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)])


if __name__ == "__main__":
    workdir, how, step = sys.argv[1], sys.argv[2], int(sys.argv[3])
    devices.divide_cpu()
    with devices.training_mesh(TRAIN.batch_size):
        print(devices.device_count(), devices.make_mesh().size, flush=True)
    if how == "save":
        kill_during_save(step)
    fit(workdir, on_draw=(lambda: None) if how == "save" else signal_at(how, step))
