"""Users' arrays, labels and options, as the metrics and the probes both take them."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def require_unmasked(x: Any, name: str) -> None:
    """Refuses masked values: NumPy and scikit-learn would drop the mask and use them as data."""
    if isinstance(x, list | tuple):
        rows = [row for row, each in enumerate(x) if _is_masked(each)]
    else:
        rows = np.argwhere(np.atleast_1d(x.mask))[:1, 0].tolist() if _is_masked(x) else []
    if rows:
        raise ValueError(
            f"{name} has a missing value at row {rows[0]}, which is masked; leave such rows out, "
            "or fill them in."
        )


def _is_masked(x: Any) -> bool:
    return isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x)


def as_array(x: Any, name: str = "The input") -> np.ndarray | jax.Array:
    """A NumPy or JAX array, sharing memory with `x` where it can."""
    require_unmasked(x, name)
    if hasattr(x, "todense") or (_is_tensor(x) and "sparse" in str(getattr(x, "layout", ""))):
        method = "to_dense" if _is_tensor(x) else "toarray" if hasattr(x, "toarray") else "todense"
        raise ValueError(f"{name} is a sparse matrix; make it dense first, with .{method}().")
    if _is_tensor(x):  # NumPy cannot read one that needs gradients, is on a GPU, or is in bfloat16
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    # pandas' nullable numbers would become objects, as would booleans beside other numbers.
    dtypes = list(x.dtypes) if hasattr(x, "iloc") and x.ndim == 2 else []
    kinds = {t.kind for t in dtypes}
    if kinds <= set("biuf") and (kinds > {"b"} or any(hasattr(t, "na_value") for t in dtypes)):
        x = x.to_numpy(float, na_value=np.nan)
    if not isinstance(x, jax.Array):
        x = np.asarray(x)
        x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())
    # JAX mixes 8-bit floats with no other type.
    tiny = x.dtype.itemsize == 1 and jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(np.float32) if tiny else x


def _is_tensor(x: Any) -> bool:
    return hasattr(x, "detach")


def _is_missing(label: Any) -> bool:
    """Whether a label is None, or NaN, NaT or pandas' NA, none of which equals itself."""
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def as_codes(labels: Any, name: str, n: int) -> np.ndarray | jax.Array:
    """Labels of any type as integers from 0, numbered in the labels' sorted order."""
    given, labels = labels, as_array(labels, name)
    if labels.shape != (n,):
        raise ValueError(f"{name} has shape {labels.shape}; expected one label a row, ({n},).")
    if isinstance(labels, jax.core.Tracer):
        return jnp.unique(labels, size=n, return_inverse=True)[1].astype(np.int32)
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biu":
        # In a list of text, NumPy would have made NaN the text "nan".
        values = given if isinstance(given, list | tuple) else labels
        missing = [row for row, label in enumerate(values) if _is_missing(label)]
        if missing:
            raise ValueError(
                f"{name} has a missing value at row {missing[0]} ({len(missing)} in all); give "
                "those rows a label, or leave them out."
            )
    try:
        return np.unique(labels, return_inverse=True)[1].astype(np.int32)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(f"{name} holds labels of type {kinds}; use text or numbers.") from None


def check_options(name: str, given: Iterable[str], function: Callable) -> None:
    """Refuses an option that `function` lacks, and lists those that it has."""
    parameters = inspect.signature(function).parameters
    known = [key for key, parameter in parameters.items() if parameter.kind.name == "KEYWORD_ONLY"]
    for option in given:
        if option not in parameters:
            offer = f"its options are {', '.join(known)}" if known else "it takes none"
            raise TypeError(f"{name} has no option {option!r}; {offer}.")


def with_checked_options(function: Function) -> Function:
    """Makes a misspelt keyword's error list the valid ones, which Python's own does not."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        check_options(function.__name__, options, function)
        return function(*args, **options)

    return cast(Function, call)
