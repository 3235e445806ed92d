"""The objective that brings together frames which lie within Δt of each other."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from prh_jax.studies.video_clips.batches import Pairs, Sampler
from prh_jax.studies.video_models.objective import Objective
from prh_jax.studies.video_models.registry import register


def negatives(pairs: Pairs) -> Bool[Array, "batch batch"]:
    """Whether frame j is a negative for anchor i: from another clip, or more than Δt away."""
    gap = jnp.abs(pairs.index[:, None] - pairs.index)
    return (pairs.clip[:, None] != pairs.clip) | (gap > pairs.window[:, None])


@register("contrastive")
@dataclasses.dataclass(frozen=True)
class InfoNCE(Objective):
    """Each frame must pick its partner from among all its negatives, by cosine similarity.

    With s(i, j) = cos(z_i, z_j) / temperature, frame i with partner p has the loss

        -log(exp s(i, p) / (exp s(i, p) + the sum of exp s(i, j) over its negatives j))
    """

    uses_dt = True

    temperature: float
    frames_per_clip: int
    same_clip_negatives: bool

    def draw(self, rng: np.random.Generator, sampler: Sampler) -> Pairs:
        pairs = sampler.pairs(rng, self.frames_per_clip)
        if self.same_clip_negatives:
            return pairs
        # A window as long as the clip leaves none of the clip's frames as a negative.
        return pairs._replace(window=sampler.lengths[pairs.clip].astype(np.int32))

    def loss(
        self,
        module: nn.Module,
        variables: PyTree,
        batch: Pairs,
        key: Array,
        state: dict[str, PyTree],
    ) -> tuple[Float[Array, ""], dict[str, PyTree]]:
        z = module.apply(variables, batch.frames)[0]
        # A blank frame's latent is exactly zero at first, where a plain norm has no gradient.
        z = z * jax.lax.rsqrt(jnp.square(z).sum(axis=1, keepdims=True) + 1e-12)
        logits = jnp.matmul(z, z.T, precision="highest") / self.temperature
        rows = jnp.arange(len(z))
        partner = (rows ^ 1)[:, None] == rows
        total = jax.nn.logsumexp(logits, axis=1, where=partner | negatives(batch))
        return (total - (logits * partner).sum(axis=1)).mean(), state
