"""Finding a case by name, in the process that runs it."""

from typing import Any


def race(name: str) -> dict[str, Any]:
    # Only that process should load PyTorch and take the accelerator.
    from benchmarks import analysis, timing, training

    return timing.race((analysis.CASES | training.CASES)[name]())
