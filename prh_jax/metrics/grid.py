"""One metric for every pair of layers, with each layer prepared once."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import devices, host, sharded, threads
from prh_jax.metrics import core, custom, inputs, registry, reuse
from prh_jax.metrics.core import Definition, Job, Plan, prepare_all, round_up
from prh_jax.metrics.numerics.bounds import clipped
from prh_jax.metrics.registry import AnyMetric

# A running program cannot be stopped, so a long null is cut into programs that Ctrl-C can skip.
_ORDERS_AT_ONCE = 26
# Every device holds the orders of its program, so a null over millions of rows is cut up too.
_ORDER_ENTRIES = 2**26
# Each program on a CPU transposes the whole of a's stack, so that stack is kept to 64 MB.
_STACK_ENTRIES = 2**24

# Layers, each with the number of its side.
Sided = list[tuple[inputs.Matrix, int]]


def _stack(*parts: Array) -> Any:
    if not host.can_take(parts) or (len(parts) > 1 and len(parts) * parts[0].size > _STACK_ENTRIES):
        return jnp.stack(parts)
    return jax.device_put(np.stack(parts) if len(parts) > 1 else np.asarray(parts[0])[None])


def _stacks(prepared: list[Any], count: int, bounded: bool) -> tuple[list[Any], np.ndarray]:
    """Pops the first `count` layers: stacks of one shape each, and the layers' places in them."""
    groups: dict[tuple, dict[int, Any]] = collections.defaultdict(dict)
    seen: collections.Counter[tuple] = collections.Counter()
    for i in range(count):
        shapes = tuple(part.shape for part in jax.tree.leaves(prepared[0]))
        room = max(_STACK_ENTRIES // sum(map(math.prod, shapes)), 1) if bounded else count
        groups[shapes, seen[shapes] // room][i] = prepared.pop(0)  # to be freed once stacked
        seen[shapes] += 1
    places = np.argsort([i for group in groups.values() for i in group])
    return [jax.tree.map(_stack, *groups.pop(key).values()) for key in list(groups)], places


@jax.jit(static_argnums=0)
def _score_stacks(compare: Callable, stack_a: Any, stack_b: Any, orders: Array | None) -> Array:
    """[orders, La, Lb] scores. The devices divide the (order, layer of b) tasks between them."""
    count = len(jax.tree.leaves(stack_b)[0])

    def column(task: Array, stack_a: Any, stack_b: Any, orders: Array | None) -> Array:
        b = jax.tree.map(lambda x: x[task % count], stack_b)
        b = b if orders is None else b.permuted(orders[task // count])
        if len(jax.tree.leaves(stack_a)[0]) == 1:
            # A CPU multiplies several times more slowly under a batch axis of length one.
            return compare(jax.tree.map(lambda x: x[0], stack_a), b).mean()[None]
        return jax.vmap(lambda a: compare(a, b).mean())(stack_a)

    tasks = count * (1 if orders is None else len(orders))
    scores = devices.split_map(column, tasks, stack_a, stack_b, orders)
    return devices.replicate(scores.reshape(-1, count, scores.shape[1]).transpose(0, 2, 1))


def _score_in_streams(plan: Plan, stack_a: Any, stack_b: Any, orders: Any) -> Any:
    """The [orders, La, Lb] scores, with the orders in equal shares that run side by side."""
    if orders is None:
        # Unlike NumPy's reading of an unfinished array, this wait lets Ctrl-C through.
        return jax.block_until_ready(_score_stacks(plan.compare, stack_a, stack_b, None))
    score = functools.partial(_score_stacks, plan.compare)
    few = threads.streams() == 1 and orders.size <= _ORDER_ENTRIES
    if few or inputs.is_traced(stack_a, stack_b):
        return jax.block_until_ready(score(stack_a, stack_b, orders))
    count = round_up(-(-len(orders) // _ORDERS_AT_ONCE), threads.streams())
    shape = (count, -(-len(orders) // count), orders.shape[1])
    shares = threads.concurrently(
        lambda share: np.asarray(jax.block_until_ready(score(stack_a, stack_b, share))),
        np.resize(orders, shape),
    )
    return np.concatenate(shares)[: len(orders)]


def _by_pairs(plan: Plan, a: Sided, b: Sided, orders: Any, options: Any) -> Float[Any, "K La Lb"]:
    prepared = prepare_all(plan, a + b, options)
    stacks_a, places_a = _stacks(prepared, len(a), bounded=host.can_take(prepared))
    stacks_b, places_b = _stacks(prepared, len(b), bounded=False)
    blocks = [[_score_in_streams(plan, x, y, orders) for y in stacks_b] for x in stacks_a]
    # Joining on the host spares a compilation for each new set of shapes.
    join: Any = jnp.block if inputs.is_traced(blocks) else np.block
    return join(blocks)[:, places_a][:, :, places_b]


def _by_own_null(plan: Plan, job: Job, a: Sided, b: Sided, orders: Any, options: Any) -> Any:
    assert plan.null is not None
    orders = np.arange(job.n, dtype=np.int32)[None] if orders is None else orders
    # Prepared layers that are as large as the features wait until the null asks for them.
    first = (plan.prepare(*x) for x in a) if plan.recomputes else prepare_all(plan, a, options)
    return plan.null(job, first, prepare_all(plan, b, options), orders)


def _built_in(
    definition: Definition, a: inputs.Named, b: inputs.Named, orders: Any, options: dict[str, Any]
) -> Float[Any, "K La Lb"]:
    layers_a, layers_b = list(a.values()), list(b.values())
    widths_a, widths_b = (tuple(x.shape[1] for x in layers) for layers in (layers_a, layers_b))
    job = Job(len(layers_a[0]), widths_a, widths_b, repeats=1 if orders is None else len(orders))
    options = {**definition.preset, **options}
    plan = definition.plan(job, **options)
    if definition.on_sharded and sharded.is_sharded(a, b):
        scores = definition.on_sharded(layers_a, layers_b, orders, **options)
        inputs.explain_nan(scores[0], a, b)
        return clipped(scores, *plan.bounds)
    plan.require_fit(a, b)
    # A job's size changes how a layer is prepared only by choosing another way to compare them.
    kind = definition.plan, plan.compare, plan.null
    plan = plan._replace(prepare=reuse.shared_preparation(plan.prepare, kind, options))
    if plan.on_host:
        scores = core.scores_on_host(plan, a, b, orders)
        inputs.explain_nan(scores[0], a, b, plan.flaw)
        return clipped(scores, *plan.bounds)
    sided_a, sided_b = [(x, 0) for x in layers_a], [(x, 1) for x in layers_b]
    # A null that computes kernels is the cheaper way to a plain grid too, but cannot be traced.
    # Inside `jax.jit` a new array is a tracer, even where the layers are constants.
    cheaper = plan.recomputes and not inputs.is_traced(a, b, options, jax.device_put(0))
    if plan.null is not None and (orders is not None or cheaper):
        scores = _by_own_null(plan, job, sided_a, sided_b, orders, options)
    else:
        scores = _by_pairs(plan, sided_a, sided_b, orders, options)
    inputs.explain_nan(scores[0], a, b, plan.flaw)
    scores = clipped(scores, *plan.bounds)
    return scores if plan.differentiable else core.without_gradient(scores, *layers_a, *layers_b)


@sharded.accepted
def score_orders(
    a: Any,
    b: Any,
    metric: AnyMetric,
    orders: Callable[[int], Int[Any, "K n"]] | None,
    /,
    **options: Any,
) -> Float[Any, "K La Lb"]:
    """The grid for each reordering of b's rows in `orders(n)`, or once for the rows as they are."""
    registry.check_options(metric, options)
    definition = registry.find(metric)
    given = inputs.as_layers(a, "a"), inputs.as_layers(b, "b")
    named_a, named_b = definition.matrices(*given, options, divided=definition.custom is None)
    rows = None if orders is None else orders(len(next(iter(named_a.values()))))
    if definition.custom is None:
        return _built_in(definition, named_a, named_b, rows, options)
    return custom.score_orders(definition.custom, named_a, named_b, rows, options)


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
    scores = score_orders(layers_a, layers_b, metric, None, **options)
    return jnp.asarray(scores[0], jnp.float32)
