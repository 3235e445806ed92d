"""Preconditioned L-BFGS for the squared hinge: tens of iterations, except on separable data.

References:
  Byrd, Nocedal and Schnabel, "Representations of quasi-Newton matrices and their use in limited
  memory methods", 1994.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from prh_jax.backend import host
from prh_jax.probes.problem import PerProblem, PerRow, Problems, Solution, Weights, divide, total

MEMORY = 10
LINE_SEARCH_STEPS = 2


class History(NamedTuple):
    """Ring buffers of steps and of the changes they made to the gradient.

    `inverse` inverts the triangular matrix of steps[i]·changes[j], for i no later than j. It turns
    the two-loop recursion's 2 * MEMORY sequential updates into a few batched products.
    """

    steps: Float[Array, "problems memory d"]
    changes: Float[Array, "problems memory d"]
    inverse: Float[Array, "problems memory memory"]

    def record(self, slot: Array, step: Weights, change: Weights) -> "History":
        """The history with the pair in `slot`, its oldest, replaced by a new one."""
        xp = host.namespace(step)
        new = xp.arange(MEMORY) == slot
        inverse = xp.where(new | new[:, None], 0, self.inverse)
        curvature = total(step * change)
        column = (new - _apply(inverse, _apply(self.steps, change))) * divide(1, curvature)
        return History(
            xp.where(new[:, None], step[:, None], self.steps),
            xp.where(new[:, None], change[:, None], self.changes),
            xp.where(new, column[..., None], inverse),
        )

    def direction(self, gradient: Weights, diagonal: Weights) -> Weights:
        """The quasi-Newton step, with `diagonal` as the first guess of the inverse Hessian."""
        first = _apply(self.inverse, _apply(self.steps, gradient))
        guess = diagonal * (gradient - _apply(self.changes.mT, first))
        curvatures = (self.steps * self.changes).sum(axis=-1)
        second = _apply(self.inverse.mT, curvatures * first - _apply(self.changes, guess))
        return -guess - _apply(self.steps.mT, second)


class State(NamedTuple):
    iteration: Any
    weights: Weights
    scores: PerRow
    step: Weights
    gradient: Weights
    history: History
    best: Solution


def minimize(problems: Problems, tolerance: float, max_iterations: int) -> Solution:
    """Solves `problems`, whose design must have nearly orthogonal columns to converge quickly."""
    xp, x, y, c = problems.xp, problems.design, problems.signs, problems.c
    spectrum = xp.sum(x**2, axis=0)
    rows = total(y**2)

    def iterate(state: State) -> State:
        weights, scores = state.weights, state.scores
        alpha = 2 * c * problems.slack(scores)
        pull = (alpha * y) @ x
        bounds = problems.upper_bound(weights, scores), problems.lower_bound(alpha, pull)
        best = state.best.improve(Solution(weights, *bounds), tolerance)

        gradient = weights - pull
        change = gradient - state.gradient
        history = state.history.record(state.iteration % MEMORY, state.step, change)
        # The Hessian is I + 2c Σ xxᵀ over rows inside the margin. Its diagonal is estimated from
        # their share of all rows, halved because they lie nearer the boundary than the average row.
        diagonal = 1 / (1 + c * divide(total(xp.sign(alpha)), rows) * spectrum)
        scale = divide(total(state.step * change), total(diagonal * change**2))
        direction = history.direction(gradient, diagonal * xp.where(scale > 0, scale, 1))

        motion = direction @ x.T
        length = _line_search(problems, weights, scores, direction, motion)
        step = length * direction
        return State(
            state.iteration + 1,
            weights + step,
            scores + length * motion,
            step,
            gradient,
            history,
            best,
        )

    def running(state: State) -> Array:
        return (state.iteration < max_iterations) & state.best.unfinished(tolerance).any()

    best = problems.origin()
    zero = best.weights
    empty = xp.zeros((len(y), MEMORY, x.shape[1]), x.dtype)
    history = History(empty, empty, xp.zeros((len(y), MEMORY, MEMORY), x.dtype))
    state = State(np.int32(0), zero, xp.zeros_like(y), zero, zero, history, best)
    return host.while_loop(running, iterate, state).best


def _line_search(
    problems: Problems, weights: Weights, scores: PerRow, direction: Weights, motion: PerRow
) -> PerProblem:
    """Newton's method on the step length, along which the objective is piecewise quadratic."""
    xp = problems.xp
    along, norm = total(weights * direction), total(direction**2)

    def refine(length: PerProblem) -> PerProblem:
        slack = problems.slack(scores + length * motion)
        slope = along + length * norm - 2 * problems.c * total(slack * problems.signs * motion)
        curvature = norm + 2 * problems.c * total(xp.where(slack > 0, motion**2, 0))
        return length - divide(slope, curvature)

    return host.repeat(LINE_SEARCH_STEPS, refine, xp.ones_like(norm))


def _apply(matrix: Float[Array, "problems a b"], v: Float[Array, "problems b"]) -> Array:
    return host.namespace(matrix, v).einsum("pab,pb->pa", matrix, v)
