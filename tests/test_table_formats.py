"""Every format of table gives the same samples, and what cannot be read gets one line."""

import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import table_formats
import tiers
from PIL import Image
from scipy.io import wavfile
from video_helpers import ramp, write_video

from prh_jax.errors import UserError
from prh_jax.io import media
from prh_jax.io.tables import table_files
from prh_jax.io.tables.sample_table import read_samples
from prh_jax.studies.model_features import inputs, sources

KINDS = tiers.slow_but([*table_formats.WRITERS], *(x for x in table_formats.WRITERS if x != "tfds"))


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Images").mkdir()
    made = {}
    for i in (3, 1, 10, 2, 7):
        path = tmp_path / "Images" / f"{i}.jpg"
        Image.new("RGB", (8, 6), (20 * i, 0, 0)).save(path)
        made[path] = (f'A dog, "Rex" {i}, runs.', f"Zwei Männer 🙂 [{i}]")
    return made


@pytest.fixture
def table(photos, tmp_path, monkeypatch, kind):
    if kind == "tfds":  # TFDS reads TFDS_DATA_DIR only when it is imported
        monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", tmp_path / "tfds")
    return table_formats.WRITERS[kind](photos, tmp_path)


def png(shade):
    file = io.BytesIO()
    Image.new("L", (4, 4), shade).save(file, "PNG")
    return file.getvalue()


def as_parquet(rows, metadata=None, name="t.parquet"):
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), name)
    return name


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_same_samples(photos, table, kind):
    samples = read_samples(table, 2, media="Images")
    assert samples.ids == tuple(path.name for path in photos)
    image, caption = samples.columns["image"], samples.columns["caption"]
    assert (image.modality, caption.modality) == ("image", "text")
    assert caption.values == tuple(photos.values())
    assert [x.read_bytes() for x in image.values] == [x.read_bytes() for x in photos]
    others = {name: x for name, x in samples.columns.items() if name not in ("image", "caption")}
    assert all(column.modality == "other" for column in others.values())
    assert kind != "tfds" or others["side"].values[:2] == ("even", "odd")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_was_cut_short_gets_one_line(table, tmp_path, kind):
    where = tmp_path / "tfds" if kind == "tfds" else table
    file = sorted(where.rglob("*-of-*"))[-1] if where.is_dir() else where
    os.truncate(file, 100 if kind == "tfds" else file.stat().st_size * 2 // 3)
    with pytest.raises(
        UserError, match="truncated|valid JSON|cannot be read|cells on line"
    ) as error:
        read_samples(table, media="Images")
    assert "\n" not in str(error.value) and str(table) in str(error.value)


def test_embedded_media_with_no_names(photos):
    wave, sound = np.sin(np.arange(4000) / 9).astype(np.float32), io.BytesIO()
    wavfile.write(sound, 16_000, wave)
    clip = write_video("clip.mp4", ramp(6), 10).read_bytes()
    rows = [
        {"photo": {"bytes": png(shade), "path": None}, "label": label, "blob": b"\0\1%d" % shade}
        | {"translation": {"en": f"a cat {shade}"}, "embedding": [0.5, 1.5]}
        for shade, label in ((5, 1), (9, -1), (5, 1), (7, 0))
    ]
    classes = json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})
    samples = read_samples(as_parquet(rows, {"huggingface": classes}))
    assert samples.ids == ("0", "1", "3") and list(samples.columns) == [
        "photo",
        "label",
        "translation.en",
    ]
    assert [media.read_image(x).getpixel((0, 0))[0] for x in samples.columns["photo"].values] == [
        5,
        9,
        7,
    ]
    assert samples.columns["label"].values == ("dog", None, "cat")
    assert "'blob' of t.parquet holds no image" in samples.notes[0]
    decoded = {"array": wave.tolist(), "sampling_rate": 16_000}
    samples = read_samples(as_parquet([{"a": sound.getvalue(), "b": decoded, "c": clip}]))
    assert [x.modality for x in samples.columns.values()] == ["audio", "audio", "video"]
    for name in "ab":
        np.testing.assert_allclose(media.read_sound(samples.columns[name].values[0], 16_000), wave)


def test_an_embedded_name_is_no_path_and_need_not_be_unique(photos, tmp_path):
    name = str(tmp_path / "out.png")
    rows = [{"image": {"bytes": png(shade), "path": name}} for shade in (1, 2)]
    samples = read_samples(as_parquet(rows))
    paths = samples.columns["image"].values
    assert [x.read_bytes() for x in paths] == [png(1), png(2)] and not os.path.exists(name)
    del samples
    assert not paths[0].exists()


