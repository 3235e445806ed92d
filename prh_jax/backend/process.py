"""Settings of the interpreter and of native libraries, which must precede JAX's import."""

import gc
import os


def tune() -> None:
    # Left alone, OpenBLAS's threads spin after each factorisation, on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Arrow's own allocator would reserve 1 GiB of what `ulimit -v` allows, for a few small tables.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Imports and tracing make millions of lasting objects, which Python would search for cycles
    # again and again: a tenth of a short run.
    gc.set_threshold(100_000)
