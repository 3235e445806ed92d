"""Registered networks, and the models of our own workdirs, as models that read a table."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import PyTree
from PIL import Image

from prh_jax.errors import require
from prh_jax.extraction import Extracted, jax_networks, registry
from prh_jax.extraction.jax_pipeline import Extractor
from prh_jax.io import media
from prh_jax.io.tables.sample_table import Column, Samples
from prh_jax.studies import stored_models
from prh_jax.studies.game_rules.world import World, names_of_moves
from prh_jax.studies.model_features import sources
from prh_jax.studies.model_features.config import FeaturesConfig
from prh_jax.studies.model_features.sources import JaxModel
from prh_jax.studies.stored_models import TrainedModel

_GAMES = 2000


def extractor_of(location: str, config: FeaturesConfig) -> Extractor:
    """A registered model's. A pooling that was registered comes before the config's."""
    entry = registry.MODELS[location]
    options = dataclasses.replace(
        entry.options,
        pooling=entry.options.pooling or config.pooling(str(entry.options.modality)),
        batch_size=config.batch_size or None,
        frames=config.frames,
    )
    return Extractor(jax_networks.network(entry.model, entry.variables, entry.build), options)


def column_of(
    name: str, location: str, asked: str, samples: Samples, table: str
) -> tuple[str, str]:
    """The column that a registered model reads, and its modality."""
    reads = [str(registry.MODELS[location].options.modality)]
    return sources.choose_column(name, asked, reads, samples, table)


def with_weights(
    name: str, column: str, modality: str, extractor: Extractor, weights: Callable[[], PyTree]
) -> JaxModel:
    def extract(inputs: list[Any], seed: int | None) -> Extracted:
        if seed is None:
            return extractor.run(weights(), inputs, name)
        return extractor.run_untrained(seed, inputs)

    has_twins = not isinstance(extractor.network, jax_networks.Function)
    return JaxModel(name, column, modality, extract, math.inf if has_twins else 0)


def _stored(location: str, step: int | None = None) -> TrainedModel:
    """The model at `step`, or else at the step after a #, or else at its latest."""
    folder, named = re.fullmatch(r"(.*?)(?:#(\d+))?", location, re.DOTALL).groups()  # type: ignore[union-attr]
    step = int(named) if step is None and named else step
    return stored_models.load(epath.Path(folder).resolve(), step)


def _as_frame(path: Any, shape: tuple[int, ...]) -> np.ndarray:
    image = media.read_image(path).convert("L" if shape[-1] == 1 else "RGB")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BOX)).reshape(shape)


def _of_stored(
    name: str, location: str, column: str, samples: Samples, config: FeaturesConfig
) -> JaxModel:
    """Its one twin is its own step 0."""
    trained = _stored(location)
    reads = "text" if trained.encoding else "image"
    column, modality = sources.choose_column(name, column, [reads], samples, config.table)
    readout = config.pooling("text") or "mean"

    def extract(inputs: list[Any], seed: int | None) -> Extracted:
        model = trained if seed is None else _stored(location, 0)
        given: Any = inputs
        if model.encoding is None:
            given = [_as_frame(x, model.frame_shape) for x in inputs]
        elif not config.table:  # `games_for` does not know a world's own notation
            given = World.parse(model.encoding.world, inputs)
        size = sum(x.size for x in jax.tree.leaves(model.params["params"]))
        return Extracted(model.activations(given, readout), size, readout * bool(model.encoding))

    return JaxModel(name, column, modality, extract, most_twins=1)


def resolve(
    name: str, location: str, column: str, samples: Samples, config: FeaturesConfig
) -> JaxModel:
    if location not in registry.MODELS:
        return _of_stored(name, location, column, samples, config)
    column, modality = column_of(name, location, column, samples, config.table)
    extractor = extractor_of(location, config)
    return with_weights(name, column, modality, extractor, extractor.network.weights)


def games_for(location: str, config: FeaturesConfig) -> Samples:
    """Distinct random games of a stored model's world, as a table with the column `game`."""
    encoding = _stored(location).encoding
    require(encoding, f"{location} needs frames to read; pass --config.table=FILE.")
    assert encoding is not None
    world, moves = encoding.world, names_of_moves(encoding.world)
    drawn = world.sample(config.max_samples or _GAMES, np.random.default_rng(0))
    games = tuple(dict.fromkeys(" ".join(moves[x] for x in game if x >= 0) for game in drawn))
    cells = tuple((game,) for game in games)
    note = (
        f"With no table, the samples are {len(games):,} random games of {world.name}. The models "
        "may have been trained on some of them."
    )
    return Samples(games, {"game": Column("text", cells, cells)}, (note,))
