"""Translation without pairs, between models that have read different captions, and on noise.

    python -m benchmarks.translation --data multi30k [--only headline,noise]

`games` needs the workdir of `--config=encodings`, in runs/encodings. Each fit is a line of
runs/translation/NAME.csv, and docs/results.md has the findings.
"""

import argparse
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import captions
from benchmarks.captions import Parts
from prh_jax import games, load_model, maps, metrics

FOLDER, SEEDS = Path("runs/translation"), range(3)
MODELS = (
    ("minilm", "distilgpt2"),
    ("minilm", "multilingual_german"),
    ("minilm", "german_distilbert"),
    ("minilm", "other_untrained_minilm"),
    ("untrained_minilm", "other_untrained_minilm"),
)
Row = dict[str, Any]
# Gives the last layer of a reader of `captions`, or with ":middle" its middle one.
Read = Callable[[str], Parts]


def fit(a: Parts, b: Parts, seed: int, rows: int = captions.ROWS, pairs: int = 0) -> Row:
    """One fit on a random choice of rows and pairs, and its scores on the held-out rows."""
    rng = np.random.default_rng(seed)
    x, y = (rng.permutation(side.own)[:rows] for side in (a, b))
    known = rng.permutation(len(a.pairs))[:pairs]
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        found = maps.fit_unpaired(x, y, (a.pairs[known], b.pairs[known]), seed, progress=False)
    seconds = time.perf_counter() - start
    scored = maps.retrieval(found.transform(a.held_out), b.held_out)
    return {
        **{"rows": min(len(x), len(y)), "pairs": pairs, "seed": seed, "seconds": seconds},
        **{"recall": scored.recall[1], "foscttm": scored.foscttm},
        **{"agreement": found.agreement, "trusted": found.trusted},
    }


def _between(read: Read, first: str, second: str, settings: list[Row]) -> Iterator[Row]:
    """A fit for each of the `settings`, beside what the pairs of held-out rows say of the two."""
    a, b = read(first), read(second)
    ceiling = maps.fit(a.pairs, b.pairs, "orthogonal").transform(a.held_out)
    known = {
        "mutual_knn": float(metrics.mutual_knn(a.held_out, b.held_out, center=True)),
        "cka": float(metrics.cka(a.held_out, b.held_out)),
        "recall_of_500_pairs": maps.retrieval(ceiling, b.held_out).recall[1],
    }
    return ({"a": first, "b": second} | fit(a, b, **each) | known for each in settings)


def _headline(read: Read) -> Iterator[Row]:
    return _between(read, "minilm", "e5", [{"seed": seed} for seed in range(5)])


def _models(read: Read) -> Iterator[Row]:
    for pair in MODELS:
        yield from _between(read, *pair, [{"seed": seed} for seed in SEEDS])


def _middles(read: Read) -> Iterator[Row]:
    """A decoder's last layer is ruled by a few units, so the middle layers are tried too."""
    pair = "minilm:middle", "distilgpt2:middle"
    return _between(read, *pair, [{"seed": seed} for seed in range(10)])


def _rows(read: Read) -> Iterator[Row]:
    grid = itertools.product((500, 1000, 2000, 4000), SEEDS)
    return _between(read, "minilm", "e5", [{"rows": n, "seed": seed} for n, seed in grid])


def _pairs(read: Read) -> Iterator[Row]:
    grid = itertools.product((20, 100), SEEDS)
    settings = [{"rows": 4000, "pairs": count, "seed": seed} for count, seed in grid]
    for pair in MODELS[:3]:
        yield from _between(read, *pair, settings)


def _games(_: Read) -> Iterator[Row]:
    """Networks that learnt Tic-Tac-Toe in two ciphers, read where they decide the seventh move."""
    played = games.TicTacToe().all_games()
    played = np.where(np.arange(9) < 7, played, -1)[played[:, 6] >= 0]
    played = played[np.unique(played[:, :6], axis=0, return_index=True)[1]]
    cuts = np.cumsum([10_000, 10_000, captions.PAIRS, captions.HELD_OUT])
    *own, pairs, held_out, _rest = np.split(np.random.default_rng(0).permutation(played), cuts)

    def read(name: str, seed: int) -> Parts:
        encoding, layer = name.split(":")
        model = load_model("runs/encodings", encoding, seed=seed)
        parts = own[encoding == "ciphered"], pairs, held_out
        return Parts(*(model.activations(x, "last")[layer] for x in parts))

    for layer, seed in itertools.product(("layer0_post_mlp", "layer1_post_mlp"), SEEDS):
        settings = [{"pairs": count, "seed": seed} for count in (0, 20, 100)]
        pair = f"one_token:{layer}", f"ciphered:{layer}"
        yield from _between(functools.partial(read, seed=seed), *pair, settings)


