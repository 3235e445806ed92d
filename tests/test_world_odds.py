"""A world whose moves are not equally likely, and games given as arrays."""

import numpy as np
import pytest
from scipy import stats

from prh_jax import games
from prh_jax.errors import UserError
from prh_jax.studies.game_models import loading


class Die(games.World):
    """Up to two throws of a loaded die. Face 0 ends the game, and face 3 is never legal."""

    name, num_moves, max_length, odds = "die", 4, 2, [5, 3, 2, 0]

    def start(self):
        return np.zeros(1, int)

    def legal_moves(self, states, turn):
        return (states == 0) & (np.arange(4) < 3)

    def play(self, states, moves, turn):
        return 1 * (moves[:, None] == 0)

    def move_weights(self, states, turn):
        return np.tile(self.odds, (len(states), 1))


def test_moves_are_drawn_by_their_weights_and_the_optimum_is_the_entropy():
    drawn = Die().sample(20_000, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / 20_000, [0.5, 0.3, 0.2], atol=0.01)
    assert Die().least_loss(drawn) == pytest.approx(1.5 * stats.entropy([5, 3, 2]), abs=0.02)
    assert Die().least_loss(Die().parse(["1 2"])) == pytest.approx(-np.log(0.3 * 0.2))


def test_a_legal_move_needs_a_weight(monkeypatch):
    monkeypatch.setattr(Die, "odds", [1, 0, 1, 1])
    with pytest.raises(UserError, match="Die.move_weights gave a legal move a weight"):
        Die().sample(2, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("game", "message"),
    [
        ([0, 1], "move 2 is illegal, since the game is over"),
        ([3, -1], r"move 1 is illegal\."),
        ([-1, 1], "-1 only after"),
        ([1, 4], "from 0 to 3"),
        ([1], "has 2 columns"),
    ],
)
def test_an_array_must_hold_games(game, message):
    class Faces(games.Encoding):
        encode = decided_at = None

    with pytest.raises(UserError, match=message):
        loading.read_games(None, None, Faces(Die()), np.array([game]), "mean")
