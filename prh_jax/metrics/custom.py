"""A user's own metric: plain Python functions, called for each pair of layers and permutation."""

import dataclasses
import functools
import inspect
import math
import numbers
import pathlib
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from prh_jax import arrays
from prh_jax.errors import UserError, require
from prh_jax.metrics import inputs
from prh_jax.metrics.core import Grids, Job, LoopPlan, Measure, Permutations
from prh_jax.metrics.inputs import Matrix, Named


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """A metric of your own, with the work on one layer kept apart from the comparison of two.

        score(a, b) = compare(prepare(a), prepare(b))

    A plain function `f(a, b)` can be passed wherever a metric is taken, and means
    `Metric(compare=f)`. Use this class to save time over many layers, or to state a maximum.

    The score must be one number, and higher for representations that are more alike: negate a
    distance. It must depend on its arguments alone, and accept any number of rows, since intervals
    score halves and quarters of them. The functions may use NumPy, SciPy, scikit-learn or JAX, and
    get floating-point copies of the layers. Each gets the keyword options that it names.

    Attributes:
        compare: `compare(a, b)` scores two prepared layers.
        prepare: `prepare(x)` turns an [n, d] layer into anything that `compare` takes. By default
            `compare` gets the layers themselves.
        permute: `permute(prepare(x), order)` must equal `prepare(x[order])`. Without it, b's layers
            are prepared again for each permutation.
        maximum: The score of a perfect match, which calibrates to 1. With `math.inf`, the
            calibrated score is the excess over the threshold, in the metric's own units.
        memory: `memory(n, width)` is the bytes that preparing and keeping one layer takes. With it,
            a study that would not fit is refused at the start. By default only copies of the layers
            are counted.
        name: What messages call the metric. By default, the name of `compare`.

    Example:
        >>> from scipy.spatial.distance import pdist
        >>> mantel = Metric(prepare=pdist, compare=lambda a, b: np.corrcoef(a, b)[0, 1])
        >>> x = np.random.default_rng(0).normal(size=(50, 3))
        >>> round(metrics.calibrate(x, 2 * x, metric=mantel).calibrated, 3)
        1.0

    References:
        docs/extending.md, "A metric of your own".
    """

    compare: Callable[..., Any]
    prepare: Callable[..., Any] | None = None
    permute: Callable[[Any, Int[np.ndarray, " n"]], Any] | None = None
    maximum: float = 1.0
    memory: Callable[[int, int], float] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        for role in ("compare", "prepare", "permute", "memory"):
            function = getattr(self, role)
            require(
                callable(function) or (function is None and role != "compare"),
                f"A metric's {role} must be a function, not a {type(function).__name__}.",
            )
        require(
            isinstance(self.maximum, numbers.Real) and self.maximum > -math.inf,
            f"maximum={self.maximum!r} is impossible; it must be a number, or math.inf for none.",
        )
        if not self.name:
            function = getattr(self.compare, "func", self.compare)  # through functools.partial
            object.__setattr__(self, "name", getattr(function, "__name__", type(function).__name__))


def _keywords(function: Callable[..., Any], arrays_taken: int) -> dict[str, inspect.Parameter]:
    """The parameters of a user's function that are options: all but its leading arrays."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a compiled function that shows no signature
        return {}
    leading = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {each.name: each for each in parameters if each not in leading[:arrays_taken]}


def with_options(metric: Metric, options: Mapping[str, Any]) -> Metric:
    """`metric`, with each option bound to whichever of `prepare` and `compare` takes it."""
    bound: dict[str, Any] = {}
    known: list[str] = []
    unused = set(options)
    for role, arrays_taken in (("prepare", 1), ("compare", 2)):
        if (function := getattr(metric, role)) is None:
            continue
        keywords = _keywords(function, arrays_taken)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in keywords.values())
        own = {key: value for key, value in options.items() if takes_any or key in keywords}
        bound[role] = functools.partial(function, **own) if own else function
        known += keywords
        unused -= set(own)
    if unused:
        offer = f"its options are {', '.join(known)}" if known else "it takes none"
        raise TypeError(f"{metric.name} has no option {min(unused)!r}; {offer}.")
    return dataclasses.replace(metric, **bound)


def _each_array(convert: Callable[[np.ndarray], Any], tree: Any) -> Any:
    return jax.tree.map(lambda x: convert(x) if type(x) is np.ndarray else x, tree)


def _call(metric: Metric, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the user's function, and turns its exception into one line that says where it arose."""
    try:
        try:
            # Without copies, `a -= a.mean(axis=0)` would change the layer for every later call.
            return function(*_each_array(np.copy, arguments))
        except (AttributeError, jax.errors.TracerArrayConversionError):
            # JAX code takes NumPy arrays, unless it uses `.at` or indexes them inside `jax.vmap`.
            return function(*_each_array(jnp.asarray, arguments))
    except MemoryError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = next((each for each in frames if each.filename != __file__), None)
        where = f" ({pathlib.Path(own.filename).name}, line {own.lineno})" if own else ""
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The metric {metric.name}{where} raised {type(error).__name__}: {cause}"
        ) from error


