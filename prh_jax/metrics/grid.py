"""One metric for every pair of layers, with each layer prepared once."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from prh_jax.backend import devices, host, sharded, threads
from prh_jax.metrics import inputs, registry
from prh_jax.metrics.core import (
    Grids,
    Job,
    LoopPlan,
    Measure,
    Permutations,
    Plan,
    State,
    choose_plan,
    prepare_all,
)
from prh_jax.metrics.hsic import panels
from prh_jax.metrics.inputs import Named
from prh_jax.metrics.numerics.float32 import round_up
from prh_jax.metrics.registry import AnyMetric

# A running program cannot be stopped, so a long null is cut into programs that Ctrl-C can skip.
_PERMUTATIONS_AT_ONCE = 26
# Every device holds its program's permutations, so a null over millions of rows is cut up too.
_PERMUTATION_ENTRIES = 2**26
# Each program on a CPU transposes the whole stack of a's states, so that stack is kept to 64 MB.
_STACK_ENTRIES = 2**24


def _stack(*parts: Array) -> Array:
    """`jnp.stack`. NumPy does it for small arrays on a lone CPU, which spares a compilation."""
    if not host.can_take(parts) or (len(parts) > 1 and len(parts) * parts[0].size > _STACK_ENTRIES):
        return jnp.stack(parts)
    return jax.device_put(np.stack(parts) if len(parts) > 1 else np.asarray(parts[0])[None])


def _stacks(states: list[State], count: int, bounded: bool) -> tuple[list[State], np.ndarray]:
    """Pops the first `count` states, and stacks those of equal shape for `jax.vmap`.

    Returns the stacks, and each layer's index among the stacks laid end to end. Popping lets a
    state be freed once it is stacked. `bounded` keeps each stack within `_STACK_ENTRIES`.
    """
    groups: dict[tuple, dict[int, State]] = collections.defaultdict(dict)
    seen: collections.Counter[tuple] = collections.Counter()
    for i in range(count):
        shapes = tuple(part.shape for part in jax.tree.leaves(states[0]))
        room = max(_STACK_ENTRIES // sum(map(math.prod, shapes)), 1) if bounded else count
        groups[shapes, seen[shapes] // room][i] = states.pop(0)
        seen[shapes] += 1
    places = np.argsort([i for group in groups.values() for i in group])
    return [jax.tree.map(_stack, *groups.pop(key).values()) for key in list(groups)], places


@jax.jit(static_argnums=0)
def _score_stacks(
    compare: Callable[[State, State], Array], a: State, b: State, permutations: Array | None
) -> Grids:
    """The grids of two stacks. Each (permutation, layer of b) is a task for one device."""
    count = len(jax.tree.leaves(b)[0])

    def column(task: Array, a: State, b: State, permutations: Array | None) -> Array:
        second = jax.tree.map(lambda x: x[task % count], b)
        second = second if permutations is None else second.permuted(permutations[task // count])
        if len(jax.tree.leaves(a)[0]) == 1:
            # A CPU multiplies several times more slowly under a batch axis of length one.
            return compare(jax.tree.map(lambda x: x[0], a), second).mean()[None]
        return jax.vmap(lambda first: compare(first, second).mean())(a)

    tasks = count * (1 if permutations is None else len(permutations))
    scores = devices.split_map(column, tasks, a, b, permutations)
    return devices.replicate(scores.reshape(-1, count, scores.shape[1]).transpose(0, 2, 1))


def _score_in_batches(
    plan: Plan[State], a: State, b: State, permutations: Permutations | None
) -> Grids:
    """`_score_stacks`, on batches of permutations that run side by side and share one program."""
    score, streams = functools.partial(_score_stacks, plan.compare, a, b), threads.streams()
    if (
        permutations is None
        or (streams == 1 and permutations.size <= _PERMUTATION_ENTRIES)
        or inputs.is_traced(a, b)
    ):
        # Unlike NumPy's reading of an unfinished array, this wait lets Ctrl-C through.
        return jax.block_until_ready(score(permutations))
    total, n = permutations.shape
    count = round_up(-(-total // _PERMUTATIONS_AT_ONCE), streams)
    batches = np.resize(permutations, (count, -(-total // count), n))
    grids = threads.concurrently(lambda x: np.asarray(jax.block_until_ready(score(x))), batches)
    return np.concatenate(grids)[:total]


def _by_stacks(
    plan: Plan[State], states: list[State], job: Job, permutations: Permutations | None
) -> Grids:
    """The grids from `plan.compare`, given the states of a's layers and then of b's."""
    stacks_a, places_a = _stacks(states, len(job.widths_a), bounded=host.can_take(states))
    stacks_b, places_b = _stacks(states, len(job.widths_b), bounded=False)
    blocks = [[_score_in_batches(plan, x, y, permutations) for y in stacks_b] for x in stacks_a]
    # Joining on the host spares a compilation for each new set of shapes.
    join: Any = jnp.block if inputs.is_traced(blocks) else np.block
    return join(blocks)[:, places_a][:, :, places_b]


def score_layers(measure: Measure, a: Named, b: Named, permutations: Permutations | None) -> Grids:
    """A grid of checked layers for each permutation of b's rows, or one of the rows as they are."""
    job = Job.of(a, b, repeats=1 if permutations is None else len(permutations))
    plan = choose_plan(measure, job)
    if isinstance(plan, LoopPlan):
        return measure.finish(plan.scores(a, b, permutations), a, b)
    prepare = functools.partial(prepare_all, plan, differentiable=measure.differentiable)
    sided_a, sided_b = [(x, 0) for x in a.values()], [(x, 1) for x in b.values()]
    # Where Gram matrices are recomputed, panels are the cheaper way to a plain grid too, but they
    # cannot be traced. Inside `jax.jit` a new array is a tracer, even if the layers are constants.
    if isinstance(plan, panels.PanelPlan) and (
        permutations is not None
        or not (plan.stores_grams or inputs.is_traced(a, b, vars(plan), jax.device_put(0)))
    ):
        identity = np.arange(job.n, dtype=np.int32)[None]
        permutations = identity if permutations is None else permutations
        # Large states are made one at a time, as the panel needs them, and so never held twice.
        is_small = plan.stores_grams and job.n <= 2**11
        first = prepare(sided_a) if is_small else (plan.prepare_once(*x) for x in sided_a)
        scores = panels.scores(plan, job, first, prepare(sided_b), permutations)
    else:
        scores = _by_stacks(plan, prepare(sided_a + sided_b), job, permutations)
    return measure.finish(scores, a, b)


