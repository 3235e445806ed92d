"""Models that train in one program, against the same models trained alone."""

import shutil

import numpy as np
import pandas as pd
import programs
import pytest
import small_task
from etils import epath
from small_task import TRAIN, flat

from prh_jax import cli
from prh_jax.backend import choices, memory, preemption
from prh_jax.errors import Preempted, UserError
from prh_jax.studies.game_models import data
from prh_jax.studies.games.study import check_memory
from prh_jax.training import loop

SEEDS = range(3)


def together(workdir, **options):
    tasks = [small_task.task(seed, **options) for seed in SEEDS]
    return loop.fit(tasks, TRAIN, epath.Path(workdir))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return [small_task.fit(tmp_path_factory.mktemp("alone"), seed=seed) for seed in SEEDS]


@pytest.fixture
def programs_shared(monkeypatch):
    """The number of models in each call that trained several."""
    counts, advance = [], loop.advance_together

    def counted(recipe, states, *rest):
        counts.append(len(states))
        return advance(recipe, states, *rest)

    monkeypatch.setattr(loop, "advance_together", counted)
    return counts


def check_alike(found, expected):
    for ours, lone in zip(found, expected, strict=True):
        np.testing.assert_allclose(flat(ours.params()), flat(lone.params()), atol=1e-4)
        pd.testing.assert_frame_equal(ours.history, lone.history, rtol=1e-4)


def test_each_seed_ends_as_it_would_alone(alone, tmp_path, programs_shared):
    check_alike(together(tmp_path), alone)
    assert set(programs_shared) == {3}
    assert np.abs(flat(alone[0].params()) - flat(alone[1].params())).max() > 0.1


@pytest.mark.slow
def test_sigterm_saves_them_all_and_each_resumes_alone_or_with_others(alone, tmp_path):
    with preemption.watching(), pytest.raises(Preempted):
        together(tmp_path, on_draw=small_task.signal_at("SIGTERM", 3 * 27))
    assert len(list(tmp_path.glob("checkpoints/*/25"))) == 3
    with preemption.watching():
        check_alike([small_task.fit(tmp_path, seed=1)], alone[1:2])
        check_alike(together(tmp_path), alone)


@pytest.mark.slow
def test_a_kill_between_two_models_saves_repeats_only_the_lost_steps(alone, tmp_path):
    together(tmp_path)
    for lost in ("seed0/60", "seed1/60", "seed2/60", "seed2/40"):
        shutil.rmtree(tmp_path / "checkpoints" / f"text-{lost}")
    draws = []
    check_alike(together(tmp_path, on_draw=lambda: draws.append(1)), alone)
    assert len(draws) == 20 + 20 + 60


@pytest.mark.slow
def test_models_of_other_shapes_take_their_turns(alone, tmp_path, programs_shared):
    tasks = [small_task.task(0), small_task.task(3, width=4), small_task.task(1)]
    check_alike(loop.fit(tasks, TRAIN, epath.Path(tmp_path))[::2], alone[:2])
    assert set(programs_shared) == {2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "counts"),
    # Three seeds of each transformer; four autoencoders, and three seeds of two windows.
    [("tictactoe", {3}), ("moving_mnist", {4, 2})],
)
def test_a_study_trains_the_same_models(study, counts, tmp_path, monkeypatch, programs_shared):
    monkeypatch.setattr("prh_jax.reporting.drawing.draw", lambda path, build: "")
    monkeypatch.setattr(data, "LOSS_GAMES", 16)
    settings = {"num_seeds": 3, "train__steps": 10, "metrics": "cka", "train__dtype": "float32"}
    small = {"text_steps_ratio": 1, "model__width": 8, "model__layers": 1, "num_games": 64}
    settings |= {"dts": "1,4"} if study == "moving_mnist" else small
    curves = []
    for count in (1, 4):
        workdir = tmp_path / str(count)
        programs.run(f"{study}:smoke", workdir, train__side_by_side=count, **settings)
        curves.append(programs.table(workdir, "training"))
    assert set(programs_shared) == counts
    pd.testing.assert_frame_equal(*curves, rtol=1e-3)


def test_an_accelerator_takes_as_many_as_fit_and_a_cpu_one(monkeypatch):
    config = cli.read_request("tictactoe", {"num_seeds": "8"}).config
    wide = cli.read_request("tictactoe", {"num_seeds": "8", "model.width": "2048"}).config
    monkeypatch.setattr(memory, "available", lambda: memory.Limit(2**40, "of free memory"))
    monkeypatch.setattr(choices, "_on_cpu", lambda: True)
    assert check_memory(config) == 1
    monkeypatch.setattr(choices, "_on_cpu", lambda: False)
    assert (check_memory(config), check_memory(wide)) == (8, 1)


def test_more_than_fit_are_refused_by_name():
    settings = {"num_seeds": "64", "train.side_by_side": "64", "train.batch_size": "4096"}
    config = cli.read_request("tictactoe", settings).config
    with pytest.raises(UserError, match="64 models side by side.*lower train.side_by_side"):
        check_memory(config)
