"""The permutation null of a Gram-matrix metric: Σ A[i, j] B[p[i], p[j]] for many permutations p.

Under p, row i of a's Gram matrix A is multiplied by row p[i] of b's, B. A *panel* is as many rows
of A, in all of a's layers, as fit in memory. B is read a block of rows at a time, and each block
serves every permutation that pairs one of its rows with a row of the panel. So matrices that are
too large to store are computed only a few times: A once, and B once for each panel.

A panel holds a symmetric matrix folded (see `folding`), which halves its size and the arithmetic.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices, devices, threads
from prh_jax.metrics.core import Grids, Job, Permutations, Plan, State
from prh_jax.metrics.hsic import folding
from prh_jax.metrics.numerics.float32 import dot, round_up

GramRows = Callable[[State, Int[Array, " rows"]], Float[Array, "rows n"]]
Panel = Float[Array, "P La width"]

# The entries of a panel, 1 GiB, and of a block of rows in all of a side's layers, 32 MB. Both
# grow once the features are many times as large.
PANEL_ENTRIES = 2**28
BLOCK_ENTRIES = 2**23


class PanelPlan(Plan[State]):
    """A plan whose score is the inner product of two n x n matrices, so that `scores` suits it."""

    symmetric = True

    @staticmethod
    @abc.abstractmethod
    def gram_rows(state: State, rows: Int[Array, " rows"]) -> Float[Array, "rows n"]:
        """These rows of a layer's matrix, centred and scaled. It is static, as `compare` is."""

    @classmethod
    def panel_rows(cls, state: State, rows: Int[Array, " rows"]) -> Float[Array, "rows width"]:
        """`gram_rows` from the diagonal onwards; if symmetric, folded and weighted."""
        whole = cls.gram_rows(state, rows)
        n = whole.shape[1]
        turned = folding.from_diagonal(jnp.tile(whole, 2), rows, _width(n, cls.symmetric))
        return turned * folding.weights(n) if cls.symmetric else turned


def _width(n: int, symmetric: bool) -> int:
    return folding.width(n) if symmetric else n


