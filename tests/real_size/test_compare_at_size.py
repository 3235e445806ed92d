"""`compare` through the command line, on features shaped like those of ordinary models."""

import csv
import json
import runpy
import signal
import time

import ml_dtypes
import numpy as np
import oracles
import programs
import pytest
from safetensors.numpy import save_file
from scipy import stats
from scipy.spatial.distance import pdist

from prh_jax.errors import UserError

ORACLES = {
    "mutual_knn": lambda a, b: oracles.overlap(a, b).mean(),
    "cka": oracles.cka,
    "unbiased_cka": oracles.u_centred_cka,
    "rbf_cka": lambda a, b: oracles.cka(a, b, kernel="rbf"),
    "svcca": oracles.svcca,
    "procrustes": oracles.procrustes,
    "rsa": lambda a, b: stats.spearmanr(pdist(a, "correlation"), pdist(b, "correlation"))[0],
}


def cycle_knn(a, b):
    back = oracles.neighbours(b)[oracles.neighbours(a)]
    return (back == np.arange(len(a))[:, None, None]).any(axis=(1, 2)).mean()


def residual_stream(seed, rows, layers, width):
    """[rows, layers, width]: each layer adds to the last a view of factors that all seeds share."""
    factors = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
    factors /= np.sqrt(np.arange(1, 65, dtype=np.float32))
    rng = np.random.default_rng(seed)
    steps = rng.standard_normal((rows, layers, width), np.float32)
    for layer in range(layers):
        steps[:, layer] += factors @ rng.standard_normal((64, width), np.float32) * layer / layers
    return steps.cumsum(axis=1, out=steps)


def start(a, b, workdir, *flags):
    files = f"--config.a={a}", f"--config.b={b}"
    return programs.start("--config=compare", *files, f"--workdir={workdir}", *flags, devices=0)


def check_scores(workdir, a, b, pairs):
    """Compares some cells of each metric's grid with float64 NumPy, and checks each headline."""
    grids = programs.table(workdir, "alignment").groupby("metric")["score"]
    for metric, scores in grids:
        grid = scores.to_numpy().reshape(len(a), len(b))
        for i, j in pairs:
            expected = (ORACLES | {"cycle_knn": cycle_knn})[metric](
                a[i].astype(np.float64), b[j].astype(np.float64)
            )
            assert grid[i, j] == pytest.approx(expected, abs=2e-3), (metric, i, j)
    best = programs.table(workdir, "calibration")
    assert ((best["low"] < best["score"]) & (best["score"] <= best["high"])).all()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    np.save(folder / "a.npy", residual_stream(1, 2000, 33, 1024))
    np.save(folder / "b.npy", residual_stream(2, 2000, 25, 768))
    return folder / "a.npy", folder / "b.npy"


@pytest.mark.timeout(1800)
@pytest.mark.simulation
def test_the_default_on_33_and_25_layers_yields_to_ctrl_c_and_resumes(deep, tmp_path):
    # Each run is stopped in the stage after the one that it is allowed to finish.
    for finished in ("read", "mutual_knn", "cka"):
        process = start(*deep, tmp_path)
        try:
            next(line for line in process.stderr if line.startswith(f"{finished}:"))
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=20) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    programs.finish(start(*deep, tmp_path), timeout=1200)
    a, b = (np.load(file, mmap_mode="r").swapaxes(0, 1) for file in deep)
    check_scores(tmp_path, a, b, [(32, 24), (9, 17)])
    assert (programs.table(tmp_path, "calibration")["p_value"] == 1 / 201).all()


@pytest.mark.parametrize(
    ("metric", "shape", "flags"),
    [
        ("svcca", (400, 25, 32), []),
        ("svcca", (400, 13, 64), ["--config.analysis.svcca_dim=20"]),
        ("procrustes", (400, 2, 256), []),
        ("pwcca", (700, 4, 128), []),
    ],
)
def test_many_factorisations_side_by_side_finish(tmp_path, metric, shape, flags):
    files = tmp_path / "a.npy", tmp_path / "b.npy"
    for seed, file in enumerate(files):
        np.save(file, np.random.default_rng(seed).random(shape, np.float32))
    programs.finish(start(*files, tmp_path / "out", f"--config.metrics={metric}", *flags))
    assert programs.table(tmp_path / "out", "calibration")["p_value"].item() > 0.01


