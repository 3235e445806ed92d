"""Training a study's models as timed steps of its run."""

from collections.abc import Callable, Collection, Sequence

from prh_jax.settings.common import Train
from prh_jax.studies.runs import Run
from prh_jax.training import loop
from prh_jax.training.loop import Trained
from prh_jax.training.trainee import Task


def fit(
    run: Run,
    tasks: Sequence[Task],
    train: Train,
    at_once: int,
    checks: Collection[int] = (),
    done: Callable[[Trained], bool] = lambda trained: True,
) -> list[Trained]:
    """Trains `at_once` models side by side. One stops early if `done` at a step of `checks`."""
    trained = []
    for start in range(0, len(tasks), at_once):
        group = tasks[start : start + at_once]
        with run.timed(f"train {', '.join(task.name for task in group)}"):
            trained += loop.fit_until(done, checks, group, train, run.path)
    return trained