def count(job: Job, symmetric: bool = True) -> int:
    """How many panels a's Gram matrices take.

    A lone panel may exceed `PANEL_ENTRIES`, since a's prepared layers are freed as it is filled.
    """
    needed = len(job.widths_a) * job.n * _width(job.n, symmetric)
    features = job.n * sum(job.widths_a)
    return 1 if needed <= 1.5 * features else -(-needed // max(PANEL_ENTRIES, features // 2))


def block_rows(n: int, widths: Sequence[int]) -> int:
    """How many Gram rows to compute at once. With few, the time goes on reading the features."""
    room = max(BLOCK_ENTRIES, n * sum(widths) // 16)
    # One layer's rows are also kept to 16 MB, since computing them takes several times their size.
    most = max(min(room // len(widths), 2**22) // n, 1)
    return -(-n // round_up(-(-n // most), threads.streams()))


@jax.jit(static_argnums=(0, 3, 4))
def _block(gram_rows: GramRows[State], state: State, start: Array, size: int, n: int) -> Array:
    """`size` Gram rows from `start`. Rows past the end repeat the last, to keep one shape."""
    return gram_rows(state, jnp.minimum(start + jnp.arange(size), n - 1))


@jax.jit(static_argnums=(0, 5, 6), donate_argnums=1)
def _with_layer(
    panel_rows: GramRows[State],
    panel: Panel,
    layer: Array,
    state: State,
    start: Array,
    size: int,
    n: int,
) -> Panel:
    """The panel, with `panel[:, layer]` set to that layer's Gram rows from `start` onwards."""

    def block(i: Array, state: State, start: Array) -> Array:
        return _block(panel_rows, state, start + i * size, size, n)

    rows = devices.split_map(block, len(panel) // size, state, start).reshape(len(panel), 1, -1)
    return devices.replicate(jax.lax.dynamic_update_slice_in_dim(panel, rows, layer, axis=1))


def _panel(
    plan: PanelPlan[State], job: Job, states: Iterable[State], start: int, blocks: int, size: int
) -> Panel:
    shape = blocks * size, len(job.widths_a), _width(job.n, plan.symmetric)
    panel = jnp.zeros(shape, jnp.float32)
    for layer, state in enumerate(states):
        panel = _with_layer(plan.panel_rows, panel, layer, state, start, size, job.n)
        panel.block_until_ready()
    return panel


def _row_pairs(
    partners: Int[np.ndarray, "rows K"], first: int, end: int, room: int
) -> tuple[Int[np.ndarray, "3 room"], np.int32]:
    """Lists the products that a block of B's rows makes with the panel of A's rows first:end.

    `partners[r, p]` is the row of A that permutation p pairs with row r of the block. Returns a
    column (r, p, row of A) for each partner that is in the panel, and the number of columns. The
    list is padded to `room`, so that every block uses the same compiled program.
    """
    row, permutation = np.nonzero((first <= partners) & (partners < end))
    listed = np.stack([row, permutation, partners[row, permutation]]).astype(np.int32)
    return np.pad(listed, ((0, 0), (0, room - len(row)))), np.int32(len(row))


@jax.jit
def _against_block(
    panel: Panel,
    panel_start: Array,
    rows_b: list[Float[Array, "rows n"]],
    twice: Int[Array, "K 2n"],
    row_pairs: tuple[Array, Array],
) -> Float[Array, "K La Lb"]:
    """What the panel and one block of B's rows add to each permutation's scores.

    `twice` holds each permutation twice over, so that a slice of it can wrap round.
    """
    n, width, shards = twice.shape[1] // 2, panel.shape[2], devices.device_count()
    step = min(max(choices.kernel_entries_per_block() // n, 1), row_pairs[0].shape[1])
    # With b's layers innermost one gather moves them all, and one product compares every pair.
    # Past a vector's worth of layers, whole vectors are quicker to gather and to multiply.
    padding = [jnp.zeros_like(rows_b[0])] * (-len(rows_b) % 8 if len(rows_b) > 8 else 0)
    block = jnp.stack(rows_b + padding).reshape(len(rows_b + padding), -1).T

    def on_device(device: Array, panel: Array, block: Array, twice: Array, *others: Array) -> Array:
        listed, length, panel_start = others

        def columns(permutation: Array, partner: Array) -> Array:
            return jax.lax.dynamic_slice(twice, (permutation, partner), (1, width))[0]

        def add(i: Array, total: Array) -> Array:
            places = (device + i * shards) * step + jnp.arange(step)
            row, permutation, partner = listed[:, jnp.minimum(places, length - 1)]
            moved = block.at[row[:, None] * n + jax.vmap(columns)(permutation, partner)].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )
            products = dot(panel[partner - panel_start], moved)
            return total.at[permutation].add(jnp.where(places[:, None, None] < length, products, 0))

        total = jnp.zeros((len(twice), panel.shape[1], block.shape[1]), jnp.float32)
        return jax.lax.fori_loop(0, -(-length // (step * shards)), add, total)

    totals = devices.split_map(on_device, shards, panel, block, twice, *row_pairs, panel_start)
    return devices.replicate(totals.sum(axis=0)[..., : len(rows_b)])


def scores(
    plan: PanelPlan[State],
    job: Job,
    a: Iterable[State],
    b: Sequence[State],
    permutations: Permutations,
) -> Grids:
    """A grid for each permutation. If one panel is enough, `a` is read once, a state at a time."""
    n, panels = job.n, count(job, plan.symmetric)
    a = a if panels == 1 else list(a)
    twice, partners = jnp.asarray(np.tile(permutations, 2)), np.argsort(permutations, axis=1).T
    size_a, size_b = block_rows(n, job.widths_a), block_rows(n, job.widths_b)
    blocks, room = -(-n // (panels * size_a)), size_b * len(permutations)

    def against_block(panel: Panel, first: int, start: int) -> np.ndarray:
        row_pairs = _row_pairs(partners[start : start + size_b], first, first + len(panel), room)
        rows_b = [_block(plan.gram_rows, state, start, size_b, n) for state in b]
        part = _against_block(panel, first, rows_b, twice, row_pairs)
        return np.asarray(jax.block_until_ready(part), np.float64)

    total = np.zeros((len(permutations), len(job.widths_a), len(b)))
    for first in range(0, n, blocks * size_a):
        panel = _panel(plan, job, a, first, blocks, size_a)
        against = functools.partial(against_block, panel, first)
        total += sum(threads.concurrently(against, range(0, n, size_b)))
        panel.delete()  # or two panels would be held while the next is made
    return total.astype(np.float32)
