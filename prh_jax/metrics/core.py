"""What a metric is, and how it scores one pair of layers.

A `Measure` holds a metric's options and traits. Given the size of a job, it returns a `Plan`: an
algorithm that prepares each layer once and then compares the prepared states. A metric that has
only one algorithm is both, as `procrustes.Procrustes` shows.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from prh_jax.backend import sharded, threads
from prh_jax.errors import UserError, require
from prh_jax.metrics import inputs, reuse
from prh_jax.metrics.inputs import Indices, Matrix, Named
from prh_jax.metrics.numerics.float32 import clipped

# Layers of more values than this are prepared one at a time.
LARGE_LAYER = 2**24

State = TypeVar("State")
Permutation = Int[Array, " n"]
Permutations = Int[np.ndarray, "K n"]
# The score of every layer of a with every layer of b, under each permutation of b's rows.
Grids = Float[np.ndarray | Array, "K La Lb"]


class Job(NamedTuple):
    """The size of the work, from which a metric picks its algorithm."""

    n: int
    widths_a: tuple[int, ...]
    widths_b: tuple[int, ...]
    repeats: int = 1  # how many permutations each pair of layers is compared under
    sharded: bool = False
    on_host: bool = True  # whether the layers are NumPy's, and so can still be placed at will

    @classmethod
    def of(cls, a: Named, b: Named, repeats: int = 1) -> "Job":
        widths_a, widths_b = (tuple(x.shape[1] for x in side.values()) for side in (a, b))
        on_host = all(isinstance(x, np.ndarray) for x in (a | b).values())
        sizes = inputs.row_count(a), widths_a, widths_b, repeats
        return cls(*sizes, sharded.is_sharded(a, b), on_host)

    @property
    def needs_shards(self) -> bool:
        """Whether a plan that holds every layer must shard them, as one device would be too few."""
        widths = self.widths_a + self.widths_b
        size = self.n * max(sharded.WORKING_BYTES * max(widths), 12 * sum(widths))
        return self.sharded or (self.on_host and sharded.is_needed(size))


class Plan(abc.ABC, Generic[State]):
    """An algorithm: score(a, b) = compare(prepare(a, 0), prepare(b, 1)).

    A state is a pytree whose method `permuted(p)` gives the state of `x[p]`, so that a permutation
    test prepares each layer only once.
    """

    accepts_sharded = False
    stores_grams = False  # whether a state is an n x n matrix

    @abc.abstractmethod
    def prepare(self, x: Matrix, side: int) -> State:
        """Does all the work that needs one layer alone. `side` is 0 for a and 1 for b."""

    @abc.abstractmethod
    def compare(self, a: State, b: State) -> Any:
        """The score, or a term for each row whose mean is the score.

        Define it as a static or class method. `jax.jit` caches programs by this function, and a
        method that is bound to an instance would be compiled again for every call.
        """

    def prepare_once(self, x: Matrix, side: int) -> State:
        """`prepare`, or its earlier result inside `reuse.layers_remembered`."""
        return reuse.LAYERS.get(self.prepare, x, side, vars(self) | {"plan": type(self)})


class LoopPlan(Plan[State]):
    """A plan that loops over layers and permutations in Python, not in one compiled program."""

    @abc.abstractmethod
    def scores(self, a: Named, b: Named, permutations: Permutations | None) -> Grids:
        """A grid for each permutation of b's rows, or one grid of the rows as they are."""


class HostPlan(LoopPlan[State]):
    """A plan whose `compare` runs in NumPy or SciPy, and so cannot be traced."""

    why_not_jax: str  # the start of the error for traced input

    def scores(self, a: Named, b: Named, permutations: Permutations | None) -> Grids:
        require(
            not inputs.is_traced(a, b),
            f"{self.why_not_jax}, so it cannot be traced by jax.jit, vmap or grad; call it outside "
            "them.",
        )
        inputs.require_finite(a | b)
        states_b = [self.prepare_once(x, 1) for x in b.values()]
        each = [None] if permutations is None else permutations
        tasks = [(state, permutation) for permutation in each for state in states_b]

        def of_layer(x: Matrix) -> list[float]:
            first = self.prepare_once(x, 0)

            def score(task: tuple[Any, Permutation | None]) -> float:
                second, permutation = task
                second = second if permutation is None else second.permuted(permutation)
                return self.compare(first, second)

            return threads.concurrently(score, tasks)

        # One layer of a is prepared at a time, since its state may be several times its size.
        scores = np.array([of_layer(x) for x in a.values()], np.float32)
        return scores.reshape(len(a), -1, len(b)).swapaxes(0, 1)