@sharded.accepted
def permuted_grids(
    a: Any, b: Any, metric: AnyMetric, permutations: Permutations | None, /, **options: Any
) -> Grids:
    """`score_layers`, for layers and a metric in any of the forms that users give."""
    measure = registry.find(metric, **options)
    layers = measure.matrices(inputs.as_layers(a, "a"), inputs.as_layers(b, "b"))
    return score_layers(measure, *layers, permutations)


def layer_grid(
    layers_a: Any, layers_b: Any, *, metric: AnyMetric = "mutual_knn", **options: Any
) -> Float[Array, "La Lb"]:
    """A metric between each of a's layers and each of b's, with each layer prepared only once.

        grid[i, j] = metric(layers_a[i], layers_b[j])

    The largest entry overstates alignment, the more so the more layers there are. `calibrate`
    allows for that.

    Args:
        layers_a: A list or a dict of [n, d] arrays, whose widths may differ; one [n, layers, d]
            array; or one [n, d] array.
        layers_b: The same samples in the layers of another network, in any of those forms.
        metric: A name, a function of two arrays or a `Metric`. The names are those of this
            module's measures and of `register`, and "unbiased_cka" and "rbf_cka".
        **options: The metric's own keyword arguments, such as `k`.

    Returns:
        The scores, with a row for each layer of a and a column for each layer of b.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(500, 2, 4))  # two unrelated layers
        >>> np.asarray(layer_grid(x, x, metric="cka")).round(1).tolist()
        [[1.0, 0.0], [0.0, 1.0]]

    References:
        Kornblith et al., "Similarity of Neural Network Representations Revisited", 2019.
    """
    scores = permuted_grids(layers_a, layers_b, metric, None, **options)
    return jnp.asarray(scores[0], jnp.float32)
