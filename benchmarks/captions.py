"""Features of Multi30K's captions, split so that no photo is described on two sides.

    python -m benchmarks.captions --data multi30k

The folder holds `captions.csv.gz` (`photo`, `caption`) and `translations.csv.gz` (`photo`,
`english`, `german`). Features are extracted once, and kept under runs/captions.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from prh_jax import extract

ROWS, HELD_OUT, PAIRS = 20_000, 2_000, 500
FOLDER = Path("runs/captions")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass(frozen=True)
class Reader:
    """A model, the side whose photos it reads about, and their language."""

    model: str
    side: str
    language: str = "english"
    untrained: bool = False
    seed: int = 0


READERS = {
    "minilm": Reader(MINILM, "a"),
    "e5": Reader("intfloat/e5-small-v2", "b"),
    "untrained_minilm": Reader(MINILM, "a", untrained=True),
    "other_untrained_minilm": Reader(MINILM, "b", untrained=True, seed=1),
    "distilgpt2": Reader("distilbert/distilgpt2", "b"),
    "multilingual_german": Reader(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "b", "german"
    ),
    "german_distilbert": Reader("distilbert/distilbert-base-german-cased", "b", "german"),
}


class Parts(NamedTuple):
    """One layer's features. Every reader's `pairs` and `held_out` describe the same photos."""

    own: np.ndarray
    pairs: np.ndarray
    held_out: np.ndarray


def texts(data: Path, side: str, language: str) -> list[str]:
    """The side's own captions, then those of the pairs and the held-out photos.

    A photo has one German caption, so a German side has 13,250 rows.
    """
    translations = pd.read_csv(data / "translations.csv.gz").sample(frac=1, random_state=0)
    both, own = translations[: PAIRS + HELD_OUT], translations[PAIRS + HELD_OUT :]
    own = own[::2] if side == "a" else own[1::2]
    if language == "german":
        return [*own["german"], *both["german"]]
    captions = pd.read_csv(data / "captions.csv.gz")
    captions = captions[captions["photo"].isin(own["photo"])].sample(ROWS, random_state=0)
    return [*captions["caption"], *both["english"]]


def features(data: Path, name: str) -> dict[str, Parts]:
    """A reader's `middle` and `last` layers."""
    file, reader = FOLDER / f"{name}.npz", READERS[name]
    if not file.exists():
        inputs = texts(data, reader.side, reader.language)
        found = extract(reader.model, inputs, untrained=reader.untrained, seed=reader.seed)
        blocks = [values for layer, values in found.items() if layer != "final"]
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, middle=blocks[len(blocks) // 2], last=[*found.values()][-1])
    with np.load(file) as layers:
        ends = [-PAIRS - HELD_OUT, -HELD_OUT]
        return {layer: Parts(*np.split(values, ends)) for layer, values in layers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    for name in READERS:
        print(name, features(data, name)["last"].own.shape, flush=True)


if __name__ == "__main__":
    main()
