import os
import pathlib
import re
import shlex
import sys

import pandas as pd
import pytest

from prh_jax import cli, sweep
from prh_jax import workdir as stored
from prh_jax.config import CompareConfig, TemporalConfig, TicTacToeConfig
from prh_jax.errors import Preempted, UserError
from prh_jax.settings import grid
from prh_jax.workdir import files, ownership, provenance, tables

AXES = ["seed=0,1,2", "model.width=32,64"]


class StandIn:
    """Takes the place of a point's process. Its score is width + 2 * seed."""

    def __init__(self):
        self.launched = []
        self.failing = set()
        self.data = "first"

    def __call__(self, arguments):
        overrides, others = cli.split_overrides(arguments[len(sweep.PROGRAM) :])
        spec, workdir = (flag.partition("=")[2] for flag in others)
        config, workdir = cli.read_request(spec, overrides).config, pathlib.Path(workdir)
        self.launched.append(workdir.name)
        if workdir.name in self.failing:
            return 3
        score = 2.0 * config.seed + (config.model.width if config.study == "tictactoe" else 0)
        summary = {"quantity": ["<b>score", "nothing"], "seed": config.seed, "value": [score, None]}
        alignment = pd.DataFrame({"point_a": ["=007"], "score": score})
        results = {"complete": True, "code": provenance.code_digest(), "data": self.data}
        results["tables"] = ["summary", "alignment"]
        written = {
            "summary.csv": tables.dumps(pd.DataFrame(summary)),
            "alignment.csv": tables.dumps(alignment),
            "results.json": files.to_json(stored.describe(config) | results),
        }
        ownership.write(workdir, written)
        return 0


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(sweep, "launch", StandIn())
    # Drawing is most of a report's cost, so one test does it for all.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    return sweep.launch


@pytest.fixture
def asked(tmp_path):
    return cli.read_request("tictactoe:smoke", {"data.with_result": None}, str(tmp_path))


def report_rows(workdir):
    rows = re.findall("<tr>(.*)</tr>", (workdir / "report.html").read_text())
    return [re.findall("<td>(.*?)</td>", row) for row in rows]


def test_tuples_and_quoted_text_are_swept_whole():
    points = grid.expand(TemporalConfig(), ["dts=(1,2),[4, 8],3"])
    assert [point.config.dts for point in points] == [(1, 2), (4, 8), (3,)]
    points = grid.expand(CompareConfig(b="b"), ['a=x(1.npy,"y,z.npy"'])
    assert [point.config.a for point in points] == ["x(1.npy", "y,z.npy"]


def test_names_are_safe_distinct_and_stable():
    paths = ["a/b", "a_b", "A_b", "a b", "../..", "é", "$(x)", "x" * 300, "y" + "x" * 300]
    names = [p.name for p in grid.expand(CompareConfig(b="b"), [f"a={','.join(paths)}"])]
    assert len({name.lower() for name in names}) == len(paths)
    assert all(re.fullmatch(r"a=[a-z0-9._+-]{1,110}", name) for name in names)
    for axes in (["seed=1", "probe.c=1e-2"], ["probe.c=0.010", "seed=1"]):
        assert grid.expand(TicTacToeConfig(), axes)[0].name == "probe.c=0.01,seed=1"


@pytest.mark.parametrize(
    "axes, shard, message",
    [
        ([], "0/1", "--sweep is missing"),
        (["seed"], "0/1", "has no values"),
        (["sed=1"], "0/1", "did you mean seed"),
        (["seed=1,x"], "0/1", "whole number"),
        (["probe.c=0.1,1e-1"], "0/1", "repeats a value"),
        (["seed=0", "seed=1"], "0/1", "swept twice"),
        (["data.with_result=true,false"], "0/1", "both swept and set"),
        (["model.width=32,33"], "0/2", "At model.width=33: .* multiple of model.heads"),
        (["seed=0,1", "num_seeds=2"], "0/1", "Seed 1 would run 2 times"),
        (AXES, "2/2", "i from 0 to n - 1"),
        (AXES, "half", "write i/n"),
    ],
)
def test_mistakes_stop_the_sweep_before_any_point(stand_in, asked, axes, shard, message):
    with pytest.raises(UserError, match=message):
        sweep.run(asked, axes, shard)
    assert not stand_in.launched


def test_a_single_runs_workdir_is_refused(stand_in, asked, tmp_path):
    files.write_json(tmp_path / "config.json", stored.describe(asked.config))
    with pytest.raises(UserError, match="holds a single run"):
        sweep.run(asked, AXES)


def test_dry_run_prints_the_shards_commands(stand_in, asked, tmp_path, capsys):
    assert sweep.run(asked, AXES, "1/4", dry=True) == 0
    _, last = capsys.readouterr().out.splitlines()
    assert shlex.split(last) == [
        *(sys.executable, "-m", "prh_jax.main", "--config=tictactoe:smoke"),
        *("--config.data.with_result=true", "--config.seed=2", "--config.model.width=64"),
        f"--workdir={tmp_path}/model.width=64,seed=2",
    ]
    assert not stand_in.launched and not list(tmp_path.iterdir())


