"""Which folder holds each study. Every one has a `study.py` and a `report.py`.

They are imported on demand, so that `compare` does not load Flax, nor `--help` JAX.
"""

import importlib
from types import ModuleType

# A config's `study`, which workdirs store, is the name of its folder, with these exceptions.
_FOLDERS = {"tictactoe": "games", "temporal": "video"}


def runner(study: str) -> ModuleType:
    """The module with the study's `run(config, workdir)`."""
    return importlib.import_module(f"prh_jax.studies.{_FOLDERS.get(study, study)}.study")


def reporter(study: str) -> ModuleType:
    """The module whose `build(findings)` gives a title, the finding in words, and the sections."""
    return importlib.import_module(f"prh_jax.studies.{_FOLDERS.get(study, study)}.report")
