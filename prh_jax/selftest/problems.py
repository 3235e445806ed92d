"""Small problems for every kernel and training step. `answers.json` has their float64 answers.

The inputs come from `RandomState`, whose numbers NumPy promises never to change.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from prh_jax import metrics, probes
from prh_jax.backend import choices, devices
from prh_jax.models.convnet import Autoencoder, Encoder
from prh_jax.models.transformer import Transformer
from prh_jax.settings.common import Train
from prh_jax.settings.known_metrics import BUILT_IN
from prh_jax.studies.video_clips.batches import Pairs
from prh_jax.studies.video_models.autoencoder import Reconstruction
from prh_jax.studies.video_models.contrastive import InfoNCE
from prh_jax.training import objectives, step

STEPS, RATE, TEMPERATURE = 4, 3e-3, 0.1
_ROWS, _BATCH = 256, 64


class Problem(NamedTuple):
    name: str  # its key in answers.json
    solve: Callable[[], Any]
    tolerance: float  # the error allowed, relative to the answer's largest value
    variant: str = ""  # printed after the name, where several problems share one answer


def features() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two noisy views of shared factors, away from the origin, and a class for each row."""
    rng = np.random.RandomState(0)
    factors = rng.randn(_ROWS, 12)
    a, b = (factors @ rng.randn(12, d) + 3 * rng.randn(_ROWS, d) + 2 for d in (24, 16))
    return a.astype(np.float32), b.astype(np.float32), factors[:, :3].argmax(axis=1)


def networks() -> dict[str, tuple[nn.Module, objectives.Objective, PyTree]]:
    """A small model of each kind, with its objective and one batch, by name."""
    rng, shape = np.random.RandomState(0), (16, 16, 1)
    frames = rng.randint(256, size=(_BATCH, *shape)).astype(np.uint8)
    rows = np.arange(_BATCH, dtype=np.int32)
    return {
        "transformer": (
            Transformer(4, 20, 32, 1, 2),
            objectives.NextToken(),
            rng.randint(4, size=(_BATCH, 20)).astype(np.int8),
        ),
        "autoencoder": (Autoencoder(shape, (8, 16), 8), Reconstruction(), frames),
        "contrastive": (
            Encoder(shape, (8, 16), 8),
            InfoNCE(TEMPERATURE, frames_per_clip=4, same_clip_negatives=True),
            Pairs(frames, rows // 4, rows % 4, np.ones_like(rows)),
        ),
    }


def first_weights(model: nn.Module) -> PyTree:
    """Fixed weights to train from. Those of `model.init` may change with the version of JAX."""
    rng = np.random.RandomState(0)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), model.example()))

    def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
        return rng.normal(0, np.prod(like.shape[:-1]) ** -0.5, like.shape).astype(like.dtype)

    return jax.tree.map(draw, shapes)


def _losses(
    model: nn.Module, objective: objectives.Objective, batch: PyTree, dtype: str
) -> np.ndarray:
    """The losses of a few AdamW steps on one batch. All but the first depend on the gradient."""
    train = Train(
        learning_rate=RATE, warmup_fraction=0, final_rate_ratio=1, weight_decay=0, dtype=dtype
    )
    recipe = step.Recipe.of(model, objective, train)
    state = step.initialise(recipe, np.random.default_rng(0))
    batches = jax.tree.map(lambda x: np.stack([x] * STEPS), batch)
    weights, batches = devices.put((first_weights(model), batches), P())
    _, losses = step.advance(recipe, state._replace(params=weights), batches, np.int32(STEPS))
    return np.asarray(losses)


def _chance(a: np.ndarray, b: np.ndarray, metric: str) -> float:
    return metrics.calibrate(a, b, metric=metric).chance


def problems() -> Iterator[Problem]:
    a, b, labels = features()
    for name in BUILT_IN:
        yield Problem(name, functools.partial(metrics.layer_grid, [a], [b], metric=name), 2e-4)
    for name in ("mutual_knn", "cka"):
        # The answer is the mean over all permutations, of which the null draws 200.
        yield Problem(f"{name} null", functools.partial(_chance, a, b, name), 0.04)
    yield Problem("svm", lambda: probes.fit_linear_svm(a, labels, tolerance=1e-5).bias, 5e-3)
    for name, network in networks().items():
        for dtype in dict.fromkeys(["float32", choices.training_dtype()]):
            tolerance = 2e-3 if dtype == "float32" else 5e-2
            solve = functools.partial(_losses, *network, dtype)
            yield Problem(f"{name} steps", solve, tolerance, f" in {dtype}")
