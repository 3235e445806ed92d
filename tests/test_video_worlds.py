"""The generated worlds, the plateau, and the slope against Δt."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import programs
import pytest
import study_checks
from programs import table
from scipy import ndimage, stats

import prh_jax
from prh_jax.config import VideoWorldsConfig, WorldData
from prh_jax.errors import UserError
from prh_jax.studies.video_models import plateau
from prh_jax.studies.video_worlds import filming, measures
from prh_jax.studies.video_worlds.scenes import SCENES, Scene

DATA = WorldData(num_clips=40, held_out_fraction=0.25)
DIGITS = filming.read_digits(DATA)
FILMS = {name: filming.shoot(scene, *DIGITS, DATA) for name, scene in SCENES.items()}
FRAMES = {name: film.clips.frames.reshape(40, 20, 32, 32, 3) for name, film in FILMS.items()}


@pytest.mark.parametrize("name", [name for name in SCENES if name != "plain"])
def test_a_world_differs_from_its_parent_in_one_thing(name):
    own, parent = (dataclasses.astuple(SCENES[x])[2:] for x in (name, SCENES[name].parent))
    assert np.not_equal(own, parent).sum() == 1
    assert (FRAMES[name] != FRAMES[SCENES[name].parent]).any()


def test_the_worlds_share_all_that_they_do_not_change():
    plain = FRAMES["plain"]
    assert (FRAMES["crowded"] >= plain).all() and (FRAMES["cluttered"] >= plain).all()
    for a, b in (("fast", "plain"), ("changing", "plain"), ("moving_camera", "cluttered")):
        np.testing.assert_array_equal(FRAMES[a][:, 0], FRAMES[b][:, 0])
    np.testing.assert_array_equal(FRAMES["coloured"].max(axis=-1), plain[..., 0])
    assert not np.ptp(FILMS["cluttered"].backgrounds, axis=1).any()
    assert not np.ptp(FILMS["scenery"].backgrounds, axis=1).any()
    assert (FRAMES["scenery"] >= plain).all() and np.ptp(FRAMES["scenery"], axis=-1).mean() > 30
    assert np.ptp(FILMS["moving_camera"].backgrounds, axis=1).all()
    assert not np.ptp(FILMS["plain"].classes, axis=1).any()
    assert np.ptp(FILMS["changing"].classes, axis=1).all()


@pytest.mark.parametrize("speed", [0.1, 0.25])
def test_things_keep_their_speed_and_stay_inside(speed):
    places = filming.paths(np.random.default_rng(0), 200, 2, speed)
    steps = np.linalg.norm(np.diff(places, axis=1), axis=-1)
    assert places.min() >= 0 and places.max() <= 1
    assert [np.median(steps), steps.max()] == pytest.approx([speed, speed])


def test_the_truth_is_what_the_frames_show():
    """Each class is a solid square of its own brightness, so a frame can be read back."""
    squares = np.full((10, 14, 14), 20, np.uint8) * np.arange(1, 11, dtype=np.uint8)[:, None, None]
    film = filming.shoot(Scene("", objects=1), squares, np.arange(10), DATA)
    frames = film.clips.frames[..., 0].reshape(40, 20, 32, 32)
    centres = np.array([[ndimage.center_of_mass(x) for x in clip] for clip in frames])
    facts = film.facts(np.arange(40), np.full(40, 5))
    np.testing.assert_array_equal(facts["identity"].argmax(1), frames[:, 5].max((1, 2)) // 20 - 1)
    np.testing.assert_allclose(18 * facts["velocity"], centres[:, 6] - centres[:, 5], atol=1)
    cell = np.transpose(np.divmod(facts["position"].argmax(axis=1), 4))
    np.testing.assert_allclose(6 * cell + 6.5, centres[:, 5], atol=3.5)
    held_out = film.clips.held_out
    assert not set(film.classes[held_out].flat) & set(film.classes[~held_out].flat)


def test_the_plateau_by_hand():
    def share(*losses):
        history = pd.DataFrame({"step": 100 * np.arange(len(losses)), "eval_loss": losses})
        return plateau.late_share(history, guess=4)

    assert share(5, 3, 2, 1.5, 1) == pytest.approx(1 / 3)
    assert share(5, 3, 1, 1.5, 2) == 0
    assert np.isnan(share(5, 3.9, 3.9, 3.9, 3.9))  # flat, but it has not begun to learn


def test_no_encoder_stops_on_a_ledge_at_the_first_check():
    def stops(*losses):
        history = pd.DataFrame({"step": 500 * np.arange(1, len(losses) + 1), "eval_loss": losses})
        keys = {"model": "contrastive"}
        return trainer.done(SimpleNamespace(keys=keys, steps=500 * len(losses), history=history))

    trainer = plateau.Plateau(FILMS["plain"].clips, VideoWorldsConfig(), 0.1, 1000)
    assert not stops(3, 2.9)
    assert not stops(3, 2.9, 2.5, 2)
    assert stops(3, 2.9, 2.9, 2.9)


def test_slopes_and_their_changes_have_students_intervals():
    truth = {"plain": [-0.05, -0.06, -0.04], "fast": [0.03, 0.04, 0.04], "coloured": [-1, 0, 1]}
    rows = pd.DataFrame(
        {"world": world, "seed_a": seed, "dt": dt, "score": 0.5 + truth[world][seed] * np.log2(dt)}
        for world, seed, dt in itertools.product(truth, range(3), (1, 4, 19, np.nan))
    ).assign(metric="mutual_knn", gallery="other_clips", stop="plateau")
    plain, fast, coloured = measures.judge(measures.slopes(rows)).itertuples()
    assert (plain.trend, fast.trend, coloured.trend) == ("falls", "rises", "inconclusive")
    expected = stats.ttest_1samp(truth["plain"], 0).confidence_interval()
    assert (plain.slope_low, plain.slope_high) == pytest.approx(expected)
    expected = stats.ttest_rel(truth["fast"], truth["plain"]).confidence_interval()
    assert (fast.change_low, fast.change_high) == pytest.approx(expected)
    assert np.isnan(plain.change)


@pytest.mark.slow
def test_the_smoke_run_keeps_the_contract_and_its_models_load(tmp_path, drawing):
    programs.run("video_worlds:smoke", tmp_path)
    keys = ["world", "dt", "gallery", "stop"]
    page = study_checks.check_contract(tmp_path, ("training", "alignment", "calibration"), keys)
    assert "stand-ins" in page and len(table(tmp_path, "trends")) == 2 * 2 * 2
    facts = table(tmp_path, "probes").groupby("world")["fact"].agg(set)
    assert facts["cluttered"] - facts["plain"] == {"background"}
    model = prh_jax.load_model(tmp_path, "contrastive", world="cluttered", dt=4)
    assert model.activations(FRAMES["cluttered"][0])["latent"].shape == (20, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dts": (4,)}, "gives no slope"),
        ({"dts": (1, 20)}, "dts"),
        ({"worlds": ("foggy",)}, "foggy"),
        ({"equal_steps": 20_000}, "equal_steps=20000"),
        ({"data": WorldData(num_clips=100)}, "holds out 10 clips"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        VideoWorldsConfig(**settings).validate()
