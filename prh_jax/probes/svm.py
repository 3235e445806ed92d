"""One-vs-rest linear SVMs with scikit-learn's `LinearSVC` objective."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from prh_jax.probes import inputs, solver

TOLERANCE = 1e-3
MAX_ITERATIONS = 10_000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearSVM:
    """A fitted probe, and a pytree.

    Attributes:
      weights: one weight vector for each target and class.
      bias: their intercepts.
      converged: whether `gap` is within the tolerance.
      gap: the relative duality gap: the objective is at most 1 + gap times its minimum.
      seen: whether the class occurs in the training labels.
      flat: whether the labels had shape [n] rather than [n, targets].
    """

    weights: Float[Array, "targets classes d"]
    bias: Float[Array, "targets classes"]
    converged: Bool[Array, "targets classes"]
    gap: Float[Array, "targets classes"]
    seen: Bool[Array, "targets classes"]
    flat: bool = dataclasses.field(metadata={"static": True})

    def predict(self, x: Any) -> Int[Array, "n *targets"]:
        """The highest-scoring class among those seen in training, shaped like the labels."""
        x = inputs.as_features(x)
        if x.shape[1] != self.weights.shape[-1]:
            raise ValueError(
                f"x has {x.shape[1]} features, but the SVM was fitted on {self.weights.shape[-1]}."
            )
        return _predict(self, x)


@jax.jit
def _predict(svm: LinearSVM, x: Float[Array, "n d"]) -> Int[Array, "n *targets"]:
    scores = jnp.einsum("nd,tkd->ntk", x, svm.weights, precision="highest") + svm.bias
    classes = jnp.argmax(jnp.where(svm.seen, scores, -jnp.inf), axis=-1)
    return classes[:, 0] if svm.flat else classes


def fit_linear_svm(
    x: Any,
    labels: Any,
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
      x: features [n, d].
      labels: classes from 0 to `num_classes` - 1, of shape [n, targets] or [n].
      c: the weight of the loss against the penalty.
      num_classes: the largest label plus one by default; required when `labels` is traced.
      loss: "squared_hinge", or "hinge" to drop the square.
      tolerance: the relative duality gap at which a problem has converged.
      max_iterations: when to give up and return the best weights found.

    Returns:
      The fitted `LinearSVM`. Traced input cannot be refused: where it is invalid, the weights are
      NaN and `converged` is false.

    Raises:
      ValueError: for unequal row counts, non-finite features, or invalid labels or options.

    Example:
      >>> svm = fit_linear_svm([[-2.0], [-1.0], [1.0], [2.0]], [0, 0, 1, 1])
      >>> svm.predict([[-3.0], [3.0]]).tolist()
      [0, 1]

    Reference:
      Fan et al., "LIBLINEAR: A Library for Large Linear Classification", 2008.
    """
    inputs.check_options(c, loss, tolerance, max_iterations)
    x = inputs.as_features(x)
    labels, num_classes = inputs.as_labels(labels, len(x), num_classes)
    return fit_rows(
        x, labels, np.ones(len(x), bool), c, num_classes, loss, tolerance, max_iterations
    )


@functools.partial(jax.jit, static_argnames=("num_classes", "loss"))
def fit_rows(
    x: Float[Array, "n d"],
    labels: Int[Array, "n *targets"],
    used: Bool[Array, " n"],
    c: float,
    num_classes: int,
    loss: str,
    tolerance: float,
    max_iterations: int,
) -> LinearSVM:
    """`fit_linear_svm` on the rows marked `used`, without its checks."""
    n = len(x)
    member = labels.reshape(n, -1).T[:, None, :] == jnp.arange(num_classes)[:, None]
    signs = jnp.where(used, jnp.where(member, 1, -1), 0).astype(x.dtype)
    design = jnp.where(used[:, None], jnp.pad(x, ((0, 0), (0, 1)), constant_values=1), 0)
    # Problems without rows are solved at once, so invalid traced input costs no iterations.
    valid = jnp.isfinite(design).all() & member.any(axis=1).all(axis=1)[:, None, None]
    with jax.default_matmul_precision("highest"):
        weights, gap = solver.solve(
            design,
            jnp.where(valid, signs, 0).reshape(-1, n),
            jnp.asarray(c, x.dtype),
            loss=loss,
            tolerance=tolerance,
            max_iterations=max_iterations,
        )
    weights = jnp.where(valid, weights.reshape(*signs.shape[:2], -1), jnp.nan)
    gap = jnp.where(valid[..., 0], gap.reshape(signs.shape[:2]), jnp.nan)
    return LinearSVM(
        weights=weights[..., :-1],
        bias=weights[..., -1],
        converged=gap <= tolerance,
        gap=gap,
        seen=(member & used).any(axis=-1),
        flat=labels.ndim == 1,
    )
