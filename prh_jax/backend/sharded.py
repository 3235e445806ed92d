"""Features too large for one device: each device holds a share of the rows, and no more.

Whatever has a few values for each row, such as labels and lists of neighbours, stays whole on every
device. The functions at the end are for use inside `on_shares`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, ValuesView
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from prh_jax.arrays import require_unmasked
from prh_jax.backend import cluster, devices
from prh_jax.backend.devices import AXIS, Function

Share = Float[Array, "share d"]

REFUSAL = (
    "Divided rows serve the neighbour metrics, CKA, their grids and calibration, and the SVM "
    "probes. This needs every row on one device: give it an ordinary array, or a sample."
)


@dataclasses.dataclass(frozen=True, eq=False)
class ShardedRows:
    """What `divide_rows` returns.

    Attributes:
        rows: The matrix on the mesh, with rows of zeros below it to give the devices equal shares.
        n: The number of real rows.
        ends: The least and the greatest value of each column.
    """

    rows: Float[Array, "padded d"] = dataclasses.field(repr=False)
    n: int
    ends: Float[np.ndarray, "2 d"] = dataclasses.field(repr=False)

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
        return self.ends.min(axis)

    def max(self, axis: int | None = None) -> Any:
        return self.ends.max(axis)

    def padded(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Values for the real rows, with `fill` for the others."""
        padding = [(0, len(self.rows) - self.n)] + [(0, 0)] * (values.ndim - 1)
        return np.pad(values, padding, constant_values=fill)


@jax.jit(static_argnums=1)
def _ends(rows: Array, n: int) -> Float[Array, "2 d"]:
    real = jnp.arange(len(rows))[:, None] < n
    ends = rows.min(0, where=real, initial=np.inf), rows.max(0, where=real, initial=-np.inf)
    # A maximum over devices need not pass NaN on, as a sum does.
    return devices.replicate(jnp.stack(ends) + (0 * rows).sum(axis=0))


def divide_rows(x: Any) -> ShardedRows:
    """Gives each device a share of a matrix's rows. Each host reads only those of its own devices.

    The result may stand for the matrix in the neighbour metrics, `cka`, `layer_grid`, `calibrate`,
    `fit_linear_svm` and `cross_validate`. It lies on the mesh that is set, or else on all devices.
    In a cluster, every process makes the same calls.

    Args:
        x: An [n, d] array that reads only the rows that are asked of it: `np.load(file,
            mmap_mode="r")`, or a dataset of h5py's or Zarr's. Its values are rounded to float32.

    Returns:
        The divided rows.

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
    # Shares are worked through in blocks of a power of two, and a search needs a multiple of 256.
    multiple = 256 if n <= 2**16 * mesh.size else 4096
    share = -(-n // (multiple * mesh.size)) * multiple

    def read(index: tuple[slice, ...] | None) -> np.ndarray:
        start = (index[0].start if index else 0) or 0
        rows, count = np.zeros((share, width), np.float32), min(n - start, share)
        if count > 0:
            with np.errstate(over="ignore"):
                rows[:count] = x[start : start + count]
        return rows

    with jax.set_mesh(mesh):
        sharding = jax.NamedSharding(mesh, P(AXIS))
        rows = jax.make_array_from_callback((share * mesh.size, width), sharding, read)
        ends = np.asarray(_ends(rows, n))
    if not np.isfinite(ends).all():
        raise ValueError("x holds NaN or infinity, or a value too large for float32.")
    return ShardedRows(rows, n, ends)


def _divided_among(*arguments: Any) -> list[ShardedRows]:
    """Each argument may be a layer, or a list or a dict of layers."""
    listed = (x.values() if isinstance(x, Mapping) else x for x in arguments)
    layers = (x if isinstance(x, list | tuple | ValuesView) else [x] for x in listed)
    return [x for x in itertools.chain.from_iterable(layers) if isinstance(x, ShardedRows)]


def is_sharded(*arguments: Any) -> bool:
    return bool(_divided_among(*arguments))


def _on_host(tree: Any) -> Any:
    # A pytree would sort a plain dict, and so reorder its layers.
    if type(tree) is dict:
        return {name: _on_host(x) for name, x in tree.items()}
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def accepted(function: Function) -> Function:
    """Runs `function` on the mesh of its divided arguments, and otherwise as `on_any_mesh` does."""
    undivided = devices.on_any_mesh(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        meshes = {x.mesh for x in _divided_among(*args, *options.values())}
        if not meshes:
            return undivided(*args, **options)
        if len(meshes) > 1:
            raise ValueError("These rows are divided over different meshes; divide them on one.")
        # Other arrays and the results pass through the host: the caller's mesh may be another.
        with jax.set_mesh(meshes.pop()):
            return _on_host(function(*map(_on_host, args), **_on_host(options)))

    return cast(Function, call)


def on_shares(function: Callable[..., Any], shares: Any, *whole: Any) -> Any:
    """`function(shares, *whole)` on each device. Its result must be alike on all."""
    specs = P(AXIS), *(P() for _ in whole)
    mapped = jax.shard_map(function, in_specs=specs, out_specs=P(), check_vma=False)
    return mapped(shares, *whole)


def block_size(share: Array, most: int) -> int:
    """The largest power of two, up to `most`, that divides a share's rows."""
    return math.gcd(len(share), 2 ** int(math.log2(max(most, 1))))


def own_rows(share: Array) -> Int[Array, " share"]:
    """The places of this device's rows among all."""
    return jax.lax.axis_index(AXIS) * len(share) + jnp.arange(len(share), dtype=np.int32)


def all_rows(share: Array, block: int) -> Int[Array, "blocks block"]:
    return jnp.arange(jax.lax.axis_size(AXIS) * len(share), dtype=np.int32).reshape(-1, block)


def owned(share: Share, rows: Array) -> Float[Array, "... d"]:
    """Those of `rows` that this device holds, and zeros for the others."""
    local = rows - jax.lax.axis_index(AXIS) * len(share)
    here = (local >= 0) & (local < len(share))
    return jnp.where(here[..., None], share[jnp.clip(local, 0, len(share) - 1)], 0)


def fetch(share: Share, rows: Array) -> Float[Array, "... d"]:
    """These rows, on every device."""
    return jax.lax.psum(owned(share, rows), AXIS)


def from_device(x: Array, device: Array) -> Array:
    """That device's `x`, on every device."""
    return jax.lax.psum(jnp.where(jax.lax.axis_index(AXIS) == device, x, 0), AXIS)


def exchange(share: Share, rows: Int[Array, "devices block"]) -> Float[Array, "block d"]:
    """The rows that are listed for this device."""
    # Gloo's `psum_scatter` can corrupt a large block (github.com/jax-ml/jax/issues/40830).
    return jax.lax.all_to_all(owned(share, rows), AXIS, 0, 0).sum(axis=0)


def exchanges(share: Share, order: Int[Array, " padded"]) -> Int[Array, "turns devices block"]:
    """The turns of `exchange` that give each device its share of `x[order]`, a block at a time."""
    count = jax.lax.axis_size(AXIS)
    block = block_size(share, min(max(len(share) // (8 * count), 32), 4096))
    return order.reshape(count, -1, block).swapaxes(0, 1)
