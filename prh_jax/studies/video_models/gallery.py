"""The held-out frames on which video encoders are compared."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from prh_jax import metrics
from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Null, Side
from prh_jax.metrics.registry import find as find_metric
from prh_jax.models import readout
from prh_jax.settings.common import Config
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.training.loop import Trained


class Gallery:
    """The frames on which encoders are compared, and their rows in `Clips.frames`."""

    def __init__(self, clips: Clips, indices: Int[np.ndarray, "clips per_clip"]) -> None:
        self.indices = indices
        self.frames: UInt8[np.ndarray, "n height width colours"] = clips.frames[indices.ravel()]
        self._encoded: dict[Any, Side] = {}
        self._found: dict[Any, dict[str, np.ndarray]] = {}

    def nulls(self, metric: str = "mutual_knn") -> dict[str, Null]:
        """Each kind of gallery's null. A clip's frames are alike, so clips are permuted whole."""
        clip = np.repeat(np.arange(len(self.indices)), self.indices.shape[1])
        nulls = {"all_frames": Null("clips", blocks=clip)}
        if find_metric(metric).neighbours:
            nulls["other_clips"] = Null("clips", blocks=clip, exclude=clip)
        return nulls

    def pixels(self) -> Float[np.ndarray, "n d"]:
        return self.frames.reshape(len(self.frames), -1) / np.float32(255)

    def encode(self, trained: Trained, step: int | None = None) -> Side:
        """The gallery's latents, by the model at the end of training or at `step`."""
        if (key := (trained.folder, step)) not in self._encoded:
            latent = readout.read_frames(trained.model, trained.params(step), self.frames)["latent"]
            state = "untrained" if step == 0 else "trained"
            layers = {"latent": latent.astype(np.float32)}
            self._encoded[key] = Side(trained.keys["model"], state, trained.keys["seed"], layers)
        return self._encoded[key]

    def forget(self) -> None:
        """Frees the cached latents and neighbours."""
        self._encoded.clear()
        self._found.clear()

    def neighbours(self, trained: Trained, config: Config) -> dict[str, np.ndarray]:
        if trained.folder not in self._found:
            latent, found = self.encode(trained).layers["latent"], {}
            for name, null in self.nulls().items():
                options = alignment.options("mutual_knn", config.analysis, null.exclude)
                found[name] = np.asarray(metrics.nearest_neighbors(latent, **options))
            self._found[trained.folder] = found
        return self._found[trained.folder]
