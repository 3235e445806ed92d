"""Turning users' arrays into matrices, and saying what is wrong with them."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from prh_jax.arrays import as_array
from prh_jax.backend.sharded import ShardedRows

Matrix = np.ndarray | jax.Array
Indices = Int[np.ndarray, " rows"]
# Layers, keyed by the name that an error message uses: "a[0]", "b['top']".
Named = dict[str, Matrix]


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def row_count(layers: Named) -> int:
    return len(next(iter(layers.values())))


def as_layers(layers: Any, side: str) -> dict[str, Any]:
    """The layers of a dict, a list, an [n, layers, d] array or one [n, d] array, with names."""
    if isinstance(layers, Mapping):
        named = {f"{side}[{name!r}]": x for name, x in layers.items()}
    elif isinstance(layers, Sequence) and all(np.ndim(x) > 1 for x in layers[:1]):
        named = {f"{side}[{i}]": x for i, x in enumerate(layers)}
    elif isinstance(layers, ShardedRows):
        named = {side: layers}
    elif (array := as_array(layers, side)).ndim == 3:
        named = {f"{side}[:, {i}]": array[:, i] for i in range(array.shape[1])}
    else:
        named = {side: array}
    if not named:
        raise ValueError(f"{side} has no layers.")
    return named


def as_matrices(
    named: Mapping[str, Any], fewest_rows: int = 2, *, sharded: bool = False
) -> dict[str, Matrix]:
    """The inputs as real matrices with equal row counts. `sharded` allows `ShardedRows` too."""
    matrices: dict[str, Any] = {
        name: x if sharded and isinstance(x, ShardedRows) else as_array(x, name)
        for name, x in named.items()
    }
    first, reference = next(iter(matrices.items()))
    for name, x in matrices.items():
        if x.ndim != 2 or x.shape[0] < fewest_rows or x.shape[1] < 1:
            rows = f"rows >= {fewest_rows}" if fewest_rows else "rows"
            raise ValueError(f"{name} has shape {x.shape}; expected [{rows}, features >= 1].")
        if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
            raise ValueError(f"{name} has dtype {x.dtype}; expected real numbers.")
        if len(x) != len(reference):
            fits = x.shape[1] == len(reference) or len(x) == reference.shape[1]
            raise ValueError(
                f"{first} has {len(reference)} rows and {name} has {len(x)}; rows are paired "
                f"samples, so the counts must be equal.{' Is one transposed?' if fits else ''}"
            )
    return matrices


def require_finite(named: Mapping[str, Matrix]) -> None:
    for name, x in named.items():
        with np.errstate(over="ignore", invalid="ignore"):
            ends = np.array([float(x.min()), float(x.max())]).astype(np.float32)
        if not np.isfinite(ends).all():
            raise ValueError(f"{name} holds NaN or infinity, or a value too large for float32.")


def warn(message: str) -> None:
    """A `RuntimeWarning` that points at the caller's own line, however deep it was raised."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    inside = itertools.takewhile(lambda name: name.startswith("prh_jax."), modules)
    warnings.warn(message, RuntimeWarning, stacklevel=len(list(inside)) + 1)


def is_constant(x: Matrix) -> bool:
    low, high = (np.asarray(end, np.float64) for end in (x.min(axis=0), x.max(axis=0)))
    return np.allclose(low, high, rtol=2e-6, atol=0)


def explain_nan(
    scores: Matrix,
    a: Mapping[str, Matrix],
    b: Mapping[str, Matrix],
    flaw: Callable[[Matrix], str | None] | None = None,
) -> None:
    """If any of the [La, Lb] scores is NaN, raises for a non-finite layer, or else warns why.

    Every metric turns non-finite and degenerate layers into NaN. Looking at the layers only then
    spares sound input a pass over its values.
    """
    if is_traced(scores, a, b):
        return
    undefined: Any = np.isnan(scores).reshape(len(a), len(b), -1).any(axis=2)
    if not undefined.any():
        return
    whole = [*undefined.all(axis=1), *undefined.all(axis=0)]
    named = {**a, **b}
    suspects = {name: x for (name, x), bad in zip(named.items(), whole, strict=True) if bad}
    require_finite(suspects)
    constant = [name for name, x in suspects.items() if is_constant(x)]
    flaws = [f"{name} {found}" for name, x in suspects.items() if flaw and (found := flaw(x))]
    if constant:
        cause = f"{' and '.join(constant)} {'is' if len(constant) == 1 else 'are'} constant"
    elif flaws:
        cause = flaws[0]
    else:
        cause = (
            f"{' or '.join(suspects or named)} is degenerate (no spread that this metric can use)"
        )
    warn(f"{cause}, so the score is NaN.")
