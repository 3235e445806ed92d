"""Every model's features on the survey's samples, preprocessed once and held while they fit."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prh_jax import metrics
from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Rows, Side
from prh_jax.backend import cluster, memory
from prh_jax.errors import UserError
from prh_jax.features import feature_files
from prh_jax.metrics.inputs import is_constant
from prh_jax.studies.runs import Run
from prh_jax.studies.survey.config import SurveyConfig
from prh_jax.studies.survey.inputs import Inputs
from prh_jax.studies.survey.sources import FeatureFile, Network
from prh_jax.studies.survey.store import Layers, Store, digest


class Entry(NamedTuple):
    """One model in one state. `digest` changes whenever its features on these samples do."""

    model: str
    state: str
    digest: str
    facts: dict[str, Any]  # its columns of `models.csv`
    load: Callable[[], Layers]


def _facts(widths: list[int] | tuple[int, ...], **others: Any) -> dict[str, Any]:
    return {"layers": len(widths), "width": max(widths), **others}


def _extracted(run: Run, store: Store, network: Network, state: str) -> Entry:
    found = cluster.from_leader(lambda: store.ensure(network, state))
    run.note(*(f"{network.name}: {note}" for note in found["notes"]))
    facts = {"modality": network.modality, "column": network.column}
    facts |= {"parameters": found["parameters"]}
    facts |= _facts(found["widths"], pooling=found["pooling"], features=found["file"])
    load = functools.partial(store.load, found["file"], found["rows"])
    return Entry(network.name, state, found["digest"], facts, load)


def _given(file: FeatureFile, state: str, rows: Rows) -> Entry:
    def load() -> Layers:
        layers = feature_files.read_features(file.path, file.batches).layers
        return {name: x[rows] for name, x in layers.items()}

    facts = {"modality": "features", "column": "", "parameters": np.nan}
    facts |= _facts(file.widths, pooling="", features=str(file.path))
    return Entry(file.name, state, digest([file.digest(), rows.tolist()]), facts, load)


def gather(run: Run, config: SurveyConfig, inputs: Inputs) -> dict[tuple[str, str], Entry]:
    """Extracts what the workdir lacks, one model at a time. The keys are (model, state)."""
    store, entries = Store(run, config, inputs.samples), []
    for model in inputs.models:
        if isinstance(model, FeatureFile):
            files = {"trained": model, "untrained": model.twin}
            entries += [
                _given(file, state, inputs.rows[str(file.path)])
                for state, file in files.items()
                if file
            ]
        else:
            states = ("trained", "untrained")[: 1 + config.untrained]
            entries += [_extracted(run, store, model, state) for state in states]
    return {(entry.model, entry.state): entry for entry in entries}


class Library:
    """Gives features after one kind of preprocessing. Nothing is read until it is asked for."""

    def __init__(self, kind: str, config: SurveyConfig, inputs: Inputs) -> None:
        self.kind, self._config, self._inputs = kind, config, inputs
        self._held: dict[tuple[str, str], tuple[Side, list[str]]] = {}
        self._room = memory.available().free / 4

    def _preprocessed(self, entry: Entry) -> Layers:
        layers, config = entry.load(), self._config
        constant = [name for name, x in layers.items() if is_constant(x)]
        if constant and entry.state == "trained":
            warnings.warn(
                f"{entry.model} has the same features for every sample at {', '.join(constant)}, "
                "which scores at chance or not at all.",
                RuntimeWarning,
                stacklevel=2,
            )
        if self.kind == "residualize":
            try:
                changed = metrics.residualize(
                    layers,
                    self._inputs.confounds,
                    folds=config.num_folds,
                    blocks=self._inputs.null.blocks,
                    seed=config.seed,
                )
            except ValueError as error:
                raise UserError(str(error)) from None
        else:
            changed = alignment.preprocessed(layers, self.kind, entry.model)
        # Scaled up, the rounding in a constant layer would follow the batches, on both sides.
        return changed | {name: layers[name][[0] * len(layers[name])] for name in constant}

    def side(self, entry: Entry) -> Side:
        key = entry.model, entry.state
        if key not in self._held:
            # Pairs go round the models in turn, so the latest is the one needed least soon.
            while self._held and self._bytes_held() > self._room:
                self._held.popitem()
            with warnings.catch_warnings(record=True, action="always") as caught:
                side = Side(*key, self._config.seed, self._preprocessed(entry))
            self._held[key] = side, [str(each.message) for each in caught]
        side, notes = self._held[key]
        for note in notes:  # each stage keeps its own notes, for a run that skips the others
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        return side

    def _bytes_held(self) -> int:
        return sum(x.nbytes for side, _ in self._held.values() for x in side.layers.values())
