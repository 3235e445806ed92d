"""Each row's nearest neighbours."""

import dataclasses
import numbers
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from prh_jax import arrays
from prh_jax.arrays import with_checked_options
from prh_jax.backend import choices, devices, host, sharded
from prh_jax.metrics import inputs, reuse
from prh_jax.metrics.core import Permutation
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics.float32 import round_up
from prh_jax.metrics.search import host_passes, passes
from prh_jax.metrics.search.ranking import Found
from prh_jax.metrics.search.space import SIMILARITIES, Space, embed


class Neighbours(NamedTuple):
    indices: Int[Any, "n k"]  # nearest first
    tied: Bool[Any, " n"]  # whether the row's k-th place was drawn from several equally near rows
    valid: Bool[Any, ""]  # false for bad input, which cannot raise an error under `jax.jit`

    def permuted(self, permutation: Permutation) -> "Neighbours":
        places = jnp.arange(len(permutation), dtype=permutation.dtype)
        inverse = jnp.zeros_like(permutation).at[permutation].set(places)
        return Neighbours(inverse[self.indices][permutation], self.tied[permutation], self.valid)


@jax.jit(static_argnums=1)
def _unpad(found: Found, n: int) -> Neighbours:
    return devices.replicate(Neighbours(found.indices[:n], found.tied[:n], found.settled[:n].all()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """The options of `nearest_neighbors`. Call `checked` before searching."""

    k: int = 10
    similarity: str = "cosine"
    center: bool = False
    seed: Any = 0  # it may be traced
    exclude: Any = None

    def checked(self, n: int) -> Self:
        """This search with its `exclude` labels as integers, or an error if n rows rule it out."""
        if self.similarity not in SIMILARITIES:
            raise ValueError(
                f"similarity={self.similarity!r} is not one of {', '.join(SIMILARITIES)}."
            )
        labels = None if self.exclude is None else arrays.as_codes(self.exclude, "exclude", n)
        most = n - (np.bincount(labels).max() if isinstance(labels, np.ndarray) else 1)
        if not isinstance(self.k, numbers.Integral) or not 1 <= self.k <= most:
            raise ValueError(
                f"k={self.k} is impossible; it must be a whole number from 1 to {most}, the "
                f"number of possible neighbours among {n} rows."
            )
        return dataclasses.replace(self, exclude=labels)

    def run(self, x: Matrix, side: int) -> tuple[Neighbours, Space]:
        """Each row's neighbours, and the scaled points among which they were found."""
        seed = self.seed
        on_host = host.can_take(x, self.exclude, seed) and not sharded.is_sharded(x)
        space = embed(x, self.exclude, self.similarity, bool(self.center), on_host)
        # If both sides broke ties alike, two constant layers would share all their neighbours.
        if inputs.is_traced(seed):
            tie_seed = (2 * seed + side).astype(np.uint32)
        else:
            tie_seed = np.uint32((2 * int(seed) + side) % 2**32)
        k, by_distance = int(self.k), self.similarity != "dot"
        if not on_host:
            # Without the wait, a grid's many queued searches can deadlock a mesh of CPU devices.
            found = jax.block_until_ready(passes.search(space, tie_seed, k, by_distance))
            return _unpad(found, len(x)), space
        if not space.finite:
            invalid = Neighbours(np.zeros((len(x), k), np.int32), np.zeros(len(x), bool), np.False_)
            return invalid, space
        with host.quietly():
            found = host_passes.settle(space, self._proposals(x, space), tie_seed, k, by_distance)
        if not found.settled.all():
            found = jax.device_get(passes.last_pass(space, found, tie_seed, k, by_distance))
        return Neighbours(found.indices, found.tied, found.settled.all()), space

    def _proposals(self, x: Matrix, space: Space) -> host_passes.Proposals:
        """NumPy's candidates. In a study they serve both sides, and the intervals' longer lists."""
        count = int(self.k + choices.spare_candidates(self.k))
        count = round_up(count, 16) if reuse.SEARCHES.is_enabled else count
        options = count, self.similarity != "dot", self.exclude is not None
        key = vars(self) | {"k": None, "seed": None, "count": count}
        return reuse.SEARCHES.get(lambda *_: host_passes.propose(space, *options), x, 0, key)

    def find(self, x: Matrix, side: int) -> Neighbours:
        """Each row's neighbours, searched for only once inside `reuse.neighbours_remembered`."""
        return reuse.SEARCHES.get(lambda x, side: self.run(x, side)[0], x, side, vars(self))


@sharded.accepted
def _find(x: Any, **options: Any) -> Neighbours:
    (x,) = inputs.as_matrices({"x": x}, sharded=True).values()
    found, _ = Search(**options).checked(len(x)).run(x, 0)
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
