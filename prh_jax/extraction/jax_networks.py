"""One interface to a linen module, an NNX module and a plain function, as pure functions."""

import abc
import collections
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.extend
from flax import nnx
from jaxtyping import PyTree

from prh_jax.errors import UserError, require
from prh_jax.extraction import nnx_twins

# What each call of each submodule returned, by its path, in the order of the forward pass.
Outputs = dict[str, list[Any]]
# The names by which Flax modules are usually told that they are not training.
_EVALUATION = {
    **dict.fromkeys(("train", "training", "is_training", "is_train"), False),
    **dict.fromkeys(("deterministic", "use_running_average"), True),
}
# The entries of a dict of inputs that are 0 at padding.
MASKS = ("attention_mask", "mask")


class Network(abc.ABC):
    """A network with its weights kept apart, so that one compiled program serves any weights."""

    name: str

    @abc.abstractmethod
    def weights(self) -> PyTree:
        """The weights that it was given."""

    @abc.abstractmethod
    def untrained(self, seed: int, batch: PyTree) -> tuple[PyTree, list[str]]:
        """Freshly initialised weights, and notes for the user."""

    @abc.abstractmethod
    def apply(self, weights: PyTree, batch: PyTree) -> tuple[Any, Outputs]:
        """The network's own output in evaluation mode, and those of its submodules."""

    @abc.abstractmethod
    def collections(self, batch: PyTree) -> dict[str, PyTree]:
        """The shapes of the parts of the weights that a checkpoint has to hold."""

    def assemble(self, collections: dict[str, PyTree]) -> PyTree:
        """The weights, from the values of `collections`."""
        return collections

    def parameters(self, weights: PyTree) -> int:
        return 0


def _arguments(module: Any, batch: PyTree) -> tuple[tuple, dict[str, Any]]:
    """A module's arguments for a batch. A dict is spread over them if it has their names."""
    taken = inspect.signature(module.__call__).parameters
    mode = {name: value for name, value in _EVALUATION.items() if name in taken}
    if isinstance(batch, Mapping) and next(iter(taken), None) in batch:
        # A mask that the module does not take is only for the pooling.
        return (), mode | {
            name: x for name, x in batch.items() if name in taken or name not in MASKS
        }
    return (batch,), mode


