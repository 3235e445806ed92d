"""Settings that several studies share, and the checks on a field's value."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from prh_jax.errors import require

METRICS = (
    "mutual_knn",
    "cycle_knn",
    "cknna",
    "lcs_knn",
    "edit_distance_knn",
    "cka",
    "unbiased_cka",
    "rbf_cka",
    "svcca",
    "pwcca",
    "procrustes",
    "rsa",
)
STUDY_METRICS = ("mutual_knn", "cycle_knn", "cka", "svcca")


def setting(
    default: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    among: Sequence[object] | None = None,
    repeats: bool = False,
) -> Any:
    """A field with bounds on its value, or on each item of a tuple."""
    limits = {"least": least, "above": above, "below": below, "among": among, "repeats": repeats}
    return dataclasses.field(default=default, metadata=limits)


def walk(settings: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """Yields the dotted name, the field and the value of every leaf."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def _check(name: str, limits: Any, value: Any) -> None:
    items = value if isinstance(value, tuple) else (value,)
    require(items, f"{name} is empty; give at least one value.")
    distinct = limits.get("repeats") or len(set(items)) == len(items)
    require(distinct, f"{name}={value} repeats a value; give each once.")
    least, above, below, among = map(limits.get, ("least", "above", "below", "among"))
    for item in items:
        must = f"{name}={item} is impossible; it must be"
        require(not isinstance(item, float) or math.isfinite(item), f"{must} finite.")
        require(least is None or item >= least, f"{must} at least {least}.")
        require(above is None or item > above, f"{must} above {above}.")
        require(below is None or item < below, f"{must} below {below}.")
        if among is not None:
            require(item in among, f"{must} one of {', '.join(map(str, among))}.")


@dataclasses.dataclass
class Train:
    """A linear warm-up, then a cosine decay, or a plateau and a linear decay.

    "muon" updates the hidden dense layers by Muon, at `muon_rate_ratio` times the learning rate,
    and all else by AdamW.
    """

    steps: int = setting(5000, least=1)
    batch_size: int = setting(32, least=1)
    learning_rate: float = setting(3e-3, above=0)
    optimizer: str = setting("adamw", among=("adamw", "muon"))
    muon_rate_ratio: float = setting(2.0, above=0)
    schedule: str = setting("cosine", among=("cosine", "linear"))
    final_rate_ratio: float = setting(0.1, least=0)
    warmup_fraction: float = setting(0.04, least=0, below=1)
    beta2: float = setting(0.95, above=0, below=1)
    weight_decay: float = setting(0.05, least=0)
    clip_norm: float = setting(1.0, above=0)
    dtype: str = setting("auto", among=("auto", "float32", "bfloat16"))
    eval_every: int = setting(500, least=1)
    checkpoint_every: int = setting(1000, least=1)


@dataclasses.dataclass
class Analysis:
    """How alignment is scored and calibrated."""

    k: int = setting(10, least=1)
    similarity: str = setting("cosine", among=("cosine", "dot", "euclidean"))
    center: bool = True
    svcca_dim: int = setting(10, least=1)
    permutations: int = setting(200, least=1)
    alpha: float = setting(0.05, above=0, below=1)
    subsamples: int = setting(20, least=2)


@dataclasses.dataclass
class Config:
    """What every study's settings hold."""

    study: ClassVar[str]
    # The fields, or groups of fields, that the trained models depend on.
    training_fields: ClassVar[tuple[str, ...]] = ()

    seed: int = setting(0, least=0, below=2**30)
    metrics: tuple[str, ...] = setting(STUDY_METRICS, among=METRICS)
    analysis: Analysis = dataclasses.field(default_factory=Analysis)
    # Compile about three times as fast and run slower. `main` applies it to the whole process.
    quick_compile: bool = False

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        for name, field, value in walk(self):
            _check(name, field.metadata, value)
        needed = math.ceil(1 / self.analysis.alpha - 1e-9) - 1
        require(
            self.analysis.permutations >= needed,
            f"analysis.permutations={self.analysis.permutations} cannot reach "
            f"analysis.alpha={self.analysis.alpha}; use at least {needed}.",
        )


@dataclasses.dataclass
class TrainingConfig(Config):
    """The settings of a study that trains its own models."""

    num_seeds: int = setting(1, least=1)
    train: Train = dataclasses.field(default_factory=Train)

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.num_seeds)
