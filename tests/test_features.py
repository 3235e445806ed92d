import pathlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

from prh_jax.backend import memory
from prh_jax.config import SurveyConfig
from prh_jax.errors import UserError
from prh_jax.io.features import feature_files
from prh_jax.io.labels import row_labels
from prh_jax.studies.model_features import features as survey_features
from prh_jax.studies.survey import study as survey
from prh_jax.workdir import files

# Small whole numbers, which every float type holds exactly.
X = np.arange(6 * 3 * 4, dtype=np.float32).reshape(6, 3, 4)
LAYERS = {"layer10": X[:, 2].copy(), "layer1": X[:, 0].copy(), "layer2": X[:, 1].copy()}
IDS = np.array(["u", "v", "w", "x", "y", "z"])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    if isinstance(content, bytes):
        pathlib.Path(name).write_bytes(content)
    elif name.endswith(".npy"):
        np.save(name, content)
    elif name.endswith(".npz"):
        np.savez_compressed(name, **content)
    elif name.endswith((".pt", ".pth")):
        pytest.importorskip("torch").save(content, name)
    else:
        safetensors.numpy.save_file(content, name)
    return name


def stacked(read):
    return np.stack(list(read.layers.values()), axis=1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "folder"])
def test_one_array_a_layer_in_natural_order(name, dtype):
    layers = {key: layer.astype(dtype) for key, layer in LAYERS.items()}
    if name == "folder":
        for key, layer in layers.items():
            save(f"folder/{key}.npy", layer)
        save("folder/._layer1.npy", b"a Mac's metadata")
        save("folder/notes.txt", b"not features")
    else:
        save(name, layers)
    read = feature_files.read_features(name)
    assert list(read.layers) == ["layer1", "layer2", "layer10"]
    np.testing.assert_array_equal(stacked(read), X)
    assert stacked(read).dtype == (dtype if np.dtype(dtype).kind == "f" else np.float32)


def test_npy_is_mapped_and_split_into_layers():
    read = feature_files.read_features(save("a.npy", X))
    assert list(read.layers) == ["layer0", "layer1", "layer2"]
    assert isinstance(read.layers["layer1"], np.memmap)
    np.testing.assert_array_equal(stacked(read), X)
    read = feature_files.read_features(save("vit.npy", np.asfortranarray(X[:, 0].astype(">f4"))))
    np.testing.assert_array_equal(read.layers["vit"], X[:, 0])
    assert read.layers["vit"].dtype.isnative


def test_a_bucket_file_is_read_from_a_copy(monkeypatch):
    monkeypatch.setattr(files, "is_remote", lambda path: True)
    np.testing.assert_array_equal(stacked(feature_files.read_features(save("a.npy", X))), X)


def test_platonic_rep_files():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    for content in (
        {"feats": x.bfloat16(), "num_params": 7, "mask": torch.ones(6, 9), "ids": IDS.tolist()},
        {"feats": list(x.half().unbind(1))},
        x.double().requires_grad_(),
    ):
        np.testing.assert_array_equal(
            stacked(feature_files.read_features(save("a.pt", content))), X
        )


def test_pt_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="a.pt needs PyTorch"):
        feature_files.read_features(save("a.pt", b""))


class Trap:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("unpickled"),)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt"])
def test_pickles_are_never_unpickled(name):
    objects = np.array([Trap()])
    save(name, objects if name == "a.npy" else {"feats": objects})
    with pytest.raises(UserError, match=f"{name}.* pickled objects"):
        feature_files.read_features(name)
    assert not pathlib.Path("unpickled").exists()


@pytest.mark.parametrize("kept", [0, 20, -20])
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.pt"])
def test_a_truncated_file_is_named(name, kept):
    content = X if name == "a.npy" else LAYERS
    save(name, pytest.importorskip("torch").tensor(X) if name == "a.pt" else content)
    save(name, pathlib.Path(name).read_bytes()[:kept])
    with pytest.raises(UserError, match=f"^{name} is (truncated|damaged)[^\n]*$"):
        feature_files.read_features(name)


