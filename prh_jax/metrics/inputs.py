"""Turning users' arrays into matrices, and saying what is wrong with them."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Matrix = np.ndarray | jax.Array


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_array(x: Any) -> Matrix:
    """A NumPy or JAX array, sharing memory with `x` where it can."""
    if isinstance(x, jax.Array):
        return x
    if hasattr(x, "detach"):  # a torch tensor; NumPy cannot read its bfloat16
        x = x.detach()
        x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    x = np.asarray(x)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())


def as_matrices(named: Mapping[str, Any]) -> dict[str, Matrix]:
    """Checks that the inputs are real matrices with the same rows."""
    matrices = {name: as_array(x) for name, x in named.items()}
    first, reference = next(iter(matrices.items()))
    for name, x in matrices.items():
        if x.ndim != 2 or x.shape[0] < 2 or x.shape[1] < 1:
            raise ValueError(f"{name} has shape {x.shape}; expected [rows >= 2, features >= 1].")
        if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
            raise ValueError(f"{name} has dtype {x.dtype}; expected real numbers.")
        if len(x) != len(reference):
            fits = x.shape[1] == len(reference) or len(x) == reference.shape[1]
            raise ValueError(
                f"{first} has {len(reference)} rows and {name} has {len(x)}; rows are paired "
                f"samples, so the counts must be equal.{' Is one transposed?' if fits else ''}"
            )
    return matrices


def as_codes(labels: Any, name: str, n: int) -> Matrix:
    """Labels of any type as integers, equal where the labels are."""
    labels = as_array(labels)
    if labels.shape != (n,):
        raise ValueError(f"{name} has shape {labels.shape}; expected one label a row, ({n},).")
    unique: Any = jax.tree_util.Partial(jnp.unique, size=n) if is_traced(labels) else np.unique
    return unique(labels, return_inverse=True)[1].astype(np.int32)


def require_finite(named: Mapping[str, Matrix]) -> None:
    for name, x in named.items():
        with np.errstate(over="ignore", invalid="ignore"):
            ends = np.array([x.min(), x.max()]).astype(np.float32)
        if not np.isfinite(ends).all():
            raise ValueError(f"{name} holds NaN or infinity, or a value too large for float32.")


def explain_nan(scores: jax.Array, a: Mapping[str, Matrix], b: Mapping[str, Matrix]) -> None:
    """Raises for non-finite inputs and warns of degenerate ones, given the [a, b] scores.

    Kernels turn both into NaN, so that sound input pays for no separate pass.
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
    constant = [name for name, x in suspects.items() if np.allclose(x, x[:1], rtol=1e-6, atol=0)]
    cause = (
        f"{' and '.join(constant)} {'is' if len(constant) == 1 else 'are'} constant"
        if constant
        else f"{' or '.join(suspects or named)} is degenerate (no spread that this metric can use)"
    )
    warnings.warn(f"{cause}, so the score is NaN.", RuntimeWarning, stacklevel=4)
