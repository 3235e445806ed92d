"""Label files as pandas, NumPy, R, spreadsheets and PyTorch save them."""

import pathlib

import numpy as np
import pandas as pd
import pytest

from prh_jax.config import CompareConfig
from prh_jax.errors import UserError
from prh_jax.io.features import feature_files
from prh_jax.io.labels import row_labels
from prh_jax.studies.compare import inputs as compare_inputs

N = 12
X = np.random.default_rng(0).random((N, 3))
# Classes in order of appearance, so that they equal their codes. Class 3 has one member.
Y = np.array([0, 1, 1, 2, 0, 2, 3, 0, 1, 2, 2, 0])
Z = np.arange(N) % 2
WORDS = np.array(["cat", "dog", "sea lion", "owl"])[Y]
SHUFFLED = np.random.default_rng(1).permutation(N)
NAMES = [f"img{i}.jpg" for i in SHUFFLED]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, ids=None):
    np.savez("a.npz", layer=X, **({} if ids is None else {"ids": ids}))
    return row_labels.read_row_labels(path, feature_files.read_features("a.npz"))


def read_lines(lines, name="y.csv", ids=None):
    pathlib.Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return read(name, ids)


def columns(labels):
    return labels.codes.T.tolist()


@pytest.mark.parametrize("ids", [None, NAMES])
@pytest.mark.parametrize("values", [Y, Y + 1, Y / 2, WORDS])
@pytest.mark.parametrize("name", [None, "label"])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("header", [False, True])
def test_a_pandas_series(ids, values, name, index, header):
    pd.Series(values, name=name).to_csv("y.csv", index=index, header=header)
    assert columns(read("y.csv", ids)) == [Y.tolist()]


@pytest.mark.parametrize("ids", [NAMES, 10 * SHUFFLED])
@pytest.mark.parametrize("index_label", [None, "id", "file"])
@pytest.mark.parametrize("saves", [1, 2, 3])
def test_an_index_of_ids_pairs_the_rows(ids, index_label, saves):
    pd.DataFrame({"label": WORDS}, index=ids).sort_index().to_csv("y.csv", index_label=index_label)
    for _ in range(saves - 1):
        pd.read_csv("y.csv").to_csv("y.csv")
    labels = read("y.csv", ids)
    assert labels.names == ("label",) and columns(labels) == [Y.tolist()]


def test_row_numbers_are_no_target():
    pd.DataFrame({"label": WORDS}).to_csv("y.csv")
    pd.read_csv("y.csv").to_csv("y.csv", index=False)
    assert read("y.csv").names == ("label",)
    assert columns(read("y.csv", np.arange(N))) == [Y.tolist()]


def test_an_index_with_two_readings_is_refused():
    pd.DataFrame({"label": WORDS}, index=SHUFFLED).sort_index().to_csv("y.csv")
    with pytest.raises(UserError, match="may hold row numbers or the ids"):
        read("y.csv", SHUFFLED)
    pd.DataFrame({"label": WORDS}).sort_values("label").to_csv("y.csv")
    with pytest.raises(UserError, match="row numbers out of order"):
        read("y.csv")


def test_an_index_that_the_features_lack():
    pd.DataFrame({"label": WORDS}, index=NAMES).to_csv("y.csv")
    labels = read("y.csv")
    assert columns(labels) == [Y.tolist()] and "pair by position" in labels.notes[0]
    with pytest.raises(UserError, match="lacks 12 of the ids"):
        read("y.csv", [name.removesuffix(".jpg") for name in NAMES])
    with pytest.raises(UserError, match="lacks 1 of the ids"):
        read("y.csv", ["other", *NAMES[1:]])


@pytest.mark.parametrize("ids", [[f"e\u0301{i}" for i in range(N)], [f"{i} " for i in range(N)]])
def test_ids_with_the_same_bytes_match(ids):
    pd.DataFrame({"id": ids, "label": Y})[::-1].to_csv("y.csv", index=False)
    assert columns(read("y.csv", ids)) == [Y.tolist()]


@pytest.mark.parametrize("name", ["y.txt", "y.csv"])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("fmt", ["%.18e", "%d", "%4d"])
@pytest.mark.parametrize("header", [(), ("kind", "half")])
def test_two_columns_from_savetxt(name, delimiter, fmt, header):
    np.savetxt(name, np.c_[Y, Z], fmt, delimiter, header=delimiter.join(header))
    labels = read(name)
    assert columns(labels) == [Y.tolist(), Z.tolist()]
    assert labels.names == (header or ("y0", "y1"))


