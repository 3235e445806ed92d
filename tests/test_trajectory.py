"""The trajectory over each kind of checkpoint, and a JAX model in a survey."""

import json
import os
import re
import shutil
from pathlib import Path

import jax
import jax_networks as networks
import numpy as np
import optax
import oracles
import orbax.checkpoint as ocp
import pandas as pd
import programs
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from programs import table

from prh_jax import config, load_model, metrics, register_model, report, studies
from prh_jax.errors import UserError
from prh_jax.extraction import orbax_steps, registry
from prh_jax.io.features import feature_files
from prh_jax.reporting import style
from prh_jax.studies.model_features import pairs

ROWS = 200
WORLD = np.random.default_rng(0).normal(size=(ROWS, 6))
INPUTS = np.random.default_rng(1).normal(size=(ROWS, 5, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "MODELS", {})
    os.mkdir("steps")
    np.savez("teacher", top=WORLD)


def follow(**overrides):
    settings = {"reference": "teacher.npz", "checkpoints": "steps/"} | overrides
    return table(programs.run("trajectory:smoke", Path("run"), **settings), "trajectory")


def save_step(step, signal):
    junk, noise = np.random.default_rng(step + 1).normal(size=(2, ROWS, 6))
    layers = {"early": junk, "late": signal * WORLD + noise}
    np.savez(f"steps/run2_step_{step}", **layers)
    return layers


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.mark.slow
def test_the_smoke_trajectory_needs_nothing(tmp_path, drawing):
    out, _ = programs.finish(programs.start("--config=trajectory:smoke", "--workdir=run"))
    assert out.strip().endswith(report.draw("run")) and "first rose above step 0 at step" in out
    for name in ("trajectory", "by_layer", "step_and_layer"):
        assert (tmp_path / f"run/figures/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_the_curve_is_what_the_toolkit_gives():
    layers = {step: save_step(step, x) for step, x in {0: 0, 9: 0, 100: 2, 20: 1}.items()}
    found = studies.run(
        config.TrajectoryConfig(reference="teacher.npz", checkpoints="steps"), "run"
    )
    curve = found.tables["trajectory"].set_index("step")
    assert list(curve.index) == [0, 9, 20, 100] and "above step 0 at step 20," in found.finding
    last, expected = curve.loc[100], metrics.interval(WORLD, layers[100])
    assert (last["point_a"], last["point_b"]) == ("top", "late")
    assert last["score"] == pytest.approx(oracles.overlap(WORLD, layers[100]["late"], 10).mean())
    assert (last["low"], last["high"]) == pytest.approx((expected.low, expected.high))
    gain = metrics.difference(WORLD, layers[100], layers[0])
    assert last[["gain", "gain_low", "gain_high"]].tolist() == pytest.approx(
        [gain.difference, gain.low, gain.high]
    )
    assert found.headline["mutual_knn, last step"] == last["score"] and found.report.exists()
    early = found.tables["layers"].query("step == 100 and point_b == 'early'").iloc[0]
    alone = metrics.interval(WORLD, layers[100]["early"])
    assert (early["low"], early["high"]) == pytest.approx((alone.low, alone.high))


def test_layers_are_drawn_in_the_networks_order(drawing, monkeypatch):
    np.savez("teacher", bottom=WORLD[::-1], top=WORLD)
    save_step(0, 2)
    named = counted(monkeypatch, style, "name_ticks")
    follow()
    assert [list(x[1]) for x in named if len(x[1]) == 2] == [["early", "late"]] * 2


def test_a_run_that_learns_nothing_does_not_rise():
    for step in range(10, 15):
        save_step(step, 1)
    follow()
    assert re.search(
        "At no step is it clearly above step 10.*There is no step 0", report.draw("run")
    )


def test_a_new_step_costs_only_that_step(monkeypatch):
    for step in (0, 1, 2):
        save_step(step, step)
    before = follow()
    read, scored = (
        counted(monkeypatch, feature_files, "read_features"),
        counted(monkeypatch, pairs, "score"),
    )
    save_step(3, 3)
    pd.testing.assert_frame_equal(
        follow()[:3].drop(columns="gain_p_corrected"), before.drop(columns="gain_p_corrected")
    )
    assert [x[0].name for x in read] == ["teacher.npz", "run2_step_3.npz"] and len(scored) == 1
    assert not os.path.exists("run/earlier")
    # Other numbers, with the same size and time of modification.
    was = os.stat("steps/run2_step_2.npz")
    save_step(2, 0)
    os.utime("steps/run2_step_2.npz", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert follow()["score"][2] < before["score"][2] / 2 and len(scored) == 2


def test_deleted_steps_are_kept_only_for_the_same_run():
    for step in (0, 1, 2):
        save_step(step, step)
    before = follow()
    os.remove("steps/run2_step_0.npz")
    save_step(3, 3)
    assert follow()["score"][:3].tolist() == before["score"].tolist()
    shutil.rmtree("steps")
    os.mkdir("steps")
    save_step(5, 1)
    assert follow()["step"].tolist() == [5]


def test_scores_that_a_rerun_drops_are_kept_under_earlier():
    for step in (0, 1, 2):
        save_step(step, step)
    before = follow()
    os.remove("steps/run2_step_1.npz")
    save_step(2, 3)
    assert follow()["step"].tolist() == [0, 2]
    pd.testing.assert_frame_equal(table(Path("run/earlier/1"), "trajectory"), before)


def test_a_new_step_is_other_data_to_a_sweep():
    def data():
        follow()
        return json.loads(Path("run/results.json").read_text())["data"]

    save_step(0, 0)
    save_step(1, 1)
    first = data()
    assert data() == first
    save_step(2, 2)
    assert data() != first


def test_only_the_latest_step_may_be_unfinished(tmp_path):
    for step in (0, 1, 2):
        save_step(step, step)
    os.truncate("steps/run2_step_2.npz", 100)
    assert follow()["step"].tolist() == [0, 1]
    assert "The latest step is left out" in (tmp_path / "run/report.html").read_text()
    save_step(3, 3)
    with pytest.raises(UserError, match="run2_step_2.npz is truncated"):
        follow()


def test_steps_are_paired_by_their_ids():
    ids, order = np.arange(ROWS), np.random.default_rng(0).permutation(ROWS)
    np.savez("teacher", top=WORLD, ids=ids)
    np.savez("steps/0", top=WORLD, ids=ids)
    np.savez("steps/1", top=WORLD[order], ids=order)
    assert follow()["score"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "files, overrides, message",
    [
        ([], {}, "holds no steps"),
        (["a_1.npy", "b_1.npy"], {}, "are both step 1"),
        ([], {"checkpoints": "nowhere"}, "does not exist"),
        (["1.npy"], {"reference": ""}, "--config.reference"),
        (["1.npy"], {"model": "mine"}, "model is for Orbax steps"),
    ],
)
def test_a_mistake_is_named_before_any_file(files, overrides, message):
    for name in files:
        np.save(f"steps/{name}", WORLD)
    with pytest.raises(UserError, match=message):
        follow(**overrides)
    assert not os.path.exists("run")


def register(module, scale=1, **options):
    pd.DataFrame({"text": [f"row {i}" for i in range(ROWS)]}).to_csv("t.csv")
    register_model(
        "mine", module, reads="text", transform=lambda x: scale * INPUTS[int(x[4:])], **options
    )


def save_orbax(step, tree):
    with ocp.CheckpointManager(os.path.abspath("steps")) as manager:
        manager.save(step, args=ocp.args.StandardSave(tree))


def train_state(given):
    state = TrainState.create(apply_fn=None, params=given["params"], tx=optax.adam(0.1))
    return {"state": state, "batch_stats": given["batch_stats"]}


def nnx_state(given):
    module = networks.as_nnx(given)
    optimiser = nnx.Optimizer(module, optax.adam(0.1), wrt=nnx.Param)
    return {"model": nnx.state(module, nnx.Not(nnx.RngState)), "optimiser": nnx.state(optimiser)}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [dict, train_state, nnx_state])
def test_orbax_steps_give_the_modules_features(layout):
    register(networks.Nnx(nnx.Rngs(0)) if layout is nnx_state else networks.Linen())
    np.savez("teacher", top=networks.by_hand(networks.variables(1), INPUTS)["block"])
    for step in (0, 1):
        save_orbax(step, layout(networks.variables(step)))
    os.mkdir("steps/2.orbax-checkpoint-tmp-7")
    curve = follow(table="t.csv", model="mine", layers="block", baselines=False)
    first = networks.by_hand(networks.variables(0), INPUTS)["block"]
    expected = oracles.overlap(np.load("teacher.npz")["top"], first, 10).mean()
    assert curve["score"].tolist() == pytest.approx([expected, 1], abs=2e-3)


@pytest.mark.slow
def test_orbax_steps_are_read_again_only_if_the_code_changes(monkeypatch):
    def scaled(factor):
        class Scaled(networks.Linen):
            def __call__(self, x, train=True):
                return super().__call__(x * np.full((5, 3), factor, np.float32), train)

        return Scaled()

    restored = counted(monkeypatch, orbax_steps, "restore")

    def steps_read(module, **options):
        register(module, **options)
        restored.clear()
        follow(table="t.csv", model="mine", baselines=False)
        return [int(call[0].name) for call in restored]

    save_orbax(0, networks.variables(0))
    with pytest.raises(UserError, match="register_model"):
        register(scaled(1))
        follow(table="t.csv")
    assert steps_read(scaled(1)) == [0]
    save_orbax(1, networks.variables(1))
    assert steps_read(scaled(1)) == [1]
    assert steps_read(scaled(2)) == steps_read(scaled(2), scale=2) == [0, 1]


@pytest.mark.slow
def test_of_several_sets_of_weights_none_is_guessed(tmp_path):
    one, other = networks.variables(0), networks.variables(1)
    save_orbax(0, {"student": one, "teacher": other})
    with pytest.raises(UserError, match="under default/student/.* and default/teacher/"):
        orbax_steps.restore(tmp_path / "steps/0", one, "")
    found = orbax_steps.restore(tmp_path / "steps/0", one, "teacher")
    jax.tree.map(np.testing.assert_array_equal, found, other)
    with pytest.raises(UserError, match="holds no params of the module's names"):
        orbax_steps.restore(tmp_path / "steps/0", {"params": {"kernel": np.ones(9)}}, "")
    for path in tmp_path.glob("steps/0/default/**/d/*"):
        path.write_bytes(b"x")
    with pytest.raises(UserError, match="is damaged"):
        orbax_steps.restore(tmp_path / "steps/0", one, "teacher")


@pytest.mark.slow
def test_a_registered_model_joins_a_survey_with_its_twins(tmp_path):
    given = networks.variables()
    register(networks.Linen(), variables=given)
    np.savez("teacher", top=networks.by_hand(given, INPUTS)["body"])
    settings = {"table": "t.csv", "models": "mine,teacher.npz", "twins": 2, "baselines": False}
    trained, control = table(
        programs.run("survey:smoke", tmp_path / "run", **settings), "calibration"
    ).itertuples()
    assert (trained.point_a, trained.score) == ("body", pytest.approx(1, abs=2e-3))
    assert (control.state_a, control.twins) == ("untrained", 2) and trained.gain > 0


@pytest.mark.slow
def test_a_model_of_our_own_workdir_is_followed(tmp_path):
    programs.run("tictactoe:smoke", tmp_path / "games", metrics="mutual_knn")
    with pytest.raises(UserError, match="name one of its models: games/checkpoints/image"):
        follow(checkpoints="games")
    folder = "games/checkpoints/text-seed0"
    curve = follow(reference=f"{folder}#0", checkpoints=folder, max_samples=150)
    last = load_model("games", "text")
    assert curve["step"].iloc[[0, -1]].tolist() == [0, last.step] and curve["score"][0] == 1
    assert curve["score"].iloc[-1] < 1
    assert set(table(tmp_path / "run", "layers")["point_b"]) == set(last.activations("X22"))
