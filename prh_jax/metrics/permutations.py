"""Random reorderings of the rows that respect groups and blocks."""

from typing import Any

import numpy as np
from jaxtyping import Int

from prh_jax.metrics import inputs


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


def draw(n: int, count: int, groups: Any, blocks: Any, seed: int) -> Int[np.ndarray, "count+1 n"]:
    """The rows in their own order, then `count` permutations of them."""
    members = _members(blocks, n)
    codes = np.zeros(n, int) if groups is None else np.asarray(inputs.as_codes(groups, "groups", n))
    if (codes[members] != codes[members[:, :1]]).any():
        raise ValueError("A block spans several groups; each block must lie within one group.")
    group = codes[members[:, 0]]
    if np.bincount(group).max() < 2:
        raise ValueError("groups and blocks leave nothing to permute; no two can swap places.")
    rng, orders = np.random.default_rng(seed), np.tile(np.arange(n, dtype=np.int32), (count + 1, 1))
    for peers in np.split(
        members[np.argsort(group, kind="stable")], np.bincount(group).cumsum()[:-1]
    ):
        places = np.tile(np.arange(len(peers), dtype=np.int32), (count, 1))
        orders[1:, peers] = peers[rng.permuted(places, axis=1, out=places)]
    return orders
