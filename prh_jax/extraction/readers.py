"""A `Reader` runs one batch through a module, and returns the pooled features of its layers.

It is made from a dry run: one input alone, and then in a batch with another. That shows which axis
of each layer is the batch, whether the inputs affect one another, and whether the first position is
a class token or a decoder's attention sink, with no table of model families. The "standard" layers
are those that `blocks` finds, as against submodules that the user names.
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
from prh_jax.extraction.records import Arguments, Batch
from prh_jax.extraction.tracing import Activation, HookPoint, Trace, Width

_VISUAL = ("image", "video")


class _LayerSpec(NamedTuple):
    """How to turn the tensors at a hook point into one layer's features.

    `tensor` is the index of the one to read, and `registers` the leading tokens to leave out.
    """

    point: HookPoint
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
    """Call it on a batch. `may_batch` is False if an input's features depend on its batch."""

    module: nn.Module
    specs: dict[str, _LayerSpec]
    pooling: str
    is_standard: bool
    may_batch: bool
    widths: dict[str, int]

    def __call__(self, batch: Batch) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}

        def on_tensors(point: HookPoint, tensors: list[torch.Tensor]) -> None:
            for name, spec in self.specs.items():
                if spec.point == point:
                    found[name] = spec.pooled(name, tensors, batch.mask)
                elif not self.is_standard and spec.point._replace(call=1) == point:
                    raise _called_again(name)

        watched = {spec.point.module for spec in self.specs.values()}
        with tracing.watching(watched - {self.module}, on_tensors):
            _, result = _run(self.module, batch.arguments, self.is_standard)
        on_tensors(HookPoint(self.module), result)
        for name in self.specs:
            require(
                name in found and len(found[name]) == len(batch.rows),
                f"The layer {name!r} does not give one result for every input; choose another.",
            )
        return {name: found[name] for name in self.specs}


class _LayerOutput(NamedTuple):
    """A layer's output in the dry run, batch axis first: of one input `alone`, and `paired`."""

    alone: torch.Tensor
    paired: torch.Tensor
    tensor: int
    batch_axis: int
    last_width: Width | None


def _called_again(name: str) -> UserError:
    return UserError(
        f"The layer {name!r} runs more than once for an input; choose one that runs once, such as "
        "the block around it."
    )


def _run(
    module: nn.Module, arguments: Arguments, is_standard: bool, **extra: Any
) -> tuple[Any, list[torch.Tensor]]:
    """The module's output, and the tensors in it that `HookPoint(module)` stands for."""
    run = towers.body if is_standard else towers.call
    output = run(module, towers.moved(arguments, module), **extra)
    return output, tracing.tensors_in(output.get("last_hidden_state") if is_standard else output)


def _traced(
    module: nn.Module, watched: set[nn.Module], inputs: Arguments, is_standard: bool, **extra: Any
) -> tuple[Trace, Any]:
    trace, (output, result) = tracing.trace(
        module, watched | {module}, lambda: _run(module, inputs, is_standard, **extra)
    )
    last_width = next(reversed(trace.values())).last_width if trace else None
    trace[HookPoint(module)] = Activation(len(trace), result, last_width)
    return trace, output


def _layer_output(name: str, alone: Activation, paired: Activation, rows: int) -> _LayerOutput:
    """Finds the batch axis, which grows from 1 to `rows`. PyTorch's transformers put it second."""
    require(alone.tensors, f"The layer {name!r} does not return a tensor.")
    for index, (one, two) in enumerate(zip(alone.tensors, paired.tensors, strict=False)):
        for axis in range(one.ndim):
            grown = (*one.shape[:axis], rows, *one.shape[axis + 1 :])
            if one.shape[axis] == 1 and two.shape == grown:
                return _LayerOutput(
                    one.movedim(axis, 0), two.movedim(axis, 0), index, axis, alone.last_width
                )
    raise UserError(
        f"The layer {name!r} gives shape {list(paired.tensors[0].shape)} for {rows} inputs, with "
        "no axis for the batch; name other layers in layers=[...]."
    )


