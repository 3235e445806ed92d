"""Finds the standard layers, `layer0`, `layer1`... and `final`, in a transformers or timm model.

transformers' own `hidden_states` cannot be used as they are: the last is after the final norm in
some families and before it in others, and Mamba's lack the embeddings. So they only serve to
identify the submodules that are blocks, which are then read with hooks.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from prh_jax.errors import require
from prh_jax.extraction import towers
from prh_jax.extraction.tracing import HookPoint, Trace


def _lists(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]


def _is_norm(module: nn.Module) -> bool:
    has_parts = any(True for child in module.children() for _ in child.parameters())
    return not has_parts and re.search("Norm(?![a-z])", type(module).__name__) is not None


def _members(stack: nn.Module) -> Iterator[nn.Module]:
    """The modules of a list, with nested lists flattened: PoolFormer has one for each stage."""
    for member in stack.children():
        yield from _members(member) if isinstance(member, nn.ModuleList) else [member]


def _blocks_in(stack: nn.Module) -> list[nn.Module]:
    """The blocks of a module list, without lone layers such as DenseNet's stem and last norm."""
    return [each for each in _members(stack) if any(each.children()) and not _is_norm(each)]


def _timm_stages(model: Any) -> tuple[nn.Module | None, list[nn.Module]]:
    """A timm model's stem, or None if the first block's input serves, and its blocks or stages."""
    known = dict(model.named_modules())
    info = getattr(model, "feature_info", None) or ()
    names = [each["module"] for each in getattr(info, "info", info)]
    listed = [known[name] for name in names if name in known]
    # `feature_info` names only the last stage of each resolution, so take their whole list.
    for stack in _lists(model):
        if len(set(listed) & set(_blocks_in(stack))) > 1:
            return None, _blocks_in(stack)
    if len(listed) == len(names) > 1:
        first, second = (name.rstrip("0123456789") for name in names[:2])
        has_stem = first != second or not any(listed[0].children())
        return (listed[0], listed[1:]) if has_stem else (None, listed)
    stack = known.get("stages") or known.get("blocks")
    return None, [] if stack is None else _blocks_in(stack)


def candidates(model: nn.Module) -> set[nn.Module]:
    """The submodules that could be a block, the stem or the final norm."""
    found = {member for stack in _lists(model) for member in stack.children()}
    found |= set(filter(_is_norm, model.modules()))
    if towers.is_timm(model):
        stem, stages = _timm_stages(model)
        found |= {*stages} if stem is None else {stem, *stages}
    return found


def _contains(tensors: Sequence[torch.Tensor], state: torch.Tensor) -> bool:
    """Whether `state` is one of the tensors, perhaps with its axes permuted or padding removed."""
    for tensor in tensors:
        if tensor.numel() == state.numel():
            sums = (x.cpu().double().abs().sum().item() for x in (tensor, state))
            if math.isclose(*sums, rel_tol=1e-12):
                return True
        elif tensor.ndim == state.ndim == 3 and torch.equal(tensor[:, : state.shape[1]], state):
            return True
    return False


def _calls(trace: Trace, modules: set[nn.Module]) -> list[HookPoint]:
    """The output of each call of these modules, in order, without calls nested in another."""
    found, end = [], -1
    for point, activation in trace.items():
        output = point._replace(is_input=False)
        if point.is_input and point.module in modules and activation.time > end:
            found.append(output)
            end = trace[output].time
    return found


