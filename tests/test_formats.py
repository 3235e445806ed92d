"""Features as HDF5, MAT, Parquet and CSV files, as their usual writers save them."""

import contextlib
import pathlib
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from etils import epath

from prh_jax.errors import UserError
from prh_jax.io.arrays import csv_files, formats
from prh_jax.io.features import feature_files
from prh_jax.io.labels import row_labels
from prh_jax.io.tables import delimited

# Eighths, which text and every float type hold exactly.
X = np.random.default_rng(0).integers(-99, 99, (6, 5)) / 8
IDS = ["007", "NA", "été", "a b", "long name", "7"]
KINDS = [0, 1, 1, 0, 2, 2]
WIDE = pd.DataFrame(X).add_prefix("f")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values


def put_matlab(group, name, value):
    """As "MAT-File Format" 7.3 has it: reversed axes, UTF-16 text, and cells by reference."""
    if isinstance(value, dict):
        item, kind = group.create_group(name), "struct"
        for field, each in value.items():
            put_matlab(item, field, each)
    elif isinstance(value, str):
        codes = np.frombuffer(value.encode("utf-16-le"), np.uint16)
        item, kind = group.create_dataset(name, data=codes[:, None]), "char"
    elif isinstance(value, list):
        pool = group.file.require_group("#refs#")
        cells = [put_matlab(pool, str(len(pool)), each).ref for each in value]
        item, kind = group.create_dataset(name, data=[cells], dtype=h5py.ref_dtype), "cell"
    elif scipy.sparse.issparse(value):
        item, kind = group.create_group(name), "double"
        item.update(data=value.data, ir=value.indices, jc=value.indptr)
        item.attrs["MATLAB_sparse"] = value.shape[0]
    else:
        item, kind = group.create_dataset(name, data=np.atleast_2d(value).T), "double"
    item.attrs["MATLAB_class"] = np.bytes_(kind)
    return item


def new_mat(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put_matlab(file, name, value)
    with open(path, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def old_mat(path, **variables):
    def cells(values):
        array = np.empty(len(values), object)
        array[:] = values
        return array

    variables = {k: cells(v) if isinstance(v, list) else v for k, v in variables.items()}
    scipy.io.savemat(path, variables, do_compression=True)


def arrow(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=4)


def text(content):
    return lambda path: pathlib.Path(path).write_text(content, "utf-8")


def read(name, write):
    write(name)
    return feature_files.read_features(name)


WITH_IDS = [
    ("a.h5", lambda p: hdf5(p, **{"model/top": X}, ids=IDS, labels=KINDS, epoch=3)),
    ("a.mat", lambda p: old_mat(p, top=X, ids=IDS, labels=np.array(KINDS), epoch=3)),
    ("a.mat", lambda p: new_mat(p, top=X, ids=IDS, labels=np.array(KINDS), epoch=3)),
    ("a.parquet", pd.DataFrame({"id": IDS, "top": list(X), "label": KINDS}).to_parquet),
    ("a.parquet", pd.DataFrame({"top": list(X), "label": KINDS}, index=IDS).to_parquet),
    ("a.parquet", WIDE.assign(label=KINDS).set_axis(IDS).to_parquet),
    ("a.parquet", WIDE.assign(label=KINDS).set_axis(pd.CategoricalIndex(IDS)).to_parquet),
    ("a.csv", lambda p: WIDE.assign(ID=IDS, label=KINDS).to_csv(p, index=False)),
    ("a.csv", lambda p: WIDE.assign(id=IDS, subject=KINDS).to_csv(p, sep=";", decimal=",")),
    ("a.csv", pd.DataFrame(X, index=IDS).assign(kind=np.array([*"abc"])[KINDS]).to_csv),
]


@pytest.mark.parametrize(("name", "write"), WITH_IDS)
def test_ids_pair_the_rows_and_labels_may_lie_beside_them(name, write):
    write(name)
    np.savez("b.npz", layer=X[::-1], ids=IDS[::-1])
    a, b = feature_files.read_pair(name, "b.npz")
    assert a.ids.tolist() == IDS
    np.testing.assert_array_equal([*a.layers.values(), *b.layers.values()], [X, X])
    assert row_labels.read_row_labels(name, a).codes.T.tolist() == [KINDS]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("features.hdf5", lambda p: hdf5(p, features=X.astype(np.float16))),
        ("a.h5", lambda p: hdf5(p, features=X.astype(">f4"))),
        ("a.mat", lambda p: scipy.io.savemat(p, {"x": X}, format="4")),
        *(
            ("a.mat", lambda p, save=save, x=x: save(p, x=x))
            for save in (old_mat, new_mat)
            for x in (scipy.sparse.csc_array(X), {"name": "net", "top": X}, [X])
        ),
        ("a.parquet", pd.DataFrame({"x": list(X)}, index=[5, 3, 9, 1, 0, 2]).to_parquet),
        ("a.parquet", lambda p: arrow(p, x=pa.array(list(X), pa.list_(pa.float32(), 5)))),
        ("a.parquet", lambda p: arrow(p, x=list(X), input_ids=[[1] * i for i in range(1, 7)])),
        ("a.csv", WIDE.to_csv),
        ("a.csv", pd.DataFrame(X).to_csv),
        ("a.csv", lambda p: pd.DataFrame(X).to_csv(p, index=False)),
        ("a.csv", lambda p: WIDE.to_csv(p, header=False)),
        ("a.csv", lambda p: WIDE.to_csv(p, index=False, encoding="utf-8-sig", quoting=1)),
        ("a.csv", lambda p: WIDE.set_axis(range(1, 7)).to_csv(p, index_label=False)),
        ("a.csv", lambda p: np.savetxt(p, X)),
        ("a.csv", lambda p: np.savetxt(p, X, delimiter=", ", header="a,b,c,d,e")),
        ("a.csv", lambda p: np.savetxt(p, X, delimiter=",", newline=",\r\n\r\n")),
        ("a.tsv", lambda p: WIDE.to_csv(p, sep="\t", header=False, index=False)),
    ],
)
def test_one_layer(name, write):
    features = read(name, write)
    assert features.ids is None
    np.testing.assert_array_equal([*features.layers.values()], [X])


