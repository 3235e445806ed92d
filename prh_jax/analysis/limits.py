"""Refuses a study that cannot fit in memory, before any of its work starts."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import pandas as pd
from absl import logging

from prh_jax.analysis import peak_memory
from prh_jax.backend import choices, cluster, memory
from prh_jax.errors import UserError, require
from prh_jax.metrics.core import Job
from prh_jax.settings.common import Config

# The compiler, the programs that it makes, and drawing the report.
_OVERHEAD = 600 * 2**20
# Multiplies the bytes of the arrays, for small ones that no bound counts and for fragmentation.
_SAFETY = 1.15


class Need(NamedTuple):
    """An upper bound on the bytes that one stage of a study holds, and the words of its refusal."""

    work: str  # completes "... needs 3.0 GiB"
    remedy: str
    host: float = 0
    device: float = 0  # on each device


def local_devices() -> list[jax.Device]:
    """This process's part of the mesh that is set, or all its devices."""
    mesh = jax.sharding.get_mesh()
    return jax.local_devices() if mesh.empty else mesh.local_devices


def _shortfall(stages: Sequence[Need], held: Sequence[Need], compiler: int) -> str:
    """The message that refuses the largest stage, or "" if it fits."""
    accelerator = memory.on_devices(local_devices())
    largest = max(stages, key=lambda need: need.device)
    if accelerator and largest.device > accelerator.free:
        return memory.refusal(largest.work, largest.device, accelerator, largest.remedy)

    def on_host(need: Need) -> float:
        return need.host + (0 if accelerator else need.device)

    # The first column of text makes Arrow reserve 1 GiB of address space, which `ulimit -v` counts.
    pd.Series(["text"])
    together = [max(stages, key=on_host), *held]
    largest, resident, limit = max(together, key=on_host), memory.resident(), memory.available()
    # Both figures include what is held already, so that the first is the memory to ask Slurm for.
    peak = resident + _OVERHEAD + compiler + _SAFETY * sum(map(on_host, together))
    logging.info("Estimated peak memory: %.2f GiB (%s)", peak / 2**30, largest.work)
    # Pages of files would otherwise count twice, and the limit could exceed the machine's memory.
    mapped = memory.mapped()
    peak, limit = peak - mapped, limit._replace(free=resident - mapped + limit.free)
    return "" if peak <= limit.free else memory.refusal(largest.work, peak, limit, largest.remedy)


def require_room(stages: Sequence[Need], held: Sequence[Need] = (), compiler: int = 0) -> None:
    """Refuses a study unless each of its stages fits beside what is `held` throughout.

    `compiler` is the memory to compile any programs besides those of the analysis.
    """
    refusal = _shortfall(stages, held, compiler)
    # If one process of a cluster stopped alone, the others would wait for it.
    require(
        not cluster.any_process(bool(refusal)),
        refusal or "Another process of the cluster is short of memory; see its message.",
    )


def comparison(
    config: Config,
    jobs: Sequence[Job],
    what: str,
    remedy: str,
    *,
    where: str = "",
    at_once: int = 1,
    block: int = 1,
) -> Need:
    """The need of scoring `jobs` in turn, by `at_once` of the config's metrics at a time.

    Refuses a job that a metric cannot take on any machine. `where` names the inputs in messages.
    """
    analysis, prefix = config.analysis, f"{where}: " if where else ""
    try:
        peaks = {
            name: max((peak_memory.metric(name, job, analysis, block) for job in jobs), key=sum)
            for name in config.metrics
        }
    except ValueError as error:
        raise UserError(f"{prefix}{error}") from None
    largest = sorted(peaks, key=lambda name: sum(peaks[name]))[-at_once:]
    if choices.devices_share_host_memory():
        host, device = (sum(kind) for kind in zip(*map(peaks.__getitem__, largest), strict=True))
    else:  # where metrics take turns, and the largest in each memory may be another
        host, device = (max(kind) for kind in zip(*peaks.values(), strict=True))
    return Need(
        f"{prefix}Comparing {what} by {largest[-1]}, with analysis.k={analysis.k} and "
        f"{analysis.permutations:,} permutations,",
        f"{remedy}, lower one of these, or choose another metric",
        host,
        device,
    )
