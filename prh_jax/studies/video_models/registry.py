"""The video objectives that a config may name. It loads no JAX, so that `--help` is quick."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from prh_jax.errors import UserError, require

if TYPE_CHECKING:
    from prh_jax.studies.video_models.objective import Objective

Kind = TypeVar("Kind", bound=type)

# Each is registered by importing the module of that name, which a run does on first use.
BUILT_IN = ("autoencoder", "contrastive")
# The names of the controls in the tables, which no objective may take.
_RESERVED = ("pixels", "chance", "untrained")
_registered: dict[str, type] = {}


def register(name: str) -> Callable[[Kind], Kind]:
    """A class decorator that lets a config name an objective, and `load_model` find it.

    The class is made a frozen dataclass, if it is not a dataclass already. Registering a name again
    replaces the class, since a config file or a notebook's cell may run several times.

    Args:
        name: What the config, the tables, the checkpoints and the report call the objective. It has
            up to 40 lower-case letters, digits and underscores, and starts with a letter.

    Returns:
        The decorator, for a subclass of `Objective`.

    Example:
        >>> from prh_jax import config, video
        >>> @video.register("small_latents")
        ... class SmallLatents(video.Objective):
        ...     def loss(self, module, variables, batch, key, state):
        ...         latent, _ = module.apply(variables, batch)
        ...         return (latent**2).mean(), state
        >>> config.TemporalConfig(objective="small_latents").validate()
    """
    require(isinstance(name, str), 'register takes a name; write @video.register("NAME").')
    # The name becomes a folder, which some file systems compare without regard to case.
    require(
        re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name),
        f"{name!r} cannot name an objective; use up to 40 lower-case letters, digits and "
        "underscores, and start with a letter.",
    )

    def add(kind: Kind) -> Kind:
        from prh_jax.studies.video_models.objective import Objective

        require(
            isinstance(kind, type) and issubclass(kind, Objective),
            f"The objective {name} must be a subclass of prh_jax.video.Objective.",
        )
        require(
            name not in (*BUILT_IN, *_RESERVED) or kind.__module__ == f"{__package__}.{name}",
            f"The study itself uses the name {name}; give your objective another.",
        )
        require(
            "uses_dt" not in inspect.get_annotations(kind)
            or "ClassVar" in str(inspect.get_annotations(kind)["uses_dt"]),
            f"The objective {name} makes uses_dt a setting; write it with no annotation.",
        )
        if "__dataclass_fields__" not in vars(kind):
            dataclasses.dataclass(frozen=True, kw_only=True)(kind)
        _registered[name] = kind
        return kind

    return add


def names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_registered]))


def _find(name: str) -> Any:
    if name in BUILT_IN:
        importlib.import_module(f"{__package__}.{name}")
    return _registered[name]


def from_config(name: str, config: Mapping[str, Any]) -> "Objective":
    """The objective, with each setting that has no default taken from the config's field."""
    for field in dataclasses.fields(_find(name)):
        missing = field.default is field.default_factory is dataclasses.MISSING
        require(
            field.name in config or not missing,
            f"The objective {name} has a setting {field.name}, which the config lacks; give it a "
            "default, or add the field to a subclass of TemporalConfig.",
        )
        # With both, either the default or the flag would be silently ignored.
        require(
            field.name not in config or missing,
            f"The objective {name} and the config both give {field.name} a value; remove the "
            "objective's default to use the config's, or rename the setting.",
        )
    return from_settings(name, config)


def from_settings(name: str, settings: Mapping[str, Any]) -> "Objective":
    """The objective with those of these settings that it has, which may have come from JSON."""
    kind = _find(name)
    given = {x.name: settings[x.name] for x in dataclasses.fields(kind) if x.name in settings}
    try:
        return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in given.items()})
    except TypeError as error:
        raise UserError(f"The objective {name} cannot be made: {error}.") from error
