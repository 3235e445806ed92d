"""What a metric is: work done once for each layer, and a cheap comparison of the results."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import sharded, threads
from prh_jax.errors import UserError, require
from prh_jax.metrics import inputs
from prh_jax.metrics.custom import Metric
from prh_jax.metrics.inputs import Matrix, Named
from prh_jax.metrics.numerics.bounds import clipped

EPS = float(jnp.finfo(jnp.float32).eps)
# Layers of more values than this are prepared one at a time.
LARGE_LAYER = 2**24
Order = Int[Array, " n"]


class Job(NamedTuple):
    """The size of the work, from which a metric picks its algorithm."""

    n: int
    widths_a: tuple[int, ...]
    widths_b: tuple[int, ...]
    repeats: int = 1  # how often each pair is compared


class Plan(NamedTuple):
    """How to compute a metric for one job.

    Attributes:
        prepare: `prepare(x, side)` does the work that one layer needs, where `side` is 0 for a and
            1 for b. It gives a pytree whose method `permuted(order)` stands for `x[order]`.
        compare: Scores two prepared layers, or each of their rows. It is static under `jax.jit`.
        null: In place of `permuted`, `null(job, a, b, orders)` may give the [orders, La, Lb]
            scores at once, from an iterable of a's prepared layers and a list of b's.
        recomputes: Whether `null` computes the kernels itself, where others store them.
        flaw: `flaw(x)` says what about a layer leaves its score undefined, if it can tell.
        differentiable: Whether its gradient is right. Asking for any other's is an error.
        on_host: For a metric that JAX cannot compile, the reason. Its `compare` is plain Python,
            and its layers are finite.
        divides: Whether `prepare` takes divided rows, and gives a few values for each.
        bounds: The least and the greatest score in exact arithmetic, to which results are clipped.
    """

    prepare: Callable[[Matrix, int], Any]
    compare: Callable[[Any, Any], Any]
    null: Callable[[Job, Any, Any, Any], Any] | None = None
    flaw: Callable[[Matrix], str | None] | None = None
    differentiable: bool = False
    on_host: str = ""
    recomputes: bool = False
    divides: bool = False
    bounds: tuple[float, float] = (-math.inf, 1.0)

    @property
    def stores_kernels(self) -> bool:
        return self.null is not None and not self.recomputes

    def require_fit(self, *layers: Any) -> None:
        if not self.divides and sharded.is_sharded(*layers):
            raise ValueError(sharded.REFUSAL)


def _no_plan(job: Job, **options: Any) -> Plan:
    raise TypeError("A custom metric is not compiled; score it with `custom.score_orders`.")


@dataclasses.dataclass(frozen=True)
class Definition:
    """All that the package knows of a metric, so that nothing has to ask for its name.

    Attributes:
        plan: `plan(job, **options)` checks the options and chooses the algorithm. A user's metric
            has no plan, because it need not be JAX: see `custom`.
        options_of: The function whose keyword arguments are the options, if it is not `plan`.
        preset: Options that the metric's name stands for.
        settings: For each option that a study sets, the field of `config.analysis` that holds it.
        neighbours: Whether it searches for neighbours, and so takes `seed` and `exclude`.
        maximum: The score of a perfect match.
        interval: The formula in `metrics.intervals` that gives its variance. "splits" suits any.
        fitted: Whether it fits directions to the sample, and so scores noise well above zero.
        high_chance: Whether it scores noise well above zero for another reason.
        directions: `directions(width, **options)` is how many canonical directions it fits.
        components: `components(**options)` is how many principal components can stand for a layer
            when parts of the rows are scored, or None for all.
        unbiased: `unbiased(a, b)` estimates the score that many more rows would give.
        bias_remedy: How a user gets that estimate, as the end of a sentence.
        scratch: `scratch(job)` bounds the bytes that a thread needs besides copies of layers.
        read: `read(x, name, side, **options)` turns what a user gave into a row for each sample.
        take: `take(x, rows, side, **options)` is such a layer on some of its samples.
        on_sharded: `on_sharded(a, b, orders, **options)` gives the [orders, La, Lb] scores of lists
            of divided layers, for a metric whose plan cannot take them.
        custom: A user's functions, which are called for each pair of layers in place of a plan.
    """

    plan: Callable[..., Plan] = _no_plan
    options_of: Callable[..., Any] | None = None
    preset: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    neighbours: bool = False
    maximum: float = 1.0
    interval: str = "splits"
    fitted: bool = False
    high_chance: bool = False
    directions: Callable[..., int] = lambda width, **options: 0
    components: Callable[..., int | None] = lambda **options: None
    unbiased: Callable[[Any, Any], Array] | None = None
    bias_remedy: str = ""
    scratch: Callable[[Job], int] = lambda job: 0
    read: Callable[..., Any] = lambda x, name, side, **options: x
    take: Callable[..., Any] = lambda x, rows, side, **options: x[rows]
    on_sharded: Callable[..., np.ndarray] | None = None
    custom: Metric | None = None

    def matrices(
        self,
        a: Mapping[str, Any],
        b: Mapping[str, Any],
        options: Mapping[str, Any],
        divided: bool = False,
    ) -> tuple[Named, Named]:
        """Each side's named layers, as checked matrices."""
        named = {
            name: self.read(x, name, side, **options)
            for side, layers in enumerate((a, b))
            for name, x in layers.items()
        }
        checked = inputs.as_matrices(named, divided=divided)
        return {name: checked[name] for name in a}, {name: checked[name] for name in b}

    @property
    def costly_interval(self) -> bool:
        """Whether an interval scores many parts of the rows afresh, for want of a formula."""
        return self.interval == "splits"


