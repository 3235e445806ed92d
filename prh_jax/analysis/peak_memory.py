"""Coarse upper bounds on the memory of a metric and of the probes, from the shapes alone.

Each bound counts the arrays that are held, and allows a fixed number of temporary copies.
`python -m benchmarks.memory` sets the bounds beside measured peaks.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from prh_jax.analysis.alignment import options
from prh_jax.backend import choices, devices, host, sharded, threads
from prh_jax.metrics import registry
from prh_jax.metrics.cka import CKA
from prh_jax.metrics.core import LARGE_LAYER, HostPlan, Job, Plan
from prh_jax.metrics.custom import CustomMeasure
from prh_jax.metrics.hsic import linear_kernel, panels
from prh_jax.metrics.intervals import kernel_terms
from prh_jax.metrics.svcca import SVCCA
from prh_jax.settings.common import Analysis

# A row of a table, as a DataFrame, as the text of a stage file and as read back from that.
TABLE_ROW_BYTES = 600


class Bytes(NamedTuple):
    """Bounds on two kinds of memory. On a CPU, whose one memory holds both, they add up."""

    host: float
    device: float


def shards(values: int) -> int:
    """Between how many devices a layer of so many values is sharded, to search or to probe it."""
    return devices.device_count() if sharded.outgrows_device(values) else 1


def _plan(name: str, job: Job, analysis: Analysis) -> Plan:
    with warnings.catch_warnings(action="ignore"):
        return registry.find(name, **options(name, analysis)).plan(job)


def _prepared(name: str, job: Job, analysis: Analysis) -> float:
    """Bytes of what the metric's plan keeps of all layers: neighbours, Gram matrices or columns."""
    measure = registry.find(name, **options(name, analysis))
    n, widths = job.n, job.widths_a + job.widths_b
    if isinstance(measure, CustomMeasure):
        custom = measure.metric
        # A user's metric gets its own copy of each layer, and of a permuted one.
        return 2 * sum(4 * n * w + (custom.memory(n, w) if custom.memory else 0) for w in widths)
    plan = _plan(name, job, analysis)
    if measure.neighbours:
        # Each layer's lists; the interval's sparse matrices; the candidates that are ranked again.
        return (analysis.k + 4) * (n * (32 * len(widths) + 600) + 256 * max(widths))
    if plan.accepts_sharded:  # the shards, a copy of each for the RBF kernel, and d x d products
        return 8 * n * sum(widths) / devices.device_count() + 16 * max(widths) ** 2
    if not isinstance(plan, panels.PanelPlan):
        columns = 4 * n * sum(min(w, measure.components() or w) for w in widths)
        # A grid stacks the layers that it compares at once. Only a lone CPU bounds the stacks.
        is_bounded = isinstance(plan, HostPlan) or host.can_take()
        stacks = 5 * (min(columns, 4 * LARGE_LAYER) if is_bounded else columns)
        svd = 32 * min(n, max(widths)) * max(widths) if measure.fitted else 0
        return columns + stacks + svd
    # Each stream computes a block of rows of all of b's Gram matrices, and lists their partners.
    tiles = 16 * panels.block_rows(n, job.widths_b) * (n * len(job.widths_b) + 4 * job.repeats)
    if plan.stores_grams:
        entry = 3 if isinstance(plan, linear_kernel.ByGrams) else 10  # only those are folded
        return n**2 * (entry * len(widths) + 10) + threads.streams() * tiles
    count = panels.count(job)
    kept = 4 * n * sum(widths if count > 1 else job.widths_b)
    return kept + 2 * n**2 * (len(job.widths_a) + 1) / count + threads.streams() * tiles


def metric(name: str, job: Job, analysis: Analysis, block: int = 1) -> Bytes:
    """Bytes for a layer grid, its permutation null and an interval.

    `block` is the most rows that are permuted as one unit. A job that the metric refuses raises
    the metric's own `ValueError`.
    """
    measure, n, streams = registry.find(name), job.n, threads.streams()
    layer, pairs = n * max(job.widths_a + job.widths_b), len(job.widths_a) * len(job.widths_b)
    # Copies of a layer as it is centred or searched. Streams prepare small layers side by side.
    working: float = 4 * (6 * layer + 2 * streams * min(layer, LARGE_LAYER))
    if measure.neighbours or isinstance(measure, CKA | SVCCA):  # SVCCA reads a chunk at a time
        working /= shards(layer)
    null = job.repeats * 32 * (n + pairs) + TABLE_ROW_BYTES * (job.repeats + pairs)
    grid = _prepared(name, job, analysis) + null
    if measure.costly_interval:  # each stream scores the best pair again, on half of the rows
        half = Job(max(n // 2, min(n, 16)), (max(job.widths_a),), (max(job.widths_b),))
        interval = streams * _prepared(name, half, analysis) + 8 * n * analysis.subsamples
        grid, in_numpy = max(grid, interval), 0
    else:  # a dozen float64 tiles of an n x n matrix, each of whole blocks
        tiles = 100 * min(max(2**22, n * block), n * n)
        kept = min(8 * n * n * len(job.widths_a + job.widths_b), kernel_terms.SHARED_BYTES)
        in_numpy = 0 if measure.neighbours else tiles + kept
    scoring = working + streams * measure.scratch_bytes(job) + grid
    # The interval follows the grid, and so reuses its memory if they have the same.
    beyond = max(in_numpy - grid, 0)
    if isinstance(_plan(name, job, analysis), HostPlan | CustomMeasure):
        return Bytes(scoring + beyond, 0)
    return Bytes(beyond if choices.devices_share_host_memory() else in_numpy, scoring)


def probes(n: int, widths: Sequence[int], problems: int, folds: int) -> int:
    """Bytes to cross-validate a model's layers, with a binary problem for each target and class."""
    width = max(widths)
    # Float64 copies of a layer and its SVD; each problem's scores and its solver's history.
    values = 20 * n * width + problems * (16 * n + 60 * width) + 2 * n * folds
    return 4 * values * min(threads.streams(), len(widths)) // shards(n * width)
