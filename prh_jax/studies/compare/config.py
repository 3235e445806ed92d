"""Settings of a comparison between two feature files."""

import dataclasses
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.settings.common import MAX_FOLDS, Analysis, Config, setting


@dataclasses.dataclass
class CompareConfig(Config):
    """The settings of a comparison between two sets of features on the same rows.

    Attributes:
      analysis: How alignment is scored and calibrated. Features are not centred by default.
      a: The first feature file, or a folder of them.
      b: The second feature file, or a folder of them.
      labels: A file with one or more targets for each row. If given, a linear probe is fitted to
        every layer: an SVM for classes, and ridge regression for quantities.
      groups: A file with a group for each row, such as its class. Rows are shuffled only within
        their group, so the test asks for alignment beyond what the groups explain.
      blocks: A file with a block for each row, such as its video. Give it where rows are not
        independent: a block's rows are then shuffled, and held out, together.
      exclude: A file with a label for each row, such as its clip. A row's nearest neighbours never
        share its label, and rows that share one are a block.
      preprocess: "platonic" clamps outliers and scales each row to unit length, as platonic-rep
        does. Choose it to compare with that code's scores.
      num_folds: The folds of the cross-validation of the probes and the maps.
      batches: The side whose files or list entries are batches of rows, and not layers.
      maps: Each of "ridge", "orthogonal" and "unpaired" fits such a map between one pair of layers,
        in each direction, and reports its R² and retrieval on held-out rows.
      continuous: The columns of `labels` that are quantities and not classes. "auto" takes those
        that hold fractions which seldom repeat, "all" every column of numbers, and "none" none.
      explain: Whether to say what the best pair of layers agrees and disagrees about.

    Example:
      >>> CompareConfig(a="vit.npz", b="gpt2.safetensors").analysis.center
      False
    """

    study: ClassVar[str] = "compare"

    analysis: Analysis = dataclasses.field(default_factory=lambda: Analysis(center=False))
    a: str = ""
    b: str = ""
    labels: str = ""
    groups: str = ""
    blocks: str = ""
    preprocess: str = setting("none", among=("none", "platonic"))
    num_folds: int = setting(5, least=2, most=MAX_FOLDS)
    batches: str = setting("none", among=("none", "a", "b", "both"))
    maps: tuple[str, ...] = setting(("none",), among=("none", "ridge", "orthogonal", "unpaired"))
    continuous: tuple[str, ...] = ("auto",)
    exclude: str = ""
    explain: bool = True

    @property
    def map_kinds(self) -> tuple[str, ...]:
        return tuple(kind for kind in self.maps if kind != "none")

    def validate(self) -> None:
        super().validate()
        for side in "ab":
            require(getattr(self, side), f"{side} is empty; pass --config.{side}=FILE.")
        require(
            self.labels or self.continuous in (("auto",), ("none",)),
            "continuous names columns of labels, which is empty; pass --config.labels=FILE.",
        )
