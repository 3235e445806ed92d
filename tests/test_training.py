import dataclasses
import shutil
import signal

import flax.linen as nn
import jax
import numpy as np
import programs
import pytest
import small_task
from etils import epath
from small_task import TRAIN, fit, flat

from prh_jax.backend import preemption, threads
from prh_jax.errors import Preempted, UserError
from prh_jax.training import loop, objectives, optimisers
from prh_jax.training.checkpoints import Checkpoints
from prh_jax.training.step import initial_params
from prh_jax.training.trainee import Task


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("whole"))


def saved_steps(workdir):
    names = (each.name for each in (workdir / "checkpoints" / "text-seed0").iterdir())
    return sorted(int(name) for name in names if name.isdigit())


def test_the_loss_falls_and_is_logged(whole):
    assert whole.history["step"].tolist() == [0, 25, 50, 60]
    assert whole.history["eval_loss"].is_monotonic_decreasing
    assert whole.history["train_loss"][1:].is_monotonic_decreasing
    (events,) = (whole.folder.parent.parent / "tensorboard" / "text-seed0").iterdir()
    assert events.read_bytes().count(b"eval_loss") == 3


@pytest.mark.slow
@pytest.mark.parametrize(("how", "step", "last_whole"), [("SIGKILL", 55, 40), ("save", 40, 20)])
def test_a_killed_run_resumes_to_the_same_bits(whole, tmp_path, how, step, last_whole):
    programs.finish(programs.start(tmp_path, how, step, module="small_task"), -signal.SIGKILL)
    assert saved_steps(tmp_path) == [*range(0, last_whole + 1, 20)]
    draws = []
    resumed = fit(tmp_path, on_draw=lambda: draws.append(1))
    assert len(draws) == TRAIN.steps - last_whole
    np.testing.assert_array_equal(flat(resumed.params()), flat(whole.params()))
    assert resumed.history.equals(whole.history)


@pytest.mark.slow
def test_a_divided_cpu_trains_the_same_model_and_resumes_to_the_same_bits(whole, tmp_path):
    def train(name, step, status=0):
        run = programs.start(tmp_path / name, "SIGKILL", step, devices=None, module="small_task")
        return programs.finish(run, status)[0]

    cores = {1: 1, 2: 2, 3: 2}.get(threads.streams(), 4)
    if jax.default_backend() == "cpu":
        assert train("cut", 55, -signal.SIGKILL).split() == [str(cores), "1"]
    for name in ("cut", "straight"):
        train(name, -1)
    cut, straight = (flat(fit(tmp_path / name).params()) for name in ("cut", "straight"))
    np.testing.assert_array_equal(cut, straight)
    np.testing.assert_allclose(straight, flat(whole.params()), atol=1e-4)


def test_sigterm_saves_between_checkpoints(whole, tmp_path):
    with preemption.watching(), pytest.raises(Preempted):
        fit(tmp_path, on_draw=small_task.signal_at("SIGTERM", 27))
    assert saved_steps(tmp_path) == [0, 20, 25]
    with preemption.watching():
        np.testing.assert_array_equal(flat(fit(tmp_path).params()), flat(whole.params()))


def cut_short(checkpoint, pattern="default/**/*"):
    for file in checkpoint.glob(pattern):
        if file.is_file():
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


# TensorStore's other reads outlive the one that failed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("steps", "pattern", "repeated"),
    [
        ([60], "default/_METADATA", 20),
        ([60], "default/d/*", 20),
        ([40, 60], "**/*", 60),
        ([0], "default/manifest.ocdbt", 0),
    ],
)
def test_training_goes_back_past_a_truncated_checkpoint(
    whole, tmp_path, capsys, steps, pattern, repeated
):
    shutil.copytree(whole.folder.parent.parent, tmp_path, dirs_exist_ok=True)
    folder = tmp_path / "checkpoints" / "text-seed0"
    for step in steps:
        cut_short(folder / str(step), pattern)
    with pytest.raises(UserError, match=f"text-seed0/{steps[0]} is damaged"):
        dataclasses.replace(whole, folder=folder).params(steps[0])
    draws = []
    resumed = fit(tmp_path, on_draw=lambda: draws.append(1))
    assert len(draws) == repeated and "damaged and set aside" in capsys.readouterr().err
    for step in (0, 60):
        np.testing.assert_array_equal(flat(resumed.params(step)), flat(whole.params(step)))
    assert resumed.history.equals(whole.history)
    assert len(list(folder.glob("damaged-*"))) == len(steps)


def test_a_lost_step_0_is_never_replaced_by_other_weights(whole, tmp_path, monkeypatch):
    shutil.copytree(whole.folder.parent.parent, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "text-seed0" / "0")
    other = initial_params(whole.model, np.random.default_rng(1))
    monkeypatch.setattr("prh_jax.training.step.initial_params", lambda *_: other)
    with pytest.raises(UserError, match="text-seed0 has lost its checkpoint of step 0"):
        fit(tmp_path)
    assert saved_steps(tmp_path) == [40, 60]


def test_reading_a_checkpoint_logs_nothing(whole, caplog):
    with Checkpoints(whole.folder) as checkpoints:
        assert checkpoints.steps() == [0, 40, 60] and checkpoints.restore(60)["params"]
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_someone_elses_checkpoints_are_not_rotated_away(tmp_path):
    (tmp_path / "checkpoints" / "text-seed0" / "7").mkdir(parents=True)
    with pytest.raises(UserError, match="holds checkpoints that no run wrote"):
        fit(tmp_path)
    assert saved_steps(tmp_path) == [7]


