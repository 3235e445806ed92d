"""Three toy models of scikit-learn's handwritten digits, for a survey that needs no download."""

import dataclasses
from pathlib import Path

import numpy as np
from etils import epath
from sklearn.datasets import load_digits

from prh_jax import array_bytes
from prh_jax.studies.model_features import sources
from prh_jax.studies.survey.config import SurveyConfig
from prh_jax.workdir import ownership

_SAMPLES = 256
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# The pixels that each model sees, and the width of its hidden layer.
_MODELS = {"top": (slice(0, 32), 16), "bottom": (slice(32, 64), 32), "whole": (slice(0, 64), 64)}


def _saved(hidden: np.ndarray, readout: np.ndarray) -> bytes:
    hidden = hidden[:_SAMPLES]
    return array_bytes.to_npz(layer0=np.float32(hidden), layer1=np.float32(hidden @ readout))


def write(config: SurveyConfig, workdir: epath.Path) -> tuple[SurveyConfig, list[sources.Source]]:
    """Writes a table and feature files under `example/`. Returns `study.read`'s arguments."""
    pixels, digits = load_digits(return_X_y=True)
    rng, contents, sizes = np.random.default_rng(0), {}, []
    targets = np.eye(10)[digits[_SAMPLES:]] - 0.1
    for name, (seen, width) in _MODELS.items():
        x = (pixels[:, seen] - pixels[:, seen].mean(axis=0)) / 32
        # "Training" is least squares, on other images than those that are surveyed.
        to_classes = np.linalg.lstsq(x[_SAMPLES:], targets, rcond=0.01)[0]
        hidden = np.tanh(x @ to_classes @ rng.normal(size=(10, width)))
        readout = np.linalg.lstsq(hidden[_SAMPLES:], targets)[0]
        contents[f"{name}.npz"] = _saved(hidden, readout)
        at_random = np.tanh(x @ rng.normal(size=(x.shape[1], width)))
        contents[f"{name}.untrained.npz"] = _saved(at_random, rng.normal(size=readout.shape))
        accuracy = np.mean((hidden @ readout).argmax(axis=1)[:_SAMPLES] == digits[:_SAMPLES])
        sizes.append(f"{name},{(x.shape[1] + 10) * width},{accuracy:.3f}\n")
    contents["scores.csv"] = "".join(["model,parameters,accuracy\n", *sizes]).encode()
    lines = (f"a handwritten {_WORDS[digit]}\n" for digit in digits[:_SAMPLES])
    contents["digits.csv"] = "".join(["text\n", *lines]).encode()
    ownership.write(workdir, {f"example/{name}": content for name, content in contents.items()})
    folder = Path(workdir) / "example"
    config = dataclasses.replace(
        config, table=str(folder / "digits.csv"), scores=config.scores or str(folder / "scores.csv")
    )
    return config, [sources.open_file(x, folder / f"{x}.npz", config.untrained) for x in _MODELS]
