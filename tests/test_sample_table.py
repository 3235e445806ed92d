"""The survey's table, as people save it."""

import csv
import io
import json
import unicodedata

import numpy as np
import pandas as pd
import pytest

from prh_jax.errors import UserError
from prh_jax.io.tables import table_files
from prh_jax.io.tables.sample_table import read_samples

ROWS = [
    ["image", "caption", "speaker"],
    ["images/café.jpg", 'A woman, seen from behind; she says "hi"', "0024"],
    ["images/b.jpg", "NA", "0031"],
    ["images/café.jpg", "Two lines\nof naïve text", "0024"],
    ["images/c.jpg", "007", "0024"],
    ["images/d.jpg", "=1+1", "0040"],
]


def written(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(text, texts_per_sample=2, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_samples(tmp_path / name, texts_per_sample)

    return read


def modalities(samples):
    return {name: column.modality for name, column in samples.columns.items()}


def test_rows_that_share_a_file_are_one_sample(read, tmp_path):
    samples = read(written())
    assert samples.ids == ("images/café.jpg", "images/b.jpg", "images/c.jpg", "images/d.jpg")
    assert modalities(samples) == {"image": "image", "caption": "text", "speaker": "other"}
    assert samples.columns["image"].values == tuple(tmp_path / name for name in samples.ids)
    captions = ((ROWS[1][1], ROWS[3][1]), ("NA",), ("007",), ("=1+1",))
    assert samples.columns["caption"].values == samples.texts("caption") == captions
    assert samples.columns["speaker"].values == ("0024", "0031", "0024", "0040")
    assert not samples.notes
    first = read(written(), 1)
    assert first.texts("caption")[0] == (ROWS[1][1],) and "1 samples have more" in first.notes[0]
    taken = samples.take([3, 1])
    assert taken.ids == ("images/d.jpg", "images/b.jpg")
    assert taken.columns["caption"].values == (("=1+1",), ("NA",))


SAVED = {
    "tabs": written(delimiter="\t"),
    "semicolons": written(delimiter=";"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "Excel on Windows": "\ufeff" + written().replace("\n", "\r\n").replace("/", "\\"),
    "pandas's index": pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_csv(),
    "split accents": unicodedata.normalize("NFD", written()),
    "no-break spaces": written().replace(" ", "\N{NO-BREAK SPACE}"),
    "empty lines": "\n" + written() + ",,\n\n\n",
    "empty columns": written([[*row, "", ""] for row in ROWS]),
    "two tables joined": written(ROWS[:3] + ROWS[:1] + ROWS[3:]),
    "two spellings of a path": written([*ROWS[:3], ["./" + ROWS[3][0], *ROWS[3][1:]], *ROWS[4:]]),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_way_of_saving_changes_nothing(read, way):
    found, expected = read(SAVED[way]), read(written())
    assert (found.ids, found.notes) == (expected.ids, expected.notes)
    assert [x[:2] for x in found.columns.values()] == [x[:2] for x in expected.columns.values()]


def test_a_file_is_found_whichever_way_its_accents_are_stored(read, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / unicodedata.normalize("NFD", "images/café.jpg")).touch()
    assert read(written()).columns["image"].values[0].exists()


def test_empty_cells_are_kept(read, tmp_path):
    samples = read("audio,text,age\na.wav,,7\n,no sound,\nb.wav,,8\nb.wav,said twice,8\n")
    assert samples.ids == ("a.wav", "1", "b.wav")
    assert samples.columns["audio"].values == (tmp_path / "a.wav", None, tmp_path / "b.wav")
    assert samples.columns["text"].values == ((), ("no sound",), ("said twice",))
    assert samples.columns["age"].values == ("7", None, "8")


def test_ids_come_from_their_column_or_else_from_the_rows(read):
    assert read("ID,image\n7.0,a.jpg\nx,b.jpg\n").ids == ("7", "x")
    assert read("sentence\nOne, with a comma\nTwo\n", name="table.txt").ids == ("0", "1")


def test_labels_and_codes_are_not_taken_for_texts(read):
    samples = read(
        "en,zh,split,who,url,when\n"
        "a dog runs,狗在跑,train,spk_1,https://example.org/a.jpg,2020-01-02 10:00\n"
        "cats,猫,test,spk_2,https://example.org/b.jpg,2020-01-03 11:00\n"
        "we sing,我们唱歌,test,spk_2,https://example.org/c.jpg,2020-01-03 11:00\n"
    )
    assert [name for name, kind in modalities(samples).items() if kind != "other"] == ["en", "zh"]
    assert samples.texts("split") == (("train",), ("test",), ("test",))
    assert modalities(read("image,name\na.jpg,dog\nb.jpg,cat\n"))["name"] == "text"


def test_a_sentence_taken_for_the_header_is_pointed_out(read):
    assert "for its header" in read("A dog runs on a beach\nTwo cats sleep\n").notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("image,caption\n", "has no samples"),
        (written(ROWS[1:]), "start the table with a header"),
        ("My photos,,\n" + written(), "delete any title above it"),
        ("text,text\na b,c d\n", "does not name each column once"),
        ("image,caption\na.jpg,one, two\n", "2 cells on line 1 and 3 on line 2"),
        ('image,caption\na.jpg,"Open\nb.jpg,A dog\n', "from line 2"),
        ("id,image\n1,a.jpg\n1,b.jpg\n", "Lines 2 and 3"),
        ("id,image\n1,a.jpg\n,b.jpg\n", "Line 3 .* has no id"),
        (written().encode("cp1252"), "save it as CSV UTF-8"),
    ],
)
def test_an_ambiguous_table_gets_one_line(read, text, message):
    with pytest.raises(UserError, match=message) as caught:
        read(text)
    assert "\n" not in str(caught.value)


def test_the_limit_on_rows(read, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_ROWS", 5)
    assert len(read(written())) == 4
    with pytest.raises(UserError, match="more than 5 rows"):
        read(written(ROWS + ROWS[1:2]))


def test_the_real_tables_need_no_flags(real_data):
    photos = read_samples(real_data / "flickr8k" / "captions.csv", 5)
    table = pd.read_csv(real_data / "flickr8k" / "captions.csv")
    expected = table.groupby("image", sort=False)["caption"].agg(tuple)
    assert photos.ids == tuple(expected.index) and photos.texts("caption") == tuple(expected)
    speech = read_samples(real_data / "speech" / "transcripts.csv")
    assert modalities(speech) == {"audio": "audio", "text": "text", "speaker": "other"}
    assert len(speech) == 512 and all(path.exists() for path in speech.columns["audio"].values)


CAPTIONS = ("A dog's ball, red", 'She says "hi" in a café 🙂')


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps(CAPTIONS),
        json.dumps([CAPTIONS[0], None, CAPTIONS[1]], indent=1),
        str(list(CAPTIONS)),
        str(CAPTIONS),
        str(np.array(CAPTIONS, object)),
        f"c({json.dumps(CAPTIONS, ensure_ascii=False)[1:-1]})",
    ],
)
def test_a_list_in_a_cell_is_several_texts(read, cell):
    others = ["[music] plays on", '("Hello there")', '"Yes", "no" and so on']
    rows = [["image", "said"], ["a.jpg", cell], ["b.jpg", "[]"]]
    table = written(rows + [[f"{i}.jpg", text] for i, text in enumerate(others)])
    assert read(table).texts("said") == (CAPTIONS, (), *((text,) for text in others))
    first = read(table, 1)
    assert first.texts("said")[0] == CAPTIONS[:1] and "1 samples have more" in first.notes[0]


def test_lists_of_files_and_of_labels(read, tmp_path):
    rows = [["a.jpg", "b.jpg"], "A dog runs", ["dog", "grass"], {"camera": "a b"}]
    samples = read(written([["files", "caption", "tags", "about"], rows]))
    assert samples.columns["files"].values == (tmp_path / "a.jpg",)
    assert samples.texts("tags") == (("dog, grass",),) and "several files" in samples.notes[0]
    assert modalities(samples)["about"] == "other"


@pytest.mark.parametrize("cell", ['["one dog", "two d', '[["a b"], ["c d"]]', "[{'raw': 'a b'}]"])
def test_other_structures_are_not_texts(read, cell):
    with pytest.raises(UserError, match="Line 2 .* neither a text nor a list"):
        read(written([["image", "caption"], ["a.jpg", cell]]))


@pytest.mark.parametrize("gap", ["#N/A", "<NA>", "nan", "NA"])
def test_a_missing_caption_is_no_text(read, gap):
    samples = read(f'"image","caption"\n"a.jpg","A dog"\n"b.jpg",{gap}\n"c.jpg","A cat"\n')
    assert samples.texts("caption") == (("A dog",), (), ("A cat",))
    assert read("word\nnan\nNA\ncat\n").texts("word") == (("nan",), ("NA",), ("cat",))
