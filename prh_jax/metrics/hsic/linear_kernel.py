"""Linear CKA. HSIC(AAᵀ, BBᵀ) = ‖AᵀB‖², so tall layers need no n x n matrix.

`plan` chooses the cheapest of three forms for a grid or a null. `streamed_cka` scores one pair.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from prh_jax.backend import choices, devices, host
from prh_jax.metrics import inputs
from prh_jax.metrics.core import Job, Permutation, Plan
from prh_jax.metrics.hsic import folding, host_moments, kernels, panels
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.centring import Centring
from prh_jax.metrics.numerics.float32 import EPS, dot

# The most entries of a d x d product: 1 GiB, and two layers of width 16,384.
MAX_PRODUCT = 2**28
# A grid of fewer floating-point operations than this takes about a second.
_QUICK_GRID = 2**37


class Factor(NamedTuple):
    """Centred features F, which stand for their Gram matrix K = F Fᵀ."""

    rows: Float[Array, "n d"]
    sums: Float[Array, " n"] | None  # for the unbiased estimator: Σ K[i, j] over j ≠ i
    norm: Float[Array, ""]  # the score is divided by this; for CKA, sqrt(HSIC(K, K))

    def permuted(self, permutation: Permutation) -> "Factor":
        return Factor(
            self.rows[permutation], None if self.sums is None else self.sums[permutation], self.norm
        )


class Moments(NamedTuple):
    """What HSIC needs of some rows of two centred layers. `merge` adds more rows."""

    cross: Float[Array, "da db"]  # AᵀB
    terms: Float[Array, " 4"] | None  # the arguments of `kernels.unbiased_hsic`, if unbiased


def cross_product(a: Array, b: Array) -> Array:
    """aᵀb, with the rows sharded over the mesh."""
    padding = ((0, -len(a) % devices.device_count()), (0, 0))
    a, b = devices.shard_rows((jnp.pad(a, padding), jnp.pad(b, padding)))
    return devices.replicate(dot(a.T, b))


def _halves(x: Array) -> list[Array]:
    return jnp.array_split(x, 2 if x.shape[1] >= 128 else 1, axis=1)


def _product_by_halves(a: Array, b: Array) -> Array:
    """aᵀb. If a is b it is symmetric, and one of its four blocks need not be computed."""
    blocks = [[cross_product(x, y) for y in _halves(b)] for x in _halves(a)]
    if a is b and len(blocks) == 2:
        blocks[1][0] = blocks[0][1].T
    return jnp.block(blocks)


def as_factor(rows: Array, total: Array | None) -> Factor:
    """Centred rows as a `Factor`. The unbiased estimator needs `total`, the sum of all rows."""
    sums = None if total is None else (rows * (total - rows)).sum(axis=1)
    return Factor(rows, sums, jnp.float32(1))


def _centred(x: Array, unbiased: bool) -> Array:
    """`x` about its mean; or, as the unbiased estimator allows any origin, about a robust mean."""
    centre = centring.fit_traced(x)
    return (centring.trimmed(centre, centring.sample(x)) if unbiased else centre)(x)


def merge(first: Moments, second: Moments) -> Moments:
    """The moments of two disjoint sets of rows together."""
    if first.terms is None or second.terms is None:
        return Moments(first.cross + second.cross, None)
    # Σ K[i, j] L[i, j], over the pairs with one row in each set, is 2 ⟨A₁ᵀB₁, A₂ᵀB₂⟩.
    between = 2 * (first.cross * second.cross).sum()
    return Moments(first.cross + second.cross, (first.terms + second.terms).at[0].add(between))


def _terms(trace: Array, sums_a: Array, sums_b: Any) -> Array:
    return jnp.stack([trace, (sums_a * sums_b).sum(), sums_a.sum(), sums_b.sum()])


def _unbiased_moments(a: Factor, b: Factor) -> Moments:
    """Adds up K[i, j] L[i, j] over i ≠ j: within blocks of rows directly, between them by `merge`.

    Subtracting the diagonal from ‖AᵀB‖² would be quicker, but one huge activation makes the
    diagonal so large that float32 keeps nothing else of that sum.
    """
    size, shards = (
        min(max(min(a.rows.shape[1], b.rows.shape[1]) // 2, 32), 256),
        devices.device_count(),
    )
    same = a is b

    def blocks(x: Any) -> Array:
        padding = [(0, -len(x) % (size * shards))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(shards, -1, size, *x.shape[1:])

    def add_block(total: Moments, block: tuple[Array, ...]) -> tuple[Moments, None]:
        x, sums_x, y, sums_y = block[:2] * 2 if same else block
        trace = jnp.where(jnp.eye(size, dtype=bool), 0, dot(x, x.T) * dot(y, y.T)).sum()
        return merge(total, Moments(dot(x.T, y), _terms(trace, sums_x, sums_y))), None

    def on_device(device: Array, *parts: Array) -> Moments:
        cross = jnp.zeros((parts[0].shape[-1], parts[2].shape[-1]), jnp.float32)
        start = Moments(cross, jnp.zeros(4, jnp.float32))
        return jax.lax.scan(add_block, start, tuple(part[device] for part in parts))[0]

    cross, terms = devices.split_map(on_device, shards, *map(blocks, (*a[:2], *b[:2])))
    return functools.reduce(merge, map(Moments, cross, terms))


def moments_of(a: Factor, b: Factor, product: Callable = _product_by_halves) -> Moments:
    return Moments(product(a.rows, b.rows), None) if a.sums is None else _unbiased_moments(a, b)


def _trace_by_rows(a: Factor, b: Factor) -> Array:
    """Σ K[i, j] L[i, j] from blocks of Gram rows, for layers too wide for a d x d product."""
    n, same = len(a.rows), a is b
    count, size = kernels.row_blocks(n)

    def block(i: Array, a: Factor, b: Factor) -> Array:
        places = i * size + jnp.arange(size)
        rows = jnp.minimum(places, n - 1)
        gram = dot(a.rows, a.rows[rows].T)
        products = gram * (gram if same else dot(b.rows, b.rows[rows].T))
        own = (jnp.arange(n)[:, None] == rows) & (a.sums is not None)
        return jnp.where(own | (places >= n), 0, products).sum(axis=0).sum()

    return devices.split_map(block, count, a, b).sum()


def terms_of(moments: Moments) -> Array:
    """All that HSIC needs: the trace alone, or the four terms of the unbiased estimator."""
    return jnp.square(moments.cross).sum()[None] if moments.terms is None else moments.terms


def _pair_terms(a: Factor, b: Factor, product: Callable = _product_by_halves) -> Array:
    """`terms_of` two whole layers: by their d x d product, or by Gram rows if that is cheaper."""
    (n, width_a), width_b = a.rows.shape, b.rows.shape[1]
    if width_a * width_b <= min(MAX_PRODUCT, n * (width_a + width_b) // 2):
        return terms_of(moments_of(a, b, product))
    trace = _trace_by_rows(a, b)
    return trace[None] if a.sums is None else _terms(trace, a.sums, b.sums)


def hsic_of(terms: Array, n: Any) -> Array:
    trace, *others = terms
    return kernels.unbiased_hsic(trace, others[0], others[1], others[2], n) if others else trace


def norm_of(own: Array, n: Any) -> Array:
    """sqrt(HSIC(K, K)), given the terms of a layer with itself."""
    hsic = hsic_of(own, n)
    # The unbiased estimate is a difference. If only rounding is left of it, the score is NaN.
    return jnp.where(hsic > 32 * EPS * own[0], jnp.sqrt(hsic), jnp.nan)


@jax.jit(static_argnums=1)
def _prepare_factor(x: Array, unbiased: bool) -> Factor:
    rows = _centred(x, unbiased)
    factor = as_factor(rows, rows.sum(axis=0) if unbiased else None)
    return factor._replace(norm=norm_of(_pair_terms(factor, factor), len(x)))


def _u_centred(gram: Array, sums: Array, rows: Array, columns: Array) -> Array:
    """These entries of a Gram matrix, centred as the unbiased estimator needs them."""
    terms = kernels.centring_terms(sums, unbiased=True)
    own = rows[:, None] == columns
    return kernels.centre_block(gram, own, terms[rows], terms[columns], unbiased=True)


@jax.jit(static_argnums=1)
def _prepare_folded(x: Array, unbiased: bool) -> folding.Folded:
    rows, n = _centred(x, unbiased), len(x)
    gram, sums = folding.gram(rows), as_factor(rows, rows.sum(axis=0) if unbiased else None).sums
    if sums is not None:
        gram = folding.Folded(_u_centred(gram.entries, sums, jnp.arange(n), folding.columns(n)))
    norm = jnp.sqrt(gram.inner_product(gram))
    if sums is not None:
        norm = kernels.above_rounding(norm, kernels.centring_terms(sums, unbiased=True))
    return folding.Folded(gram.entries / norm)


@dataclasses.dataclass(frozen=True)
class ByFeatures(Plan[Factor]):
    """Keeps the centred features, and multiplies those of each pair under each permutation."""

    unbiased: bool

    def prepare(self, x: Matrix, side: int) -> Factor:
        return _prepare_factor(centring.whole(centring.widened(x)), self.unbiased)

    @staticmethod
    def compare(a: Factor, b: Factor) -> Array:
        return hsic_of(_pair_terms(a, b, cross_product), len(a.rows)) / a.norm / b.norm


class ByPanels(ByFeatures, panels.PanelPlan[Factor]):
    """Keeps the centred features, and computes their Gram matrices a panel at a time."""

    @staticmethod
    def gram_rows(state: Factor, rows: Array) -> Float[Array, "rows n"]:
        gram = dot(state.rows[rows], state.rows.T)
        if state.sums is not None:
            gram = _u_centred(gram, state.sums, rows, jnp.arange(len(state.rows)))
        return gram / state.norm


@dataclasses.dataclass(frozen=True)
class ByGrams(panels.PanelPlan[folding.Folded]):
    """Keeps half of each layer's Gram matrix, so that every product is taken once."""

    unbiased: bool

    stores_grams = True

    def prepare(self, x: Matrix, side: int) -> folding.Folded:
        return _prepare_folded(centring.whole(x), self.unbiased)

    @staticmethod
    def compare(a: folding.Folded, b: folding.Folded) -> Array:
        return a.inner_product(b)

    @staticmethod
    def gram_rows(state: folding.Folded, rows: Array) -> Float[Array, "rows n"]:
        return state.rows(rows)

    @classmethod
    def panel_rows(cls, state: folding.Folded, rows: Array) -> Float[Array, "rows width"]:
        return state.entries[rows] * folding.weights(len(state.entries))


