"""What the metrics that compare two lists of neighbours have in common."""

import abc
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from prh_jax.metrics.core import Job, Measure, Plan, State
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.neighbours import Neighbours, Search

Lists = Int[Array, "n k"]


def contains(lists: Lists, items: Lists) -> Bool[Array, "n k"]:
    """Whether items[i, j] is in lists[i]."""
    if lists.shape[1] <= 32:
        return functools.reduce(jnp.logical_or, (items == slot[:, None] for slot in lists.T))
    ordered = jnp.sort(lists, axis=1)
    places = jax.vmap(jnp.searchsorted)(ordered, items)
    return jnp.take_along_axis(ordered, places, axis=1, mode="clip") == items


def lists_back(a: Lists, b: Lists) -> Bool[Array, "n k"]:
    """Whether row i is in b's list of its neighbour a[i, j]."""
    rows = jnp.arange(len(a))[:, None]
    return jax.lax.map(lambda slot: (b[slot] == rows).any(axis=1), a.T).T


class NeighbourMeasure(Search, Measure, Plan[State]):
    """A metric that takes the options of `nearest_neighbors`."""

    neighbours = True
    costly_interval = False
    accepts_sharded = True
    settings = {"k": "k", "similarity": "similarity", "center": "center"}

    def plan(self, job: Job) -> Self:
        return self.checked(job.n)


class ListMeasure(NeighbourMeasure[Neighbours]):
    """A metric that is the mean, over rows, of a score of the row's two lists of neighbours."""

    @staticmethod
    @abc.abstractmethod
    def row_scores(a: Lists, b: Lists) -> Float[Array, " n"]: ...

    def prepare(self, x: Matrix, side: int) -> Neighbours:
        return self.find(x, side)

    @classmethod
    def compare(cls, a: Neighbours, b: Neighbours) -> Float[Array, " n"]:
        scores = cls.row_scores(a.indices, b.indices).astype(jnp.float32)
        return jnp.where(a.valid & b.valid, scores, jnp.nan)