def _size(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _captured(tree: Mapping[str, Any], path: tuple[str, ...] = ()) -> Outputs:
    """Linen's "intermediates" by path, with any that the module sowed itself."""
    found: Outputs = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            found |= _captured(value, (*path, key))
        elif name := "/".join(path if key == "__call__" else (*path, key)):
            found[name] = list(value) if isinstance(value, tuple) else [value]
    return found


class Linen(Network):
    def __init__(self, module: nn.Module, variables: Any) -> None:
        if module.scope is not None:
            module, bound = module.unbind()
            variables = bound if variables is None else variables
        fields = {field.name for field in dataclasses.fields(module)}
        settings: dict[str, Any] = {k: v for k, v in _EVALUATION.items() if k in fields}
        self._module = module.clone(**settings)
        self._variables, self.name = variables, type(module).__name__

    def weights(self) -> PyTree:
        require(
            isinstance(self._variables, Mapping),
            f'{self.name} is a linen module, so it needs variables={{"params": ...}}.',
        )
        given = self._variables if "params" in self._variables else {"params": self._variables}
        # `init` leaves what was sown in the variables, and a new value would be appended to it.
        return {name: x for name, x in given.items() if name != "intermediates"}

    def _init(self, key: jax.Array, batch: PyTree) -> PyTree:
        args, kwargs = _arguments(self._module, batch)
        return self._module.init(key, *args, **kwargs)

    def untrained(self, seed: int, batch: PyTree) -> tuple[PyTree, list[str]]:
        return jax.jit(self._init)(jax.random.key(seed), batch), []

    def apply(self, weights: PyTree, batch: PyTree) -> tuple[Any, Outputs]:
        order: dict[str, int] = {}

        def note_order(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            result = call(*args, **kwargs)
            if context.method_name == "__call__" and context.module.scope is not None:
                order.setdefault("/".join(context.module.path), len(order))
            return result

        def place(name: str) -> float:
            """A sown value comes just before the output of the module that sowed it."""
            return order.get(name, order.get(name.rpartition("/")[0], len(order)) - 0.5)

        args, kwargs = _arguments(self._module, batch)
        with nn.intercept_methods(note_order):
            output, state = self._module.apply(
                weights, *args, **kwargs, capture_intermediates=True, mutable=["intermediates"]
            )
        found = _captured(state.get("intermediates", {}))
        return output, {name: found[name] for name in sorted(found, key=place)}

    def collections(self, batch: PyTree) -> dict[str, PyTree]:
        return dict(jax.eval_shape(self._init, jax.random.key(0), batch))

    def parameters(self, weights: PyTree) -> int:
        return _size(weights.get("params"))


_ON_CALL = contextvars.ContextVar[Callable[[nnx.Module, Any], None]]("on_call")


@functools.cache
def _reporting(kind: Any) -> type:
    """A subclass that reports each call. `nnx.capture` would miss an inherited `__call__`."""

    @functools.wraps(kind.__call__)
    def call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        result = kind.__call__(self, *args, **kwargs)
        _ON_CALL.get()(self, result)
        return result

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


class Nnx(Network):
    def __init__(self, module: nnx.Module, build: Callable[[nnx.Rngs], nnx.Module] | None) -> None:
        self._module, self._build, self.name = module, build, type(module).__name__
        require(callable(module), f"{self.name} has no __call__; give a function that runs it.")
        self._structure, self._state = nnx.split(module)

    def weights(self) -> PyTree:
        return self._state

    def untrained(self, seed: int, batch: PyTree) -> tuple[PyTree, list[str]]:
        if self._build:
            return nnx.state(self._build(nnx.Rngs(seed))), []
        twin, notes = nnx_twins.twin(self._module, nnx.Rngs(seed))
        return nnx.state(twin), notes

    def apply(self, weights: PyTree, batch: PyTree) -> tuple[Any, Outputs]:
        copy = nnx.merge(self._structure, weights, copy=True)
        copy.eval()
        paths, outputs = {}, collections.defaultdict(list)
        for path, part in list(nnx.iter_modules(copy)):
            if path and callable(part):
                paths[id(part)] = "/".join(map(str, path))
                object.__setattr__(part, "__class__", _reporting(type(part)))
        level = jax.extend.core.get_opaque_trace_state()

        def on_call(part: nnx.Module, result: Any) -> None:
            # A value inside a scan or a remat cannot leave it.
            if id(part) in paths and jax.extend.core.get_opaque_trace_state() == level:
                outputs[paths[id(part)]].append(result)

        args, kwargs = _arguments(copy, batch)
        token = _ON_CALL.set(on_call)
        try:
            return copy(*args, **kwargs), outputs
        finally:
            _ON_CALL.reset(token)

    def collections(self, batch: PyTree) -> dict[str, PyTree]:
        parts = nnx.split_state(self._state, nnx.Param, nnx.BatchStat, nnx.RngState, ...)
        named = {"params": parts[0], "batch_stats": parts[1], "variables": parts[3]}
        return {name: part for name, part in named.items() if part}

    def assemble(self, collections: dict[str, PyTree]) -> PyTree:
        return nnx.merge_state(self._state, *collections.values())

    def parameters(self, weights: PyTree) -> int:
        return _size(nnx.filter_state(weights, nnx.Param))


class Function(Network):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self.name = function, getattr(function, "__name__", "The function")

    def weights(self) -> PyTree:
        return {}

    def _refusal(self) -> UserError:
        return UserError(
            f"{self.name} is a function, whose weights cannot be replaced; give a module."
        )

    def untrained(self, seed: int, batch: PyTree) -> tuple[PyTree, list[str]]:
        raise self._refusal()

    def apply(self, weights: PyTree, batch: PyTree) -> tuple[Any, Outputs]:
        return self._function(batch), {}

    def collections(self, batch: PyTree) -> dict[str, PyTree]:
        raise self._refusal()


def network(model: Any, variables: Any = None, build: Any = None) -> Network:
    if isinstance(model, nn.Module):
        return Linen(model, variables)
    require(variables is None, "Only a linen module takes variables; leave them out.")
    if isinstance(model, nnx.Module):
        return Nnx(model, build)
    require(
        callable(model) and not isinstance(model, type),
        f"The model is of type {type(model).__name__}; give a Hugging Face name, a folder, a Flax "
        "or torch module, or a function.",
    )
    return Function(model)
