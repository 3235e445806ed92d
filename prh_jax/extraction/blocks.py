"""Where `layer0`, `layer1`... and `final` are, in a model of transformers or timm.

transformers' own list of hidden states cannot be taken as it is: its last entry is after the final
norm in some families and before it in others, and Mamba's lacks the embeddings. So the list only
tells which submodules are the blocks, and those are then read with hooks.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from prh_jax.errors import require
from prh_jax.extraction import towers
from prh_jax.extraction.tracing import Site, Trace


def _lists(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]


def _is_norm(module: nn.Module) -> bool:
    has_parts = any(True for child in module.children() for _ in child.parameters())
    return not has_parts and re.search("Norm(?![a-z])", type(module).__name__) is not None


def _members(stack: nn.Module) -> Iterator[nn.Module]:
    """PoolFormer and Twins keep a list of blocks for each stage, in a list."""
    for member in stack.children():
        yield from _members(member) if isinstance(member, nn.ModuleList) else [member]


def _blocks_in(stack: nn.Module) -> list[nn.Module]:
    """A list may also hold lone layers, such as DenseNet's stem and last norm."""
    return [each for each in _members(stack) if any(each.children()) and not _is_norm(each)]


def _timm_stages(model: Any) -> tuple[nn.Module | None, list[nn.Module]]:
    """The stem, if it is not just the first block's input, and the blocks or stages."""
    known = dict(model.named_modules())
    info = getattr(model, "feature_info", None) or ()
    names = [each["module"] for each in getattr(info, "info", info)]
    listed = [known[name] for name in names if name in known]
    # timm lists only the last stage of each resolution, so take all of the list that they are in.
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


def _holds(tensors: Sequence[torch.Tensor], state: torch.Tensor) -> bool:
    """Whether `state` is one of the tensors, with its axes in any order or its padding cut off."""
    for tensor in tensors:
        if tensor.numel() == state.numel():
            sums = (x.cpu().double().abs().sum().item() for x in (tensor, state))
            if math.isclose(*sums, rel_tol=1e-12):
                return True
        elif tensor.ndim == state.ndim == 3 and torch.equal(tensor[:, : state.shape[1]], state):
            return True
    return False


def _calls(trace: Trace, modules: set[nn.Module]) -> list[Site]:
    """The calls of the modules, in order, but for those within another of them."""
    found, end = [], -1
    for site, event in trace.items():
        output = site._replace(is_input=False)
        if site.is_input and site.module in modules and event.time > end:
            found.append(output)
            end = trace[output].time
    return found


def _listed_blocks(model: nn.Module, trace: Trace, states: Sequence[torch.Tensor]) -> list[Site]:
    """The members of every list in which some member makes one of the hidden states."""
    stacks = [set(_members(stack)) for stack in _lists(model)]
    members = set().union(*stacks)

    def matching(wanted: Sequence[torch.Tensor], is_input: bool) -> list[Site]:
        makers = {
            site.module
            for site, event in trace.items()
            if site.module in members
            and site.is_input == is_input
            and any(_holds(event.tensors[:2], state) for state in wanted)
        }
        return _calls(trace, set().union(*(stack for stack in stacks if stack & makers)))

    blocks = matching(states[1:], is_input=False)
    if not blocks and len(states) <= 2:
        # A lone block's output is listed only after the final norm.
        blocks = matching(states[:1], is_input=True) or matching(states[:1], is_input=False)
    # PoolFormer lists only the last block of each stage.
    made = [tensor for block in blocks for tensor in trace[block].tensors[:2]]
    is_whole = len(states) - len(blocks) in (0, 1) or all(_holds(made, x) for x in states[1:])
    return blocks if is_whole else []


def _embeddings(
    trace: Trace, first: Site, listed: Sequence[torch.Tensor], given: torch.Tensor
) -> Site | None:
    """The input of the first block. SegFormer's first stage embeds the pixels itself."""
    start, end = trace[first._replace(is_input=True)].time, trace[first].time
    inputs = [
        (site, event)
        for site, event in trace.items()
        if site.is_input and event.time < end and not _holds(event.tensors[:1], given)
    ]
    # XLM has no blocks, but a list for each of their parts, so `first` is only a block's last part.
    if listed and not _holds(trace[first._replace(is_input=True)].tensors[:2], listed[0]):
        for site, event in inputs:
            if event.time < start and _holds(event.tensors[:1], listed[0]):
                return site
    return next((s for s, e in inputs if e.time >= start and not _is_norm(s.module)), None)


def _final(model: Any, trace: Trace, last: Site, has_output: bool) -> Site | None:
    """The model's output if a norm leads to it, or else a norm of the pooled vector, as CLIP's."""
    names = {module: name for name, module in model.named_modules()}
    # A head may have a norm too, as LeViT's and BERT's do, but a model by name has no head.
    head = model.get_classifier() if hasattr(model, "get_classifier") else ()
    heads = nn.ModuleList(head if isinstance(head, tuple) else [head])
    body = model if has_output else model.base_model
    norms = set(filter(_is_norm, body.modules())) - set(heads.modules())
    for site, event in trace.items():
        if event.time > trace[last].time and not site.is_input and site.module in norms:
            if event.tensors[0].ndim == 2 or names[site.module].startswith(("head", "norm_head")):
                return site
            return Site(model) if has_output else site
    return None


def find(model: nn.Module, trace: Trace, output: Any, given: torch.Tensor) -> dict[str, Site]:
    """Each layer's site, from a traced run on the input `given`. The model's own is its output."""
    stem, states, has_final = None, [], True
    if towers.is_timm(model):
        stem, stages = _timm_stages(model)
        blocks = _calls(trace, set(stages))
    else:
        # What follows a detector's encoder is its decoder.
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
    has_output = towers.last_state(output) is not None
    sites = {
        "layer0": _embeddings(trace, blocks[0], states, given) if stem is None else Site(stem),
        **{f"layer{i}": block for i, block in enumerate(blocks, 1)},
        "final": _final(model, trace, blocks[-1], has_output) if has_final else None,
    }
    return {name: site for name, site in sites.items() if site is not None}