def _agree(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    """Whether two tensors are equal but for rounding. NaN passes, to be refused later by row."""
    if a.is_floating_point() and torch.finfo(a.dtype).bits < 32:
        tolerance = max(50 * tolerance, torch.finfo(a.dtype).eps)
    return not (a.float() - b.float()).norm() > tolerance * a.float().norm()


def _evident_layout(state: _LayerOutput) -> bool | None:
    """Whether the channels come first, or None if the layer's output does not show it.

    A shape alone cannot tell a Conv1d's [n, d, time] from a transformer's [n, time, d]. The width
    of the last layer with weights that ran says which axis holds the features.
    """
    shape = state.alone.shape
    if len(shape) < 3 or shape[1] == shape[-1]:
        return None
    if state.last_width and state.last_width.size in (shape[1], shape[-1]):
        return state.last_width.size == shape[1]
    return len(shape) > 3 and shape[1] != shape[2]


def _channels_first(name: str, states: dict[str, _LayerOutput], is_standard: bool) -> bool:
    """Whether a layer is [n, d, positions...], so that pooling averages over the right axes."""
    state = states[name]
    if is_standard and state.alone.ndim <= 3:
        return False
    # ConvNeXt's first map can be 96 x 96 x 96, so its later maps have to show the layout.
    peers = states.values() if is_standard else ()
    for each in (state, *peers):
        if each.alone.ndim == state.alone.ndim and (layout := _evident_layout(each)) is not None:
            return layout
    if state.last_width and state.last_width.size == state.alone.shape[-1]:
        return state.last_width.comes_first
    return state.alone.ndim > 3


def _keeps_first_position(state: _LayerOutput) -> bool:
    """Whether the first token is the same for both inputs, though the others are not."""
    if state.paired.ndim != 3 or len(state.paired) < 2:
        return False
    one, other = state.paired
    return _agree(one[0], other[0], 1e-5) and not _agree(one[1:], other[1:], 1e-5)


def _default_pooling(
    module: nn.Module, modality: str | None, states: dict[str, _LayerOutput]
) -> str:
    """The pooling of the standard layers: "cls", "mean_after_first" for a decoder, or "mean".

    A class token is the same for every photo before the first block. A decoder's first token is the
    same at every layer, since it never sees the rest of the text. That token is an attention sink,
    and grows so large that a mean which includes it measures 1 / length.
    """
    layers = [state for name, state in states.items() if name != "final"]
    if modality == "text" and all(map(_keeps_first_position, layers)):
        return "mean_after_first"
    are_tokens = all(state.alone.ndim == 3 for state in layers)
    has_token = modality in _VISUAL and are_tokens and towers.has_class_token(module)
    return "cls" if has_token and _keeps_first_position(layers[0]) else "mean"


def _own_pooling(
    module: nn.Module, default: str, state: _LayerOutput, standard: dict[str, _LayerOutput]
) -> tuple[str, int]:
    """One layer's pooling if the user chose none, and how many register tokens it leaves out."""
    if state.alone.ndim != 3 or not standard:
        return "mean", 0
    lengths = [x.alone.shape[1] for name, x in standard.items() if name != "final"]
    length = state.alone.shape[1]
    if default == "cls":
        # A layer of another length, such as the patch embedding, has no class token yet.
        return "cls" if length in lengths else "mean", 0
    if towers.is_timm(module) and towers.has_class_token(module):
        # CaiT and XCiT put their class token in front after the blocks.
        is_added = state is standard.get("final") and length == lengths[-1] + 1
        return "cls" if is_added else "mean", 0
    return default, getattr(module, "num_reg_tokens", 0) if length in lengths else 0


def _named(module: nn.Module, prefix: str, layers: Sequence[str] | None) -> dict[str, HookPoint]:
    """The hook points of the submodules in `layers`, or {} if the standard layers are wanted."""
    known = {prefix + name: layer for name, layer in module.named_modules(remove_duplicate=False)}
    unknown = [name for name in layers or () if name not in known]
    are_standard = all(x == "final" or x.removeprefix("layer").isdigit() for x in layers or ())
    if layers and not unknown:
        return {name: HookPoint(known[name]) for name in layers}
    if towers.is_transformers_or_timm(module) and are_standard:
        return {}
    names = list(known)[1:] or list(known)
    close = difflib.get_close_matches(unknown[0], names, 5) if unknown else []
    problem = f"has no layer {unknown[0]!r}" if unknown else "does not list its hidden states"
    raise UserError(
        f"{type(module).__name__} {problem}; give layers=[...] from its named_modules(), such as "
        f"{close or names[:5]}."
    )


def _dry_run(
    module: nn.Module, named: dict[str, HookPoint], alone: Arguments, pair: Arguments
) -> tuple[dict[str, HookPoint], dict[str, _LayerOutput], bool]:
    """The layers' hook points and outputs, and whether an input's are unchanged by batching."""
    is_standard = not named
    watched = blocks.candidates(module) if is_standard else {x.module for x in named.values()}
    extra = {"output_hidden_states": True} if is_standard and not towers.is_timm(module) else {}
    first, output = _traced(module, watched, alone, is_standard, **extra)
    points = named or blocks.find(
        module, first, output, towers.main_input(towers.moved(alone, module))
    )
    for name, point in points.items():
        require(point in first, f"The layer {name!r} is never called; choose one that is.")
        if named and point._replace(call=1) in first:
            raise _called_again(name)
    first, watched = {x: first[x] for x in points.values()}, {x.module for x in points.values()}

    def states_beside(arguments: Arguments) -> dict[str, _LayerOutput]:
        second, _ = _traced(module, watched, arguments, is_standard)
        rows = len(towers.main_input(arguments))
        for name, point in points.items():
            require(
                point in second, f"The layer {name!r} is not always called; choose one that is."
            )
        return {name: _layer_output(name, first[x], second[x], rows) for name, x in points.items()}

    def changed(states: dict[str, _LayerOutput]) -> list[str]:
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
            towers.is_transformers_or_timm(module),
            f"At the layer {mixed[0]!r}, {owner} mixes the inputs of a batch; if it takes "
            "[tokens, batch, width], wrap it in a module that takes the batch first.",
        )
    return points, states, not mixed


