"""Conversion and checks of what a user hands to a probe."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax import arrays
from prh_jax.backend.sharded import ShardedRows


def as_array(x: Any, name: str) -> Any:
    """A NumPy array, unless `x` is traced."""
    x = arrays.as_array(x, name)
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


def as_features(x: Any) -> Any:
    """A float32 matrix. Its values are checked, unless it is traced or already sharded."""
    if isinstance(x, ShardedRows):
        return x
    x = as_array(x, "x")
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"x must be a non-empty [rows, features] matrix, not of shape {x.shape}.")
    if x.dtype.kind in "cOSU":
        raise ValueError(f"x must hold real numbers, not {x.dtype}.")
    with np.errstate(over="ignore"):
        x = x.astype(np.float32)
    if isinstance(x, np.ndarray) and not np.isfinite(x).all():
        raise ValueError("x must be finite in float32, but holds NaN or infinite values.")
    return x


def as_labels(
    labels: Any, rows: int, num_classes: int | None
) -> tuple[Int[np.ndarray | Array, "n *targets"], int]:
    """Labels as int32, and the number of classes. Values are checked unless they are traced."""
    labels = as_array(labels, "labels")
    if labels.ndim not in (1, 2) or 0 in labels.shape:
        raise ValueError(f"labels must have shape [rows] or [rows, targets], not {labels.shape}.")
    if len(labels) != rows:
        raise ValueError(f"x has {rows} rows and labels has {len(labels)}; they must be paired.")
    if num_classes is not None and num_classes < 1:
        raise ValueError(f"num_classes must be positive, not {num_classes}.")
    if not isinstance(labels, np.ndarray):
        if num_classes is None:
            raise ValueError("Traced labels need a static num_classes.")
        return labels, num_classes

    if labels.dtype.kind in "cOSU":
        raise ValueError(f"labels must be integers from 0, not {labels.dtype}.")
    values = labels.astype(np.float64)
    if not np.all(np.isfinite(values) & (values == np.round(values))):
        raise ValueError("labels must be integers from 0, but some are not whole numbers.")
    if values.min() < 0:
        raise ValueError(f"labels must be integers from 0, but one is negative: {values.min():g}.")
    limit = num_classes or np.iinfo(np.int32).max
    if values.max() >= limit:
        raise ValueError(f"Label {values.max():g} is out of range for {limit} classes.")
    return values.astype(np.int32), num_classes or int(values.max()) + 1


def check_options(c: Any, loss: str, tolerance: float, max_iterations: int) -> None:
    if not isinstance(c, jax.core.Tracer) and not 0 < c < np.inf:
        raise ValueError(f"c must be positive and finite, not {c}.")
    if loss not in ("squared_hinge", "hinge"):
        raise ValueError(f"loss must be 'squared_hinge' or 'hinge', not {loss!r}.")
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive, not {tolerance}.")
    if max_iterations < 1:
        raise ValueError(f"max_iterations must be positive, not {max_iterations}.")


def as_weights(weights: Any, count: int, name: str = "sample_weight") -> Float[np.ndarray, " n"]:
    """`count` non-negative float64 weights. None, or a single number, gives equal weights."""
    weights = as_array(1 if weights is None else weights, name).astype(np.float64)
    if weights.shape not in ((), (count,)):
        raise ValueError(f"{name} has shape {weights.shape}; expected ({count},).")
    if not np.all((weights >= 0) & (weights < np.inf)):
        raise ValueError(f"{name} must be finite and not negative.")
    if not weights.any():
        raise ValueError(f"{name} is zero throughout; give some a positive weight.")
    return np.broadcast_to(weights, count)


def for_scikit_learn(x: Any, name: str = "X") -> Any:
    """Converts what scikit-learn cannot read: a tensor that needs gradients, or is in bfloat16."""
    arrays.require_unmasked(x, name)
    return as_array(x, name) if hasattr(x, "detach") else x
