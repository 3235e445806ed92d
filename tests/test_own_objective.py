"""A researcher's own video objective, from their own config file."""

import dataclasses
import json
import runpy
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import study_checks
from etils import epath
from programs import table

import prh_jax
from prh_jax import cli, metrics, report, studies, sweep, video
from prh_jax.config import ConvModel, TemporalConfig
from prh_jax.errors import UserError
from prh_jax.studies.video import retrieval
from prh_jax.studies.video_clips import moving_mnist
from prh_jax.studies.video_models import checks, registry
from prh_jax.workdir import ownership

EXAMPLE = programs.TESTS.parent / "examples" / "own_objective.py"
SMOKE = f"{EXAMPLE}:smoke"
FLAGS = {"metrics": "mutual_knn", "decay": "0.9"}


@pytest.fixture(autouse=True)
def forget_own_objectives():
    yield
    for name in set(registry.names()) - set(registry.BUILT_IN):
        del registry._registered[name]


@pytest.fixture(scope="module")
def byol(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep") / "decay=0.9"
    flags = (f"--config={SMOKE}", "--config.metrics=mutual_knn", "--sweep=decay=0.9")
    programs.finish(programs.start(*flags, f"--workdir={workdir.parent}", module="prh_jax.sweep"))
    return workdir


@pytest.fixture
def copied(byol, tmp_path):
    return shutil.copytree(byol, tmp_path / byol.name)


def edited(folder, old, new):
    assert old in EXAMPLE.read_text()
    (folder / "edited.py").write_text(EXAMPLE.read_text().replace(old, new))
    return folder / "edited.py"


@pytest.mark.slow
def test_the_example_is_short_and_gets_the_whole_study(byol):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    names = ["training", "alignment", "calibration"]
    page = study_checks.check_contract(byol, names, ["dt", "gallery"])
    assert "byol against autoencoder" in page and "contrastive encoder" not in page
    losses = table(byol, "training").query("model == 'byol'").groupby("dt")["eval_loss"]
    assert list(losses.groups) == [1, 4] and (losses.last() < 0.7 * losses.first()).all()
    card = json.loads((byol / "checkpoints/byol-dt1.0-seed0/model.json").read_text())
    assert card["objective"]["settings"] == {"decay": 0.9}
    assert not (byol / "stages").exists()


@pytest.mark.slow
def test_load_model_needs_the_objective_and_gives_the_scored_activations(byol, tmp_path):
    with pytest.raises(UserError, match="objective byol, which is not registered; before load"):
        prh_jax.load_model(byol, "byol", dt=4)
    config = cli.read_request(SMOKE, {}).config
    clips = moving_mnist.load(config.data)
    frames = clips.frames[retrieval.gallery_rows(clips, config).ravel()]
    a = prh_jax.load_model(byol, "autoencoder").activations(frames)["latent"]
    b = prh_jax.load_model(byol, "byol", dt=4).activations(frames)["latent"]
    score = table(byol, "alignment").query("dt == 4 and gallery == 'all_frames'")["score"].item()
    assert score == pytest.approx(float(metrics.mutual_knn(a, b, center=True)), abs=1e-3)
    for old, new in (("Dense(256)", "Dense(9)"), ("encoder(frames)", "encoder(frames // 2)")):
        runpy.run_path(str(edited(tmp_path, old, new)))
        with pytest.raises(UserError, match="another module than the one that was trained"):
            prh_jax.load_model(byol, "byol", dt=4)


@pytest.mark.slow
def test_a_run_resumes_with_its_state_after_an_edit_that_changes_nothing(byol, copied, tmp_path):
    shutil.rmtree(copied / "checkpoints/byol-dt4.0-seed0/20")
    file = edited(tmp_path, "predicted", "guessed")
    flags = [f"--config.{name}={value}" for name, value in FLAGS.items()]
    programs.finish(programs.start(f"--config={file}:smoke", *flags, f"--workdir={copied}"))
    assert (copied / "checkpoints/byol-dt4.0-seed0/20").exists()
    assert table(copied, "training").equals(table(byol, "training"))


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("", "", {"decay": 0.5}, "decay was 0.9, now 0.5"),
        ("", "", {"objective": "contrastive"}, r"objective \(was byol, now contrastive\)"),
        ("1 - self.decay", "self.decay", {}, "another version of the objective byol"),
        ("jax.lax.stop_gradient", "", {"seed": 5}, "differs in its gradient"),
        ("sampler.pairs(rng).frames", "sampler.frames(rng)", {}, "differs in its batch"),
    ],
)
@pytest.mark.slow
def test_another_objective_is_never_resumed(copied, tmp_path, old, new, flags, message):
    before = sorted((copied / "checkpoints").rglob("*"))
    with pytest.raises(UserError, match=message):
        programs.run(f"{edited(tmp_path, old, new)}:smoke", copied, **FLAGS | flags)
    assert sorted((copied / "checkpoints").rglob("*")) == before


