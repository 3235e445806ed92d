"""Lists the steps of a run, wherever they are kept. Listing them loads no weights or features."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from prh_jax import extraction
from prh_jax.errors import UserError, require
from prh_jax.io.arrays.formats import FORMATS
from prh_jax.io.tables.sample_table import Samples
from prh_jax.studies.model_features import inputs, sources
from prh_jax.studies.model_features.sources import Source
from prh_jax.studies.trajectory.config import TrajectoryConfig
from prh_jax.workdir import files

MAX_STEPS = 10_000
# "step1000-tokens4B" is step 1000, and otherwise the last number counts.
_NUMBER = re.compile(r".*?steps?[-_=]?(\d+).*|.*?(\d+)", re.IGNORECASE)


class Step(NamedTuple):
    """One checkpoint.

    Attributes:
        location: Its file or folder, or its name and #revision.
        stamp: Changes whenever the checkpoint does.
    """

    number: int
    location: str
    stamp: str


class Training(NamedTuple):
    """A training run's steps, in order, and the column that the user chose for them, if any."""

    name: str
    steps: list[Step]
    column: str


def _number(name: str) -> int | None:
    found = _NUMBER.fullmatch(name)
    return int(found[1] or found[2]) if found else None


def _stamp(path: Path) -> str:
    """Reading every old checkpoint again would make a new step cost them all.

    No program can set a file's `ctime`, so a rewritten file never keeps its stamp.
    """
    inside = sorted(x for x in path.rglob("*") if x.is_file()) if path.is_dir() else [path]
    stats = [(str(x.relative_to(path)), x.stat()) for x in inside]
    return files.json_digest([(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats])


def is_orbax(location: str) -> bool:
    return any(any(Path(location).glob(x)) for x in ("_METADATA", "*/_METADATA"))


def _in_folder(folder: Path) -> list[Step]:
    steps = []
    for entry in sorted(folder.iterdir()):
        is_unfinished = entry.name.startswith((".", "tmp", "damaged-")) or "-tmp" in entry.name
        is_known = entry.is_dir() or entry.suffix.lower() in FORMATS
        number = _number(entry.name if entry.is_dir() else entry.stem)
        if is_known and not is_unfinished and number is not None:
            steps.append(Step(number, str(entry), _stamp(entry)))
    inner = ", ".join(str(x.parent) for x in sorted(folder.glob("checkpoints/*/model.json"))[:6])
    require(steps or not inner, f"{folder} is a workdir; name one of its models: {inner}.")
    require(
        steps,
        f"{folder} holds no steps; save feature files, models or Orbax checkpoints in it under "
        "names that end in their step, such as step_100.npz.",
    )
    if sources.is_stored_model(str(folder)):
        return [step._replace(location=f"{folder}#{step.number}") for step in steps]
    return steps


def _listed(entries: list[str]) -> list[Step]:
    """Revisions, of which only the first needs its model's name; or else files and folders."""
    steps, repository = [], ""
    for entry in entries:
        is_local = os.path.exists(entry)
        if "#" in entry and not is_local:
            repository, _, entry = entry.partition("#")
        require(
            repository or is_local,
            f"checkpoints names {entry}, which does not exist; give a folder of steps, or "
            "revisions as NAME#step0,step1000.",
        )
        path = Path(entry)
        number = _number(path.stem if path.is_file() else path.name)
        require(number is not None, f"{entry} does not end in its step, as step1000 does.")
        location = f"{repository}#{entry}" if repository else entry
        stamp = extraction.revision_of(location) if repository else _stamp(path)
        steps.append(Step(number or 0, location, stamp))
    return steps


def find(config: TrajectoryConfig) -> Training:
    entries, columns = zip(*map(sources.split_column, config.checkpoints), strict=True)
    is_folder = len(entries) == 1 and os.path.isdir(entries[0])
    steps = sorted(_in_folder(Path(entries[0])) if is_folder else _listed(list(entries)))
    require(len(steps) <= MAX_STEPS, f"There are more than {MAX_STEPS:,} steps; give fewer.")
    for one, other in itertools.pairwise(steps):
        if one.number == other.number:
            raise UserError(
                f"{one.location} and {other.location} are both step {one.number}; keep one run's "
                "steps in the folder, or list them between commas."
            )
    first = os.path.normpath(entries[0])
    name = first if is_folder else first.partition("#")[0] if "#" in first else "checkpoints"
    return Training(config.model or name, steps, next(filter(None, columns), ""))


class Opener(NamedTuple):
    """Opens a run's steps as models.

    Attributes:
        code: For a user's module, gives a digest of its program and of its inputs.
    """

    open: Callable[[Step], Source]
    code: Callable[[Samples], str] = lambda _: ""


def opener(run: Training, samples: Samples, config: TrajectoryConfig) -> Opener:
    if is_orbax(run.steps[0].location):
        from prh_jax.studies.trajectory import orbax_run  # Flax and Orbax take seconds to import

        user = orbax_run.OrbaxRun(run.name, run.column, samples, config)
        return Opener(lambda step: user.at(Path(step.location)), user.fingerprint)
    require(not config.model, f"model is for Orbax steps, and {run.steps[0].location} is none.")
    column = f"@{run.column}" if run.column else ""
    return Opener(lambda step: inputs.resolve(step.location + column, samples, config))
