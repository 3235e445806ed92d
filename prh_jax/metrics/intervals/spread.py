"""The input (`Sample`) and the output (`Spread`) of every estimator of a score's variance."""

import abc
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from jaxtyping import Float, Int

from prh_jax.metrics.permutations import Codes, units_of


@dataclasses.dataclass(frozen=True)
class Sample:
    """Paired rows, and the labels that say how they depend on each other."""

    a: Float[np.ndarray, "n da"]
    b: Float[np.ndarray, "n db"]
    seed: int
    groups: Codes | None
    blocks: Codes | None
    exclude: Codes | None
    # A cache of work on single layers, for samples with the same layers and labels.
    shared: dict[Any, Any] | None = None

    def work_on(self, side: int, compute: Callable[[np.ndarray], Any], most: float = np.inf) -> Any:
        """`compute` of a (side 0) or of b, from `shared`, which keeps at most so many results."""
        x, shared = (self.a, self.b)[side], {} if self.shared is None else self.shared
        layer, result = shared.get((id(x), side), (lambda: None, None))
        # Once an array is freed, such as a temporary view, another may get its id.
        if layer() is not x:
            if len(shared) >= most:
                shared.popitem()
            result = compute(x)
            shared[id(x), side] = weakref.ref(x), result
        return result

    @functools.cached_property
    def units(self) -> Codes:
        """Each row's sampling unit. Rows of different units are independent draws."""
        return units_of(len(self.a), self.blocks, self.exclude)

    @functools.cached_property
    def unit_count(self) -> int:
        return int(self.units.max()) + 1

    def rows_of(self, units: Int[np.ndarray, " some"]) -> Int[np.ndarray, " rows"]:
        return np.flatnonzero(np.isin(self.units, units))


class Variance(NamedTuple):
    estimate: float
    freedom: float  # the estimate's degrees of freedom
    slope: float = 0  # d variance / d mean, which makes an interval asymmetric

    def plus(self, other: "Variance") -> "Variance":
        """The variance with an independent error added, with Satterthwaite's degrees of freedom."""
        total = self.estimate + other.estimate
        if not other.estimate:
            return self
        doubt = self.estimate**2 / self.freedom + other.estimate**2 / other.freedom
        return Variance(total, total**2 / doubt)

    def bounds(self, value: float, t: float) -> tuple[float, float]:
        """The interval of true means from which `value` lies within `t` standard errors.

        A score made of a few rare matches varies less when it happens to be low, so a symmetric
        interval would miss too often. As in Wilson's interval for a proportion, each
        candidate mean is judged by the variance that it would have.
        """
        shift = t**2 * self.slope / 2
        margin = np.sqrt(t**2 * self.estimate + shift**2)
        return float(value + shift - margin), float(value + shift + margin)


class Spread(abc.ABC):
    """A statistic's sampling variation, in enough detail to pair it with another statistic's."""

    @abc.abstractmethod
    def variance(self) -> Variance: ...

    @abc.abstractmethod
    def __sub__(self, other: Self) -> "Spread":
        """The spread of the difference of two statistics that were taken on the same rows."""

    @abc.abstractmethod
    def times(self, factor: float) -> "Spread":
        """The spread of the statistic multiplied by `factor`."""

    @classmethod
    @abc.abstractmethod
    def mean(cls, spreads: Sequence[Any]) -> "Spread":
        """The spread of the mean of several statistics on the same rows."""

    @classmethod
    @abc.abstractmethod
    def covariance(cls, spreads: Sequence[Any]) -> Float[np.ndarray, "m m"]:
        """The covariance matrix of several statistics on the same rows, up to a common factor."""

    def interval(self, value: float, level: float = 0.95) -> tuple[float, float]:
        variance = self.variance()
        return variance.bounds(value, scipy.special.stdtrit(variance.freedom, (1 + level) / 2))
