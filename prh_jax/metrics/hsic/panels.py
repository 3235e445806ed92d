"""The null of a kernel metric: Σ A[i, j] B[o[i], o[j]] for many orders o and all pairs of layers.

Under an order o, row i of a's kernel meets row o[i] of b's. So a *panel* of a's rows is kept, b's
rows are taken a block at a time, and each block serves every order that pairs one of its rows with
a row of the panel. Kernels that are too large to store are computed as they are needed: a's once,
and b's once for each panel.

A symmetric kernel is *folded*. Row i keeps only the n // 2 + 1 entries from its diagonal onwards,
wrapping round, which list each pair once. That halves both the panel and the arithmetic.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import choices, devices, threads
from prh_jax.metrics.core import Job, dot, round_up

# `rows_of(layer, rows)`: those rows of a prepared layer's centred kernel, scaled to unit norm.
KernelRows = Callable[[Any, Int[Array, " rows"]], Float[Array, "rows n"]]
Panel = Float[Array, "P La width"]

# The entries of a panel, 1 GiB, and of a block of rows in all of a side's layers, 128 MB. Both
# grow once the features are many times as large.
PANEL_ENTRIES = 2**28
BLOCK_ENTRIES = 2**25


def _width(n: int, symmetric: bool) -> int:
    return n // 2 + 1 if symmetric else n


def count(job: Job, symmetric: bool = True) -> int:
    """How many panels a's kernels make. A single one can take the room of a's prepared layers."""
    needed = len(job.widths_a) * job.n * _width(job.n, symmetric)
    features = job.n * sum(job.widths_a)
    return 1 if needed <= 1.5 * features else -(-needed // max(PANEL_ENTRIES, features // 2))


def block_rows(n: int, widths: Sequence[int]) -> int:
    """The rows of a block. A product with few of them spends its time reading the layer."""
    room = max(BLOCK_ENTRIES, n * sum(widths) // 16)
    # One layer's rows are also kept to 16 MB, since computing them takes several times their size.
    most = max(min(room // len(widths), 2**22) // n, 1)
    return -(-n // round_up(-(-n // most), threads.streams()))


def _onwards(twice: Array, start: Array, width: int) -> Array:
    """Entries from `start`, wrapping round, of a last axis that is written out twice."""
    return jax.lax.dynamic_slice_in_dim(twice, start, width, axis=-1)


@jax.jit(static_argnums=(0, 3, 4))
def _rows(rows_of: KernelRows, layer: Any, start: Array, size: int, n: int) -> Array:
    """[size, n]. Places past the end repeat the last row."""
    return rows_of(layer, jnp.minimum(start + jnp.arange(size), n - 1))


@jax.jit(static_argnums=(0, 5, 6), donate_argnums=1)
def _with_layer(
    null: "Null", panel: Panel, place: Array, layer: Any, start: Array, size: int, n: int
) -> Panel:
    """The panel, with one layer's rows from `start` written at that layer's `place`."""
    width = panel.shape[2]
    # A folded entry stands for its mirror image too, unless that is listed as well.
    weights = np.where(null.symmetric & (2 * np.arange(width) % n > 0), 2, 1).astype(np.float32)

    def block(i: Array, layer: Any, start: Array) -> Array:
        rows = _rows(null.rows_of, layer, start + i * size, size, n)
        fold = jax.vmap(functools.partial(_onwards, width=width))
        return fold(jnp.tile(rows, 2), start + i * size + jnp.arange(size)) * weights

    folded = devices.split_map(block, len(panel) // size, layer, start).reshape(-1, 1, width)
    return devices.replicate(jax.lax.dynamic_update_slice_in_dim(panel, folded, place, axis=1))


def _panel(
    null: "Null", job: Job, layers: Iterable[Any], start: int, blocks: int, size: int
) -> Panel:
    shape = blocks * size, len(job.widths_a), _width(job.n, null.symmetric)
    panel = jnp.zeros(shape, jnp.float32)
    for place, layer in enumerate(layers):
        panel = jax.block_until_ready(_with_layer(null, panel, place, layer, start, size, job.n))
    return panel


def _meetings(partners: Int[np.ndarray, "rows K"], first: int, end: int, room: int) -> tuple:
    """Each (row of a block, order, row of a) whose last is in a panel, padded; and their count."""
    row, order = np.nonzero((first <= partners) & (partners < end))
    listed = np.stack([row, order, partners[row, order]]).astype(np.int32)
    return np.pad(listed, ((0, 0), (0, room - len(row)))), np.int32(len(row))


@jax.jit
def _against_block(
    panel: Panel,
    panel_start: Array,
    rows_b: list[Float[Array, "rows n"]],
    orders_twice: Int[Array, "K 2n"],
    meetings: tuple[Array, Array],
) -> Float[Array, "K La Lb"]:
    """The part of each order's scores that comes from the panel and from one block of b's rows."""
    n, width, shares = orders_twice.shape[1] // 2, panel.shape[2], devices.device_count()
    step = min(max(choices.kernel_entries_per_block() // n, 1), meetings[0].shape[1])
    # With b's layers innermost one gather moves them all, and one product compares every pair.
    block = jnp.stack(rows_b).reshape(len(rows_b), -1).T

    def share(first: Array, panel: Array, block: Array, orders: Array, *others: Array) -> Array:
        listed, length, panel_start = others

        def columns(order: Array, partner: Array) -> Array:
            return jax.lax.dynamic_slice(orders, (order, partner), (1, width))[0]

        def add(i: Array, total: Array) -> Array:
            places = (first + i * shares) * step + jnp.arange(step)
            row, order, partner = listed[:, jnp.minimum(places, length - 1)]
            moved = block.at[row[:, None] * n + jax.vmap(columns)(order, partner)].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )
            products = dot(panel[partner - panel_start], moved)
            return total.at[order].add(jnp.where((places < length)[:, None, None], products, 0))

        total = jnp.zeros((len(orders), panel.shape[1], block.shape[1]), jnp.float32)
        return jax.lax.fori_loop(0, -(-length // (step * shares)), add, total)

    totals = devices.split_map(share, shares, panel, block, orders_twice, *meetings, panel_start)
    return devices.replicate(totals.sum(axis=0))


@dataclasses.dataclass(frozen=True)
class Null:
    """A `Plan.null` for the layers whose kernels `rows_of` gives."""

    rows_of: KernelRows
    symmetric: bool = True

    def __call__(
        self, job: Job, a: Iterable[Any], b: Sequence[Any], orders: Any
    ) -> Float[np.ndarray, "K La Lb"]:
        """If one panel holds all of a's kernels, each of its layers is read once and let go."""
        n, panels = job.n, count(job, self.symmetric)
        a = a if panels == 1 else list(a)
        twice, partners = jnp.asarray(np.tile(orders, 2)), np.argsort(orders, axis=1).T
        size_a, size_b = block_rows(n, job.widths_a), block_rows(n, job.widths_b)
        blocks = -(-n // (panels * size_a))

        def against_block(panel: Panel, first: int, start: int) -> np.ndarray:
            meetings = _meetings(
                partners[start : start + size_b], first, first + len(panel), size_b * len(orders)
            )
            rows_b = [_rows(self.rows_of, layer, start, size_b, n) for layer in b]
            part = _against_block(panel, first, rows_b, twice, meetings)
            return np.asarray(jax.block_until_ready(part), np.float64)

        total = np.zeros((len(orders), len(job.widths_a), len(b)))
        for first in range(0, n, blocks * size_a):
            panel = _panel(self, job, a, first, blocks, size_a)
            against = functools.partial(against_block, panel, first)
            total += sum(threads.concurrently(against, range(0, n, size_b)))
            panel.delete()  # before the next is made
        return total.astype(np.float32)
