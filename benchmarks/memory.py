"""Each study's estimate of its peak memory, beside the measured peak. Linux only.

python -m benchmarks.memory [CASE ...]
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    config: str
    fields: str
    shapes: tuple[tuple[int, int, int], ...] = ()  # [rows, layers, width] of compare's two files
    classes: int = 0


def _compare(metric: str, n: int, layers: int, width: int, more: str = "") -> Case:
    fields = f"metrics={metric} analysis.permutations=3 analysis.alpha=0.25 analysis.subsamples=2"
    return Case("compare", f"{fields} {more}", ((n, layers, width),) * 2)


_BRIEF = "quick_compile=false train.steps=2 metrics=cka"
CASES = {
    "mutual_knn": _compare("mutual_knn", 1000, 1, 65_536),
    "large_k": _compare("mutual_knn,cknna", 6000, 2, 16, "analysis.k=200"),
    "cka": _compare("cka", 50_000, 4, 512),
    "cka_kernels": _compare("cka", 2000, 32, 2048),
    "cka_panels": _compare("cka", 8000, 12, 768, "analysis.permutations=50"),
    "rbf_cka": _compare("rbf_cka", 8000, 3, 16),
    "svcca": _compare("svcca", 4000, 1, 2048),
    "pwcca": _compare("pwcca", 10_000, 4, 512),
    "rsa": _compare("rsa", 5000, 1, 32),
    "distance_correlation": _compare("distance_correlation", 5000, 2, 32),
    "information_imbalance": _compare("information_imbalance", 5000, 1, 32),
    "linear_predictivity": _compare("linear_predictivity", 8000, 1, 1024),
    "unit_matching": _compare("unit_matching", 1000, 1, 6000),
    "explained": _compare("mutual_knn", 100_000, 1, 32, "maps=unpaired"),
    "permutations": _compare("mutual_knn", 4000, 1, 8, "analysis.permutations=20000 analysis.k=2"),
    "probes": _compare("cka", 12_000, 1, 8, "num_folds=2")._replace(classes=3000),
    "batch": Case("tictactoe:smoke", f"{_BRIEF} model.width=64 train.batch_size=2048"),
    "games": Case("tictactoe:smoke", f"{_BRIEF} model.width=64 num_games=10000"),
    "convergence": Case("convergence:smoke", f"{_BRIEF} widths=16,32,64"),
    "clips": Case("moving_mnist:smoke", f"{_BRIEF} data.num_clips=15000 dts=1"),
    "parameters": Case("moving_mnist:smoke", f"{_BRIEF} model.latent=32768 dts=1"),
    "frames": Case("moving_mnist", f"{_BRIEF} train.batch_size=1024 dts=1 gallery_clips=10"),
    "gallery": Case("moving_mnist", "train.steps=2 dts=1 analysis.permutations=19"),
}


def _write_inputs(case: Case, folder: Path) -> list[str]:
    rng, fields = np.random.default_rng(0), []
    for side, shape in zip("ab", case.shapes, strict=False):
        np.save(folder / f"{side}.npy", rng.standard_normal(shape, np.float32))
        fields.append(f"{side}={folder / side}.npy")
    if case.classes:
        np.save(folder / "labels.npy", rng.permutation(case.shapes[0][0]) % case.classes)
        fields.append(f"labels={folder / 'labels.npy'}")
    return fields


def measure(case: Case, timeout: float = 1800) -> tuple[float, float]:
    """The estimated and the measured peak, in GiB, of one run through the command line."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fields = [*case.fields.split(), *_write_inputs(case, folder)]
        command = [sys.executable, "-m", "prh_jax.main", f"--config={case.config}", "--verbosity=0"]
        command += [f"--workdir={folder / 'run'}", *(f"--config.{field}" for field in fields)]
        # An empty cache, since the compiler's memory is part of the peak.
        settings = {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"), "XLA_FLAGS": ""}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
        peak = _wait_for_peak(process, timeout)
        text = (folder / "log").read_text()
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}:\n{text[-2000:]}")
    return max(map(float, re.findall(r"Estimated peak memory: (\S+) GiB", text))), peak


def _wait_for_peak(process: subprocess.Popen, timeout: float) -> float:
    """The kernel's high-water mark. `getrusage` would include this process's, from the fork."""
    peak, interval = 0, 0.1
    try:
        for _ in range(int(timeout / interval)):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s+(\d+) kB", status))])
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(interval)
                break
    finally:
        process.kill()
        process.wait()
    return peak / 2**20


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        estimate, peak = measure(CASES[name])
        print(f"{name:14} estimated {estimate:5.2f} GiB, measured {peak:5.2f} GiB", flush=True)
