"""Finds a network's weights in a user's Orbax checkpoint, whatever else was saved beside them."""

import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from prh_jax.errors import UserError, require

Keys = tuple[str, ...]
# Where a checkpoint has several trees of the right shapes, these names are preferred.
_USUAL_NAMES = {"model", "variables"}


def _items(folder: pathlib.Path) -> dict[Keys, pathlib.Path]:
    """The saved trees in a step's folder: the folder itself, or each of a manager's items."""
    if (folder / "_METADATA").exists():
        return {(): folder}
    return {(x.name,): x for x in folder.iterdir() if x.is_dir() and (x / "_METADATA").exists()}


def _flat(tree: PyTree) -> dict[Keys, Any]:
    """The leaves by their paths, without the "value" that Flax's boxes and variables add."""
    found = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        found[path[:-1] if path[-1:] == ("value",) else path] = leaf
    return found


def _read(folder: pathlib.Path) -> dict[Keys, Any]:
    """Every array, on the host, so that it does not matter which devices saved it."""
    stored: dict[Keys, Any] = {}
    to_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    try:
        with jax.set_mesh(None), ocp.PyTreeCheckpointer() as reader:
            for prefix, item in _items(folder).items():
                item = item.resolve()
                like = reader.metadata(item).item_metadata.tree
                tree = reader.restore(item, restore_args=jax.tree.map(lambda _: to_numpy, like))
                stored |= {prefix + path: leaf for path, leaf in _flat(tree).items()}
    except (ValueError, KeyError, AttributeError, FileNotFoundError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise UserError(
            f"The checkpoint {folder} is damaged; copy it again, or move it."
        ) from error
    return stored


def _prefix(
    name: str, wanted: Mapping[Keys, Any], stored: Mapping[Keys, Any], subtree: str, where: str
) -> Keys:
    """Where the collection `name` lies. An optimiser's moments fit too, but lie deeper."""
    first, shapes = next(iter(wanted)), {path: np.shape(x) for path, x in stored.items()}
    starts = sorted({path[: -len(first)] for path in stored if path[-len(first) :] == first})
    fits = [x for x in starts if all(shapes.get(x + k) == wanted[k].shape for k in wanted)]
    # Averaged parameters are often kept beside one set of batch statistics.
    if subtree and (name == "params" or len(fits) > 1):
        fits = [start for start in fits if f"/{subtree}/" in f"/{'/'.join(start)}/"]
        where = f"{subtree} in {where}"
    require(
        fits,
        f"{where} holds no {name} of the module's names and shapes, such as {'/'.join(first)} "
        f"{list(wanted[first].shape)}; register the module that was trained.",
    )
    nearest = [start for start in fits if len(start) == min(map(len, fits))]
    usual = [start for start in nearest if start[-1:] and start[-1] in {name, *_USUAL_NAMES}]
    nearest = usual or nearest
    require(
        len(nearest) == 1,
        f"{where} holds the module's {name} under {' and '.join('/'.join(x) for x in nearest)}; "
        "say which with register_model(..., subtree=...).",
    )
    return nearest[0]


def restore(
    folder: pathlib.Path, collections: dict[str, PyTree], subtree: str
) -> dict[str, PyTree]:
    """The values of each of a network's `collections`, which give their structure and shapes."""
    stored, restored = _read(folder), {}
    for name, like in collections.items():
        wanted = _flat(like)
        start = _prefix(name, wanted, stored, subtree, str(folder))
        values = [stored[start + path] for path in wanted]
        restored[name] = jax.tree.unflatten(jax.tree.structure(like), values)
    return restored
