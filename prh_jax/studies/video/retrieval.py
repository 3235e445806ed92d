"""Chooses the gallery of held-out frames, and describes each encoder's neighbours in it."""

import io
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, UInt8

from prh_jax import metrics
from prh_jax.errors import require
from prh_jax.models import readout
from prh_jax.studies.video.config import TemporalConfig
from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models.gallery import Gallery
from prh_jax.training.loop import Trained


def gallery_rows(clips: Clips, config: TemporalConfig) -> Int[np.ndarray, "clips per_clip"]:
    """The gallery's rows of `clips.frames`. Refuses too few for `analysis.k` neighbours."""
    seed = config.data.split_seed
    indices = batches.gallery(clips, config.gallery_clips, config.gallery_frames, seed)
    count, per_clip = indices.shape
    require(
        config.analysis.k <= (count - 1) * per_clip,
        f"analysis.k={config.analysis.k} exceeds the {(count - 1) * per_clip} frames that "
        f"other clips offer in a gallery of {count} held-out clips of {per_clip} frames; "
        "lower it, or add clips or gallery_frames.",
    )
    return indices


def resemblance(
    neighbours: Int[np.ndarray, "n k"],
    digits: Int[np.ndarray, "n 2"],
    positions: Int[np.ndarray, "n 2 2"],
) -> dict[str, float]:
    """How often neighbours show the query's digits, and how many pixels away theirs lie.

    A frame's two digits have no order, so positions are matched whichever way is nearer.
    """
    digits, positions = np.sort(digits, axis=1), positions.astype(float)
    theirs, own = positions[neighbours], positions[:, None]
    offsets = [np.linalg.norm(x - own, axis=-1).mean(axis=-1) for x in (theirs, theirs[:, :, ::-1])]
    return {
        "same_digits": (digits[neighbours] == digits[:, None]).all(axis=-1).mean(),
        "position_error": np.minimum(*offsets).mean(),
    }


def likeness(
    models: list[Trained], gallery: Gallery, clips: Clips, config: TemporalConfig
) -> pd.DataFrame:
    """The rows of `neighbours.csv`, for generated clips, whose digits and positions are known."""
    assert clips.digits is not None and clips.positions is not None
    frames = gallery.indices.ravel()
    truth = np.repeat(clips.digits, clips.lengths, axis=0)[frames], clips.positions[frames]
    rows = [
        {**model.keys, "gallery": name, **resemblance(found, *truth)}
        for model in models
        for name, found in gallery.neighbours(model, config).items()
    ]
    # Neighbours of a constant representation are drawn at random, which gives the chance level.
    for name, null in gallery.nulls().items():
        random = metrics.nearest_neighbors(
            np.ones((len(frames), 1)), k=config.analysis.k, exclude=null.exclude
        )
        keys = {"model": "chance", "seed": models[0].keys["seed"], "gallery": name}
        rows.append(keys | resemblance(np.asarray(random), *truth))
    return pd.DataFrame(rows)


def reconstruct(
    trained: Trained, frames: UInt8[np.ndarray, "n height width colours"]
) -> Float[np.ndarray, "n height width colours"]:
    return readout.in_batches(readout.output, trained.model, trained.params(), frames)


def examples(
    models: list[Trained], decoders: list[Trained], gallery: Gallery, config: TemporalConfig
) -> bytes:
    """`examples.npz` for the report: frames, reconstructions, and neighbours from other clips."""
    rows = np.linspace(0, len(gallery.frames) - 1, 8).astype(int)
    frames, queries = gallery.frames[rows], rows[1::3]
    arrays: dict[str, Any] = {"frames": frames}
    if decoders:
        rebuilt = reconstruct(decoders[0], frames)
        arrays["reconstructions"] = (255 * rebuilt.clip(0, 1)).round().astype(np.uint8)
    found = [gallery.neighbours(model, config)["other_clips"][queries, :5] for model in models]
    arrays |= {"queries": gallery.frames[queries], "neighbours": gallery.frames[np.stack(found)]}
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()
