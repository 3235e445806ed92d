"""The untrained twin of an NNX module.

An NNX module forgets its initialisers once it is built, so only its constructor can draw its
weights again. Where the constructor's arguments are not kept as attributes, each part is rebuilt.
"""

import inspect
from typing import Any

import jax
import numpy as np
from flax import nnx

from prh_jax.errors import require

_WEIGHTS = nnx.Not(nnx.RngState)


def _shapes(module: nnx.Module) -> dict[Any, Any]:
    flat = nnx.to_flat_state(nnx.state(module, _WEIGHTS))
    return {path: [np.shape(x) for x in jax.tree.leaves(value)] for path, value in flat}


def _is_setting(value: Any) -> bool:
    """Whether an attribute can be given to the constructor, and carry no trained weight along."""
    is_part = nnx.Module | nnx.Variable | jax.Array | np.ndarray
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, is_part))
    return not any(isinstance(leaf, is_part) for leaf in leaves)


def _rebuilt(module: nnx.Module, rngs: nnx.Rngs) -> nnx.Module | None:
    """A new module from the same constructor, or None unless it has weights of the same shapes."""
    taken, kept = inspect.signature(type(module).__init__).parameters, vars(module)
    arguments = {name: kept[name] for name in taken if name in kept and _is_setting(kept[name])}
    try:
        fresh = type(module)(**arguments | ({"rngs": rngs} if "rngs" in taken else {}))
    except Exception:  # a user's constructor, with arguments that were only inferred
        return None
    # With no `rngs` it draws from a seed of its own, and every twin would be the same.
    return fresh if "rngs" in taken and _shapes(fresh) == _shapes(module) else None


def _reset(module: nnx.Module, rngs: nnx.Rngs, path: str) -> bool:
    """Replaces a module's weights in place. False if that took its parts' constructors."""
    if not _shapes(module):
        return True
    if fresh := _rebuilt(module, rngs):
        nnx.update(module, nnx.state(fresh, _WEIGHTS))
        return True
    parts = {str(name): part for name, part in nnx.iter_module_children(module)}
    own = [key for key in _shapes(module) if str(key[0]) not in parts]
    require(
        not own,
        f"Only the constructor of {path} can draw {'/'.join(map(str, own[0])) if own else ''} "
        "again; keep its arguments as attributes of the same names, or give a newly built module.",
    )
    whole = [_reset(part, rngs, f"{path}/{name}") for name, part in parts.items()]
    # A mere container has no say in how its members are initialised.
    return all(whole) and type(module).__module__.startswith("flax.")


def twin(module: nnx.Module, rngs: nnx.Rngs) -> tuple[nnx.Module, list[str]]:
    """A copy in which no trained weight or running statistic is left, and notes."""
    fresh, name = nnx.clone(module), type(module).__name__
    note = (
        f"{name} does not keep its constructor's arguments as attributes of the same names, so "
        "its twin has its layers' default initialisers."
    )
    return fresh, [] if _reset(fresh, rngs, name) else [note]
