"""The ways of running the tests that are marked `oracle`: `pytest -m oracle --way=WAY`.

eager:  as a user's plain call, which on a lone CPU is mostly NumPy.
jit:    each metric under `jax.jit`.
gpu:    a GPU's algorithms and float16 proposals, on a mesh of four CPU devices.
tpu:    a TPU's, with bfloat16 and no float64, on three.
"""

import contextlib
import functools

import jax
import numpy as np

DEVICES = {"eager": 0, "jit": 0, "gpu": 4, "tpu": 3}
_TRACEABLE = (
    *("nearest_neighbors", "tied_share", "mutual_knn", "cycle_knn", "lcs_knn", "edit_distance_knn"),
    *("cknna", "cka", "svcca", "pwcca", "procrustes", "rsa", "distance_correlation"),
    "information_imbalance",
)


def _survives_float32(x):
    """`jax.jit` would round away the spread of float64 rows that lie far from the origin."""
    x = np.asarray(x, float)
    return np.abs(np.float32(x) - x).max() <= 1e-6 * np.ptp(x, axis=0).max()


def _under_jit(function):
    @functools.wraps(function)
    def call(*arrays, **options):
        plain = all(isinstance(x, np.ndarray) and x.dtype.isnative for x in arrays)
        if not (plain and all(map(_survives_float32, arrays))):
            return function(*arrays, **options)
        return jax.jit(functools.partial(function, **options))(*arrays)

    return call


def install(way):
    """Sets up this process. Call it before JAX has started, and before tests are collected."""
    from prh_jax import metrics
    from prh_jax.backend import choices

    if way != "eager":
        choices.search_is_exhaustive = lambda *sizes: False
    if way == "jit":
        for name in _TRACEABLE:
            setattr(metrics, name, _under_jit(getattr(metrics, name)))
    if DEVICES[way]:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", DEVICES[way])
        jax.default_backend = lambda: way
        # Small inputs then take the routes of large ones: several tiles, and float64 on a device.
        choices.search_tile_side, choices.rows_worth_sharding = lambda: 96, lambda: 0
        choices.float64_goes_to_device = lambda *sizes: choices.has_float64()


def mesh(way):
    from prh_jax.backend import devices

    return jax.set_mesh(devices.make_mesh()) if DEVICES[way] else contextlib.nullcontext()