@pytest.mark.slow
def test_a_sweep_looks_again_at_a_finished_point(byol, tmp_path, monkeypatch):
    shutil.copytree(byol.parent, tmp_path / "sweep")
    launched = []
    monkeypatch.setattr(sweep, "launch", lambda command: launched.append(command) or 0)
    request = cli.read_request(SMOKE, {"metrics": "mutual_knn"}, str(tmp_path / "sweep"))
    assert sweep.run(request, ["decay=0.9"]) == 0 and len(launched) == 1


class Linear(nn.Module):
    """Has no `dtype`, and a field that JSON cannot hold."""

    squash: object = jnp.tanh

    @nn.compact
    def __call__(self, frames):
        latent = self.squash(nn.Dense(12)(frames[:, ::8, ::8].reshape(len(frames), -1) / 255))
        return latent, {"latent": latent}


class Brightness(video.Objective):
    def module(self, frame_shape, model):
        return Linear()

    def loss(self, module, variables, batch, key, state):
        latent, _ = module.apply(variables, batch)
        return jnp.square(latent.mean(axis=1) - batch.mean(axis=(1, 2, 3)) / 255).mean(), state


class Slow(Brightness):
    uses_dt = True

    def draw(self, rng, sampler):
        return sampler.pairs(rng).frames


@pytest.mark.parametrize(
    ("reference", "objective", "models"),
    [
        ("slow", "flat", {"slow-dt1.0", "slow-dt4.0", "flat"}),
        ("slow", "contrastive", {f"{x}-dt{dt}.0" for x in ("slow", "contrastive") for dt in "14"}),
        ("flat", "autoencoder", {"flat", "autoencoder"}),
    ],
)
@pytest.mark.slow
def test_either_side_may_use_dt_or_not(tmp_path, reference, objective, models):
    video.register("flat")(Brightness), video.register("slow")(Slow)
    config = cli.read_request("moving_mnist:smoke", {"metrics": "mutual_knn"}).config
    studies.run(dataclasses.replace(config, reference=reference, objective=objective), tmp_path)
    study_checks.check_contract(tmp_path, ["training", "calibration"], ["dt", "gallery"])
    assert {x.name.removesuffix("-seed0") for x in tmp_path.glob("checkpoints/*seed0")} == models
    assert f"Between the {reference} encoder and the {objective}" in report.draw(tmp_path)
    assert (tmp_path / "reconstruction.csv").exists() == (objective == "autoencoder")

    clips = moving_mnist.load(config.data)
    frames = clips.frames[retrieval.gallery_rows(clips, config).ravel()]
    rows = table(tmp_path, "alignment").query("gallery == 'all_frames' and state_b == 'trained'")
    assert len(rows) == (4 if reference == "slow" else 2)  # the pair and the ceiling, at each Δt
    for row in rows.itertuples():
        a, b = (
            prh_jax.load_model(tmp_path, name, seed=seed, dt=None if name in models else row.dt)
            for name, seed in ((row.model_a, row.seed_a), (row.model_b, row.seed_b))
        )
        latents = (x.activations(frames)["latent"] for x in (a, b))
        expected = float(metrics.mutual_knn(*latents, center=True))
        assert row.score == pytest.approx(expected, abs=5e-3)


def returning(change):
    """A loss whose result is `change(value, state)`."""
    return lambda *arguments: change(*Brightness.loss(*arguments))


class Bare(nn.Module):
    @nn.compact
    def __call__(self, frames):
        return nn.Dense(2)(frames)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"module": lambda *_: Linear}, "must return a flax.linen.Module instance"),
        ({"module": lambda *_: Linear([1])}, "fields must be tuples and not lists"),
        ({"module": lambda *_: Bare()}, r"must return \(output, \{'latent': z\}\)"),
        ({"reconstructs": True}, "output must have its input's shape"),
        ({"draw": Slow.draw}, "set uses_dt = True"),
        ({"draw": lambda _, rng, x: x.frames(rng)[:3]}, "length sampler.batch_size=4"),
        ({"draw": lambda _, rng, x: x.frames(np.random.default_rng())}, "randomness from its rng"),
        ({"draw": lambda _, rng, x: x.read(np.arange(2), x.lengths)}, "outside its clip"),
        ({"draw": lambda _, rng, x: (x.frames(rng), "text")}, "must return an array of numbers"),
        ({"init_state": lambda _, variables: 0.0}, "init_state must return a dict"),
        ({"loss": lambda _, module, variables, batch: 0}, "loss raised TypeError.*4 positional"),
        ({"loss": returning(lambda x, state: x)}, r"must return \(loss, state\)"),
        ({"loss": returning(lambda x, state: (x[None], state))}, "return one number"),
        ({"loss": returning(lambda x, state: (x, {"new": x}))}, r"init_state's in \['new'\]"),
        ({"loss": returning(lambda x, state: (jnp.log(-x), state))}, "not finite"),
        ({"loss": returning(lambda x, state: (jax.lax.stop_gradient(x), state))}, "no gradient"),
        ({"loss": returning(lambda x, state: (float(x), state))}, r"test_own_objective.py:\d+"),
    ],
)
def test_a_mistake_is_named_in_one_line(methods, message):
    frames = np.random.default_rng(0).integers(256, size=(400, 16, 16, 1), dtype=np.uint8)
    sampler = video.Sampler(frames, np.array([0, 200]), np.array([200, 200]), 4)
    objective = video.register("mine")(type("Mine", (Brightness,), methods))()
    with pytest.raises(UserError, match=message) as caught:
        checks.try_out("mine", objective, ConvModel(), sampler)
    assert "\n" not in str(caught.value)


