"""Settings of the interpreter and of native libraries, which must precede JAX's import."""

import gc
import os

# The driver's own device on Linux, and on WSL.
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")


def has_nvidia_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, _NVIDIA_DEVICES))


def leave_room_for_torch() -> None:
    """JAX would otherwise take three quarters of a GPU's memory before PyTorch loads a model."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def tune() -> None:
    # Left alone, OpenBLAS's threads spin after each factorisation, on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Arrow's own allocator would reserve 1 GiB of what `ulimit -v` allows, for a few small tables.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Imports and tracing make millions of lasting objects, which Python would search for cycles
    # again and again: a tenth of a short run.
    gc.set_threshold(100_000)
