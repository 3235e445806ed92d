"""A run loses none of the user's files, and none of its own work."""

import contextlib
import dataclasses
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import oracles
import pandas as pd
import programs
import pytest
from etils import epath
from programs import table

from prh_jax import cli, config, report, studies, sweep, workdir
from prh_jax.errors import UserError
from prh_jax.studies import runs
from prh_jax.training import loop, trainee
from prh_jax.workdir import files, ownership, provenance

MINE = b"the user's own\n"
SMOKE = "tictactoe:smoke"


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    named = {str(path.relative_to(folder)): path.read_bytes() for path in found}
    return {name: content for name, content in named.items() if not name.startswith(".")}


def plant(folder, *names):
    for name in names:
        files.write(folder / name, MINE)
    return dict.fromkeys(names, MINE)


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 - 1].rstrip(b"\n"))


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    for seed in (0, 1):
        for side, x in zip("ab", oracles.related(seed, n=60, dim_b=12), strict=True):
            np.save(folder / f"{side}{seed}.npy", x)

    def run(where, seed=0):
        pair = {side: folder / f"{side}{seed}.npy" for side in "ab"}
        return programs.run("compare", where, metrics="cka", **pair)

    return run


@pytest.fixture(scope="module")
def original(compare, tmp_path_factory):
    return compare(tmp_path_factory.mktemp("original"))


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run [1]")


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(programs.TESTS / "released" / "67ed751" / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def claim(folder, spec=SMOKE, **overrides):
    texts = {name.replace("__", "."): str(value) for name, value in overrides.items()}
    workdir.claim(epath.Path(folder), cli.read_request(spec, texts).config)


def with_checkpoints(folder, *steps, spec=SMOKE):
    """A workdir whose run stopped with a model at these steps."""
    claim(folder, spec)
    task = trainee.Task(
        {"model": "text", "seed": 0}, dataclasses.make_dataclass("M", [])(), *[None] * 3
    )
    loop._write_card(task, epath.Path(folder))
    for step in steps:
        (folder / "checkpoints" / task.name / str(step)).mkdir()
    return folder


@pytest.mark.parametrize(
    "name",
    ["summary.csv", "report.html", "results.json", "config.json", "data.json", "diagnostics.csv"],
)
def test_a_users_file_with_an_outputs_name_is_refused(compare, tmp_path, name):
    mine = plant(tmp_path, name, "figures/fig1.png")
    with pytest.raises(UserError, match=f"{name} was not written by a run"):
        compare(tmp_path)
    assert mine.items() <= contents(tmp_path).items()


def test_a_link_to_nothing_is_the_users_too(compare, tmp_path):
    (tmp_path / "summary.csv").symlink_to("unmounted/summary.csv")
    with pytest.raises(UserError, match="summary.csv was not written by a run"):
        compare(tmp_path)


def test_a_users_other_files_outlast_runs_and_redraws(compare, tmp_path, capsys):
    names = ["figures/fig1.png", "figures/layer_grid.png", "probes.csv", "earlier/1/report.html"]
    mine = plant(tmp_path, *names, "checkpoints/best/model.json", "checkpoints/best/9/w", ".lock")
    compare(tmp_path)
    assert "layer_grid.png is not as a run wrote it" in capsys.readouterr().err
    mine |= plant(tmp_path, "figures/mine.png", "figures/calibration.png", "stages/mine.json")
    report.draw(tmp_path)
    compare(tmp_path, seed=1)
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "results.json", "config.json"])
@pytest.mark.parametrize("seed", [0, 1])
def test_an_output_that_the_user_has_overwritten_is_theirs(compare, finished, name, seed):
    plant(finished, name)
    with pytest.raises(UserError, match=f"{name} has changed since a run wrote it"):
        compare(finished, seed)
    assert (finished / name).read_bytes() == MINE


@pytest.mark.slow
def test_an_earlier_report_is_kept_and_named(compare, finished, capsys, drawing):
    compare(finished)
    before = contents(finished)
    assert not (finished / "earlier").exists()
    compare(finished, seed=1)
    kept = finished / "earlier" / "1"
    assert str(kept / "report.html") in capsys.readouterr().err
    assert str(kept / "report.html") in (finished / "report.html").read_text()
    for name in ("summary.csv", "calibration.csv", "figures/layer_grid.png"):
        assert (kept / name).read_bytes() == before[name] != (finished / name).read_bytes()
    assert "a0.npy" in (kept / "report.html").read_text() and "a0.npy" in report.draw(kept)


