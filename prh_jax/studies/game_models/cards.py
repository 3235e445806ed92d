"""The record of a world and an encoding in a checkpoint's `model.json`, its "card".

It holds digests of tokens, since a user can edit a world or an encoding and keep its name.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from prh_jax.errors import require
from prh_jax.studies.game_rules import registry
from prh_jax.studies.game_rules.encoding import Encoding, Tokens, tokenise
from prh_jax.studies.game_rules.world import Games
from prh_jax.workdir import files, migrations

_EXAMPLE_GAMES = 16


def _digest(encoding: Encoding, tokens: Tokens) -> str:
    """A digest of the vocabulary's size and the tokens.

    Stored cards hold it, so it cannot change to `array_bytes.digest`, which adds the dtypes.
    """
    parts = np.array(len(encoding.vocabulary), np.int64), np.asarray(tokens)
    return files.digest(b"".join(f"{x.shape}".encode() + x.tobytes() for x in parts))


def entries(folder: epath.Path, encoding: Encoding, games: Games, tokens: Tokens) -> dict[str, Any]:
    """The card's entries for a model of these games. Refuses a folder trained on other tokens."""
    new = {
        "world": encoding.world.name,
        "encoding": encoding.name,
        "training_digest": _digest(encoding, tokens),
        "example_games": games[:_EXAMPLE_GAMES].tolist(),
        "example_digest": _digest(encoding, tokens[:_EXAMPLE_GAMES]),
    }
    old = files.read_record(folder / "model.json", ["keys"])
    if old is None:
        return new
    trained_on = migrations.upgrade_game_card(old)["training_digest"]
    if trained_on is None:
        return {}  # with no digest to check, the card stays as it is
    require(
        trained_on == new["training_digest"],
        f"{folder} was trained on other tokens than the world {new['world']} and the encoding "
        f"{new['encoding']} give now. Undo the change to them, or choose another --workdir.",
    )
    return new


def encoding_of(card: Mapping[str, Any], with_result: bool) -> Encoding:
    """The encoding that a card's model was trained on, as it is registered in this process."""
    card = migrations.upgrade_game_card(dict(card))
    world, name = card["world"], card["encoding"]
    remedy = "before load_model, import the config file that registers it, or runpy.run_path it"
    encoding = registry.find(world, name, with_result, remedy)
    if card["example_games"]:
        games = np.array(card["example_games"])
        require(
            games.shape[1] == encoding.world.max_length
            and games.max() < encoding.world.num_moves
            and _digest(encoding, tokenise(encoding, games)) == card["example_digest"],
            f"The encoding {name} of {world} gives other tokens than when this model was "
            "trained; register it as it was then.",
        )
    return encoding
