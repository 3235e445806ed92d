"""Centred kernel alignment (CKA), by whichever form of the kernel is cheapest."""

import functools
from typing import Any

from jaxtyping import Array, Float

from prh_jax.arrays import with_checked_options
from prh_jax.backend import sharded
from prh_jax.metrics import inputs
from prh_jax.metrics.core import Definition, Job, Plan, score_pair
from prh_jax.metrics.hsic import linear_kernel, rbf_kernel, sharded_kernels
from prh_jax.metrics.numerics.bounds import clipped


def plan(
    job: Job, *, kernel: str = "linear", unbiased: bool = False, sigma: float | None = None
) -> Plan:
    if kernel not in ("linear", "rbf"):
        raise ValueError(f"kernel={kernel!r} is not one of linear, rbf.")
    if unbiased and job.n < 4:
        raise ValueError(f"Unbiased CKA needs at least 4 rows, not {job.n}.")
    if kernel == "linear" and sigma is not None:
        raise ValueError("sigma is the width of the RBF kernel; pass kernel='rbf' with it.")
    chosen = (
        rbf_kernel.plan(job, bool(unbiased), sigma)
        if kernel == "rbf"
        else linear_kernel.plan(job, bool(unbiased))
    )
    return chosen._replace(differentiable=True, bounds=(-1.0 if unbiased else 0.0, 1.0))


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
    a, b = inputs.as_matrices({"a": a, "b": b}, divided=True).values()
    job = Job(len(a), (a.shape[1],), (b.shape[1],))
    options: dict[str, Any] = {"kernel": kernel, "unbiased": unbiased, "sigma": sigma}
    bounds = plan(job, **options).bounds  # which also checks the options
    if sharded.is_sharded(a, b):
        score = sharded_kernels.scores([a], [b], None, **options)[0, 0, 0]
    elif kernel == "linear" and linear_kernel.can_stream(job):
        score = linear_kernel.streamed_cka(a, b, bool(unbiased))
    else:
        return score_pair(plan, a, b, **options)
    inputs.explain_nan(score, {"a": a}, {"b": b})
    return clipped(score, *bounds)


_definition = functools.partial(
    Definition, plan, interval="centred kernels", on_sharded=sharded_kernels.scores
)
DEFINITION = _definition(
    unbiased=functools.partial(cka, kernel="linear", unbiased=True),
    bias_remedy="add unbiased_cka to `metrics`",
)
UNBIASED = _definition(preset={"unbiased": True})
RBF = _definition(
    preset={"kernel": "rbf"},
    unbiased=functools.partial(cka, kernel="rbf", unbiased=True),
    bias_remedy="use metrics.cka(a, b, kernel='rbf', unbiased=True)",
)
