import itertools

import numpy as np
import oracles
import pandas as pd
import programs
import pytest
import study_checks
from programs import table

from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Null, Side
from prh_jax.config import Analysis, Config, ConvergenceConfig
from prh_jax.studies.convergence import intervention, positions, report, study
from prh_jax.studies.game_models import data, networks
from prh_jax.studies.game_rules import tictactoe
from prh_jax.studies.game_rules.world import fact_features, one_hot

GAMES = data.split(tictactoe.WORLD.all_games(), 0.1, 0)[1][:400]
FACTS, LENGTHS = fact_features(tictactoe.WORLD, GAMES), tictactoe.WORLD.lengths(GAMES)
CONFIG = ConvergenceConfig(metrics=("mutual_knn", "cka"), analysis=Analysis(permutations=19))


def planted(strength, fact):
    """The verdicts on features that hold a fact as strongly as `strength(width, trained)` says."""
    rng, rows = np.random.default_rng(0), []
    for width, seed, step in itertools.product((16, 32, 64), range(3), (0, 100)):

        def side(model, seed=seed, scale=strength(width, step > 0), step=step):  # noqa: B008
            signal = scale * FACTS[fact] @ rng.normal(size=(FACTS[fact].shape[1], 64))
            layers = {"embedding": 0, "layer1_post_mlp": signal}
            noisy = {point: x + rng.normal(size=(400, 64)) for point, x in layers.items()}
            return Side(model, "trained" if step else "untrained", seed, noisy)

        found = study.measure(side("text"), side("image"), LENGTHS, CONFIG)
        rows.append(found.assign(width=width, step=step, readout="mean"))
    return set(study.conclude(pd.concat(rows))["verdict"]["verdict"])


def test_features_built_to_converge_do():
    assert planted(lambda width, trained: trained * width / 100, "final_board") == {"converges"}


@pytest.mark.slow
def test_features_that_training_drives_apart_do_not():
    found = planted(lambda width, trained: width / (400 if trained else 50), "final_board")
    assert found == {"does not converge"}


@pytest.mark.slow
def test_features_that_part_with_width_do_not():
    found = planted(lambda width, trained: trained * 12 / width, "final_board")
    assert found == {"does not converge"}


@pytest.mark.slow
def test_sharing_only_the_length_of_the_game_is_no_convergence():
    assert "converges" not in planted(lambda width, trained: trained * width / 20, "length")


def judged(scores):
    rows = pd.DataFrame(
        itertools.product((0, 9), (8, 32), range(3)), columns=["step", "width", "seed_a"]
    )
    return study.judge(rows.assign(calibrated=scores, pair="", readout="", metric="")).iloc[0]


def test_the_rule_by_hand():
    found = judged([0.1] * 6 + [0.2] * 3 + [0.3, 0.4, 0.5])
    margin = 4.302653 * 0.1 / 3**0.5
    assert [found["gain"], found["gain_low"]] == pytest.approx([0.3, 0.3 - margin])
    assert [found["trend"], found["trend_low"]] == pytest.approx([0.1, 0.1 - margin / 2])
    assert found["verdict"] == "inconclusive"


def test_scores_that_never_pass_their_threshold_are_inconclusive():
    assert judged(0.0)["verdict"] == "inconclusive"


