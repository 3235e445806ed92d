"""Loads and preprocesses a model's features, and keeps them in memory for its next pair."""

import dataclasses
import warnings

from prh_jax import metrics
from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Side
from prh_jax.backend import memory
from prh_jax.errors import UserError
from prh_jax.metrics.inputs import is_constant
from prh_jax.studies.model_features.features import Features
from prh_jax.studies.model_features.inputs import Inputs
from prh_jax.studies.model_features.sources import Layers
from prh_jax.studies.survey.config import SurveyConfig


def _preprocessed(features: Features, kind: str, config: SurveyConfig, inputs: Inputs) -> Layers:
    layers = features.load()
    constant = [name for name, x in layers.items() if is_constant(x)]
    if constant and features.state != "untrained":
        warnings.warn(
            f"{features.model} has the same features for every sample at {', '.join(constant)}, "
            "which scores at chance or not at all.",
            RuntimeWarning,
            stacklevel=2,
        )
    if kind == "residualize":
        folds, blocks = config.num_folds, inputs.null.blocks
        try:
            changed = metrics.residualize(
                layers, inputs.confounds, folds=folds, blocks=blocks, seed=config.seed
            )
        except ValueError as error:
            raise UserError(str(error)) from None
    elif kind == "platonic" and features.facts.baseline:
        changed = layers  # clamping outliers suits a network's units, but erases sparse word counts
    else:
        changed = alignment.preprocessed(layers, kind, features.model)
    # Constant layers are made exactly so. Preprocessing would magnify their rounding errors, which
    # follow the extraction's batches in both models and so would look like alignment.
    return changed | {name: layers[name][[0] * len(layers[name])] for name in constant}


class Cache:
    """Features after one `kind` of preprocessing, in up to a quarter of the free memory."""

    def __init__(self, kind: str, config: SurveyConfig, inputs: Inputs) -> None:
        self._kind, self._config, self._inputs = kind, config, inputs
        self._held: dict[tuple[str, str], tuple[Side, list[str]]] = {}
        self._room = memory.available().free / 4

    def side(self, features: Features) -> Side:
        key = features.model, features.digest
        if key not in self._held:
            # Pairs cycle through the models, so the latest one loaded is needed least soon.
            while self._held and self._bytes_held() > self._room:
                self._held.popitem()
            with warnings.catch_warnings(record=True, action="always") as caught:
                layers = _preprocessed(features, self._kind, self._config, self._inputs)
            side = Side(features.model, features.state, self._config.seed, layers)
            self._held[key] = side, [str(each.message) for each in caught]
        side, notes = self._held[key]
        # Every stage stores its own notes, since a rerun may reuse it without the others.
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        return dataclasses.replace(side, state=features.state)

    def _bytes_held(self) -> int:
        return sum(x.nbytes for side, _ in self._held.values() for x in side.layers.values())