# Each draws the rows of one side, with a structure of its own.
NOISE: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "gaussian": lambda rng, n: rng.normal(size=(n, 64)),
    "falling spectrum": lambda rng, n: rng.normal(size=(n, 64)) / np.arange(1, 65),
    "three dimensions": lambda rng, n: rng.normal(size=(n, 3)) * [4, 2, 1],
    "5 clusters": lambda rng, n: (
        rng.choice(rng.normal(size=(5, 64)), n) + 0.5 * rng.normal(size=(n, 64))
    ),
    "20 clusters": lambda rng, n: (
        rng.choice(rng.normal(size=(20, 64)), n) + 0.5 * rng.normal(size=(n, 64))
    ),
}


def unrelated(name: str, seed: int, rows: int, pairs: int = 0) -> Row:
    rng = np.random.default_rng(seed)
    a, b = (Parts(*np.split(NOISE[name](rng, rows + 1100), [rows, rows + 100])) for _ in "ab")
    return {"a": name, "b": name} | fit(a, b, seed, rows, pairs)


def _fixed_by(turn: np.ndarray, order: int) -> Callable[[np.random.Generator], np.ndarray]:
    """Draws twelve centres that `turn`, whose power of this `order` is the identity, permutes."""

    def centres(rng: np.random.Generator) -> np.ndarray:
        some = rng.normal(size=(12 // order, 8))
        return np.concatenate([some @ np.linalg.matrix_power(turn, i) for i in range(order)])

    return centres


# Each draws the centres of twelve clusters. Rows cannot tell the true map of a symmetric world.
SHAPES: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "random": lambda rng: rng.normal(size=(12, 8)),
    "flat": lambda rng: rng.normal(size=(12, 8)) * [1, 1, 1, 1, 1, 1, 1, 0],
    "mirrored": _fixed_by(np.diag([-1, 1, 1, 1, 1, 1, 1, 1]), 2),
    "half a turn": _fixed_by(np.diag([-1, -1, -1, -1, 1, 1, 1, 1]), 2),
    "a third of a turn": _fixed_by(np.eye(8)[[1, 2, 0, 4, 5, 3, 6, 7]], 3),
}


def clustered(shape: str, seed: int, pairs: int = 0) -> Row:
    """A fit between two views of one world of clusters, on 600 rows a side."""
    rng = np.random.default_rng(seed)
    world = rng.choice(SHAPES[shape](rng), 1500) + 0.3 * rng.normal(size=(1500, 8))
    *own, known, held_out = np.split(world, [600, 1200, 1300])
    views = (np.linalg.qr(rng.normal(size=(width, 8)))[0].T for width in (12, 16))
    a, b = (Parts(x @ v, known @ v, held_out @ v) for x, v in zip(own, views, strict=True))
    return {"a": shape, "b": shape} | fit(a, b, seed, pairs=pairs)


def _symmetries(_: Read) -> Iterator[Row]:
    for shape in SHAPES:
        seeds = range(1000, 1100 if shape == "random" else 1020)
        yield from (clustered(shape, seed) for seed in seeds)


def _noise(_: Read) -> Iterator[Row]:
    for pairs, name, seed in itertools.product((0, 100), NOISE, SEEDS):
        yield unrelated(name, seed, 2000, pairs)


PARTS = {
    "headline": _headline,
    "models": _models,
    "middles": _middles,
    "rows": _rows,
    "pairs": _pairs,
    "games": _games,
    "noise": _noise,
    "symmetries": _symmetries,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default=",".join(PARTS))
    given = parser.parse_args()

    @functools.cache
    def read(name: str) -> Parts:
        reader, _, layer = name.partition(":")
        return captions.features(given.data, reader)[layer or "last"]

    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in given.only.split(","):
        rows = []
        for row in PARTS[name](read):
            rows.append(row)
            pd.DataFrame(rows).to_csv(FOLDER / f"{name}.csv", index=False)
        print(pd.DataFrame(rows).round(3).to_string(index=False), flush=True)


if __name__ == "__main__":
    main()