def _grams_are_cheaper(job: Job, passes_over_b: int) -> bool:
    """Whether a job takes fewer operations through Gram matrices than through d x d products.

    `passes_over_b` is how many times b's Gram matrices would be computed.
    """
    widths_a, widths_b = job.widths_a, job.widths_b
    # Costs are per row and permutation. The products take 2 da db operations. Each of the row's n
    # Gram entries takes about 8 for each pair of layers, and 50 for each layer to move it.
    entry = 8 * len(widths_a) * len(widths_b) + 50 * len(widths_a + widths_b)
    computing = 2 * (sum(widths_a) + passes_over_b * sum(widths_b)) / job.repeats
    by_factors = 2 * sum(widths_a) * sum(widths_b)
    # A quick grid with no permutations would not repay compiling the further programs.
    costly = job.repeats > 1 or job.n * by_factors > _QUICK_GRID
    return costly and job.n * (entry + computing) < by_factors


def wants_grams(job: Job) -> bool:
    """Whether to store Gram matrices, the cheaper form for wide features or many permutations.

    Folded, they take at most 1.5 GiB, or else no more than the features that they stand for.
    """
    widths = job.widths_a + job.widths_b
    if len(widths) * job.n * folding.width(job.n) > 1.5 * 2**28:
        return folding.width(job.n) * len(widths) <= sum(widths)
    if job.n <= min(max(job.widths_a), max(job.widths_b)) or job.n * 2 <= max(widths):
        return True
    return _grams_are_cheaper(job, 1)


