"""A researcher's own world and encodings: the code in docs/extending.md, and mistakes in it."""

import json
import math
import re
import runpy
import shutil

import numpy as np
import programs
import pytest
import study_checks
from programs import table

import prh_jax
from prh_jax import cli, report
from prh_jax.analysis import probing
from prh_jax.analysis.alignment import Side
from prh_jax.errors import UserError
from prh_jax.games import Encoding, World
from prh_jax.studies.game_models import data
from prh_jax.studies.game_rules import checks, registry
from prh_jax.training import loop

PAGE = (programs.TESTS.parent / "docs" / "extending.md").read_text()
SECTION = re.search(r"\n## A world .*?\n## ", PAGE, re.DOTALL)[0]
SNAKE, LOADING, FILM = re.findall(r"```python\n(.*?)```", SECTION, re.DOTALL)
EXAMPLE = programs.TESTS.parent / "examples" / "own_encoding.py"
QUICK = {"train.steps": 300, "num_games": 64, "analysis.permutations": 19, "data.train_games": 2000}


@pytest.fixture(autouse=True)
def forget_own_worlds(monkeypatch):
    monkeypatch.setattr(registry, "_ENCODINGS", dict(registry._ENCODINGS))


@pytest.fixture(scope="module")
def snake(tmp_path_factory):
    """A folder with the page's file, and with its run in runs/snake."""
    folder = tmp_path_factory.mktemp("page")
    flags = [f"--config.{name}={value}" for name, value in QUICK.items()]
    flags += [f"--config={edited(folder)}", f"--workdir={folder}/runs/snake"]
    assert "compass probability of a legal move" in programs.finish(programs.start(*flags))[0]
    return folder


def edited(folder, old="", new=""):
    assert old in SNAKE
    (folder / "snake.py").write_text(SNAKE.replace(old, new, 1))
    return str(folder / "snake.py")


def with_method(code):
    """The edit that adds a method to the world."""
    return "    def start(", f"    {code}\n\n    def start("


@pytest.mark.slow
def test_the_pages_world_gets_the_whole_study(snake):
    workdir = snake / "runs/snake"
    assert "Snake: do cells and compass" in study_checks.check_contract(
        workdir, study_checks.CONTRACT
    )
    assert table(workdir, "probes")["cell"].nunique() == 25
    legal = table(workdir, "legal_moves").set_index(["state", "model"])["legal_probability"]
    assert (legal["trained"] > legal["untrained"] + 0.2).all()
    optimum = json.loads((workdir / "results.json").read_text())["optimum"]
    assert (table(workdir, "competence")["eval_loss"] > optimum).all()


@pytest.mark.slow
def test_the_page_loads_a_model_and_prints_what_it_says(snake, monkeypatch, capsys):
    monkeypatch.chdir(snake)
    exec(LOADING, {})
    assert f"{LOADING}```\n\n```\n{capsys.readouterr().out}```" in PAGE


@pytest.mark.slow
def test_load_model_refuses_a_world_or_an_encoding_that_it_cannot_find(snake, tmp_path):
    workdir = snake / "runs/snake"
    card = json.loads((workdir / "checkpoints/compass-seed0/model.json").read_text())
    assert (card["world"], card["encoding"]) == ("snake", "compass")
    with pytest.raises(UserError, match="no world 'snake'.* import the config file"):
        prh_jax.load_model(workdir, "compass")
    runpy.run_path(edited(tmp_path, ", Compass(Snake())", ""))
    with pytest.raises(UserError, match="snake has no encoding 'compass', only cells"):
        prh_jax.load_model(workdir, "compass")
    runpy.run_path(edited(tmp_path, "[1, 2, 3, 4, 5]", "[1, 5, 4, 3, 2]"))
    with pytest.raises(UserError, match="gives other tokens than when this model was trained"):
        prh_jax.load_model(workdir, "compass")


@pytest.mark.slow
def test_the_report_is_redrawn_without_the_worlds_code(snake, tmp_path):
    workdir = shutil.copytree(snake / "runs/snake", tmp_path / "run")
    (workdir / "report.html").unlink()
    report.draw(workdir)
    assert "Snake" in (workdir / "report.html").read_text()


