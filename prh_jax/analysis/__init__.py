"""What every study asks of two representations: nulls, headline, gain and verdict.

The names in `__all__` are public; the modules are not. See docs/statistics.md.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prh_jax.analysis.representation import Comparison, Representation

__all__ = ["Comparison", "Representation"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a report can take means over seeds without loading JAX.
    if name in __all__:
        from prh_jax.analysis import representation

        return getattr(representation, name)
    raise AttributeError(f"module 'prh_jax.analysis' has no attribute {name!r}")
