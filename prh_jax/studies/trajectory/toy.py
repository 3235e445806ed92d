"""A toy network that learns scikit-learn's digits, for a trajectory that needs no download."""

import dataclasses
from pathlib import Path

import numpy as np
from etils import epath
from scipy import special
from sklearn.datasets import load_digits

from prh_jax import array_bytes
from prh_jax.studies.trajectory.config import TrajectoryConfig
from prh_jax.workdir import ownership

_SAMPLES, _WIDTH = 256, 32
_STEPS = (0, 3, 10, 30, 100, 300)


def _train(pixels: np.ndarray, digits: np.ndarray, seed: int) -> dict[int, bytes]:
    """Gradient descent on one hidden layer. Returns the held-out images' features at each step."""
    rng, saved = np.random.default_rng(seed), {}
    held_out, x, targets = pixels[:_SAMPLES], pixels[_SAMPLES:], np.eye(10)[digits[_SAMPLES:]]
    first, second = (rng.normal(0, m**-0.5, (m, n)) for m, n in ((64, _WIDTH), (_WIDTH, 10)))
    for step in range(_STEPS[-1] + 1):
        if step in _STEPS:
            seen = np.tanh(held_out @ first)
            saved[step] = array_bytes.to_npz(
                hidden=np.float32(seen), logits=np.float32(seen @ second)
            )
        hidden = np.tanh(x @ first)
        errors = (special.softmax(hidden @ second, axis=1) - targets) / len(x)
        first -= x.T @ (errors @ second.T * (1 - hidden**2))
        second -= hidden.T @ errors
    return saved


def write(config: TrajectoryConfig, workdir: epath.Path) -> TrajectoryConfig:
    """Writes a run's steps, and another seed's last, under `example/`. Returns a config of them."""
    pixels, digits = load_digits(return_X_y=True)
    pixels = (pixels - pixels.mean(axis=0)) / 16
    contents = {f"steps/step_{step}.npz": x for step, x in _train(pixels, digits, 0).items()}
    contents["teacher.npz"] = _train(pixels, digits, 1)[_STEPS[-1]]
    named = {f"example/{name}": content for name, content in contents.items()}
    # A file that was written again would get a new stamp, and be scored again.
    ownership.write(workdir, {x: named[x] for x in named if not ownership.owns(workdir, x)})
    folder = Path(workdir) / "example"
    return dataclasses.replace(
        config, reference=str(folder / "teacher.npz"), checkpoints=(str(folder / "steps"),)
    )
