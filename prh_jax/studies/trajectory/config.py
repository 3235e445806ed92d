"""Settings of a trajectory."""

import dataclasses
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.extraction.records import DTYPES, FRAMES, MAX_TOKENS
from prh_jax.settings.common import ANY_COUNT, Analysis, setting
from prh_jax.settings.known_metrics import METRICS
from prh_jax.studies.model_features.config import MOST_FRAMES, MOST_TOKENS, POOLINGS, FeaturesConfig


@dataclasses.dataclass(kw_only=True)
class TrajectoryConfig(FeaturesConfig):
    """The settings of a trajectory: one reference against the steps of a training run.

    Attributes:
      metrics: The names of the alignment metrics. The first leads the report.
      analysis: How alignment is scored and calibrated. Features are not centred by default.
      reference: The fixed model: anything that a survey's `models` takes.
      checkpoints: A folder whose entries end in their step, which are feature files, saved models
        or Orbax steps; revisions on the Hub, as NAME#step0,step1000; or a model of a workdir, as
        WORKDIR/checkpoints/NAME. @column after the first says which column they read.
      model: For Orbax steps, the name under which the config file registers their module.
      table: The samples, as in a survey. Feature files and our own models of games need none.
      media: The folder of the files that the table names, if they are not beside it.
      texts_per_sample: The features of this many of a sample's texts are averaged.
      max_samples: Only the first so many samples are used. 0 uses all.
      baselines: Whether to score the reference against word counts, pixels or spectra too.
      groups: A column of labels. Samples are shuffled only within their group.
      blocks: A column of labels, for samples that are not independent.
      exclude: A column of labels that a sample's nearest neighbours never share.
      layers: Each network gives only those of these layers that it has. The default is all.
      max_tokens: Texts are cut to this, or to a model's own limit if that is lower.
      frames: How many evenly spaced frames of a clip an image model reads.
      text_pooling: How a text's tokens become one vector, as in a survey.
      image_pooling: The same for an image or a clip.
      audio_pooling: The same for a sound.
      batch_size: The most inputs to run through a model at once. 0 suits the device.
      dtype: The precision in which pretrained models run.
      trust_remote_code: Whether a model's repository may run its own Python code.
      example: With no `checkpoints`, follows a toy network as it learns handwritten digits.

    Example:
      >>> TrajectoryConfig(reference="teacher.npz", checkpoints="steps/").checkpoints
      ('steps/',)
    """

    study: ClassVar[str] = "trajectory"

    metrics: tuple[str, ...] = setting(("mutual_knn",), among=METRICS)
    analysis: Analysis = dataclasses.field(default_factory=lambda: Analysis(center=False))
    reference: str = ""
    checkpoints: tuple[str, ...] = setting((), optional=True)
    model: str = ""
    table: str = ""
    media: str = ""
    texts_per_sample: int = setting(1, least=1, most=1000)
    max_samples: int = setting(0, least=0, most=ANY_COUNT)
    baselines: bool = True
    groups: str = ""
    blocks: str = ""
    exclude: str = ""
    layers: tuple[str, ...] = setting((), optional=True)
    max_tokens: int = setting(MAX_TOKENS, least=1, most=MOST_TOKENS)
    frames: int = setting(FRAMES, least=1, most=MOST_FRAMES)
    text_pooling: str = setting("auto", among=POOLINGS)
    image_pooling: str = setting("auto", among=POOLINGS)
    audio_pooling: str = setting("auto", among=POOLINGS)
    batch_size: int = setting(0, least=0, most=2**20)
    dtype: str = setting("float32", among=DTYPES)
    trust_remote_code: bool = False
    example: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoints, tuple | list):  # one folder is the usual case
            self.checkpoints = (str(self.checkpoints),)

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        if self.example and not (self.reference or self.checkpoints):
            return
        require(self.reference, "A trajectory needs a fixed model; pass --config.reference=NAME.")
        require(self.checkpoints, "A trajectory needs steps; pass --config.checkpoints=FOLDER.")
