"""Random permutations of the rows for the null, which respect the user's three kinds of labels.

Rows move only within their *group*. Rows of one *block* move together and keep their order, and so
do rows that share an *exclude* label. A *unit* is whatever moves as one: a row, or such a block.
"""

import math
from typing import Any

import numpy as np
import scipy
from jaxtyping import Int

from prh_jax import arrays
from prh_jax.metrics import inputs

Codes = Int[np.ndarray, " n"]

# With fewer possible permutations than this, the null often draws the identity.
_FEW_WAYS = 100
# A null that leaves over this share of rows in place counts much of a real alignment as chance.
_MOST_UNMOVED = 0.15
# When units are cut to equal sizes, the aim is for this many to share each size.
_PEERS = 10


def codes(labels: Any, name: str, n: int) -> Codes | None:
    """Labels of any type as integers from 0."""
    return None if labels is None else np.asarray(arrays.as_codes(labels, name, n), int)


def label_codes(n: int, groups: Any, blocks: Any, exclude: Any) -> tuple[Codes | None, ...]:
    return codes(groups, "groups", n), codes(blocks, "blocks", n), codes(exclude, "exclude", n)


def connected(starts: np.ndarray, ends: np.ndarray, count: int) -> Codes:
    """The connected component of each of `count` nodes, numbered in order of appearance."""
    edges = scipy.sparse.csr_array((np.ones(len(starts), bool), (starts, ends)), (count, count))
    return scipy.sparse.csgraph.connected_components(edges, directed=False)[1].astype(int)


def join(labels: Codes, *others: Codes | None) -> Codes:
    """Merges labellings: rows get one label if any labelling links them, even through others."""
    given = [x for x in (labels, *others) if x is not None]
    firsts = np.concatenate([np.unique(x, return_index=True)[1][x] for x in given])
    return connected(np.tile(np.arange(len(labels)), len(given)), firsts, len(labels))


def units_of(n: int, blocks: Codes | None, exclude: Codes | None) -> Codes:
    """Each row's unit: rows that share a block or an `exclude` label depend on each other."""
    if exclude is None:
        return np.arange(n) if blocks is None else blocks
    return exclude if blocks is None or lies_within(blocks, exclude) else join(exclude, blocks)


def places_in(units: Codes) -> Codes:
    """Each row's position among the rows of its unit."""
    order, places = np.argsort(units, kind="stable"), np.empty(len(units), int)
    places[order] = np.arange(len(units)) - np.searchsorted(units[order], units[order])
    return places