def reader(
    module: nn.Module,
    examples: tuple[Arguments, Arguments],
    modality: str | None,
    prefix: str = "",
    layers: Sequence[str] | None = None,
    pooling: str | None = None,
) -> Reader:
    """A `Reader` of the submodules that `layers` names, or else of the standard layers.

    `examples` are one input, and a batch of two that ends with it. It goes last because an LSTM
    that mistakes the batch for time leaves the first input unchanged. `prefix` is the path to
    `module` in the whole model, since users know a layer by its full name.
    """
    named = _named(module, prefix, layers)
    points, states, may_batch = _dry_run(module, named, *examples)
    standard = {} if named else states
    if named and towers.is_transformers_or_timm(module) and pooling is None:
        # A named layer is pooled as the blocks are, if those can be found.
        with contextlib.suppress(UserError):
            standard = _dry_run(module, {}, *examples)[1]
    default = _default_pooling(module, modality, standard) if standard else "mean"
    require(
        not (standard and modality in _VISUAL and pooling == "cls" and default != "cls"),
        f"{type(module).__name__} has no 'cls' token in its blocks; choose the pooling mean, max "
        "or flatten.",
    )
    specs = {}
    for name, state in states.items():
        own = (pooling, 0) if pooling else _own_pooling(module, default, state, standard)
        layout = _channels_first(name, states, not named)
        specs[name] = _LayerSpec(points[name], state.tensor, state.batch_axis, layout, *own)
    if "final" in standard and not named and pooling not in (None, default):
        # CLIP and ConvNeXt pool before their last norm, so their `final` allows no other pooling.
        final = states["final"].alone
        if points["final"].module is not module and final.numel() == max(final.shape):
            del specs["final"]
    for name in layers or ():
        require(name in specs, f"There is no {name}; the layers are {_span(list(specs))}.")
    chosen = {name: specs[name] for name in layers or specs}
    # Pooling the dry run's outputs gives the widths, and refuses a layer that cannot be pooled.
    mask = torch.ones(1, 1, dtype=torch.bool) if modality == "text" else None
    widths = {
        name: pool(name, states[name].alone, spec.pooling, mask, spec.channels_first).shape[1]
        for name, spec in chosen.items()
    }
    return Reader(module, chosen, pooling or default, not named, may_batch, widths)


def _span(names: list[str]) -> str:
    if names[-1] == "final":
        return f"{names[0]} to {names[-2]}, and final"
    return f"{names[0]} to {names[-1]}"
