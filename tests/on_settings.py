"""The toolkit and a study under a user's JAX settings: `python -m on_settings SETTING FOLDER`."""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
import oracles
import programs
import undrawn
from jax.sharding import PartitionSpec as P

from prh_jax import metrics, probes
from prh_jax.backend import devices
from prh_jax.settings.known_metrics import BUILT_IN


def measure(place=np.asarray, names=("mutual_knn", "unbiased_cka", "rbf_cka", "svcca", "rsa")):
    a, b = oracles.related(0)
    labels = (a[:, :2] > 0).astype(int)
    a, b = place(a), place(b)
    found = {"cka": metrics.cka(a, b), "tied": metrics.tied_share(a)}
    found["traced"] = jax.jit(metrics.mutual_knn)(a, b)
    found["traced rsa"] = jax.jit(metrics.rsa)(a, b)
    for name in names:
        result = metrics.calibrate({"z": a, "a": b}, b, metric=name, permutations=19)
        found[name] = [*result.null, *result.grid.ravel()]
    found["grid"] = metrics.layer_grid({"z": a, "a": b}, [b])
    found["probe"] = probes.cross_validate(b, labels, folds=2, tolerance=1e-6, c=0.01).accuracy
    fit = functools.partial(probes.fit_linear_svm, num_classes=2, loss="hinge", c=1e-4)
    found["hinge"] = fit(b, labels).predict(b)
    found["traced probe"] = jax.jit(functools.partial(fit, loss="squared_hinge"))(
        b, labels
    ).converged
    return {name: np.asarray(value, float).tolist() for name, value in found.items()}


def under_x64(folder):
    jax.config.update("jax_enable_x64", True)
    return measure(jax.numpy.asarray, BUILT_IN)


def under_make_mesh(folder):
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    place = functools.partial(jax.device_put, device=jax.NamedSharding(mesh, P("x")))
    a, b = (place(x) for x in oracles.related(0))
    unset = [float(metrics.cka(a, b)), float(jax.jit(metrics.cka)(a, b))]
    with jax.set_mesh(mesh):
        found = measure(place) | {"unset": unset}
        found["host"] = float(metrics.mutual_knn(*oracles.related(0)) + 0 * a.sum())
        found["devices"] = devices.on_any_mesh(devices.device_count)()
        large = place(np.zeros((1024, 8), np.float32))
        found["divided"] = "all_gather" in jax.jit(metrics.tied_share).lower(large).as_text()
        programs.run("tictactoe:smoke", folder / "study", model__layers=1, train__steps=4)
    return found


if __name__ == "__main__":
    undrawn.skip_rendering()
    folder = Path(sys.argv[2])
    found = {"x64": under_x64, "make_mesh": under_make_mesh}[sys.argv[1]](folder)
    (folder / "found.json").write_text(json.dumps(found))
