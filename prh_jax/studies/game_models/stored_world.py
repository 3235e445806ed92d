"""What the reports know of a world: only what its run stored, so they need none of its code."""

import dataclasses

import numpy as np
import pandas as pd

from prh_jax.reporting.findings import Findings

# Workdirs from before there were other worlds describe none.
_FIRST_WORLD = {
    "title": "Tic-Tac-Toe",
    "encodings": ["text", "image"],
    "board_shape": [3, 3],
    "num_games": 255_168,
}
_FIRST_SHADES = {"b": 1.0, "n": 0.0, "g": 0.6}


@dataclasses.dataclass(frozen=True)
class StoredWorld:
    """`Dataset.describe`, read back. `num_games` is None where they cannot be listed."""

    title: str
    encodings: list[str]
    board_shape: list[int]
    num_games: int | None

    @classmethod
    def of(cls, found: Findings) -> "StoredWorld":
        return cls(**found.results.get("world", _FIRST_WORLD))


def pictures(found: Findings) -> dict[tuple[str, int], np.ndarray]:
    """The drawn examples, by encoding and row of `games.csv`."""
    if "world" not in found.results:
        return {("image", i): _first_picture(x) for i, x in enumerate(found["games"]["image"])}
    # A survey has a `column` of users' text, so any table's is read as text.
    drawn = found["pictures"].astype({"column": int})
    return {
        key: pd.pivot(pixels, index="row", columns="column", values="shade").to_numpy(float)
        for key, pixels in drawn.groupby(["model", "game"])
    }


def _first_picture(spelled: str) -> np.ndarray:
    sheet = np.reshape([_FIRST_SHADES[pixel] for pixel in spelled[1:]], (9, 9))
    for axis in (0, 1):
        sheet = np.insert(sheet.repeat(3, axis), [9, 18], np.nan, axis)
    return sheet
