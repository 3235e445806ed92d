"""The samples and the models, checked against each other before any work is done."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from prh_jax import array_bytes
from prh_jax.analysis.alignment import NULL_FIELDS, Null, Rows
from prh_jax.errors import require
from prh_jax.extraction import registry
from prh_jax.io import media, row_ids
from prh_jax.io.tables.delimited import MISSING
from prh_jax.io.tables.sample_table import Samples, read_samples
from prh_jax.metrics import intervals, permutations
from prh_jax.studies.model_features import sources
from prh_jax.studies.model_features.config import FeaturesConfig
from prh_jax.studies.model_features.sources import FeatureFile, Network, Reader, Source

_MOST_NAMED = 10
# Columns of these names hold classes, whose rows are different samples though their texts repeat.
_CLASS_COLUMNS = ("label", "class", "category")


class Inputs(NamedTuple):
    """What a survey or a trajectory works on.

    Attributes:
        samples: The samples that every model can use.
        rows: For each feature file's path, its row for each of those samples.
        left_out: The `id` of each other sample, and the `reason`.
    """

    samples: Samples
    models: list[Source]
    rows: dict[str, Rows]
    null: Null
    confounds: dict[str, np.ndarray]
    left_out: pd.DataFrame
    notes: list[str]

    def digest(self, confounds: bool) -> str:
        """A digest of the samples' ids and labels, and if asked of their confounds too."""
        null = self.null
        given = null.groups, null.blocks, null.exclude
        labels: list[Any] = [[] if x is None else x for x in given]
        labels += self.confounds.values() if confounds else []
        return array_bytes.digest(self.samples.ids, null.name, *labels)


def reads_classes(model: Source) -> bool:
    return isinstance(model, Reader) and model.column.lower() in _CLASS_COLUMNS


def _files(models: list[Source]) -> list[FeatureFile]:
    given = [model for model in models if isinstance(model, FeatureFile)]
    return [*given, *(twin for file in given for twin in file.twins)]


def _samples_of(files: list[FeatureFile]) -> Samples:
    """The samples of a survey with no table: the ids of the first file that has any, or 0, 1..."""
    ids = next((file.ids.tolist() for file in files if file.ids is not None), None)
    if ids is None:
        for file in files[1:]:
            row_ids.check_same_order(files[0].keys, file.keys)
    return Samples(tuple(map(str, ids or range(files[0].count))), {})


def _keys(samples: Samples, where: str) -> dict[str, np.ndarray]:
    """The columns that could name the samples, and their ids unless those are only row numbers."""
    columns = {
        f"{where}, column {name!r},": np.array([cell[0] if cell else "" for cell in column.cells])
        for name, column in samples.columns.items()
        if column.modality == "other" and row_ids.may_name_rows(name)
    }
    if not row_ids.counts_rows(list(samples.ids)):
        columns[f"{where}, in its ids,"] = np.array(samples.ids)
    return {described: x for described, x in columns.items() if row_ids.is_unique(x)}


def rows_in(file: FeatureFile, samples: Samples, where: str, advice: str) -> Rows:
    """The file's row for each sample, or -1 where it has none. `advice` ends an error message."""
    if file.ids is None:
        require(
            file.count == len(samples),
            f"{file.path} has {file.count:,} rows and no ids, and {where} has {len(samples):,} "
            "samples; save a row for each sample, in order, or an array `ids` such as "
            f"{samples.ids[0]!r}. {advice}".strip(),
        )
        row_ids.check_same_order(file.keys, _keys(samples, where))
        return np.arange(file.count)
    rows = row_ids.find(np.array(samples.ids), file.ids)
    require(
        (rows >= 0).any(),
        f"{file.path} shares no id with {where}: its first is {file.ids.item(0)!r}, and the first "
        f"sample's is {samples.ids[0]!r}. Give the same sample the same id in both.",
    )
    # A table with no ids has its row numbers for them, which a file's ids may match by chance.
    if all(map(str.isdecimal, samples.ids)) and not any(map(row_ids.is_id_name, samples.columns)):
        for described, values in _keys(samples, where).items():
            other = row_ids.find(values, file.ids)
            require(
                np.array_equal(other, rows) or (other >= 0).sum() < (rows >= 0).sum(),
                f"The ids of {file.path} may be row numbers or those of {described} which pair the "
                "rows differently; give the table a column named 'id'.",
            )
    return rows


