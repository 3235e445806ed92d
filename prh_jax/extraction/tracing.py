"""Traces a forward pass with hooks: which submodules ran, in what order, on which tensors."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

# The attributes in which torch's layers keep their number of output features, and whether that axis
# comes before the positions, as in a convolution, or after them.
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
    """A layer's number of output features, and whether its layout is channels first."""

    size: int
    comes_first: bool


class HookPoint(NamedTuple):
    """The input or the output of a module's nth call. ALBERT calls one block many times."""

    module: nn.Module
    call: int = 0
    is_input: bool = False


class Activation(NamedTuple):
    """The tensors that passed a hook point, as the `time`-th activation of the pass.

    `last_width` is that of the last layer with weights that had run; it reveals the feature axis.
    """

    time: int
    tensors: list[torch.Tensor]
    last_width: Width | None


Trace = dict[HookPoint, Activation]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


@contextlib.contextmanager
def watching(
    modules: Collection[nn.Module], on_tensors: Callable[[HookPoint, list[torch.Tensor]], None]
) -> Iterator[None]:
    """Calls `on_tensors` with the inputs, and then the outputs, of each call of these modules."""
    calls: collections.Counter[nn.Module] = collections.Counter()

    def before(module: nn.Module, args: tuple, kwargs: dict) -> None:
        on_tensors(HookPoint(module, calls[module], is_input=True), tensors_in([args, kwargs]))

    def after(module: nn.Module, _: tuple, output: Any) -> None:
        on_tensors(HookPoint(module, calls[module]), tensors_in(output))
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
    """The activations of the `watched` submodules while `run` runs, and what `run` returns."""
    activations: Trace = {}
    clock, last_width = itertools.count(), None

    def note_width(width: Width, *_: Any) -> None:
        nonlocal last_width
        last_width = width

    def on_tensors(point: HookPoint, tensors: list[torch.Tensor]) -> None:
        activations[point] = Activation(next(clock), tensors, last_width)

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if width := _own_width(layer):
                note = functools.partial(note_width, width)
                hooks.enter_context(layer.register_forward_hook(note))
        with watching(watched, on_tensors):
            return activations, run()