STACK = np.stack([X, -X], axis=1)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.h5", lambda p: hdf5(p, layer10=-X, layer2=X)),
        ("a.mat", lambda p: old_mat(p, x=STACK)),
        ("a.mat", lambda p: new_mat(p, x=STACK)),
        ("a.mat", lambda p: new_mat(p, layers=[X, -X])),
        ("a.parquet", lambda p: arrow(p, x=STACK.tolist())),
        ("a.parquet", lambda p: arrow(p, x=pa.FixedShapeTensorArray.from_numpy_ndarray(STACK))),
    ],
)
def test_several_layers(name, write):
    np.testing.assert_array_equal([*read(name, write).layers.values()], [X, -X])


def test_thingsvisions_other_layouts():
    hdf5("features.hdf5", features_01=X[:2], features_02=X[2:])
    assert (
        feature_files.read_features("features.hdf5", batches=True).layers["features"] == X
    ).all()
    by_image = {f"img{i}": row for i, row in enumerate(X)}
    features = read("features.mat", lambda p: scipy.io.savemat(p, by_image))
    assert features.ids.tolist() == list(by_image) and (features.layers["features"] == X).all()


def test_a_character_matrix_of_ids_loses_its_padding():
    assert read("a.mat", lambda p: old_mat(p, x=X, ids=np.array(IDS))).ids.tolist() == IDS


def test_evenly_spaced_ids_in_a_named_index_pair_the_rows():
    table = WIDE.set_axis(pd.RangeIndex(10, 22, 2, name="photo"))
    table.to_parquet("a.parquet")
    table.iloc[[3, 1, 0, 5, 4, 2]].to_parquet("b.parquet")
    a, b = feature_files.read_pair("a.parquet", "b.parquet")
    np.testing.assert_array_equal([*a.layers.values(), *b.layers.values()], [X, X])
    pd.DataFrame({"kind": KINDS}, index=table.index)[::-1].to_parquet("y.parquet")
    assert row_labels.read_row_labels("y.parquet", a).codes.T.tolist() == [KINDS]


