"""Runs the checks in turn, and prints a line for each as it ends."""

import importlib.metadata
import platform
import uuid
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath

from prh_jax.backend import cluster, devices, runtime
from prh_jax.errors import UserError, require
from prh_jax.selftest import problems, throughput
from prh_jax.workdir import files, sharing

_PACKAGES = ("prh_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def _show(topic: str, text: str) -> None:
    if cluster.is_leader():
        print(f"{topic:10}{text}", flush=True)


def _software() -> str:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    return f"Python {platform.python_version()}, {', '.join(versions)}"


def _check_workdir(folder: epath.Path) -> None:
    def write_and_read() -> None:
        file = folder / f".check-{uuid.uuid4().hex}"
        files.write(file, file.name)
        read = file.read_text()
        file.unlink()
        require(read == file.name, f"A file in {folder} did not read back as it was written.")

    cluster.from_leader(write_and_read)
    sharing.require_shared(folder)


def _wrong_answers() -> Iterator[str]:
    """Solves each problem and prints its error. Yields the names of those out of tolerance."""
    answers = files.read_json(epath.Path(__file__).parent / "answers.json")
    for problem in problems.problems():
        name, expected = problem.name + problem.variant, np.array(answers[problem.name])
        error = np.abs(np.ravel(problem.solve()) - expected).max() / np.abs(expected).max()
        wrong = cluster.any_process(not error <= problem.tolerance)
        outcome = f"{name}: off by {error:.0e}, where {problem.tolerance:.0e} is allowed"
        _show("WRONG" if wrong else "right", outcome)
        if wrong:
            yield name


def run(workdir: str) -> None:
    """Checks the devices, the workdir and the answers, and measures speed. Raises on a fault."""
    _show("software", _software())
    for index, host in enumerate(cluster.from_each(runtime.describe_host())):
        _show(f"host {index}", host)
    for warning in filter(None, cluster.from_each(runtime.unused_gpu())):
        raise UserError(warning)
    _check_workdir(epath.Path(workdir))
    _show("workdir", f"{workdir} can be written, and every process sees it")
    with jax.set_mesh(devices.make_mesh()):
        wrong = ", ".join(_wrong_answers())
        require(not wrong, f"This machine gets {wrong} wrong; please report the lines above.")
        for figure in throughput.figures():
            _show("speed", figure)
    _show("passed", "every check")
