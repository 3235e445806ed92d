"""Rows that are sharded over devices and hosts give the answers of unsharded ones."""

import json
import math
import os
import re

import h5py
import jax
import numpy as np
import on_sharded
import oracles
import pandas as pd
import programs
import pytest
from on_sharded import ROWS, WIDTH

import prh_jax
from prh_jax import metrics, probes
from prh_jax.backend import choices, devices, memory, sharded


@pytest.fixture(scope="module")
def unsharded():
    """By the compiled search. NumPy's sums in another order, and so sees other ties to rounding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choices, "reading_results_is_cheap", lambda: False)
        return on_sharded.measure(lambda x: x)


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={folder}")
        patch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
        programs.finish(programs.start(folder, devices=8, module="on_sharded"))
    return folder


def check_same(file, expected):
    found = json.loads(file.read_text())
    for name in ("neighbours", "other_clips", "converged"):
        np.testing.assert_array_equal(found[name], expected[name], name)
    # A probe is exact to its tolerance, so a row on the boundary may fall either way.
    assert np.not_equal(found["predicted"], expected["predicted"]).mean() < 0.005
    np.testing.assert_allclose(found["accuracy"], expected["accuracy"], atol=1e-3)
    np.testing.assert_allclose(found["weights"], expected["weights"], atol=0.02)
    for name in (x for x in expected if re.search("cka|knn|tied", x)):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, err_msg=name)
    assert found["tied_share"] > 0 and np.all(found["converged"])
    return found["read"]


@pytest.mark.slow
def test_eight_devices_give_the_unsharded_answers(eight, unsharded):
    assert check_same(eight / "found0.json", unsharded) == list(range(ROWS))


@pytest.mark.slow
def test_no_program_gives_a_device_over_a_quarter_of_the_features(eight):
    held = {}
    for file in eight.glob("*buffer-assignment.txt"):
        shapes = re.findall(r"^ +value: .*: f32\[([\d,]+)\]", file.read_text(), re.MULTILINE)
        sides = [list(map(int, shape.split(","))) for shape in shapes]
        # A probe adds a column for its bias.
        sizes = [math.prod(x) for x in sides if {WIDTH, WIDTH + 1} & set(x)]
        held[file.name] = max(sizes, default=0) / (ROWS * WIDTH)
    for program in ("embed", "jit_search", "compare_linear", "lbfgs", "admm"):
        assert max(share for name, share in held.items() if program in name) >= 1 / 8
    assert not {name: share for name, share in held.items() if share > 1 / 4}


@pytest.mark.slow
def test_two_processes_give_the_unsharded_answers_and_read_their_own_rows(
    tmp_path, unsharded, monkeypatch
):
    address = programs.free_address()
    cache = tmp_path / "compiled"
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache))
    both = [programs.start(tmp_path, address, 2, rank, module="on_sharded") for rank in (0, 1)]
    try:
        for process in both:
            programs.finish(process)
    finally:
        both[1].kill()
    first, second = (check_same(tmp_path / f"found{rank}.json", unsharded) for rank in (0, 1))
    assert first + second == list(range(ROWS)) and len(first) == pytest.approx(ROWS / 2, rel=0.05)
    # A second run would crash on what the first had left there.
    assert not list(cache.glob("*"))


@pytest.mark.slow
@pytest.mark.oracle
def test_compare_shards_what_a_device_cannot_hold_and_gives_the_same_tables(tmp_path, monkeypatch):
    if devices.device_count() == 1:
        pytest.skip("it takes a mesh: --way=gpu")
    a, b = oracles.related(0, n=300)
    np.savez(tmp_path / "a.npz", low=a + 1e8, top=np.tanh(a))
    np.save(tmp_path / "b.npy", b)
    np.save(tmp_path / "labels.npy", b[:, 0] > 0)
    files = {name: next(tmp_path.glob(f"{name}.*")) for name in ("a", "b", "labels")}
    options = {"metrics": "mutual_knn,cka", "analysis__permutations": 19, "analysis__center": True}
    with monkeypatch.context() as patch:
        patch.setattr(memory, "device_capacity", lambda device: 1000)
        divide, shapes = sharded.divide_rows, []
        patch.setattr(sharded, "divide_rows", lambda x: shapes.append(x.shape) or divide(x))
        found = programs.run("compare", tmp_path / "sharded", **files, **options)
    assert shapes.count(b.shape) >= 4  # for the search, its interval, CKA and the probe
    with jax.set_mesh(devices.make_mesh(1)):
        monkeypatch.setattr(choices, "reading_results_is_cheap", lambda: True)
        expected = programs.run("compare", tmp_path / "whole", **files, **options)
    for name in ("alignment", "calibration", "gallery_sizes", "probes"):
        tables = (programs.table(x, name) for x in (found, expected))
        pd.testing.assert_frame_equal(*tables, atol=1e-4 if name != "probes" else 0.01)


def test_a_cluster_of_cpus_with_a_cache_of_its_own_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(choices, "collectives_pair_by_order", lambda: True)
    with pytest.raises(ValueError, match="JAX_ENABLE_COMPILATION_CACHE=false"):
        prh_jax.divide_rows(np.eye(300))


def test_files_are_read_in_place_and_under_any_mesh(tmp_path):
    a, b = oracles.related(0, n=300)
    np.save(tmp_path / "a.npy", a)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        second = prh_jax.divide_rows(file.create_dataset("b", data=b))
    with jax.set_mesh(jax.make_mesh((1, 1), ("x", "y"), devices=jax.devices()[:1])):
        first = prh_jax.divide_rows(np.load(tmp_path / "a.npy", mmap_mode="r"))
        assert metrics.cka(first, b) == pytest.approx(oracles.cka(a, b), abs=1e-5)
        found = metrics.nearest_neighbors(first, similarity="euclidean")
    np.testing.assert_array_equal(found, metrics.nearest_neighbors(a, similarity="euclidean"))
    for metric in (metrics.cycle_knn, metrics.lcs_knn, metrics.edit_distance_knn):
        assert metric(a, second, center=True) == pytest.approx(metric(a, b, center=True))


@pytest.mark.parametrize(
    "use",
    [
        metrics.svcca,
        metrics.rsa,
        metrics.interval,
        metrics.information_imbalance,
        lambda a, b: metrics.calibrate(a, b, metric="procrustes"),
        lambda a, b: metrics.layer_grid(a, b, metric=lambda x, y: 0.0),
        lambda a, b: metrics.preprocess(a, "whiten"),
        lambda a, b: probes.SVMProbe().fit(a, np.arange(len(a)) % 2),
    ],
)
def test_what_needs_every_row_says_so(use):
    x = prh_jax.divide_rows(np.random.default_rng(0).normal(size=(300, 4)))
    with pytest.raises(ValueError, match="needs every row on one device"):
        use(x, x)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_values_that_float32_cannot_hold_are_refused(value):
    x = np.ones((300, 4))
    x[299, 3] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        prh_jax.divide_rows(x)


def test_a_constant_layer_is_named():
    a, b = prh_jax.divide_rows(np.full((300, 4), 7.0)), np.random.default_rng(0).random((300, 4))
    with pytest.warns(RuntimeWarning, match="a is constant"):
        assert np.isnan(metrics.cka(a, b))