def by_shuffled_units(units: Codes, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
    """The rows, one whole unit after another, with the units in a random order."""
    turns = np.argsort(rng.permutation(units.max() + 1))
    return np.argsort(turns[units], kind="stable")


def lies_within(inner: Codes, outer: Codes) -> bool:
    """Whether rows that share an `inner` label always share an `outer` one."""
    return len(np.unique(inner * len(inner) + outer)) == len(np.unique(inner))


def check_nesting(blocks: Codes | None, *outer: Codes | None) -> None:
    if blocks is not None and not all(x is None or lies_within(blocks, x) for x in outer):
        raise ValueError(
            "A block spans several groups, or `exclude` labels; it must lie within one."
        )


def _swappable(units: Codes, blocks: Codes, groups: Codes) -> list[Int[np.ndarray, "units size"]]:
    """Sets of units that may swap places, each as a [units, size] matrix of row indices.

    Two units may swap when they are of one size and their rows are in the same groups, in order.
    """
    rows = np.lexsort((blocks, units))
    sizes = np.bincount(units)
    starts = sizes.cumsum() - sizes
    sets = []
    for size in np.unique(sizes):
        members = rows[starts[sizes == size, None] + np.arange(size)]
        kind = np.unique(groups[members], axis=0, return_inverse=True)[1].ravel()
        sets += np.split(members[np.argsort(kind, kind="stable")], np.bincount(kind).cumsum()[:-1])
    return sets


def _log_ways(sets: list[np.ndarray]) -> float:
    """The logarithm of the number of permutations that these sets allow."""
    return sum(math.lgamma(len(peers) + 1) for peers in sets)


def _stays_within(blocks: Codes, groups: Codes, exclude: Codes) -> bool:
    """Whether the groups and blocks already keep every row within its `exclude` label."""
    return lies_within(groups, exclude) and lies_within(blocks, exclude)


def _sets_with_exclude(
    blocks: Codes, groups: Codes, exclude: Codes, check: bool
) -> list[np.ndarray]:
    """`_swappable` with each `exclude` label as a unit, or if too few can swap, within each label.

    Rows that share such a label usually depend on each other, like the frames of a clip. A shuffle
    within each label would keep a clip paired with itself. A free shuffle would make neighbours of
    rows that share a label, which the real lists cannot have.
    """
    within = _swappable(blocks, blocks, groups * len(exclude) + exclude)
    if _stays_within(blocks, groups, exclude):
        return within
    whole = _swappable(units_of(len(blocks), blocks, exclude), blocks, groups)
    if _log_ways(whole) >= min(math.log(_FEW_WAYS), _log_ways(within)):
        return whole
    if check:
        inputs.warn(
            "Too few `exclude` labels can swap places, so rows are shuffled within each label. "
            "That null is wrong for the frames of clips: use more clips. If the rows are "
            "independent, pass the labels as `groups` too."
        )
    return within


def _common_sizes(sizes: np.ndarray, peers: int) -> np.ndarray:
    """The size to cut each unit to: the smallest in its bin, of `peers` or more similar units."""
    values, inverse, counts = np.unique(-sizes, return_inverse=True, return_counts=True)
    common, start = -values, 0
    for end in range(1, len(values) + 1):
        if counts[start:end].sum() >= peers or end == len(values):
            common[start:end], start = common[end - 1], end
    return common[inverse]


def _unmoved(sizes: np.ndarray, groups: Codes) -> float:
    """The expected share of rows that stay in place: one unit of each size in each group."""
    return np.unique([groups, sizes], axis=1)[1].sum() / sizes.sum()


def _in_commonest_group(units: Codes, groups: Codes) -> Int[np.ndarray, " rows"]:
    """The rows that are in the group which most rows of their unit are in."""
    pairs, pair_of_row, counts = np.unique(
        [units, groups], axis=1, return_inverse=True, return_counts=True
    )
    order = np.lexsort((-counts, pairs[0]))
    commonest = order[np.unique(pairs[0][order], return_index=True)[1]]
    return np.flatnonzero(np.isin(pair_of_row.ravel(), commonest))


def _stuck_across_groups(groups: Codes, blocks: Codes) -> bool:
    """Whether blocks span groups, in so many patterns that too many would stay in place."""
    if lies_within(blocks, groups):
        return False
    unmoved = sum(peers.shape[1] for peers in _swappable(blocks, blocks, groups))
    return unmoved > _MOST_UNMOVED * len(blocks)


def swappable_rows(
    n: int, groups: Codes | None, blocks: Codes | None, exclude: Codes | None
) -> Int[np.ndarray, " rows"] | None:
    """The subset of rows on which to measure the null, or None for all of them.

    Units swap only with units of their own size, since a swap that split one would lower the null
    and so reject too often. If that leaves too many rows in place, units of similar size are cut to
    one size by dropping their last rows. No more than half of the rows are dropped for that.

    The repeats of a sample may lie in several groups. They are first cut to one group, if need be.
    """
    if blocks is None and exclude is None:
        return None
    if groups is not None and blocks is not None and _stuck_across_groups(groups, blocks):
        rows = _in_commonest_group(blocks, groups)
        labels = (None if x is None else x[rows] for x in (groups, blocks, exclude))
        further = swappable_rows(len(rows), *label_codes(len(rows), *labels))
        return rows if further is None else rows[further]
    groups = np.zeros(n, int) if groups is None else groups
    inner = np.arange(n) if blocks is None else blocks
    if exclude is not None and _stays_within(inner, groups, exclude):
        exclude = None
    units = units_of(n, blocks, exclude)
    _, firsts, sizes = np.unique(units, return_index=True, return_counts=True)
    group_of_unit = groups[firsts]
    before = _unmoved(sizes, group_of_unit)
    for peers in range(_PEERS, 1, -1) if before > _MOST_UNMOVED else ():
        cut = sizes.copy()
        for group in np.unique(group_of_unit):
            members = group_of_unit == group
            wanted = min(peers, max(math.isqrt(members.sum()) + 1, 5))
            cut[members] = _common_sizes(sizes[members], wanted)
        if 2 * cut.sum() >= n and _unmoved(cut, group_of_unit) < before:
            return np.flatnonzero(places_in(units) < cut[units])
    return None


def _check_freedom(sets: list[np.ndarray]) -> None:
    """Raises if no two units can swap, and warns if there are few possible permutations."""
    log_ways = _log_ways(sets)
    if log_ways == 0:
        raise ValueError(
            "groups, blocks and repeated rows leave nothing to permute; no two can swap places."
        )
    if log_ways < math.log(_FEW_WAYS):
        inputs.warn(
            f"The rows can be permuted in only {math.exp(log_ways):.0f} ways, so p cannot fall "
            f"far under {math.exp(-log_ways):.2f} and chance is overstated; use more blocks."
        )


def draw(
    n: int, count: int, groups: Any, blocks: Any, seed: int, exclude: Any = None, check: bool = True
) -> Int[np.ndarray, "count+1 n"]:
    """The identity, then `count` random permutations of the rows.

    With `check`, labels that allow few permutations draw a warning, and none an error.
    """
    groups, blocks, exclude = label_codes(n, groups, blocks, exclude)
    blocks = np.arange(n) if blocks is None else blocks
    groups = np.zeros(n, int) if groups is None else groups
    if exclude is None:
        sets = _swappable(blocks, blocks, groups)
    else:
        sets = _sets_with_exclude(blocks, groups, exclude, check)
    if check:
        _check_freedom(sets)

    rng = np.random.default_rng(seed)
    permutations = np.tile(np.arange(n, dtype=np.int32), (count + 1, 1))
    for peers in sets:
        places = np.tile(np.arange(len(peers)), (count, 1))
        permutations[1:, peers] = peers[rng.permuted(places, axis=1, out=places)]
    return permutations
