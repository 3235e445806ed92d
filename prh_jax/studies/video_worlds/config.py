"""Settings of the `video_worlds` study."""

import dataclasses
from typing import ClassVar

from prh_jax.errors import require
from prh_jax.settings.common import (
    ANY_COUNT,
    ANY_FLOAT32,
    ANY_SEED,
    MAX_MODELS,
    MAX_STEPS,
    METRICS,
    Train,
    check_limit,
    setting,
)
from prh_jax.studies.video_models.config import ConvModel, VideoStudyConfig
from prh_jax.studies.video_worlds.scenes import LENGTH, SCENES


@dataclasses.dataclass
class WorldData:
    """The clips that are generated for each world.

    Attributes:
        path: A folder of MNIST's IDX files. Without one, scikit-learn's digits stand in.
        frame_size: The height and width of a frame. A digit takes 7/16 of each.
        num_clips: How many clips, of 20 frames each.
        held_out_fraction: The share of the clips, and of the digit images, that no model trains on.
        split_seed: Draws the clips, and chooses those that are held out.

    Example:
        >>> WorldData(path="mnist/").frame_size
        32
    """

    path: str = ""
    frame_size: int = setting(32, among=(32, 64))
    num_clips: int = setting(10_000, least=8, most=10**6)
    held_out_fraction: float = setting(0.1, above=0, below=1)
    split_seed: int = setting(0, least=0, most=ANY_SEED)


@dataclasses.dataclass
class VideoWorldsConfig(VideoStudyConfig):
    """Finds the slope of alignment against Δt, in worlds that differ in one thing at a time.

    Attributes:
        data: The clips.
        model: The encoders' size.
        worlds: Any of plain, crowded, fast, cluttered, moving_camera, coloured, changing and
            scenery.
        dts: The windows Δt, in frames.
        frames_per_clip: How many frames a contrastive batch takes from each clip, as pairs.
        same_clip_negatives: Whether a clip's own frames beyond Δt count as negatives.
        temperature: What the contrastive loss divides cosine similarities by.
        equal_steps: The step at which all encoders are also compared. The plateau is looked for at
            each later multiple of it, up to `train.steps`.
        plateau: An encoder stops once the second half of its training has brought less than this
            share of all that its held-out loss has gained on guessing.
        gallery_clips: How many held-out clips the encoders are compared on.

    Example:
        >>> VideoWorldsConfig(worlds=("plain", "fast"), dts=(1, 19)).validate()
    """

    study: ClassVar[str] = "video_worlds"
    training_fields: ClassVar[tuple[str, ...]] = (
        *("data", "model", "train", "equal_steps", "plateau"),
        *("frames_per_clip", "same_clip_negatives", "temperature"),
    )

    num_seeds: int = setting(3, least=2, most=1000)
    metrics: tuple[str, ...] = setting(("mutual_knn",), among=METRICS)
    train: Train = dataclasses.field(
        default_factory=lambda: Train(
            steps=10_000,
            batch_size=64,
            optimizer="muon",
            learning_rate=2e-3,
            schedule="linear",
            final_rate_ratio=1.0,
            warmup_fraction=0.02,
            eval_every=250,
        )
    )
    data: WorldData = dataclasses.field(default_factory=WorldData)
    model: ConvModel = dataclasses.field(default_factory=lambda: ConvModel((16, 32, 64), 128))
    worlds: tuple[str, ...] = setting(tuple(SCENES)[:6], among=tuple(SCENES))
    dts: tuple[int, ...] = setting((1, 4, 19), least=1, most=LENGTH - 1)
    frames_per_clip: int = setting(4, least=2, most=4096)
    same_clip_negatives: bool = True
    temperature: float = setting(0.1, above=0, most=ANY_FLOAT32)
    equal_steps: int = setting(1000, least=1, most=MAX_STEPS)
    plateau: float = setting(0.1, above=0, below=1)
    gallery_clips: int = setting(100, least=2, most=ANY_COUNT)

    def validate(self) -> None:
        """Raises `UserError` for a value that cannot work. Reads no file."""
        super().validate()
        data, steps = self.data, self.train.steps
        require(len(self.dts) > 1, f"dts={self.dts} gives no slope; give at least two windows.")
        models = self.num_seeds * len(self.worlds) * (len(self.dts) + 1)
        check_limit("num_seeds * len(worlds) * (len(dts) + 1)", models, MAX_MODELS, "use fewer")
        require(
            self.equal_steps <= steps <= 100 * self.equal_steps,
            f"train.steps={steps} must be from 1 to 100 times equal_steps={self.equal_steps}.",
        )
        require(
            2 ** len(self.model.channels) <= data.frame_size,
            f"model.channels halves a frame of data.frame_size={data.frame_size} at each entry; "
            "give fewer.",
        )
        held_out = int(data.num_clips * data.held_out_fraction)
        require(
            held_out >= max(self.gallery_clips, 20),
            f"data.num_clips={data.num_clips} holds out {held_out} clips, and the probes need 20 "
            f"and the gallery gallery_clips={self.gallery_clips}; add clips.",
        )
        require(
            self.analysis.k <= LENGTH * (self.gallery_clips - 1),
            f"analysis.k={self.analysis.k} exceeds the frames that other clips offer with "
            f"gallery_clips={self.gallery_clips}; lower it, or add clips.",
        )