ORDER = [3, 1, 0, 5, 4, 2]
COUNTED = WIDE.set_axis(pd.Index(np.arange(1, 7), name="stimulus"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"ids": IDS}, {"image_ids": IDS}),
        ({"path": IDS}, {"path": IDS}),
        ({"trial": np.arange(6)}, {"ids": np.arange(6)}),
    ],
)
def test_rows_that_both_sides_name_in_other_orders_never_pair_by_position(first, second):
    np.savez("a.npz", x=X, **first)
    np.savez("b.npz", x=X, **second)
    feature_files.read_pair("a.npz", "b.npz")
    np.savez("b.npz", x=X[ORDER], **{name: np.array(x)[ORDER] for name, x in second.items()})
    with pytest.raises(UserError, match="hold the same values in different orders"):
        feature_files.read_pair("a.npz", "b.npz")


@pytest.mark.parametrize("table", [WIDE, COUNTED])
def test_a_shuffled_index_is_not_paired_with_a_sorted_one(table):
    table.reset_index().to_csv("a.csv", index=False)
    table.iloc[ORDER].to_parquet("b.parquet")
    with pytest.raises(UserError, match="hold the same values in different orders"):
        feature_files.read_pair("a.csv", "b.parquet")


def test_row_numbers_in_other_orders_do_not_matter_if_names_agree():
    np.savez("a.npz", x=X, path=IDS, index=np.arange(6))
    np.savez("b.npz", x=X, path=IDS, index=ORDER)
    assert feature_files.read_pair("a.npz", "b.npz")[1].rows.tolist() == list(range(6))


def test_ids_outlast_pandas_metadata_and_lie_beside_a_sparse_matrix():
    pq.write_table(pa.table(WIDE.set_axis(IDS)).replace_schema_metadata(None), "a.parquet")
    scipy.sparse.save_npz("b.npz", scipy.sparse.csr_array(X[ORDER]))
    np.savez("c.npz", **np.load("b.npz"), ids=np.array(IDS)[ORDER])
    a, b = feature_files.read_pair("a.parquet", "c.npz")
    np.testing.assert_array_equal([*a.layers.values(), *b.layers.values()], [X, X])
    assert "Only a.parquet has ids" in feature_files.read_pair("a.parquet", "b.npz")[0].notes[-1]


@pytest.mark.parametrize(
    "table",
    [
        WIDE.assign(label1=KINDS, label2=ORDER),
        pd.DataFrame(X).add_prefix("column_").assign(rating=X[:, 0] + 0.3),
        pd.DataFrame(X, pd.MultiIndex.from_arrays([KINDS, KINDS], names=[*"pq"]), [*"abcde"]),
    ],
)
def test_numbered_labels_and_index_levels_are_no_features(table):
    np.testing.assert_array_equal(read("a.parquet", table.to_parquet).layers["a"], X)


def test_a_column_vector_of_groups_is_no_layer():
    found = read("a.npz", lambda p: np.savez(p, x=X, labels=[0, 1] * 3, groups=np.c_[KINDS]))
    assert list(found.layers) == ["x"]
    assert row_labels.read_row_labels("a.npz", found, "groups").codes.T.tolist() == [KINDS]


def test_parquet_labels_pair_by_their_key_and_never_by_an_unnamed_index():
    features = read("a.npz", lambda p: np.savez(p, x=X, ids=np.arange(1, 7)))

    def labels(table):
        table.to_parquet("y.parquet")
        return row_labels.read_row_labels("y.parquet", features).codes.T.tolist()

    keyed = pd.DataFrame({"image_id": np.arange(1, 7), "labels": KINDS, "x": list(X)})
    assert labels(keyed.iloc[ORDER]) == [KINDS]
    assert labels(pd.DataFrame({"kind": KINDS}, index=[1, 4, 5, 9, 9, 20])) == [KINDS]
    assert labels(pd.DataFrame({"kind": KINDS}).rename_axis("row")) == [KINDS]
    with pytest.raises(UserError, match="may hold old row numbers or the ids"):
        labels(pd.DataFrame({"kind": KINDS}, index=np.arange(1, 7)).iloc[ORDER])


