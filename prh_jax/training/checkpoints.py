"""One model's Orbax checkpoints, stored as host arrays so that any mesh can restore them."""

import contextlib
from collections.abc import Collection

import jax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree
from orbax.checkpoint.checkpoint_managers import preservation_policy as policy

from prh_jax import files


class Checkpoints(contextlib.AbstractContextManager):
    """Keeps the latest step and those in `keep`. Without `keep`, it only reads."""

    def __init__(self, folder: epath.Path, keep: Collection[int] | None = None) -> None:
        options = ocp.CheckpointManagerOptions(read_only=True, create=False, save_interval_steps=0)
        if keep is not None:
            kept = [policy.LatestN(1), policy.CustomSteps(list(keep))]
            options = ocp.CheckpointManagerOptions(
                preservation_policy=policy.AnyPreservationPolicy(kept),
                enable_async_checkpointing=False,
                cleanup_tmp_directories=True,
            )
        folder = folder if files.is_remote(folder) else folder.resolve()
        with jax.set_mesh(None):
            self._manager = ocp.CheckpointManager(folder, options=options)

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, tree: PyTree) -> None:
        tree = jax.device_get(tree)
        with jax.set_mesh(None):
            self._manager.save(step, args=ocp.args.PyTreeSave(tree), force=True)

    def restore(self, step: int) -> PyTree:
        with jax.set_mesh(None):
            return self._manager.restore(step, args=ocp.args.PyTreeRestore())
