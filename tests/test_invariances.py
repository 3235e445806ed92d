"""Every cell of the table in docs/metrics.md: what a measure ignores, and what it sees."""

import re
from pathlib import Path

import numpy as np
import oracles
import pytest
from scipy import stats
from test_metrics import FUNCTIONS
from tiers import slow_but

PAGE = (Path(__file__).parents[1] / "docs" / "metrics.md").read_text()
HEADER, _, *LINES = (
    [cell.strip(" `") for cell in line.strip("|").split("|")]
    for line in re.search(r"\| metric \|.*?\n\n", PAGE, re.DOTALL)[0].strip().splitlines()
)
TABLE = {name: dict(zip(HEADER[1:], cells, strict=True)) for name, *cells in LINES}


def rotated(x, rng):
    return x @ stats.ortho_group.rvs(x.shape[1], random_state=rng)


def stretched(x, rng):
    return x * 10 ** rng.uniform(-1.5, 1.5, x.shape[1])


CHANGES = {
    "unit order": lambda x, rng: rng.permutation(x, axis=1),
    "scale": lambda x, rng: x * 10 ** rng.uniform(-6, 6),
    "rotation": rotated,
    "offset": lambda x, rng: x + 10 * rng.normal(size=x.shape[1]),
    "unit scales": stretched,
    "row scales": lambda x, rng: x * 10 ** rng.uniform(-1, 1, (len(x), 1)),
    "linear map": lambda x, rng: rotated(stretched(rotated(x, rng), rng), rng),
}


def verdict(moves):
    """For the largest moves of the score when a is changed, and when b is."""
    sizes = tuple(np.digitize(moves, [1e-5, 1e-3]))  # rounding, slight or plain
    return {(0, 0): "yes", (1, 1): "nearly", (2, 2): "no", (2, 0): "b"}.get(sizes, str(moves))


def test_the_table_has_every_measure_and_change():
    assert set(TABLE) == set(FUNCTIONS) and HEADER[1:] == [*CHANGES, "swap"]


@pytest.mark.parametrize("name", slow_but(TABLE, "cka", "mutual_knn"))
def test_a_row_of_the_table(name):
    def score(a, b):
        return float(FUNCTIONS[name](np.float32(a), np.float32(b)))

    moves = {change: [] for change in TABLE[name]}
    for seed in range(3):
        (a, b), rng = oracles.related(seed, noise=1.5), np.random.default_rng(seed)
        before = score(a, b)
        for change, apply in CHANGES.items():
            moves[change].append(
                [score(apply(a, rng), b) - before, score(a, apply(b, rng)) - before]
            )
        moves["swap"].append([score(b, a) - before] * 2)
    largest = {change: np.abs(found).max(axis=0) for change, found in moves.items()}
    assert {change: verdict(x) for change, x in largest.items()} == TABLE[name]