def _listed_blocks(
    model: nn.Module, trace: Trace, states: Sequence[torch.Tensor]
) -> list[HookPoint]:
    """The output of each module in the lists that produce the hidden `states`, if all are found."""
    stacks = [set(_members(stack)) for stack in _lists(model)]
    members = set().union(*stacks)

    def matching(wanted: Sequence[torch.Tensor], is_input: bool) -> list[HookPoint]:
        makers = {
            point.module
            for point, activation in trace.items()
            if point.module in members
            and point.is_input == is_input
            and any(_contains(activation.tensors[:2], state) for state in wanted)
        }
        return _calls(trace, set().union(*(stack for stack in stacks if stack & makers)))

    blocks = matching(states[1:], is_input=False)
    if not blocks and len(states) <= 2:
        # A model of one block reports its output only after the final norm, so match its input.
        blocks = matching(states[:1], is_input=True) or matching(states[:1], is_input=False)
    # PoolFormer has more blocks than states, since it reports only the last of each stage.
    made = [tensor for block in blocks for tensor in trace[block].tensors[:2]]
    is_whole = len(states) - len(blocks) in (0, 1) or all(_contains(made, x) for x in states[1:])
    return blocks if is_whole else []


def _embeddings(
    trace: Trace, first: HookPoint, listed: Sequence[torch.Tensor], given: torch.Tensor
) -> HookPoint | None:
    """The hook point of `layer0`, which is usually the input of the `first` block.

    SegFormer's first stage takes the raw pixels, `given`, so there the point is inside that stage.
    """
    start, end = trace[first._replace(is_input=True)].time, trace[first].time
    inputs = [
        (point, activation)
        for point, activation in trace.items()
        if point.is_input and activation.time < end and not _contains(activation.tensors[:1], given)
    ]
    # XLM has no blocks, but a list for each of their parts, so `first` is only a block's last part.
    if listed and not _contains(trace[first._replace(is_input=True)].tensors[:2], listed[0]):
        for point, activation in inputs:
            if activation.time < start and _contains(activation.tensors[:1], listed[0]):
                return point
    return next((s for s, e in inputs if e.time >= start and not _is_norm(s.module)), None)


def _final(model: Any, trace: Trace, last: HookPoint, has_output: bool) -> HookPoint | None:
    """The hook point of `final`, or None if no norm follows the `last` block.

    It is the model's output, or the norm's own where that acts on a pooled vector, as in CLIP.
    """
    names = {module: name for name, module in model.named_modules()}
    # Norms in a head, as in LeViT and BERT, do not count: a model loaded by name has no head.
    head = model.get_classifier() if hasattr(model, "get_classifier") else ()
    heads = nn.ModuleList(head if isinstance(head, tuple) else [head])
    body = model if has_output else model.base_model
    norms = set(filter(_is_norm, body.modules())) - set(heads.modules())
    for point, activation in trace.items():
        if activation.time > trace[last].time and not point.is_input and point.module in norms:
            if activation.tensors[0].ndim == 2 or names[point.module].startswith(
                ("head", "norm_head")
            ):
                return point
            return HookPoint(model) if has_output else point
    return None


def find(model: nn.Module, trace: Trace, output: Any, given: torch.Tensor) -> dict[str, HookPoint]:
    """Each standard layer's hook point, from the `trace` and `output` of a run on `given`."""
    stem, states, has_final = None, [], True
    if towers.is_timm(model):
        stem, stages = _timm_stages(model)
        blocks = _calls(trace, set(stages))
    else:
        # In a detector such as DETR only the encoder is read, and the last norm is the decoder's.
        has_final = not output.get("encoder_hidden_states")
        listed = output.get("hidden_states" if has_final else "encoder_hidden_states") or ()
        # Pegasus-X pairs its last state with that of its global tokens.
        states = [each[0] if isinstance(each, tuple) else each for each in listed]
        blocks = _listed_blocks(model, trace, states)
    require(
        blocks,
        f"The blocks of {type(model).__name__} cannot be told from its other parts; give "
        "`extract` their names in layers=[...].",
    )
    has_output = output.get("last_hidden_state") is not None
    points = {
        "layer0": _embeddings(trace, blocks[0], states, given) if stem is None else HookPoint(stem),
        **{f"layer{i}": block for i, block in enumerate(blocks, 1)},
        "final": _final(model, trace, blocks[-1], has_output) if has_final else None,
    }
    return {name: point for name, point in points.items() if point is not None}
