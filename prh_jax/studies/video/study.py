"""Do encoders with two objectives converge, and how does the window Δt change it?

By default the reference is an autoencoder, and the other is a time-contrastive encoder.
"""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from prh_jax import extraction
from prh_jax.analysis import Comparison, Representation, alignment
from prh_jax.analysis.alignment import Null, Side
from prh_jax.analysis.limits import Need
from prh_jax.backend import cluster, process
from prh_jax.errors import require
from prh_jax.metrics import reuse
from prh_jax.metrics.registry import find as find_metric
from prh_jax.studies.result import Result
from prh_jax.studies.runs import open_run
from prh_jax.studies.video import report, retrieval, trend
from prh_jax.studies.video.config import TemporalConfig
from prh_jax.studies.video.encoders import ByWindow, Encoders
from prh_jax.studies.video_clips import batches, hmdb51, looks, moving_mnist, video_folder
from prh_jax.studies.video_clips.clips import SIZE, Clips
from prh_jax.studies.video_models import registry, sizes
from prh_jax.studies.video_models.gallery import Gallery
from prh_jax.training.loop import Trained
from prh_jax.workdir import bookkeeping, tables
from prh_jax.workdir.tables import Tables

_SOURCES = {"moving_mnist": moving_mnist, "hmdb51": hmdb51, "video": video_folder}
# The reference is in most pairs, so its prepared layers are cached, in this much memory.
_REUSED_BYTES = 2**26


def run(config: TemporalConfig, workdir: epath.PathLike) -> Result:
    names = config.reference, config.objective
    # These come first, so that a refused run leaves no workdir behind.
    objectives = {name: registry.from_config(name, dataclasses.asdict(config)) for name in names}
    at_once = check_memory(config)
    pretrained = f", {_pinned(config.pretrained)}" if config.pretrained else ""
    with open_run(config, workdir) as run:
        pinned = cluster.from_leader(lambda: bookkeeping.read(run.path, "data.json")) or {}
        with run.timed("data"):
            clips = _SOURCES[config.data.source].load(config.data, pinned.get("fingerprint"))
        clips = looks.shown(clips, config.data)
        rows = retrieval.gallery_rows(clips, config)
        check_memory(config, gallery_frames=rows.size)
        gallery = Gallery(clips, rows)
        run.use_data(clips.fingerprint)
        with_next = range(config.seed, config.seeds.stop + 1)
        reference = Encoders(config.reference, with_next, config, clips, run, at_once)
        other = Encoders(config.objective, config.seeds, config, clips, run, at_once)
        if reference.record or other.record:
            run.use_own_code()
        run.note(*clips.notes, *(f"Skipped {name}: {reason}" for name, reason in clips.skipped))

        parts, likenesses = [], trend.Likenesses(gallery, clips, config)
        for seed in config.seeds:
            # The next seed's reference shows how far one objective agrees with itself, at best.
            a, twin, b = reference.of_seed(seed), reference.of_seed(seed + 1), other.of_seed(seed)
            models = [*a.values(), *b.values()]
            decoders = [model for model in models if objectives[model.keys["model"]].reconstructs]
            parts += [
                run.stage(f"alignment seed{seed}", _align, a, twin, b, gallery, config),
                run.stage(
                    f"retrieval seed{seed}", _retrieve, models, decoders, gallery, clips, config
                ),
                *({"training": model.history} for model in models),
            ]
            if other.objective.uses_dt and likenesses.are_measurable:
                parts.append(
                    run.stage(f"likeness seed{seed}{pretrained}", likenesses.measure, a, b)
                )
            if other.plateau:
                parts.append({"plateaus": pd.DataFrame(map(other.plateau.outcome, models))})
            if seed == config.seed:
                run.attach("examples.npz", retrieval.examples(models, decoders, gallery, config))
            gallery.forget()

        if reference.objective.uses_dt or other.objective.uses_dt:
            parts.append({"windows": trend.windows(clips, config.dts)})
        made = tables.concat(parts)
        for name, table in made.items():
            # The tables keep their columns even if neither objective uses Δt.
            missing = {} if "dt" in table or name == "reconstruction" else {"dt": np.nan}
            made[name] = table.assign(**missing, dt_unit=config.dt_unit)
        counts = {"train": (~clips.held_out).sum(), "held_out": clips.held_out.sum()}
        counts |= {"skipped": len(clips.skipped), "gallery": len(gallery.indices)}
        summary = _summarise(made, config)
        return run.finish(
            [made, trend.judge(made, config), summary],
            report.build,
            clips={name: int(n) for name, n in counts.items()},
        )


def _pinned(model: str) -> str:
    """An image model's name with its revision, so that no stored stage outlasts a change to it."""
    process.leave_room_for_torch()
    found = extraction.inspect_model(model)
    require("image" in found.modalities, f"pretrained={model} does not read images; name another.")
    return f"{model}#{found.revision[:12]}"