@pytest.mark.parametrize(
    "dtype", [np.float16, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.simulation)]
)
def test_massive_activations_in_half_precision_at_width_4096(tmp_path, dtype):
    sides = []
    for seed, width in ((1, 4096), (2, 768)):
        x = residual_stream(seed, 600, 3, width).swapaxes(0, 1)
        x[1, :, [5, 70]] = 2000 + 500 * x[1, :, [5, 70]]  # in every row
        x[2, 17, 9] = 20_000  # in one row
        sides.append(np.ascontiguousarray(x, dtype))
        save_file(dict(zip("xyz", sides[-1], strict=True)), tmp_path / f"{seed}.safetensors")
    flags = f"--config.metrics={','.join(ORACLES)}", "--config.analysis.permutations=19"
    files = tmp_path / "1.safetensors", tmp_path / "2.safetensors"
    programs.finish(start(*files, tmp_path / "out", *flags, "--config.analysis.subsamples=4"))
    check_scores(tmp_path / "out", *sides, [(0, 0), (1, 1), (2, 0)])


def test_duplicates_create_no_alignment(tmp_path):
    rng = np.random.default_rng(0)
    # Both sides repeat rows in sorted order, so ties broken by position would agree.
    a = rng.standard_normal((4, 1024), np.float32).repeat(500, axis=0)
    b = rng.standard_normal((4, 768), np.float32).repeat(500, axis=0)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    flags = "--config.metrics=mutual_knn,cka,svcca,rsa", "--config.analysis.permutations=19"
    programs.finish(start(tmp_path / "a.npy", tmp_path / "b.npy", tmp_path / "out", *flags))
    scores = programs.table(tmp_path / "out", "calibration").set_index("metric")["score"]
    assert scores["mutual_knn"] == pytest.approx(10 / 499, abs=0.005)
    assert scores["svcca"] == pytest.approx(1, abs=1e-4)
    assert scores["cka"] == pytest.approx(oracles.cka(a.astype(float), b.astype(float)), abs=1e-4)
    assert (programs.table(tmp_path / "out", "diagnostics")["tied_share"] == 1).all()


@pytest.mark.simulation
def test_the_features_of_two_pretrained_language_models(tmp_path, real_data):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(programs.TESTS.parent / "examples" / "hugging_face.py"))
    with open(real_data / "flickr8k" / "captions.csv", newline="") as file:
        captions = sorted({row["caption"] for row in list(csv.DictReader(file))[::8]})
    sides = []
    for name in ("distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"):
        try:
            states = example["hidden_states"](name, captions)
        except UserError as error:
            pytest.skip(f"{name} cannot be loaded: {error}")
        np.save(tmp_path / f"{len(sides)}.npy", states)
        sides.append(states.swapaxes(0, 1))
    flags = f"--config.metrics={','.join(ORACLES)}", "--config.analysis.permutations=19"
    programs.finish(start(tmp_path / "0.npy", tmp_path / "1.npy", tmp_path / "out", *flags))
    check_scores(tmp_path / "out", *sides, [(0, 0), (3, 3), (6, 6)])
    notes = json.loads((tmp_path / "out" / "results.json").read_text())["notes"]
    best = programs.table(tmp_path / "out", "calibration").set_index("metric").loc["cka"]
    a, b = (
        side[int(point.removeprefix("layer"))].astype(np.float64)
        for side, point in zip(sides, best[["point_a", "point_b"]], strict=True)
    )
    assert best["unbiased"] == pytest.approx(oracles.u_centred_cka(a, b), abs=2e-3)
    noted = any(note.startswith("CKA is biased upwards") for note in notes)
    assert noted == (best["score"] - best["unbiased"] >= 0.01)
