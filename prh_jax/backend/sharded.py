"""Features too large for one device, sharded by rows: each device holds one run of them.

Arrays with only a few values for each row, such as labels and lists of neighbours, are replicated
on every device. `ring` has the programs' side of it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, ValuesView
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from prh_jax.arrays import require_unmasked
from prh_jax.backend import cluster, devices, memory
from prh_jax.backend.devices import AXIS, Function

# For each value of a layer that is searched or probed: eight copies in float32.
WORKING_BYTES = 32

REFUSAL = (
    "Sharded rows serve the neighbour metrics, CKA, their grids and calibration, and the SVM "
    "probes. This needs every row on one device: give it an ordinary array, or a sample."
)


@dataclasses.dataclass(frozen=True, eq=False)
class ShardedRows:
    """What `divide_rows` returns.

    Attributes:
        rows: The matrix on the mesh, padded with rows of zeros so that the shards are equal.
        n: The number of real rows.
        ranges: The least and the greatest value of each column.
    """

    rows: Float[Array, "padded d"] = dataclasses.field(repr=False)
    n: int
    ranges: Float[np.ndarray, "2 d"] = dataclasses.field(repr=False)

    ndim, dtype = 2, np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.rows.shape[1]

    @property
    def mesh(self) -> Any:
        return cast(jax.NamedSharding, self.rows.sharding).mesh

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.n

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(REFUSAL)

    def min(self, axis: int | None = None) -> Any:
        return self.ranges.min(axis)

    def max(self, axis: int | None = None) -> Any:
        return self.ranges.max(axis)

    def padded(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        """One value for each real row, extended with `fill` for the rows of padding."""
        padding = [(0, len(self.rows) - self.n)] + [(0, 0)] * (values.ndim - 1)
        return np.pad(values, padding, constant_values=fill)


@jax.jit(static_argnums=1)
def _column_ranges(rows: Array, n: int) -> Float[Array, "2 d"]:
    real = jnp.arange(len(rows))[:, None] < n
    ranges = rows.min(0, where=real, initial=np.inf), rows.max(0, where=real, initial=-np.inf)
    # A maximum across devices may drop NaN, but a sum keeps it, so 0 * rows brings it back.
    return devices.replicate(jnp.stack(ranges) + (0 * rows).sum(axis=0))


def divide_rows(x: Any) -> ShardedRows:
    """Gives each device a shard of a matrix's rows. Each host reads only those of its own devices.

    The result may stand for the matrix in the neighbour metrics, `cka`, `layer_grid`, `calibrate`,
    `fit_linear_svm` and `cross_validate`. It lies on the mesh that is set, or else on all devices.
    In a cluster, every process makes the same calls.

    Args:
        x: An [n, d] array that reads only the rows that are asked of it: `np.load(file,
            mmap_mode="r")`, or a dataset of h5py's or Zarr's. Its values are rounded to float32.

    Returns:
        The sharded rows.

    Raises:
        ValueError: For another shape, for NaN or infinity, and in a cluster of CPUs that has a
            compilation cache.

    Example:
        >>> from prh_jax import metrics
        >>> x = divide_rows(np.random.default_rng(0).normal(size=(500, 8)))
        >>> x.shape, round(float(metrics.cka(x, x)), 3)
        ((500, 8), 1.0)
    """
    if isinstance(x, ShardedRows):
        return x
    if cluster.cache_would_crash():
        raise ValueError(
            "A cluster of CPUs can crash on programs from JAX's compilation cache; start every "
            "process with JAX_ENABLE_COMPILATION_CACHE=false."
        )
    require_unmasked(x, "x")
    shape = tuple(getattr(x, "shape", ()))
    if len(shape) != 2 or 0 in shape or "complex" in str(x.dtype):
        raise ValueError(f"x must be an array of real numbers, [rows, features]; not {shape}.")
    (n, width), mesh = shape, jax.sharding.get_mesh()
    mesh = devices.make_mesh(jax.device_count()) if mesh.empty else devices.flattened(mesh)
    # Shards are read in blocks whose size is a power of two, and a search needs a multiple of 256.
    multiple = 256 if n <= 2**16 * mesh.size else 4096
    shard = -(-n // (multiple * mesh.size)) * multiple

    def read(index: tuple[slice, ...] | None) -> np.ndarray:
        start = (index[0].start if index else 0) or 0
        rows, count = np.zeros((shard, width), np.float32), min(n - start, shard)
        if count > 0:
            with np.errstate(over="ignore"):
                rows[:count] = x[start : start + count]
        return rows

    with jax.set_mesh(mesh):
        sharding = jax.NamedSharding(mesh, P(AXIS))
        rows = jax.make_array_from_callback((shard * mesh.size, width), sharding, read)
        ranges = np.asarray(_column_ranges(rows, n))
    if not np.isfinite(ranges).all():
        raise ValueError("x holds NaN or infinity, or a value too large for float32.")
    return ShardedRows(rows, n, ranges)


def is_needed(size: float) -> bool:
    """Whether work of `size` bytes is too large for one device, on a mesh that could shard it."""
    if devices.device_count() == 1 or jax.sharding.get_abstract_mesh().axis_names != (AXIS,):
        return False
    return size > memory.device_capacity(jax.local_devices()[0])


def outgrows_device(values: int) -> bool:
    """Whether a layer of so many values must be sharded, to be searched or probed."""
    return is_needed(WORKING_BYTES * values)


def _sharded_among(*arguments: Any) -> list[ShardedRows]:
    """The `ShardedRows` among arguments that are each a layer, or a list or a dict of layers."""
    listed = (x.values() if isinstance(x, Mapping) else x for x in arguments)
    layers = (x if isinstance(x, list | tuple | ValuesView) else [x] for x in listed)
    return [x for x in itertools.chain.from_iterable(layers) if isinstance(x, ShardedRows)]


def is_sharded(*arguments: Any) -> bool:
    return bool(_sharded_among(*arguments))


def _on_host(tree: Any) -> Any:
    # A pytree would sort a plain dict, and so reorder its layers.
    if type(tree) is dict:
        return {name: _on_host(x) for name, x in tree.items()}
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def accepted(function: Function) -> Function:
    """Lets a public function take `ShardedRows`, by running it on their mesh.

    Without any, it acts as `devices.on_any_mesh`.
    """
    unsharded = devices.on_any_mesh(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        meshes = {x.mesh for x in _sharded_among(*args, *options.values())}
        if not meshes:
            return unsharded(*args, **options)
        if len(meshes) > 1:
            raise ValueError("These rows are sharded over different meshes; shard them on one.")
        # Other arrays and the results pass through the host: the caller's mesh may be another.
        with jax.set_mesh(meshes.pop()):
            return _on_host(function(*map(_on_host, args), **_on_host(options)))

    return cast(Function, call)