def test_ids_from_savetxt():
    np.savetxt("y.txt", np.c_[SHUFFLED, Y][::-1], header="id kind")
    assert columns(read("y.txt", SHUFFLED)) == [Y.tolist()]


def test_words_between_spaces_may_be_one_label_or_two():
    np.savetxt("y.txt", np.c_[Y, Z], "class%d")
    with pytest.raises(UserError, match="holds a space.*one label or several"):
        read("y.txt")
    labels = read_lines([f"class {z}" for z in Z], "y.txt")
    assert columns(labels) == [Z.tolist()] and "read as one label" in labels.notes[0]
    labels = read_lines(WORDS, "y.txt")
    assert columns(labels) == [Y.tolist()] and not labels.notes


@pytest.mark.parametrize(
    "name, mark, header",
    [
        ("y.csv", ",", ['""', '"kind"', '"half"']),  # write.csv
        ("y.csv", ";", ['""', '"kind"', '"half"']),  # write.csv2
        ("y.txt", " ", ['"kind"', '"half"']),  # write.table
        ("y.tsv", "\t", ['"kind"', '"half"']),
    ],
)
def test_tables_from_r(name, mark, header):
    rows = [[f'"{i + 1}"', f'"{WORDS[i]}"', str(Z[i])] for i in range(N)]
    labels = read_lines(map(mark.join, [header, *rows]), name)
    assert labels.names == ("kind", "half") and columns(labels) == [Y.tolist(), Z.tolist()]


@pytest.mark.parametrize("name", ["y.csv", "y.tsv", "y.txt"])
@pytest.mark.parametrize("mark", ",;\t")
def test_any_separator_under_any_suffix(name, mark):
    pd.DataFrame({"kind": WORDS, "half": Z}).to_csv(name, sep=mark, index=False)
    assert columns(read(name)) == [Y.tolist(), Z.tolist()]


def test_a_comma_and_a_word_in_a_txt_belong_to_the_label():
    names = np.array(["tench, Tinca tinca", "goldfish, carp"])[Z]
    assert columns(read_lines(names, "y.txt")) == [Z.tolist()]


def test_a_label_of_many_numbers_and_a_word():
    labels = read_lines(["label", *("12345 " * 40 + word for word in WORDS)])
    assert columns(labels) == [Y.tolist()]


def test_decimal_commas_between_semicolons():
    lines = ["size, cm;half", *(f"{y},5;{z}" for y, z in zip(Y, Z, strict=True))]
    labels = read_lines(lines)
    assert labels.names == ("size, cm", "half") and columns(labels) == [Y.tolist(), Z.tolist()]


@pytest.mark.parametrize("gap", ["", '""', "NA", "n/a", "nan", "<NA>", "#DIV/0!"])
@pytest.mark.parametrize("row", [0, 4, N - 1])
@pytest.mark.parametrize("header, values", [("label", WORDS), ("label", Y), ("0", WORDS)])
def test_a_missing_value_is_refused_by_its_row(gap, row, header, values):
    lines = [header, *values[:row], gap, *values[row + 1 :]]
    with pytest.raises(UserError, match=f"no value in row {row}, .*line {row + 2}"):
        read_lines(lines)


@pytest.mark.parametrize("gap, row", [("", 4), ('""', 4), ('""', N - 1)])
def test_a_missing_number_under_the_header_of_pandas(gap, row):
    with pytest.raises(UserError, match=f"no value in row {row}, "):
        read_lines([0, *Y[:row], gap, *Y[row + 1 :]])


def test_a_header_never_stands_in_for_a_missing_row():
    with pytest.raises(UserError, match="'label', which looks like a header, leaving 11 rows"):
        read_lines(["label", *WORDS[:-1]])


@pytest.mark.parametrize("header", [[], ["label"]])
def test_a_stray_empty_line_is_skipped(header):
    assert columns(read_lines(["", *header, *WORDS[:5], " ", *WORDS[5:], ""])) == [Y.tolist()]


def test_a_line_that_holds_an_id_is_no_header():
    lines = [f"{name},{word}" for name, word in zip(NAMES, WORDS, strict=True)]
    assert columns(read_lines(np.roll(lines, -6), ids=NAMES)) == [Y.tolist()]


