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
# The standard errors by which a rotation must fit better than its negative.
_CLEAR = 4


class Start(NamedTuple):
    rotation: Rotation
    beats_its_negative: bool
    fit: float  # `rotations.closeness`


def _neighbour_count(rows: Rows) -> int:
    """How many rows of the other side are averaged into a guessed partner."""
    return int(np.clip(min(len(rows.a), len(rows.b)) // 200, 5, 50))


def _is_clearly_positive(values: np.ndarray) -> bool:
    return len(values) > 2 and values.mean() * len(values) ** 0.5 > _CLEAR * values.std(ddof=1)


def _beats_its_negative(rotation: Rotation, unseen: Rows) -> bool:
    """Whether rows or pairs that the rotation has not seen fit it better than its negative.

    Gaussian noise, say, fits both alike. In a few dimensions two starts may then agree by luck.
    """
    a, b, pairs_a, pairs_b = map(np.asarray, unseen)
    cosines = a[:_JUDGED_ROWS] @ np.asarray(rotation) @ b[: 2 * _JUDGED_ROWS].T
    # The nearest row's cosine, less what it would be under the negative. Rows of one side share
    # their neighbours, so each side must show it.
    by_rows = (_is_clearly_positive(cosines.max(axis) + cosines.min(axis)) for axis in (0, 1))
    return all(by_rows) or _is_clearly_positive(np.vecdot(pairs_a @ np.asarray(rotation), pairs_b))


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
    is_determined = _beats_its_negative(rotation, unseen)
    whole = own._replace(a=rows.a, b=rows.b)
    rotation = rotations.refined(third, rotation, whole, count, _STEPS_ON_ALL)
    return Start(rotation, is_determined, float(rotations.closeness(rotation, rows, _FITTED_ROWS)))


def agreement(first: Start, second: Start, rows: Rows, width_b: int) -> float:
    """The share of rows whose translation by one start is nearest to their own by the other."""
    a = np.asarray(rows.a[:_JUDGED_ROWS], float)
    one, other = (a @ np.asarray(x.rotation)[:, :width_b] for x in (first, second))
    return float(scoring.Ranks.of(one, other).hits([1]).mean())


def merged(key: Array, first: Start, second: Start, rows: Rows) -> Rotation:
    """The mean of two starts, refined on all the rows and pairs."""
    count = _neighbour_count(rows) // 2
    mean = (first.rotation + second.rotation) / 2
    return rotations.refined(key, mean, rows, count, _STEPS_ON_ALL)
