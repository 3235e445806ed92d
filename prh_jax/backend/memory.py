"""How much more memory this process may take, and which limit says so. Loads no JAX."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from prh_jax.errors import require

_PROC = Path("/proc/self")
# By file system: a cgroup's limits, its usage, and the prefix of its totals in `memory.stat`.
# Past `memory.high` nothing is killed, but the kernel slows the job until it seems to hang.
_CGROUP_FILES = {
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
}


class Limit(NamedTuple):
    free: int  # bytes
    source: str  # completes "the 3.0 GiB ..."


def _unescape(path: str) -> str:
    """A path from `mountinfo`, which writes a space or a backslash as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cgroup_folders(proc: Path) -> Iterator[tuple[str, Path]]:
    """The kind and folder of our memory cgroup and of each ancestor, where Slurm sets its limit."""
    groups = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        kind = system.split()[0]
        if kind not in groups:
            continue
        # Docker mounts the container's own cgroup, `root`, in place of the whole hierarchy.
        root, folder = (Path(_unescape(path)) for path in mount.split()[3:5])
        inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
        yield from ((kind, folder / level) for level in (inside, *inside.parents))


def _numbers(folder: Path, names: Iterable[str]) -> list[int]:
    """The numbers in those of the files that exist. "max" stands for no limit."""
    texts = [(folder / name).read_text().strip() for name in names if (folder / name).exists()]
    return [int(text) for text in texts if text != "max"]


def _cgroup_limits(proc: Path) -> Iterator[Limit]:
    for kind, folder in _cgroup_folders(proc):
        limit_files, usage_file, prefix = _CGROUP_FILES[kind]
        if limits := _numbers(folder, limit_files):
            stat = folder / "memory.stat"
            lines = stat.read_text().splitlines() if stat.exists() else []
            counts = {name: int(count) for name, count in map(str.split, lines)}
            # Version 1 also reports the limit of ancestors that a container cannot see.
            limits.append(counts.get("hierarchical_memory_limit", limits[0]))
            # The usage counts cached files, which the kernel drops before it kills anything.
            cached = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            used = max(sum(_numbers(folder, [usage_file])) - cached, 0)
            yield Limit(min(limits) - used, "that this job's cgroup (Slurm, Docker) leaves")


def _thread_reserve() -> int:
    """Address space to leave for threads that start later, each with a stack and BLAS buffers."""
    cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
    return (256 + 64 * len(cores)) * 2**20


def _process_limits() -> Iterator[Limit]:
    if sys.platform == "win32":  # which has no `ulimit`
        return
    import resource

    usage = psutil.Process().memory_info()
    for kind, used, flag in (
        (resource.RLIMIT_AS, usage.vms, "-v"),
        (resource.RLIMIT_DATA, getattr(usage, "data", 0), "-d"),
    ):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield Limit(limit - used - _thread_reserve(), f"that `ulimit {flag}` leaves")


def available() -> Limit:
    """The tightest of the machine's free memory, the cgroups' limits and the process's own."""
    limits = [Limit(psutil.virtual_memory().available, "of free memory"), *_process_limits()]
    with contextlib.suppress(OSError):  # macOS has no cgroups, and a sandbox may hide them
        limits.extend(_cgroup_limits(_PROC))
    free, source = min(limits)
    return Limit(max(free, 0), source)


def device_capacity(device: Any) -> float:
    """All the bytes that JAX may use on a device, which unlike its room is alike on every host."""
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def on_devices(devices: Iterable[Any]) -> Limit | None:
    """The room on the fullest of these JAX devices. None for CPUs, which use the host's memory."""
    limits = []
    for device in devices:
        stats = device.memory_stats() or {}
        if stats.get("bytes_limit"):
            free = stats["bytes_limit"] - stats.get("bytes_in_use", 0)
            limits.append(Limit(free, f"free on the {device.device_kind}"))
    return min(limits, default=None)


def resident() -> int:
    """The bytes that this process holds."""
    return psutil.Process().memory_info().rss


def mapped() -> int:
    """The resident bytes that are pages of mapped files, which `available` counts as free."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def refusal(work: str, needed: float, limit: Limit, remedy: str) -> str:
    return (
        f"{work} needs {needed / 2**30:,.1f} GiB, and the limit is the "
        f"{limit.free / 2**30:,.1f} GiB {limit.source}; {remedy}."
    )


def check(work: str, needed: float, remedy: str) -> None:
    """Raises `UserError` unless the host has room for `needed` more bytes."""
    limit = available()
    require(needed <= limit.free, refusal(work, needed, limit, remedy))