def spoiled(value):
    x = X[:, 0].astype(np.float64)
    x[4, 1] = value
    return x


@pytest.mark.parametrize(
    "content, message",
    [
        ({"l": spoiled(np.nan)}, "b.npz, layer 'l', has nan in row 4"),
        ({"l": spoiled(-np.inf)}, "b.npz, layer 'l', has -inf in row 4"),
        ({"l": spoiled(1e300)}, "too large for float32"),
        ({"l": X[:5, 0]}, "a.npy has 6 rows but b.npz, array 'l', has 5; save the same samples"),
        ({"l": X[:, 0].T}, r"transpose b.npz, array 'l', whose shape is \[4, 6\]"),
        ({"l": X[:, 0], "m": X[:5, 0]}, "'l', has 6 rows but b.npz, array 'm', has 5"),
        ({"l": X[:3, 0]}, "too few rows"),
        ({"l": X.swapaxes(0, 1)}, "swap the first two axes"),
        ({"l": X, "m": X}, "pool or flatten"),
        ({"l": X[:, 0, 0]}, r"shape \[6\]"),
        ({"l": X[:, 0, :0]}, "empty"),
        ({"l": X[:, 0] * 1j}, "complex64"),
        ({"ids": IDS}, "holds no layers"),
        ({"l": X[:, 0], "ids": [1, 2, 2, 3, 4, 5]}, "the id '2' 2 times"),
        ({"l": X[:, 0], "ids": IDS[:5]}, "5 ids for 6 rows"),
    ],
)
def test_bad_features_are_named(content, message):
    with pytest.raises(UserError, match=message):
        feature_files.read_pair(save("a.npy", X[:, 0]), save("b.npz", content))


def test_wrong_paths_are_named():
    with pytest.raises(UserError, match="a.npy does not exist"):
        feature_files.read_features("a.npy")
    with pytest.raises(UserError, match="a.pkl is no feature file"):
        feature_files.read_features(save("a.pkl", b""))


