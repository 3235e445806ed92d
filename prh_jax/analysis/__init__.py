"""What every study asks of two representations: nulls, gain, verdict and explanation.

The names in `__all__` are public; the modules are not. See docs/statistics.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prh_jax.analysis.explanation import Explanation, explain
    from prh_jax.analysis.representation import Comparison, Representation

__all__ = ["Comparison", "Explanation", "Representation", "explain"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a report can take means over seeds without loading JAX.
    if name in __all__:
        module = "explanation" if name in ("Explanation", "explain") else "representation"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module 'prh_jax.analysis' has no attribute {name!r}")
