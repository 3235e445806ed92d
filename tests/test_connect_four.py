"""Connect Four, against a plain implementation that plays one game at a time."""

import dataclasses
import itertools
import math
import re

import jax.numpy as jnp
import numpy as np
import programs
import pytest
import study_checks
from programs import table

import prh_jax
from prh_jax import cli
from prh_jax.errors import UserError
from prh_jax.studies.game_models import data, legality
from prh_jax.studies.game_rules.connect_four import IMAGE, TEXT, WORLD
from prh_jax.studies.game_rules.encoding import decode, is_game
from prh_jax.studies.game_rules.world import cut

ENCODINGS = TEXT, IMAGE
GAMES = WORLD.sample(300, np.random.default_rng(0))
both_encodings = pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda each: each.name)


def winner(columns):
    discs = {(c, r): who for c, stack in enumerate(columns) for r, who in enumerate(stack)}
    for ((c, r), who), (dc, dr) in itertools.product(
        discs.items(), [(0, 1), (1, 0), (1, 1), (1, -1)]
    ):
        if all(discs.get((c + i * dc, r + i * dr)) == who for i in range(4)):
            return who, (dc, dr)
    return None, None


def replay(game):
    """Yields the columns, as strings from the bottom up, and the legal moves: before each move and
    after the last."""
    columns = [""] * 7
    for turn, move in enumerate([*game[game >= 0].tolist(), None]):
        free = {7 * (5 - len(stack)) + c for c, stack in enumerate(columns) if len(stack) < 6}
        yield list(columns), set() if winner(columns)[0] else free
        if move is not None:
            columns[move % 7] += "xo"[turn % 2]


def test_the_rules_agree_with_a_plain_implementation():
    states, facts, losses, endings = WORLD.states(GAMES), WORLD.facts(GAMES), [], set()
    for row, game in enumerate(GAMES):
        positions = list(replay(game))
        for turn, (columns, legal) in enumerate(positions):
            board = np.array([[".xo".index(x) for x in stack.ljust(6, ".")] for stack in columns])
            board = board.T[::-1]
            assert np.array_equal(board, states[row, turn - 1] if turn else WORLD.start())
            assert set(np.flatnonzero(WORLD.legal_moves(board[None], turn))) == legal
            assert game[turn] in legal if turn < len(positions) - 1 else not legal
        who, direction = winner(columns)
        endings.add(direction)
        assert facts["winner"][row] == [None, "x", "o"].index(who)
        assert facts["column_heights"][row].tolist() == list(map(len, columns))
        losses.append(sum(math.log(len(legal)) for _, legal in positions[:-1]))
    assert len(endings - {None}) == 4
    assert WORLD.least_loss(GAMES) == pytest.approx(np.mean(losses))


def test_a_full_board_without_a_line_is_a_draw():
    games = WORLD.sample(4000, np.random.default_rng(0))
    drawn = games[WORLD.facts(games)["winner"] == 0]
    assert len(drawn) and (WORLD.lengths(drawn) == 42).all()
    assert all(winner(list(replay(game))[-1][0])[0] is None for game in drawn)


def test_both_encodings_say_what_was_played():
    games = np.concatenate([GAMES[:20], cut(GAMES[:3], np.array([0, 1, 5]))])
    texts, images = (each.spell(each.encode(games)) for each in ENCODINGS)
    for game, text, image in zip(games, texts, images, strict=True):
        moves = [f"{'abcdefg'[move % 7]}{6 - move // 7}" for move in game[game >= 0]]
        assert text == (";" + "".join(moves)).ljust(85)
        patches = [stack or "." for columns, _ in list(replay(game))[1:] for stack in columns]
        assert image.split() == [";", *patches, *["."] * (294 - len(patches))]


@both_encodings
def test_a_move_is_written_by_the_token_that_decides_it(encoding):
    for played in (1, 2, 7):
        at = encoding.decided_at(GAMES)[played - 1]
        short, whole = encoding.encode(cut(GAMES, played)), encoding.encode(GAMES)
        assert np.array_equal(short[:, : at + 1], whole[:, : at + 1])
        assert (short[:, at + 1 :] == short[0, -1]).all() and (short[:, at] != short[0, -1]).any()


