"""The peak memory of each metric and of the probes, from the shapes alone.

Each formula counts the arrays that are alive together, in 4-byte values. The factors include the
copies that XLA makes, and were set from measured peaks: `python -m benchmarks.memory` checks them.
"""

import warnings
from collections.abc import Sequence

from prh_jax.analysis.alignment import options
from prh_jax.backend import threads
from prh_jax.metrics import Metric, registry
from prh_jax.metrics.core import LARGE_LAYER, Footprint, Job, usual_width
from prh_jax.metrics.hsic import panels
from prh_jax.metrics.search import host_tiles
from prh_jax.settings.common import Analysis

# The kernels that are computed in blocks of rows hold a few blocks of this many values.
_BLOCK = 2**22
# A row of a table, as a DataFrame, as the text of a stage file and as read back from that.
TABLE_ROW_BYTES = 600


def neighbour_search(n: int, width: int, k: int) -> int:
    """Bytes to find one layer's neighbours: the points, a block of scores and the candidates."""
    width = usual_width(width)
    return 4 * (n * (6 * width + 400 + 8 * k) + 64 * k * width) + host_tiles.tile_bytes(n)


def _neighbours(job: Job, k: int, streams: int) -> int:
    widths = job.widths_a + job.widths_b
    searches = neighbour_search(job.n, max(widths), k) * _prepared_at_once(job, streams)
    compared = _stacked(job, [k] * len(job.widths_a))
    return searches + 4 * job.n * (3 * k * len(widths) + 4 * streams * compared)


def _prepared_at_once(job: Job, streams: int) -> int:
    """`core.prepare_all` takes large layers one at a time."""
    return 1 if job.n * max(job.widths_a + job.widths_b) > LARGE_LAYER else streams