def test_ranks_and_classes_are_not_taken_for_ids():
    np.savez("a.npz", x=X, ids=np.arange(6))
    np.savez("b.npz", x=X, rank=ORDER)
    features = feature_files.read_pair("a.npz", "b.npz")[0]
    pd.DataFrame({"id": range(24), "class_id": np.arange(24) // 2 % 6}).to_csv("y.csv")
    assert row_labels.read_row_labels("y.csv", features).names == ("class_id",)


def test_a_key_with_one_repeat_is_refused_and_not_probed():
    ids = np.array([f"img{i}" for i in range(30)])
    features = read("a.npz", lambda p: np.savez(p, x=np.tile(X, (5, 1)), ids=ids))
    pd.DataFrame({"image_id": [*ids[:0:-1], "img7"], "kind": KINDS * 5}).to_csv("y.csv")
    with pytest.raises(UserError, match="has the id 'img7' 2 times"):
        row_labels.read_row_labels("y.csv", features)


def test_a_table_of_labels_may_be_parquet():
    features = read("a.h5", lambda p: hdf5(p, x=X, ids=IDS))
    pd.DataFrame({"kind": pd.Categorical(KINDS)}, index=IDS)[::-1].to_parquet("y.parquet")
    assert row_labels.read_row_labels("y.parquet", features).codes.T.tolist() == [KINDS]


def test_a_folder_is_read_in_one_kind_of_format():
    pathlib.Path("a").mkdir()
    WIDE.to_csv("a/table.csv")
    assert list(feature_files.read_features("a").layers) == ["table"]
    hdf5("a/old.h5", x=X)
    np.save("a/top.npy", X)
    features = feature_files.read_features("a")
    assert list(features.layers) == ["top"] and "not old.h5" in features.notes[0]


@pytest.mark.parametrize(("name", "write"), WITH_IDS[:4])
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.9, None])
def test_a_cut_or_misnamed_file_gets_one_line(name, write, kept):
    write(name)
    content = pathlib.Path(name).read_bytes()
    damaged = b"id,x\n1,2\n" * 40 if kept is None else content[: int(kept * len(content))]
    with pytest.raises(UserError, match=f"^{name}[^\n]*$"):
        read(name, lambda p: pathlib.Path(p).write_bytes(damaged))


def test_a_mat_file_that_crashes_scipy_gets_one_line():
    scipy.io.savemat("a.mat", {"x": X})
    content = bytearray(pathlib.Path("a.mat").read_bytes())
    content[-X.nbytes - 8] = 0  # the type of the values
    with pytest.raises(UserError, match="^a.mat is truncated, or not in the format[^\n]*$"):
        read("a.mat", lambda p: pathlib.Path(p).write_bytes(content))


def marked(save, attribute):
    def write(path):
        save(path, x=X)
        with h5py.File(path, "r+") as file:
            file["x"].attrs[attribute] = 3

    return write


def unfilled(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (6, 5), "f4")


