"""Starting the package's programs as a user would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import undrawn

from prh_jax import cli, studies

TESTS = Path(__file__).parent


def start(*arguments, devices=1, module="prh_jax.main"):
    # JAX takes -1 for "not set".
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices or -1)}
    path = os.pathsep.join([str(TESTS), *sys.path])
    reports = module in ("prh_jax.main", "prh_jax.sweep")
    wrapper = ["undrawn"] if reports and not undrawn.is_rendering() else []
    return subprocess.Popen(
        [sys.executable, "-m", *wrapper, module, *map(str, arguments)],
        env=os.environ | settings | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def free_address():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{server.getsockname()[1]}"


def finish(process, status=0, timeout=500):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def run(spec, workdir, **overrides):
    """Runs a study in this process; `__` in a name stands for a dot."""
    texts = {name.replace("__", "."): str(value) for name, value in overrides.items()}
    studies.run(cli.read_request(spec, texts).config, workdir)
    return workdir


def table(workdir, name):
    return pd.read_csv(workdir / f"{name}.csv", keep_default_na=False, na_values=[""])