def dot(x: Array, y: Array) -> Array:
    """A full float32 product: the defaults of GPUs and TPUs would change neighbours."""
    return jnp.matmul(x, y, precision="highest")


def inverted(order: Order) -> Order:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def usual_width(width: int) -> int:
    """Zero columns change no distance, and layers padded to a few widths share their programs."""
    return round_up(width, 64 if width <= 256 else 128)


def padded(x: Matrix, rows: int, columns: int) -> Matrix:
    """`x` in float32, with zeros below and to the right. A host array needs no compilation."""
    if isinstance(x, jax.Array):
        return jnp.pad(x.astype(jnp.float32), ((0, rows - len(x)), (0, columns - x.shape[1])))
    if x.shape == (rows, columns) and x.dtype == np.float32:
        return x
    result = np.zeros((rows, columns), np.float32)
    with np.errstate(all="ignore"):
        result[: len(x), : x.shape[1]] = x
    return result


def prepare_all(plan: Plan, layers: Sequence[tuple[Matrix, int]], options: Any) -> list[Any]:
    """`plan.prepare` of each layer and its side, several at once where that is quicker."""
    if not plan.differentiable:
        layers = [(jax.lax.stop_gradient(x) if inputs.is_traced(x) else x, s) for x, s in layers]
    # Large layers fill the cores alone, and would multiply the scratch memory. An n x n kernel
    # needs several times its own size.
    large = any(x.size > LARGE_LAYER or (plan.stores_kernels and len(x) > 2**11) for x, _ in layers)
    large = large or sharded.is_sharded(*(x for x, _ in layers))
    if large or threads.streams() == 1 or inputs.is_traced(layers, options):
        return [plan.prepare(*layer) for layer in layers]
    return threads.concurrently(lambda layer: jax.block_until_ready(plan.prepare(*layer)), layers)


@jax.custom_vjp
def _refusing_gradient(score: Array, layers: Any) -> Array:
    return score


def _refuse_gradient(_: None, slope: Any) -> tuple[None, None]:
    if isinstance(slope, jax.custom_derivatives.SymbolicZero):  # it is only logged beside a loss
        return None, None
    raise UserError(
        "This metric has no gradient; for a loss, use cka, procrustes or distance_correlation."
    )


_refusing_gradient.defvjp(
    lambda score, layers: (score.value, None), _refuse_gradient, symbolic_zeros=True
)


def without_gradient(score: Any, *layers: Matrix) -> Any:
    """`score`, such that `jax.grad` of it is an error. A gradient of zeros would train nothing."""
    traced = [x for x in layers if inputs.is_traced(x)]
    return _refusing_gradient(score, traced) if traced else score


def scores_on_host(plan: Plan, a: Named, b: Named, orders: Any) -> Float[np.ndarray, "K La Lb"]:
    """The grid of an `on_host` plan for each order of b's rows, or once if `orders` is None."""
    require(
        not inputs.is_traced(a, b),
        f"{plan.on_host}, so it cannot be traced by jax.jit, vmap or grad; call it outside them.",
    )
    inputs.require_finite(a | b)
    prepared_b = [plan.prepare(x, 1) for x in b.values()]
    tasks = [(y, order) for order in ([None] if orders is None else orders) for y in prepared_b]

    def of_layer(x: Matrix) -> list[float]:
        first = plan.prepare(x, 0)

        def score(task: tuple[Any, Order | None]) -> float:
            second, order = task
            return plan.compare(first, second if order is None else second.permuted(order))

        return threads.concurrently(score, tasks)

    # Only one layer of a is held prepared, since that side may be several times its own size.
    scores = np.array([of_layer(x) for x in a.values()], np.float32)
    return scores.reshape(len(a), -1, len(b)).swapaxes(0, 1)


@jax.jit(static_argnums=(0, 3))
def _compare(compare: Callable, a: Any, b: Any, per_row: bool) -> Array:
    return compare(a, b) if per_row else compare(a, b).mean()


@sharded.accepted
def score_pair(
    make_plan: Callable[..., Plan], a: Any, b: Any, per_row: bool = False, **options: Any
) -> Float[Array, "..."]:
    a, b = inputs.as_matrices({"a": a, "b": b}, divided=True).values()
    plan = make_plan(Job(len(a), (a.shape[1],), (b.shape[1],)), **options)
    plan.require_fit(a, b)
    if plan.on_host:
        score = jnp.asarray(scores_on_host(plan, {"a": a}, {"b": b}, None)[0, 0, 0])
    else:
        first, second = prepare_all(plan, [(a, 0), (b, 1)], options)
        score = _compare(plan.compare, first, second, per_row)
    inputs.explain_nan(score, {"a": a}, {"b": b}, plan.flaw)
    score = clipped(score, *plan.bounds)
    return score if plan.differentiable else without_gradient(score, a, b)