def test_a_stage_is_computed_again_once_its_source_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_SOURCE", tmp_path / "source")
    config = cli.read_request(SMOKE, {}).config

    def score(value, edited):
        files.write(tmp_path / "source" / edited, f"score = {value}")
        with runs.open_run(config, tmp_path / "run") as run:
            return run.stage("s", lambda: {"t": pd.DataFrame({"x": [value]})})["t"]["x"].item()

    assert score(1, "metrics/cka.py") == 1
    assert score(2, "reporting/page.py") == 1
    assert score(3, "metrics/cka.py") == 3


@pytest.mark.slow
def test_the_extraction_versions_are_those_that_are_imported():
    transformers = pytest.importorskip("transformers")
    assert provenance.extraction_versions()["transformers"] == transformers.__version__


@pytest.mark.parametrize(
    "pattern", ["stages/cka-*", "results.json", "config.json", "data.json", "*.csv", "report.html"]
)
def test_a_truncated_file_is_written_again(compare, original, finished, pattern):
    for file in finished.glob(pattern):
        cut_short(file)
    compare(finished)
    assert table(finished, "calibration").equals(table(original, "calibration"))
    assert all(json.loads(file.read_text()) for file in finished.glob("**/*.json"))
    assert "</html>" in (finished / "report.html").read_text()


@pytest.mark.parametrize("name", ["results.json", "null.csv"])
def test_a_redraw_names_a_truncated_file(finished, name):
    cut_short(finished / name)
    with pytest.raises(UserError, match=f"{name} is missing or damaged; run the study's command"):
        report.draw(finished)


def test_a_redraw_says_that_a_table_was_edited(finished):
    table(finished, "null")[:50].to_csv(finished / "null.csv", index=False)
    report.draw(finished)
    assert "null.csv has changed since" in (finished / "report.html").read_text()


def test_a_field_that_an_older_workdir_lacks_stands_at_its_default(tmp_path):
    record = files.read_json(with_checkpoints(tmp_path, 0, 40) / "config.json")
    del record["config"]["train"]["clip_norm"]
    files.write_json(tmp_path / "config.json", record)
    with pytest.raises(UserError, match=r"train.clip_norm \(was 1.0, now 5.0\)"):
        claim(tmp_path, train__clip_norm=5)
    claim(tmp_path)


def test_models_of_unknown_settings_or_data_are_not_relabelled(tmp_path):
    with_checkpoints(tmp_path, 0, 40)
    with pytest.raises(UserError, match="data.json is missing or damaged"):
        workdir.pin_data(epath.Path(tmp_path), "other")
    (tmp_path / "config.json").unlink()
    with pytest.raises(UserError, match="config.json is missing or damaged"):
        claim(tmp_path, train__steps=50)


@pytest.mark.parametrize("steps", [[], [0], [0, "20.orbax-checkpoint-tmp"]])
@pytest.mark.parametrize("spec", [SMOKE, "moving_mnist:smoke"])
def test_a_run_that_died_before_it_trained_binds_nothing(tmp_path, steps, spec):
    claim(with_checkpoints(tmp_path, *steps), spec, train__learning_rate=0.001)
    assert files.read_json(tmp_path / "config.json")["config"]["train"]["learning_rate"] == 0.001
    assert not (tmp_path / "checkpoints" / "text-seed0" / "0").exists()


@pytest.mark.parametrize(
    "name, change, new",
    [
        ("moving_mnist", {"dts": "1,2,4"}, {"contrastive-dt2.0-seed0"}),
        (
            "convergence",
            {"widths": "4,6,8"},
            {f"{model}-width6-seed{seed}" for model in ("text", "image") for seed in (0, 1)},
        ),
    ],
)
@pytest.mark.slow
def test_one_more_value_trains_only_the_new_models(released, monkeypatch, name, change, new):
    def models():
        return set(os.listdir(released / name / "checkpoints"))

    monkeypatch.setattr("prh_jax.reporting.drawing.draw", lambda path, build: "")
    small = {"model__channels": "4,4,4", "model__latent": 8, "metrics": "mutual_knn"}
    before, checkpoints = models(), contents(released / name / "checkpoints")
    programs.run(f"{name}:smoke", released / name, **change, **(small if "dts" in change else {}))
    assert models() - before == new
    assert checkpoints.items() <= contents(released / name / "checkpoints").items()
    keys = ["model", "seed", "dt" if "dts" in change else "width"]
    assert len(table(released / name, "training")[keys].drop_duplicates()) == (
        len(table(released / name / "earlier" / "1", "training")[keys].drop_duplicates()) + len(new)
    )


