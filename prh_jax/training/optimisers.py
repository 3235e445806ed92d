"""The optimiser and its schedule."""

import functools
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from prh_jax.settings.common import Train

# The linear schedule holds the peak rate until this share of the steps.
_PLATEAU_END = 0.4


def schedule(train: Train) -> optax.Schedule:
    peak, warmup = train.learning_rate, int(train.warmup_fraction * train.steps)
    first, last = peak / (warmup + 1), peak * train.final_rate_ratio
    if train.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, train.steps, last)
    end = max(warmup, int(_PLATEAU_END * train.steps))
    rise = optax.linear_schedule(first, peak, warmup)
    return optax.join_schedules([rise, optax.linear_schedule(peak, last, train.steps - end)], [end])


def _rules(params: PyTree) -> PyTree:
    """Labels each parameter: Muon updates the hidden dense kernels, and AdamW all the rest."""

    def rule(path: Any, x: jax.Array) -> str:
        hidden = x.ndim == 2 and path[-1].key == "kernel" and path[-2].key != "lm_head"
        return "muon" if hidden else "adamw"

    return jax.tree.map_with_path(rule, params)


def optimiser(train: Train) -> optax.GradientTransformation:
    rate, decay = schedule(train), train.weight_decay
    matrices = functools.partial(jax.tree.map, lambda x: x.ndim > 1)
    update = optax.adamw(rate, b2=train.beta2, weight_decay=decay, mask=matrices)
    if train.optimizer == "muon":
        axes = functools.partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers())
        muon = optax.chain(
            optax.contrib.scale_by_muon(weight_dimension_numbers=axes),
            optax.scale(train.muon_rate_ratio),
            optax.add_decayed_weights(decay),
            optax.scale_by_learning_rate(rate),
        )
        update = optax.partition({"muon": muon, "adamw": update}, _rules)
    return optax.chain(optax.clip_by_global_norm(train.clip_norm), update)