def test_embedded_media_are_never_all_in_memory(photos):
    rng = np.random.default_rng(0)
    rows = [{"image": {"bytes": rng.bytes(20_000), "path": f"{i}.jpg"}} for i in range(1500)]
    # One row group, as pandas writes. Arrow always holds a page, which here is 64 values.
    name, pool = "t.parquet", pa.default_memory_pool()
    pq.write_table(pa.Table.from_pylist(rows), name, write_batch_size=64)
    del rows
    held = []
    read = table_files._RECORDS[".parquet"]

    def watched(path):
        for record in read(path):
            held.append(pool.bytes_allocated() + tracemalloc.get_traced_memory()[0])
            yield record

    tracemalloc.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(table_files._RECORDS, ".parquet", watched)
        before = pool.bytes_allocated()
        assert len(read_samples(name)) == 1500 and len(read_samples(name, most=20)) == 20
    tracemalloc.stop()
    assert len(held) == 1500 + 21 and max(held) - before < 1500 * 20_000 / 3


def test_shards_are_read_in_the_order_of_their_numbers(photos):
    os.mkdir("data")
    for split, number in (("train", 10), ("train", 2), ("test", 1)):
        as_parquet([{"text": f"shard {number}"}], name=f"data/{split}-{number}.parquet")
    assert read_samples("data/train-*").texts("text") == (("shard 2",), ("shard 10",))
    with pytest.raises(UserError, match=r"several tables \(test, train\)"):
        read_samples("data")


def test_a_folder_of_classes_takes_them_in_turn(photos):
    for name in ("kick_ball/a.avi", "kick_ball/b.avi", "run/a.avi", "run/.hidden.avi"):
        write_video(f"clips/{name}", ramp(3), 10)
    samples = read_samples("clips")
    assert samples.ids == ("kick_ball/a.avi", "run/a.avi", "kick_ball/b.avi")
    assert samples.columns["video"].modality == "video"
    assert samples.columns["label"].values == (("kick ball",), ("run",), ("kick ball",))


def test_a_clip_that_only_labels_rows_does_not_merge_them(photos):
    write_video("Images/a.mp4", ramp(3), 10)
    rows = pd.DataFrame({"image": ["1.jpg", "2.jpg"], "clip": "a.mp4", "caption": ["a b", "c d"]})
    rows.to_csv("frames.csv")
    rows.drop(columns="image").to_csv("clips.csv")
    assert len(read_samples("frames.csv", media="Images")) == len(read_samples("clips.csv")) == 2
    assert len(read_samples("clips.csv", media="Images")) == 1


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("t.xlsx", b"PK", "is a spreadsheet.*save it as CSV"),
        ("t.tar.gz", b"", "is an archive.*unpack it"),
        ("t.arrow", b"", "to_parquet"),
        ("t.jpg", b"", "is one sample"),
        ("t.csv.gz", b"image,caption\n", "not in the format that its name says"),
        ("t.jsonl", b'{"a": "b"}\n\n{"a": }\n', "not valid JSON at line 3"),
        ("t.jsonl", b'{"a": "b"}\n[1]\n', "Row 1 of t.jsonl is"),
        ("t.jsonl", b"", "has no texts"),
        ("t.jsonl", b'{"id": 1}\n{"id": 1}\n', "Rows 0 and 1 of t.jsonl have the id '1'"),
        ("t.json", b'{"text": {"0": "a"}}', 'orient="records"'),
        ("t.json", b'{"images": [], "annotations": [{"bbox": 1}]}', "COCO file with no captions"),
        ("t.json", b'{"images": [{"sentences": []}]}', "Karpathy's.*lacks 'filename'"),
    ],
)
def test_what_is_not_read_is_named(photos, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_samples(name)


def test_a_compressed_table_has_the_same_limit(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_BYTES", 2**20)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a\n" * 2**20))
    with pytest.raises(UserError, match="larger than the limit of 1 MiB"):
        read_samples("t.csv.gz")


def test_evenly_spaced_ids_in_a_parquet_index_are_kept(photos):
    index = pd.RangeIndex(10, 70, 3, name="id")
    pd.DataFrame({"caption": [f"a dog, number {i}" for i in index]}, index).to_parquet("t.parquet")
    assert list(read_samples("t.parquet").ids) == list(map(str, index))


@pytest.mark.parametrize("key", ["ids", "sample_ids"])
def test_a_file_is_not_paired_with_a_table_whose_column_orders_it_otherwise(key, photos):
    numbers = np.array([3, 1, 0, 5, 4, 2])
    table = pd.DataFrame({"sample_id": numbers, "caption": [f"a dog, {i}" for i in numbers]})
    table.to_csv("t.csv", index=False)
    np.savez("x.npz", x=np.eye(6), **{key: numbers if key == "ids" else numbers[::-1]})
    file = sources.open_file("x", Path("x.npz"), with_twins=False)
    with pytest.raises(UserError, match="column 'sample_id'"):
        inputs.rows_in(file, read_samples("t.csv"), "t.csv", "")
    table.rename(columns={"sample_id": "id"}).to_csv("t.csv", index=False)
    np.savez("x.npz", x=np.eye(6), ids=numbers[::-1])
    file = sources.open_file("x", Path("x.npz"), with_twins=False)
    assert inputs.rows_in(file, read_samples("t.csv"), "t.csv", "").tolist() == [5, 4, 3, 2, 1, 0]