def can_stream(job: Job) -> bool:
    """Whether `streamed_cka`, which holds three d x d products, suits a pair."""
    return max(job.widths_a + job.widths_b) ** 2 <= MAX_PRODUCT


def plan(job: Job, unbiased: bool) -> Plan:
    if wants_grams(job):
        return ByGrams(unbiased)
    return (ByPanels if _grams_are_cheaper(job, panels.count(job)) else ByFeatures)(unbiased)


@jax.jit(static_argnums=3)
def origin_of(centre: Centring, sample: Array, n: Array, unbiased: bool) -> tuple[Centring, Any]:
    """The centring for every chunk, and for the unbiased estimator the centred rows' sum."""
    if not unbiased:
        return centre, None
    moved = centring.trimmed(centre, sample)
    return moved, n * (centre.offset - moved.offset) * centre.gain


@jax.jit
def _add_moments(pair: Any, before: Any, origins: list[tuple[Centring, Any]]) -> Any:
    """Adds one chunk of both layers to the moments of (a, b), (a, a) and (b, b)."""
    a, b = (as_factor(centre(x), total) for (centre, total), x in zip(origins, pair, strict=True))
    moments = (moments_of(a, b), moments_of(a, a), moments_of(b, b))
    return tuple(map(merge, before, moments)) if before else moments


