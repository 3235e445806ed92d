"""Caches that let several calls share their work on a layer, found by the layer's contents.

They are off outside the `with` blocks below. Inside one, no array may be changed in place.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from prh_jax import array_bytes
from prh_jax.metrics.inputs import Matrix

Result = TypeVar("Result")


@dataclasses.dataclass
class _Contents:
    room: float  # the bytes that may still be kept
    results: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    digests: dict[int, tuple[Callable[[], Any], Any]] = dataclasses.field(default_factory=dict)

    def digest(self, value: Any) -> Hashable:
        """A cache key for a value. An array is hashed only once, as that takes 1/5 of a search."""
        if not isinstance(value, np.ndarray):
            return value if isinstance(value, Hashable) else object()
        known, digest = self.digests.get(id(value), (lambda: None, None))
        if known() is not value:
            digest = array_bytes.digest(value)
            self.digests[id(value)] = weakref.ref(value), digest
        return digest


class Cache:
    def __init__(self, name: str) -> None:
        self._contents = contextvars.ContextVar[_Contents | None](name, default=None)

    @property
    def is_enabled(self) -> bool:
        return self._contents.get() is not None

    @contextlib.contextmanager
    def enabled(self, room: float) -> Iterator[None]:
        """Keeps up to `room` bytes until the block ends. A nested block shares the outer cache."""
        token = self._contents.set(self._contents.get() or _Contents(room))
        try:
            yield
        finally:
            self._contents.reset(token)

    def get(
        self, compute: Callable[[Matrix, int], Result], x: Matrix, side: int, key: Mapping[str, Any]
    ) -> Result:
        """`compute(x, side)`, or its cached result. `key` must hold all else that it depends on."""
        kept = self._contents.get()
        if kept is None or not isinstance(x, np.ndarray):
            return compute(x, side)
        digest = (kept.digest(x), side, *((name, kept.digest(key[name])) for name in sorted(key)))
        if digest in kept.results:
            return kept.results[digest]
        result = compute(x, side)
        size = sum(getattr(part, "nbytes", 0) for part in jax.tree.leaves(result))
        if size <= kept.room:
            kept.results[digest], kept.room = result, kept.room - size
        return result


# Neighbours and top singular vectors are far smaller than a layer. Other states may not be.
SEARCHES, LAYERS = Cache("searches"), Cache("layers")


def neighbours_remembered() -> contextlib.AbstractContextManager[None]:
    """Within this, a layer's neighbours and its top singular vectors are each found only once."""
    return SEARCHES.enabled(np.inf)


def layers_remembered(room: float) -> contextlib.AbstractContextManager[None]:
    """Within this, calls share their prepared layers, of which `room` bytes are kept."""
    return LAYERS.enabled(room)