def test_tables_are_merged_and_seeds_averaged(asked, tmp_path, monkeypatch, drawing):
    monkeypatch.setattr(sweep, "launch", StandIn())
    assert sweep.run(asked, AXES) == 0
    assert (tmp_path / "figures/sweep_1.png").read_bytes().startswith(b"\x89PNG")
    alignment = tables.read(tmp_path / "alignment.csv")
    assert alignment.iloc[-1].to_dict() == {
        "run": "model.width=64,seed=2",
        "seed": 2,
        "model.width": 64,
        "point_a": "=007",
        "score": 68,
    }
    assert alignment["score"].tolist() == [32, 64, 34, 66, 36, 68]
    summary = tables.read(tmp_path / "summary.csv")
    assert list(summary) == ["run", "config.seed", "model.width", "quantity", "seed", "value"]
    rows = report_rows(tmp_path)
    assert ["&lt;b&gt;score", "32", "34.000", "2.000", "32.000", "36.000", "3"] in rows
    assert ["nothing", "64", "–", "–", "–", "–", "0"] in rows


def test_a_failure_spares_the_rest_and_is_run_again(stand_in, asked, tmp_path):
    stand_in.failing = {"seed=0"}
    assert sweep.run(asked, ["seed=0,1,2,3"], "0/2") == 1
    assert ["seed=1", "1", "unfinished"] in report_rows(tmp_path)
    assert sweep.run(asked, ["seed=0,1,2,3"], "1/2") == 0
    assert ["seed=0", "0", "failed (exit status 3)"] in report_rows(tmp_path)
    stand_in.failing = set()
    assert sweep.run(asked, ["seed=0,1,2,3"]) == 0
    assert stand_in.launched == ["seed=0", "seed=2", "seed=1", "seed=3", "seed=0"]
    assert set(tables.read(tmp_path / "runs.csv")["status"]) == {"finished"}


def test_results_of_other_settings_are_not_merged(stand_in, asked, tmp_path):
    sweep.run(asked, ["seed=0"])
    stand_in.failing = {"seed=0"}
    changed = cli.read_request("tictactoe:smoke", {"train.steps": "7"}, str(tmp_path))
    assert sweep.run(changed, ["seed=0"]) == 1
    assert [path.name for path in tmp_path.glob("*.csv")] == ["runs.csv"]


READING_FILES = [("compare", {"a": "a.npy", "b": "b.npy"}), ("video:smoke", {"data.path": "clips"})]


@pytest.mark.parametrize("spec, flags", READING_FILES)
def test_a_point_that_fails_when_scored_again_has_no_score(stand_in, tmp_path, spec, flags):
    asked = cli.read_request(spec, flags, str(tmp_path))
    assert sweep.run(asked, ["seed=0,1"]) == 0
    stand_in.failing = {"seed=0"}
    assert sweep.run(asked, ["seed=0,1"]) == 1
    statuses = tables.read(tmp_path / "runs.csv")["status"].tolist()
    assert statuses == ["failed (exit status 3)", "finished"]
    assert tables.read(tmp_path / "alignment.csv")["seed"].tolist() == [1]
    assert not files.read_json(tmp_path / "seed=0/results.json")["complete"]
    assert tables.read(tmp_path / "earlier/1/alignment.csv")["seed"].tolist() == [0, 1]


def test_more_points_leave_no_earlier_copy(stand_in, asked, tmp_path):
    for axis in ("seed=0", "seed=0,1", "seed=0,1"):
        sweep.run(asked, [axis])
    assert not (tmp_path / "earlier").exists()


def test_other_training_settings_are_refused_before_anything_changes(stand_in, asked, tmp_path):
    sweep.run(asked, ["seed=0"])
    ownership.write(tmp_path / "seed=0", {"checkpoints/text-seed0/model.json": "{}"})
    (tmp_path / "seed=0/checkpoints/text-seed0/40").mkdir()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    longer = cli.read_request(asked.spec, asked.overrides | {"train.steps": "60"}, asked.workdir)
    with pytest.raises(UserError, match=r"train.steps \(was 40, now 60\)"):
        sweep.run(longer, ["seed=0"])
    assert {path: path.read_bytes() for path in before} == before


def test_a_second_sweep_does_not_fail_a_busy_point(stand_in, asked, tmp_path, monkeypatch):
    def launch(arguments):
        monkeypatch.setattr(sweep, "launch", lambda _: 2)
        assert sweep.run(asked, ["seed=0"]) == 1
        return stand_in(arguments)

    monkeypatch.setattr(sweep, "launch", launch)
    assert sweep.run(asked, ["seed=0"]) == 0
    assert tables.read(tmp_path / "runs.csv")["status"].tolist() == ["finished"]