@pytest.mark.slow
def test_an_edit_keeps_the_models_only_if_their_tokens_stay(snake, tmp_path, monkeypatch):
    workdir = shutil.copytree(snake / "runs/snake", tmp_path / "run")
    monkeypatch.setattr(loop, "advance", None)
    with pytest.raises(UserError, match="was trained on other tokens"):
        programs.run(edited(tmp_path, "2 + moves", "26 - moves"), workdir, **QUICK)
    facts = "def facts(self, games): return {'first': games[:, 0], 'fixed': games[:, 0] * 0}"
    programs.run(edited(tmp_path, *with_method(facts)), workdir, **QUICK)
    scores = table(workdir, "facts").groupby("point_b")["score"].max()
    # CKA with a constant is undefined, as it is for the length where every game has the same.
    assert list(scores.index) == ["first", "fixed"]
    assert scores["first"] > 0 and np.isnan(scores["fixed"])


class Nim(World):
    name, num_moves, max_length = "nim", 3, 12

    def start(self):
        return np.array([12, 0])

    def legal_moves(self, states, turn):
        return states[:, :1] > np.arange(3)

    def play(self, states, moves, turn):
        states[:, 0] -= moves + 1
        return states


class Taken(Encoding):
    name, vocabulary = "taken", ";.123"

    def encode(self, games):
        return np.pad(games + 2, ((0, 0), (1, 0)))

    def decided_at(self, games):
        return 1 + np.arange(12)


class Copy(Taken):
    name = "copy"


@pytest.mark.slow
def test_a_final_board_that_never_varies_gets_no_probe_score(tmp_path, capsys):
    registry.register(Taken(Nim()), Copy(Nim()))
    flags = {"world": "nim", "encodings": "taken,copy", "metrics": "cka", "num_games": 64}
    programs.run("connect_four:smoke", tmp_path, probe__folds="plain,grouped", **flags)
    assert "best probe" not in capsys.readouterr().out
    assert table(tmp_path, "probes")["accuracy"].isna().all()
    assert "nothing to probe" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "stages").exists()


def test_a_constant_target_is_left_out_of_a_probe():
    x = np.random.default_rng(0).normal(size=(60, 4))
    side, signs = Side("model", "trained", 0, {"point": x}), np.sign(x[:, 0])
    x[:, 0] = signs
    with pytest.warns(RuntimeWarning, match="1 of 2 probe targets have the same value"):
        classes = probing.probe_points(side, np.c_[np.full(60, 2), signs > 0], None, 2, 1.0)
    with pytest.warns(RuntimeWarning, match="1 of 2 probe targets have the same value"):
        quantities = probing.probe_quantities(side, np.c_[np.full(60, 0.1), signs], None, 2)
    np.testing.assert_array_equal(classes["accuracy"], [np.nan, 1])
    np.testing.assert_allclose(quantities["r2"], [np.nan, 1], atol=1e-3)


def test_the_pages_film_and_the_least_loss(tmp_path):
    (tmp_path / "film.py").write_text(f"{SNAKE}\n{FILM}")
    flags = {"encodings": "cells,film", "data.train_games": "100"}
    dataset = data.load(cli.read_request(str(tmp_path / "film.py"), flags).config)
    world, film = dataset.world, dataset.encodings[1]
    assert not dataset.notes
    assert film.spell(film.encode(world.parse(["13"])))[0] == f";{'.' * 12}o@".ljust(301, ".")
    # Along the edge and round: the free neighbours before each of the twelve steps.
    game = world.parse(["13 14 19 24 23 22 21 20 15 10 5 0"])
    choices = [4, 3, 2, 2, 1, 2, 2, 2, 1, 2, 2, 2]
    assert world.least_loss(game) == pytest.approx(math.log(math.prod(choices)))