@both_encodings
def test_only_whole_legal_games_are_read_back(encoding):
    assert np.array_equal(decode(encoding, encoding.encode(GAMES[:30])), GAMES[:30])
    games = WORLD.parse(["a1 b1 a2 b2 a3 b3 a4"] * 4)
    games[1, 6] = -1  # unfinished
    games[2, 7] = 41  # a move after the win
    tokens = encoding.encode(games)
    at = encoding.decided_at(games)[2]
    tokens[3, at] += 1  # in text a disc in the air, and in the image one that nobody played
    assert is_game(encoding, tokens).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("d2", "move 1 is illegal"), ("a1 b1 a2 b2 a3 b3 a4 b4", "move 8 is"), ("h1", "'h1' is not")],
)
def test_parse_refuses_what_is_no_game(text, cause):
    with pytest.raises(UserError, match=cause):
        WORLD.parse([text])


def test_no_held_out_game_is_trained_on():
    dataset = data.load(cli.read_request("connect_four:smoke", {}).config)
    training, held_out, evaluation = (
        {game.tobytes() for game in games}
        for games in (dataset.training, dataset.held_out, dataset.evaluation)
    )
    assert len(dataset.training) == 1000 and len(held_out) == len(dataset.held_out) >= 128
    assert not training & (held_out | evaluation)


@dataclasses.dataclass(frozen=True)
class FixedOdds:
    """A model that gives each token the probability in `params`, whatever came before."""

    def apply(self, params, tokens):
        return jnp.broadcast_to(jnp.log(params), (*tokens.shape, len(params))), {}


@both_encodings
def test_the_probability_of_a_legal_move(encoding):
    rng, games = np.random.default_rng(0), GAMES[:12]
    played = rng.integers(WORLD.lengths(games))
    played[0] = 0
    odds = rng.dirichlet(np.full(len(encoding.vocabulary), 5)).astype(np.float32)
    of = dict(zip(encoding.vocabulary, odds.astype(float), strict=True))
    expected = []
    for game, turn in zip(games, played, strict=True):
        columns, legal = list(replay(game))[turn]
        written = {
            TEXT: [("abcdefg"[move % 7], str(6 - move // 7)) for move in legal],
            IMAGE: [
                [x + "xo"[turn % 2] * (c == move % 7) or "." for c, x in enumerate(columns)]
                for move in legal
            ],
        }[encoding]
        expected.append(sum(math.prod(of[symbol] for symbol in each) for each in written))
    found = legality.LegalMoves.of(encoding, games, played).probability(FixedOdds(), odds)
    assert found == pytest.approx(np.mean(expected), rel=1e-4, abs=0)


@pytest.mark.slow
def test_the_smoke_study(tmp_path, monkeypatch, drawing):
    monkeypatch.setattr(data, "LOSS_GAMES", 16)
    workdir = programs.run("connect_four:smoke", tmp_path, metrics="cka", num_games=64)
    page = study_checks.check_contract(workdir, study_checks.CONTRACT)
    words = re.sub(r'"data:[^"]*"', "", page)
    assert "Connect Four" in words and not re.search(r"tic.?tac|255,168", words, re.IGNORECASE)
    assert table(workdir, "probes")["cell"].nunique() == 42
    legal = table(workdir, "legal_moves").set_index(["model", "state"])["legal_probability"]
    assert legal["image", "trained"] > legal["image", "untrained"] > 0
    summary = table(workdir, "summary").set_index("quantity")["value"]
    assert summary["text probability of a legal move, trained"] == legal["text", "trained"]

    model = prh_jax.load_model(workdir, "image")
    assert (model.encoding.world.name, model.encoding.name) == ("connect_four", "image")
    # The network is causal, so a move's activations are those of the game cut off there.
    _, points = model.module.apply(model.params, IMAGE.encode(WORLD.parse(["d1 d2 e1 a1"])))
    found = model.activations("d1 d2 e1", readout="last")["final_ln"]
    np.testing.assert_allclose(found, points["final_ln"][:, 21], atol=1e-5)
