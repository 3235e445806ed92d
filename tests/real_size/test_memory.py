"""The memory estimate beside the measured peak, and under a real `ulimit -v`."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "memory.py"))
# Address space grows with the threads, so the runs under `ulimit -v` are given two cores.
LIMITED = (
    "import os, resource, runpy; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2]);"
    "resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30,) * 2);"
    "runpy.run_module('prh_jax.main', run_name='__main__')"
)


LONG = (
    pytest.param(name, marks=pytest.mark.simulation)
    for name in ("rsa", "probes", "clips", "batch", "explained")
)


@pytest.mark.parametrize("name", ["cka_kernels", *LONG])
def test_the_bound_is_not_below_the_peak_nor_over_three_times_it(name):
    estimate, peak = BENCHMARK["measure"](BENCHMARK["CASES"][name], timeout=800)
    # The bound allows for four streams that peak at once, which they seldom do.
    assert peak <= estimate <= 3 * peak


def in_three_gib(workdir, spec, *fields):
    command = [sys.executable, "-c", LIMITED, f"--config={spec}", f"--workdir={workdir}"]
    command += [f"--config.{field}" for field in fields]
    settings = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    return subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=800
    )


@pytest.mark.parametrize(
    "spec, field",
    [
        ("moving_mnist", "data.num_clips=30000"),
        ("tictactoe", "model.width=2048"),
        ("convergence", "train.batch_size=8192"),
    ],
)
def test_ulimit_refuses_in_one_line_and_writes_nothing(tmp_path, spec, field):
    done = in_three_gib(tmp_path / "run", spec, field)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "that `ulimit -v` leaves" in line
    assert not (tmp_path / "run").exists()


def test_what_ulimit_admits_finishes(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((1000, 4, 768), np.float32))
    sides = [f"{side}={tmp_path / 'x.npy'}" for side in "ab"]
    done = in_three_gib(tmp_path / "run", "compare", *sides, "metrics=mutual_knn,cka")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run" / "report.html").exists()