def test_a_checkpoint_that_the_user_added_a_file_to_is_not_rotated_away(tmp_path):
    folder = tmp_path / "model"
    with Checkpoints(epath.Path(folder), keep=()) as checkpoints:
        for step in range(5):
            checkpoints.save(step, {"weights": np.ones(2)})
            if step == 1:
                (folder / "1" / "notes.txt").write_text("mine")
    assert sorted(each.name for each in folder.iterdir()) == ["1", "3", "4"]
    assert (folder / "1" / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_bfloat16_trains_float32_weights_to_a_similar_loss(whole, tmp_path):
    half = fit(tmp_path, dataclasses.replace(TRAIN, dtype="bfloat16"))
    assert flat(half.params()).dtype == np.float32
    assert np.abs(flat(half.params()) - flat(whole.params())).max() > 1e-4
    np.testing.assert_allclose(half.history["eval_loss"], whole.history["eval_loss"], rtol=0.02)


def test_a_diverged_loss_is_named_and_not_saved(tmp_path):
    with pytest.raises(UserError, match="text-seed0 diverged by step 10 .*train.learning_rate"):
        fit(tmp_path, dataclasses.replace(TRAIN, learning_rate=1e4))
    assert saved_steps(tmp_path) == [0]


def test_the_schedules():
    train = dataclasses.replace(TRAIN, steps=1000, learning_rate=1.0, warmup_fraction=0.2)
    steps = np.array([100, 200, 400, 600, 1000])
    cosine = optimisers.schedule(train)(steps)
    np.testing.assert_allclose(cosine, [0.5025, 1, 0.8682, 0.55, 0.1], atol=1e-4)
    linear = optimisers.schedule(dataclasses.replace(train, schedule="linear"))(steps)
    np.testing.assert_allclose(linear, [0.5025, 1, 1, 0.7, 0.1], atol=1e-4)


def test_muon_orthogonalises_hidden_layers_alone():
    gradient = np.diag([0.3, 0.1, 0.03]).astype(np.float32) + np.float32(0.001)
    grads = {"layer0_attn": {"kernel": gradient}, "lm_head": {"kernel": gradient}}
    settings = {"learning_rate": 0.5, "warmup_fraction": 0, "weight_decay": 0}
    optimiser = optimisers.optimiser(dataclasses.replace(TRAIN, optimizer="muon", **settings))
    updates, _ = jax.jit(lambda g: optimiser.update(g, optimiser.init(g), g))(grads)
    np.testing.assert_allclose(np.linalg.svdvals(updates["layer0_attn"]["kernel"]), 1, atol=0.35)
    np.testing.assert_allclose(updates["lm_head"]["kernel"], -0.5, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_loop_moves_every_weight(tmp_path, name):
    trained = fit(tmp_path, dataclasses.replace(TRAIN, optimizer=name, weight_decay=0))
    moves = jax.tree.map(lambda a, b: np.abs(a - b).max(), trained.params(0), trained.params())
    assert min(jax.tree.leaves(moves)) > 0.01


@dataclasses.dataclass(frozen=True)
class Recorder:
    """Keeps a number from each step's key, and counts the steps."""

    def init_state(self, variables):
        return {"count": 0, "drawn": np.zeros(TRAIN.steps, np.float32)}

    def loss(self, module, variables, batch, key, state):
        drawn = state["drawn"].at[state["count"]].set(jax.random.uniform(key))
        loss, _ = objectives.NextToken().loss(module, variables, batch, key, {})
        return loss, {"count": state["count"] + 1, "drawn": drawn}


@pytest.mark.slow
def test_each_step_has_its_own_key_and_evaluation_leaves_the_state_alone(tmp_path):
    with Checkpoints(fit(tmp_path, objective=Recorder()).folder) as checkpoints:
        count, drawn = checkpoints.restore(TRAIN.steps)["state"]
    assert count == len(set(drawn)) == TRAIN.steps


@pytest.mark.slow
def test_a_loss_without_state_resumes_from_the_checkpoint_of_the_first_release(tmp_path):
    whole = fit(tmp_path, objective=objectives.NextToken())
    expected = flat(whole.params())
    shutil.rmtree(whole.folder / "60")
    with Checkpoints(whole.folder) as checkpoints:
        assert set(checkpoints.restore(40)) == {"params", "optimiser", "losses"}
    resumed = fit(tmp_path, objective=objectives.NextToken())
    np.testing.assert_array_equal(flat(resumed.params()), expected)


@pytest.mark.slow
def test_a_modules_own_initialisers_and_running_statistics_are_respected(tmp_path):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = nn.BatchNorm(not train, momentum=0.9)(x)
            return nn.Dense(50, bias_init=nn.initializers.constant(7))(x)

    @dataclasses.dataclass(frozen=True)
    class Shrinking:
        def init_state(self, variables):
            return {}

        def loss(self, module, variables, batch, key, state):
            y, statistics = module.apply(variables, batch, True, mutable="batch_stats")
            return (y**2).mean(), state | statistics

    batch = np.float32([[1], [3]] * 4)

    def train(seed):
        keys = {"model": "own", "seed": seed}
        task = Task(keys, Network(), Shrinking(), lambda rng: batch, [batch], example=batch)
        return loop.fit([task], TRAIN, epath.Path(tmp_path))[0]

    trained = train(0)
    first, other = (x.params(0)["params"]["Dense_0"] for x in (trained, train(1)))
    assert (first["bias"] == 7).all() and (first["kernel"] != other["kernel"]).all()
    mean = trained.params()["batch_stats"]["BatchNorm_0"]["mean"]
    assert mean == pytest.approx(2 * (1 - 0.9**TRAIN.steps), rel=1e-5)