def _require_twins_in_order(files: list[FeatureFile], rows: dict[str, Rows]) -> None:
    """A file with no ids may be in the samples' order, or in that of its model or twin."""
    for file in files:
        for twin in file.twins:
            bare, named = (file, twin) if file.ids is None else (twin, file)
            require(
                (file.ids is None) == (twin.ids is None)
                or np.array_equal(rows[str(file.path)], rows[str(twin.path)]),
                f"{bare.path} has no ids, and those of {named.path} are in another order than the "
                "samples; save `ids` in both.",
            )


def _label_columns(
    config: FeaturesConfig, samples: Samples, confounds: Sequence[str]
) -> dict[str, str]:
    """Maps each column of groups, blocks or confounds to the config field that names it."""
    named = {getattr(config, field): field for field in NULL_FIELDS}
    own = (name for name in confounds if name != "length" or name in samples.columns)
    named |= dict.fromkeys(own, "confounds")
    return {column: field for column, field in named.items() if column}


def _faults(
    samples: Samples, networks: list[Reader], labels: dict[str, str], rows: dict[str, Rows]
) -> dict[int, str]:
    """The reason to leave out each unusable sample, by its row."""
    faults: dict[int, str] = {}
    read = {network.column: network.modality for network in networks}
    for column, modality in (dict.fromkeys(labels, "label") | read).items():
        for row, cells in enumerate(samples.texts(column)):
            if not cells or (modality == "label" and cells[0] in MISSING):
                faults.setdefault(row, f"its {column} is empty")
            elif modality in media.KINDS:
                path = samples.columns[column].values[row]
                if reason := media.unreadable(path, modality):
                    faults.setdefault(row, f"{cells[0]}: {reason}")
    for path, places in rows.items():
        for row in np.flatnonzero(places[: len(samples)] < 0).tolist():
            faults.setdefault(row, f"{path} has no such id")
    return dict(sorted(faults.items()))


def _labels(samples: Samples, column: str) -> np.ndarray:
    return np.array([row_ids.normalise(cells[0]) for cells in samples.texts(column)])


def _null(samples: Samples, config: FeaturesConfig) -> Null:
    columns = {field: getattr(config, field) for field in NULL_FIELDS}
    given: dict[str, Any] = {
        field: permutations.codes(_labels(samples, column), field, len(samples))
        for field, column in columns.items()
        if column
    }
    return Null.checked(len(samples), given, filter(None, columns.values()), config.analysis)


def _confounds(
    samples: Samples, networks: list[Reader], confounds: Sequence[str]
) -> dict[str, np.ndarray]:
    """What "residualize" regresses out, by name: a number or a class for each sample."""
    found = {}
    for name in confounds:
        if name in samples.columns:
            labels = _labels(samples, name)
            numbers = pd.to_numeric(labels, errors="coerce")
            # A speaker numbered 0024 is a class, and not a quantity.
            is_code = any(len(x) > 1 and x[0] == "0" and x[1].isdigit() for x in labels)
            found[name] = numbers if np.isfinite(numbers).all() and not is_code else labels
            continue
        texts = [each.column for each in networks if each.modality == "text"]
        texts = texts or [key for key, x in samples.columns.items() if x.modality == "text"]
        require(texts, "confounds=length needs a table with texts; name other confounds.")
        for column in texts:
            lengths = [np.mean([*map(len, cells)] or 0) for cells in samples.texts(column)]
            found[f"the length of {column}"] = np.array(lengths)
    return found