ROWS = "1.5,2\n2.5,3\n3.5,1\n4.5,2\n"


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.h5", hdf5, "holds no layers"),
        ("a.h5", unfilled, "never filled"),
        ("a.h5", lambda p: hdf5(p, x=np.zeros((6, 3, 4, 4))), "pool or flatten"),
        ("a.h5", marked(hdf5, "pandas_type"), "to_parquet"),
        ("a.h5", lambda p: new_mat(p, x=X), "end in .mat"),
        ("a.mat", marked(new_mat, "MATLAB_object_decode"), "cellstr"),
        ("a.mat", lambda p: old_mat(p, x=X * 1j), "complex128 values"),
        ("a.mat", lambda p: old_mat(p, x=X.T, ids=IDS), "6 ids for 5 rows"),
        ("a.parquet", lambda p: arrow(p, x=[*X[:5], X[5, :2]]), "2 values, not the 5 .* row 5"),
        ("a.parquet", lambda p: arrow(p, x=[*X[:5], None]), "no values in row 5"),
        ("a.parquet", lambda p: arrow(p, x=[*X[:5].tolist(), [None] * 5]), "nan in row 5"),
        ("a.parquet", lambda p: arrow(p, caption=IDS), "no column of features"),
        ("a.parquet", lambda p: WIDE[:0].to_parquet(p), "no rows"),
        ("a.csv", text(""), "is empty"),
        ("a.csv", text(f"My features\nx,y,z\n{ROWS}"), "1 cells on line 1 and 3 on line 2"),
        ("a.csv", text(f"{ROWS}1,2,3\n"), "2 cells on line 1 and 3 on line 5"),
        ("a.csv", text(f"{ROWS}1\n"), "2 cells on line 1 and 1 on line 5"),
        ("a.csv", text(f"{ROWS}1,\n"), "column '1', has no value in row 4"),
        ("a.csv", text(f",2.5\n{ROWS}"), "column '0', has no value in row 0"),
        ("a.csv", text("Title,,\n" + "1.5,2,3\n" * 4), "delete any title"),
        ("a.csv", text(f"x,y\n{ROWS}#N/A,1\n"), "column 'x', has '#N/A' in row 4"),
        ("a.csv", text("x;y\n" + "1,5;2\n" * 4 + "oops;1\n"), "'oops' in row 4"),
        ("a.csv", text("x;y\n" + "1,234;2\n" * 4), "decimals or thousands"),
        ("a.csv", text("0,1\n" + "1,0\n" * 4), "may be a header or a row"),
        ("a.csv", WIDE[::-1].to_csv, "may hold ids, old row numbers"),
        ("a.csv", pd.DataFrame({"id": IDS, "x": list(X)}).to_csv, "lists written out as text"),
        ("a.csv", lambda p: WIDE.to_csv(p, encoding="utf-16"), "save it as CSV UTF-8"),
    ],
)
def test_a_mistake_gets_one_line(name, write, message):
    with pytest.raises(UserError, match=f"^{name}[^\n]*{message}[^\n]*$"):
        read(name, write)


def test_a_missing_library_names_its_extra(monkeypatch):
    hdf5("a.h5", x=X)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UserError, match=r"a.h5 needs h5py .*prh_jax\[hdf5\]"):
        feature_files.read_features("a.h5")


NOISE = np.random.default_rng(1).normal(size=(300, 6)).astype(np.float32)
TALL = pd.DataFrame(NOISE).add_prefix("f")
ACOUSTIC = TALL.set_axis(["loudness", "pitch", "jitter", "onset_strength", "flux", "hnr"], axis=1)


def partly_written(rows, attributes=(), **options):
    def write(path):
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("x", NOISE.shape, "f4", **options)
            dataset[rows] = NOISE[rows]
            dataset.attrs.update(attributes)

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (partly_written(np.s_[:200], chunks=(50, 6)), "partly written, 4 chunks of 6"),
        (partly_written(np.s_[:, :3], chunks=(300, 3), compression="gzip"), "1 chunks of 2"),
        (partly_written(np.s_[:290], chunks=(128, 6)), "10 rows of zeros"),
        (partly_written(np.s_[:200]), "100 rows of zeros"),
        (partly_written(np.r_[:100, 120:300]), "20 rows of zeros"),
        (partly_written(np.s_[:299], fillvalue=-1), r"fill value, -1.0, at \[299, 0\]"),
        (partly_written(np.s_[:], {"_FillValue": NOISE[7, 2]}), r"fill value.* at \[7, 2\]"),
        (partly_written(np.s_[:], {"missing_value": [NOISE[7, 2]]}), r"at \[7, 2\]"),
        (lambda p: hdf5(p, x=np.ma.masked_greater(NOISE, 2).filled()), "marks a missing value"),
        (lambda p: hdf5(p, data=NOISE, mask=NOISE > 2), "marks some features as missing"),
        (lambda p: hdf5(p, x=NOISE, ids=np.r_[:299, np.nan]), "no id in row 299"),
    ],
)
def test_what_is_marked_as_missing_is_not_data(write, message):
    with pytest.raises(UserError, match=f"^a.h5[^\n]*{message}[^\n]*$"):
        read("a.h5", write)


