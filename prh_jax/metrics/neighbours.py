"""Each row's nearest neighbours."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from prh_jax import arrays
from prh_jax.arrays import with_checked_options
from prh_jax.backend import devices, host, sharded
from prh_jax.metrics import inputs, reuse
from prh_jax.metrics.core import Order, inverted
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.search import sharded_passes
from prh_jax.metrics.search.passes import search
from prh_jax.metrics.search.ranking import Found
from prh_jax.metrics.search.space import SIMILARITIES, Space, embed


class Neighbours(NamedTuple):
    indices: Int[Any, "n k"]
    tied: Bool[Any, " n"]
    valid: Bool[Any, ""]  # false where traced input would have raised

    def permuted(self, order: Order) -> "Neighbours":
        return Neighbours(inverted(order)[self.indices][order], self.tied[order], self.valid)


@jax.jit(static_argnums=1)
def _unpad(found: Found, n: int) -> Neighbours:
    return devices.replicate(Neighbours(found.indices[:n], found.tied[:n], found.settled[:n].all()))


def finder(
    n: int,
    *,
    k: int = 10,
    similarity: str = "cosine",
    center: bool = False,
    seed: int = 0,
    exclude: Any = None,
) -> Callable[[Matrix, int], tuple[Neighbours, Space]]:
    """Checks the options of a search, and returns it as a function of the rows and their side."""
    if similarity not in SIMILARITIES:
        raise ValueError(f"similarity={similarity!r} is not one of {', '.join(SIMILARITIES)}.")
    labels = None if exclude is None else arrays.as_codes(exclude, "exclude", n)
    ruled_out = np.bincount(labels).max() if isinstance(labels, np.ndarray) else 1
    if not isinstance(k, numbers.Integral) or not 1 <= k <= n - ruled_out:
        raise ValueError(
            f"k={k} is impossible; it must be a whole number from 1 to {n - ruled_out}, the "
            f"number of possible neighbours among {n} rows."
        )

    def find(x: Matrix, side: int) -> tuple[Neighbours, Space]:
        on_host = host.can_take(x, labels, seed) and not sharded.is_sharded(x)
        space = embed(x, labels, similarity, bool(center), on_host)
        # If both sides broke ties alike, two constant layers would share all their neighbours.
        tie_seed: Any = 2 * (seed if inputs.is_traced(seed) else int(seed)) + side
        tie_seed = (
            tie_seed.astype(np.uint32)
            if inputs.is_traced(tie_seed)
            else np.uint32(tie_seed % 2**32)
        )
        passes = sharded_passes.search if sharded.is_sharded(x) else search
        found = passes(space, n, tie_seed, int(k), similarity != "dot", labels is not None)
        if isinstance(found.indices, np.ndarray):
            return Neighbours(found.indices, found.tied, found.settled.all()), space
        return _unpad(found, n), space

    return find


def lister(n: int, **options: Any) -> Callable[[Matrix, int], Neighbours]:
    """`finder`, for callers that want the lists alone."""
    find = finder(n, **options)
    if options.get("exclude") is not None:
        options["exclude"] = arrays.as_codes(options["exclude"], "exclude", n)
    return reuse.shared_search(lambda x, side: find(x, side)[0], options)


@sharded.accepted
def _find(x: Any, **options: Any) -> Neighbours:
    (x,) = inputs.as_matrices({"x": x}, divided=True).values()
    found, _ = finder(len(x), **options)(x, 0)
    if not inputs.is_traced(found) and not found.valid:
        inputs.require_finite({"x": x})
    return found


@with_checked_options
def nearest_neighbors(
    x: Float[Any, "n d"],
    *,
    k: int = 10,
    similarity: str = "cosine",
    center: bool = False,
    seed: int = 0,
    exclude: Any = None,
) -> Int[Array, "n k"]:
    """The exact k nearest other rows of each row, found without an n x n matrix.

    Args:
        x: A row for each sample.
        k: How many neighbours each row has.
        similarity: What makes rows near: "cosine", "dot" or "euclidean".
        center: Whether to subtract the mean row first.
        seed: Fixes the random order of rows that are tied to within rounding.
        exclude: A label for each row, such as its clip. A row's neighbours never share its label.

    Returns:
        The indices of each row's neighbours, nearest first.

    Raises:
        ValueError: For NaN or infinity. Under `jax.jit` every index is -1 instead.

    Example:
        >>> nearest_neighbors([[0.0], [1.0], [3.0]], k=1, similarity="euclidean").tolist()
        [[1], [0], [1]]

    References:
        Huh, Cheung, Wang and Isola, "The Platonic Representation Hypothesis", 2024.
    """
    found = _find(x, k=k, similarity=similarity, center=center, seed=seed, exclude=exclude)
    return host.as_jax(host.namespace(found.valid).where(found.valid, found.indices, -1))


@with_checked_options
def tied_share(
    x: Float[Any, "n d"],
    *,
    k: int = 10,
    similarity: str = "cosine",
    center: bool = False,
    seed: int = 0,
    exclude: Any = None,
) -> Float[Array, ""]:
    """The share of rows whose k-th neighbour was chosen at random from several that are tied.

        tied_share = #{i : the k-th and (k + 1)-th nearest rows to i are equally near} / n

    A large share means that the layer has many duplicate rows, which lowers every kNN metric.

    Args:
        x: A row for each sample.
        k: How many neighbours each row has.
        similarity: What makes rows near: "cosine", "dot" or "euclidean".
        center: Whether to subtract the mean row first.
        seed: Fixes the random order of rows that are tied to within rounding.
        exclude: A label for each row, such as its clip. A row's neighbours never share its label.

    Returns:
        A share from 0 to 1.

    Example:
        >>> float(tied_share([[0], [1], [2], [9]], k=1, similarity="euclidean"))
        0.25

    References:
        docs/metrics.md, "Neighbours and ties".
    """
    found = _find(x, k=k, similarity=similarity, center=center, seed=seed, exclude=exclude)
    share = found.tied.mean(dtype=np.float32)
    return host.as_jax(host.namespace(share).where(found.valid, share, np.nan))
