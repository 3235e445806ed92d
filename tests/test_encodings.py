"""The ladder of encodings: its rungs, where they are read, the rule, and the tests of use."""

import itertools

import numpy as np
import pandas as pd
import programs
import pytest
import small_task
import study_checks
import undrawn
from etils import epath
from programs import table
from scipy import stats

import prh_jax
from prh_jax import cli
from prh_jax.analysis.alignment import Side
from prh_jax.config import Analysis, EncodingsConfig
from prh_jax.errors import UserError
from prh_jax.studies.encodings import geometry, use
from prh_jax.studies.game_models import data, reading
from prh_jax.studies.game_rules import checks, connect_four, registry, rungs, tictactoe
from prh_jax.studies.game_rules.encoding import Encoding, tokenise
from prh_jax.studies.game_rules.world import World, one_hot
from prh_jax.training import loop

ALL_GAMES = tictactoe.WORLD.all_games()
GAMES = reading.undecided_games(data.split(ALL_GAMES, 0.5, 0)[1], 6)[:400]
CONFIG = EncodingsConfig(metrics=("mutual_knn",), analysis=Analysis(permutations=19))
LADDER = {each.name: each for each in CONFIG.encodings()}


@pytest.mark.parametrize(
    "encoding", [*rungs.of(tictactoe.WORLD), tictactoe.BOARD_SCAN], ids=lambda x: x.name
)
def test_every_rung_writes_each_game_differently(encoding):
    checks.check_encoding(encoding, checks.check_world(encoding.world))
    tokens = np.ascontiguousarray(tokenise(encoding, ALL_GAMES))
    assert len({row.tobytes() for row in tokens}) == 255_168


SMALL = connect_four.SmallConnectFour()


@pytest.mark.parametrize("encoding", rungs.of(SMALL), ids=lambda x: x.name)
def test_another_worlds_rungs_can_be_read_back(encoding):
    assert not checks.check_encoding(encoding, checks.check_world(encoding.world))
    assert registry.is_built_in(registry.find(encoding.world.name, encoding.name))


def test_the_small_board_ends_at_four_in_any_line():
    for won in ("a1 a2 b1 b2 c1 c2 d1", "e1 a1 e2 a2 e3 a3 e4", "b1 c1 c2 d1 e1 d2 d3 e2 e3 a1 e4"):
        games = SMALL.parse([won])
        assert not SMALL.legal_moves(SMALL.states(games)[:, -1], len(won.split())).any()
    games = SMALL.parse(["d1 a1 e1 c1 a2 c2 b1"])  # no line runs on round the edge
    assert SMALL.legal_moves(SMALL.states(games)[:, -1], 7).sum() == 5


def test_the_default_ladder_keeps_what_a_world_has():
    names = [each.name for each in EncodingsConfig(world="connect_four_small").encodings()[2:]]
    assert names == ["ciphered", "chained", "row_column", "text"]
    assert EncodingsConfig(world="connect_four").pairs()[-1] == ("text", "image")
    assert EncodingsConfig(world="connect_four_small").pairs()[-1] == ("one_token", "other_rules")


def test_the_rungs_by_hand():
    def spelt(name):
        game = np.array([[4, 7, 6, 0, 2, -1, -1, -1, -1]])
        return "".join(LADDER[name].vocabulary[i] for i in tokenise(LADDER[name], game)[0])

    assert spelt("one_token") == spelt("one_token_twin") == ";58713...."
    assert spelt("chained") == ";43832...."
    assert spelt("ciphered") == ";eiebb...."
    assert spelt("row_column") == ";2232311113........"


@pytest.mark.parametrize("name", LADDER)
def test_a_network_is_read_just_before_the_tokens_part(name):
    """The oracle tries every move on each game, with whatever moves came after it left out."""
    encoding, games = LADDER[name], GAMES[:20]
    for game, found in zip(games, reading.decision_tokens(encoding, games, 6), strict=True):
        longer = [[*game[:6], cell, -1, -1] for cell in range(9) if cell not in game[:6]]
        tokens = tokenise(encoding, np.array(longer, np.int8))
        assert found + 1 == (tokens != tokens[0]).any(axis=0).argmax()


def test_the_analysed_games_differ_within_the_moves_that_are_read(tmp_path):
    assert len(np.unique(GAMES[:, :6], axis=0)) == 400 and (GAMES[:, 6] >= 0).all()
    with pytest.raises(UserError, match="exceeds the 72 different ways"):
        programs.run("encodings:smoke", tmp_path, move=2)


def planted(fact_a, fact_b, before, after):
    """The verdict on networks that hold these facts, as strongly as given, in noise."""
    rng, rows = np.random.default_rng(0), []
    for seed, (step, strength) in itertools.product(range(3), {0: before, 9: after}.items()):
        signals = (strength * x @ rng.normal(size=(x.shape[1], 32)) for x in (fact_a, fact_b))
        a, b = (Side("m", "", seed, {"top": x + rng.normal(size=x.shape)}) for x in signals)
        rows.append(geometry.best_pair(a, b, GAMES, CONFIG).assign(step=step, readout="decision"))
    return geometry.judge(pd.concat(rows))["verdict"].item()


def test_the_rule_on_planted_features():
    taken = (GAMES[:, :6, None] == np.arange(9)).any(axis=1).astype(float)
    length = one_hot(tictactoe.WORLD.lengths(GAMES), 10)
    assert planted(taken, taken, 0.1, 2) == "converges"
    assert planted(taken, taken, 2, 0.1) == "does not converge"
    assert planted(length, length, 0.1, 5) != "converges"


