"""Worlds and encodings by name, which is how configs, flags and checkpoints refer to them."""

import numbers
import re

from prh_jax.errors import UserError, require
from prh_jax.studies.game_rules import connect_four, rungs, tictactoe
from prh_jax.studies.game_rules.encoding import Encoding
from prh_jax.studies.game_rules.world import World

_BUILT_IN = (*tictactoe.ENCODINGS, *connect_four.ENCODINGS, *rungs.of(tictactoe.WORLD))
_ENCODINGS: dict[tuple[str, str], Encoding] = {
    (each.world.name, each.name): each for each in _BUILT_IN
}
# A name becomes part of a folder's name, a flag's value and a table's cell.
_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")


def register(*encodings: Encoding) -> None:
    """Makes encodings, and the worlds that they encode, known to configs and to `load_model`.

    Call it at the top level of your config file, so that every process of a run or a sweep does.
    Registering a name again replaces it, unless it is a built-in one.

    Args:
        *encodings: Instances of your subclasses of `Encoding`, each made with its world.

    Raises:
        UserError: If an attribute is missing or cannot work, or a built-in name is taken.

    Example:
        >>> from prh_jax.games import TicTacToe
        >>> class Moves(Encoding):
        ...     name, vocabulary = "moves", ";.123456789"
        ...     def encode(self, games):
        ...         return [[0, *(game + 2)] for game in games]
        ...     def decided_at(self, games):
        ...         return range(1, 10)
        >>> register(Moves(TicTacToe()))  # and then --config.encodings=text,moves
    """
    for encoding in encodings:
        require(
            isinstance(encoding, Encoding) and isinstance(getattr(encoding, "world", 0), World),
            "register takes encodings that were made with their world, as in "
            "register(MyText(MyWorld()), MyImage(MyWorld())).",
        )
        _check_attributes(encoding, encoding.world)
        for built_in in _BUILT_IN:
            if built_in.world.name == encoding.world.name:
                _check_replaces_nothing(encoding, built_in)
    _ENCODINGS.update({(each.world.name, each.name): each for each in encodings})


def _check_attributes(encoding: Encoding, world: World) -> None:
    for owner in (world, encoding):
        name = getattr(owner, "name", None)
        require(
            isinstance(name, str) and _NAME.fullmatch(name),
            f"{type(owner).__name__}.name is {name!r}; set it to a word of up to 40 lower-case "
            "letters, digits and underscores.",
        )
    for field in ("num_moves", "max_length"):
        value = getattr(world, field, None)
        require(
            isinstance(value, numbers.Integral) and int(value) > 0,
            f"{type(world).__name__}.{field} is {value!r}; set it to a positive whole number.",
        )
    names = list(world.move_names)
    require(
        not names
        or (
            len(set(names)) == len(names) == world.num_moves
            and all(isinstance(name, str) and name.split() == [name] for name in names)
        ),
        f"{type(world).__name__}.move_names must be {world.num_moves} different words.",
    )
    symbols = getattr(encoding, "vocabulary", None)
    require(
        isinstance(symbols, str | list | tuple)
        and len(symbols) > 1
        and all(isinstance(symbol, str) for symbol in symbols),
        f"{type(encoding).__name__}.vocabulary must be a string or a list of strings, with a "
        "symbol for each token.",
    )


def _check_replaces_nothing(encoding: Encoding, built_in: Encoding) -> None:
    require(
        type(encoding.world) is type(built_in.world),
        f"{built_in.world.name} is a built-in world; give {type(encoding.world).__name__} "
        "another name.",
    )
    require(
        encoding.name != built_in.name,
        f"{built_in.name} is a built-in encoding of {built_in.world.name}; give "
        f"{type(encoding).__name__} another name.",
    )


def _known() -> dict[tuple[str, str], Encoding]:
    """The registered encodings, and each world's rungs where their names are not taken."""
    worlds = {each.world.name: each.world for each in _ENCODINGS.values()}
    plain = (world for world in worlds.values() if not isinstance(world, rungs.OtherRules))
    made = {(x.world.name, x.name): x for world in plain for x in rungs.of(world)}
    return _ENCODINGS | {key: x for key, x in made.items() if key not in _ENCODINGS}


def is_built_in(encoding: Encoding) -> bool:
    """Whether the package holds all the code of this encoding and its world."""
    return all(type(x).__module__.startswith(f"{__package__}.") for x in (encoding, encoding.world))


def names_in(world: str) -> list[str]:
    return [name for known, name in _known() if known == world]


def find(world: str, name: str, with_result: bool = False, remedy: str = "") -> Encoding:
    """The encoding `name` of a world. `with_result` is `data.with_result`."""
    remedy = remedy or "pass yours to prh_jax.games.register in the config file"
    encoding = _ENCODINGS.get((world, name)) or _known().get((world, name))
    if encoding is None:
        worlds = ", ".join(dict.fromkeys(known for known, _ in _ENCODINGS))
        require(names_in(world), f"There is no world {world!r}, only {worlds}; {remedy}.")
        names = ", ".join(names_in(world))
        raise UserError(f"The world {world} has no encoding {name!r}, only {names}; {remedy}.")
    require(
        not with_result or world == tictactoe.TicTacToe.name,
        f"data.with_result is for the text of Tic-Tac-Toe alone; leave it out for {world}.",
    )
    if with_result and name == tictactoe.Text.name:
        return tictactoe.Text(encoding.world, with_result=True)
    return encoding
