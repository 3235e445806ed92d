"""Finds places that correspond in two sets of unpaired rows: clusters that are arranged alike."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_CLUSTERS = 20
# One clustering is often matched wrongly. The errors of many cancel, and their right matches add.
CLUSTERINGS = 30
_LLOYD_STEPS = 15
_MATCHING_STARTS, _SWAPS = 200, 2 * _CLUSTERS

Centres = Float[Array, "clusterings clusters r"]


def unit(x: Float[Array, "... r"]) -> Float[Array, "... r"]:
    lengths = jnp.linalg.norm(x, axis=-1, keepdims=True)
    return x / jnp.where(lengths > 0, lengths, 1)


def k_means(key: Array, x: Float[Array, "n r"], clusterings: int = CLUSTERINGS) -> Centres:
    """All the clusterings at once, by Lloyd's algorithm from random rows."""
    shape = clusterings, _CLUSTERS

    def step(_: Array, centres: Float[Array, "centres r"]) -> Float[Array, "centres r"]:
        nearness = (x @ centres.T - jnp.square(centres).sum(axis=1) / 2).reshape(-1, *shape)
        members = jax.nn.one_hot(nearness.argmax(axis=2), _CLUSTERS).reshape(len(x), -1)
        sizes = members.sum(axis=0)[:, None]
        return jnp.where(sizes > 0, members.T @ x / jnp.maximum(sizes, 1), centres)

    first = jax.random.choice(key, x, (clusterings * _CLUSTERS,))
    return jax.lax.fori_loop(0, _LLOYD_STEPS, step, first).reshape(*shape, -1)


def _cosines(centres: Float[Array, "clusters r"]) -> Float[Array, "clusters clusters"]:
    directions = unit(centres - centres.mean(axis=0))
    return directions @ directions.T


def best_order(
    key: Array, a: Float[Array, "c c"], b: Float[Array, "c c"], bonus: Float[Array, "c c"]
) -> Int[Array, " c"]:
    """The order p of b's clusters that maximises Σ a[i, j] b[p_i, p_j] / 2 + Σ bonus[i, p_i].

    That is a quadratic assignment, which 2-opt solves nearly: from each of many random orders, it
    makes the best swap of two clusters until none gains. `a` and `b` must be symmetric.
    """
    count = len(a)
    places = jnp.arange(count)

    def contrast(x: Float[Array, "c c"]) -> Float[Array, "c c"]:
        return x + x.T - jnp.diagonal(x)[:, None] - jnp.diagonal(x)

    def swap(_: Array, order: Int[Array, " c"]) -> Int[Array, " c"]:
        ordered = b[order][:, order]
        gains = contrast(a @ ordered + bonus[:, order]) + contrast(a) * contrast(ordered) / 2
        i, j = jnp.divmod(gains.argmax(), count)  # with no gain left, this is a 0 on the diagonal
        return order[jnp.where(places == i, j, jnp.where(places == j, i, places))]

    def climb(key: Array) -> tuple[Int[Array, " c"], Float[Array, ""]]:
        order = jax.lax.fori_loop(0, _SWAPS, swap, jax.random.permutation(key, count))
        return order, (a * b[order][:, order]).sum() / 2 + bonus[places, order].sum()

    orders, values = jax.vmap(climb)(jax.random.split(key, _MATCHING_STARTS))
    return orders[values.argmax()]


def matched(
    key: Array,
    a: Float[Array, "n_a r"],
    b: Float[Array, "n_b r"],
    known: Float[Array, "r r"],
) -> tuple[Float[Array, "anchors r"], Float[Array, "anchors r"]]:
    """Cluster centres of a, and the centre of b that seems to correspond to each.

    `known` is the sum of the outer products of any true pairs. It favours matching two clusters
    that are near the same pairs.
    """
    key_a, key_b, key_order = jax.random.split(key, 3)

    def match(given: tuple[Array, Array, Array]) -> Float[Array, "clusters r"]:
        key, of_a, of_b = given
        bonus = unit(of_a) @ known @ unit(of_b).T
        return of_b[best_order(key, _cosines(of_a), _cosines(of_b), bonus)]

    centres_a, centres_b = k_means(key_a, a), k_means(key_b, b)
    keys = jax.random.split(key_order, CLUSTERINGS)
    centres_b = jax.lax.map(match, (keys, centres_a, centres_b))
    return unit(centres_a).reshape(-1, a.shape[1]), unit(centres_b).reshape(-1, b.shape[1])
