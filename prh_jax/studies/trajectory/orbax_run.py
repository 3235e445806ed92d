"""A user's Orbax steps, read by the module that their config file registers."""

import functools
from pathlib import Path

from jaxtyping import PyTree

from prh_jax.errors import require
from prh_jax.extraction import orbax_steps, registry
from prh_jax.io.tables.sample_table import Samples
from prh_jax.studies.model_features import jax_models, store
from prh_jax.studies.model_features.sources import JaxModel
from prh_jax.studies.trajectory.config import TrajectoryConfig


class OrbaxRun:
    """All the steps share one compiled program."""

    def __init__(self, name: str, column: str, samples: Samples, config: TrajectoryConfig) -> None:
        cause = f"{config.model} is not registered" if config.model else "model is not set"
        require(
            config.model in registry.MODELS,
            f"Orbax steps hold no code, and {cause}; in a config file, call "
            "prh_jax.register_model(NAME, module, ...) and set model=NAME.",
        )
        self._entry = registry.MODELS[config.model]
        self._extractor = jax_models.extractor_of(config.model, config)
        self._reads = name, *jax_models.column_of(name, config.model, column, samples, config.table)
        self._collections: dict[str, PyTree] = {}

    def fingerprint(self, samples: Samples) -> str:
        """Call it first, with the usable samples: they show what weights a step must hold."""
        network, items = self._extractor.network, store.items(samples, self.at(Path()))
        self._collections = network.collections(self._extractor.example(items))
        program = self._extractor.fingerprint(network.assemble(self._collections), items)
        return program + self._entry.subtree

    def _weights(self, folder: Path) -> PyTree:
        restored = orbax_steps.restore(folder, self._collections, self._entry.subtree)
        return self._extractor.network.assemble(restored)

    def at(self, folder: Path) -> JaxModel:
        weights = functools.partial(self._weights, folder)
        return jax_models.with_weights(*self._reads, self._extractor, weights)
