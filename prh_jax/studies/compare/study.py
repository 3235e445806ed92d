"""The `compare` study: alignment, probes and linear maps for two of the user's feature files."""

import warnings

import numpy as np
import pandas as pd
from etils import epath

from prh_jax.analysis import alignment, gallery, mapping, probing
from prh_jax.analysis.alignment import Null, Rows, Side
from prh_jax.analysis.explanation import tables as explained
from prh_jax.io.labels.row_labels import RowLabels
from prh_jax.metrics import reuse
from prh_jax.studies.compare import inputs, report
from prh_jax.studies.compare.config import CompareConfig
from prh_jax.studies.result import Result
from prh_jax.studies.runs import open_run
from prh_jax.workdir.tables import Tables


def run(config: CompareConfig, workdir: epath.PathLike) -> Result:
    with open_run(config, workdir) as run, reuse.neighbours_remembered():
        with run.timed("read"):
            a, b, labels, null, notes, fingerprint, ids, columns = inputs.read(config)
        run.use_data(fingerprint)
        run.note(*notes)

        parts = [run.stage(x, _align, a, b, x, null, config, metrics=[x]) for x in config.metrics]
        best = parts[0]["calibration"].iloc[0]
        layers, first = (a.layers[best.point_a], b.layers[best.point_b]), config.metrics[:1]
        parts.append(run.stage("gallery sizes", _gallery, *layers, null, config, metrics=first))
        parts.append(run.stage("diagnostics", _diagnose, [a, b], config, metrics=()))
        if config.explain and best.p_value <= config.analysis.alpha:
            pair = a.only(best.point_a), b.only(best.point_b)
            given = *pair, null, config, columns, ids
            parts.append(run.stage("explanation", explained.of_pair, *given, metrics=first))
        if labels is not None:
            parts.append(run.stage("probes", _probe, [a, b], labels, null, config, metrics=()))
        if config.map_kinds:
            parts.append(run.stage("maps", _map, a, b, null, config, metrics=()))
        return run.finish(parts, report.build)


def _align(a: Side, b: Side, metric: str, null: Null, config: CompareConfig) -> Tables:
    """Scores every pair of layers, and tests the best one against the best of each permutation."""
    found = alignment.calibrated(a, b, metric, null, config, gain=False)
    made, result = alignment.as_tables(a, b, found, config), found.scored.calibration
    headline = {f"{metric}, best pair": result.score, f"{metric}, calibrated": result.calibrated}
    return {
        "alignment": made["alignment"].assign(readout="given"),
        "calibration": made["calibration"].assign(readout="given"),
        "null": made["null"],
        "summary": pd.DataFrame(
            {"quantity": list(headline), "seed": config.seed, "value": list(headline.values())}
        ),
    }


def _gallery(a: np.ndarray, b: np.ndarray, null: Null, config: CompareConfig) -> Tables:
    return {"gallery_sizes": gallery.by_size(a, b, null, config)}


def _diagnose(sides: list[Side], config: CompareConfig) -> Tables:
    tables = [alignment.diagnose(side, config, position) for position, side in enumerate(sides)]
    return {"diagnostics": pd.concat(tables)}


def _held_out_together(null: Null, folds: int, fitted: str) -> Rows | None:
    """Labels whose rows must share a fold, or a probe could score by recognising the subject."""
    if null.groups is None:
        return null.blocks
    count = len(np.unique(null.groups))
    if count >= folds:
        return null.groups
    warnings.warn(
        f"There are only {count} groups for num_folds={folds}, so the {fitted} train and test on "
        "the same groups and may score by telling them apart. "
        f"Set num_folds={max(count, 2)} to hold out whole groups.",
        RuntimeWarning,
        stacklevel=2,
    )
    return null.blocks


def _probe(sides: list[Side], labels: RowLabels, null: Null, config: CompareConfig) -> Tables:
    held_out = _held_out_together(null, config.num_folds, "probes")
    folds, parts = config.num_folds, []
    if labels.names:
        parts += [probing.probe_points(side, labels.codes, held_out, folds, 1.0) for side in sides]
    if labels.quantities:
        values = np.stack([column.values for column in labels.quantities], axis=1)
        for side in sides:
            part = probing.probe_quantities(side, values, held_out, folds)
            part["cell"] += len(labels.names)
            parts.append(part.assign(accuracy=np.nan, majority=np.nan))
    table = pd.concat(parts)
    names = np.array([*labels.names, *(column.name for column in labels.quantities)])
    return {"probes": table.assign(readout="given", target=names[table["cell"] - 1])}


def _map(a: Side, b: Side, null: Null, config: CompareConfig) -> Tables:
    held_out = _held_out_together(null, config.num_folds, "maps")
    table = mapping.evaluate(
        a, b, config.map_kinds, groups=held_out, folds=config.num_folds, seed=config.seed
    )
    name = table["kind"] + " map " + table["direction"].str.replace("_", " ")
    summary = [
        pd.DataFrame({"quantity": name + f", {title}", "seed": config.seed, "value": table[column]})
        for column, title in (("r2", "R2"), ("recall_1", "recall at 1"))
    ]
    return {"maps": table.assign(readout="given"), "summary": pd.concat(summary)}
