"""Work on a layer that later calls can share. The arrays must not be changed in place meanwhile."""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from prh_jax import arrays
from prh_jax.metrics.inputs import Matrix

Prepare = Callable[[Matrix, int], Any]


@dataclasses.dataclass
class _Memory:
    room: float  # the bytes that may still be kept
    results: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    digests: dict[int, tuple[Callable[[], Any], Any]] = dataclasses.field(default_factory=dict)

    def digest(self, value: Any) -> Hashable:
        """An array's contents in brief. Hashing costs a fifth of a search, so it is done once."""
        if not isinstance(value, np.ndarray):
            return value if isinstance(value, Hashable) else object()
        known, digest = self.digests.get(id(value), (lambda: None, None))
        if known() is not value:
            digest = arrays.digest(value)
            self.digests[id(value)] = weakref.ref(value), digest
        return digest


_Slot = contextvars.ContextVar[_Memory | None]
_neighbours: _Slot = contextvars.ContextVar("neighbours", default=None)
_layers: _Slot = contextvars.ContextVar("layers", default=None)


@contextlib.contextmanager
def _filled(slot: _Slot, room: float) -> Iterator[None]:
    token = slot.set(slot.get() or _Memory(room))
    try:
        yield
    finally:
        slot.reset(token)


def neighbours_remembered() -> contextlib.AbstractContextManager[None]:
    """Within this, calls that ask for the same neighbours, or top directions, share one search."""
    return _filled(_neighbours, np.inf)


def layers_remembered(room: float) -> contextlib.AbstractContextManager[None]:
    """Within this, grids share their prepared layers, of which `room` bytes are kept."""
    return _filled(_layers, room)


def _shared(slot: _Slot, prepare: Prepare, kind: Hashable, options: Mapping[str, Any]) -> Prepare:
    def recall(x: Matrix, side: int) -> Any:
        memory = slot.get()
        if memory is None or not isinstance(x, np.ndarray):
            return prepare(x, side)
        chosen = ((name, memory.digest(options[name])) for name in sorted(options))
        key = (kind, memory.digest(x), side, *chosen)
        if key in memory.results:
            return memory.results[key]
        result = prepare(x, side)
        size = sum(getattr(part, "nbytes", 0) for part in jax.tree.leaves(result))
        if size <= memory.room:
            memory.results[key], memory.room = result, memory.room - size
        return result

    return recall


def shared_search(search: Prepare, options: Mapping[str, Any]) -> Prepare:
    return _shared(_neighbours, search, None, options)


def shared_preparation(prepare: Prepare, kind: Hashable, options: Mapping[str, Any]) -> Prepare:
    """`kind` and the options must tell apart any two ways of preparing a layer."""
    return _shared(_layers, prepare, kind, options)
