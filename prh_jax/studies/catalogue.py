"""Which module runs each study, and which draws its report.

They are imported when asked for: `compare` has no use for Flax, nor `--help` for JAX.
"""

import importlib
from types import ModuleType

# By the `study` that a config names and a workdir records.
_MODULES = {
    "games": ("games.study", "games.report"),
    "tictactoe": ("games.study", "games.report"),
    "convergence": ("games.convergence", "games.convergence_report"),
    "encodings": ("games.ladder.study", "games.ladder.report"),
    "temporal": ("video.study", "video.report"),
    "video_worlds": ("video.worlds.study", "video.worlds.report"),
    "compare": ("compare.study", "compare.report"),
    "survey": ("survey.study", "survey.report"),
}


def runner(study: str) -> ModuleType:
    """The module with the study's `run(config, workdir)`."""
    return importlib.import_module(f"prh_jax.studies.{_MODULES[study][0]}")


def reporter(study: str) -> ModuleType:
    """The module whose `build(findings)` gives a title, the finding in words, and the sections."""
    return importlib.import_module(f"prh_jax.studies.{_MODULES[study][1]}")
