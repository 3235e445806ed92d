import jax
import numpy as np
import pytest

from prh_jax.errors import UserError
from prh_jax.models.transformer import Transformer
from prh_jax.studies.game_models import data
from prh_jax.studies.game_rules import tictactoe
from prh_jax.studies.game_rules.encoding import is_game
from prh_jax.studies.game_rules.tictactoe import WORLD
from prh_jax.studies.game_rules.world import board_ids
from prh_jax.trained import TrainedModel

WITH_RESULT = tictactoe.Text(WORLD, with_result=True)
# X wins down the right column.
TEXT = "X13 O22 X33 O21 X23"
DRAWN = "X11 O22 X33 O12 X32 O31 X13 O23 X21"
PICTURE = """
    ggb ggb ggb
    ggg gng gng
    ggg ggg ggb

    ggb ggb ggg
    nng nnb ggg
    ggb ggb ggg

    ggg ggg ggg
    ggg ggg ggg
    ggg ggg ggg
"""
IDS = {
    "text": {";": 0, " ": 1, "0": 2, "1": 3, "2": 4, "3": 5, "X": 6, "O": 7, "/": 8, "-": 9},
    "image": {"b": 0, "n": 1, "g": 2, ";": 3},
}


def ids(text, modality):
    return [IDS[modality][character] for character in text]


@pytest.mark.slow
def test_the_counts_of_games_and_positions():
    games = WORLD.all_games()
    assert len(np.unique(games.view("S9"))) == 255_168
    assert np.bincount(tictactoe.outcomes(games)).tolist() == [131_184, 77_904, 46_080]
    by_length = np.bincount(WORLD.lengths(games))[5:]
    assert by_length.tolist() == [1_440, 5_328, 47_952, 72_576, 127_872]
    boards = board_ids(WORLD.states(games).reshape(-1, 9)).reshape(-1, 9)
    assert len(np.unique(boards)) + 1 == 5_478  # and the empty board
    assert len(np.unique(boards[:, -1])) == 958
    assert WORLD.least_loss(games[:10]) == pytest.approx(12.4497, abs=5e-5)


def test_both_encodings_of_a_written_out_game():
    game = WORLD.parse([TEXT])
    assert tictactoe.TEXT.encode(game)[0].tolist() == ids(f";{TEXT}".ljust(37), "text")
    assert tictactoe.IMAGE.encode(game)[0].tolist() == ids(";" + "".join(PICTURE.split()), "image")


@pytest.mark.parametrize(
    "text",
    [f"{TEXT} 1-0", "X11 O21 X12 O22 X33 O23 0-1", f"{DRAWN} 1/2-1/2"],
)
def test_the_result_follows_the_last_move(text):
    tokens = WITH_RESULT.encode(WORLD.parse([text]))
    assert tokens[0].tolist() == ids(f";{text}".ljust(44), "text")


def test_the_token_that_completes_each_move():
    game = WORLD.parse([DRAWN])
    assert tictactoe.TEXT.decided_at(game).tolist() == [3, 7, 11, 15, 19, 23, 27, 31, 35]
    assert tictactoe.IMAGE.decided_at(game).tolist() == [21, 24, 27, 48, 51, 54, 75, 78, 81]


def test_the_split_is_a_partition():
    train, held_out = data.split(WORLD.all_games(), 0.1, 0)
    assert len(train) == 25_517
    assert len(np.unique(np.concatenate([train, held_out]).view("S9"))) == 255_168


@pytest.mark.parametrize("encoding", tictactoe.ENCODINGS, ids=lambda each: each.name)
def test_only_finished_games_are_legal(encoding):
    games = WORLD.parse([TEXT, TEXT[:15], TEXT, TEXT])
    games[2, 5] = 0  # a move after the win
    tokens = encoding.encode(games)
    tokens[3, -1] = 0
    assert is_game(encoding, tokens).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no moves"),
        ("1-0", "no moves"),
        ("O11", "move 1 must be X"),
        ("X14", "move 1 must be X"),
        ("X11 X12", "move 2 must be O"),
        ("X11 1-0 O12", "move 2 must be O"),
        ("X11 O11", "move 2, O11, is on a taken cell"),
        (f"{TEXT} O11", "ends 1-0 at move 5"),
        ("X11 O21 X12 O22 X33 O23 X13", "ends 0-1 at move 6"),
        (f"{DRAWN} O11", "ends 1/2-1/2 at move 9"),
        (f"{TEXT} 0-1", "its moves give 1-0"),
        ("X22 O32 1/2-1/2", "no result yet"),
        (f"{TEXT}\n" * 1000, "ends 1-0 at move 5"),
    ],
    ids=lambda value: value[:30],
)
def test_parse_refuses_what_is_no_game(text, cause):
    with pytest.raises(UserError, match=f"is not a game: .*{cause}") as error:
        WORLD.parse([text])
    assert "\n" not in str(error.value) and len(str(error.value)) < 200


def test_parse_reads_back_real_games_and_their_results():
    games = WORLD.all_games()[::499]
    texts = WITH_RESULT.spell(WITH_RESULT.encode(games))
    assert np.array_equal(WORLD.parse(texts), games)


@pytest.fixture(scope="module")
def model():
    module = Transformer(vocabulary=10, context=44, width=8, layers=1, heads=2)
    params = module.init(jax.random.key(0), np.zeros((1, 44), np.int8))
    return TrainedModel("text", 0, module, params, with_result=True, encoding=WITH_RESULT)


@pytest.mark.parametrize(
    ("game", "result"), [("X22 O32", ""), (DRAWN[:-4], ""), (DRAWN, "1/2-1/2"), (TEXT, "1-0")]
)
def test_a_model_sees_a_result_only_after_a_finished_game(model, game, result):
    tokens = np.array([ids(f";{game} {result}".ljust(44), "text")])
    _, expected = model.module.apply(model.params, tokens)
    for point, found in model.activations(game).items():
        np.testing.assert_allclose(found, expected[point].mean(axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("games", "cause"),
    [([], "no games"), ([["X22", "O32"]], "one string"), (np.zeros((2, 44), int), "has 9 columns")],
)
def test_a_model_refuses_what_is_not_a_list_of_games(model, games, cause):
    with pytest.raises(UserError, match=cause):
        model.activations(games)
