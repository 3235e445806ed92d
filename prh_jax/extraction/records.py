"""The options of extraction, its batches and its results. Loads no PyTorch."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from prh_jax.errors import require

MODALITIES = ("text", "image", "audio", "video")
POOLINGS = ("mean", "cls", "last", "max", "flatten", "mean_after_first")
DTYPES = ("float32", "bfloat16", "float16")
MAX_TOKENS = 2048
FRAMES = 8

# A model's input tensors by keyword. One that takes a bare tensor has it under `POSITIONAL`.
Arguments = dict[str, Any]
POSITIONAL = "*"


class ModelInfo(NamedTuple):
    """What is known of a model before its weights are loaded.

    Attributes:
      modalities: the kinds of input that it reads.
      revision: a repository's commit, or a digest of the contents of a folder's files.
      layers: for each of those modalities, the width of each layer by its name.
      refusals: for each modality whose tower cannot be read, the reason.
    """

    modalities: tuple[str, ...]
    revision: str
    layers: Mapping[str, Mapping[str, int]]
    refusals: Mapping[str, str]


class Extracted(NamedTuple):
    """One model's features.

    Attributes:
      layers: float32 features by layer, in the order of the inputs.
      parameters: the size of the part that ran, such as an encoder without its decoder.
      pooling: the pooling that was used.
      notes: sentences for the user, such as how many texts were cut.
    """

    layers: dict[str, Float[np.ndarray, "n d"]]
    parameters: int
    pooling: str
    notes: tuple[str, ...] = ()


class Batch(NamedTuple):
    """Inputs that go through the model together.

    Attributes:
      rows: for each input, the rows of the result that it fills; equal texts are run once.
      mask: which of each input's tokens, patches or samples are not padding, if any can be.
    """

    rows: list[list[int]]
    arguments: Arguments
    mask: Any = None


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `extract`, which explains them."""

    modality: str | None = None
    pooling: str | None = None
    untrained: bool = False
    layers: Sequence[str] | None = None
    seed: int = 0
    batch_size: int | None = None
    trust_remote_code: bool = False
    max_tokens: int = MAX_TOKENS
    sampling_rate: int | None = None
    transform: Callable[[Any], Any] | None = None
    dtype: str = "float32"
    frames: int = FRAMES

    def __post_init__(self) -> None:
        for name, known in (("modality", MODALITIES), ("pooling", POOLINGS), ("dtype", DTYPES)):
            value = getattr(self, name)
            require(
                value in known or (value is None and name != "dtype"),
                f"{name} is {value!r}; choose from {', '.join(known)}.",
            )
        for name in ("batch_size", "max_tokens", "sampling_rate", "frames"):
            value = getattr(self, name)
            require(
                (value is None and name in ("batch_size", "sampling_rate"))
                or (isinstance(value, numbers.Integral) and int(value) > 0),
                f"{name} is {value!r}; give a whole number of at least 1.",
            )
        require(
            self.layers is None
            or (
                not isinstance(self.layers, str)
                and len(self.layers) > 0
                and all(isinstance(name, str) for name in self.layers)
            ),
            f"layers is {self.layers!r}; give a list of names, such as ['layer0', 'layer6'].",
        )
