"""Groups the rows of a layer that are exactly equal, so that a search measures each point once."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.search.space import Space


class Duplicates(NamedTuple):
    """Sets of equal rows. A row with no duplicate is a set of its own."""

    set_of_row: Int[np.ndarray, " n"]
    members: Int[np.ndarray, " n"]  # the rows, one set after another
    starts: Int[np.ndarray, " sets"]  # where each set starts in `members`
    sizes: Int[np.ndarray, " sets"]

    def first_rows(self, sets: Indices | slice) -> Indices:
        return self.members[self.starts[sets]]

    def rows_of(self, index: int) -> Indices:
        return self.members[self.starts[index] :][: self.sizes[index]]

    def at_most(self, count: int) -> Indices:
        """The sorted indices of the first `count` rows of every set."""
        return np.sort(self.members[ranges(self.starts, np.minimum(self.sizes, count))[1]])


def ranges(starts: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """Concatenates every `range(start, start + size)`; gives (which range, value) of each item."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return owners, np.arange(len(owners)) + (starts - (np.cumsum(sizes) - sizes))[owners]


def find(space: Space) -> Duplicates:
    points, noise = np.asarray(space.points), np.asarray(space.noise)
    as_bytes = points.view(np.dtype((np.void, points.strides[0]))).ravel()
    members = np.argsort(as_bytes, kind="stable")
    # Sorted, equal rows are adjacent. Their lengths are compared first, to spare reading the rest.
    lengths = np.vecdot(points, points)[members]
    alike = np.flatnonzero((np.diff(lengths) == 0) & (np.diff(noise[members]) == 0))
    equal = alike[(points[members[alike]] == points[members[alike + 1]]).all(axis=1)]
    opens_set = np.ones(len(points), bool)
    opens_set[equal + 1] = False
    starts = np.flatnonzero(opens_set)
    set_of_row = np.empty(len(points), int)
    set_of_row[members] = np.cumsum(opens_set) - 1
    return Duplicates(set_of_row, members, starts, np.diff(starts, append=len(points)))
