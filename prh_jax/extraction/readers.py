"""A reader runs one batch through a module, and gives the pooled features of its layers.

It is made from a trial: one input is run alone, and then beside another. That shows which axis of
each layer is the batch, whether the inputs affect one another, and whether the first position is a
class token or a decoder's attention sink. No list of families has to know these.
"""

import contextlib
import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from prh_jax.errors import UserError, require
from prh_jax.extraction import blocks, towers, tracing
from prh_jax.extraction.pooling import pool
from prh_jax.extraction.records import Batch
from prh_jax.extraction.tracing import Event, Site, Trace, Width


class _Tap(NamedTuple):
    """How to read a layer: which of the tensors at a site, by which axes, and how to pool it.

    `registers` counts the leading tokens to leave out.
    """

    site: Site
    tensor: int
    batch_axis: int
    channels_first: bool
    pooling: str
    registers: int

    def pooled(self, name: str, tensors: list[torch.Tensor], mask: Any) -> torch.Tensor:
        state = tensors[self.tensor].movedim(self.batch_axis, 0)
        state = state[:, self.registers :] if self.registers else state
        return pool(name, state, self.pooling, mask, self.channels_first)


@dataclasses.dataclass(frozen=True)
class Reader:
    """`is_listed` is for the layers that `blocks` finds, and `may_batch` is False if inputs mix."""

    module: nn.Module
    taps: dict[str, _Tap]
    pooling: str
    is_listed: bool
    may_batch: bool
    widths: tuple[int, ...]

    def __call__(self, batch: Batch) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}

        def see(site: Site, tensors: list[torch.Tensor]) -> None:
            for name, tap in self.taps.items():
                if tap.site == site:
                    found[name] = tap.pooled(name, tensors, batch.mask)
                elif not self.is_listed and tap.site._replace(call=1) == site:
                    raise _called_again(name)

        watched = {tap.site.module for tap in self.taps.values()}
        with tracing.watching(watched - {self.module}, see):
            output = _run(self.module, batch.arguments, self.is_listed)
        see(Site(self.module), _result(output, self.is_listed))
        for name in self.taps:
            require(
                name in found and len(found[name]) == len(batch.rows),
                f"The layer {name!r} does not give one result for every input; choose another.",
            )
        return {name: found[name] for name in self.taps}


class _State(NamedTuple):
    """A layer in the trial, with its batch axis first."""

    alone: torch.Tensor
    paired: torch.Tensor
    tensor: int
    batch_axis: int
    latest: Width | None


def _called_again(name: str) -> UserError:
    return UserError(
        f"The layer {name!r} runs more than once for an input; choose one that runs once, such as "
        "the block around it."
    )


def _run(module: nn.Module, arguments: Any, is_listed: bool, **extra: Any) -> Any:
    arguments = towers.moved(arguments, module)
    return (towers.body if is_listed else towers.call)(module, arguments, **extra)


def _result(output: Any, is_listed: bool) -> list[torch.Tensor]:
    return tracing.tensors_in(towers.last_state(output) if is_listed else output)


def _traced(
    module: nn.Module, watched: set[nn.Module], arguments: Any, is_listed: bool, **extra: Any
) -> tuple[Trace, Any]:
    trace, output = tracing.trace(
        module, watched | {module}, lambda: _run(module, arguments, is_listed, **extra)
    )
    latest = next(reversed(trace.values())).latest if trace else None
    trace[Site(module)] = Event(len(trace), _result(output, is_listed), latest)
    return trace, output


def _state(name: str, alone: Event, paired: Event, rows: int) -> _State:
    """The first tensor that has a batch axis. PyTorch's own transformers put that second."""
    require(alone.tensors, f"The layer {name!r} does not return a tensor.")
    for index, (one, two) in enumerate(zip(alone.tensors, paired.tensors, strict=False)):
        for axis in range(one.ndim):
            grown = (*one.shape[:axis], rows, *one.shape[axis + 1 :])
            if one.shape[axis] == 1 and two.shape == grown:
                return _State(one.movedim(axis, 0), two.movedim(axis, 0), index, axis, alone.latest)
    raise UserError(
        f"The layer {name!r} gives shape {list(paired.tensors[0].shape)} for {rows} inputs, with "
        "no axis for the batch; name other layers in layers=[...]."
    )


