"""The mesh, and how arrays and work are sharded over it.

Work is sharded over the mesh set by `jax.set_mesh`: over its `data` axis if it has one, or else
over all. Without a mesh, every function here runs on one device, so library code calls them
unconditionally.
"""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

Function = TypeVar("Function", bound=Callable[..., Any])

AXIS = "data"
# Like the number of devices, this is set once for the process.
_cpu_is_sharded = False


def cores(most: int = 4) -> int:
    """The cores to use. More than four would leave each too small a share of a batch."""
    usable = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
    return min(len(usable), most)


def divide_cpu() -> None:
    """Gives training a device for each core, unless the user has set their number. Call it first.

    A step's operations are too small for XLA to divide well, so each core takes rows of the batch.
    """
    global _cpu_is_sharded
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        # It is too late if the user's config file has computed with JAX, to make a model, say.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cores())
            _cpu_is_sharded = True


def _for_training_alone() -> bool:
    """Whether the devices are the cores that `divide_cpu` made, which analysis leaves unused."""
    return _cpu_is_sharded and jax.default_backend() == "cpu"


def make_mesh(count: int | None = None) -> Mesh:
    """One `data` axis over the first `count` devices, or over all that analysis should use."""
    count = count or (1 if _for_training_alone() else None)
    return Mesh(np.array(jax.devices()[:count]), (AXIS,), axis_types=(AxisType.Auto,))


def training_mesh(batch_size: int) -> contextlib.AbstractContextManager:
    """After `divide_cpu`, sets a mesh of as many cores as divide the batch."""
    available = jax.device_count() if _for_training_alone() else 1
    count = max(size for size in range(1, available + 1) if batch_size % size == 0)
    return jax.set_mesh(make_mesh(count)) if count > 1 else contextlib.nullcontext()


def axes() -> tuple[str, ...]:
    """The mesh axes to shard over. There are none inside `shard_map`, which has used them."""
    mesh = jax.sharding.get_abstract_mesh()
    if AXIS in mesh.auto_axes:
        return (AXIS,)
    return () if mesh.manual_axes else tuple(mesh.auto_axes)


def device_count() -> int:
    """How many devices work can be sharded over here."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes())


def flattened(mesh: Mesh) -> Mesh:
    """The devices of any mesh, on one `data` axis."""
    return Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,))


def on_any_mesh(function: Function) -> Function:
    """Lets `function` run on a mesh with explicit axes, which is what `jax.make_mesh` makes.

    The kernels leave shardings to the compiler, so the axes are automatic during the call. The
    mesh is the one that is set, or else an argument's. Results come back replicated on it.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        # A pytree would sort a plain dict, and so reorder its layers.
        ordered = [collections.OrderedDict(x) if type(x) is dict else x for x in args]
        leaves, structure = jax.tree.flatten((ordered, options))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        meshes = [jax.typeof(x).sharding.mesh for x in arrays.values()]
        explicit = [x for x in (jax.sharding.get_abstract_mesh(), *meshes) if x.explicit_axes]
        if not explicit or explicit[0].manual_axes:
            return function(*args, **options)

        def given(arrays: dict[int, jax.Array]) -> Any:
            args, options = jax.tree.unflatten(
                structure, [arrays.get(i, x) for i, x in enumerate(leaves)]
            )
            return function(*args, **options)

        if any(isinstance(x, jax.core.Tracer) for x in arrays.values()):
            with jax.sharding.use_abstract_mesh(explicit[0]):
                return jax.sharding.auto_axes(given, out_sharding=P())(arrays)
        return _with_automatic_axes(given, arrays)

    return cast(Function, call)


def _with_automatic_axes(function: Callable[[PyTree], PyTree], arrays: PyTree) -> PyTree:
    shardings = [x.sharding for x in jax.tree.leaves(arrays)]
    mesh = jax.sharding.get_mesh()
    mesh = next(x.mesh for x in shardings if hasattr(x, "mesh")) if mesh.empty else mesh
    automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))

    def moved(x: Any, mesh: Mesh) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return jax.device_put(x, jax.NamedSharding(mesh, getattr(x.sharding, "spec", P())))

    with jax.set_mesh(automatic):
        result = function(jax.tree.map(lambda x: moved(x, automatic), arrays))
    return jax.tree.map(lambda x: moved(x, mesh), result)


def shard_rows(tree: PyTree) -> PyTree:
    """Inside `jax.jit`, shards the leading axis of each array over the mesh."""
    return jax.lax.with_sharding_constraint(tree, P(axes())) if device_count() > 1 else tree


def replicate(tree: PyTree) -> PyTree:
    """Inside `jax.jit`, gives every device the whole of each array."""
    return jax.lax.with_sharding_constraint(tree, P()) if device_count() > 1 else tree


def put(tree: PyTree, spec: P) -> PyTree:
    """Places host arrays, which every process holds alike, on the mesh."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        return jax.device_put(tree)
    spec = P(*(axes() or None if axis == AXIS else axis for axis in spec))
    sharding = jax.NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__), tree
    )


def split_map(function: Callable[..., PyTree], count: int, *shared: PyTree) -> PyTree:
    """Stacks `function(i, *shared)` for i below `count`; each device takes its share of i in turn.

    `function` must get its arrays through `shared`: `shard_map` cannot take them from a closure.
    """
    size, names = device_count(), axes()

    def share(indices: jax.Array, shared: tuple) -> PyTree:
        results = jax.lax.map(lambda i: function(i, *shared), indices)
        return jax.lax.all_gather(results, names, tiled=True) if size > 1 else results

    if size == 1:
        return share(jnp.arange(count), shared)
    padded = jnp.minimum(jnp.arange(count + -count % size), count - 1)
    sharded = jax.shard_map(share, in_specs=(P(names), P()), out_specs=P(), check_vma=False)
    return jax.tree.map(lambda x: x[:count], sharded(padded, shared))
