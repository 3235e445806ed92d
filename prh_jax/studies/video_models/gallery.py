"""The held-out frames on which video encoders are compared."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from prh_jax import metrics
from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Null, Side
from prh_jax.models import readout
from prh_jax.settings.common import Config
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.training.loop import Trained


@dataclasses.dataclass(frozen=True)
class Gallery:
    """The frames on which encoders are compared, and their rows in `Clips.frames`."""

    indices: Int[np.ndarray, "clips per_clip"]
    frames: UInt8[np.ndarray, "n height width colours"]
    _encoded: dict[Any, Side] = dataclasses.field(default_factory=dict, init=False)
    _found: dict[Any, dict[str, np.ndarray]] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(cls, clips: Clips, indices: Int[np.ndarray, "clips per_clip"]) -> "Gallery":
        return cls(indices, clips.frames[indices.ravel()])

    def nulls(self) -> dict[str, Null]:
        """Each kind of gallery's null. A clip's frames are alike, so clips are permuted whole."""
        clip = np.repeat(np.arange(len(self.indices)), self.indices.shape[1])
        return {
            "all_frames": Null("clips", blocks=clip),
            "other_clips": Null("clips", blocks=clip, exclude=clip),
        }

    def pixels(self) -> Float[np.ndarray, "n d"]:
        return self.frames.reshape(len(self.frames), -1) / np.float32(255)

    def encode(self, trained: Trained, step: int | None = None) -> Side:
        """The gallery's latents, by the model at the end of training or at `step`."""
        if (key := (trained.folder, step)) not in self._encoded:
            self._encoded[key] = self._encode(trained, step)
        return self._encoded[key]

    def forget(self) -> None:
        """Frees the cached latents and neighbours."""
        self._encoded.clear()
        self._found.clear()

    def _encode(self, trained: Trained, step: int | None) -> Side:
        latent = readout.read_frames(trained.model, trained.params(step), self.frames)["latent"]
        state = "untrained" if step == 0 else "trained"
        return Side(
            trained.keys["model"],
            state,
            trained.keys["seed"],
            {"latent": latent.astype(np.float32)},
        )

    def neighbours(self, trained: Trained, config: Config) -> dict[str, np.ndarray]:
        if trained.folder not in self._found:
            self._found[trained.folder] = self._search(trained, config)
        return self._found[trained.folder]

    def _search(self, trained: Trained, config: Config) -> dict[str, np.ndarray]:
        latent = self.encode(trained).layers["latent"]
        options = {
            n: alignment.options("mutual_knn", config.analysis, x.exclude)
            for n, x in self.nulls().items()
        }
        return {
            name: np.asarray(metrics.nearest_neighbors(latent, **o)) for name, o in options.items()
        }
