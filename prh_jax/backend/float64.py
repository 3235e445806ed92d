"""Float64 linear algebra on NumPy arrays, which a GPU does if it is large enough to gain by it.

Maps, whitening and intervals need float64. Their light steps stay in NumPy, where no shape has to
be compiled, and their products and factorisations come here. So do whole programs in float64.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prh_jax.backend import choices
from prh_jax.errors import require


@functools.cache
def _compiled(operation: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(functools.partial(operation, jnp))


def _run(operation: Callable[..., Any], operations: int, entries: int, *matrices: Any) -> Any:
    """`operation(xp, *matrices)`, where `xp` is NumPy or `jax.numpy`. The results are NumPy's."""
    if not choices.float64_goes_to_device(operations, entries):
        return operation(np, *matrices)
    # Every process of a cluster does this alone, on a device of its own.
    with jax.set_mesh(None), jax.enable_x64(True), jax.default_device(jax.local_devices()[0]):
        return jax.tree.map(np.array, _compiled(operation)(*matrices))


def program(function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """Calls a jitted function that computes in float64. A TPU leaves it to the host's CPU."""
    with jax.enable_x64(True):
        if choices.has_float64():
            return function(*arrays, **options)
        require(
            not any(isinstance(x, jax.core.Tracer) for x in arrays),
            "This metric needs float64, which a TPU lacks; call it outside jax.jit.",
        )
        with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
            found = jax.device_get(function(*jax.device_get(arrays), **options))
    return jax.device_put(found)


def _product(xp: Any, x: Any, y: Any) -> Any:
    return x @ y


def _eigh(xp: Any, x: Any) -> Any:
    return xp.linalg.eigh(x)


def _svd(xp: Any, x: Any) -> Any:
    return xp.linalg.svd(x, full_matrices=False)


def _qr(xp: Any, x: Any) -> Any:
    return xp.linalg.qr(x)


def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x @ y`, for two matrices."""
    return _run(_product, 2 * x.size * y.shape[1], x.size + y.size + len(x) * y.shape[1], x, y)


def _factorised(operation: Callable[..., Any], x: np.ndarray) -> Any:
    return _run(operation, 8 * x.size * min(x.shape), 4 * x.size, x)


# As those of `np.linalg`. The SVD and the QR decomposition are the thin ones.
eigh, svd, qr = (functools.partial(_factorised, operation) for operation in (_eigh, _svd, _qr))