def test_another_seed_is_no_change_to_the_trained_models(tmp_path):
    claim(with_checkpoints(tmp_path, 0, 40), seed=5)
    assert (tmp_path / "checkpoints" / "text-seed0" / "0").exists()


@pytest.mark.parametrize("damaged", [False, True])
def test_a_released_workdir_tells_its_files_from_the_users(released, capsys, damaged):
    folder = released / "compare"
    mine, before = plant(folder, "figures/mine.png", "mine.csv"), contents(folder)
    if damaged:
        cut_short(folder / "results.json")
    programs.run("compare", folder, a="inputs/a.npz", b="inputs/b.npy", metrics="cka")
    after = contents(folder)
    assert mine.items() <= after.items() and "left alone" not in capsys.readouterr().err
    for name in ("probes.csv", "figures/probes.png"):
        assert name not in after and after[f"earlier/1/{name}"] == before[name]


def test_a_released_sweep_tells_its_files_from_the_users(released, monkeypatch):
    mine = plant(released / "sweep", "figures/mine.png", "mine.csv")
    before = contents(released / "sweep")
    monkeypatch.setattr(sweep, "launch", lambda arguments: 1)
    request = cli.read_request("compare", {"a": "a", "b": "b"}, "sweep")
    assert sweep.run(request, ["seed=0"]) == 1
    kept = contents(released / "sweep/earlier/1")
    assert kept.items() <= before.items() and "summary.csv" in kept and not kept.keys() & mine
    left = {x for x in contents(released / "sweep") if not x.startswith(("seed=", "earlier/1/"))}
    assert left == {*mine, "sweep.json", "runs.csv", "report.html", "failures/seed=0.txt"}


def test_a_run_is_refused_in_a_sweeps_folder(released):
    with pytest.raises(UserError, match="holds a sweep"):
        claim(released / "sweep")


def test_a_failed_write_names_the_file_and_keeps_the_old_one(tmp_path):
    mine, limits = plant(tmp_path, "table.csv"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large: .*/table.csv'"):
            files.write(tmp_path / "table.csv", bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["table.csv"] and contents(tmp_path) == mine


@pytest.mark.slow
def test_no_room_for_a_checkpoint_is_one_line(tmp_path):
    # A limit on the size of files makes writes fail as a full disk does.
    limited = ["sh", "-c", 'ulimit -f 16 && exec "$@"', "sh", sys.executable, "-m", "prh_jax.main"]
    result = subprocess.run(
        [*limited, f"--config={SMOKE}", f"--workdir={tmp_path}"],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "text-seed0/0: File too large. Make room" in line
    claim(tmp_path, model__width=8)


@pytest.mark.parametrize("plateau", ["0", "0.15"])
def test_evaluations_are_a_training_setting_only_where_they_stop_training(tmp_path, plateau):
    def claim(every):
        flags = {"plateau": plateau, "train.eval_every": every, "plateau_every": "10"}
        workdir.claim(epath.Path(tmp_path), cli.read_request("moving_mnist:smoke", flags).config)

    claim("10")
    ownership.write(tmp_path, {"checkpoints/autoencoder-seed0/model.json": "{}"})
    (tmp_path / "checkpoints/autoencoder-seed0/20").mkdir()
    refusal = pytest.raises(UserError, match=r"train.eval_every \(was 10, now 5\)")
    with refusal if float(plateau) else contextlib.nullcontext():
        claim("5")


def test_a_config_from_python_may_hold_paths_lists_and_numpy_numbers(tmp_path):
    for name, x in zip(("a,1", "b"), oracles.related(0, n=60), strict=True):
        np.save(tmp_path / name, x)
    paths = {"a": tmp_path / "a,1.npy", "b": tmp_path / "b.npy"}
    analysis = config.Analysis(k=np.int64(5), permutations=19)
    given = config.CompareConfig(**paths, analysis=analysis, groups=None, explain=np.False_)
    for metrics in (["mutual_knn"], "mutual_knn"):
        found = studies.run(dataclasses.replace(given, metrics=metrics), tmp_path / "run")
        assert found.tables["calibration"][["metric", "k"]].values.tolist() == [["mutual_knn", 5]]
