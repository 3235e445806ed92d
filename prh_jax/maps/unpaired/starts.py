"""Independent starts of the search for a rotation, and how far two of them agree."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from prh_jax.maps import scoring
from prh_jax.maps.unpaired import rotations
from prh_jax.maps.unpaired.rotations import Rotation, Rows

_STEPS_ON_HALF, _STEPS_ON_ALL = 40, 20
_JUDGED_ROWS, _FITTED_ROWS = 1000, 4000
# The standard errors by which a rotation must fit better than another.
_CLEAR = 4
# The `agreement` of two forms of one map. On captions, two starts that shared only part of a wrong
# map agreed on 58% of the rows.
SAME_MAP = 0.75


class Start(NamedTuple):
    rotation: Rotation
    beats_its_negative: bool
    fit: float  # `rotations.closeness`


def _neighbour_count(rows: Rows) -> int:
    """How many rows of the other side are averaged into a guessed partner."""
    return int(np.clip(min(len(rows.a), len(rows.b)) // 200, 5, 50))


def _is_clearly_positive(values: np.ndarray) -> bool:
    return len(values) > 2 and values.mean() * len(values) ** 0.5 > _CLEAR * values.std(ddof=1)


def pairs_prefer(rotation: Rotation, other: Rotation, rows: Rows) -> bool:
    """Whether the true pairs fit `rotation` clearly better than they fit `other`."""
    a, b = np.asarray(rows.pairs_a), np.asarray(rows.pairs_b)
    # As logarithms, or a few large errors would hide that nearly every pair has gained.
    errors = [
        np.log(np.square(a @ np.asarray(x) - b).sum(axis=1) + 1e-9) for x in (rotation, other)
    ]
    return _is_clearly_positive(errors[1] - errors[0])


def fits_better(rotation: Rotation, other: Rotation, rows: Rows) -> bool:
    """Whether the pairs, or else the rows, fit `rotation` clearly better than they fit `other`."""
    if pairs_prefer(rotation, other, rows):
        return True
    if pairs_prefer(other, rotation, rows):
        return False
    a, b = np.asarray(rows.a)[:_JUDGED_ROWS], np.asarray(rows.b)[: 2 * _JUDGED_ROWS]
    first, second = (a @ np.asarray(x) @ b.T for x in (rotation, other))
    # The gain in the nearest row's cosine. Rows of one side share their neighbours, so each side
    # must show it.
    return all(_is_clearly_positive(first.max(axis) - second.max(axis)) for axis in (0, 1))


def run(key: Array, rows: Rows, half: int) -> Start:
    """Finds a rotation on one half of the rows and pairs, and sharpens it on all the rows.

    Starts of different halves never share a pair, or they would agree wherever the pairs led them.
    """
    # Halves of equal size share their compiled programs.
    own, unseen = (Rows(*(x[i : len(x) // 2 * 2 : 2] for x in rows)) for i in (half, 1 - half))
    first, second, third = jax.random.split(key, 3)
    count = _neighbour_count(own)
    rotation = rotations.first_guess(first, own, count)
    rotation = rotations.refined(second, rotation, own, count, _STEPS_ON_HALF)
    # Gaussian noise, say, fits both alike. In a few dimensions two starts may then agree by luck.
    beats_its_negative = fits_better(rotation, -np.asarray(rotation), unseen)
    whole = own._replace(a=rows.a, b=rows.b)
    rotation = rotations.refined(third, rotation, whole, count, _STEPS_ON_ALL)
    fit = float(rotations.closeness(rotation, rows, _FITTED_ROWS))
    return Start(rotation, beats_its_negative, fit)


def agreement(first: Rotation, second: Rotation, rows: Rows, width_b: int) -> float:
    """The share of rows whose translation by one rotation is nearest to their own by the other."""
    a = np.asarray(rows.a[:_JUDGED_ROWS], float)
    one, other = (a @ np.asarray(x)[:, :width_b] for x in (first, second))
    return float(scoring.Ranks.of(one, other).hits([1]).mean())


def sharpened(key: Array, rotation: Rotation, rows: Rows, steps: int = _STEPS_ON_ALL) -> Rotation:
    """A rotation that is roughly right, refined on all these rows and pairs."""
    return rotations.refined(key, rotation, rows, _neighbour_count(rows) // 2, steps)
