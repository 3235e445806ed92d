"""Which folder holds each study. Every one has a `study.py` and a `report.py`.

They are imported when asked for: `compare` has no use for Flax, nor `--help` for JAX.
"""

import importlib
from types import ModuleType

# The `study` that a config names and a workdir records is its folder's name, but for these.
_FOLDERS = {"tictactoe": "games", "temporal": "video"}


def runner(study: str) -> ModuleType:
    """The module with the study's `run(config, workdir)`."""
    return importlib.import_module(f"prh_jax.studies.{_FOLDERS.get(study, study)}.study")


def reporter(study: str) -> ModuleType:
    """The module whose `build(findings)` gives a title, the finding in words, and the sections."""
    return importlib.import_module(f"prh_jax.studies.{_FOLDERS.get(study, study)}.report")