class Measure(abc.ABC):
    """A metric with its options, which are a subclass's keyword-only dataclass fields."""

    maximum = 1.0  # the score of a perfect match
    differentiable = False  # if not, `jax.grad` of the score is an error
    neighbours = False  # whether it searches for neighbours, and so takes `seed` and `exclude`
    # Whether an interval scores many subsamples afresh, as `intervals/` has no formula for it.
    costly_interval = True
    # For each option that a study sets, the field of `config.analysis` that holds its value.
    settings: Mapping[str, str] = {}
    fitted = False  # whether it fits directions to the sample, by a singular value decomposition

    @abc.abstractmethod
    def plan(self, job: Job) -> Plan:
        """Checks the options against the job's size, and returns the algorithm for it."""

    def read(self, x: Any, name: str, side: int) -> Any:
        """A user's input as a row for each sample, which features already are."""
        return x

    def take(self, x: Matrix, rows: Indices, side: int) -> Matrix:
        """The layer that `read` gave, on some of its samples."""
        return x[rows]

    def flaw(self, x: Matrix) -> str | None:
        """Why this layer scores NaN, for the warning, if the metric can tell."""
        return None

    def final(self, scores: Matrix) -> Matrix:
        """The plan's scores as users get them: clipped to the range that rounding can leave."""
        return clipped(scores, -math.inf, self.maximum)

    def unbiased_score(self, a: Matrix, b: Matrix) -> float:
        """An estimate of the score that many more rows would give; NaN if there is none."""
        return math.nan

    def directions(self, width: int) -> int:
        """How many canonical directions it fits to a layer of this width: 0 unless it is a CCA."""
        return 0

    def components(self) -> int | None:
        """How many principal components can replace a layer in an interval; None for all."""
        return None

    def scratch_bytes(self, job: Job) -> int:
        """A bound on the memory that a thread needs besides copies of the layers."""
        return 0

    def matrices(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[Named, Named]:
        """Each side's named layers, checked to be real matrices with the same number of rows."""
        named = {
            name: self.read(x, name, side)
            for side, layers in enumerate((a, b))
            for name, x in layers.items()
        }
        checked = inputs.as_matrices(named, sharded=True)
        return {name: checked[name] for name in a}, {name: checked[name] for name in b}

    def finish(self, scores: Matrix, a: Named, b: Named) -> Any:
        """`final(scores)`, with a reason for any NaN, and an error in place of a wrong gradient."""
        inputs.explain_nan(scores[0] if scores.ndim == 3 else scores, a, b, self.flaw)
        scores = self.final(scores)
        return scores if self.differentiable else without_gradient(scores, *(a | b).values())


def choose_plan(measure: Measure, job: Job) -> Plan:
    """`measure.plan(job)`, or an error if the rows are sharded and the plan needs them whole."""
    plan = measure.plan(job)
    if job.sharded and not plan.accepts_sharded:
        raise ValueError(sharded.REFUSAL)
    return plan


def prepare_all(
    plan: Plan[State], layers: Sequence[tuple[Matrix, int]], differentiable: bool
) -> list[State]:
    """The state of each (layer, side), prepared in several threads where that is quicker."""
    if not differentiable:
        layers = [(jax.lax.stop_gradient(x) if inputs.is_traced(x) else x, s) for x, s in layers]
    # A large layer fills the cores by itself, and threads would multiply its scratch memory.
    # Making a Gram matrix takes several times the matrix's size.
    large = any(x.size > LARGE_LAYER or (plan.stores_grams and len(x) > 2**11) for x, _ in layers)
    large = large or sharded.is_sharded(*(x for x, _ in layers))

    def prepared(layer: tuple[Matrix, int]) -> State:
        # A program that is queued holds its input and its scratch memory already.
        return jax.block_until_ready(plan.prepare_once(*layer))

    if large or inputs.is_traced(layers, vars(plan)):
        return list(map(prepared, layers))
    return threads.concurrently(prepared, layers)


@jax.custom_vjp
def _refusing_gradient(score: Array, layers: list[Array]) -> Array:
    return score


def _refuse_gradient(_: None, cotangent: Any) -> tuple[None, None]:
    # A score that is only logged beside a loss gets a symbolic zero, and is allowed.
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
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


@jax.jit(static_argnums=(0, 3))
def _compare(compare: Callable[[State, State], Array], a: State, b: State, per_row: bool) -> Array:
    return compare(a, b) if per_row else compare(a, b).mean()


@sharded.accepted
def score_pair(
    kind: type[Measure], a: Any, b: Any, per_row: bool = False, **options: Any
) -> Float[Array, "..."]:
    """The score of two layers by `kind(**options)`, which is what a public function returns.

    The options come apart from the class so that the decorator can move their arrays to its mesh.
    """
    measure = kind(**options)
    named_a, named_b = measure.matrices({"a": a}, {"b": b})
    job = Job.of(named_a, named_b)
    plan = choose_plan(measure, job)
    if isinstance(plan, LoopPlan):
        score = plan.scores(named_a, named_b, None)[0, 0, 0]
        score = score if job.sharded else jnp.asarray(score)
    else:
        layers = [(named_a["a"], 0), (named_b["b"], 1)]
        score = _compare(plan.compare, *prepare_all(plan, layers, measure.differentiable), per_row)
    return measure.finish(score, named_a, named_b)
