"""Networks of the user's own, under names that a survey or a trajectory can use."""

from collections.abc import Callable
from typing import Any, NamedTuple

from prh_jax.errors import require
from prh_jax.extraction.records import Options


class Registered(NamedTuple):
    """The arguments of `register_model`."""

    model: Any
    variables: Any
    options: Options
    build: Callable[[Any], Any] | None
    subtree: str


MODELS: dict[str, Registered] = {}


def register_model(
    name: str,
    model: Any,
    *,
    reads: str,
    transform: Callable[[Any], Any],
    variables: Any = None,
    pooling: str | None = None,
    sampling_rate: int = 16_000,
    build: Callable[[Any], Any] | None = None,
    subtree: str = "",
) -> None:
    """Gives your own JAX network a name, for a survey's `models` or a trajectory's `model`.

    Call it in the config file. It replaces any earlier model of that name.

    Args:
      name: what the config and the tables call the model.
      model: a linen or NNX module, or a function, as `extract` takes.
      reads: the kind of column that it reads: "text", "image", "audio" or "video".
      transform: turns one sample into an array, or a dict of arrays, of a fixed shape. It is given
        a string, an RGB image of Pillow's, mono samples, or frames as [time, height, width, 3].
      variables: a linen module's. A trajectory takes them from its checkpoints.
      pooling: as for `extract`. The default is the mean over positions.
      sampling_rate: of the sounds that `transform` is given, in hertz.
      build: for an NNX module, a function from `nnx.Rngs` to a new one, which makes its twins.
      subtree: where an Orbax step holds the weights, such as "ema", if it holds several sets.

    Example:
      >>> register_model("colour", lambda x: x.mean(axis=(1, 2)), reads="image",
      ...                transform=lambda image: np.asarray(image.resize((8, 8))) / 255)
    """
    require(
        isinstance(name, str) and name and not set(name) & set(",@#"),
        f"{name!r} cannot name a model; give a text with no comma, @ or #.",
    )
    require(callable(transform), f"The transform of {name} is not a function; give one.")
    options = Options(reads, pooling, transform=transform, sampling_rate=sampling_rate)
    MODELS[name] = Registered(model, variables, options, build, subtree)
