"""ADMM for either hinge: slower than L-BFGS, but needs neither a smooth loss nor scaled data.

It splits the penalty on w from the loss on the scores Xw. The columns of X are orthogonal, so the
system I + ρXᵀX is diagonal and each problem can adapt its own ρ for free.

References:
  Boyd et al., "Distributed Optimization and Statistical Learning via the Alternating Direction
  Method of Multipliers", 2011.
  Lorenz and Tran-Dinh, "Non-stationary Douglas-Rachford and alternating direction method of
  multipliers: adaptive step-sizes and convergence", 2019.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from prh_jax.probes.problem import PerProblem, PerRow, Problems, Solution, Weights, divide, total

RELAXATION = 1.8  # over-relaxation, between 1 and 2
BALANCE = 3  # ρ is steered towards this multiple of ‖α‖ / ‖Xw‖
STEPS_PER_CHECK = 10  # steps between evaluations of the duality gap


class State(NamedTuple):
    iteration: Array
    weights: Weights
    # Douglas-Rachford's variable: at the optimum, the scores minus αy / ρ.
    point: PerRow
    # Xᵀ(point - scores), tracked so that one product with X serves both the step and the bound.
    residual: Weights
    rho: PerProblem
    best: Solution


def minimize(problems: Problems, tolerance: float, max_iterations: int) -> Solution:
    """Solves `problems`, whose design must have orthogonal columns."""
    x, y, c = problems.design, problems.signs, problems.c
    spectrum = jnp.sum(x**2, axis=0)
    # Columns of rounding noise are not orthogonal. Inflating their norms keeps the steps stable.
    spectrum += 1e-12 * spectrum.max()

    def dual(state: State) -> PerRow:
        slack = problems.slack(state.point)
        if problems.squared:
            return slack / (1 / state.rho + 0.5 / c)
        return jnp.minimum(slack * state.rho, c)

    def step(_: int, state: State) -> State:
        weights, point, residual, rho = state.weights, state.point, state.residual, state.rho
        force = dual(state) * y
        pull = force @ x
        move = (rho * residual + 2 * pull - weights) / (1 + rho * spectrum)
        weights += move
        return state._replace(
            weights=weights,
            point=point + RELAXATION * (weights @ x.T - point - force / rho),
            residual=(1 - RELAXATION) * (residual - spectrum * move) - RELAXATION * pull / rho,
        )

    def iterate(state: State) -> State:
        state = jax.lax.fori_loop(0, STEPS_PER_CHECK, step, state)
        iteration, weights, point, residual, rho, best = state
        alpha, scores = dual(state), weights @ x.T
        pull = (alpha * y) @ x
        lower = problems.lower_bound(alpha, pull)
        for scale in (1, _separating_scale(y, problems.times_margins(scores, -1))):
            upper = problems.upper_bound(scale * weights, scale * scores)
            best = best.improve(Solution(scale * weights, upper, lower), tolerance)

        # ρ follows the ratio of the dual and primal norms, at a decaying rate so that it settles.
        ratio = BALANCE * jnp.sqrt(divide(total(alpha**2), total(scores**2)))
        rate = 1 / (1 + (iteration.astype(jnp.float32) / 200) ** 2)
        new = rho * jnp.clip(jnp.sqrt(ratio / rho), 0.25, 4) ** rate
        shift = 1 / rho - 1 / new
        point, residual = point + shift * alpha * y, residual + shift * pull
        return State(iteration + STEPS_PER_CHECK, weights, point, residual, new, best)

    def running(state: State) -> Array:
        return (state.iteration < max_iterations) & state.best.unfinished(tolerance).any()

    best = problems.origin()
    rho = jnp.full_like(best.upper, 0.3 * c)
    state = State(jnp.int32(0), best.weights, jnp.zeros_like(y), best.weights, rho, best)
    return jax.lax.while_loop(running, iterate, state).best


def _separating_scale(signs: PerRow, scores: PerRow) -> PerProblem:
    """The scale for w that lifts every margin above 1, or 0 if w does not separate the classes.

    On separable data with a large c, a tiny margin violation outweighs the whole optimal objective,
    so the unscaled w would give a useless upper bound.
    """
    least = jnp.min(signs * scores, axis=1, keepdims=True, where=signs != 0, initial=jnp.inf)
    return divide(jnp.float32(1 + 1e-5), least)
