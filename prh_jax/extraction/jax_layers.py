"""From what a JAX network's submodules return to named, pooled layers. All of it is traced."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from prh_jax.errors import UserError, require
from prh_jax.extraction.jax_networks import MASKS, Network


def _returned(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The network's own output by name: a dict's keys, or else `name`."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _returned(inner, f"{name}/{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        for inner in value:
            yield from _returned(inner, name)
    else:
        yield name or "output", value


def candidates(network: Network, weights: PyTree, batch: PyTree) -> list[tuple[str, Any]]:
    """Every call of a submodule, and then each output, with the arrays that it gave."""
    output, inner = network.apply(weights, batch)
    calls = [(name, value) for name, values in inner.items() for value in values]
    return [
        (name, [x for x in jax.tree.leaves(value) if hasattr(x, "shape")])
        for name, value in (*calls, *_returned(output, ""))
    ]


def _by_input(arrays: list[Array], others: list[Any]) -> list[Array]:
    """The first of the arrays that has a row for each input, as one layer or as a stack of them.

    `others` are the same arrays for a larger batch. A shape alone would not do: a table of
    positions can happen to have as many rows as the batch.
    """
    for x, other in zip(arrays, others, strict=True):
        grown = [axis for axis in range(x.ndim) if x.shape[axis] != other.shape[axis]]
        if len(grown) == 1 and other.shape[grown[0]] == x.shape[grown[0]] + 1 and grown[0] < 2:
            return list(x) if grown[0] else [x]  # a scan stacks its layers before the batch
    return []


def named(found: list[tuple[str, Any]], larger: list[Any]) -> dict[str, Array]:
    """The layers among the `candidates`. A name that stands for several gets #1, #2..."""
    grouped: dict[str, list[Array]] = {}
    for (name, arrays), others in zip(found, larger, strict=True):
        grouped.setdefault(name, []).extend(_by_input(arrays, others))
    return {
        name if len(states) == 1 else f"{name}#{number}": state
        for name, states in grouped.items()
        for number, state in enumerate(states, 1)
    }


def chosen(states: dict[str, Array], layers: Sequence[str] | None, owner: str) -> dict[str, Array]:
    require(states, f"{owner} gives no array with a row for each input; put the batch axis first.")
    for name in layers or ():
        if name not in states:
            close = difflib.get_close_matches(name, states, 5) or list(states)[:5]
            raise UserError(f"{owner} has no layer {name!r}; it has ones such as {close}.")
    return {name: states[name] for name in layers or states}


def mask_of(batch: PyTree) -> Bool[Array, "n length"] | None:
    masks = [batch[key] for key in MASKS if isinstance(batch, Mapping) and key in batch]
    return next((mask != 0 for mask in masks if mask.ndim == 2), None)


def pool(
    name: str, state: Array, pooling: str, mask: Bool[Array, "n length"] | None
) -> Float[Array, "n d"]:
    """Pools the positions that are not padding. As in all of Flax, the features come last."""
    state = state.astype(jnp.float32)
    if state.ndim <= 2 or pooling == "flatten":
        return state.reshape(len(state), -1)
    require(
        pooling in ("mean", "max") or state.ndim == 3,
        f"{name} is a map of shape {list(state.shape[1:])}, which has no {pooling!r} token; "
        "choose the pooling mean, max or flatten.",
    )
    tokens = state.reshape(len(state), -1, state.shape[-1])
    if mask is not None:
        require(
            state.shape[1] == mask.shape[1],
            f"{name} has shape {list(state.shape[1:])} for {mask.shape[1]} tokens, so its padding "
            "cannot be left out; name other layers in layers=[...].",
        )
        mask = mask.repeat(tokens.shape[1] // mask.shape[1], axis=1)  # for each of a token's heads
    elif pooling in ("mean", "max"):
        return tokens.mean(axis=1) if pooling == "mean" else tokens.max(axis=1)
    real = jnp.ones(tokens.shape[:2], bool) if mask is None else mask
    rank, count = real.cumsum(axis=1), real.sum(axis=1, keepdims=True)
    if pooling in ("cls", "last"):
        place = (rank == (1 if pooling == "cls" else count)).argmax(axis=1)
        return jnp.take_along_axis(tokens, place[:, None, None], axis=1)[:, 0]
    if pooling == "mean_after_first":
        real &= (rank > 1) | (count == 1)
    if pooling == "max":
        return tokens.max(axis=1, where=real[..., None], initial=-jnp.inf)
    return tokens.mean(axis=1, where=real[..., None])