@pytest.mark.slow
def test_an_edit_that_only_later_steps_show_is_refused(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(400, 16, 16, 1), dtype=np.uint8)
    sampler = video.Sampler(frames, np.array([0, 200]), np.array([200, 200]), 4)

    def record(drop_at):
        class Scheduled(Brightness):
            def init_state(self, variables):
                return {"step": jnp.zeros((), int)}

            def loss(self, module, variables, batch, key, state):
                value, _ = Brightness.loss(self, module, variables, batch, key, state)
                weight = jnp.where(state["step"] < drop_at, 1, 0.1)
                return weight * value, {"step": state["step"] + 1}

        return checks.try_out("mine", video.register("mine")(Scheduled)(), ConvModel(), sampler)

    def store(objective):
        card = {"keys": {}, "class": "Linear", "module": {}, "objective": objective}
        ownership.write(workdir, {"checkpoints/mine-seed0/model.json": json.dumps(card)})
        (workdir / "checkpoints/mine-seed0/20").mkdir(exist_ok=True)

    workdir, first, later = epath.Path(tmp_path), record(100), record(200)
    store(first)
    assert checks.require_unchanged(workdir, "mine", record(100)) == {"mine-seed0": first}
    with pytest.raises(UserError, match="its loss has other operations or constants"):
        checks.require_unchanged(workdir, "mine", later)
    # Neither an upgrade nor a card from a release that recorded no program loses the model.
    upgraded = later | {"program": later["program"] | {"traced_by": "another release"}}
    assert checks.require_unchanged(workdir, "mine", upgraded)
    store({name: first[name] for name in ("settings", "signature")})
    assert checks.require_unchanged(workdir, "mine", first)


@pytest.mark.slow
def test_a_record_from_before_the_encoders_initialisers_changed_is_accepted(tmp_path, capsys):
    frames = np.random.default_rng(0).integers(256, size=(400, 16, 16, 1), dtype=np.uint8)
    sampler = video.Sampler(frames, np.array([0, 200]), np.array([200, 200]), 4)
    record = checks.try_out("mine", video.register("mine")(Brightness)(), ConvModel(), sampler)
    workdir = epath.Path(tmp_path)

    def check(differing, **more):
        signature = record["signature"] | {part: [123.0] for part in differing}
        stored = {"settings": {}, "signature": signature, **more}
        card = {"keys": {}, "class": "Linear", "module": {}, "objective": stored}
        ownership.write(workdir, {"checkpoints/mine-seed0/model.json": json.dumps(card)})
        (workdir / "checkpoints/mine-seed0/20").mkdir(exist_ok=True)
        return checks.require_unchanged(workdir, "mine", record)

    # Today's record takes its place, so that later edits are noticed.
    assert check(["weights", "loss", "gradient"]) == {}
    assert "its loss cannot be checked" in capsys.readouterr().err
    for differing, more in (
        (["weights", "batch"], {}),
        (["loss"], {}),
        (["weights"], {"version": record["version"]}),
    ):
        with pytest.raises(UserError, match=f"differs in its {differing[-1]}"):
            check(differing, **more)


def test_mistakes_of_naming_and_of_settings(tmp_path):
    for name, message in (("../x", "cannot name"), ("contrastive", "study itself uses")):
        with pytest.raises(UserError, match=message):
            video.register(name)(Brightness)
    with pytest.raises(UserError, match="register takes a name"):
        video.register(Brightness)
    with pytest.raises(UserError, match="objective=boyl is not the name of an objective"):
        TemporalConfig(objective="boyl").validate()
    with pytest.raises(UserError, match="both autoencoder"):
        TemporalConfig(objective="autoencoder").validate()

    @video.register("unset")
    class Unset(Brightness):
        beta: float

    @video.register("twice")
    class Twice(Brightness):
        temperature: float = 0.5

    video.register("lossless")(type("Lossless", (video.Objective,), {}))
    for name, message in (
        ("unset", "setting beta, which the config lacks"),
        ("twice", "both give temperature a value"),
        ("lossless", "cannot be made.*loss"),
    ):
        with pytest.raises(UserError, match=message):
            studies.run(TemporalConfig(objective=name), tmp_path / "run")
    assert not (tmp_path / "run").exists()