def _left_out_note(left_out: pd.DataFrame, total: int) -> list[str]:
    named = [f"{row.id} ({row.reason})" for row in left_out.head(_MOST_NAMED).itertuples()]
    more = "; and the others in left_out.csv" if len(left_out) > _MOST_NAMED else ""
    start = f"Left {len(left_out):,} of {total:,} samples out of every model"
    return [f"{start}: {'; '.join(named)}{more}."] if named else []


def resolve(
    name: str, samples: Samples, config: FeaturesConfig, twins: bool = False, batches: bool = False
) -> Source:
    """Finds out what a name stands for, or says in one line why it cannot be used."""
    location, column = sources.split_column(name)
    is_jax = location in registry.MODELS or sources.is_stored_model(location)
    if not is_jax and sources.holds_features(Path(location)):
        require(not column, f"{location} holds features, and so reads no column; drop @{column}.")
        return sources.open_file(name, Path(location), twins, batches)
    require(not batches, f"batches names {name}, which is no feature file; leave it out.")
    if not is_jax:
        return sources.network(name, location, column, samples, config)
    from prh_jax.studies.model_features import jax_models  # Flax and Orbax take seconds to import

    return jax_models.resolve(name, location, column, samples, config)


def read_table(config: FeaturesConfig, names: Collection[str]) -> Samples:
    """The table's samples. With no table, models of games get some games, and others nothing."""
    if config.table:
        return read_samples(config.table, config.texts_per_sample, config.media, config.max_samples)
    if names and all(map(sources.is_stored_model, names)):
        from prh_jax.studies.model_features import jax_models

        return jax_models.games_for(next(iter(names)), config)
    return Samples((), {})


def check(
    config: FeaturesConfig, samples: Samples, models: list[Source], confounding: Sequence[str] = ()
) -> Inputs:
    """Keeps the samples that all the models can use. `confounding` names the confounds."""
    labels = _label_columns(config, samples, confounding)
    for column, field in labels.items():
        sources.require_column(column, samples, config.table, field)
    files, networks = _files(models), [model for model in models if isinstance(model, Reader)]
    if all(isinstance(model, Network) for model in networks):  # the others have to run first
        known = {name for model in networks for name in getattr(model, "layers", ())}
        for name in config.layers:
            require(name in known, f"layers names {name}, which none of the networks has.")
    samples = samples if samples.columns else _samples_of(files)
    where = config.table or "the other feature files"
    advice = " ".join(file.advice for file in files if file.advice)
    rows = {str(file.path): rows_in(file, samples, where, advice) for file in files}
    _require_twins_in_order(files, rows)

    samples = samples.take(range(min(config.max_samples or len(samples), len(samples))))
    faults = _faults(samples, networks, labels, rows)
    left_out = pd.DataFrame(
        [(samples.ids[row], reason) for row, reason in faults.items()], columns=["id", "reason"]
    )
    notes = [*samples.notes, *_left_out_note(left_out, len(samples))]
    kept = [row for row in range(len(samples)) if row not in faults]
    least = max(config.analysis.k + 2, intervals.FEWEST_UNITS)
    first = f" The first left out: {next(iter(faults.values()))}." if faults else ""
    if first.endswith("does not exist.") and not config.media:
        first += " If the files are in another folder, name it with --config.media."
    require(
        len(kept) >= least,
        f"Only {len(kept):,} of {len(samples):,} samples can be used, and "
        f"analysis.k={config.analysis.k} needs {least}.{first}",
    )
    samples, rows = samples.take(kept), {path: places[kept] for path, places in rows.items()}
    confounds = _confounds(samples, networks, confounding)
    notes += [note for file in files for note in file.notes]
    if confounds:
        kinds = (f"{k} (as classes)" if x.dtype.kind == "U" else k for k, x in confounds.items())
        notes.append(f"residualize takes out {' and '.join(kinds)}.")
    return Inputs(samples, models, rows, _null(samples, config), confounds, left_out, notes)
