"""Every kind of work on all of this process's devices: `python -m on_devices FOLDER`."""

import contextlib
import json
import sys
from pathlib import Path

import jax
import numpy as np
import oracles
import small_task

from prh_jax import metrics, probes
from prh_jax.backend import devices
from prh_jax.config import Train
from prh_jax.errors import Preempted
from prh_jax.models.convnet import Autoencoder, Encoder
from prh_jax.studies.video_clips.batches import Pairs
from prh_jax.studies.video_models.autoencoder import Reconstruction
from prh_jax.studies.video_models.contrastive import InfoNCE
from prh_jax.training import step, trainee


def video_steps():
    rng, rows = np.random.default_rng(0), np.arange(16, dtype=np.int32)
    frames = rng.integers(256, size=(16, 16, 16, 1), dtype=np.uint8)
    pairs = Pairs(frames, rows // 4, rows % 4, np.ones_like(rows))
    for module, objective, batch in (
        (Autoencoder, Reconstruction(), frames),
        (Encoder, InfoNCE(0.1, 4, True), pairs),
    ):
        recipe = step.Recipe.of(
            module((16, 16, 1), (4,), 8), objective, Train(steps=3, dtype="float32")
        )
        yield module.__name__, recipe, step.initialise(recipe, rng), trainee.stack([batch] * 3)


def measure():
    a, b = oracles.related(0, n=203)
    a[150:] = a[150]  # ties take the last pass of the search
    found = {"neighbours": np.asarray(metrics.nearest_neighbors(a)).tolist(), "flops": {}}
    found["rbf_cka"] = float(metrics.cka(a, b, kernel="rbf"))
    found["cka"] = float(metrics.cka(a, b, unbiased=True))
    for metric in ("mutual_knn", "cka", "svcca"):
        result = metrics.calibrate([a, b], [b], metric=metric, permutations=20)
        found[f"{metric} null"] = [*result.null, *result.grid.ravel().tolist()]
    labels = (a[:, :2] > 0).astype(int)
    found["probe"] = probes.cross_validate(b, labels, folds=2).accuracy.tolist()
    for name, recipe, state, batches in video_steps():
        program = step.advance.lower(recipe, state, batches, np.int32(3)).compile()
        found[name] = program(state, batches, np.int32(3))[1].tolist()
        found["flops"][name] = program.cost_analysis()["flops"]
        found["frames"] = [x.data.shape[1] for x in jax.tree.leaves(batches)[0].addressable_shards]
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with jax.set_mesh(devices.make_mesh()):
        (folder / "found.json").write_text(json.dumps(measure()))
        with contextlib.suppress(Preempted):
            small_task.fit(folder, on_draw=small_task.signal_at("SIGTERM", 35))
