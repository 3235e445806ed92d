"""Whether alignment rises with Δt, and what a longer window brings the encoder nearer to.

A seed's slope is the least-squares slope of a raw score against log2 Δt, and `analysis.verdict`
says whether it rises or falls.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from PIL import Image

from prh_jax import extraction, metrics
from prh_jax.analysis import alignment, verdict
from prh_jax.metrics.mutual_knn import overlap
from prh_jax.studies.video.config import TemporalConfig
from prh_jax.studies.video.encoders import ByWindow
from prh_jax.studies.video_clips import looks
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models.gallery import Gallery
from prh_jax.workdir.tables import Tables

_CURVE = ["metric", "gallery", "against"]


def windows(clips: Clips, dts: Sequence[float]) -> pd.DataFrame:
    """`windows.csv`. In a clip no longer than Δt, a longer window would change nothing."""
    durations = ((clips.lengths - 1) / clips.fps)[~clips.held_out]
    longer = [(durations > dt + 1e-6).sum() for dt in dts]
    return pd.DataFrame({"dt": np.array(dts, float), "longer": longer, "clips": len(durations)})


class Likenesses:
    """Things other than the reference that an encoder's neighbours may have in common.

    Neighbours come from other source videos, since clips cut from one are near-duplicates.
    """

    def __init__(self, gallery: Gallery, clips: Clips, config: TemporalConfig) -> None:
        self._gallery, self._config = gallery, config
        clip = np.searchsorted(clips.starts, gallery.indices.ravel(), side="right") - 1
        sources = clips.names if clips.sources is None else clips.sources
        self._sources, self._classes = (
            np.unique(x[clip], return_inverse=True)[1] for x in (sources, clips.labels)
        )

    @property
    def are_measurable(self) -> bool:
        return len(self._sources) - np.bincount(self._sources).max() >= self._config.analysis.k

    def _neighbours(self, x: np.ndarray, side: int) -> np.ndarray:
        options = alignment.options("mutual_knn", self._config.analysis, self._sources)
        return np.asarray(metrics.nearest_neighbors(x, seed=self._config.seed + side, **options))

    @functools.cached_property
    def _of_frames(self) -> dict[str, np.ndarray]:
        frames = self._gallery.frames
        features = {
            "pixels": self._gallery.pixels(),
            "layout": looks.layout(frames).reshape(len(frames), -1),
            "colours": looks.colours(frames),
        }
        if name := self._config.pretrained:
            photos = [Image.fromarray(frame.squeeze()).convert("RGB") for frame in frames]
            *_, features["pretrained"] = extraction.extract(name, photos).values()
        return {name: self._neighbours(x, 1) for name, x in features.items()}

    def measure(self, reference: ByWindow, other: ByWindow) -> Tables:
        """One seed's rows of `likeness.csv`: the other encoder at each Δt, and untrained."""
        gallery, rows = self._gallery, []
        others = len(self._sources) - np.bincount(self._sources)[self._sources]
        chance = np.mean(self._config.analysis.k / others)
        same_class = np.bincount(self._classes)[self._classes] - _both(self._classes, self._sources)
        states = [(dt, model, None) for dt, model in other.items()]
        for dt, model, step in [*states, (None, states[0][1], 0)]:
            side = gallery.encode(model, step)
            own = self._neighbours(side.layers["latent"], 0)
            partner = gallery.encode(reference.get(dt) or next(iter(reference.values())))
            lists = {partner.model: self._neighbours(partner.layers["latent"], 1)} | self._of_frames
            scores = {name: (float(overlap(own, x).mean()), chance) for name, x in lists.items()}
            if self._classes.max():
                share = (self._classes[own] == self._classes[:, None]).mean()
                scores["class"] = share, np.mean(same_class / others)
            keys = {"model": side.model, "state": side.state, "seed": side.seed}
            rows += [
                keys | {"dt": dt or np.nan, "against": name, "score": score, "chance": level}
                for name, (score, level) in scores.items()
            ]
        return {"likeness": pd.DataFrame(rows)}


def _both(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row, how many rows share both of its labels."""
    _, places, counts = np.unique(
        first * len(first) + second, return_inverse=True, return_counts=True
    )
    return counts[places]


def judge(made: Tables, config: TemporalConfig) -> Tables:
    """`trends.csv`, if there are several windows and seeds."""
    rows = made["calibration"]
    rows = rows[(rows["model_b"] == config.objective) & (rows["state_b"] == "trained")]
    curves = [rows.assign(against=config.reference, seed=rows["seed_a"])]
    if "likeness" in made:
        curves.append(made["likeness"].assign(metric="mutual_knn", gallery="other_sources"))
    by_seed = (
        pd.concat(curves).dropna(subset=["dt", "score"]).groupby([*_CURVE, "seed"], sort=False)
    )
    slopes = [
        (*key, np.polyfit(np.log2(x["dt"]), x["score"], 1)[0]) for key, x in by_seed if len(x) > 1
    ]
    if not slopes or config.num_seeds < 2:
        return {}
    table = pd.DataFrame(slopes, columns=[*_CURVE, "seed", "slope"])
    found = verdict.judge(table, _CURVE, ["slope"], ("rises", "falls"))
    return {"trends": found.rename(columns={"verdict": "trend"})}