def test_memory_is_checked_from_the_header(monkeypatch):
    with open("a.npy", "wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**10)}
        np.lib.format.write_array_header_1_0(stream, header)
    monkeypatch.setattr(memory, "available", lambda: memory.Limit(10 * 2**30, "of free memory"))
    with pytest.raises(UserError, match="needs 16.0 GiB, and the limit is the 10.0 GiB"):
        feature_files.read_pair("a.npy", "a.npy")


@pytest.fixture
def matched():
    """Rows 0, 2, 3 and 5 of a's six, which b holds in another order."""
    save("a.npz", {"l": X[:, 0], "ids": [50, 40, 30, 20, 10, 0]})
    save("b/l.npy", X[[5, 2, 1, 0, 3], 1])
    save("b/ids.npy", np.array([b"0", b"30", b"99", b"50", b"20"]))
    return feature_files.read_pair("a.npz", "b")


def test_rows_are_matched_by_id_in_the_order_of_a(matched):
    a, b = matched
    np.testing.assert_array_equal(a.layers["l"], X[[0, 2, 3, 5], 0])
    np.testing.assert_array_equal(b.layers["l"], X[[0, 2, 3, 5], 1])
    assert a.ids.tolist() == b.ids.tolist() == ["50", "30", "20", "0"]
    assert (len(a), a.num_stored, b.num_stored) == (4, 6, 5)


def test_ids_that_do_not_pair_are_refused(matched):
    with pytest.raises(UserError, match="share 0 ids .*'50' and 'u'"):
        feature_files.read_pair("a.npz", save("c.npz", {"l": X[:, 0], "ids": IDS}))
    save("d/one.npz", {"l": X[:, 0], "ids": IDS})
    save("d/two.npz", {"l": X[:, 0], "ids": IDS[::-1]})
    with pytest.raises(UserError, match="two.npz, array 'ids', differs"):
        feature_files.read_features("d")


@pytest.mark.parametrize(
    "name, content",
    [
        ("kind.npy", np.array([7, 7, 3, 3, 7, 3])),
        ("kind.npy", np.array([[0.5], [np.nan], [2], [2], [0.5], [2]])),
        ("y.npz", {"kind": ["a", "a", "b", "b", "a", "b"]}),
        ("y.npz", {"kind": ["b", "b", "b", "a"], "ids": [0.0, 20.0, 30.0, 50.0]}),
        ("kind.txt", b"a, b\na, b\nc\nc \na, b\nc\n\n\n"),
        ("y.csv", "\ufeffkind\r\nété\r\nété\r\nNa\r\nNa\r\nété\r\nNa\r\n".encode()),
        ("y.csv", b",kind\n0,1\n1,1\n2,0\n3,0\n4,1\n5,0\n"),
        ("y.csv", b"kind;ID;\nb;0;\nb;20;\nc;77;\nb;30;\na;50;\n;;\n"),
        ("y.csv", "id,kind\n0.0,é\n20.0,e\u0301\n30.0,é\n50.0,a\n".encode()),
        ("y.tsv", b"id\tkind\n0\tb\n20\tb\n30\tb\n50\ta"),
    ],
)
def test_labels_follow_the_matched_rows(matched, name, content):
    labels = row_labels.read_row_labels(save(name, content), matched[0])
    assert labels.names == ("kind",)
    assert labels.codes.tolist() == [[0], [1], [1], [1]]


def test_several_targets(matched):
    table = b"pet,size\ncat,1\ncat,1\ncat,2\ndog,2\ndog,1\ndog,2\n"
    labels = row_labels.read_row_labels(save("y.csv", table), matched[0])
    assert labels.names == ("pet", "size")
    assert labels.codes.tolist() == [[0, 0], [0, 1], [1, 1], [1, 1]]
    assert labels.joint.tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("y.csv", b"kind\na\na\nb\nb\na\n", "'kind', which looks like a header, leaving 5 rows"),
        ("y.txt", b"a\na\nb\nb\na\nb\nb\n", "7 rows and no header"),
        ("y.npy", np.zeros(4), "has 4 rows but a.npz has 6"),
        ("y.csv", b"id,kind\n0,a\n20,a\n30,b\n", "lacks 1 of the ids in a.npz, such as '50'"),
        ("y.csv", b"id,kind\n0,a\n0,a\n", "the id '0' 2 times"),
        ("y.csv", b"id,kind\n0,a\n20,\n30,b\n50,b\n", "'kind', has no value in row 1"),
        ("y.csv", b"My labels\nid,kind\n", "1 cells on line 1 and 2 on line 2"),
        ("y.csv", "été".encode("cp1252"), "save it as CSV UTF-8"),
        ("y.npy", np.linspace(0, 1, 6), "differs in every row"),
        ("y.csv", b"\n", "is empty"),
        ("y.xlsx", b"", "use .npy, .npz, .*.csv"),
    ],
)
def test_bad_labels_are_named(matched, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        row_labels.read_row_labels(save(name, content), matched[0])


def test_an_id_column_needs_ids_in_the_features():
    read = feature_files.read_features(save("a.npy", X))
    with pytest.raises(UserError, match="a.npy has no ids"):
        row_labels.read_row_labels(save("y.csv", b"id,kind\n0,a\n"), read)


def test_ids_pair_across_spellings_unless_both_are_used():
    a = save("a.npz", {"l": X[:4, 0], "ids": ["é", "b ", "c", "7"]})
    b = save("b.npz", {"l": X[3::-1, 0], "ids": ["7.0", "c", "b", "e\u0301"]})
    np.testing.assert_array_equal(feature_files.read_pair(a, b)[1].layers["l"], X[:4, 0])
    a = save("a.npz", {"l": X[:4, 0], "ids": ["b", "b ", "c", "d"]})
    b = save("b.npz", {"l": X[3::-1, 0], "ids": ["d", "c", "b ", "b"]})
    np.testing.assert_array_equal(feature_files.read_pair(a, b)[1].layers["l"], X[:4, 0])


def test_tensors_as_models_return_them():
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(X), torch.arange(6)
    for content in (
        {"hidden_states": x.unbind(1), "attentions": None},
        {"hidden_states": x.unbind(1), "attention_mask": torch.ones(6, 9), "model": "vit"},
        {"outputs": {f"block{i}": x[:, i, :, None, None] for i in range(3)}},
        (x, y),
        {"features": x, "labels": y.tolist(), "paths": IDS.tolist()},
        x.to_sparse(),
        torch.nn.Parameter(x),
    ):
        np.testing.assert_array_equal(
            stacked(feature_files.read_features(save("a.pth", content))), X
        )


@pytest.mark.parametrize(
    "shape", [(6, 4, 1, 1), (6, 1, 1, 4), (6, 4, 1), (6, 1, 4), (6, 4, 1, 1, 1)]
)
def test_pooled_axes_are_dropped(shape):
    pooled = X[:, 0].reshape(shape)
    for name, content in (("a.npy", pooled), ("a.npz", {"l": pooled, "m": pooled})):
        for layer in feature_files.read_features(save(name, content)).layers.values():
            np.testing.assert_array_equal(layer, X[:, 0])


def test_feature_maps_are_not_taken_for_layers():
    with pytest.raises(UserError, match="pool or flatten"):
        feature_files.read_features(save("a.npy", X[..., None]))


@pytest.mark.parametrize(
    "labels", [np.arange(6) % 2, np.eye(2)[np.arange(6) % 2], IDS.astype(object)]
)
def test_labels_beside_features_are_not_layers(labels):
    save("a.npz", {"features": X, "labels": labels})
    save("a/features.npy", X)
    save("a/labels.npy", labels)
    for path in ("a.npz", "a"):
        read = feature_files.read_features(path)
        np.testing.assert_array_equal(stacked(read), X)
        assert f"Left out of {path}, as not features: 'labels'" in read.notes[0]


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix(kind):
    scipy.sparse.save_npz("a.npz", kind(X[:, 0]))
    np.testing.assert_array_equal(feature_files.read_features("a.npz").layers["a"], X[:, 0])
    with pytest.raises(UserError, match="a sparse matrix as x.toarray"):
        feature_files.read_features(save("a.npy", kind(X[:, 0])))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8(dtype):
    x = X.astype(getattr(ml_dtypes, dtype))
    with pytest.raises(UserError, match="a.npy holds one-byte values such as float8"):
        feature_files.read_features(save("a.npy", x))
    save("a.safetensors", {f"l{i}": x[:, i].copy() for i in range(3)})
    np.testing.assert_array_equal(
        stacked(feature_files.read_features("a.safetensors")), x.astype(float)
    )
    torch = pytest.importorskip("torch")
    save("a.pt", torch.tensor(X).to(getattr(torch, dtype)))
    np.testing.assert_array_equal(stacked(feature_files.read_features("a.pt")), x.astype(float))


def test_numpy_arrays_in_a_pt_are_named():
    with pytest.raises(UserError, match="^a.pt holds NumPy arrays.*torch.as_tensor"):
        feature_files.read_features(save("a.pt", {"feats": X}))


@pytest.mark.parametrize("version", ["1.13.1", "2.5.1+cu121", "2.6.0", "2.9.1"])
def test_an_unsafe_pytorch_loads_nothing(version, monkeypatch):
    torch = pytest.importorskip("torch")
    save("a.pt", torch.tensor(X))
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(UserError, match="can run code in PyTorch.*torch>=2.10"):
        feature_files.read_features("a.pt")


UNDER_A_LIMIT = """
import resource, sys, psutil
from prh_jax.backend import memory
from prh_jax.io.features import feature_files as features
from prh_jax.errors import UserError
if sys.argv[1].endswith(".pt"):
    import torch
room = psutil.Process().memory_info().vms + 2**24
resource.setrlimit(resource.RLIMIT_AS, (room, room))
for _ in ("with the estimate", "without it"):
    try:
        features.read_features(sys.argv[1])
    except UserError as error:
        print(error)
    memory.check = lambda *_: None
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.pt"])
def test_a_sound_file_is_not_blamed_for_a_lack_of_memory(name):
    x = np.zeros((2**12, 2**12), np.float32)
    x = pytest.importorskip("torch").from_numpy(x) if name == "a.pt" else x
    save(name, x if name == "a.npy" else {"l": x})
    command = [sys.executable, "-c", UNDER_A_LIMIT, name]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.splitlines()
    assert len(lines) == 2
    assert all("ulimit -v" in line and "truncated" not in line for line in lines)


ROWS = np.arange(150 * 2 * 3, dtype=np.float32).reshape(150, 2, 3)


def save_batches(form, size):
    starts = range(0, 150, size)
    if form == "npy":
        for i in starts:
            save(f"a/features_{i}-{i + size}.npy", ROWS[i : i + size])
            save(f"a/ids_{i}-{i + size}.npy", np.arange(150)[i : i + size])
        return "a"
    if form == "npz":
        for i in starts:
            layers = {f"layer{j}": ROWS[i : i + size, j] for j in range(2)}
            save(f"a/batch{i}.npz", layers | {"ids": np.arange(150)[i : i + size]})
        return "a"
    if form == "keys":
        return save("a.npz", {f"arr_{i}": ROWS[i : i + size] for i in starts})
    batches = pytest.importorskip("torch").tensor(ROWS).split(size)
    content = {
        "list": list(batches),
        "outputs": [{"hidden_states": batch.unbind(1)} for batch in batches],
        "hooks": {f"layer{j}": [batch[:, j] for batch in batches] for j in range(2)},
    }
    return save("a.pt", content[form])


@pytest.mark.parametrize("size", [10, 64])
@pytest.mark.parametrize("form", ["npy", "npz", "keys", "list", "outputs", "hooks"])
def test_batches_are_joined_on_request_and_never_silently_layers(form, size):
    path, whole = save_batches(form, size), save("b.npy", ROWS)
    a, _ = feature_files.read_pair(path, whole, batches="a")
    np.testing.assert_array_equal(stacked(a), ROWS)
    assert a.ids is None or a.ids.tolist() == list(map(str, range(150)))
    with pytest.raises(UserError, match="--config.batches=b"):
        feature_files.read_pair(whole, path)


@pytest.mark.parametrize("size", [50, 64])
@pytest.mark.parametrize("form", ["npy", "npz", "keys"])
def test_a_survey_joins_batches_by_the_flag_that_it_advises(form, size):
    models = (save_batches(form, size), save("b.npy", ROWS))
    with pytest.raises(UserError, match=f"pass --config.batches={models[0]} "):
        survey.read(SurveyConfig(models=models))
    inputs = survey.read(SurveyConfig(models=models, batches=models[:1]))
    layers = survey_features.of_file(inputs.models[0], "trained", inputs.rows[models[0]]).load()
    np.testing.assert_array_equal(np.stack([*layers.values()], axis=1), ROWS)
    with pytest.raises(UserError, match="batches names c, which is not one of models"):
        SurveyConfig(models=models, batches=("c",)).validate()


def test_only_what_looks_like_batches_gets_the_note():
    for i in (0, 64):
        save(f"a/features_{i}-{i + 64}.npy", ROWS[i : i + 64, 0])
        save(f"b/layer_{i}.npy", ROWS[:64, 0])
    a, b = feature_files.read_pair("a", "b")
    assert "--config.batches=a" in a.notes[0] and not b.notes


def test_layers_are_not_joined_as_batches():
    for layer in range(2):
        for batch in range(2):
            save(f"a/layer{layer}_batch{batch}.npy", X[:, layer])
    with pytest.raises(UserError, match="not one series of batches"):
        feature_files.read_features("a", batches=True)
    with pytest.raises(UserError, match="differ only in their number of rows"):
        feature_files.read_features(save("a.npz", {"b0": X[:, 0], "b1": X[:, 0, :2]}), batches=True)