def _agree(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    """Values that are not finite pass, since they are refused later with the input's number."""
    if a.is_floating_point() and torch.finfo(a.dtype).bits < 32:
        tolerance = max(50 * tolerance, torch.finfo(a.dtype).eps)
    return not (a.float() - b.float()).norm() > tolerance * a.float().norm()


def _evident_layout(state: _State) -> bool | None:
    """Whether the channels come first, if the shape tells.

    A shape alone cannot tell a Conv1d's [n, d, time] from a transformer's [n, time, d]. The width
    of the last layer with weights that ran says which axis holds the features.
    """
    shape = state.alone.shape
    if len(shape) < 3 or shape[1] == shape[-1]:
        return None
    if state.latest and state.latest.size in (shape[1], shape[-1]):
        return state.latest.size == shape[1]
    return len(shape) > 3 and shape[1] != shape[2]


def _channels_first(name: str, states: dict[str, _State], is_listed: bool) -> bool:
    state = states[name]
    if is_listed and state.alone.ndim <= 3:
        return False
    # ConvNeXt's first map can be 96 x 96 x 96, but its later ones show how it lays them out.
    peers = states.values() if is_listed else ()
    for each in (state, *peers):
        if each.alone.ndim == state.alone.ndim and (layout := _evident_layout(each)) is not None:
            return layout
    if state.latest and state.latest.size == state.alone.shape[-1]:
        return state.latest.comes_first
    return state.alone.ndim > 3


def _keeps_first_position(state: _State) -> bool:
    """Whether the first token is the same for both inputs, though the others are not."""
    if state.paired.ndim != 3 or len(state.paired) < 2:
        return False
    one, other = state.paired
    return _agree(one[0], other[0], 1e-5) and not _agree(one[1:], other[1:], 1e-5)


def _default_pooling(module: nn.Module, modality: str | None, states: dict[str, _State]) -> str:
    """Before any block, a class token knows nothing of the photo; CaiT's joins too late for that.

    A decoder's first token never sees the rest of the text. Attention that has nowhere to go rests
    on it, and it grows so large that a mean which includes it measures 1 / length.
    """
    layers = [state for name, state in states.items() if name != "final"]
    if modality == "text" and all(map(_keeps_first_position, layers)):
        return "mean_after_first"
    are_tokens = all(state.alone.ndim == 3 for state in layers)
    has_token = modality == "image" and are_tokens and towers.has_class_token(module)
    return "cls" if has_token and _keeps_first_position(layers[0]) else "mean"


def _own_pooling(
    module: nn.Module, default: str, state: _State, listed: dict[str, _State]
) -> tuple[str, int]:
    """A layer's default pooling, and the number of register tokens that its mean leaves out."""
    if state.alone.ndim != 3 or not listed:
        return "mean", 0
    lengths = [x.alone.shape[1] for name, x in listed.items() if name != "final"]
    length = state.alone.shape[1]
    if default == "cls":
        # The patch embedding comes before the class token.
        return "cls" if length in lengths else "mean", 0
    if towers.is_timm(module) and towers.has_class_token(module):
        # CaiT and XCiT put their class token in front after the blocks.
        is_added = state is listed.get("final") and length == lengths[-1] + 1
        return "cls" if is_added else "mean", 0
    return default, getattr(module, "num_reg_tokens", 0) if length in lengths else 0


def _named(module: nn.Module, prefix: str, layers: Sequence[str] | None) -> dict[str, Site]:
    """The submodules that `layers` names, or none if it asks for those that `blocks` finds."""
    known = {prefix + name: layer for name, layer in module.named_modules(remove_duplicate=False)}
    unknown = [name for name in layers or () if name not in known]
    are_listed = all(x == "final" or x.removeprefix("layer").isdigit() for x in layers or ())
    if layers and not unknown:
        return {name: Site(known[name]) for name in layers}
    if towers.is_known(module) and are_listed:
        return {}
    names = list(known)[1:] or list(known)
    close = difflib.get_close_matches(unknown[0], names, 5) if unknown else []
    problem = f"has no layer {unknown[0]!r}" if unknown else "does not list its hidden states"
    raise UserError(
        f"{type(module).__name__} {problem}; give layers=[...] from its named_modules(), such as "
        f"{close or names[:5]}."
    )


def _trial(
    module: nn.Module, named: dict[str, Site], alone: Any, pair: Any
) -> tuple[dict[str, Site], dict[str, _State], bool]:
    """The layers' sites and states, and whether an input's states are the same in a batch."""
    is_listed = not named
    watched = blocks.candidates(module) if is_listed else {site.module for site in named.values()}
    extra = {"output_hidden_states": True} if is_listed and not towers.is_timm(module) else {}
    first, output = _traced(module, watched, alone, is_listed, **extra)
    sites = named or blocks.find(
        module, first, output, towers.main_input(towers.moved(alone, module))
    )
    for name, site in sites.items():
        require(site in first, f"The layer {name!r} is never called; choose one that is.")
        if named and site._replace(call=1) in first:
            raise _called_again(name)
    first, watched = {x: first[x] for x in sites.values()}, {x.module for x in sites.values()}

    def states_beside(arguments: Any) -> dict[str, _State]:
        second, _ = _traced(module, watched, arguments, is_listed)
        rows = len(towers.main_input(arguments))
        for name, site in sites.items():
            require(site in second, f"The layer {name!r} is not always called; choose one that is.")
        return {name: _state(name, first[x], second[x], rows) for name, x in sites.items()}

    def changed(states: dict[str, _State]) -> list[str]:
        return [name for name, x in states.items() if not _agree(x.alone, x.paired[-1:], 1e-3)]

    states = states_beside(pair)
    mixed = changed(states)
    if mixed:
        owner = type(module).__name__
        require(
            not changed(states_beside(alone)),
            f"{owner} draws random numbers before its layer {mixed[0]!r} even in evaluation mode, "
            "so an input has no features of its own; turn that off, or name earlier layers.",
        )
        require(
            towers.is_known(module),
            f"At the layer {mixed[0]!r}, {owner} mixes the inputs of a batch; if it takes "
            "[tokens, batch, width], wrap it in a module that takes the batch first.",
        )
    return sites, states, not mixed


def reader(
    module: nn.Module,
    trial: tuple[Any, Any],
    modality: str | None,
    prefix: str = "",
    layers: Sequence[str] | None = None,
    pooling: str | None = None,
) -> Reader:
    """Reads the submodules that `layers` names, or else the embeddings, the blocks and `final`.

    `trial` has the arguments for one input, and for a batch of two that ends with it: an LSTM that
    takes the batch for time leaves the first input as it is alone. `prefix` is the path to `module`
    in the whole model, since users know a layer by its full name.
    """
    named = _named(module, prefix, layers)
    sites, states, may_batch = _trial(module, named, *trial)
    listed = {} if named else states
    if named and towers.is_known(module) and pooling is None:
        # A named layer is pooled as the blocks are, if those can be found.
        with contextlib.suppress(UserError):
            listed = _trial(module, {}, *trial)[1]
    default = _default_pooling(module, modality, listed) if listed else "mean"
    require(
        not (listed and modality == "image" and pooling == "cls" and default != "cls"),
        f"{type(module).__name__} has no 'cls' token in its blocks; choose the pooling mean, max "
        "or flatten.",
    )
    taps = {}
    for name, state in states.items():
        own = (pooling, 0) if pooling else _own_pooling(module, default, state, listed)
        layout = _channels_first(name, states, not named)
        taps[name] = _Tap(sites[name], state.tensor, state.batch_axis, layout, *own)
    if "final" in listed and not named and pooling not in (None, default):
        # CLIP and ConvNeXt norm only the vector that they have pooled in their own way.
        final = states["final"].alone
        if sites["final"].module is not module and final.numel() == max(final.shape):
            del taps["final"]
    for name in layers or ():
        require(name in taps, f"There is no {name}; the layers are {_span(list(taps))}.")
    chosen = {name: taps[name] for name in layers or taps}
    # Pooling the trial's states also refuses a layer that cannot be pooled.
    mask = torch.ones(1, 1, dtype=torch.bool) if modality == "text" else None
    widths = [
        pool(name, states[name].alone, tap.pooling, mask, tap.channels_first).shape[1]
        for name, tap in chosen.items()
    ]
    return Reader(module, chosen, pooling or default, not named, may_batch, tuple(widths))


def _span(names: list[str]) -> str:
    if names[-1] == "final":
        return f"{names[0]} to {names[-2]}, and final"
    return f"{names[0]} to {names[-1]}"
