"""Finds rows that repeat one sample, such as a photo's features beside each of its five captions.

Such rows are alike on both sides. A null that separated them would take that for alignment, so they
are made a block, and permuted together.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float

from prh_jax.backend import devices, sharded
from prh_jax.metrics import inputs, permutations, registry
from prh_jax.metrics.numerics.float32 import dot
from prh_jax.metrics.permutations import Codes
from prh_jax.metrics.registry import AnyMetric

# Rows are compared in a random projection of this width.
_WIDTH = 8
# One input's features differ by rounding between batches, so rows within this fraction of the
# median distance are copies. Under `_NARROW` features, that happens by chance: they must be equal.
_ROUNDING, _NARROW = 1e-3, 4
# Features with at most this many distinct rows, each repeated often, are taken for class labels.
_FEW_VALUES = 16
_CHUNK_ENTRIES = 2**22


def _project(rows: Array, directions: np.ndarray) -> Array:
    # In one program, XLA would gather the rows on every device before it multiplied them.
    return jax.jit(devices.replicate)(jax.jit(dot)(rows, directions))


def _stays_on_devices(x: Any) -> bool:
    return sharded.is_sharded(x) or (isinstance(x, jax.Array) and not x.is_fully_addressable)


@sharded.accepted
def _projected(x: Any, seed: int) -> Float[np.ndarray, "n width"]:
    directions = np.random.default_rng(seed).standard_normal((x.shape[1], _WIDTH), np.float32)
    if _stays_on_devices(x):
        rows = x.rows if sharded.is_sharded(x) else x
        return np.asarray(_project(rows, directions), float)[: len(x)]
    x, step = np.asarray(x), max(_CHUNK_ENTRIES // x.shape[1], 1)
    # Subtracting one row keeps a large offset from rounding the differences away.
    first = x[0].astype(np.promote_types(x.dtype, np.float32))
    return np.concatenate([(x[i : i + step] - first) @ directions for i in range(0, len(x), step)])


def _near_copies(points: Float[np.ndarray, "m width"]) -> Codes:
    """A label for each point, shared by those that differ only by rounding."""
    alone = np.arange(len(points))
    others = np.roll(points, len(points) // 2, axis=0)
    radius = _ROUNDING * np.median(np.linalg.norm(points - others, axis=1))
    nearest = scipy.spatial.KDTree(points).query(points, 8, distance_upper_bound=radius)[1]
    rows, ranks = np.nonzero(nearest < len(points))
    if len(rows) <= len(points):
        return alone
    sets = permutations.connected(rows, nearest[rows, ranks], len(points))
    # True copies are far from other points. Samples that lie densely on a curve are not.
    _, firsts, sizes = np.unique(sets, return_index=True, return_counts=True)
    tree = scipy.spatial.KDTree(points[firsts])
    gaps = tree.query(points[firsts[sizes > 1]], 2, distance_upper_bound=30 * radius)[0][:, 1]
    return sets if np.isinf(gaps).mean() > 0.5 else alone


def _indicates_classes(distinct: Float[np.ndarray, "m d"]) -> bool:
    """Whether the rows are one-hot codes, however scaled, or several such codes side by side."""
    high, low = distinct == distinct.max(axis=0), distinct == distinct.min(axis=0)
    if not (high | low).all():
        return False
    set_bits = high & ~low
    rarer = np.minimum(high.sum(axis=0), low.sum(axis=0))
    return np.ptp(set_bits.sum(axis=1)) == 0 or bool(np.isin(rarer, (1, len(distinct))).all())


def find(layers: Sequence[Any]) -> Codes | None:
    """A label for each row, shared by the rows that are the same in every layer; or None.

    Labels of classes repeat too, but their rows are different samples, and give None.
    """
    with np.errstate(all="ignore"):
        points = np.sum([_projected(x, i) for i, x in enumerate(layers)], axis=0, dtype=float)
    if not np.isfinite(points).all():  # the metric says which layer is at fault
        return None
    on_host = not any(map(_stays_on_devices, layers))
    if sum(x.shape[1] for x in layers) < _NARROW and on_host:
        sets = np.unique(np.hstack(layers).astype(float), axis=0, return_inverse=True)[1].ravel()
    else:
        points, sets = np.unique(points, axis=0, return_inverse=True)
        sets = _near_copies(points)[sets.ravel()]
    firsts = np.unique(sets, return_index=True)[1]
    if len(firsts) == len(sets) or len(firsts) <= min(_FEW_VALUES, len(sets) ** 0.5):
        return None
    if on_host and all(_indicates_classes(np.asarray(x)[firsts]) for x in layers):
        return None
    return sets


def as_blocks(
    found: Iterable[Codes | None], groups: Codes | None, blocks: Codes | None, exclude: Codes | None
) -> Codes | None:
    """`blocks`, merged wherever they hold repeats of one sample; the same object if none do.

    Args:
        found: What `find` gives for each representation.
        groups: The user's groups. Repeats that fill whole groups stay together anyway.
        blocks: The user's blocks. A block for each row declares the rows independent.
        exclude: The user's `exclude` labels, whose rows the null already moves together.
    """
    if blocks is not None and blocks.max() + 1 == len(blocks):
        return blocks
    for sets in sorted((x for x in found if x is not None), key=np.max):
        if groups is not None and permutations.lies_within(groups, sets):
            continue
        units = permutations.units_of(len(sets), blocks, exclude)
        joined = permutations.join(units, sets)
        # Crossed labels, such as speakers and sentences, would chain most rows into one block.
        # The null needs to respect the repeats of one side only.
        largest = max(np.bincount(units).max(), np.bincount(sets).max(), len(sets) / 10)
        if joined.max() < units.max() and np.bincount(joined).max() <= largest:
            blocks = permutations.join(sets, blocks)
    return blocks


def caution(blocks: Codes) -> str:
    """A sentence for the user if one set of repeats outweighs all other blocks, or else ""."""
    sizes = np.bincount(blocks)
    if 2 * sizes.max() ** 2 <= np.square(sizes).sum():
        return ""
    rows = np.flatnonzero(blocks == sizes.argmax())
    return (
        f"{len(rows):,} rows, from row {rows[0]:,}, repeat one sample and count as one, which "
        "makes the intervals wide. If they are blanks, leave them out; if they are different "
        "samples, give each row its own block."
    )


def blocks_for(
    sides: dict[str, Any], metric: AnyMetric, groups: Any, blocks: Any, options: dict[str, Any]
) -> Codes | None:
    """Checks a user's layers and labels, and returns `blocks` merged with every side's repeats."""
    measure, (first, *others) = registry.find(metric, **options), sides
    given = {name: inputs.as_layers(layers, name) for name, layers in sides.items()}
    checked = {}
    for name in others:
        checked[first], checked[name] = measure.matrices(given[first], given[name])
    n = inputs.row_count(checked[first])
    groups, blocks, exclude = permutations.label_codes(n, groups, blocks, options.get("exclude"))
    permutations.check_nesting(blocks, groups, exclude)
    merged = as_blocks((find(list(x.values())) for x in checked.values()), groups, blocks, exclude)
    if merged is not None and merged is not blocks and (message := caution(merged)):
        inputs.warn(message)
    return merged
