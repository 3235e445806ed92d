"""Groups of rows that are close in one model, and scattered in the other.

Any cluster of one model is looser in another, since it was drawn around the first model's noise
too. So the first model's space is cut into two orthogonal parts. One part is clustered. The other
knows no more of that noise than the second model does, and the two are compared on equal terms.
"""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from prh_jax.analysis.corrections import holm
from prh_jax.analysis.explanation.halves import Halves
from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.neighbours import Search
from prh_jax.metrics.permutations import Codes

_MOST_GROUPS, _MOST_CLUSTERS, _FEWEST_ROWS = 5, 256, 8
_PART_WIDTH = 128
# Neighbours tend to list each other, so a group's rows count as half as many independent ones.
_INFLATION = 2
# Where the models share little, every cluster falls apart in the other, and that is no finding. But
# one with this much cohesion stands apart from all other rows, and is expected to keep a little.
_ISOLATED, _LEAST_USUAL = 0.7, 0.2

Lists = Int[np.ndarray, "n k"]


class Group(NamedTuple):
    """A confirmed group. Its cohesion is the share of its rows' neighbours that are in it too."""

    rows: Indices  # the most central first
    cohesion_here: float
    cohesion_there: float
    p_value: float


class _Candidate(NamedTuple):
    evidence: float
    clusters: Codes
    cluster: int
    usual: float  # the share of their cohesion that clusters of this size keep in the other model

    @property
    def members(self) -> np.ndarray:
        return self.clusters == self.cluster


def _points(x: np.ndarray, search: Search) -> Float[np.ndarray, "n d"]:
    """Centred float32 rows, whose distances rank the neighbours as the search's similarity does."""
    x = x.astype(np.promote_types(x.dtype, np.float32))
    if search.similarity == "cosine":
        x -= x.mean(axis=0, dtype=float) * search.center
        x /= np.abs(x).max() or 1
        x /= np.linalg.norm(x, axis=1, keepdims=True).clip(1e-30)
    x -= x.mean(axis=0, dtype=float)
    return np.asarray(x / (np.abs(x).max() or 1), np.float32)


def _clusterings(x: np.ndarray, halves: Halves, rng: np.random.Generator) -> Iterator[Codes]:
    """Every row's cluster, at sizes that halve from a quarter of the rows."""
    from sklearn.cluster import KMeans  # a second to import

    count = 4
    while count <= min(len(halves.explored) // _FEWEST_ROWS, _MOST_CLUSTERS):
        clustering = KMeans(count, max_iter=20, random_state=rng.integers(2**31))
        with warnings.catch_warnings(action="ignore"):  # of fewer distinct rows than clusters
            clustering.fit(x[halves.explored])
        yield clustering.predict(x)
        count *= 2


def _excess(
    clusters: Codes, lists: Lists, rows: Indices, counted: Indices
) -> Float[np.ndarray, " rows"]:
    """The share of each row's neighbours that are `counted` rows of its cluster, less chance."""
    marked = np.full(len(clusters), -1)
    marked[counted] = clusters[counted]
    chance = (np.bincount(clusters[counted])[clusters[rows]] - 1) / (len(clusters) - 1)
    return (marked[lists[rows]] == clusters[rows, None]).mean(axis=1) - chance


def _candidates(clusters: Codes, here: Lists, there: Lists, rows: Indices) -> list[_Candidate]:
    """The clusters that keep under half as much of their cohesion as is usual, among these rows.

    Links to other rows must not count. Most links are mutual, so they would confirm themselves.
    """
    sizes = np.bincount(clusters[rows])
    own, other = (
        np.bincount(clusters[rows], _excess(clusters, x, rows, rows)) for x in (here, there)
    )
    is_isolated = own > _ISOLATED * sizes * len(rows) / len(clusters)
    kept = other.sum() / own.sum() if own.sum() > 0 else 1
    usual = np.clip(kept, _LEAST_USUAL * is_isolated, 1)
    chosen = (sizes >= _FEWEST_ROWS // 2) & (own > 0) & (other < usual * own / 2)
    return [
        _Candidate((usual[i] * own[i] - other[i]) / sizes[i] ** 0.5, clusters, int(i), usual[i])
        for i in np.flatnonzero(chosen)
    ]


def _distinct(candidates: list[_Candidate]) -> list[_Candidate]:
    """The strongest candidates, without those that are largely another again."""
    kept: list[_Candidate] = []
    for each in sorted(candidates, key=lambda x: -x.evidence):
        pairs = ((each.members, x.members) for x in kept)
        if all(4 * (x & y).sum() < min(x.sum(), y.sum()) for x, y in pairs):
            kept.append(each)
        if len(kept) == _MOST_GROUPS:
            break
    return kept


def _p_value(candidate: _Candidate, here: Lists, there: Lists, halves: Halves) -> float:
    rows = halves.held_out[candidate.members[halves.held_out]]
    everyone = np.arange(len(here))
    own, other = (_excess(candidate.clusters, x, rows, everyone) for x in (here, there))
    if own.sum() <= 0 or other.sum() >= candidate.usual * own.sum() / 2:
        return 1.0
    # Rows with no neighbour in the group all score alike, which hides how much such a count varies.
    expected = min(candidate.members.mean() + candidate.usual * own.mean(), 0.5)
    least = expected * (1 - expected) / here.shape[1]
    return halves.p_above_zero(candidate.usual * own - other, rows, _INFLATION, least)


def _in_whole_space(candidate: _Candidate, points: np.ndarray) -> Indices:
    """The cluster's rows, drawn again with all the features, the nearest to its centre first."""
    present, clusters = np.unique(candidate.clusters, return_inverse=True)
    centres = np.stack([points[clusters == i].mean(axis=0) for i in range(len(present))])
    nearest = (points @ centres.T - np.square(centres).sum(axis=1) / 2).argmax(axis=1)
    own = np.searchsorted(present, candidate.cluster)
    rows = np.flatnonzero(nearest == own)
    return rows[np.argsort(np.square(points[rows] - centres[own]).sum(axis=1), kind="stable")]


def close_in_one(
    x: np.ndarray,
    lists: tuple[Lists, Lists],
    search: Search,
    halves: Halves,
    alpha: float,
    rng: np.random.Generator,
) -> list[Group]:
    """The groups that are close in `x` alone. `lists` are its neighbours, then the other's."""
    if x.shape[1] < 2:
        return []
    points = _points(x, search)
    rotation = np.linalg.qr(rng.normal(size=(x.shape[1], min(x.shape[1], 2 * _PART_WIDTH))))[0]
    clustered, judging = np.array_split(points @ rotation.astype(np.float32), 2, axis=1)
    by_distance = dataclasses.replace(search, similarity="euclidean", center=False)
    here, there = np.asarray(by_distance.find(judging.copy(), 0).indices), lists[1]
    candidates = _distinct(
        [
            candidate
            for clusters in _clusterings(clustered, halves, rng)
            for candidate in _candidates(clusters, here, there, halves.explored)
        ]
    )
    # Twice, since the other model's groups are tested too.
    p_values = 2 * holm(np.array([_p_value(each, here, there, halves) for each in candidates]))
    groups = []
    for candidate, p_value in zip(candidates, p_values, strict=True):
        if p_value <= alpha and len(rows := _in_whole_space(candidate, points)):
            own, other = (float(np.isin(each[rows], rows).mean()) for each in lists)
            groups.append(Group(rows, own, other, p_value))
    return groups