@pytest.mark.parametrize("spec", ["survey:smoke", "trajectory:smoke"])
def test_points_that_write_their_own_example_are_merged(stand_in, tmp_path, spec):
    asked = cli.read_request(spec, {}, str(tmp_path))
    sweep.run(asked, ["analysis.k=5,10"], "0/2")
    stand_in.data = "the same example, at another path"
    assert sweep.run(asked, ["analysis.k=5,10"], "1/2") == 0
    assert len(tables.read(tmp_path / "alignment.csv")) == 2


@pytest.mark.parametrize("spec, flags", READING_FILES)
def test_shards_that_read_different_files_are_not_merged(stand_in, tmp_path, spec, flags):
    asked = cli.read_request(spec, flags, str(tmp_path))
    sweep.run(asked, ["seed=0,1"], "0/2")
    stand_in.data = "replaced"
    with pytest.raises(UserError, match="input files changed between the points seed=0; seed=1"):
        sweep.run(asked, ["seed=0,1"], "1/2")
    assert [path.name for path in tmp_path.glob("*.csv")] == ["runs.csv"]
    assert sweep.run(asked, ["seed=0,1"], "0/2") == 0
    assert tables.read(tmp_path / "alignment.csv")["seed"].tolist() == [0, 1]


def test_points_that_name_different_data_are_merged(stand_in, tmp_path):
    asked = cli.read_request("video:smoke", {"data.path": "clips"}, str(tmp_path))
    sweep.run(asked, ["data.split_seed=0,1"], "0/2")
    stand_in.data = "split otherwise"
    assert sweep.run(asked, ["data.split_seed=0,1"], "1/2") == 0
    assert len(tables.read(tmp_path / "alignment.csv")) == 2


def test_a_users_files_are_neither_replaced_nor_merged(stand_in, asked, tmp_path):
    mine = ["summary.csv", "notes.csv", "figures/fig1.png", "seed=0/notes.csv", "config.json"]
    for name in mine:
        files.write(tmp_path / name, "mine\n1\n")
    with pytest.raises(UserError, match="summary.csv was not written by a run"):
        sweep.run(asked, ["seed=0"])
    assert not stand_in.launched and (tmp_path / "summary.csv").read_text() == "mine\n1\n"
    (tmp_path / "summary.csv").unlink()
    assert sweep.run(asked, ["seed=0"]) == 0
    assert {(tmp_path / name).read_text() for name in mine[1:]} == {"mine\n1\n"}


def test_points_of_other_code_or_with_damaged_files_run_again(
    stand_in, asked, tmp_path, monkeypatch
):
    monkeypatch.setattr(stored, "FORMAT_VERSION", 2)
    sweep.run(asked, ["seed=0,1"])
    (tmp_path / "seed=1" / "alignment.csv").write_text("point_a,sc")
    (tmp_path / "sweep.json").write_text('{"stu')
    sweep.run(asked, ["seed=0,1"])
    monkeypatch.setattr(provenance, "code_digest", lambda: "corrected")
    sweep.run(asked, ["seed=0,1"])
    assert stand_in.launched == ["seed=0", "seed=1", "seed=1", "seed=0", "seed=1"]
    assert set(tables.read(tmp_path / "runs.csv")["status"]) == {"finished"}
    monkeypatch.setattr(stored, "FORMAT_VERSION", 1)
    with pytest.raises(UserError, match="format version 2"):
        sweep.run(asked, ["seed=0,1"])


def test_a_slow_merge_does_not_hide_a_later_shard(stand_in, asked, tmp_path, monkeypatch):
    write_merge = sweep._write_merge

    def overtaken(*arguments):
        monkeypatch.setattr(sweep, "_write_merge", write_merge)
        sweep.run(asked, ["seed=0,1"], "1/2")
        write_merge(*arguments)

    monkeypatch.setattr(sweep, "_write_merge", overtaken)
    sweep.run(asked, ["seed=0,1"], "0/2")
    assert tables.read(tmp_path / "alignment.csv")["seed"].tolist() == [0, 1]


def test_sigterm_lets_the_point_save_and_ends_the_sweep(asked, tmp_path, monkeypatch):
    point = f"""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill({os.getpid()}, signal.SIGTERM)
signal.sigwait([signal.SIGTERM])
open({str(tmp_path / "log")!r}, "a").write("saved")
"""
    monkeypatch.setattr(sweep, "PROGRAM", (sys.executable, "-c", point))
    with pytest.raises(Preempted):
        sweep.run(asked, ["seed=0,1"])
    assert (tmp_path / "log").read_text() == "saved"
    assert not (tmp_path / "failures").exists()


def test_ctrl_c_ends_a_point_that_does_not_answer(asked, tmp_path, monkeypatch, capfd):
    point = f"""
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for process in (os.getpid(), {os.getpid()}):  # as a terminal sends it
    os.kill(process, signal.SIGINT)
time.sleep(60)
print("still here")
"""
    monkeypatch.setattr(sweep, "PROGRAM", (sys.executable, "-c", point))
    with pytest.raises(KeyboardInterrupt):
        sweep.run(asked, ["seed=0,1"])
    assert capfd.readouterr() == ("[1/2] seed=0\n", "")
    assert not (tmp_path / "failures").exists()
