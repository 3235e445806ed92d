"""Writes pairs of a photo and its captions in each format that a table may have."""

import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def _rows(samples):
    return [{"image": path.name, "caption": x} for path, texts in samples.items() for x in texts]


def _saved(path, text):
    path.write_text(text, "utf-8")
    return path


def csv(samples, folder):
    return _saved(folder / "t.csv", pd.DataFrame(_rows(samples)).to_csv(index=False))


def compressed(suffix):
    def write(samples, folder):
        pd.DataFrame(_rows(samples)).to_csv(folder / f"t.csv{suffix}", index=False)
        return folder / f"t.csv{suffix}"

    return write


def jsonl(samples, folder):
    return _saved(folder / "t.jsonl", "".join(json.dumps(row) + "\n" for row in _rows(samples)))


def jsonl_gz(samples, folder):
    (folder / "t.jsonl.gz").write_bytes(gzip.compress(jsonl(samples, folder).read_bytes()))
    return folder / "t.jsonl.gz"


def json_list(samples, folder):
    return _saved(folder / "t.json", json.dumps(_rows(samples), indent=1))


def coco(samples, folder):
    images = [{"id": 7 * i, "file_name": path.name} for i, path in enumerate(samples)]
    notes = [(j, 7 * i, x) for i, texts in enumerate(samples.values()) for j, x in enumerate(texts)]
    annotations = [{"image_id": i, "caption": x} for _, i, x in sorted(notes)]
    return _saved(folder / "coco.json", json.dumps({"images": images, "annotations": annotations}))


def karpathy(samples, folder):
    images = [
        {"filename": path.name, "split": "test", "sentences": [{"raw": x} for x in texts]}
        for path, texts in samples.items()
    ]
    return _saved(folder / "karpathy.json", json.dumps({"images": images, "dataset": "mine"}))


def parquet(samples, folder, name="t.parquet"):
    rows = [
        {"image": {"bytes": path.read_bytes(), "path": path.name}, "caption": list(texts)}
        for path, texts in samples.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / name)
    return folder / name


def shards(samples, folder):
    items = list(samples.items())
    (folder / "data").mkdir()
    for i, part in enumerate((items[:2], items[2:])):
        parquet(dict(part), folder / "data", f"train-{i:05}-of-00002.parquet")
    return folder / "data"


def tfds(samples, folder):
    """A prepared data set. TFDS_DATA_DIR must name `folder / "tfds"`."""
    import tensorflow_datasets as tfds

    class Offline(tfds.core.DatasetInfo):
        def initialize_from_bucket(self):
            pass

    with tfds.core.registered.skip_registration():

        class Captioned(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                kinds = tfds.features
                features = {"image": kinds.Image(), "caption": kinds.Sequence(kinds.Text())}
                features |= {"id": kinds.Text(), "side": kinds.ClassLabel(names=["even", "odd"])}
                return Offline(
                    builder=self, features=kinds.FeaturesDict(features), disable_shuffling=True
                )

            def _split_generators(self, _):
                return {"test": self._generate_examples()}

            def _generate_examples(self):
                for i, (path, texts) in enumerate(samples.items()):
                    row = {"image": path.read_bytes(), "caption": list(texts)}
                    yield i, row | {"id": path.name, "side": i % 2}

    builder = Captioned(data_dir=folder / "tfds", file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return "tfds://captioned/test"


WRITERS = {
    **{x.__name__: x for x in (csv, jsonl, jsonl_gz, json_list, coco, karpathy, parquet, shards)},
    **{suffix: compressed(suffix) for suffix in (".gz", ".bz2", ".xz", ".zip")},
    "tfds": tfds,
}
