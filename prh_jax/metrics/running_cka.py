"""Linear CKA of rows that arrive in batches."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from prh_jax.backend import choices
from prh_jax.errors import require
from prh_jax.metrics import inputs
from prh_jax.metrics.hsic import kernels
from prh_jax.metrics.inputs import Matrix

# Three float64 products of this width take 6 GiB.
MAX_WIDTH = 2**14
_EPS64 = float(np.finfo(np.float64).eps)
# A layer's rows with two more columns: a 1, and the row's squared length.
Extended = Float[Any, "rows d+2"]


def _extended(x: Matrix, origin: Float[np.ndarray, " d"]) -> Extended:
    """Each row as [x, 1, ‖x‖²] in float64, with x = row - origin: one product gives HSIC's sums.

    They stay on an accelerator if they are there. Otherwise NumPy spares a compile for each batch
    size.
    """
    stays = isinstance(x, jax.Array) and not choices.reading_results_is_cheap()
    xp: Any = jnp if stays and choices.has_float64() else np
    x = xp.asarray(x, np.float64) - origin
    lengths = xp.einsum("ij,ij->i", x, x)[:, None]
    return xp.hstack([x, xp.ones_like(lengths), lengths])


def _centred_length(own: np.ndarray) -> Float[np.ndarray, " d+2"]:
    """The weights that turn an extended row into its squared distance from the mean row."""
    mean = own[-2, :-2] / own[-2, -2]
    return np.r_[-2 * mean, mean @ mean, 1]


class RunningCKA:
    """Linear CKA of all the rows so far, in memory that does not grow with them.

        result() = cka(all the batches of a, all the batches of b)

    It is exact, which the mean of each batch's CKA is not, and the batches may have any sizes and
    come in any order. It keeps three d x d sums in float64, taken about the first batch's median so
    that a large offset costs no digits. In a training loop, return the features from the compiled
    step and call `update` on them. For a loss, use `cka` itself.

    Args:
        unbiased: Whether to use the unbiased HSIC, as in `cka`.

    Example:
        >>> a, noise = np.random.default_rng(0).normal(size=(2, 1000, 8))
        >>> b, running = a + noise, RunningCKA()
        >>> for start in range(0, 1000, 64):
        ...     running.update(a[start : start + 64], b[start : start + 64])
        >>> abs(running.result() - float(metrics.cka(a, b))) < 1e-5
        True

    References:
        Kornblith et al., "Similarity of Neural Network Representations Revisited", 2019.
    """

    def __init__(self, unbiased: bool = False) -> None:
        self.unbiased = bool(unbiased)
        self._rows = 0
        self._origins: list[np.ndarray] = []
        self._sums: list[Any] = [0, 0, 0]  # of the extended rows' products: a b, a a and b b

    def update(self, batch_a: Float[Any, "rows da"], batch_b: Float[Any, "rows db"]) -> None:
        """Adds a batch of paired rows. A batch that is refused leaves the sums as they were.

        Args:
            batch_a: Some more rows of one representation.
            batch_b: The same samples, in the same order, in the other.
        """
        require(
            not inputs.is_traced(batch_a, batch_b),
            "RunningCKA.update keeps state, so it cannot be traced by jax.jit, vmap or grad; "
            "return the features from your step and call it outside, or use metrics.cka as a loss.",
        )
        batches = inputs.as_matrices({"batch_a": batch_a, "batch_b": batch_b}, fewest_rows=0)
        self._check_widths(batches)
        a, b = batches.values()
        if not len(a):
            return
        inputs.require_finite(batches)
        size, sums = choices.rows_per_chunk(), self._sums
        origins = self._origins or [np.median(np.asarray(x[:size], float), axis=0) for x in (a, b)]
        with jax.enable_x64(True):
            for start in range(0, len(a), size):
                x, y = map(_extended, (a[start : start + size], b[start : start + size]), origins)
                sums = [sums[0] + x.T @ y, sums[1] + x.T @ x, sums[2] + y.T @ y]
        self._rows, self._origins, self._sums = self._rows + len(a), origins, sums

    def result(self) -> float:
        """The CKA of all the rows so far. More may be added afterwards.

        Returns:
            A score from 0 to 1, which may be negative if it is unbiased. It is NaN, with a warning,
            if a side has no spread.
        """
        needed = 4 if self.unbiased else 2
        require(
            self._rows >= needed,
            f"RunningCKA needs at least {needed} rows and has {self._rows}; call update first.",
        )
        cross, own_a, own_b = map(np.asarray, self._sums)
        norms = {"a": self._hsic(own_a, own_a, own_a), "b": self._hsic(own_b, own_b, own_b)}
        for (side, norm), own in zip(norms.items(), (own_a, own_b), strict=True):
            # HSIC is a difference of sums of fourth powers, and may be nothing but their rounding.
            if norm <= 32 * _EPS64 * own[-1, -1]:
                inputs.warn(f"{side} has no spread that CKA can use, so the score is NaN.")
                return math.nan
        cosine = self._hsic(cross, own_a, own_b) / math.sqrt(norms["a"]) / math.sqrt(norms["b"])
        return float(np.clip(cosine, -1, 1))

    def _check_widths(self, batches: inputs.Named) -> None:
        for side, (name, x) in enumerate(batches.items()):
            width = x.shape[1]
            earlier = len(self._origins[side]) if self._origins else width
            require(width == earlier, f"{name} has {width} features; earlier ones had {earlier}.")
            require(
                width <= MAX_WIDTH,
                f"{name} has {width:,} features, and RunningCKA takes at most {MAX_WIDTH:,}; pool "
                "them, or use metrics.cka on a sample of the rows.",
            )

    def _hsic(self, cross: np.ndarray, own_a: np.ndarray, own_b: np.ndarray) -> float:
        n = self._rows
        trace = np.square(cross[:-2, :-2] - np.outer(cross[:-2, -2], cross[-2, :-2]) / n).sum()
        if not self.unbiased:
            return float(trace)
        # A centred Gram matrix's rows sum to 0, so without the diagonal they sum to minus it.
        length_a, length_b = _centred_length(own_a), _centred_length(own_b)
        diagonals = length_a @ cross @ length_b
        sum_a, sum_b = own_a[-2] @ length_a, own_b[-2] @ length_b
        return float(kernels.unbiased_hsic(trace - diagonals, diagonals, -sum_a, -sum_b, n))
