"""Process-wide settings. Programs call this; importing the library changes nothing."""

import collections
import ctypes
import importlib.util
import logging
import os
import platform
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import psutil

from prh_jax.backend import cluster, devices, process

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def _asked_for_cpu() -> bool:
    return (jax.config.values["jax_platforms"] or "").partition(",")[0] == "cpu"


def _may_have_accelerator() -> bool:
    """Judged by the installed plug-ins: starting JAX would start threads before `mallopt` runs."""
    return not _asked_for_cpu() and any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def unused_gpu() -> str | None:
    """What to tell a user whose machine has a GPU, if JAX has fallen back to the CPU."""
    if not process.has_nvidia_gpu() or _asked_for_cpu() or jax.default_backend() != "cpu":
        return None
    return (
        "This machine has an NVIDIA GPU, but JAX cannot use it and runs on the CPU. Install the "
        "extra `cuda`, or `cuda12` for a driver before 580 or a V100; or set JAX_PLATFORMS=cpu."
    )


def describe_host() -> str:
    """This process's devices and machine, for a bug report."""
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    held = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    size = f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    return f"{held} on {platform.node()} ({size}), {platform.platform()}"


def keep_freed_memory() -> None:
    """Stops glibc from handing XLA's scratch memory back, to be faulted in again on every call."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_MAX, 0)
        # Beside an accelerator it would only make the compiler's threads queue for one lock.
        if not _may_have_accelerator():
            mallopt(_M_ARENA_MAX, 1)


def cache_compilations(clustered: bool = False) -> None:
    """Keeps every compiled program, in `JAX_COMPILATION_CACHE_DIR` or the user's cache folder.

    A cluster gets no default. Only process 0 writes the cache, so where homes are not shared a
    rerun's other processes would compile without it, and on GPUs wait a day for its autotuning.
    """
    if not jax.config.values["jax_compilation_cache_dir"] and not clustered:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "prh_jax" / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or a half-written entry only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def compile_quickly() -> None:
    """Turns XLA's optimiser off, for runs that are nearly all compilation. Call it first."""
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    if jax.__version_info__ < (0, 11):  # later versions abort on this flag
        flags.append("--xla_cpu_use_fusion_emitters=false")
    given = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join([*(flag for flag in flags if flag not in given), given])


def hide_repeated_io_errors() -> None:
    """Keeps a failed read or write of a checkpoint to the one exception that reaches the caller.

    Orbax's threads also log it with a traceback, and TensorStore prints another for each read or
    write that outlives it.
    """
    logging.getLogger("absl").addFilter(
        lambda record: not (record.exc_info and "orbax" in record.pathname)
    )
    show = sys.unraisablehook

    def hook(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            show(event)

    sys.unraisablehook = hook


def tune(quick_compile: bool) -> None:
    if quick_compile:
        compile_quickly()
    keep_freed_memory()
    hide_repeated_io_errors()


def start(
    quick_compile: bool, address: str | None, size: int | None, rank: int | None, detect: bool
) -> None:
    """Readies JAX for a study, before its first use. The last four are `start_cluster`'s."""
    tune(quick_compile)
    clustered = cluster.start_cluster(address, size, rank, detect)
    cache_compilations(clustered)
    if not clustered and not quick_compile:
        devices.divide_cpu()
    if warning := unused_gpu():
        print(f"warning: {warning}", file=sys.stderr)