def check_memory(config: TemporalConfig, gallery_frames: int = 0) -> int:
    """Refuses a run that does not fit. Returns how many models should train side by side.

    It is called before the clips are loaded, and again once the gallery's size is known.
    """
    data, held = config.data, []
    is_mnist = data.source == "moving_mnist"
    from_digits = epath.Path(data.path).is_dir() if data.path else not data.download
    if is_mnist and from_digits and not gallery_frames:  # the clips will be generated in memory
        # A tenth more than the frames, for each clip's digits and their positions.
        frames = 1.1 * data.num_clips * moving_mnist.LENGTH * SIZE**2
        held = [Need(f"Generating data.num_clips={data.num_clips}", "lower it", frames)]
        clips = min(config.gallery_clips, round(data.num_clips * data.held_out_fraction))
        count = clips * min(config.gallery_frames, moving_mnist.LENGTH)
        # `gallery_rows` has the better message for a gallery that is too small to score.
        gallery_frames = count if count > max(config.analysis.k, 3) else 0
    shape = data.frame_size, data.frame_size, 1 if is_mnist else 3
    # The reference has one more seed, to be compared with itself.
    alike = (config.num_seeds + 1) * len(config.dts)
    return sizes.check(config, shape, alike, gallery_frames, held)


def _at(rows: pd.DataFrame, dt: float | None) -> pd.DataFrame:
    return rows.assign(dt=np.nan if dt is None else dt)


def _align(
    reference: ByWindow, twin: ByWindow, other: ByWindow, gallery: Gallery, config: TemporalConfig
) -> Tables:
    """The reference against the other encoder at each Δt, and against the controls."""
    a, twins, b = (
        {dt: gallery.encode(model) for dt, model in models.items()}
        for models in (reference, twin, other)
    )
    # An objective's encoders of one seed start from the same weights at every Δt.
    untrained_a, untrained_b = (
        gallery.encode(next(iter(models.values())), step=0) for models in (reference, other)
    )
    pixels = Side("pixels", "untrained", untrained_a.seed, {"input": gallery.pixels()})

    def represent(sides: dict, untrained: Side, dt: float | None) -> Representation:
        side = sides[dt if dt in sides else None]
        return Representation(side.model, side.layers, untrained.layers, seed=side.seed)

    pairs = {
        dt: (represent(a, untrained_a, dt), represent(b, untrained_b, dt))
        for dt in (b if None in a else a)
    }

    def controls(dt: float | None, metric: str, null: Null) -> pd.DataFrame:
        rows: list[dict[str, Any]] = []
        for control in (twins[dt], untrained_b, pixels):
            # An interval would factorise thousands of pixel columns again for every subsample.
            cheap = not find_metric(metric).costly_interval or control is not pixels
            found = alignment.calibrated(
                a[dt], control, metric, null, config, interval=cheap, gain=False
            )
            rows.append(found.row)
        return _at(pd.DataFrame(rows), dt)

    def calibrate(metric: str) -> pd.DataFrame:
        parts = []
        for name, null in gallery.nulls(metric).items():
            comparison = Comparison(
                metric,
                blocks=null.blocks,
                exclude=null.exclude,
                settings=config.analysis,
                seed=config.seed,
                null_name=null.name,
            )
            # Each has a row for the trained pair, then one for the untrained pair.
            found = {dt: comparison.headline(*pair) for dt, pair in pairs.items()}
            rows = [_at(each[:1], dt) for dt, each in found.items()]
            rows += [controls(dt, metric, null) for dt in a]
            rows.append(next(iter(found.values()))[1:])
            parts.append(pd.concat(rows).assign(gallery=name))
        return pd.concat(parts).assign(readout="latent")

    with reuse.layers_remembered(_REUSED_BYTES):
        calibration = pd.concat(alignment.by_metric(calibrate, config))
    diagnoses = [
        _at(alignment.diagnose(side, config, position), dt)
        for position, sides in enumerate((a, b))
        for dt, side in sides.items()
    ]
    return {
        "calibration": calibration,
        "alignment": alignment.raw_scores(calibration),
        "diagnostics": pd.concat(diagnoses),
    }


def _retrieve(
    models: list[Trained],
    decoders: list[Trained],
    gallery: Gallery,
    clips: Clips,
    config: TemporalConfig,
) -> Tables:
    """Each decoder's reconstruction error, and what each encoder's neighbours have in common."""
    made = {}
    if decoders:
        rng = np.random.default_rng(config.data.split_seed)
        mean_frame = batches.sampler(clips, 4096).frames(rng).mean(axis=0) / 255
        target = gallery.pixels().reshape(gallery.frames.shape)
        made["reconstruction"] = pd.DataFrame(
            {
                **model.keys,
                "mse": np.mean((retrieval.reconstruct(model, gallery.frames) - target) ** 2),
                "mean_frame_mse": np.mean((mean_frame - target) ** 2),
            }
            for model in decoders
        )
    if clips.digits is not None:
        made["neighbours"] = retrieval.likeness(models, gallery, clips, config)
    return made


def _summarise(made: Tables, config: TemporalConfig) -> Tables:
    def window(row: Any) -> str:
        return "" if np.isnan(getattr(row, "dt", np.nan)) else f", dt={row.dt:g}"

    rows = []
    for row in made.get("reconstruction", pd.DataFrame()).itertuples():
        rows.append((f"{row.model} held-out MSE{window(row)}", row.seed, row.mse))
        rows.append(("mean frame held-out MSE", row.seed, row.mean_frame_mse))
    scores = made["alignment"]
    trained = (scores["model_b"] == config.objective) & (scores["state_b"] == "trained")
    for row in scores[trained].itertuples():
        rows.append((f"{row.metric}, {row.gallery}{window(row)}", row.seed_a, row.score))
    summary = pd.DataFrame(rows, columns=["quantity", "seed", "value"])
    return {"summary": summary.drop_duplicates(["quantity", "seed"])}