def test_real_zeros_are_data():
    sparse = np.where(np.arange(300)[:, None] < 290, NOISE > 1, 0).astype(np.float32)
    padded = np.where(np.arange(300)[:, None] % 13, NOISE, 0)
    layers = read("a.h5", lambda p: hdf5(p, a=sparse, b=padded)).layers
    np.testing.assert_array_equal([*layers.values()], [sparse, padded])
    whole = partly_written(np.s_[:], chunks=(128, 4), fillvalue=np.nan, maxshape=(None, 6))
    np.testing.assert_array_equal(read("a.h5", whole).layers["x"], NOISE)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": list(X), "id": [*IDS[:5], None]}, "no id in row 5"),
        ({"x": list(X), "id": [*range(5), None]}, "no id in row 5"),
        ({"x": [[True, False]] * 5 + [[True, None]]}, "nan in row 5"),
        ({"x": X[:, 0], "y": [True] * 5 + [None]}, "no value in row 5"),
        ({"x": X[:, 0], "y": [1] * 5 + [None]}, "no value in row 5"),
        ({"caption": IDS, "sentids": [[1, 2]] * 6}, "no column of features"),
    ],
)
def test_a_parquet_null_is_not_data(columns, message):
    with pytest.raises(UserError, match=message):
        read("a.parquet", lambda p: arrow(p, **columns))


@pytest.mark.parametrize(
    ("table", "name", "values"),
    [
        (TALL, "frameTime", np.arange(300) / 100),
        (TALL, "confidence", NOISE[::-1, 0]),
        (ACOUSTIC, "frameTime", NOISE[::-1, 0]),
        (ACOUSTIC, "onset (ms)", NOISE[::-1, 0]),
        (ACOUSTIC, "face_id", np.arange(300) % 3),
        (ACOUSTIC, "Zeit", np.arange(300) % 50 / 100),
        (ACOUSTIC, "recorded", np.abs(NOISE[:, 0]).cumsum()),
    ],
)
@pytest.mark.parametrize("position", [0, 6])
def test_a_column_about_the_rows_is_left_out_with_a_note(table, name, values, position):
    table = table.copy()
    table.insert(position, name, values)
    for features in (read("a.csv", table.to_csv), read("a.parquet", table.to_parquet)):
        np.testing.assert_allclose(features.layers["a"], NOISE, rtol=1e-6)
        assert f"as not features: {name!r}" in features.notes[0]


def test_a_time_is_found_with_no_header():
    features = read("a.csv", lambda p: np.savetxt(p, np.c_[np.arange(300) / 100, NOISE]))
    np.testing.assert_allclose(features.layers["a"], NOISE, rtol=1e-6)


def test_features_with_names_of_their_own_are_kept():
    table = TALL.add_prefix("mfcc_").assign(energy=NOISE[::-1, 0], voiced=NOISE[:, 0] > 0)
    table.index = ["total", *(f"word{i}" for i in range(298)), "totally"]
    np.testing.assert_allclose(read("a.csv", table.to_csv).layers["a"], table.astype(float), 1e-6)


@pytest.mark.parametrize(
    ("name", "how", "index", "message"),
    [
        ("Total", "sum", True, "ends with the row 'Total'"),
        ("Grand total:", "sum", True, "ends with the row 'Grand total:'"),
        ("mean", "mean", True, "ends with the row 'mean'"),
        ("Gesamt", "sum", True, "last row of a.csv is the sum"),
        ("Total", "sum", False, "last row of a.csv is the sum"),
    ],
)
def test_a_summary_row_is_no_sample(name, how, index, message):
    table = TALL.set_axis([f"img{i}" for i in range(300)])
    table.loc[name] = table.agg(how)
    with pytest.raises(UserError, match=message):
        read("a.csv", lambda p: table.round(4).to_csv(p, index=index))