def test_the_gain_has_students_interval():
    before, after = [0.1, 0.2, 0.1], [0.5, 0.4, 0.4]
    rows = pd.DataFrame({"step": [0] * 3 + [7] * 3, "seed_a": [0, 1, 2] * 2})
    rows = rows.assign(calibrated=before + after, model_a="a", model_b="b", readout="", metric="")
    (found,) = geometry.judge(rows).itertuples()
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert (found.gain_low, found.gain_high) == pytest.approx(expected)


def test_a_linear_image_is_translated_unless_its_rows_are_shuffled():
    rng = np.random.default_rng(0)
    source = rng.normal(size=(400, 3, 6))
    target = source @ rng.normal(size=(6, 5)) + 10 * rng.normal(size=(3, 5))
    np.testing.assert_allclose(use.translate(source, target), target[200:], atol=0.02)
    shuffled = use.translate(source, target, rng)
    assert (shuffled - target[200:]).var() > 0.9 * target.var(axis=0).mean()


@pytest.mark.slow
def test_training_until_done_pauses_the_very_same_run(tmp_path):
    def fit(folder, enough):
        tasks = [small_task.task(seed) for seed in (0, 1)]

        def done(trained):
            return trained.steps >= enough[trained.keys["seed"]]

        return loop.fit_until(done, (10, 30), tasks, small_task.TRAIN, epath.Path(folder))

    assert [x.steps for x in fit(tmp_path / "paused", (10, 30))] == [10, 30]
    resumed, early = fit(tmp_path / "paused", (99, 10))
    assert (resumed.steps, early.steps) == (60, 10)
    whole = small_task.fit(tmp_path / "whole")
    # The two seeds began side by side, in a program that rounds differently from a lone one.
    np.testing.assert_allclose(*(small_task.flat(x.params()) for x in (resumed, whole)), atol=1e-6)


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    with undrawn.rendering():
        return programs.run("encodings:smoke", tmp_path_factory.mktemp("encodings"))


@pytest.mark.slow
def test_the_smoke_run_keeps_the_contract_and_claims_nothing(smoke):
    page = study_checks.check_contract(smoke, ("training", "alignment", "calibration"), ["step"])
    assert "The rule fails its controls" in page
    assert not table(smoke, "competence")["reached"].any()
    assert len(table(smoke, "layers").groupby(["removed", "whitened", "state_a"])) == 16


@pytest.mark.slow
def test_the_largest_gallery_is_the_headlines_own(smoke):
    by_size, whole = table(smoke, "gallery_verdict"), table(smoke, "verdict")
    assert set(by_size["n"]) == {32, 64}
    expected = whole.query("readout == 'decision'")["gain"]
    np.testing.assert_allclose(by_size.query("n == 64")["gain"], expected, atol=1e-6)


class Queue(World):
    name, num_moves, max_length = "ladder_queue", 7, 7

    def start(self):
        return np.zeros(7, int)

    def legal_moves(self, states, turn):
        return states == 0

    def play(self, states, moves, turn):
        states[np.arange(len(states)), moves] = 1
        return states


class Backwards(Encoding):
    name, vocabulary = "backwards", ";.gfedcba"

    def encode(self, games):
        return np.pad(np.where(games < 0, 1, 8 - games), ((0, 0), (1, 0)))

    def decided_at(self, games):
        return 1 + np.arange(7)


@pytest.mark.slow
def test_a_users_world_and_encoding_climb_the_ladder(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_ENCODINGS", dict(registry._ENCODINGS))
    registry.register(Backwards(Queue()))
    flags = {"world": Queue.name, "ladder": "backwards", "move": 4, "data__train_games": 500}
    programs.run("encodings:smoke", tmp_path, **flags, gallery_sizes="")
    compared = set(table(tmp_path, "verdict")["model_b"])
    assert compared == {"one_token_twin", "backwards", "other_rules"}
    assert "ladder_queue" in (tmp_path / "results.json").read_text()
    for name in ("backwards", "other_rules"):
        model = prh_jax.load_model(tmp_path, name, seed=1)
        assert model.activations(["3 1 2"])["embedding"].shape == (1, 8)


@pytest.mark.slow
def test_a_network_stitched_to_itself_plays_as_it_did(smoke):
    model = prh_jax.load_model(smoke, "one_token", seed=0)
    config = cli.read_request("encodings:smoke", {}).config
    held_out = data.dataset_of([LADDER["one_token"]], config.data, 16, 128).held_out
    games = reading.undecided_games(held_out, 6)[64:128]
    logits = np.asarray(
        model.module.apply(model.params, LADDER["one_token"].encode(games)[:, :7])[0]
    )
    odds = np.exp(logits[:, -1]) / np.exp(logits[:, -1]).sum(axis=1, keepdims=True)
    free = (games[:, :6, None] != np.arange(9)).all(axis=1)
    own = table(smoke, "use").query("model == 'one_token' and source == 'trained' and seed == 0")
    np.testing.assert_allclose(own["stitched_legal"], (odds[:, 2:] * free).sum(1).mean(), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ladder": ("one_token",), "pair": ()}, "Every run trains one_token"),
        ({"ladder": ("ciphered",)}, "must name two of ladder"),
        ({"ladder": ("morse",), "pair": ()}, "morse"),
        ({"world": "chess"}, "There is no world 'chess'"),
        ({"move": 8}, "move=8 is past the limit of 7"),
    ],
)
def test_a_ladder_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        EncodingsConfig(**settings).validate()
