"""Looks for another rotation that fits as well as the one found.

If a cloud is nearly symmetric, say with two like clusters that could be swapped, each start picks
one of a few rotations by luck, and two starts often pick the same wrong one. So their agreement is
not enough: the cloud's symmetries have to be sought, and tried.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.maps.unpaired import anchors, rotations, starts
from prh_jax.maps.unpaired.rotations import Rotation, Rows

Rotations = Float[Array | np.ndarray, "m r r"]

# A later axis holds so little of the variance that reversing it confuses no two rows.
_REVERSED_AXES = 16
# The tries at sending one centre to another, and how many of the best become rotations.
_TRIES, _SYMMETRIES = 16, 48
# The candidates are ranked on a few rows, and the best are refined briefly on a few more.
_RANKED_ROWS, _SHORTLIST, _FEW_ROWS, _BRIEF_STEPS = 500, 6, 2000, 10


def _images(
    key: Array, gram: Float[Array, "c c"], source: Array, target: Array
) -> Int[Array, " c"]:
    """A centre for each centre, `target` for `source`, that nearly keeps their inner products.

    Each in turn takes the image that best suits those already placed, and then chooses once more.
    Two may take the same one, since k-means splits some clusters and not their mirror images.
    """
    order, lengths = jax.random.permutation(key, len(gram)), jnp.diagonal(gram)

    def place(state: tuple[Array, Array], centre: Array) -> tuple[tuple[Array, Array], None]:
        images, placed = state
        others = placed.at[centre].set(0)
        errors = jnp.square(gram[:, images] - gram[centre]) @ others
        image = (errors + jnp.square(lengths - lengths[centre])).argmin()
        image = jnp.where(centre == source, target, image)
        return (images.at[centre].set(image), placed.at[centre].set(1)), None

    start = jnp.full(len(gram), target), jax.nn.one_hot(source, len(gram))
    return jax.lax.scan(place, start, jnp.tile(order, 2))[0][0]


@rotations.compiled
def _symmetries(key: Array, rows: Rows, count: int) -> Rotations:
    """`count` rotations that nearly take a's clusters onto each other, and the axes' reversals."""
    clustering, matching = jax.random.split(key)
    centres = anchors.k_means(clustering, rows.a, clusterings=1)[0]
    gram, same = centres @ centres.T, jnp.eye(centres.shape[1])

    def best_try(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, source, target = given
        keys = jax.random.split(key, _TRIES)
        tries = jax.vmap(lambda key: _images(key, gram, source, target))(keys)
        errors = jnp.square(gram[tries[:, :, None], tries[:, None]] - gram).sum(axis=(1, 2))
        # Two halves of one cluster swap with little error, and that is no symmetry.
        moved = jnp.square(centres[source] - centres[target]).sum()
        return tries[errors.argmin()], errors.min() / moved

    def as_rotation(images: Array) -> Rotation:
        # What the centres do not span stays as it is.
        return rotations.nearest_rotation(centres.T @ centres[images] + 1e-3 * same)

    sources, targets = np.nonzero(~np.eye(len(centres), dtype=bool))
    keys = jax.random.split(matching, len(sources))
    images, errors = jax.lax.map(best_try, (keys, sources, targets))
    reversals = same - 2 * same[:_REVERSED_AXES, :, None] * same[:_REVERSED_AXES, None]
    return jnp.concatenate([jax.lax.map(as_rotation, images[errors.argsort()[:count]]), reversals])


@rotations.compiled
def _fits_and_agreements(
    rotation: Rotation, others: Rotations, rows: Rows, count: int
) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
    """Each other's `closeness`, and the share of `count` rows that it and `rotation` send alike."""
    a = rows.a[:count]
    translated = a @ rotation

    def judged(other: Rotation) -> tuple[Float[Array, ""], Float[Array, ""]]:
        alike = (a @ other @ translated.T).argmax(axis=1) == jnp.arange(len(a))
        return rotations.closeness(other, rows, count), alike.mean()

    return jax.lax.map(judged, others)


def _unlike(rotation: Rotation, others: np.ndarray, rows: Rows) -> list[Rotation]:
    """Those of `others` that are another map than `rotation`, the best-fitting first.

    Any that the pairs rule out come last, or they would hide a symmetry that the pairs leave open.
    """
    fits, agreements = jax.device_get(_fits_and_agreements(rotation, others, rows, _RANKED_ROWS))
    unlike = [others[i] for i in np.argsort(-fits) if agreements[i] < starts.SAME_MAP]
    return sorted(unlike, key=lambda other: starts.pairs_prefer(rotation, other, rows))


def strongest(key: Array, rotation: Rotation, rows: Rows) -> Rotation | None:
    """The best-fitting other map, among those that follow a near symmetry of a by `rotation`."""
    seeking, brief, last = jax.random.split(key, 3)
    few = rows._replace(a=rows.a[:_FEW_ROWS], b=rows.b[:_FEW_ROWS])
    candidates = np.asarray(_symmetries(seeking, few, _SYMMETRIES)) @ np.asarray(rotation)
    if not (shortlist := _unlike(rotation, candidates, few)[:_SHORTLIST]):
        return None
    # Some are only rough forms of `rotation`, which a few steps lead back to it.
    refined = np.stack([starts.sharpened(brief, x, few, _BRIEF_STEPS) for x in shortlist])
    apart = _unlike(rotation, refined, few)
    return starts.sharpened(last, apart[0], rows) if apart else None
