"""What is measured in each world: alignment against Δt, its slope, and probes of the latents.

The score is the raw one, as published, between the autoencoder and the contrastive encoder. A
seed's slope is the least-squares slope of that score against log2 Δt, and `analysis.verdict` says
whether it rises or falls. A world reverses the trend if it rises there and falls in its parent.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from prh_jax import maps
from prh_jax.analysis import alignment, verdict
from prh_jax.analysis.alignment import Side
from prh_jax.models import readout
from prh_jax.studies.video_models.gallery import Gallery
from prh_jax.studies.video_worlds.config import VideoWorldsConfig
from prh_jax.studies.video_worlds.filming import Film
from prh_jax.studies.video_worlds.scenes import LENGTH, SCENES
from prh_jax.training.loop import Trained
from prh_jax.workdir.tables import Tables

_CURVE = ["world", "metric", "gallery", "stop"]
_PROBED_CLIPS = 2000


def align(
    reference: Trained, others: Sequence[Trained], gallery: Gallery, config: VideoWorldsConfig
) -> Tables:
    """Scores the autoencoder with each window's encoder and the pixels, and the untrained pair."""
    pixels = Side("pixels", "untrained", reference.keys["seed"], {"input": gallery.pixels()})
    # The encoders of one seed start from the same weights at every Δt.
    pairs = [(gallery.encode(reference, 0), gallery.encode(others[0], 0), "untrained", np.nan)]
    for stop, step in (("plateau", None), ("equal_steps", config.equal_steps)):
        a = gallery.encode(reference, step)
        pairs += [(a, gallery.encode(b, step), stop, b.keys["dt"]) for b in others]
        pairs.append((a, pixels, stop, np.nan))
    rows = [
        alignment.calibrated(a, b, metric, null, config, interval=False).row
        | {"world": reference.keys["world"], "gallery": name, "stop": stop, "dt": dt}
        for metric in config.metrics
        for name, null in gallery.nulls(metric).items()
        for a, b, stop, dt in pairs
    ]
    return {"calibration": pd.DataFrame(rows).assign(readout="latent")}


def probe(models: Sequence[Trained], film: Film, config: VideoWorldsConfig) -> Tables:
    """The held-out R² of a ridge map from the latent to each fact, on one frame of each clip.

    An encoder sees one frame, which holds no motion. So velocity is read from the change in the
    latent between that frame and the next.
    """
    clip = np.flatnonzero(film.clips.held_out)[:_PROBED_CLIPS]
    time = np.random.default_rng(config.data.split_seed).integers(LENGTH - 1, size=len(clip))
    rows, facts = film.clips.starts[clip] + time, film.facts(clip, time)
    frames = film.clips.frames[np.concatenate([rows, rows + 1])]

    def scores(model: Trained, state: str) -> list[dict]:
        params = model.params(None if state == "trained" else 0)
        now, then = np.split(readout.read_frames(model.model, params, frames)["latent"], 2)
        keys = {**model.keys, "state": state} | ({} if state == "trained" else {"dt": np.nan})
        return [
            keys
            | {"fact": name}
            | {"r2": maps.cross_validate(then - now if name == "velocity" else now, fact).r2.mean()}
            for name, fact in facts.items()
        ]

    # The last is a contrastive encoder, which starts from the same weights at every Δt.
    states = [*((model, "trained") for model in models), (models[-1], "untrained")]
    return {"probes": pd.DataFrame([row for each in states for row in scores(*each)])}


def slopes(calibration: pd.DataFrame) -> pd.DataFrame:
    """For each seed, the slope of the score against log2 Δt."""
    curves = calibration.dropna(subset="dt").groupby([*_CURVE, "seed_a"], sort=False)
    rows = [(*key, np.polyfit(np.log2(x["dt"]), x["score"], 1)[0]) for key, x in curves]
    return pd.DataFrame(rows, columns=[*_CURVE, "seed", "slope"])


def judge(by_seed: pd.DataFrame) -> pd.DataFrame:
    """Each world's slope and trend, and its slope less that of its parent, paired by seed."""
    parents = by_seed.rename(columns={"world": "parent", "slope": "parent_slope"})
    paired = by_seed.assign(parent=[SCENES[name].parent for name in by_seed["world"]])
    paired = paired.merge(parents, how="left")
    paired["change"] = paired["slope"] - paired["parent_slope"]
    keys = [*_CURVE, "parent"]
    slope = verdict.judge(paired, keys, ["slope"], ("rises", "falls"))
    change = verdict.judge(paired, keys, ["change"]).drop(columns="verdict")
    return slope.rename(columns={"verdict": "trend"}).merge(change)
