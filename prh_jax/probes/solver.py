"""Solves a batch of SVM problems: L-BFGS first, then ADMM on whatever it leaves unfinished."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from prh_jax.backend import choices, devices, host, threads
from prh_jax.backend.ring import Ring, block_size, on_shards
from prh_jax.probes import admm, lbfgs
from prh_jax.probes.problem import PerProblem, Problems, Solution, Weights

LBFGS_ITERATIONS = 400
# The solvers aim at this share of the tolerance: rotating the weights back adds rounding error.
HEADROOM = 0.8


def solve(problems: Problems, tolerance: float, max_iterations: int) -> Solution:
    """The best weights found, with bounds on each problem's minimum."""
    if not problems.squared:
        return _run_admm(problems, None, tolerance, max_iterations)
    (rows, columns), count = problems.design.shape, len(problems.signs)
    small = columns <= rows and choices.probe_runs_uncompiled(rows, columns, count)
    run = _run_lbfgs_on_host if small and host.can_take(problems, tolerance) else _run_lbfgs
    solution, finished = run(problems, tolerance, max_iterations)
    finish = functools.partial(_run_admm, problems, solution, tolerance, max_iterations)
    if isinstance(finished, jax.core.Tracer):
        return jax.lax.cond(finished, lambda: solution, finish)
    # A Python branch, unlike `cond`, compiles ADMM only when it is needed, which is rare.
    return solution if finished else finish()


def _run_lbfgs_on_host(
    problems: Problems, tolerance: float, max_iterations: int
) -> tuple[Solution, Any]:
    """`_run_lbfgs` in NumPy, for a design with no more columns than rows."""
    problems = jax.tree.map(np.asarray, problems)
    design = np.asarray(problems.design, np.float64)
    basis = np.linalg.eigh(design.T @ design)[1].T.astype(np.float32)
    with host.quietly():
        rotated = dataclasses.replace(problems, design=problems.design @ basis.T)
        limit = min(max_iterations, LBFGS_ITERATIONS)
        found = lbfgs.minimize(rotated, HEADROOM * tolerance, limit)
        solution = _certified(problems, found.weights @ basis, found.lower)
        return solution, np.all(solution.gap() <= tolerance)


@jax.jit
@jax.default_matmul_precision("highest")
def _run_lbfgs(problems: Problems, tolerance: float, max_iterations: int) -> tuple[Solution, Array]:
    """The solution by L-BFGS, and whether every problem has reached the tolerance."""
    rows, columns = problems.design.shape
    if rows < columns:
        basis = _principal_axes(problems)
    else:
        # Eigenvectors of XᵀX: too inexact for ADMM, but enough to precondition and cheaper than QR.
        design = devices.shard_rows(problems.design)
        basis = _eigenvectors(devices.replicate(design.T @ design))
    limit = jnp.minimum(max_iterations, LBFGS_ITERATIONS)
    solution = _in_basis(lbfgs.minimize, problems, basis, tolerance, limit)
    return solution, jnp.all(solution.gap() <= tolerance)


@jax.jit
@jax.default_matmul_precision("highest")
def _run_admm(
    problems: Problems, start: Solution | None, tolerance: float, max_iterations: int
) -> Solution:
    """`start`, with the problems that it leaves unfinished solved afresh by ADMM."""
    origin = problems.origin()
    start = origin if start is None else origin.improve(start, tolerance)
    rest = dataclasses.replace(problems, signs=problems.signs * start.unfinished(tolerance))
    basis = _principal_axes(problems)
    solution = _in_basis(admm.minimize, rest, basis, tolerance, max_iterations)
    return devices.replicate(start.improve(solution, tolerance))


@threads.one_matrix_at_a_time
def _eigenvectors(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    return jnp.linalg.eigh(matrix)[1].T


@threads.one_matrix_at_a_time
def _singular_vectors(design: Float[Array, "n d"]) -> Float[Array, "k d"]:
    return jnp.linalg.svd(jnp.linalg.qr(design, mode="r"), full_matrices=False)[2]


def _principal_axes(problems: Problems) -> Float[Array, "k d"]:
    """The design's right singular vectors. In their basis, its columns are orthogonal."""
    if not problems.divided:
        return _singular_vectors(problems.design)

    def add(total: Array, rows: Array) -> tuple[Array, None]:
        return jnp.linalg.qr(jnp.vstack([total, rows]), mode="r"), None

    def triangle(ring: Ring, shard: Array) -> Array:
        """The R factor of the design, from those of its shards (TSQR; Demmel et al., 2012)."""
        start = jnp.zeros((shard.shape[1],) * 2, shard.dtype)
        block = block_size(shard, max(len(shard) // 16, shard.shape[1]))
        own = jax.lax.scan(add, start, shard.reshape(-1, block, shard.shape[1]))[0]
        # All devices merge the factors in the same order, so their axes are equal to the bit.
        return jax.lax.fori_loop(
            0, ring.size, lambda i, r: add(r, ring.from_device(own, i))[0], start
        )

    return _singular_vectors(on_shards(triangle, problems.design))


def _in_basis(
    minimize: Callable[..., Solution],
    problems: Problems,
    basis: Float[Array, "k d"],
    tolerance: float,
    max_iterations: int | Array,
) -> Solution:
    """Runs `minimize` in an orthonormal basis of the rows' span, which leaves objectives unchanged.

    Each device gets some of the problems, and iterates without communicating. If the rows are
    sharded instead, all devices work on every problem, with an all-reduce at each step.
    """
    if problems.divided:
        rotated = dataclasses.replace(
            problems, design=devices.shard_rows(problems.design @ basis.T)
        )
        found = minimize(rotated, HEADROOM * tolerance, max_iterations)
        return devices.replicate(_certified(problems, found.weights @ basis, found.lower))
    design = devices.replicate(devices.shard_rows(problems.design) @ basis.T)
    count, shares = len(problems.signs), devices.device_count()
    signs = jnp.pad(problems.signs, ((0, -count % shares), (0, 0))).reshape(-1, shares, len(design))

    def share(index: Array, dealt: Problems, tolerance: Array, limit: Array) -> Solution:
        return minimize(dataclasses.replace(dealt, signs=dealt.signs[:, index]), tolerance, limit)

    dealt = dataclasses.replace(problems, design=design, signs=signs)
    parts = devices.split_map(share, shares, dealt, HEADROOM * tolerance, max_iterations)
    weights, _, lower = (x.swapaxes(0, 1).reshape(-1, x.shape[-1])[:count] for x in parts)
    return devices.replicate(_certified(problems, weights @ basis, lower))


def _certified(problems: Problems, weights: Weights, lower: PerProblem) -> Solution:
    """The solution with its objective recomputed in the original basis, so that its gap is true."""
    return Solution(weights, problems.upper_bound(weights, weights @ problems.design.T), lower)
