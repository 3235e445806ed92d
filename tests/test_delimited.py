"""Features, labels, samples and scores are read alike, however their table was written."""

import csv
import io
import pathlib

import numpy as np
import pandas as pd
import pytest

from prh_jax.errors import UserError
from prh_jax.io.features import feature_files
from prh_jax.io.labels import row_labels
from prh_jax.io.tables import delimited
from prh_jax.io.tables.sample_table import read_samples
from prh_jax.studies.survey import scores
from prh_jax.workdir import tables

NAMES = [f"m{i}" for i in range(6)]
TABLE = pd.DataFrame({"x": [0.5, 1.25, 0.5, 1.25, 2.5, 2.5], "y": [1.5, 1.5, -3.5] * 2}, NAMES)
R = {"quoting": csv.QUOTE_NONNUMERIC}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="t.csv"):
    pathlib.Path(name).write_bytes(text.encode())
    return name


def cells(text, name):
    return delimited.read(pathlib.Path(saved(text, name)), name, has_header=True).cells.tolist()


WRITTEN = {
    "pandas": TABLE.to_csv(),
    "write.csv": TABLE.to_csv(**R),
    "write.csv2": TABLE.to_csv(sep=";", decimal=","),
    "write.table": TABLE.to_csv(sep=" ", index_label=False, **R),
    "write.table with commas": TABLE.to_csv(index_label=False, **R),
    "write.table with no quotes": TABLE.to_csv(sep="\t", index_label=False),
    "bars": TABLE.to_csv(sep="|"),
    "a header as a comment": "# " + TABLE.to_csv(index_label=False),
    "decimal commas between tabs": TABLE.to_csv(sep="\t", decimal=","),
    "a separator ends each row": TABLE.to_csv().replace("5\n", "5,\n"),
    "two tables joined": TABLE[:3].to_csv() + TABLE[3:].to_csv(),
    "Excel on Windows": "\ufeff" + TABLE.to_csv(lineterminator=",,\r\n") + ",,,,\r\n",
}


@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
@pytest.mark.parametrize("way", WRITTEN)
def test_every_use_of_a_table_gets_the_same_values(way, name):
    features = feature_files.read_features(saved(WRITTEN[way], name))
    assert features.ids.tolist() == NAMES
    np.testing.assert_array_equal(features.layers["t"], TABLE)

    np.savez("a.npz", layer=np.eye(6), ids=NAMES[::-1])
    labels = row_labels.read_row_labels(name, feature_files.read_features("a.npz"), "", ["all"])
    assert {x.name: x.values.tolist() for x in labels.quantities} == TABLE[::-1].to_dict("list")

    samples = read_samples(name)
    assert list(samples.ids) == NAMES
    assert {x: [*map(float, samples.columns[x].values)] for x in "xy"} == TABLE.to_dict("list")

    assert scores.read(name, NAMES)[0].to_dict() == TABLE.to_dict()


@pytest.mark.parametrize(
    ("numbers", "cell"), [("1,234;2\nb;3,456;1", "1,234"), ("0,5;1.234\nb;1;2", "0,5")]
)
def test_marks_that_may_group_digits_are_not_guessed(numbers, cell):
    with pytest.raises(UserError, match=f"Line 2 .* '{cell}' .* decimals or thousands"):
        scores.read(saved(f"model;x;y\na;{numbers}\n"), ["a", "b"])


def sentences(**changed):
    return [changed.get(f"row{i}", f"Sentence number {i}.") for i in range(40)]


STRAY_QUOTES = [
    sentences(row3='"It opens here', row11='and it ends here"'),
    sentences(row3='"It opens here', row4='and it ends here"'),
    sentences(row3='"It never ends'),
    sentences(row0='"Yes," she said.', row5='"All of it."', row39='A 5" nail'),
]


@pytest.mark.parametrize("texts", STRAY_QUOTES)
@pytest.mark.parametrize("layout", ["{0}.mp3\t{1}", "{1}\t{0}.mp3\t2"])
def test_quotes_are_text_where_the_writer_escapes_none(texts, layout):
    lines = [layout.format(i, text) for i, text in enumerate(texts)]
    header = layout.replace(".mp3", "").format("path", "sentence")
    samples = read_samples(saved("\n".join([header, *lines]), "t.tsv"))
    assert samples.texts("sentence") == tuple((text,) for text in texts)


@pytest.mark.parametrize("texts", STRAY_QUOTES[2:])
def test_quotes_are_text_in_a_file_of_lines(texts):
    assert cells("\n".join(texts), "t.txt") == [[text] for text in texts]


@pytest.mark.parametrize(
    ("name", "layout"), [("t.csv", "{}.jpg,{}"), ("t.csv", "{}|{}"), ("t.txt", "{1}")]
)
def test_a_quote_never_swallows_rows(name, layout):
    lines = [layout.format(*row) for row in enumerate(["text", *STRAY_QUOTES[0]])]
    with pytest.raises(UserError, match="a quote from line 5 to line 13, which may be one text"):
        cells("\n".join(lines), name)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_a_csv_writer_quotes_comes_back(separator, quoting):
    rng = np.random.default_rng(0)
    for _ in range(40):
        texts = ["a".join(rng.choice([*'",;\t|\n b'], 3)).strip() + "." for _ in range(4)]
        rows = [["id", "text"], *([f"r{i}", text] for i, text in enumerate(texts))]
        stream = io.StringIO()
        csv.writer(stream, delimiter=separator, quoting=quoting).writerows(rows)
        try:
            assert cells(stream.getvalue(), "t.csv") == rows
        except UserError as error:  # Only where each line, taken alone, is a whole row too.
            assert "may be one text or several rows" in str(error)
            assert {x.count(separator) for x in stream.getvalue().splitlines() if x} == {1}


def test_a_comma_in_every_caption_makes_no_row_names():
    with pytest.raises(UserError, match="2 cells on line 1 and 3 on line 2"):
        cells("image,caption\na.jpg,one, two\nb.jpg,three, four\n", "t.csv")


@pytest.mark.parametrize("name", ["=2+2", "+1", "-x", "@a", "'quoted", "self", "007", "a\r=1"])
def test_a_name_stays_text_in_the_tables_that_we_write(name):
    table = pd.DataFrame({"model": [name], name: [name + "x"], "revision": ["1e5"]})
    written = tables.dumps(table)
    rows = list(csv.reader(io.StringIO(written, newline="")))
    assert len(rows) == 2 and not any(cell[0] in "=+-@" for row in rows for cell in row)
    assert tables.loads(written).to_dict() == table.to_dict()