def test_the_pair_is_chosen_on_rows_that_do_not_score_it():
    (a, b), (c, _) = oracles.related(0, 400), oracles.related(1, 400)
    first = np.arange(400)[:, None] < 200
    layers = {"late": np.where(first, c, a), "early": np.where(first, a, c)}
    sides = Side("a", "trained", 0, layers), Side("b", "trained", 0, {"only": b})
    row = alignment.headline(*sides, "cka", Null(), CONFIG, interval=False).row
    assert row["point_a"] == "early"
    assert row["score"] == pytest.approx(oracles.cka(c[200:], b[200:]), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("clip", [1, 10])
def test_intervals_are_as_wide_as_fresh_samples_vary(clip):
    rng, (mix_a, mix_b) = np.random.default_rng(0), np.random.default_rng(1).normal(size=(2, 4, 12))
    null = Null(blocks=np.arange(400) // clip) if clip > 1 else Null()
    config, rows = Config(analysis=Analysis(permutations=19, subsamples=12)), []
    for _ in range(40):
        z, *own = rng.normal(size=(3, 400 // clip, 4)).repeat(clip, axis=1)
        a, b = (
            Side("x", "trained", 0, {"p": (z + x) @ m})
            for x, m in zip(own, (mix_a, mix_b), strict=True)
        )
        rows.append(alignment.calibrated(a, b, "cka", null, config).row)
    found = pd.DataFrame(rows)
    assert found["score"].between(found["low"], found["high"]).all()
    covered = (
        (found["low"] < found["score"].mean()) & (found["score"].mean() < found["high"])
    ).mean()
    assert covered >= 0.85
    assert (found["high"] - found["low"]).mean() / 2 < 3.5 * found["score"].std()


def test_the_current_board_in_both_labellings():
    games = tictactoe.WORLD.parse(["X11 O22 X33 O13"] * 2)
    targets = positions.board_targets(
        tictactoe.WORLD, games, np.array([3, 2]), np.random.default_rng(0)
    )
    assert targets["x_o_empty"].tolist() == [
        [0, 2, 2, 2, 1, 2, 2, 2, 0],
        [0, 2, 2, 2, 1, 2, 2, 2, 2],
    ]
    assert targets["mine_theirs_empty"].tolist() == [
        [0, 2, 2, 2, 1, 2, 2, 2, 0],
        [1, 2, 2, 2, 0, 2, 2, 2, 2],
    ]


def test_a_push_along_the_probe_moves_a_planted_player():
    asked = intervention.Questions.of(GAMES, np.random.default_rng(0))
    rows, axes = np.arange(400), np.linalg.qr(np.random.default_rng(0).normal(size=(64, 9)))[0].T
    spelled = [text.split()[-1] for text in tictactoe.TEXT.spell(asked.tokens)]
    assert [3 * int(move[1]) + int(move[2]) - 4 for move in spelled] == asked.cell.tolist()
    directions, _ = intervention.probe_directions((asked.taken @ axes).astype("f4"), asked.taken, 1)
    assert (np.sum(directions * axes, axis=1) > 0.99).all()

    class LogitsArePushes:
        def apply(self, params, tokens, push):
            return push["here"], {}

    wanted = asked.tokens[rows[:, None], asked.places + 1]
    push = np.log(9) * one_hot(wanted, 10).reshape(400, 2, 10)
    found = intervention.move_probability(
        LogitsArePushes(), None, asked.tokens, asked.places, {"here": push}
    )
    np.testing.assert_allclose(found, 0.5 * 0.5, atol=1e-3)


@pytest.mark.slow
def test_the_smoke_study(tmp_path, drawing):
    workdir = programs.run("convergence:smoke", tmp_path)
    study_checks.check_contract(workdir, study_checks.CONTRACT, ["width", "step", "pair"])
    rows = table(workdir, "calibration").query("pair == 'best'")
    assert len(rows.query("model_a != model_b")) == 2 * 2 * 2
    ceiling = rows.query("model_a == model_b")
    assert len(ceiling) == 2 * 2 and (ceiling["seed_a"] != ceiling["seed_b"]).all()
    pushes = table(workdir, "interventions")
    assert (pushes["after"] != pushes["before"]).all()

    probes = table(workdir, "probes")
    lines = report._boards(probes).figure.axes[0].lines
    drawn = {line.get_label(): line.get_ydata()[0] for line in lines}
    rates = probes.groupby("target")["majority"].mean()
    assert drawn["shuffled, majority"] == pytest.approx(rates["shuffled"])
    assert drawn["x/o/empty, majority"] == pytest.approx(rates["x_o_empty"])
    assert rates["shuffled"] < rates["x_o_empty"]


def test_checkpoints_are_log_spaced_from_step_zero():
    assert networks.checkpoint_steps(5000, 4) == [0, 50, 500, 5000]