def _stacked(job: Job, columns: Sequence[int]) -> int:
    """How many of these layers' columns are compared at once: `grid` bounds a CPU's stacks."""
    most = max(*columns, 2**24 // job.n) if threads.streams() > 1 else sum(columns)
    return min(sum(columns), most)


def _product(n: int, width_a: int, width_b: int) -> int:
    """The values of Aᵀ B, or of the blocks of kernel rows that replace it for very wide layers."""
    whole = width_a * width_b
    return whole if whole <= min(2**28, 2 * n * (width_a + width_b)) else 4 * max(_BLOCK, 64 * n)


def _factors(job: Job, streams: int) -> int:
    """Metrics that keep an [n, width] matrix of each layer, and multiply those of each pair."""
    n, a, b = job.n, job.widths_a, job.widths_b
    stack, widest = _stacked(job, a), max(a + b)
    # The matrices, and the copies made to centre and to stack them.
    kept = n * (sum(a + b) + 4 * _stacked(job, a + b)) + 2 * _product(n, widest, widest)
    # Each stream transposes a stack of a's, and permutes one of b's.
    each = n * (stack + max(b)) + 2 * _product(n, stack, max(b))
    return 4 * (kept + streams * each)


def _decomposition(job: Job, streams: int) -> int:
    """The QR and singular value decompositions of the widest layer."""
    width = max(job.widths_a + job.widths_b)
    rows, rank = min(job.n, max(2**13, 9 * width)), min(job.n, width)
    return 4 * (4 * rows * width + 4 * rank * width + 5 * rank**2) * _prepared_at_once(job, streams)


def _narrowed(job: Job, most: int) -> Job:
    a, b = (tuple(min(w, most, job.n) for w in side) for side in (job.widths_a, job.widths_b))
    return Job(job.n, a, b, job.repeats)


def _kernels(job: Job, scratch: int) -> int:
    """Metrics that keep an n x n matrix of each layer, and need `scratch` more to make one."""
    widths = job.widths_a + job.widths_b
    return 4 * (job.n**2 * (5 * len(widths) // 2 + scratch) + 6 * job.n * max(widths))


def _panels(job: Job, streams: int) -> int:
    """Metrics that keep each layer's points, and compute a panel of a's kernels at a time."""
    n, count = job.n, panels.count(job)
    widths = job.widths_b + (job.widths_a if count > 1 else ())
    # Each stream copies and centres the layer that it prepares.
    kept = n * (sum(widths) + (3 + streams) * max(job.widths_a + job.widths_b))
    # A layer's part of the panel is made apart, and a panel ends on a whole block of rows.
    layers, rows = len(job.widths_a), -(-n // count) + panels.block_rows(n, job.widths_a)
    return 4 * (kept + (layers + 1) * min(rows, n) * (n // 2 + 1)) + streams * _block_of_b(job)


def _block_of_b(job: Job) -> int:
    """A block of the rows of b's kernels, as it is made, and the list of the orders it serves."""
    rows = panels.block_rows(job.n, job.widths_b)
    return 4 * rows * (job.n * (3 * len(job.widths_b) + 5) + 16 * job.repeats)


def _on_host(footprint: Footprint, job: Job) -> int:
    """Metrics that JAX cannot compile keep b's layers, and prepare one of a's at a time."""
    n, widest_a, widest_b = job.n, max(job.widths_a), max(job.widths_b)
    working = min(threads.streams(), job.repeats * len(job.widths_b))
    kept = 4 * n * (sum(job.widths_b) + widest_a) + footprint.prepared(job)
    # Each thread permutes one of b's layers, and transposes a's.
    return kept + working * (4 * n * (widest_a + widest_b) + footprint.scratch(job))


def _null(job: Job) -> int:
    """The permutations, and the score of every pair of layers under each."""
    pairs = len(job.widths_a) * len(job.widths_b)
    return job.repeats * (32 * job.n + 32 * pairs) + TABLE_ROW_BYTES * (job.repeats + pairs)


def _custom(metric: Metric, job: Job) -> int:
    """A user's metric keeps a's prepared layers, and one of b's with its permuted form."""
    n, widest_a, widest_b = job.n, max(job.widths_a), max(job.widths_b)
    # Each call gets its own copy of a pair.
    held = (*job.widths_a, widest_b, widest_b, widest_a, widest_b)
    declared = sum(metric.memory(n, width) for width in held) if metric.memory else 0
    return int(declared) + 8 * n * sum(held)


def _grid(name: str, job: Job, analysis: Analysis) -> int:
    definition, chosen = registry.find(name), options(name, analysis)
    if definition.custom is not None:
        return _custom(definition.custom, job) + _null(job)
    with warnings.catch_warnings(action="ignore"):
        plan = definition.plan(job, **definition.preset, **chosen)
    # Only a null is divided between streams.
    streams = threads.streams() if job.repeats > 1 else 1
    if definition.neighbours:
        own = _neighbours(job, analysis.k, threads.streams()) * (
            2 if definition.footprint.weights else 1
        )
    elif plan.on_host:
        own = _on_host(definition.footprint, job)
    elif plan.recomputes:
        own = _panels(job, threads.streams())
    elif plan.stores_kernels:
        own = _kernels(job, scratch=definition.footprint.scratch_kernels)
        own += definition.footprint.scratch(job) * threads.streams()
        own += streams * _block_of_b(job) if job.repeats > 1 else 0
    elif definition.fitted:
        kept = _narrowed(job, definition.directions(job.n, **chosen) or job.n)
        own = _factors(kept, streams) + _decomposition(job, threads.streams())
    else:
        own = _factors(job, streams)
        if definition.footprint.kernel_blocks:
            layers = _stacked(job, job.widths_a) // min(job.widths_a)
            own += 4 * streams * min(layers, len(job.widths_a)) * 5 * max(_BLOCK, 64 * job.n)
    return own + _null(job)


def _interval(name: str, job: Job, analysis: Analysis, block: int) -> int:
    """The interval of the best pair, which is computed on the host in float64."""
    n, widths = job.n, (max(job.widths_a), max(job.widths_b))
    definition = registry.find(name)
    if definition.neighbours:
        # Sparse matrices of the neighbours; CKNNA also takes their similarities again.
        edges = n * analysis.k * (600 if definition.footprint.weights else 300)
        return edges + (24 * n * max(widths) if definition.footprint.weights else 0)
    if definition.custom is not None:
        return 0  # its parts are smaller than the grid's layers, and are scored one at a time
    if definition.costly_interval:
        # Halves of the rows are scored side by side; for SVCCA, on their principal components.
        # A metric may refuse a handful of rows, which would cost the interval and not the run.
        half = Job(max(n // 2, min(n, 16)), widths[:1], widths[1:])
        components = definition.components(**options(name, analysis))
        half = _narrowed(half, components) if components else half
        copies = 4 * half.n * sum(half.widths_a + half.widths_b)
        if definition.fitted:
            each = _factors(half, 0) + _decomposition(half, 1)
        else:
            each = _grid(name, half, analysis)
        return threads.streams() * (copies + each) + 8 * n * analysis.subsamples
    # A batch of pair terms holds whole blocks of rows.
    return 8 * (n * sum(widths) + n * max(widths) + 12 * n * min(max(_BLOCK // n, block), n))


def metric(name: str, job: Job, analysis: Analysis, block: int = 1) -> int:
    """Bytes for a grid, its null and an interval, where the largest block has `block` rows.

    It raises the metric's own `ValueError` for a job that the metric refuses.
    """
    return max(_grid(name, job, analysis), _interval(name, job, analysis, block))


def gain(name: str, n: int) -> int:
    """More bytes for the interval of a gain, which keeps the pair terms of several comparisons."""
    definition = registry.find(name)
    return 0 if definition.neighbours or definition.costly_interval else 8 * 14 * min(_BLOCK, n * n)


def probes(n: int, widths: Sequence[int], problems: int, folds: int) -> int:
    """Bytes to cross-validate a model's layers, with a binary problem for each target and class."""
    widest = sorted(widths, reverse=True)[: threads.streams()]
    training = n - n // folds
    # The features are standardised in float64, and then rotated into their singular vectors.
    features = sum((6 * n + 7 * training) * width + 6 * min(n, width) * width for width in widest)
    # Each problem has its scores for every row, and the solver's history of its weights.
    solvers = sum(problems * (16 * training + 60 * width) + 2 * n * folds for width in widest)
    return 4 * (features + solvers)
