"""A record of one forward pass: which submodules ran, in what order, and on which tensors."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

# The attributes in which torch's layers keep their width, and whether they put it before the
# positions, as a convolution does, or after them.
_WIDTHS = {
    "out_channels": True,
    "num_features": True,
    "num_channels": True,
    "out_features": False,
    "embedding_dim": False,
    "hidden_size": False,
    "normalized_shape": False,
}


class Width(NamedTuple):
    size: int
    comes_first: bool


class Site(NamedTuple):
    """The input or the output of one call of a module. ALBERT calls one block many times."""

    module: nn.Module
    call: int = 0
    is_input: bool = False


@dataclasses.dataclass
class Event:
    """What passed a site, when, and the width of the last layer with weights that had run."""

    time: int
    tensors: list[torch.Tensor]
    latest: Width | None


Trace = dict[Site, Event]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


@contextlib.contextmanager
def watching(
    modules: Collection[nn.Module], see: Callable[[Site, list[torch.Tensor]], None]
) -> Iterator[None]:
    """Calls `see` before and after each call of one of the modules."""
    calls: collections.Counter[nn.Module] = collections.Counter()

    def before(module: nn.Module, args: tuple, kwargs: dict) -> None:
        see(Site(module, calls[module], is_input=True), tensors_in([args, kwargs]))

    def after(module: nn.Module, _: tuple, output: Any) -> None:
        see(Site(module, calls[module]), tensors_in(output))
        calls[module] += 1

    with contextlib.ExitStack() as hooks:
        for module in set(modules):
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        yield


def _own_width(layer: nn.Module) -> Width | None:
    for attribute, comes_first in _WIDTHS.items():
        size = getattr(layer, attribute, None)
        size = size[-1] if isinstance(size, tuple) and size else size
        if isinstance(size, int) and not any(layer.children()):
            return Width(size, comes_first)
    return None


def trace(
    model: nn.Module, watched: Collection[nn.Module], run: Callable[[], Any]
) -> tuple[Trace, Any]:
    """The events at the watched modules while `run` runs, and what it returns."""
    events: Trace = {}
    clock, latest = itertools.count(), None

    def note_width(width: Width, *_: Any) -> None:
        nonlocal latest
        latest = width

    def see(site: Site, tensors: list[torch.Tensor]) -> None:
        events[site] = Event(next(clock), tensors, latest)

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if width := _own_width(layer):
                note = functools.partial(note_width, width)
                hooks.enter_context(layer.register_forward_hook(note))
        with watching(watched, see):
            return events, run()
