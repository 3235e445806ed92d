"""Settings of a survey of pretrained models."""

import dataclasses
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.extraction.records import DTYPES, FRAMES, MAX_TOKENS
from prh_jax.settings.common import ANY_COUNT, MAX_FOLDS, Analysis, setting
from prh_jax.settings.known_metrics import METRICS, PREPROCESSING
from prh_jax.studies.model_features.config import MOST_FRAMES, MOST_TOKENS, POOLINGS, FeaturesConfig

# The differences to test grow with the cube of the models: 58,800 at this limit.
MAX_MODELS = 50


@dataclasses.dataclass
class SurveyConfig(FeaturesConfig):
    """The settings of a survey: every pair of some models, on a table of paired data.

    Attributes:
      metrics: The names of the alignment metrics. The first leads the report.
      analysis: How alignment is scored and calibrated. Features are not centred by default.
      table: Paired texts, images, sounds or clips: a CSV, Parquet, JSONL or COCO file, a pattern or
        folder of shards, a folder of media by class, or tfds://NAME/SPLIT. It may be left out if
        every model is a feature file.
      models: Names on the Hugging Face Hub or of `register_model`, folders of models, or feature
        files. NAME#revision pins a model, and NAME@column says which column it reads.
      batches: Those of `models` whose files or list entries are batches of rows, and not layers.
      texts_per_sample: Rows that share a file are one sample. The features of this many of its
        texts are averaged.
      max_samples: Only the first so many samples are used. 0 uses all.
      preprocess: The comparison is repeated after each of these: "none", a kind that
        `metrics.preprocess` takes, or "residualize", which takes out the `confounds`.
      confounds: Columns of the table, of numbers or labels. "length" stands for the length in
        characters of each text that a model reads.
      untrained: Whether to extract and score each model with random weights too.
      twins: How many such untrained twins each model has. The gain's interval allows for how much
        they differ, and is narrower with more.
      baselines: Whether to score features that need no network too: word counts, pixels, spectra.
      scores: A CSV file with a column `model`, and columns of numbers such as benchmark scores.
        The report plots alignment against each.
      groups: A column of labels. Samples are shuffled only within their group, so the test asks for
        alignment beyond what the groups explain.
      blocks: A column of labels, such as the speaker, for samples that are not independent. A block
        is shuffled whole, and counts as one observation in the intervals.
      exclude: A column of labels, such as the clip. A sample's nearest neighbours never share its
        label, and samples that share one are a block.
      maps: Each of "ridge", "orthogonal" and "unpaired" fits such a map between each pair of
        models, and reports its R² and retrieval on held-out samples.
      num_folds: The folds of the maps and of "residualize".
      text_pooling: How a text's tokens become one vector. "auto" is their mean, which in a decoder
        leaves out the first token.
      image_pooling: The same for an image or a clip. "auto" is the class token, if there is one, or
        the mean.
      audio_pooling: The same for a sound. "auto" is the mean of its frames.
      batch_size: The most inputs to run through a model at once. 0 suits the device.
      dtype: The precision in which the models run. Sixteen bits halve their memory, and their
        rounding shows in the features' third digit.
      trust_remote_code: Whether a model's repository may run its own Python code.
      example: With no `models`, surveys three toy models of handwritten digits, which need no
        download.
      media: The folder of the files that the table names, if they are not beside it.
      layers: Each network gives only those of these layers that it has. The default is all.
      max_tokens: Texts are cut to this, or to a model's own limit if that is lower.
      frames: How many evenly spaced frames of a clip an image model reads.
      explain: Whether to say what the closest pair of models agrees and disagrees about.

    Example:
      >>> SurveyConfig(table="captions.csv", models=("facebook/dinov2-small", "mine.npz")).metrics
      ('mutual_knn',)
    """

    study: ClassVar[str] = "survey"

    metrics: tuple[str, ...] = setting(("mutual_knn",), among=METRICS)
    analysis: Analysis = dataclasses.field(default_factory=lambda: Analysis(center=False))
    table: str = ""
    models: tuple[str, ...] = setting((), optional=True)
    texts_per_sample: int = setting(1, least=1, most=1000)
    max_samples: int = setting(0, least=0, most=ANY_COUNT)
    preprocess: tuple[str, ...] = setting(("none",), among=(*PREPROCESSING, "residualize"))
    confounds: tuple[str, ...] = ("length",)
    untrained: bool = True
    scores: str = ""
    groups: str = ""
    blocks: str = ""
    maps: tuple[str, ...] = setting(("none",), among=("none", "ridge", "orthogonal", "unpaired"))
    num_folds: int = setting(5, least=2, most=MAX_FOLDS)
    text_pooling: str = setting("auto", among=POOLINGS)
    image_pooling: str = setting("auto", among=POOLINGS)
    audio_pooling: str = setting("auto", among=POOLINGS)
    batch_size: int = setting(0, least=0, most=2**20)
    trust_remote_code: bool = False
    example: bool = False
    twins: int = setting(3, least=1, most=100)
    baselines: bool = True
    exclude: str = ""
    batches: tuple[str, ...] = setting((), optional=True)
    dtype: str = setting("float32", among=DTYPES)
    media: str = ""
    layers: tuple[str, ...] = setting((), optional=True)
    max_tokens: int = setting(MAX_TOKENS, least=1, most=MOST_TOKENS)
    frames: int = setting(FRAMES, least=1, most=MOST_FRAMES)
    explain: bool = True

    @property
    def map_kinds(self) -> tuple[str, ...]:
        """The `maps` to fit, without "none"."""
        return tuple(kind for kind in self.maps if kind != "none")

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        count = len(self.models)
        require(
            count >= 2 or (self.example and not count),
            f"A survey needs two models or more, and has {count}; pass --config.models=NAME,NAME.",
        )
        require(
            count <= MAX_MODELS, f"models has {count}, past the limit of {MAX_MODELS}; give fewer."
        )
        for name in self.batches:
            require(name in self.models, f"batches names {name}, which is not one of models.")
