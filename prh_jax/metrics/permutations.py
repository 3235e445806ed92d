"""Random reorderings of the rows that respect groups and blocks."""

import math
import warnings
from typing import Any

import numpy as np
from jaxtyping import Int

from prh_jax.metrics import inputs

# With fewer, the null often draws the rows in their own order.
_FEW_WAYS = 100


def _members(blocks: Any, n: int) -> Int[np.ndarray, "blocks size"]:
    if blocks is None:
        return np.arange(n, dtype=np.int32)[:, None]
    codes = np.asarray(inputs.as_codes(blocks, "blocks", n))
    sizes = np.bincount(codes)
    if sizes.min() != sizes.max():
        raise ValueError(
            f"blocks must be of one size to be swapped, but hold from {sizes.min()} to "
            f"{sizes.max()} rows; take the same number of rows from each."
        )
    return np.argsort(codes, kind="stable").reshape(len(sizes), -1)


def _codes(labels: Any, name: str, n: int) -> Int[np.ndarray, " n"]:
    return np.zeros(n, int) if labels is None else np.asarray(inputs.as_codes(labels, name, n), int)


def draw(
    n: int, count: int, groups: Any, blocks: Any, seed: int, exclude: Any = None
) -> Int[np.ndarray, "count+1 n"]:
    """The rows in their own order, then `count` permutations of them.

    Rows that share an `exclude` label stay together, or the null would score neighbours that the
    real lists cannot have, and come out too low.
    """
    members, codes = _members(blocks, n), _codes(groups, "groups", n)
    apart = _codes(exclude, "exclude", n)
    as_blocks = (apart[members] == apart[members[:, :1]]).all() and apart.max() == len(members) - 1
    if not as_blocks:
        codes = np.unique(codes * n + apart, return_inverse=True)[1]
    if (codes[members] != codes[members[:, :1]]).any():
        raise ValueError(
            "A block spans several groups, or `exclude` labels; it must lie within one."
        )
    group = codes[members[:, 0]]
    if np.bincount(group).max() < 2:
        raise ValueError("groups and blocks leave nothing to permute; no two can swap places.")
    log_ways = sum(math.lgamma(size + 1) for size in np.bincount(group))
    if log_ways < math.log(_FEW_WAYS):
        warnings.warn(
            f"The rows can be permuted in only {math.exp(log_ways):.0f} ways, so p cannot fall "
            f"far under {math.exp(-log_ways):.2f} and chance is overstated; use more blocks.",
            RuntimeWarning,
            stacklevel=2,
        )
    rng, orders = np.random.default_rng(seed), np.tile(np.arange(n, dtype=np.int32), (count + 1, 1))
    for peers in np.split(
        members[np.argsort(group, kind="stable")], np.bincount(group).cumsum()[:-1]
    ):
        places = np.tile(np.arange(len(peers)), (count, 1))
        orders[1:, peers] = peers[rng.permuted(places, axis=1, out=places)]
    return orders