def test_an_encoding_that_loses_moves_gets_a_note(tmp_path):
    names = runpy.run_path(edited(tmp_path, "2 + moves", "2 + moves % 2"))
    world = names["Snake"]()
    (note,) = checks.check_encoding(names["Cells"](world), checks.check_world(world))
    assert "cannot be read back" in note


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("] & (cells == EMPTY)", "] * (cells == EMPTY) * 1", r"legal_moves returned int64 of"),
        ("(cells == EMPTY)", "(cells == 7)", "allows no first move"),
        ("        return states\n", "", "Snake.play returned None"),
        ("ROW[moves]", "moves", r"Snake.play raised IndexError at \S+snake.py:30: index"),
        ("def play(", "def move(", "abstract.* play"),
        ("(5, 5), EMPTY", "(5, 5), 0.0", "Snake.start returned float64"),
        ("= 0, 1, 2", "= 0, -1, 2", "holds integers from -1 to 2"),
        ('"snake", "Snake"', '"My snake", "Snake"', "Snake.name is 'My snake'"),
        ('"snake", "Snake"', '"tictactoe", "Snake"', "tictactoe is a built-in world"),
        ('world="snake"', 'world="snakes"', "no world 'snakes'"),
        ("Cells(Snake())", "Cells", "encodings that were made with their world"),
        ("2 + moves, 1", "2 + moves, -1", "returned the token -1"),
        ('";.NESW"', '";.NES"', "returned the token 5, but its vocabulary has 5"),
        ("np.pad(tokens, ((0, 0), (1, 0)))", "tokens", "the same start token"),
        ("1 + np.arange(12)", "np.arange(12)", "puts move 1 at position 0"),
        ("1 + np.arange(12)", "1 + np.arange(11)", r"decided_at returned int64 of shape \(11,\)"),
        ("step = np.diff", "step = np.dif", r"Compass.encode raised AttributeError at \S+:55"),
        ("num_games=500", "num_games=20_000", r"exceeds the \d+ different held-out games"),
        (*with_method("def facts(self, games): return {'x': [1]}"), "'x' from Snake.facts"),
        (*with_method("def board_labels(self, x, played): return x"), "must return a dict"),
        (
            *with_method("def sample(self, n, rng): return super().sample(n, rng)"),
            "write least_loss",
        ),
        (
            *with_method("def sample(self, n, rng): return np.zeros((n, 12), int)"),
            "move 1 is illegal",
        ),
        (
            *with_method(
                "def sample(self, n, rng): return super().sample(n, np.random.default_rng())"
            ),
            "other games from the same seed",
        ),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_workdir(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setattr(data, "_PATIENCE", 1)  # to give up sooner on games that do not exist
    with pytest.raises(UserError, match=message) as error:
        programs.run(edited(tmp_path, old, new), tmp_path / "run")
    assert "\n" not in str(error.value) and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_convergence_study_takes_any_world(tmp_path):
    runpy.run_path(edited(tmp_path))
    workdir = programs.run(
        "convergence:smoke",
        tmp_path / "run",
        world="snake",
        encodings="cells,compass",
        data__train_games=500,
    )
    page = study_checks.check_contract(workdir, study_checks.CONTRACT, ["width", "step", "pair"])
    assert "Snake" in page and set(table(workdir, "probes")["target"]) == {"board", "shuffled"}
    assert len(table(workdir, "verdict")) and not (workdir / "interventions.csv").exists()


@pytest.mark.slow
def test_the_example_is_short_and_gets_the_whole_study(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    workdir = programs.run(f"{EXAMPLE}:smoke", tmp_path)
    assert "text and numbers" in study_checks.check_contract(workdir, study_checks.CONTRACT)
    numbers = prh_jax.load_model(workdir, "numbers").encoding
    games = numbers.world.all_games()[::1009]
    tokens, won = numbers.encode(games), numbers.world.facts(games)["outcome"] == 0
    # The first player has a line exactly when three of their numbers sum to 15.
    for row, has_line in zip(tokens[:, 1::2], won, strict=True):
        own = row[row < 10]
        sums = own[:, None, None] + own[:, None] + own
        different = (own[:, None, None] < own[:, None]) & (own[:, None] < own)
        assert np.any((sums == 15) & different) == has_line
