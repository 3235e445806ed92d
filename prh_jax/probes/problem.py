"""A batch of binary SVM problems on one design matrix, and bounds on their minima.

Each problem minimises ½‖w‖² + c Σ loss(1 - y w·x) over the rows x of the design. Any w gives an
upper bound on the minimum. Any α ≥ 0 (and α ≤ c, for the plain hinge) gives the lower bound

    Σ α - ½‖Σ α y x‖² - ‖α‖² / 4c,

without its last term for the plain hinge. A solver stops when the two meet.

A row's loss is given the weight v by scaling the row, and its margin of 1, by m = v, or by m = √v
for the squared hinge. The first term of the lower bound is then Σ m α.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from prh_jax.backend import host

Weights = Float[Array, "problems d"]
PerRow = Float[Array, "problems n"]
PerProblem = Float[Array, "problems 1"]


def total(x: Float[Array, "problems m"]) -> PerProblem:
    """The sum for each problem, as a column."""
    return x.sum(axis=1, keepdims=True)


def divide(a: Any, b: Array) -> Array:
    """a / b, or 0 where b is not positive."""
    return host.namespace(a, b).where(b > 0, a / b, 0)


class Solution(NamedTuple):
    """The best weights so far, their objective, and the best lower bound on its minimum."""

    weights: Weights
    upper: PerProblem
    lower: PerProblem

    def gap(self) -> PerProblem:
        """The relative duality gap."""
        xp = host.namespace(*self)
        return xp.where(self.upper <= self.lower, 0, (self.upper - self.lower) / self.lower)

    def unfinished(self, tolerance: float) -> Bool[Array, "problems 1"]:
        return self.upper - self.lower > tolerance * self.lower

    def improve(self, other: "Solution", tolerance: float) -> "Solution":
        """The better weights and the tighter bounds of the two solutions. NaNs in `other` lose.

        A finished problem is left alone, so its answer does not depend on the rest of the batch.
        """
        xp, live = host.namespace(*self, *other), self.unfinished(tolerance)
        better = live & (other.upper < self.upper)
        return Solution(
            xp.where(better, other.weights, self.weights),
            xp.where(better, other.upper, self.upper),
            xp.where(live & (other.lower > self.lower), other.lower, self.lower),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problems:
    """Binary SVM problems that share their features and differ in their labels.

    Attributes:
        design: The features, with a last column for the intercept.
        signs: Each problem's labels y: 1 or -1, or 0 for a row that the problem leaves out.
        c: The weight of the loss.
        squared: Whether the hinge is squared.
        margins: Each row's m, if rows are weighted; see the module's docstring.
        divided: Whether the rows are sharded, so that no device holds the whole design.
    """

    design: Float[Array, "n d"]
    signs: PerRow
    c: Float[Array, ""]
    squared: bool = dataclasses.field(metadata={"static": True})
    margins: Float[Array, " n"] | None = None
    divided: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def xp(self) -> Any:
        """NumPy or `jax.numpy`, whichever holds the data."""
        return host.namespace(self.design, self.signs)

    def times_margins(self, x: PerRow, power: int = 1) -> PerRow:
        return x if self.margins is None else x * self.margins**power

    def slack(self, scores: PerRow) -> PerRow:
        """How far each row falls short of its margin."""
        return self.xp.maximum(self.signs * (self.times_margins(self.signs) - scores), 0)

    def upper_bound(self, weights: Weights, scores: PerRow) -> PerProblem:
        slack = self.slack(scores)
        return total(weights**2) / 2 + self.c * total(slack**2 if self.squared else slack)

    def lower_bound(self, alpha: PerRow, pull: Weights) -> PerProblem:
        """The dual objective at the best feasible multiple of `alpha`, given `pull` = Σ α y x."""
        linear = total(self.times_margins(alpha))
        quadratic = total(pull**2) + (total(alpha**2) / (2 * self.c) if self.squared else 0)
        scale = self.xp.minimum(divide(linear, quadratic), math.inf if self.squared else 1)
        return scale * (linear - scale * quadratic / 2)

    def origin(self) -> Solution:
        """Zero weights, where every solver starts."""
        upper = self.c * total(self.times_margins(self.signs**2, 2 if self.squared else 1))
        weights = self.xp.zeros((len(upper), self.design.shape[1]), upper.dtype)
        return Solution(weights, upper, self.xp.zeros_like(upper))
