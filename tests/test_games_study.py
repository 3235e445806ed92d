import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pandas as pd
import programs
import pytest
import study_checks
from etils import epath
from programs import table

import prh_jax
from prh_jax import cli, metrics
from prh_jax.analysis import probing
from prh_jax.errors import UserError
from prh_jax.reporting.findings import Findings
from prh_jax.studies import runs
from prh_jax.studies.game_models import data, networks
from prh_jax.studies.game_rules import tictactoe
from prh_jax.studies.games import report as games_report
from prh_jax.training import loop
from prh_jax.workdir import locking

SMOKE = "tictactoe:smoke"


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("tictactoe")
    out, _ = programs.finish(programs.start(f"--config={SMOKE}", f"--workdir={workdir}"))
    assert "text held-out loss" in out
    return workdir


@pytest.fixture
def copy(smoke, tmp_path):
    return shutil.copytree(smoke, tmp_path / "copy")


@pytest.mark.slow
def test_the_output_keeps_the_contract(smoke):
    study_checks.check_contract(smoke, study_checks.CONTRACT)
    assert len(table(smoke, "probes")) == 2 * 2 * 17 * 9
    assert len(table(smoke, "alignment")) == 2 * 4 * 17 * 17
    rows = table(smoke, "calibration").query("metric == 'cka' and null == 'length'")
    assert rows["model_a"].tolist() == ["text", "text", "text_tokens"]
    trained, untrained, _ = rows["score"] - rows["chance"]
    assert rows["gain"].iloc[0] == pytest.approx(trained - untrained)


def test_the_headline_figure_shows_only_what_is_beyond_game_length():
    rows = pd.DataFrame(
        [
            ("rows", "trained", 0.99, 0.01),
            ("rows", "untrained", 0.99, 0.01),
            ("length", "trained", 0.7, 0.4),
            ("length", "untrained", 0.99, 0.99),
        ],
        columns=["null", "state_a", "score", "chance"],
    ).assign(metric="cka", point_a="embedding", seed_a=0)
    rows = rows.assign(low=rows["score"] - 0.01, high=rows["score"] + 0.01)
    found = Findings(None, "tictactoe", {"metrics": ["cka"]}, {}, {"calibration": rows})
    by_readout = games_report._by_readout(rows.assign(readout="mean"))
    (axes,) = games_report._headline(found, by_readout, "text and image").figure.axes
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([0.3, 0])
    assert axes.collections[0].get_segments()[0][:, 1] == pytest.approx([0.29, 0.31])


@pytest.mark.parametrize(
    ("gains", "answer"),
    [
        ((0.2, 0.2), "brings them closer."),
        ((-0.2, 0.2), "brings them closer by some measures only."),
        ((-0.2, 0.0), "does not bring them clearly closer."),
    ],
)
def test_the_report_opens_with_the_answer_in_three_sentences(gains, answer):
    def scores(gain):
        rows = pd.DataFrame({"state_a": ["trained", "untrained"], "score": [0.5 + gain, 0.5]})
        rows = rows.assign(gain=gain, gain_low=gain - 0.1, gain_high=gain + 0.1, chance=0.1)
        return rows.assign(metric="cka", point_a="embedding", seed_a=0, low=0.0, high=1.0)

    competence = pd.DataFrame({"model": ["text", "image"], "legal_share": [0.99, 0.95]})
    found = Findings(None, "tictactoe", {"move": 6}, {}, {"competence": competence})
    by_readout = dict(zip(("mean", "decision"), map(scores, gains), strict=True))
    lead = games_report._lead(found, "text and image", "Tic-Tac-Toe", by_readout)
    first, mean, decision = re.split(r"(?<=\.) ", lead)
    assert "play 99% and 95%" in first and first.endswith(answer)
    assert mean.startswith("Averaged over") and f"from 0.40 to {0.4 + gains[0]:.2f}" in mean
    assert "decides move 7" in decision and f"to {0.4 + gains[1]:.2f}" in decision


@pytest.mark.slow
def test_a_loaded_model_gives_the_activations_that_were_compared(smoke):
    games = data.split(tictactoe.WORLD.all_games(), 0.1, 0)[1][:256]
    texts = tictactoe.TEXT.spell(tictactoe.TEXT.encode(games))
    for state, step in (("trained", None), ("untrained", 0)):
        a, b = (
            prh_jax.load_model(smoke, m, step=step).activations(texts) for m in ("text", "image")
        )
        row = table(smoke, "alignment").query(
            "metric == 'cka' and point_a == 'final_ln' and point_b == 'lm_head' and "
            f"state_a == '{state}'"
        )
        assert metrics.cka(a["final_ln"], b["lm_head"]) == pytest.approx(
            row["score"].item(), abs=1e-4
        )
    with pytest.raises(UserError, match="0 models .* image-seed0, text-seed0"):
        prh_jax.load_model(smoke, "text", seed=1)


