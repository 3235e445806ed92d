"""Centred kernel alignment (CKA), by whichever form of the kernel is cheapest."""

import dataclasses
import math
from typing import Any

from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.backend import sharded
from prh_jax.metrics import inputs
from prh_jax.metrics.core import Job, Measure, Plan, score_pair
from prh_jax.metrics.hsic import distance_kernel, linear_kernel, rbf_kernel, sharded_kernels
from prh_jax.metrics.inputs import Matrix
from prh_jax.metrics.numerics.float32 import clipped


@dataclasses.dataclass(frozen=True, kw_only=True)
class CKA(Measure):
    kernel: str = "linear"
    unbiased: bool = False
    sigma: float | None = None

    differentiable = True
    costly_interval = False

    def plan(self, job: Job) -> Plan:
        unbiased, sigma = bool(self.unbiased), self.sigma
        if self.kernel not in ("linear", "rbf"):
            raise ValueError(f"kernel={self.kernel!r} is not one of linear, rbf.")
        if unbiased and job.n < 4:
            raise ValueError(f"Unbiased CKA needs at least 4 rows, not {job.n}.")
        if self.kernel == "linear":
            if sigma is not None:
                raise ValueError("sigma is the width of the RBF kernel; pass kernel='rbf' with it.")
            if job.needs_shards:
                return sharded_kernels.linear_plan(job, unbiased)
            return linear_kernel.plan(job, unbiased)
        if sigma is not None and not inputs.is_traced(sigma) and not 0 < sigma < math.inf:
            raise ValueError(f"sigma={sigma} is impossible; it must be positive, or None.")
        if job.needs_shards:
            return sharded_kernels.ShardedGaussian(job.n, unbiased, sigma)
        return distance_kernel.plan(job, rbf_kernel.GAUSSIAN, unbiased, sigma)

    def final(self, scores: Matrix) -> Matrix:
        return clipped(scores, -1.0 if self.unbiased else 0.0, 1.0)

    def unbiased_score(self, a: Matrix, b: Matrix) -> float:
        if self.unbiased or len(a) < 4:
            return math.nan
        return float(cka(a, b, kernel=self.kernel, unbiased=True, sigma=self.sigma))


@with_checked_options
@sharded.accepted
def cka(
    a: Float[Any, "n da"],
    b: Float[Any, "n db"],
    *,
    kernel: str = "linear",
    unbiased: bool = False,
    sigma: float | None = None,
) -> Float[Array, ""]:
    """Centred kernel alignment: the cosine between two centred matrices of similarities.

        cka = HSIC(K, L) / sqrt(HSIC(K, K) HSIC(L, L))

    K and L hold the kernel of every pair of rows, in a and in b. For the linear kernel and centred
    features, this is ‖AᵀB‖² / (‖AᵀA‖ ‖BᵀB‖) in the Frobenius norm. Every form has a gradient, and
    so can be a loss. `RunningCKA` takes rows that arrive in batches.

    Args:
        a: One representation, with a row for each sample.
        b: The same samples, in the same order, in another representation.
        kernel: "linear", or "rbf" for exp(-‖x - y‖² / 2σ²).
        unbiased: Whether to use the unbiased HSIC. Do so unless there are many more rows than
            features, since the plain score of unrelated wide layers is far above 0.
        sigma: σ, for both sides. By default, each side's median distance between distinct rows,
            on a fixed sample of 1,024 rows when there are more.

    Returns:
        A score from 0 to 1. The unbiased score may be negative.

    Example:
        >>> round(float(cka([[0], [1], [2]], [[5, 5], [3, 3], [1, 1]])), 5)
        1.0

    References:
        Kornblith et al., "Similarity of Neural Network Representations Revisited", 2019.
    """
    measure = CKA(kernel=kernel, unbiased=unbiased, sigma=sigma)
    named = measure.matrices({"a": a}, {"b": b})
    job, a, b = Job.of(*named), named[0]["a"], named[1]["b"]
    # One pair needs no prepared states, so where it can, it is read a chunk at a time.
    if isinstance(measure.plan(job), linear_kernel.ByFeatures) and linear_kernel.can_stream(job):
        return measure.finish(linear_kernel.streamed_cka(a, b, bool(unbiased)), *named)
    return score_pair(CKA, a, b, **vars(measure))
