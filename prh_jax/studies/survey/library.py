"""Every model's features on the survey's samples, preprocessed once and held while they fit."""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prh_jax import metrics
from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Null, Rows, Side
from prh_jax.backend import cluster, memory
from prh_jax.errors import UserError
from prh_jax.io.features import feature_files
from prh_jax.metrics.inputs import is_constant
from prh_jax.studies.runs import Run
from prh_jax.studies.survey import baselines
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


class Model(NamedTuple):
    trained: Entry
    twins: list[Entry]


def _facts(widths: list[int] | tuple[int, ...], **others: Any) -> dict[str, Any]:
    own = {"pooling": "", "features": "", "revision": "", "baseline": False}
    return {"layers": len(widths), "width": max(widths)} | own | others


def _extracted(run: Run, store: Store, network: Network, twin: int) -> Entry:
    found = cluster.from_leader(lambda: store.ensure(network, twin))
    run.note(*(f"{network.name}: {note}" for note in found["notes"]))
    facts = {"modality": network.modality, "column": network.column}
    facts |= {"parameters": found["parameters"]}
    facts |= _facts(found["widths"], pooling=found["pooling"], features=found["file"])
    facts["revision"] = network.revision
    load = functools.partial(store.load, found["file"], found["rows"])
    return Entry(network.name, "untrained" if twin else "trained", found["digest"], facts, load)


def _given(file: FeatureFile, state: str, rows: Rows) -> Entry:
    def load() -> Layers:
        layers = feature_files.read_features(file.path, file.batches).layers
        return {name: x[rows] for name, x in layers.items()}

    facts = {"modality": "features", "column": "", "parameters": np.nan}
    facts |= _facts(file.widths, features=str(file.path))
    return Entry(file.name, state, digest([file.digest(), rows.tolist()]), facts, load)


def _of_baseline(baseline: baselines.Baseline) -> Entry:
    facts = {"modality": baseline.modality, "column": baseline.column, "parameters": np.nan}
    facts |= _facts([x.shape[1] for x in baseline.layers.values()], baseline=True)
    contents = [hashlib.sha256(x.tobytes()).hexdigest() for x in baseline.layers.values()]
    return Entry(baseline.name, "trained", digest(contents), facts, baseline.layers.copy)


def gather(
    run: Run, config: SurveyConfig, inputs: Inputs, plain: list[baselines.Baseline]
) -> dict[str, Model]:
    """Extracts what the workdir lacks, one model at a time. The baselines come last."""
    store, models = Store(run, config, inputs.samples), {}
    for source in inputs.models:
        if isinstance(source, FeatureFile):
            files = [(source, "trained"), *((twin, "untrained") for twin in source.twins)]
            entries = [_given(file, state, inputs.rows[str(file.path)]) for file, state in files]
        else:
            count = 1 + config.twins * config.untrained
            entries = [_extracted(run, store, source, twin) for twin in range(count)]
        models[source.name] = Model(entries[0], entries[1:])
    return models | {each.name: Model(_of_baseline(each), []) for each in plain}


class Library:
    """Gives features after one kind of preprocessing. Nothing is read until it is asked for."""

    def __init__(self, kind: str, config: SurveyConfig, inputs: Inputs, null: Null) -> None:
        self.kind, self._config, self._inputs, self._null = kind, config, inputs, null
        self._held: dict[tuple[str, str], tuple[Side, list[str]]] = {}
        self._room = memory.available().free / 4

    def _preprocessed(self, entry: Entry) -> Layers:
        layers, config = entry.load(), self._config
        constant = [name for name, x in layers.items() if is_constant(x)]
        if constant and entry.state != "untrained":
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
                    blocks=self._null.blocks,
                    seed=config.seed,
                )
            except ValueError as error:
                raise UserError(str(error)) from None
        elif self.kind == "platonic" and entry.facts["baseline"]:
            changed = layers  # it clamps a network's outlying units, and would erase sparse counts
        else:
            changed = alignment.preprocessed(layers, self.kind, entry.model)
        # Scaled up, the rounding in a constant layer would follow the batches, on both sides.
        return changed | {name: layers[name][[0] * len(layers[name])] for name in constant}

    def side(self, entry: Entry) -> Side:
        key = entry.model, entry.digest
        if key not in self._held:
            # Pairs go round the models in turn, so the latest is the one needed least soon.
            while self._held and self._bytes_held() > self._room:
                self._held.popitem()
            with warnings.catch_warnings(record=True, action="always") as caught:
                side = Side(entry.model, entry.state, self._config.seed, self._preprocessed(entry))
            self._held[key] = side, [str(each.message) for each in caught]
        side, notes = self._held[key]
        for note in notes:  # each stage keeps its own notes, for a run that skips the others
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        return dataclasses.replace(side, state=entry.state)

    def _bytes_held(self) -> int:
        return sum(x.nbytes for side, _ in self._held.values() for x in side.layers.values())
