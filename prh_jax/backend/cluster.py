"""Several processes as one run: joining them, and agreeing on what only one of them can know."""

import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from prh_jax.backend import choices
from prh_jax.errors import UserError, require


def _slurm_gpus() -> list[int] | None:
    """This Slurm task's GPUs, or None where JAX's default (task i takes GPU i) is right."""
    visible = len([x for x in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if x])
    tasks, nodes = (os.environ.get(x) for x in ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES"))
    if tasks is None or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    # A task that is alone on its node has them all, and one that is bound to a GPU calls it 0.
    return list(range(visible)) if visible == 1 or (visible and tasks == nodes) else None


def start_cluster(address: str | None, size: int | None, rank: int | None, detect: bool) -> bool:
    """Joins a multi-process run, if the flags ask for one. Call it before any other JAX work."""
    given = [flag is not None for flag in (address, size, rank)]
    if not detect and not any(given):
        return False
    require(
        detect or all(given),
        "--coordinator_address, --num_processes and --process_id go together; give all three, "
        "or --auto_cluster.",
    )
    if size is not None and rank is not None:
        require(0 <= rank < size, f"--process_id={rank} must be from 0 to {size - 1}.")
    # JAX's own pre-emption service would take SIGTERM from the training loop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if detect:
            jax.distributed.initialize(address, size, rank, local_device_ids=_slurm_gpus())
        else:
            jax.distributed.initialize(address, size, rank, cluster_detection_method="deactivate")
    except ValueError as error:
        raise UserError(f"Cannot join a cluster: {error}") from error
    if cache_would_crash():
        jax.config.update("jax_enable_compilation_cache", False)
    return True


def cache_would_crash() -> bool:
    """Whether this is a cluster of CPUs that reads compiled programs from a cache.

    In jaxlib 0.10, such a program may take its collectives in another order than a fresh one, and
    only process 0 finds it there. Gloo pairs them by order, so it aborts or mixes up their data.
    """
    settings = jax.config.values
    caches = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    return bool(caches) and jax.process_count() > 1 and choices.collectives_pair_by_order()


def is_leader() -> bool:
    """Whether this is the one process that writes tables and reports."""
    return jax.process_index() == 0


def any_process(flag: bool) -> bool:
    if jax.process_count() == 1:
        return flag
    with jax.set_mesh(None):
        return bool(multihost_utils.process_allgather(np.asarray(flag)).any())


def from_each(value: Any) -> list[Any]:
    """Every process's `value`, which JSON must hold, in order. All must call it together."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode(), np.uint8)
    with jax.set_mesh(None):
        size = multihost_utils.process_allgather(np.int32(message.size)).max()
        padded = np.pad(message, (0, size - message.size), constant_values=ord(" "))
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def from_leader(action: Callable[[], Any]) -> Any:
    """Runs `action` on the leader alone. Every process gets its JSON result, or its error."""
    if jax.process_count() == 1:
        return action()
    outcome: dict[str, Any] = {}
    fault = None
    if is_leader():
        try:
            outcome["result"] = action()
        except (UserError, OSError) as error:
            outcome["error"] = str(error)
        except Exception as error:  # such as a bucket's; the others would wait for ever
            fault, outcome["error"] = error, f"Process 0 failed: {error!r}"
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    with jax.set_mesh(None):
        size = int(multihost_utils.broadcast_one_to_all(np.int32(message.size)))
        # A power of two, so that messages share a few compiled programs.
        padded = np.resize(message, 1 << size.bit_length())
        received = np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)
    if fault is not None:
        raise fault
    outcome = json.loads(received[:size].tobytes())
    require("error" not in outcome, outcome.get("error", ""))
    return outcome["result"]
