"""Features that were saved a batch at a time: recognising them, and joining them."""

import collections
import re
from collections.abc import Iterable

import numpy as np

from prh_jax.errors import require
from prh_jax.io.arrays.stored_arrays import Arrays, Key, StoredArray

_BATCH_NAME = re.compile(r"batch(?!_?norm)|chunk|shard|part|rank|\d-\d", re.I)
_LAYER_NAME = re.compile(r"layer|block|hidden|stage|conv|mlp|attn|(\b|_)(fc|h|l)[._]?\d", re.I)
_LAYER_LISTS = (("hidden_states",), ("layers",))


def natural(name: str) -> list[int | str]:
    """A sorting key that puts "layer2" before "layer10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _split(key: Key, in_folder: bool) -> tuple[str, Key]:
    """The name of the batch that an array belongs to, and the array's key within that batch.

    A batch is a file of a folder, or else an entry of the outermost list, or else a named array.
    """
    lists = [i for i, part in enumerate(key) if isinstance(part, int)]
    at = lists[0] if lists and not in_folder else 0
    return "".join(map(str, key[at : at + 1])), key[:at] + key[at + 1 :]


def _group(arrays: Arrays, in_folder: bool) -> dict[Key, dict[str, StoredArray]]:
    """For each key within a batch, that array of every batch, by batch name in natural order."""
    groups: dict[Key, dict[str, StoredArray]] = collections.defaultdict(dict)
    for key in sorted(arrays, key=lambda key: natural(_split(key, in_folder)[0])):
        batch, within = _split(key, in_folder)
        groups[within][batch] = arrays[key]
    return groups


def _is_one_series(names: Iterable[str]) -> bool:
    """Whether names count through one series: part1, part2 do, but l0_b0, l0_b1, l1_b0 do not."""
    parts = [natural(name) for name in names]
    if len({tuple(each[::2]) for each in parts}) > 1:
        return False
    return all(len(set(column)) in (1, len(parts)) for column in zip(*parts, strict=True))


def look_like_batches(layers: Arrays, in_folder: bool) -> bool:
    """Whether to suggest `batches`: arrays of one width are numbered, and not named as layers."""
    for within, batches in _group(layers, in_folder).items():
        if len(batches) < 2 or len({each.shape[1:] for each in batches.values()}) > 1:
            continue
        name = next(iter(batches))
        # A list's entries have no names, so only the key that holds the list can tell.
        is_layer = _LAYER_NAME.search(name) or within[-1:] in _LAYER_LISTS
        if _is_one_series(batches) and (_BATCH_NAME.search(name) or not is_layer):
            return True
    return False


def _concatenate(batches: list[StoredArray], where: str) -> StoredArray:
    first = batches[0]
    for batch in batches:
        require(
            batch.shape[1:] == first.shape[1:],
            f"{first.where} has shape {list(first.shape)} but {batch.where} has "
            f"{list(batch.shape)}; batches may differ only in their number of rows.",
        )
    if len(batches) == 1:
        return first
    shape = (sum(batch.shape[0] for batch in batches), *first.shape[1:])
    # Copied one by one, since each memory map holds a file open.
    return StoredArray(where, shape, lambda: np.concatenate([np.array(b.load()) for b in batches]))


def join(arrays: Arrays, in_folder: bool, where: str) -> Arrays:
    """Joins each array's batches, in the natural order of their names."""
    joined = {}
    for within, batches in _group(arrays, in_folder).items():
        names = list(batches)
        numbered = any(re.search(r"\d", name) for name in names)
        require(
            not numbered or _is_one_series(names),
            f"{where} is not one series of batches: the names from {names[0]!r} to {names[-1]!r} "
            "differ in more than a batch's number; keep all layers of a batch in one file.",
        )
        joined[within] = _concatenate(list(batches.values()), where)
    return joined
