"""One interface to the features of networks, feature files and baselines, loaded on demand."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from prh_jax import array_bytes
from prh_jax.analysis.alignment import Rows
from prh_jax.backend import cluster
from prh_jax.io.features import feature_files
from prh_jax.studies.model_features import store
from prh_jax.studies.model_features.baselines import Baseline
from prh_jax.studies.model_features.config import FeaturesConfig
from prh_jax.studies.model_features.inputs import Inputs
from prh_jax.studies.model_features.sources import (
    Facts,
    FeatureFile,
    JaxModel,
    Layers,
    Network,
    Source,
    without_twin_number,
)
from prh_jax.studies.runs import Run
from prh_jax.workdir import provenance


class Features(NamedTuple):
    """One model's layers on the samples, trained or untrained.

    Attributes:
        digest: Changes whenever the layers do, so stored scores can be reused without a `load`.
    """

    model: str
    state: str
    digest: str
    load: Callable[[], Layers]
    facts: Facts


class Model(NamedTuple):
    trained: Features
    twins: list[Features]


def _facts(modality: str, column: str, widths: Sequence[int], size: float = math.nan) -> Facts:
    return Facts(modality, column, parameters=size, layers=len(widths), width=max(widths))


def _of_network(stored: store.Store, digest_inputs: Callable[[str, str], list[str]]) -> Features:
    network, run, file = stored.network, stored.run, f"{stored.stem}.npz"
    record = store.Record(
        *cluster.from_leader(lambda: stored.update(digest_inputs(network.column, network.modality)))
    )
    run.note(*(f"{network.name}: {note}" for note in record.notes))
    row_of = {name: row for row, name in enumerate(record.ids)}
    rows = [row_of[name] for name in stored.samples.ids]
    facts = _facts(network.modality, network.column, record.widths, record.parameters)
    facts = facts._replace(pooling=record.pooling, features=file, revision=network.revision)
    load = functools.partial(store.load, run.path / file, rows)
    return Features(
        network.name, stored.state, array_bytes.digest(record.sha256, rows), load, facts
    )


def of_file(file: FeatureFile, state: str, rows: Rows) -> Features:
    def load() -> Layers:
        layers = feature_files.read_features(file.path, file.batches).layers
        return {without_twin_number(name): x[rows] for name, x in layers.items()}

    facts = _facts("features", "", file.widths)._replace(features=str(file.path))
    return Features(file.name, state, array_bytes.digest(file.digest(), rows), load, facts)


def _of_jax_model(
    run: Run, config: FeaturesConfig, inputs: Inputs, model: JaxModel, twin: int
) -> Features:
    """Extracted on every run, as the user's code may have changed. Equal features reuse scores."""
    with run.timed(store.timing_name(model.name, twin)):
        seed = store.twin_seed(config, model.name, twin)
        layers, size, pooling, notes = store.extract(config, inputs.samples, model, seed)
    run.note(*(f"{model.name}: {note}" for note in notes))
    widths = [x.shape[1] for x in layers.values()]
    facts = _facts(model.modality, model.column, widths, size or math.nan)._replace(pooling=pooling)
    digest = array_bytes.digest(*layers, *layers.values())
    return Features(model.name, "untrained" if twin else "trained", digest, layers.copy, facts)


def _of_baseline(baseline: Baseline) -> Features:
    facts = _facts(baseline.modality, baseline.column, baseline.widths)._replace(baseline=True)
    layers = baseline.layers
    return Features(
        baseline.name, "trained", array_bytes.digest(*layers.values()), layers.copy, facts
    )


def gather(
    run: Run,
    config: FeaturesConfig,
    inputs: Inputs,
    given: Sequence[Source],
    baselines: list[Baseline],
    twins: int = 0,
) -> dict[str, Model]:
    """Every model by name, the baselines last. What the workdir lacks is extracted now."""
    # This reads every file, so the models of one column share the result.
    digest_inputs = functools.cache(functools.partial(store.digest_inputs, inputs.samples))
    models = {}
    for source in given:
        if isinstance(source, FeatureFile):
            files = [(source, "trained"), *((twin, "untrained") for twin in source.twins)]
            found = [of_file(file, state, inputs.rows[str(file.path)]) for file, state in files]
        elif isinstance(source, JaxModel):
            count = int(min(twins, source.most_twins))
            found = [_of_jax_model(run, config, inputs, source, x) for x in range(1 + count)]
        else:
            stores = (store.Store(run, config, inputs.samples, source, x) for x in range(1 + twins))
            found = [_of_network(stored, digest_inputs) for stored in stores]
        models[source.name] = Model(found[0], found[1:])
    if any(isinstance(model, Network) for model in inputs.models):
        run.versions |= provenance.extraction_versions()
    return models | {each.name: Model(_of_baseline(each), []) for each in baselines}
