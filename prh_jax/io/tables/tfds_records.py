"""The records of a split of a TensorFlow Datasets data set, read without TensorFlow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from prh_jax.errors import UserError, require
from prh_jax.io.arrays.stored_arrays import explaining_damage
from prh_jax.io.tables import records
from prh_jax.io.tables.records import Record

PREFIX = "tfds://"


def _plain(value: Any, feature: Any) -> Any:
    """A feature's value as texts, numbers and embedded files; None for what no model reads."""
    kinds = tfds.features
    if isinstance(feature, kinds.Image):
        return value if isinstance(value, bytes) else None
    if isinstance(feature, kinds.Audio):
        return records.sound(value, feature.sample_rate) if feature.sample_rate else None
    if isinstance(feature, kinds.Video):
        return None
    if isinstance(feature, kinds.Sequence):
        return _plain(value, feature.feature)
    if isinstance(feature, kinds.FeaturesDict):
        return {name: _plain(inner, feature[name]) for name, inner in value.items()}
    if np.ndim(value):
        return [_plain(item, feature) for item in value] if feature.shape == () else None
    if isinstance(feature, kinds.ClassLabel):
        return feature.int2str(int(value)) if value >= 0 else None
    return value.decode() if isinstance(value, bytes) else value


def _builder(name: str, where: str) -> Any:
    """The data set, which is downloaded and prepared if TFDS_DATA_DIR does not have it."""
    try:
        builder = tfds.builder(name)
        if not builder.is_prepared():
            builder.download_and_prepare(file_format="array_record")
    except tfds.core.registered.DatasetNotFoundError:
        raise UserError(
            f"{where} is neither a data set that TFDS knows nor a whole one in TFDS_DATA_DIR; "
            "check its name."
        ) from None
    except Exception as error:  # each data set has its own downloads, parsers and dependencies
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UserError(
            f"{where} cannot be prepared ({cause}); run `tfds build {name} "
            "--file_format=array_record`, which may need TensorFlow."
        ) from error
    return builder


def read(where: str) -> Iterator[Record]:
    name, _, split = where.removeprefix(PREFIX).rpartition("/")
    require(name and split, f"{where} names no split; write it as tfds://mnist/test.")
    builder = _builder(name, where)
    info = builder.info
    require(
        split.partition("[")[0] in {*info.splits, "all"},
        f"{name} has no split {split!r}; choose one of {', '.join(info.splits)}.",
    )
    require(
        info.available_file_formats() & tfds.core.FileFormat.with_random_access(),
        f"{where} is stored as TFRecords, which need TensorFlow; run `tfds convert_format "
        f"--dataset_version_dir={builder.data_dir} --out_file_format=array_record`.",
    )
    images = [x for x, kind in info.features.items() if isinstance(kind, tfds.features.Image)]
    with explaining_damage(where):
        # Photos stay as they were saved, so that they are decoded as any other table's are.
        undecoded = {column: tfds.decode.SkipDecoding() for column in images}
        for example in builder.as_data_source(split, decoders=undecoded):
            yield _plain(example, info.features)