@jax.jit
def _ratio(moments: tuple[Moments, ...], n: Array) -> Array:
    both, own_a, own_b = map(terms_of, moments)
    return hsic_of(both, n) / norm_of(own_a, n) / norm_of(own_b, n)


@jax.jit(static_argnums=2)
def _whole_cka(a: Array, b: Array, unbiased: bool) -> Array:
    # All three products read the same column halves, so XLA never writes a whole centred copy.
    first, second = _prepare_factor(a, unbiased), _prepare_factor(b, unbiased)
    return hsic_of(_pair_terms(first, second), len(a)) / first.norm / second.norm


def _on_host(a: Matrix, b: Matrix) -> Array | None:
    """Biased CKA in NumPy, or None if these arrays must go through JAX."""
    if not host.can_take(a, b) or any(x.dtype not in (np.float32, np.float64) for x in (a, b)):
        return None
    if (traces := host_moments.traces(np.asarray(a), np.asarray(b))) is None:
        return None
    both, own_a, own_b = traces
    return jax.device_put(np.float32(both / np.sqrt(own_a * own_b)))


def streamed_cka(a: Matrix, b: Matrix, unbiased: bool) -> Array:
    """Linear CKA of one pair. Long layers are read in chunks, and so are never copied whole."""
    if not unbiased and (score := _on_host(a, b)) is not None:
        return score
    if len(a) <= 2 * choices.rows_per_chunk() or inputs.is_traced(a, b):
        return _whole_cka(centring.whole(a), centring.whole(b), unbiased)
    n = np.float32(len(a))
    origins = [origin_of(centring.fit(x), centring.sample(x), n, unbiased) for x in (a, b)]
    moments = centring.accumulate(
        lambda pair, total: _add_moments(pair, total, origins),
        zip(centring.chunks(a), centring.chunks(b), strict=True),
    )
    return _ratio(moments, n)
