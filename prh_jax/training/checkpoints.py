"""One model's Orbax checkpoints, stored as host arrays so that any mesh can restore them."""

import contextlib
import dataclasses
import errno
import os
import uuid
from collections.abc import Collection, Sequence

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree
from orbax.checkpoint.checkpoint_managers import PolicyCheckpointInfo
from orbax.checkpoint.checkpoint_managers import preservation_policy as policy

from prh_jax.backend import cluster
from prh_jax.errors import UserError
from prh_jax.workdir import files, migrations

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRITTEN_BY_ORBAX = {"default", "_CHECKPOINT_METADATA", "commit_success.txt"}


class DamagedCheckpoint(UserError):
    """A checkpoint that is there and cannot be read."""


@dataclasses.dataclass
class _HoldsOtherFiles(policy.PreservationPolicy):
    """Orbax deletes a step's folder whole, so one that the user has added a file to must stay."""

    folder: epath.Path

    def should_preserve(
        self, checkpoints: Sequence[PolicyCheckpointInfo], *, context: policy.PreservationContext
    ) -> list[bool]:
        folders = (self.folder / str(each.step) for each in checkpoints)
        return [any(x.name not in _WRITTEN_BY_ORBAX for x in each.glob("*")) for each in folders]


class Checkpoints(contextlib.AbstractContextManager):
    """One model's checkpoints. Keeps the two latest and those in `keep`; with None, only reads."""

    def __init__(self, folder: epath.Path, keep: Collection[int] | None = None) -> None:
        # Orbax's `read_only` would log a warning each time.
        options = ocp.CheckpointManagerOptions(create=False)
        if keep is not None:
            # Two, so that training can resume from the earlier if the latest is damaged.
            kept = [policy.LatestN(2), policy.CustomSteps(list(keep)), _HoldsOtherFiles(folder)]
            options = ocp.CheckpointManagerOptions(
                preservation_policy=policy.AnyPreservationPolicy(kept),
                enable_async_checkpointing=False,
                cleanup_tmp_directories=True,
            )
        self._folder = folder if files.is_remote(folder) else folder.resolve()
        with jax.set_mesh(None):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, tree: PyTree) -> None:
        tree = jax.device_get(tree)
        try:
            with jax.set_mesh(None):
                self._manager.save(step, args=ocp.args.PyTreeSave(tree), force=True)
        except ValueError as error:
            # TensorStore reports a failed write as a ValueError that quotes the system's words.
            for number in _NO_ROOM:
                if os.strerror(number) in str(error):
                    raise OSError(number, os.strerror(number), f"{self._folder}/{step}") from error
            raise

    def restore(self, step: int, optimiser: optax.GradientTransformation | None = None) -> PyTree:
        """What was saved at `step`, in today's format.

        Orbax would not restore named tuples, so the optimiser's state is stored as a list of
        leaves. Given the `optimiser`, the state gets its structure back.
        """
        stored = self._read(step)
        if optimiser:
            like = jax.eval_shape(optimiser.init, {"params": stored["params"]["params"]})
            stored["optimiser"] = jax.tree.unflatten(jax.tree.structure(like), stored["optimiser"])
        card = files.read_json(self._folder / "model.json")

        def is_variables(node: PyTree) -> bool:
            return isinstance(node, dict) and "params" in node

        def upgrade(node: PyTree) -> PyTree:
            if not is_variables(node):
                return node
            return node | {"params": migrations.upgrade_parameters(card, node["params"])}

        return {name: jax.tree.map(upgrade, x, is_leaf=is_variables) for name, x in stored.items()}

    def _read(self, step: int) -> PyTree:
        try:
            with jax.set_mesh(None):
                return self._manager.restore(step, args=ocp.args.PyTreeRestore())
        except (ValueError, KeyError, FileNotFoundError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            raise DamagedCheckpoint(
                f"The checkpoint {self._folder / str(step)} is damaged; run the study's command "
                "again, which trains it again from an earlier one."
            ) from error

    def set_aside_damaged(self) -> list[epath.Path]:
        """Renames the checkpoints that cannot be read, and returns them. None is deleted."""
        damaged = []
        for step in self.steps():
            try:
                self._read(step)
            except DamagedCheckpoint:
                damaged.append(self._folder / str(step))

        def rename() -> None:
            for folder in damaged:
                folder.rename(folder.parent / f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}")

        if damaged:
            cluster.from_leader(rename)
            with jax.set_mesh(None):
                self._manager.reload()
        return damaged
