"""Distance correlation: dependence of any kind, linear or not, with nothing to tune."""

from typing import Any

from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.backend import host
from prh_jax.metrics.core import Job, Measure, Plan, score_pair
from prh_jax.metrics.hsic import distance_kernel
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics import centring
from prh_jax.metrics.numerics.distances import root
from prh_jax.metrics.numerics.float32 import EPS


def _points(x: Array, _: Array | None) -> Array:
    return centring.trimmed(centring.fit_traced(x), centring.sample(x))(x)


_DISTANCE = distance_kernel.Kernel(_points, root, floor=0)
_root = host.or_compiled("least")(root)


class DistanceCorrelation(Measure):
    """The square root of the CKA whose kernel is Euclidean distance."""

    differentiable = True
    costly_interval = False

    def plan(self, job: Job) -> Plan:
        return distance_kernel.plan(job, _DISTANCE)

    def final(self, scores: Any) -> Matrix:
        # Where CKA is exactly 0, the root of its rounding error would show in the fourth decimal.
        return super().final(_root(scores, least=EPS))


@with_checked_options
def distance_correlation(a: Float[Any, "n da"], b: Float[Any, "n db"]) -> Float[Array, ""]:
    """Székely's distance correlation, which tends to 0 only if a and b are independent.

        distance_correlation = sqrt(⟨A, B⟩ / (‖A‖_F ‖B‖_F))

    A and B hold the Euclidean distances between all rows, in a and in b, less their row and column
    means. They are computed in blocks of rows, so no n x n matrix is held. The score has a
    gradient, and so can be a loss.

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.

    Returns:
        A score from 0 to 1. It is far above 0 for unrelated layers that are wide for their rows,
        so read it against `calibrate`.

    Example:
        >>> x = np.linspace(-1, 1, 101)[:, None]  # x and x² are dependent, but not correlated
        >>> round(float(distance_correlation(x, x**2)), 2), round(float(metrics.cka(x, x**2)), 2)
        (0.49, 0.0)

    References:
        Székely, Rizzo and Bakirov, "Measuring and testing dependence by correlation of distances",
        2007.
    """
    return score_pair(DistanceCorrelation, a, b)
