"""The pair terms (see `pair_terms`) of the metrics that compare lists of neighbours.

Adding a row changes such a score in three ways. It brings a score of its own. It enters other rows'
lists, where it may match the other side's. And each time it enters a list it pushes out the k-th
neighbour, which might have matched: that loss is estimated as the mean over the ranks near k.
"""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy
from jaxtyping import Bool, Float

from prh_jax.metrics.cknna import CKNNA
from prh_jax.metrics.core import score_pair
from prh_jax.metrics.cycle_knn import CycleKNN
from prh_jax.metrics.intervals.pair_terms import PairTerms
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.metrics.knn import NeighbourMeasure
from prh_jax.metrics.mutual_knn import MutualKNN
from prh_jax.metrics.neighbours import Search

# [n, n]: entry (i, j) is about row j as a neighbour of row i.
Edges: TypeAlias = "scipy.sparse.csr_array"


class Graph(NamedTuple):
    """One layer's k-nearest-neighbour graph."""

    edges: Edges  # 1 for each of a row's k neighbours
    boundary: Edges  # weights that sum to 1 over the row's neighbours of rank near k

    def displaced(self, worth: Edges) -> Edges:
        """For each edge (i, j), the `worth` that row i loses as j pushes out its k-th neighbour."""
        return _by_row((self.boundary * worth).sum(axis=1), self.edges)


class Sum(NamedTuple):
    """A score that is a sum over rows: `own[i]` is row i's part, and row j adds `effects[i, j]`."""

    own: Float[np.ndarray, " n"]
    effects: Edges


def _by_row(factors: Float[np.ndarray, " n"], edges: Edges) -> Edges:
    """`edges`, with row i multiplied by `factors[i]`."""
    scaled = edges.tocsr(copy=True)
    scaled.data = scaled.data * factors.repeat(np.diff(scaled.indptr))
    return scaled


def _edges(lists: np.ndarray, values: Any = 1.0) -> Edges:
    """[n, k] lists of neighbours as a sparse matrix with these values."""
    n, k = lists.shape
    values = np.broadcast_to(values, lists.shape).ravel()
    return scipy.sparse.csr_array((values, (np.arange(n).repeat(k), lists.ravel())), shape=(n, n))


