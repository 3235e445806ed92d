"""The pair terms of CKA and RSA, which are the cosine between two n x n matrices, K and L.

With both at unit norm and a score of s, the pair (i, j) adds K_ij L_ij to the numerator and its
squares to the norms, which moves the score by K_ij L_ij - s (K_ij² + L_ij²) / 2. Distance
correlation is the root of such a cosine.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int

from prh_jax.backend import float64
from prh_jax.metrics.cka import CKA
from prh_jax.metrics.core import Measure
from prh_jax.metrics.distance_correlation import DistanceCorrelation
from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.intervals.pair_terms import PairTerms, Terms
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.metrics.permutations import places_in
from prh_jax.metrics.rsa import RSA

Block = Float[np.ndarray, "rows n"]
# Computes these rows of an n x n matrix, in float64.
GramRows = Callable[[Indices], Block]

# Past this many rows, terms are computed for a random subset, each still paired with every row.
_MOST_ROWS = 4096
_BATCH_ENTRIES = 2**22
# The terms take several passes over a layer's Gram rows, so up to this many entries are kept. Up to
# 512 MB of those stay, for other pairs of layers that have one in common.
_KEPT_ENTRIES, SHARED_BYTES = 2**25, 2**29
# The rows on which the RBF kernel's width and RSA's ranks are estimated.
_REFERENCE_ROWS = 1024


def _batches(sample: Sample) -> list[Indices]:
    """The rows of a random subset of the units, in batches whose Gram rows take about 32 MB."""
    n, count = len(sample.units), sample.unit_count
    # Fewer than a few hundred units would leave the variance itself uncertain.
    wanted = max(_MOST_ROWS * count // n, 256)
    units = np.random.default_rng(sample.seed).permutation(count)[:wanted]
    size = max(_BATCH_ENTRIES * count // n**2, 1)
    return [sample.rows_of(units[start : start + size]) for start in range(0, len(units), size)]


def _diagonal(rows: Indices) -> tuple[Indices, Indices]:
    return np.arange(len(rows)), rows


def _once(gram: GramRows, batches: Sequence[Indices]) -> GramRows:
    """`gram`, cached if there is only one batch, since the terms take several passes over it."""
    if len(batches) > 1:
        return gram
    block = gram(batches[0])
    return lambda rows: block


def _kept(gram: GramRows, batches: Sequence[Indices]) -> GramRows:
    """`gram`, computed only once. Several batches are kept in float32, at a scale that it holds."""
    if len(batches) == 1:
        return _once(gram, batches)
    blocks = {}
    for rows in batches:
        block = gram(rows)
        scale = max(block.max(), -block.min(), np.finfo(float).tiny)
        blocks[rows[0]] = np.float32(block / scale), scale
    return lambda rows: np.multiply(*blocks[rows[0]], dtype=float)


def _reference(x: np.ndarray) -> np.ndarray:
    return x[np.random.default_rng(0).permutation(len(x))[:_REFERENCE_ROWS]]


def _products(x: np.ndarray, rows: Indices) -> Block:
    """x[rows] xᵀ. Given `x` itself and not a copy, NumPy computes only half of the products."""
    return float64.product(x if np.array_equal(rows, np.arange(len(x))) else x[rows], x.T)


def _linear(x: np.ndarray) -> GramRows:
    x = x - x.mean(axis=0, dtype=float)
    return lambda rows: _products(x, rows)


def _linear_in_float32(x: np.ndarray) -> GramRows:
    """`_linear` up to scale, in half the time. Removing the diagonal would expose its rounding."""
    x = x - x.mean(axis=0, dtype=float)
    x = (x / (np.abs(x).max() or 1)).astype(np.float32)
    return lambda rows: (x[rows] @ x.T).astype(float)


def _gaussian(x: np.ndarray, sigma: float | None) -> GramRows:
    x = x - x.mean(axis=0, dtype=float)
    if sigma is None:
        distances = scipy.spatial.distance.pdist(_reference(x))
        sigma = np.median(distances[distances > 0])
    x /= sigma
    halves = np.vecdot(x, x) / 2
    return lambda rows: np.expm1(_products(x, rows) - halves[rows, None] - halves)


def _distances(x: np.ndarray) -> GramRows:
    x = x - x.mean(axis=0, dtype=float)
    lengths = np.vecdot(x, x)
    return lambda rows: np.sqrt((lengths[rows, None] + lengths - 2 * _products(x, rows)).clip(0))


def _correlations(x: np.ndarray) -> GramRows:
    x = x - x.mean(axis=1, dtype=float, keepdims=True)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    # Rounded, so that correlations which differ only by the order of a sum tie.
    return lambda rows: (x[rows] @ x.T).round(10)


def _ranks(similarities: GramRows, n: int) -> GramRows:
    """RSA's matrix: each similarity's rank from -1/2 to 1/2, interpolated between quantiles."""
    some = _reference(np.arange(n))
    ordered = np.sort(similarities(some)[:, some][np.triu_indices(len(some), 1)])
    quantiles = ordered[np.linspace(0, len(ordered) - 1, 512).astype(int)]
    values, counts = np.unique(quantiles, return_counts=True)
    places = (counts.cumsum() - counts / 2) / counts.sum() - 0.5

    def gram(rows: Indices) -> Block:
        block = np.interp(similarities(rows), values, places)
        block[_diagonal(rows)] = 0
        return block

    return gram


def _centred(gram: GramRows, batches: Sequence[Indices], unbiased: bool) -> GramRows:
    """The matrix less its row and column means; for unbiased HSIC, without its diagonal."""

    def masked(block: Block, rows: Indices) -> Block:
        if unbiased:
            block[_diagonal(rows)] = 0
        return block

    seen = sum(map(len, batches))
    means: Any = sum(masked(gram(rows), rows).sum(axis=0) for rows in batches) / seen
    n = len(means)
    if unbiased:  # U-centring (Székely and Rizzo, 2014)
        offsets = (means - means.mean() * n / (2 * (n - 1))) * n / (n - 2)
    else:
        offsets = means - means.mean() / 2
    return lambda rows: masked(gram(rows) - offsets[rows, None] - offsets, rows)


def _gram(x: np.ndarray, batches: Sequence[Indices], measure: Measure, side: int) -> GramRows:
    """The matrix of one layer whose cosine with the other layer's is the measure's score."""
    if isinstance(measure, RSA):
        given = measure.is_given(side)
        return _ranks((lambda rows: -x[rows]) if given else _correlations(x), len(x))
    if isinstance(measure, DistanceCorrelation):
        return _centred(_distances(x), batches, unbiased=False)
    assert isinstance(measure, CKA)
    if measure.kernel == "rbf":
        return _centred(_gaussian(x, measure.sigma), batches, measure.unbiased)
    if measure.unbiased:
        return _centred(_linear(x), batches, unbiased=True)
    return _linear(x) if len(batches) == 1 else _linear_in_float32(x)


def _pair_classes(sample: Sample) -> Callable[[Indices], Int[np.ndarray, "rows n"]]:
    """A class for each pair of rows (i, j). The null permutes pairs only within their class."""
    n = len(sample.units)
    place = places_in(sample.units)
    groups = 0 if sample.groups is None else sample.groups
    kinds, kind = np.unique(groups * n + place, return_inverse=True)

    def classes(rows: Indices) -> np.ndarray:
        same_unit = sample.units[rows, None] == sample.units
        return 2 * (kind[rows, None] * len(kinds) + kind) + same_unit

    return classes


def _less_chance(gram: GramRows, batches: Sequence[Indices], sample: Sample) -> GramRows:
    """The matrix less its mean under the null. Two of these multiply to the score less chance."""
    classes = _once(_pair_classes(sample), batches)
    size = max(classes(rows).max() for rows in batches) + 1
    sums, counts = np.zeros((2, size))
    for rows in batches:
        sums += np.bincount(classes(rows).ravel(), gram(rows).ravel(), size)
        counts += np.bincount(classes(rows).ravel(), minlength=size)
    means = sums / np.maximum(counts, 1)
    return _once(lambda rows: gram(rows) - means[classes(rows)], batches)


def _for_leverage(sample: Sample, shares: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """A weight for each row's terms. `shares` is the row's fraction of ‖K‖² plus that of ‖L‖².

    A unit that holds a share h of the norms pulls the cosine towards itself, so its terms
    understate by 1 - h how far the score would move without it. With few units, or heavy tails,
    that makes an interval too narrow. This is the HC3 correction of MacKinnon and White (1985),
    relative to the mean share, which `Totals.variance` allows for.
    """
    leverage = np.bincount(sample.units, shares).clip(max=0.5)
    return ((1 - 2 / sample.unit_count) / (1 - leverage))[sample.units]


def _cosine_terms(
    sample: Sample,
    batches: Sequence[Indices],
    grams: Sequence[GramRows],
    factors: Sequence[GramRows],
) -> tuple[float, PairTerms]:
    """The value and the pair terms of ⟨factors[0], factors[1]⟩ / (‖grams[0]‖ ‖grams[1]‖)."""

    def parts(rows: Indices) -> tuple[Block, Block, Block]:
        blocks = {gram: gram(rows) for gram in {*grams, *factors}}
        squares_a, squares_b = (np.square(blocks[gram]) for gram in grams)
        return blocks[factors[0]] * blocks[factors[1]], squares_a, squares_b

    share = sum(map(len, batches)) / len(sample.units)
    columns: Any = (
        sum(np.array([part.sum(axis=0) for part in parts(rows)]) for rows in batches) / share
    )
    product, norm_a, norm_b = np.sum(columns, axis=1)
    weights = _for_leverage(sample, columns[1] / norm_a + columns[2] / norm_b)

    def terms(rows: Indices) -> Terms:
        products, squares_a, squares_b = parts(rows)
        moves = products - product / 2 * (squares_a / norm_a + squares_b / norm_b)
        moves *= weights[rows, None] * weights
        # A pair is two entries of the matrix. `PairTerms` halves the diagonal, which is one.
        return np.zeros(len(rows)), moves * (2 / np.sqrt(norm_a * norm_b))

    return product / np.sqrt(norm_a * norm_b), PairTerms(sample, batches, terms)


def _of_root(value: float, spread: PairTerms) -> PairTerms:
    """The terms of the square root of a statistic that has this `value`, by the delta method."""
    slope = 0.5 / np.sqrt(max(value, 1e-12))

    def terms(rows: Indices) -> Terms:
        own, pairs = spread.terms(rows)
        return slope * own, slope * pairs

    return dataclasses.replace(spread, terms=terms)


def terms(sample: Sample, measure: Measure, excess: bool) -> list[PairTerms]:
    """The terms of the score and, with `excess`, of the score less chance."""
    batches = _batches(sample)

    entries = sum(map(len, batches)) * len(sample.units)
    size = entries * (8 if len(batches) == 1 else 4)

    def gram_of(x: np.ndarray, side: int) -> GramRows:
        if len(batches) > 1 and entries > _KEPT_ENTRIES:
            return _gram(x, batches, measure, side)
        most = max(SHARED_BYTES // size, 1)
        return sample.work_on(
            side, lambda x: _kept(_gram(x, batches, measure, side), batches), most
        )

    grams = [gram_of(sample.a, 0), gram_of(sample.b, 1)]
    cosine, of_cosine = _cosine_terms(sample, batches, grams, grams)
    rooted = isinstance(measure, DistanceCorrelation)
    of_score = _of_root(cosine, of_cosine) if rooted else of_cosine
    if not excess:
        return [of_score]
    factors = [_less_chance(gram, batches, sample) for gram in grams]
    above, of_above = _cosine_terms(sample, batches, grams, factors)
    if rooted:
        return [of_score, of_score - _of_root(cosine - above, of_cosine - of_above)]
    return [of_score, of_above]
