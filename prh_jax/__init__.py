"""Fast, calibrated tests of the Platonic Representation Hypothesis."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prh_jax.backend.sharded import divide_rows
    from prh_jax.extraction import extract
    from prh_jax.extraction.registry import register_model
    from prh_jax.trained import load_model

__all__ = ["divide_rows", "extract", "load_model", "register_model"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `prh_jax.metrics` and `--help` load neither Flax nor Orbax.
    if name == "divide_rows":
        from prh_jax.backend.sharded import divide_rows

        return divide_rows
    if name == "extract":
        from prh_jax.extraction import extract

        return extract
    if name == "register_model":
        from prh_jax.extraction.registry import register_model

        return register_model
    if name == "load_model":
        from prh_jax.trained import load_model

        return load_model
    raise AttributeError(f"module 'prh_jax' has no attribute {name!r}")