@pytest.mark.slow
def test_a_rerun_repeats_nothing(smoke, copy, monkeypatch):
    monkeypatch.setattr(loop, "advance", None)
    monkeypatch.setattr(networks.Network, "read", None)
    monkeypatch.setattr("prh_jax.reporting.drawing.draw", lambda path, build: "")
    (copy / "probes.csv").unlink()
    programs.run(SMOKE, copy)
    for name in study_checks.CONTRACT:
        assert table(copy, name).equals(table(smoke, name))


@pytest.mark.slow
def test_new_analysis_settings_reuse_the_models(copy, monkeypatch):
    monkeypatch.setattr(loop, "advance", None)
    monkeypatch.setattr("prh_jax.reporting.drawing.draw", lambda path, build: "")
    folds = []
    probe = probing.probe_points

    def spy(side, labels, groups, *rest):
        folds.append((labels, groups))
        return probe(side.only("final_ln"), labels, groups, *rest)

    monkeypatch.setattr(probing, "probe_points", spy)
    programs.run(SMOKE, copy, metrics="cka", readouts="last", probe__folds="grouped")
    assert set(table(copy, "alignment")[["metric", "readout"]].to_numpy().ravel()) == {
        "cka",
        "last",
    }
    boards, groups = folds[0]
    np.testing.assert_array_equal(
        groups[:, None] == groups, (boards[:, None] == boards).all(axis=2)
    )


@pytest.mark.slow
def test_other_training_settings_are_refused_by_name(smoke, copy):
    with pytest.raises(UserError, match=r"train.steps \(was 40, now 50\), model.width \(was 16"):
        programs.run(SMOKE, copy, model__width=32, train__steps=50)
    with pytest.raises(UserError, match="holds a tictactoe run"):
        programs.run("moving_mnist:smoke", copy)
    for name in ("config.json", "results.json"):
        assert (copy / name).read_text() == (smoke / name).read_text()


@pytest.mark.slow
def test_a_newer_format_is_refused(copy):
    (copy / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        programs.run(SMOKE, copy)


@pytest.mark.slow
def test_a_workdir_in_use_gets_one_line(copy):
    with locking.hold(epath.Path(copy)):
        _, err = programs.finish(programs.start(f"--config={SMOKE}", f"--workdir={copy}"), 2)
    assert err.count("\n") == 1 and "Another run is using" in err


def test_a_lease_is_refused_while_renewed_and_taken_once_stale(tmp_path):
    folder = epath.Path(tmp_path)
    with locking.lease(folder, 0.1), pytest.raises(UserError, match="Another run"):
        locking.lease(folder, 1).__enter__()
    (folder / ".lease").write_text("left by a killed run")
    with locking.lease(folder, 0.1):
        assert (folder / ".lease").read_text().isdigit()


@pytest.mark.slow
def test_mistakes_are_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to"):
        programs.run(SMOKE, tmp_path / "file" / "run")
    with pytest.raises(UserError, match="RSA is quadratic"):
        programs.run(SMOKE, tmp_path, metrics="rsa", num_games=20_000)
    _, err = programs.finish(
        programs.start(f"--config={SMOKE}", f"--workdir={tmp_path}", devices=3), 2
    )
    assert "batch_size=16 does not divide between 3 devices" in err
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_the_paper_variant_builds_and_takes_a_step(tmp_path, monkeypatch):
    config = cli.read_request("tictactoe:paper", {}).config
    train = config.train
    assert (train.batch_size, train.steps, train.warmup_fraction * train.steps) == (
        2048,
        10_000,
        2000,
    )
    config.train = dataclasses.replace(train, steps=1, batch_size=8)
    monkeypatch.setattr(data, "LOSS_GAMES", 8)
    with runs.open_run(config, tmp_path) as run:
        _, (text, _) = next(networks.pairs(run, config, data.load(config), at_once=1))
    trained = text.trained
    blocks = 2 * (12 * 256**2 + 2 * 256)
    assert (
        sum(x.size for x in jax.tree.leaves(trained.params())) == blocks + (10 + 37 + 1 + 10) * 256
    )
    assert trained.history["eval_loss"][1] < trained.history["eval_loss"][0]


@pytest.mark.slow
def test_two_processes_give_the_one_process_result(smoke, tmp_path):
    flags = (f"--config={SMOKE}", "--config.metrics=mutual_knn,cka")
    study_checks.check_two_processes(smoke, tmp_path, *flags)
    accuracy = [
        table(x, "probes").groupby(["model", "state"])["accuracy"].mean() for x in (smoke, tmp_path)
    ]
    np.testing.assert_allclose(*accuracy, atol=0.001)
