"""Settings of the `video` study."""

import dataclasses
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.settings.common import (
    ANY_COUNT,
    ANY_FLOAT32,
    MAX_MODELS,
    MAX_STEPS,
    Analysis,
    Train,
    check_limit,
    setting,
)
from prh_jax.studies.video_clips.config import VideoData
from prh_jax.studies.video_models import registry
from prh_jax.studies.video_models.config import ConvModel, VideoStudyConfig


@dataclasses.dataclass
class TemporalConfig(VideoStudyConfig):
    """The Δt study: how far encoders with two objectives agree. docs/video.md is the guide.

    Attributes:
        seed: The first seed.
        metrics: The names of the metrics. The report leads with the first.
        analysis: How alignment is scored and calibrated.
        quick_compile: Compile faster and run slower, for small runs.
        num_seeds: How many seeds to repeat the study with.
        train: The optimiser and the schedule of every model.
        data: The clips.
        model: The encoders' size.
        dts: The windows Δt, in frames for Moving MNIST and in seconds for other video.
        frames_per_clip: How many frames a contrastive batch takes from each clip, as pairs.
        same_clip_negatives: Whether a clip's own frames beyond Δt count as negatives.
        temperature: What the contrastive loss divides cosine similarities by.
        gallery_clips: How many held-out clips the encoders are compared on, at most.
        gallery_frames: How many frames of each, at most.
        reference: The objective that the other, and every control, is compared with.
        objective: The other. Each is "autoencoder", "contrastive" or a name given to
            `prh_jax.video.register`.
        plateau: If above 0, an encoder stops once the second half of its training has brought less
            than this share of all that its held-out loss has gained on guessing.
        plateau_every: The steps between those checks, of which the first never stops an encoder.
        pretrained: An image model, by its name on the Hugging Face Hub or its folder, with whose
            last layer the encoders are compared too.

    Example:
        >>> config = TemporalConfig(dts=(1, 8), num_seeds=3)
        >>> config.dt_unit, list(config.seeds)
        ('frames', [0, 1, 2])

    References:
        Pommeret, The Temporal Cave (MIT 6.7960).
    """

    study: ClassVar[str] = "temporal"
    training_fields: ClassVar[tuple[str, ...]] = (
        "seed",
        "data",
        "model",
        "train",
        "dts",
        "frames_per_clip",
        "same_clip_negatives",
        "temperature",
        "reference",
        "objective",
        "plateau",
        "plateau_every",
    )

    train: Train = dataclasses.field(
        default_factory=lambda: Train(
            steps=400, batch_size=64, learning_rate=2e-3, eval_every=100, checkpoint_every=200
        )
    )
    data: VideoData = dataclasses.field(default_factory=VideoData)
    model: ConvModel = dataclasses.field(default_factory=ConvModel)
    dts: tuple[float, ...] = setting((1.0, 4.0, 19.0), above=0, most=ANY_FLOAT32)
    frames_per_clip: int = setting(4, least=2, most=4096)
    same_clip_negatives: bool = True
    temperature: float = setting(0.1, above=0, most=ANY_FLOAT32)
    gallery_clips: int = setting(100, least=2, most=ANY_COUNT)
    gallery_frames: int = setting(20, least=1, most=ANY_COUNT)
    reference: str = "autoencoder"
    objective: str = "contrastive"
    plateau: float = setting(0.0, least=0, below=1)
    plateau_every: int = setting(1000, least=1, most=MAX_STEPS)
    pretrained: str = ""

    @classmethod
    def smoke(cls, data: VideoData, dts: tuple[float, ...]) -> "TemporalConfig":
        """Sizes that check the path in seconds, on these clips and windows, and find nothing."""
        return cls(
            data=data,
            dts=dts,
            model=ConvModel(channels=(4, 8, 8), latent=32),
            train=Train(steps=20, batch_size=16, eval_every=10, checkpoint_every=10),
            analysis=Analysis(permutations=19, subsamples=3),
            gallery_clips=16,
            gallery_frames=8,
            quick_compile=True,
        )

    @classmethod
    def paper(cls, data: VideoData, dts: tuple[float, ...]) -> "TemporalConfig":
        """Sizes for an accelerator, with three seeds, on these clips and windows."""
        return cls(
            data=data,
            dts=dts,
            model=ConvModel(channels=(32, 64, 128, 256)),
            train=Train(steps=3000, batch_size=256, learning_rate=1e-3, eval_every=300),
            num_seeds=3,
        )

    @property
    def dt_unit(self) -> str:
        """What `dts` counts: "frames" or "seconds"."""
        return "frames" if self.data.source == "moving_mnist" else "seconds"

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        for field, name in (("reference", self.reference), ("objective", self.objective)):
            require(
                isinstance(name, str) and name in registry.names(),
                f"{field}={name} is not the name of an objective; give one of "
                f"{', '.join(registry.names())}, or use @video.register in your config file.",
            )
        require(
            self.reference != self.objective,
            f"reference and objective are both {self.objective}; choose two, since every run "
            "already compares the reference with another seed of itself.",
        )
        models = self.num_seeds * len(self.dts)
        check_limit("num_seeds * len(dts)", models, MAX_MODELS, "use fewer seeds or windows")
        side = self.data.frame_size
        require(
            2 ** len(self.model.channels) <= side,
            f"model.channels halves a {side} x {side} frame at each entry; give at most "
            f"{'six' if side == 64 else 'five'}.",
        )
        require(
            not self.plateau or self.train.steps <= 100 * self.plateau_every,
            f"train.steps={self.train.steps} must be at most 100 times "
            f"plateau_every={self.plateau_every}, since each check keeps a checkpoint.",
        )
        if self.dt_unit == "frames":
            require(
                all(dt == int(dt) for dt in self.dts),
                f"dts={self.dts} counts frames for Moving MNIST; give whole numbers.",
            )
        else:
            require(self.data.path, "data.path is empty; pass --config.data.path=FOLDER.")