def _as_score(metric: Metric, value: Any) -> Any:
    must = f"The metric {metric.name} must return one real number, but returned"
    require(not isinstance(value, tuple | list | dict), f"{must} a {type(value).__name__}.")
    score = arrays.as_array(value)
    require(score.dtype.kind in "fiubV", f"{must} a value of type {type(value).__name__}.")
    require(score.size == 1, f"{must} an array of shape {score.shape}; take its mean, say.")
    if inputs.is_traced(score):
        return score.reshape(())
    require(not math.isinf(score.item()), f"{must} infinity; check for a division by zero.")
    return float(score.item())


def _floating(x: Matrix) -> Matrix:
    """`x` in float32 or float64. Small integers would overflow, and SciPy refuses 16-bit floats."""
    x = x if inputs.is_traced(x) else np.asarray(x)
    if x.dtype in (np.float32, np.float64):
        return x
    return x.astype(np.float32 if x.dtype.itemsize < 4 else float)


class CustomMeasure(Measure, LoopPlan[Any]):
    """A user's `Metric`, with its options bound, behind the interface of the built-in metrics."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.maximum = metric, metric.maximum

    def plan(self, job: Job) -> Self:
        return self

    def prepare(self, x: Matrix, side: int) -> Any:
        x, prepare = _floating(x), self.metric.prepare
        return x if prepare is None else _call(self.metric, prepare, x)

    def compare(self, a: Any, b: Any) -> Any:
        return _as_score(self.metric, _call(self.metric, self.metric.compare, a, b))

    def scores(self, a: Named, b: Named, permutations: Permutations | None) -> Grids:
        """Makes one call at a time, because a user's function need not be safe in threads."""
        if not inputs.is_traced(a, b):
            inputs.require_finite(a | b)
        states_a, columns = [self.prepare(x, 0) for x in a.values()], []
        for layer in b.values():
            if permutations is None:
                states: Iterable[Any] = [self.prepare(layer, 1)]
            elif self.metric.permute is None:
                states = (self.prepare(layer[p], 1) for p in permutations)
            else:
                once = self.prepare(layer, 1)
                states = (_call(self.metric, self.metric.permute, once, p) for p in permutations)
            columns.append([[self.compare(x, y) for x in states_a] for y in states])
        return (jnp if inputs.is_traced(columns) else np).array(columns).transpose(1, 2, 0)

    def finish(self, scores: Matrix, a: Named, b: Named) -> Grids:
        """The scores as they are, with a warning if one is NaN."""
        if not inputs.is_traced(scores) and np.isnan(scores).any():
            permuted, i, j = np.argwhere(np.isnan(scores))[0]
            inputs.warn(
                f"The metric {self.metric.name} returned NaN for {list(a)[i]} and {list(b)[j]}"
                f"{' with permuted rows' if permuted else ''}, so that pair has no score. Is a "
                "layer constant?"
            )
        return scores

    def warn_if_distance(self, score: float, null: Float[np.ndarray, " K"]) -> None:
        """Warns of a distance given as a similarity, which would report related layers at p = 1."""
        if null.std() > 0 and score < null.min() - 4 * null.std():
            inputs.warn(
                f"The metric {self.metric.name} scores the real rows far below permuted ones. "
                "Higher must mean more alike; if it is a distance, negate it."
            )