def test_a_title_is_named():
    with pytest.raises(UserError, match="starts with 'Pets,,'.*delete any title"):
        read_lines(["Pets,,", "a,b,c", *(f"{y},{y},{y}" for y in Y)])


def test_a_class_named_id_is_no_header():
    assert columns(read_lines(np.array(["id", "en"])[Z])) == [Z.tolist()]


@pytest.mark.parametrize("odd, note", [("Cat", "two classes"), ("None", "not as a missing value")])
def test_doubtful_classes_are_kept_with_a_note(odd, note):
    labels = read_lines(["label", *WORDS[:-1], odd])
    assert labels.codes[-1] == 4 and note in labels.notes[0]


def test_columns_without_classes_are_left_out_with_a_note():
    table = pd.DataFrame({"id": NAMES, "label": Y, "score": X[:, 0], "split": "test"})
    table.to_csv("y.csv", index=False)
    labels = read("y.csv", NAMES)
    assert labels.names == ("label",) and len(labels.notes) == 2
    table.rename(columns={"id": "file"}).to_csv("y.csv", index=False)
    with pytest.raises(UserError, match="'file', differs in every row"):
        read("y.csv")


@pytest.mark.parametrize("gap", ["", "NA", "about 3", "６．５", "６.5e+00"])
def test_a_quantity_with_a_gap_is_refused_by_its_line(gap):
    table = pd.DataFrame({"id": NAMES, "label": Y, "age": [gap, *X[1:, 0]]})
    table.to_csv("y.csv", index=False)
    np.savez("a.npz", layer=X, ids=NAMES)
    features = feature_files.read_features("a.npz")
    with pytest.raises(UserError, match=r"column 'age', has .* \(line 2\)"):
        row_labels.read_row_labels("y.csv", features, continuous=["auto"])


def test_a_header_of_two_lines_is_refused():
    with pytest.raises(UserError, match="delete any title"):
        read_lines([",,Values", "id,kind,half", *map("{},{},{}".format, NAMES, Y, Z)], ids=NAMES)


def test_unnamed_targets_never_replace_one_another():
    rows = map("{},{},{},{}".format, NAMES, Y, Z, Z)
    with pytest.raises(UserError, match="several columns unnamed.*delete any title"):
        read_lines(["Details,Values,,", "id,kind,half,side", *rows], ids=NAMES)


def test_labels_from_pytorch():
    torch = pytest.importorskip("torch")
    y = torch.tensor(Y)
    for content in (y, y.bfloat16(), list(y), WORDS.tolist(), {"y": y, "n": 4}, list(y.split(5))):
        torch.save(content, "y.pt")
        assert columns(read("y.pt")) == [Y.tolist()]
    torch.save([*WORDS[:-1].tolist(), None], "y.pt")
    with pytest.raises(UserError, match="no value in row 11"):
        read("y.pt")


def test_text_arrays_with_a_missing_value():
    values = np.array([*WORDS[:-1], np.nan], object)
    np.save("y.npy", values.astype(str))
    with pytest.raises(UserError, match="no value in row 11"):
        read("y.npy")
    np.save("y.npy", values)
    with pytest.raises(UserError, match="pickled objects.*no value missing"):
        read("y.npy")


def test_arrays_of_several_targets():
    np.savez("y.npz", kind=Y, more=np.c_[Z, Y])
    assert columns(read("y.npz")) == [Y.tolist(), Z.tolist(), Y.tolist()]
    np.save("y.npy", pd.DataFrame({"kind": Y, "half": Z}).to_records())
    assert read("y.npy").names == ("kind", "half")


def test_compare_takes_labels_and_groups_from_a_feature_file():
    np.savez("a.npz", features=X, labels=WORDS, groups=Z)
    np.savez("b.npz", **{f"batch{i}": X[i : i + 5] for i in range(0, N, 5)})
    config = CompareConfig(a="a.npz", b="b.npz", labels="a.npz", groups="a.npz", batches="b")
    config.metrics, config.analysis.k, config.num_folds = ("cka",), 2, 2
    inputs = compare_inputs.read(config)
    assert columns(inputs.labels) == [Y.tolist()] and inputs.null.groups.tolist() == Z.tolist()
    np.testing.assert_array_equal(inputs.b.layers["b"], X)
    assert "Joined 3 batches of b.npz." in inputs.notes
