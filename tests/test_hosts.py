"""What a cluster or an accelerator's host does differently from a laptop."""

import errno
import fcntl
import functools
import re
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import oracles
import programs
import pytest
from etils import epath

from prh_jax import metrics, probes
from prh_jax.backend import cluster, runtime, threads
from prh_jax.errors import UserError
from prh_jax.workdir import files, locking


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_an_accelerator_runs_one_program_at_a_time(on_gpu):
    used = threads.concurrently(lambda _: threading.current_thread(), range(8))
    assert set(used) == {threading.current_thread()}


def test_an_accelerator_gathers_a_bounded_block_of_candidates(on_gpu):
    rows = jax.ShapeDtypeStruct((32_768, 4096), np.float32)
    program = str(jax.make_jaxpr(lambda x: metrics.nearest_neighbors(x, k=328))(rows))
    queries = [int(x) for x in re.findall(r"f32\[(\d+),415,4096\]", program)]  # 415 sets for each
    assert 0 < 4 * max(queries) * 415 * 4096 <= 2**28


@pytest.mark.slow
def test_a_tpu_never_calls_back_to_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    a, b = (x.astype(np.float32) for x in oracles.related(0, n=701, dim_a=131, dim_b=133))
    for name in ("svcca", "pwcca", "procrustes"):
        metric, expected = getattr(metrics, name), getattr(oracles, name)
        assert "callback" not in str(jax.make_jaxpr(metric)(a, b))
        assert metric(a, b) == pytest.approx(expected(a.astype(float), b.astype(float)), abs=1e-4)
    assert np.isfinite(jax.grad(metrics.procrustes)(a, b)).all()
    fit = functools.partial(probes.fit_linear_svm, num_classes=3)
    labels = b[:, :3].argmax(axis=1)
    program = str(jax.make_jaxpr(fit)(a, labels))
    assert "callback" not in program
    assert fit(a, labels).converged.all()


@pytest.mark.parametrize(
    ("tasks", "visible", "expected"),
    [(2, "0,1,2,3", [0, 1, 2, 3]), (8, "0,1,2,3", None), (8, "3", [0]), (2, "", None)],
)
def test_a_slurm_task_takes_its_own_gpus(tasks, visible, expected, monkeypatch):
    settings = {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_NODES": 2, "CUDA_VISIBLE_DEVICES": visible}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: given.update(named))
    assert cluster.start_cluster(None, None, None, detect=True)
    assert given == {"local_device_ids": expected}


def test_a_gpu_that_jax_cannot_use_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("prh_jax.backend.process._NVIDIA_DEVICES", [tmp_path / "nvidiactl"])
    monkeypatch.setattr(runtime, "_asked_for_cpu", lambda: False)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert runtime.unused_gpu() is None
    (tmp_path / "nvidiactl").touch()
    assert "cuda12" in runtime.unused_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert runtime.unused_gpu() is None


def test_a_survey_leaves_the_gpu_to_pytorch_before_jax_starts(tmp_path):
    script = (
        "import os, runpy, sys; from prh_jax.backend import runtime\n"
        "runtime.start = lambda *_: sys.exit(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])\n"
        "del os.environ['XLA_PYTHON_CLIENT_PREALLOCATE']\n"
        "runpy.run_module('prh_jax.main', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--config=survey:smoke", f"--workdir={tmp_path}"]
    assert subprocess.run(command, capture_output=True, text=True).stderr.strip() == "false"


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 1)


def test_without_flock_a_killed_run_holds_nothing(tmp_path, no_flock):
    (tmp_path / ".lease").write_text("1")
    folder = epath.Path(tmp_path)
    with locking.hold(folder), pytest.raises(UserError, match="Another run"), locking.hold(folder):
        pass
    assert not list(tmp_path.iterdir())


def test_without_flock_data_is_prepared_in_turns(tmp_path, no_flock):
    events = []

    def prepare():
        with locking.take_turns(tmp_path / "frames"):
            events.append("in")
            time.sleep(1.3)
            events.append("out")

    other = threading.Thread(target=prepare)
    other.start()
    prepare()
    other.join()
    assert events == ["in", "out"] * 2


def test_a_lease_outlives_a_failed_renewal(tmp_path, monkeypatch):
    write, renewed, errors = files.write, threading.Event(), [None, RuntimeError("429")]

    def flaky(path, content):
        if not errors:
            renewed.set()
        elif error := errors.pop(0):
            raise error
        write(path, content)

    monkeypatch.setattr(files, "write", flaky)
    with locking.lease(epath.Path(tmp_path), 0.3):
        assert renewed.wait(30)


@pytest.mark.slow
def test_processes_that_do_not_share_the_workdir_are_told_at_once(tmp_path):
    flags = "--config=tictactoe:smoke", f"--coordinator_address={programs.free_address()}"
    processes = [
        programs.start(
            *flags, "--num_processes=2", f"--process_id={i}", f"--workdir={tmp_path}/{i}"
        )
        for i in range(2)
    ]
    for process in processes:
        assert "do not all see the same" in programs.finish(process, status=2)[1]
    assert not (tmp_path / "0" / "checkpoints").exists()


LEADER_FAILS = """
import sys, jax
from prh_jax.backend import cluster, runtime
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_compilation_cache_dir", None)
runtime.cache_compilations(cluster.start_cluster(sys.argv[1], 2, int(sys.argv[2]), False))
try:
    cluster.from_leader(lambda: {}["bucket"])
except Exception as error:
    print(type(error).__name__, jax.config.jax_compilation_cache_dir)
"""


@pytest.mark.slow
def test_any_error_of_the_leader_reaches_the_others_and_a_cluster_has_no_private_cache():
    command = [sys.executable, "-c", LEADER_FAILS, programs.free_address()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, str(i)], **pipes) for i in range(2)]
    printed = [programs.finish(each, timeout=120)[0].splitlines()[-1] for each in processes]
    assert printed == ["KeyError None", "UserError None"]


ONE_FAILS = """
import sys, jax
from prh_jax import cli
from prh_jax.backend import cluster
jax.config.update("jax_platforms", "cpu")
with cli.as_program():
    cluster.start_cluster(sys.argv[1], 2, int(sys.argv[2]), False)
    cluster.any_process(False)
    assert not cluster.is_leader(), "a fault of one process"
    cluster.any_process(False)
"""


@pytest.mark.slow
def test_a_process_that_fails_alone_ends_and_so_do_the_others():
    command = [sys.executable, "-c", ONE_FAILS, programs.free_address()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    failing, other = (subprocess.Popen([*command, str(i)], **pipes) for i in range(2))
    try:
        assert "a fault of one process" in programs.finish(failing, status=1, timeout=120)[1]
        other.communicate(timeout=150)
    finally:
        other.kill()
    assert other.returncode != 0
