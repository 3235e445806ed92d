"""Tries a world and its encodings on a few games, so that a mistake is named before training."""

import contextlib
import numbers
import traceback
from collections.abc import Iterator, Mapping

import numpy as np

from prh_jax.errors import UserError, require
from prh_jax.studies.game_rules.encoding import Encoding, is_game, positions, tokenise
from prh_jax.studies.game_rules.world import Games, World, cut, move_dtype, returned, turns

_TRIAL_GAMES = 64
# Probes and one-hot features have a column for each class.
_MOST_CLASSES = 1000


@contextlib.contextmanager
def blaming() -> Iterator[None]:
    """Turns an error in a user's world or encoding into one line, which says where it arose."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        own = [
            (f"{type(owner).__name__}.{frame.f_code.co_name}", frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if isinstance(owner := frame.f_locals.get("self"), World | Encoding)
            and not frame.f_globals["__name__"].startswith("prh_jax.")
        ]
        if not own:
            raise
        method, file, line = own[-1]
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{method} raised {type(error).__name__} at {file}:{line}: {cause}"
        ) from error


def finished_games(world: World, value: object, source: str, count: int | None) -> Games:
    """Checks that `value`, from `sample` or `all_games`, holds only whole, legal games."""
    source = f"{type(world).__name__}.{source}"
    games = returned(value, source, (count, world.max_length), "iu")
    if len(outside := games[(games < -1) | (games >= world.num_moves)]):
        raise UserError(
            f"{source} returned the move {outside[0]}; moves are from 0 to {world.num_moves - 1}, "
            "with -1 after a game's last."
        )
    games = games.astype(move_dtype(world))
    for turn, _, legal in turns(world, games):
        moves = games[:, turn]
        require(
            turn or legal.any(),
            f"{type(world).__name__}.legal_moves allows no first move; mark legal ones True.",
        )
        wrong = np.where(moves >= 0, ~legal[np.arange(len(games)), moves], legal.any(axis=1))
        if wrong.any():
            game = games[wrong.argmax(), : turn + 1].tolist()
            cause = "is illegal" if game[-1] >= 0 else "ends it while a move is still legal"
            raise UserError(
                f"{source} returned a game whose move {turn + 1} {cause}: {game}. Make it agree "
                "with legal_moves."
            )
    return games


def _check_classes(x: np.ndarray, what: str, remedy: str) -> None:
    require(
        x.min() >= 0 and x.max() < _MOST_CLASSES,
        f"{what} holds integers from {x.min()} to {x.max()}, which as classes must be from 0 to "
        f"{_MOST_CLASSES - 1}; {remedy}.",
    )


def check_world(world: World) -> Games:
    """Refuses a world with an ordinary mistake. Returns the games that it was tried on."""
    own, start = type(world).__name__, np.asarray(world.start())
    require(
        start.dtype.kind in "iu" and start.ndim and start.size,
        f"{own}.start returned {start.dtype} of shape {start.shape}; it must return an array of "
        "integers, such as np.zeros((3, 3), int).",
    )
    games, again = (
        finished_games(
            world, world.sample(_TRIAL_GAMES, np.random.default_rng(0)), "sample", _TRIAL_GAMES
        )
        for _ in range(2)
    )
    require(
        np.array_equal(games, again),
        f"{own} gave other games from the same seed, so no run could resume; draw from the rng "
        "that sample is given, and from nothing else.",
    )
    _check_classes(world.states(games), f"A state from {own}.play", "renumber them")
    require(
        type(world).sample is World.sample or type(world).least_loss is not World.least_loss,
        f"{own} has its own sample, so the default least_loss would be wrong; write "
        "least_loss(games) too, and return 0.0 if you do not know it.",
    )
    least = world.least_loss(games)
    require(
        isinstance(least, numbers.Real) and 0 <= float(least) < np.inf,
        f"{own}.least_loss must return one number of nats per game, finite and not negative.",
    )
    _check_facts(world, games)
    _check_board_labels(world, games)
    return games


def _named_arrays(value: object, source: str) -> Mapping[str, object]:
    if isinstance(value, Mapping) and value and all(isinstance(name, str) for name in value):
        return value
    raise UserError(f"{source} must return a dict of arrays by name, with at least one.")


def _check_board_labels(world: World, games: Games) -> None:
    source, states = f"{type(world).__name__}.board_labels", world.states(games)[:, -1]
    labels = world.board_labels(states, world.lengths(games))
    for name, value in _named_arrays(labels, source).items():
        what = f"{name!r} from {source}"
        _check_classes(returned(value, source, states.shape, "iu"), what, "renumber them")


def _check_facts(world: World, games: Games) -> None:
    source = f"{type(world).__name__}.facts"
    for name, value in _named_arrays(world.facts(games), source).items():
        x, what = np.asarray(value), f"{name!r} from {source}"
        require(
            x.dtype.kind in "biuf" and x.shape[:1] == (len(games),) and np.isfinite(x).all(),
            f"{what} is {x.dtype} of shape {x.shape}; it must be finite numbers, with a row for "
            f"each of the {len(games)} games.",
        )
        if x.dtype.kind != "f":
            _check_classes(x, what, "renumber them, or return floats for a quantity")


def check_encoding(encoding: Encoding, games: Games) -> list[str]:
    """Refuses an encoding with an ordinary mistake. Returns notes on what it cannot support."""
    own, tokens = type(encoding).__name__, tokenise(encoding, games)
    time, lengths = tokens.shape[1], encoding.world.lengths(games)
    require(
        time > 1 and (tokens[:, 0] == tokens[0, 0]).all(),
        f"{own}.encode must begin every game with the same start token, since the first token "
        "is never predicted.",
    )
    require(
        np.array_equal(
            tokenise(encoding, games[lengths.argmin(), None])[0], tokens[lengths.argmin()]
        ),
        f"{own}.encode gave one game other tokens when it came alone; pad every game to one fixed "
        "length, and draw nothing at random.",
    )
    for played in range(1, lengths.max() + 1):
        lasting = games[lengths >= played]
        at = positions(encoding, lasting, np.full(len(lasting), played))
        worst = at.min() if at.min() < 1 else at.max()
        require(
            at.min() > 0 and at.max() < time,
            f"{own}.decided_at puts move {played} at position {worst}; "
            f"after the start token, its {time} tokens have the positions 1 to {time - 1}.",
        )
    if (pictures := encoding.draw(games)) is not None:
        shape = np.shape(pictures)
        require(
            len(shape) == 3 and shape[0] == len(games),
            f"{own}.draw returned the shape {shape}; it must be ({len(games)}, height, width).",
        )
    if not is_game(encoding, tokens).all():
        return [
            f"Games cannot be read back, move by move, from the {encoding.name} encoding. Its "
            "legal share of samples is too low, and if it leaves anything out, its loss can fall "
            "below the least possible loss."
        ]
    _check_decided_in_time(encoding, games)
    return []


def _check_decided_in_time(encoding: Encoding, games: Games) -> None:
    """Refuses a `decided_at` so early that networks would be read before they see the move."""
    first = np.ones(len(games), int)
    after = tokenise(encoding, cut(games, first))
    seen = np.where(
        np.arange(after.shape[1]) <= positions(encoding, games, first)[:, None], after, -1
    )
    require(
        len(np.unique(seen, axis=0)) >= len(np.unique(after, axis=0)),
        f"{type(encoding).__name__}.decided_at puts the first move at a token where different "
        "moves still look the same; give the last token that writes it, counting the start as 0.",
    )
