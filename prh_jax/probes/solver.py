"""Binary linear SVMs that share one design matrix, solved together by ADMM."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from prh_jax import devices

RELAXATION = 1.8
STEPS_PER_CHECK = 10


class Solution(NamedTuple):
    weights: Float[Array, "problems d"]
    gap: Float[Array, " problems"]


def solve(design, signs, c, *, loss, tolerance, max_iterations):
    _, _, basis = jnp.linalg.svd(jnp.linalg.qr(design, mode="r"), full_matrices=False)
    z = design @ basis.T
    count, shares = len(signs), devices.device_count()
    padded = jnp.pad(signs, ((0, -count % shares), (0, 0))).reshape(shares, -1, len(z))
    parts = devices.split_map(
        lambda i: _admm(z, padded[i], c, loss, tolerance, max_iterations), shares
    )
    weights, gap = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], parts)
    return Solution(weights @ basis, gap)


def _admm(z, y, c, loss, tolerance, max_iterations):
    g = jnp.sum(z * z, 0)
    g += 1e-12 * g.max()
    softness, bound = (0.0, c) if loss == "hinge" else (0.5 / c, jnp.inf)

    def total(x):
        return jnp.sum(x, 1, keepdims=True)

    def dual(v, rho):
        return y * jnp.clip((1 - y * v) / (softness + 1 / rho), 0, bound)

    def check(state):
        i, v, w, e, rho, best, upper, lower = state

        def step(_, carry):
            v, w, e = carry
            lam = dual(v, rho)
            a = lam @ z
            dw = (rho * e + 2 * a - w) / (1 + rho * g)
            w += dw
            e = (1 - RELAXATION) * (e - g * dw) - RELAXATION * a / rho
            return v + RELAXATION * (w @ z.T - v - lam / rho), w, e

        v, w, e = jax.lax.fori_loop(0, STEPS_PER_CHECK, step, (v, w, e))
        lam, s = dual(v, rho), w @ z.T
        a = lam @ z
        slack = jnp.maximum(y * (y - s), 0)
        primal = total(w * w) / 2 + c * total(slack if loss == "hinge" else slack**2)
        value = total(y * lam) - total(a * a) / 2 - softness / 2 * total(lam * lam)
        live = upper - lower > tolerance * lower
        best = jnp.where(live & (primal < upper), w, best)
        upper = jnp.where(live, jnp.fmin(upper, primal), upper)
        lower = jnp.where(live, jnp.fmax(lower, value), lower)
        ratio = jnp.sqrt(total(lam * lam) / total(s * s))
        new = jnp.clip(jnp.sqrt(rho * jnp.nan_to_num(ratio)), rho / 4, jnp.minimum(rho * 4, 2 * c))
        shift = 1 / rho - 1 / new
        return i + STEPS_PER_CHECK, v + shift * lam, w, e + shift * a, new, best, upper, lower

    def running(state):
        i, *_, upper, lower = state
        return (i < max_iterations) & jnp.any(upper - lower > tolerance * lower)

    w = jnp.zeros((len(y), z.shape[1]), z.dtype)
    one = jnp.ones((len(y), 1), z.dtype)
    state = (0, jnp.zeros_like(y), w, w, 0.3 * c * one, w, c * total(y * y), 0 * one)
    *_, best, upper, lower = jax.lax.while_loop(running, check, state)
    return Solution(best, ((upper - lower) / lower)[:, 0])
