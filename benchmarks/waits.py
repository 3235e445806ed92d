"""What a user waits for besides the work itself: starting up, and compiling."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import timing
from prh_jax import metrics

Rows = list[dict[str, Any]]


def _main(*arguments: str, **settings: str) -> float:
    command = [sys.executable, "-m", "prh_jax.main", *arguments]
    environment = os.environ | settings
    return timing.timed(
        lambda: subprocess.run(command, env=environment, capture_output=True, check=True).returncode
    )


def help_page() -> Rows:
    return [{"work": "--help", "seconds": statistics.median(_main("--help") for _ in range(5))}]


def new_n() -> Rows:
    """One call at each of several row counts in turn, with no cache on disk."""
    pair, rows = np.random.default_rng(0).standard_normal((2, 5000, 256), np.float32), []
    functions: list[Callable] = [metrics.mutual_knn, metrics.cka, metrics.svcca]
    for metric in functions:
        for n in (4096, 4000, 5000):
            with timing.first_call() as first:
                seconds = timing.timed(functools.partial(metric, *pair[:, :n]))
            work = f"{metric.__name__}, n = {n}"
            rows.append({"work": work, "seconds": seconds, "compile_s": first["compile_s"]})
    return rows


def second_run() -> Rows:
    """A study in two new workdirs. Every program that is compiled adds a file to the cache."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder, "cache")
        for turn in ("first", "second"):
            before = set(cache.glob("*-cache"))
            flags = ("--config=tictactoe:smoke", f"--workdir={folder}/{turn}")
            seconds = _main(*flags, JAX_COMPILATION_CACHE_DIR=str(cache))
            compiled = len(set(cache.glob("*-cache")) - before)
            rows.append({"work": f"{turn} smoke run", "seconds": seconds, "programs": compiled})
    return rows


CASES: dict[str, Callable[[], Rows]] = {"help": help_page, "new_n": new_n, "second_run": second_run}
