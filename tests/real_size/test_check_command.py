"""`python -m prh_jax.check`, as a user starts it."""

import functools
import os
import subprocess
import sys

import programs

start = functools.partial(programs.start, module="prh_jax.check")

PLANTED = """
import importlib, runpy
from prh_jax.backend import runtime

runtime.compile_quickly()
procrustes = importlib.import_module("prh_jax.metrics.procrustes")
exact = procrustes.cross_product
procrustes.cross_product = lambda a, b: exact(a, b) * 0.999
runpy.run_module("prh_jax.check", run_name="__main__")
"""


def test_it_passes_on_four_devices_and_leaves_nothing(tmp_path):
    out, _ = programs.finish(start(f"--workdir={tmp_path}", devices=4))
    assert "4 x cpu" in out and out.count("speed") == 3 and "passed" in out
    assert not list(tmp_path.iterdir())


def start_two(*workdirs):
    flags = f"--coordinator_address={programs.free_address()}", "--num_processes=2"
    return [start(*flags, f"--process_id={i}", f"--workdir={x}") for i, x in enumerate(workdirs)]


def test_it_passes_on_two_processes(tmp_path):
    leader, other = (programs.finish(each)[0] for each in start_two(tmp_path, tmp_path))
    assert "host 1" in leader and "passed" in leader and "passed" not in other


def test_it_fails_where_the_workdir_is_not_shared(tmp_path):
    for process in start_two(tmp_path / "0", tmp_path / "1"):
        assert "do not all see the same" in programs.finish(process, status=2)[1]


def test_it_names_a_wrong_kernel_and_no_other(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PLANTED, f"--workdir={tmp_path}"],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(programs.TESTS.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and done.stdout.count("WRONG") == 1
    assert done.stderr.startswith("error: This machine gets procrustes wrong;")