def _graph(x: np.ndarray, side: int, sample: Sample, search: Search) -> Graph:
    """Searches about k / 3 ranks past k, to see what lies on both sides of the lists' end."""
    ruled_out = 1 if sample.exclude is None else np.bincount(sample.exclude).max()
    k, extra = search.k, max(search.k // 3, 1)
    longer = dataclasses.replace(search, k=min(k + extra, len(x) - ruled_out))
    lists = np.asarray(longer.checked(len(x)).find(x, side).indices)
    around = lists[:, k - extra :]
    return Graph(_edges(lists[:, :k]), _edges(around, 1 / around.shape[1]))


def _shared(a: Graph, b: Graph, scores: Float[np.ndarray, " n"] | None) -> Sum:
    """The `Sum` of mutual kNN, or of a metric whose row `scores` grow with shared neighbours.

    A row's score is credited in equal parts to the neighbours that both sides list.
    """
    shared = a.edges * b.edges
    counts = shared.sum(axis=1)
    if scores is None:
        worth = 1 / a.edges.sum(axis=1)
    else:
        usual = scores.sum() / max(counts.sum(), 1)
        worth = np.where(counts > 0, scores / np.maximum(counts, 1), usual)
    effects = shared - a.displaced(b.edges) - b.displaced(a.edges)
    return Sum(worth * counts, _by_row(worth, effects))


def _cycles(a: Graph, b: Graph) -> Sum:
    """The `Sum` of cycle kNN, where a row scores 1 if any of its neighbours lists it back.

    One more such neighbour is worth the slope of the rows' scores regressed on their number.
    """
    back = a.edges * b.edges.T
    ways = back.sum(axis=1)
    scores = 1.0 * (ways > 0)
    worth = np.cov(scores, ways)[0, 1] / ways.var(ddof=1) if ways.var() else 0.0
    return Sum(scores, worth * (back - a.displaced(b.edges.T) - b.displaced(a.edges.T)))


def _similarities(x: np.ndarray, graph: Graph, similarity: str, center: bool) -> Edges:
    """CKNNA's similarity of rows i and j, at each entry (i, j) where row j lists row i."""
    x = x.astype(float)
    x = x - x.mean(axis=0) if center or similarity == "euclidean" else x
    scale = np.linalg.norm(x, axis=1, keepdims=True) if similarity == "cosine" else np.abs(x).max()
    x /= np.where(scale > 0, scale, 1)
    lists = graph.edges.indices.reshape(len(x), -1)
    return _edges(lists, np.stack([np.vecdot(x, x[slot]) for slot in lists.T], axis=1)).T


def _cknna(sample: Sample, a: Graph, b: Graph, search: Search) -> Sum:
    """The `Sum` of CKNNA, by HSIC's leading term: pairs that list each other on both sides."""
    kernel_a = _similarities(sample.a, a, search.similarity, search.center)
    kernel_b = _similarities(sample.b, b, search.similarity, search.center)

    def hsic(products: Edges, matched: Edges, displaced: Edges) -> Sum:
        # An edge that leaves a list takes the entries (i, j) and (j, i) with it.
        return Sum((products * matched).sum(axis=1), products * matched - 2 * displaced)

    both = kernel_a * kernel_b
    cross = hsic(both, a.edges * b.edges, a.displaced(both * b.edges) + b.displaced(both * a.edges))
    own_a = hsic(kernel_a**2, a.edges, a.displaced(kernel_a**2))
    own_b = hsic(kernel_b**2, b.edges, b.displaced(kernel_b**2))
    # The derivatives of cross / sqrt(own_a own_b), with each sum as a mean over rows.
    mean, mean_a, mean_b = (part.own.mean() for part in (cross, own_a, own_b))
    weights = np.array([1, -mean / mean_a / 2, -mean / mean_b / 2]) / np.sqrt(mean_a * mean_b)
    parts = zip(cross, own_a, own_b, strict=True)
    return Sum(*(x * weights[0] + y * weights[1] + z * weights[2] for x, y, z in parts))


def terms(sample: Sample, measure: NeighbourMeasure) -> PairTerms:
    measure = dataclasses.replace(measure, seed=sample.seed)
    a = sample.work_on(0, lambda x: _graph(x, 0, sample, measure))
    b = sample.work_on(1, lambda x: _graph(x, 1, sample, measure))
    if isinstance(measure, CKNNA):
        return _pair_terms(sample, _cknna(sample, a, b, measure))
    if isinstance(measure, CycleKNN):
        # This is a proportion. Even if all n rows score, up to 3 / n may fail (rule of three).
        return _pair_terms(sample, _cycles(a, b), least=(1.5 / len(sample.a)) ** 2)
    if isinstance(measure, MutualKNN):
        return _pair_terms(sample, _shared(a, b, None))
    scores = score_pair(type(measure), sample.a, sample.b, per_row=True, **vars(measure))
    return _pair_terms(sample, _shared(a, b, np.asarray(scores, float)))


def overlaps(sample: Sample, search: Search) -> Sum:
    """The `Sum` of mutual kNN, whose `own` is each row's share of common neighbours."""
    return _shared(_graph(sample.a, 0, sample, search), _graph(sample.b, 1, sample, search), None)


def terms_of_subset(
    sample: Sample, whole: Sum, chosen: Bool[np.ndarray, " n"], least: float
) -> PairTerms:
    """The terms of the `chosen` rows' mean score. Their neighbours may be any rows."""
    weights = chosen / chosen.mean()
    effects = _by_row(weights, whole.effects)
    effects.eliminate_zeros()
    own = weights * (whole.own - whole.own[chosen].mean())
    return _pair_terms(sample, Sum(own, effects), least)


def _pair_terms(sample: Sample, score: Sum, least: float = 0) -> PairTerms:
    (own, effects), n = score, len(score.own)
    # `own` includes the neighbours' effects, which move into `pairs` and must not count twice.
    own, pairs = (own - effects.sum(axis=1)) / n, scipy.sparse.csr_array(effects + effects.T) / n
    # Centres the terms, or a large unit would seem to raise the score merely by its size. A pair
    # within a unit is in that unit's total once, and any other pair is in two units' totals.
    entries = pairs.tocoo()
    inside = entries.data[sample.units[entries.row] == sample.units[entries.col]].sum()
    own -= own.mean() + (pairs.sum() - inside / 2) / n
    return PairTerms(sample, [np.arange(n)], lambda rows: (own[rows], pairs[rows]), least)
