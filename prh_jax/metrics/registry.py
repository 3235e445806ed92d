"""From what a user passes as `metric` to its `Measure`; and names for users' own metrics."""

import dataclasses
import importlib
import re
from collections.abc import Callable
from typing import Any

from prh_jax import arrays
from prh_jax.errors import UserError, require
from prh_jax.metrics import custom
from prh_jax.metrics.core import Measure
from prh_jax.metrics.custom import CustomMeasure, Metric
from prh_jax.settings.known_metrics import BUILT_IN, METRICS

AnyMetric = str | Callable[..., Any] | Metric
# A name goes into a comma-separated flag, a file's name and a table.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")


def _as_custom(metric: Any) -> Metric:
    if isinstance(metric, Metric):
        return metric
    require(
        callable(metric),
        f"A metric is a function of two arrays or a metrics.Metric, but this is of type "
        f"{type(metric).__name__}.",
    )
    return Metric(compare=metric)


def _built_in_name(function: Any) -> str | None:
    """The name of one of our own functions, so that `metric=metrics.cka` means `metric="cka"`.

    Taken for a user's function, it would prepare both layers again for every permutation.
    """
    name = getattr(function, "__name__", "")
    ours = name in BUILT_IN and function.__module__ == f"prh_jax.metrics.{BUILT_IN[name].module}"
    return name if ours else None


def find(metric: AnyMetric, /, **options: Any) -> Measure:
    """The metric with these options. An unknown option is a `TypeError` that lists the others."""
    metric = _built_in_name(metric) or metric
    if isinstance(metric, str):
        if metric not in METRICS:
            raise UserError(f"metric={metric!r} is not one of {', '.join(METRICS)}.")
        if entry := BUILT_IN.get(metric):
            module = importlib.import_module(f"prh_jax.metrics.{entry.module}")
            kind = getattr(module, entry.measure)
            arrays.check_options(metric, options, kind)
            return kind(**{**entry.preset, **options})
        metric = METRICS[metric]
    return CustomMeasure(custom.with_options(_as_custom(metric), options))


def register(name: str, metric: Callable[..., Any] | Metric, **options: Any) -> None:
    """Gives your metric a name, by which `calibrate`, `layer_grid` and every study can use it.

    Call it at the top of a config file, and `--config.metrics=NAME` works with that file. A study
    scores your metric again on every run, since it cannot know what the function depends on.
    Registering one of your own names again replaces its metric.

    Args:
        name: Up to 40 letters, digits, "_" and "-", starting with a letter. Tables and reports
            show it.
        metric: A function of two [n, d] arrays that returns one number, higher for representations
            that are more alike and at most 1; or a `Metric`, which has the whole contract.
        **options: Keyword arguments to call the metric with.

    Raises:
        UserError: For the name of a built-in metric, or a name with other characters.
        TypeError: For an option that the metric does not take.

    Example:
        >>> def same_sign(a, b):
        ...     return np.mean((a[:, 0] > 0) == (b[:, 0] > 0))
        >>> register("same_sign", same_sign)
        >>> metrics.layer_grid([[1], [-1]], [[2], [3]], metric="same_sign").tolist()
        [[0.5]]

    References:
        docs/extending.md, "A metric of your own".
    """
    require(
        isinstance(name, str) and _NAME.fullmatch(name),
        f"{name!r} cannot name a metric; use up to 40 letters, digits, _ and -, starting with a "
        "letter.",
    )
    require(name not in BUILT_IN, f"{name} is a built-in metric; give yours another name.")
    METRICS[name] = custom.with_options(dataclasses.replace(_as_custom(metric), name=name), options)