@pytest.mark.parametrize("features", [{"x": list(X)}, WIDE.to_dict("list")])
@pytest.mark.parametrize(
    "other",
    [
        {"sentids": [[i, i + 1] for i in range(6)]},
        {"tokens": [[7] * i for i in range(6)]},
        {"bbox": list(X[:, :4])},
    ],
)
def test_a_list_of_other_things_is_no_layer(features, other):
    found = read("a.parquet", lambda p: arrow(p, **other, **features))
    np.testing.assert_array_equal([*found.layers.values()], [X])
    assert f"as not features: {[*other][0]!r}" in found.notes[0]


def test_integers_may_be_features():
    whole = (8 * X).astype(np.int8)
    found = read("a.parquet", lambda p: arrow(p, centroids=list(X), small=list(whole)))
    np.testing.assert_array_equal([*found.layers.values()], [X, whole])
    found = read("a.parquet", lambda p: arrow(p, counts=whole.tolist(), score=X[:, 0]))
    np.testing.assert_array_equal([*found.layers.values()], [whole])


@pytest.mark.parametrize("axes", [(0, 2, 1), (0, 3, 1, 2)])
def test_a_tensor_column_is_read_as_pyarrow_reads_it(axes):
    stored = NOISE[:200].reshape((50, 8, 3, 1)[: len(axes)]).transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(stored)
    arrow("a.parquet", x=column)
    with contextlib.ExitStack() as stack:
        found = formats.open_arrays(epath.Path("a.parquet"), stack)["x",].load()
    np.testing.assert_array_equal(found, column.to_numpy_ndarray())
    np.testing.assert_array_equal(found, stored)


@pytest.mark.parametrize(
    ("save", "shape"), [(scipy.io.savemat, (60, 1)), (scipy.io.savemat, (1, 60)), (None, (60, 1))]
)
def test_a_few_vectors_may_be_samples_or_features(save, shape):
    vectors = {name: NOISE[:60, i].reshape(shape) for i, name in enumerate(["rt", "age", "x", "y"])}
    with pytest.raises(UserError, match="4 vectors of 60 values, each of which may be a sample"):
        read("features.mat", lambda p: save(p, vectors) if save else new_mat(p, **vectors))


NAMED = TALL.set_axis([f"img {i}" for i in range(300)])
LONG_TABLES = {
    "ids and labels": (NAMED.assign(label="cat", seen=True).to_csv(), True),
    "no header": (TALL.to_csv(header=False, index=False), True),
    "Excel": ("\ufeff" + NAMED.to_csv(sep=";", decimal=",", lineterminator="\r\n"), True),
    "R": (NAMED.to_csv(quoting=2, index_label=False), True),
    "spaces and empty lines": (TALL.to_csv(sep=" ", index=False, lineterminator="\n\n"), True),
    "joined": (2 * pd.DataFrame(NOISE).to_csv(index=False), False),
    "a late quote": (NAMED.rename({"img 250": '"a" b'}).to_csv(sep="\t", quoting=3), False),
    "a late gap": (NAMED.to_csv() + "last,1,2,3,4,5,\n", False),
    "a late NA": (NAMED.to_csv(quoting=2) + "NA,1,2,3,4,5,6\n", False),
    "a late word": (NAMED.to_csv() + "last,1,2,3,4,5,six\n", False),
    "a short row": (NAMED.assign(label="cat").to_csv() + "last,1,2,3,4,5,6\n", False),
    "a long row": (NAMED.to_csv() + "last,1,2,3,4,5,6,7\n", False),
}


@pytest.mark.parametrize("way", LONG_TABLES)
def test_pandas_parses_a_long_table_only_if_that_changes_nothing(way, monkeypatch):
    content, is_regular = LONG_TABLES[way]
    (path := pathlib.Path("a.csv")).write_bytes(content.encode())

    def outcome():
        try:
            columns = formats.open_arrays(epath.Path(path), contextlib.ExitStack())
        except UserError as error:
            return str(error)
        return {key: repr(column.load().tolist()) for key, column in columns.items()}

    assert bool(csv_files._read_regular(path, delimited.read_lines(path, ""))) == is_regular
    found = outcome()
    monkeypatch.setattr(csv_files, "_read_regular", lambda *_: None)
    assert found == outcome()
