"""Fast, calibrated tests of the Platonic Representation Hypothesis."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prh_jax.trained import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `prh_jax.metrics` and `--help` load neither Flax nor Orbax.
    if name == "load_model":
        from prh_jax.trained import load_model

        return load_model
    raise AttributeError(f"module 'prh_jax' has no attribute {name!r}")
