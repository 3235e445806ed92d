"""One-vs-rest linear SVMs with scikit-learn's `LinearSVC` objective."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from prh_jax import arrays
from prh_jax.backend import devices, host, sharded
from prh_jax.backend.sharded import ShardedRows
from prh_jax.probes import inputs, solver
from prh_jax.probes.problem import Problems, Solution

TOLERANCE = 1e-3
MAX_ITERATIONS = 20_000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearSVM:
    """What `fit_linear_svm` returns: a fitted probe, which is also a pytree.

    Attributes:
        weights: One weight vector for each target and class, [targets, classes, d].
        bias: Their intercepts, [targets, classes].
        converged: Whether `gap` is within the tolerance.
        gap: The relative duality gap: the objective is at most 1 + gap times its minimum.
        seen: Whether the class occurs in the training labels.
        flat: Whether the labels had shape [n] rather than [n, targets].

    Example:
        >>> svm = fit_linear_svm([[-2.0], [-1.0], [1.0], [2.0]], [0, 0, 1, 1])
        >>> svm.weights.shape, bool(svm.converged.all())
        ((1, 2, 1), True)
    """

    weights: Float[Array, "targets classes d"]
    bias: Float[Array, "targets classes"]
    converged: Bool[Array, "targets classes"]
    gap: Float[Array, "targets classes"]
    seen: Bool[Array, "targets classes"]
    flat: bool = dataclasses.field(metadata={"static": True})

    @sharded.accepted
    def predict(self, x: Float[Any, "n d"]) -> Int[Array, "n *targets"]:
        """The class k with the highest w_k·x + b_k, among those seen in training.

        Args:
            x: Features, as wide as those that the probe was fitted on.

        Returns:
            A class for each row and target, shaped like the training labels.
        """
        x = inputs.as_features(x)
        if x.shape[1] != self.weights.shape[-1]:
            raise ValueError(
                f"x has {x.shape[1]} features, but the SVM was fitted on {self.weights.shape[-1]}."
            )
        if isinstance(x, ShardedRows):
            return np.asarray(_predict(self, x.rows))[: len(x)]  # type: ignore[return-value]
        return _predict(self, x)


@host.or_compiled()
@jax.default_matmul_precision("highest")
def _predict(svm: LinearSVM, x: Float[Array, "n d"]) -> Int[Array, "n *targets"]:
    xp = host.namespace(x)
    scores = xp.tensordot(x, svm.weights, (1, 2)) + svm.bias
    classes = xp.argmax(xp.where(svm.seen, scores, -np.inf), axis=-1)
    return devices.replicate(classes[:, 0] if svm.flat else classes)


@arrays.with_checked_options
@sharded.accepted
def fit_linear_svm(
    x: Float[Any, "n d"],
    labels: Int[Any, "n *targets"],
    *,
    c: float = 1.0,
    num_classes: int | None = None,
    loss: str = "squared_hinge",
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
) -> LinearSVM:
    """Fits a one-vs-rest linear SVM for every target and class, in one batched program.

    With y = 1 on the rows of a class and -1 elsewhere, each problem minimises

        ½(‖w‖² + b²) + c Σ max(0, 1 - y(w·x + b))²,

    the objective of scikit-learn's `LinearSVC`. The input is not scaled.

    Args:
        x: Features, with a row for each sample.
        labels: Classes from 0, of shape [n], or [n, targets] to probe several targets at once.
        c: The weight of the loss against the penalty. Lower it to regularise more.
        num_classes: The largest label plus one by default. It is required when `labels` is traced.
        loss: "squared_hinge", or "hinge" to drop the square.
        tolerance: The relative duality gap at which a problem has converged.
        max_iterations: When each of the two solvers gives up, and returns its best weights.

    Returns:
        The fitted `LinearSVM`. Traced input cannot be refused: where it is invalid, the weights are
        NaN and `converged` is false.

    Raises:
        ValueError: For unequal row counts, non-finite features, or invalid labels or options.

    Example:
        >>> svm = fit_linear_svm([[-2.0], [-1.0], [1.0], [2.0]], [0, 0, 1, 1])
        >>> svm.predict([[-3.0], [3.0]]).tolist()
        [0, 1]

    References:
        Fan et al., "LIBLINEAR: A Library for Large Linear Classification", 2008.
    """
    inputs.check_options(c, loss, tolerance, max_iterations)
    x = inputs.as_features(x)
    labels, num_classes = inputs.as_labels(labels, len(x), num_classes)
    used = np.ones(len(x), bool)
    return fit_rows(x, labels, used, c, num_classes, loss, tolerance, max_iterations)


def fit_rows(
    x: Float[ArrayLike, "n d"] | ShardedRows,
    labels: Int[Any, "n *targets"],
    used: Bool[np.ndarray, " n"],
    c: float,
    num_classes: int,
    loss: str,
    tolerance: float,
    max_iterations: int,
) -> LinearSVM:
    """`fit_linear_svm` on the rows marked `used`, without its checks."""
    if isinstance(x, ShardedRows):
        problems, seen = _pose_divided(
            x.rows, x.padded(labels), x.padded(used), c, num_classes, loss
        )
    else:
        problems, seen = _pose(x, labels, used, c, num_classes, loss)
    solution = solver.solve(problems, tolerance, max_iterations)
    return _collect(solution, seen, tolerance, flat=np.ndim(labels) == 1)


def _pose(
    x: Any, labels: Any, used: np.ndarray, c: Any, num_classes: int, loss: str
) -> tuple[Problems, Bool[Array, "targets classes"]]:
    """A one-vs-rest problem for each target and class, and whether the class has any rows.

    Traced input cannot raise an error, so an invalid target gets all-zero signs, and later NaNs.
    """
    # In NumPy this takes a millisecond; compiling it takes hundreds.
    xp: Any = jnp if any(isinstance(a, jax.core.Tracer) for a in (x, labels, c)) else np
    member = labels.reshape(len(x), -1).T[:, None] == xp.arange(num_classes)[:, None]
    valid = xp.isfinite(x).all() & (c > 0) & member.any(axis=1).all(axis=1)
    signs = (2 * member.astype(np.float32) - 1) * (used & valid[:, None, None])
    design = xp.pad(x, ((0, 0), (0, 1)), constant_values=1) * used[:, None]
    squared = loss == "squared_hinge"
    problems = Problems(design, signs.reshape(-1, len(x)), xp.asarray(c, np.float32), squared)
    return problems, (signs > 0).any(axis=-1)


@jax.jit(static_argnums=(4, 5))
def _pose_divided(
    x: Array, labels: Array, used: Any, c: Any, num_classes: int, loss: str
) -> tuple[Problems, Bool[Array, "targets classes"]]:
    problems, seen = _pose(x, devices.shard_rows(labels), used, c, num_classes, loss)
    design, signs = devices.shard_rows((problems.design, problems.signs.T))
    problems = dataclasses.replace(problems, design=design, signs=signs.T, divided=True)
    return problems, devices.replicate(seen)


@host.or_compiled("flat")
def _collect(
    solution: Solution, seen: Bool[Array, "targets classes"], tolerance: float, flat: bool
) -> LinearSVM:
    """The solution arranged by target and class, with NaN for a target whose input was invalid."""
    xp, valid = host.namespace(seen), seen.any(axis=1, keepdims=True)
    weights = xp.where(valid[..., None], solution.weights.reshape(*seen.shape, -1), np.nan)
    gap = xp.where(valid, solution.gap().reshape(seen.shape), np.nan)
    svm = LinearSVM(weights[..., :-1], weights[..., -1], gap <= tolerance, gap, seen, flat)
    return devices.replicate(svm)
