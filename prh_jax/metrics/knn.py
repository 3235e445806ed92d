"""What the metrics that compare two lists of neighbours have in common."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from prh_jax.metrics.core import Definition, Job, Plan
from prh_jax.metrics.neighbours import Neighbours, finder, lister

Lists = Int[Array, "n k"]


def contains(lists: Lists, items: Lists) -> Bool[Array, "n k"]:
    """Whether each item is in its row's list."""
    if lists.shape[1] <= 32:
        return functools.reduce(jnp.logical_or, (items == slot[:, None] for slot in lists.T))
    ordered = jnp.sort(lists, axis=1)
    places = jax.vmap(jnp.searchsorted)(ordered, items)
    return jnp.take_along_axis(ordered, places, axis=1, mode="clip") == items


def lists_back(a: Lists, b: Lists) -> Bool[Array, "n k"]:
    """Whether row i is in b's list of its neighbour a[i, j]."""
    rows = jnp.arange(len(a))[:, None]
    return jax.lax.map(lambda slot: (b[slot] == rows).any(axis=1), a.T).T


def definition(plan: Callable[..., Plan], **traits: Any) -> Definition:
    """The definition of a metric that takes the options of `nearest_neighbors`."""
    settings = {"k": "k", "similarity": "similarity", "center": "center"}
    return Definition(plan, options_of=finder, settings=settings, neighbours=True, **traits)


def mean_over_rows(per_row: Callable[[Lists, Lists], Float[Array, " n"]]) -> Callable[..., Plan]:
    """Plans a metric that is the mean of a score for each row's two lists."""

    def compare(a: Neighbours, b: Neighbours) -> Array:
        scores = per_row(a.indices, b.indices).astype(jnp.float32)
        return jnp.where(a.valid & b.valid, scores, jnp.nan)

    def plan(job: Job, **options: Any) -> Plan:
        return Plan(lister(job.n, **options), compare, divides=True)

    return plan
