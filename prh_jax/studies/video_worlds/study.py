"""Does alignment fall or rise with Δt, and what in a world decides which?"""

import dataclasses
import io
import itertools

import numpy as np
import pandas as pd
from etils import epath

from prh_jax import array_bytes
from prh_jax.analysis import alignment
from prh_jax.analysis.limits import Need
from prh_jax.studies import fitting
from prh_jax.studies.result import Result
from prh_jax.studies.runs import Run, open_run
from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_models import registry, sizes
from prh_jax.studies.video_models.gallery import Gallery
from prh_jax.studies.video_models.plateau import Plateau
from prh_jax.studies.video_models.tasks import task_of
from prh_jax.studies.video_worlds import filming, measures, report
from prh_jax.studies.video_worlds.config import VideoWorldsConfig
from prh_jax.studies.video_worlds.filming import Film
from prh_jax.studies.video_worlds.scenes import LENGTH, SCENES
from prh_jax.training.loop import Trained
from prh_jax.workdir import tables
from prh_jax.workdir.tables import Tables

_HELD_OUT_FRAMES = 1024


def run(config: VideoWorldsConfig, workdir: epath.PathLike) -> Result:
    """Trains an autoencoder, and a contrastive encoder for each Δt, in each world and seed."""
    at_once = check_memory(config)  # these first, so that a refused run leaves no workdir behind
    images, classes = filming.read_digits(config.data)
    with open_run(config, workdir) as run:
        run.use_data(array_bytes.digest(images, classes))
        origin = "MNIST digits" if config.data.path else "of scikit-learn's digits, as stand-ins"
        run.note(f"The clips were generated from {len(images):,} {origin}.")
        parts, examples = [], {}
        for world in config.worlds:
            with run.timed(f"data {world}"):
                film = filming.shoot(SCENES[world], images, classes, config.data)
            examples[world] = film.clips.frames[np.arange(LENGTH)]
            parts += _study(run, config, world, film, at_once)
            del film  # before the next world's frames are made

        made = tables.concat(parts)
        made["alignment"] = alignment.raw_scores(made["calibration"])
        made["slopes"] = measures.slopes(made["calibration"])
        made["trends"] = measures.judge(made["slopes"])
        file = io.BytesIO()
        np.savez_compressed(file, allow_pickle=False, **examples)
        run.attach("examples.npz", file.getvalue())
        return run.finish([made, _summarise(made["slopes"])], report.build)


def check_memory(config: VideoWorldsConfig) -> int:
    """Refuses a run that does not fit. Returns how many models should train side by side."""
    side, count = config.data.frame_size, config.data.num_clips
    # One world's clips are held at a time. Its backgrounds are a fourth channel while it is made.
    held = Need(f"Generating data.num_clips={count}", "lower it", count * LENGTH * 4 * side**2)
    alike = config.num_seeds * len(config.dts)
    return sizes.check(config, (side, side, 3), alike, config.gallery_clips * LENGTH, [held])


def _study(
    run: Run, config: VideoWorldsConfig, world: str, film: Film, at_once: int
) -> list[Tables]:
    plateau = Plateau(film.clips, config, config.plateau, config.equal_steps)

    def train(name: str, windows: list[int | None]) -> list[Trained]:
        objective = registry.from_config(name, dataclasses.asdict(config))
        keys = (
            {"model": name, "world": world, "dt": dt, "seed": seed}
            for seed, dt in itertools.product(config.seeds, windows)
        )
        tasks = [task_of(each, objective, film.clips, config, _HELD_OUT_FRAMES) for each in keys]
        return fitting.fit(run, tasks, config.train, at_once, plateau.checks, plateau.done)

    models = [*train("autoencoder", [None]), *train("contrastive", list(config.dts))]
    rows = batches.gallery(film.clips, config.gallery_clips, LENGTH, config.data.split_seed)
    gallery = Gallery(film.clips, rows)
    parts = [{"plateaus": pd.DataFrame(map(plateau.outcome, models))}]
    parts += [{"training": model.history} for model in models]
    for seed in config.seeds:
        own, name = [x for x in models if x.keys["seed"] == seed], f"{world} seed{seed}"
        parts += [
            run.stage(f"alignment {name}", measures.align, own[0], own[1:], gallery, config),
            run.stage(f"probes {name}", measures.probe, own, film, config),
        ]
        gallery.forget()
    return parts


def _summarise(slopes: pd.DataFrame) -> Tables:
    rows = [
        (f"{x.world}: slope of {x.metric}, {x.gallery}", x.seed, x.slope)
        for x in slopes[slopes["stop"] == "plateau"].itertuples()
    ]
    return {"summary": pd.DataFrame(rows, columns=["quantity", "seed", "value"])}
