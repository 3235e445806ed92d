"""What earlier releases stored reaches the rest of the package in today's format."""

import tarfile

import numpy as np
import programs
import pytest
from etils import epath

from prh_jax import array_bytes
from prh_jax.reporting.findings import Findings
from prh_jax.studies.game_models import stored_world
from prh_jax.workdir import files, migrations

FIRST, SECOND = "67ed751", "b4d8b5a"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in (FIRST, SECOND):
        with tarfile.open(programs.TESTS / "released" / release / "stored.tar.xz") as archive:
            wanted = (x for x in archive if not {"checkpoints", "data"} & set(x.name.split("/")))
            archive.extractall(folder / release, wanted, filter="data")
    return epath.Path(folder)


@pytest.mark.parametrize("name", ["tictactoe", "convergence", "moving_mnist", "compare"])
def test_the_first_releases_results_gain_what_the_second_stored(stored, name):
    first, second = (Findings.read(stored / release / name) for release in (FIRST, SECOND))
    assert set(first.results) == set(second.results)
    assert first.results.get("world") == second.results.get("world")
    assert all(first.config.get(x) == second.config.get(x) for x in ("reference", "objective"))


def test_results_that_lack_nothing_are_left_as_they_are(stored):
    for file in stored.glob(f"{SECOND}/*/results.json"):
        upgraded, results = (
            migrations.upgrade_results(files.read_json(file)),
            files.read_json(file),
        )
        if results["study"] == "encodings":  # which had only this world, and did not store it
            assert upgraded.pop("world")["title"] == "Tic-Tac-Toe"
        assert upgraded == results


def test_spelled_games_become_the_pictures_that_the_second_release_drew(stored):
    first, second = (Findings.read(stored / release / "tictactoe") for release in (FIRST, SECOND))
    found, expected = map(stored_world.pictures, (first, second))
    assert list(found) == list(expected)
    np.testing.assert_array_equal([*found.values()], [*expected.values()])
    assert "pictures.csv" not in first.provenance().text[1]


def test_a_game_card_that_names_no_world_is_of_tic_tac_toe():
    card = migrations.upgrade_game_card({"keys": {"model": "image", "seed": 0}})
    assert (card["world"], card["encoding"]) == ("tictactoe", "image")
    named = card | {"world": "mine", "encoding": "words", "training_digest": "0123"}
    assert migrations.upgrade_game_card(named) == named


def test_the_digest_of_arrays_is_the_one_that_workdirs_hold():
    strided = np.arange(12, dtype=np.int16).reshape(3, 4).T[::2]
    assert array_bytes.digest(strided, "clips", [True, False], [], 2) == "12e4fd812589e520"
