import numpy as np
import oracles
import programs
import pytest
import study_checks
from programs import table

from prh_jax import report
from prh_jax.errors import UserError
from prh_jax.workdir import ownership, tables

HOSTILE = "=1+1<script>$x^$"


@pytest.fixture
def pair(tmp_path):
    """Two files whose only related layers are `HOSTILE` and layer1."""
    a, b = oracles.related(0, dim_b=12)
    noise = np.random.default_rng(0).normal(size=(2, 200, 12))
    np.savez(tmp_path / "a.npz", **{"007": noise[0], HOSTILE: a, "flat": np.ones((200, 12))})
    np.save(tmp_path / "b.npy", np.stack([noise[1], b], axis=1))
    np.save(tmp_path / "labels.npy", a[:, 0] > 0)
    return {"a": tmp_path / "a.npz", "b": tmp_path / "b.npy"}


def test_the_planted_pair_is_found_and_names_stay_text(pair, tmp_path, drawing):
    workdir = programs.run("compare", tmp_path / "run", labels=tmp_path / "labels.npy", **pair)
    page = study_checks.check_contract(workdir, ["probes", "alignment", "calibration"])
    assert "<script>" not in page and "&lt;script&gt;" in page and "is constant" in page

    best = table(workdir, "calibration").set_index("metric")
    assert set(best["point_a"]) == {f"'{HOSTILE}"} and set(best["point_b"]) == {"layer1"}
    assert set(tables.read(workdir / "alignment.csv")["point_a"]) == {"007", HOSTILE, "flat"}
    a, b = oracles.related(0, dim_b=12)
    assert best["score"]["cka"] == pytest.approx(oracles.cka(a, b), abs=1e-5)
    np.testing.assert_allclose(best["p_value"], 1 / 201)

    sizes = table(workdir, "gallery_sizes").set_index(["n", "k"])["score"]
    assert sizes.index.tolist() == [(100, 10), (100, 1), (200, 10), (200, 2)]
    assert sizes[200, 2] == pytest.approx(oracles.overlap(a, b, 2).mean(), abs=1e-6)
    accuracy = table(workdir, "probes").set_index("point")["accuracy"]
    assert accuracy[f"'{HOSTILE}"] > 0.9 and accuracy["007"] < 0.65


def test_a_changed_file_is_read_again(pair, tmp_path):
    for shift, significant in ((0, True), (1, False)):
        np.save(pair["b"], np.roll(np.load(pair["b"]), shift, axis=0))
        workdir = programs.run("compare", tmp_path / "run", metrics="mutual_knn", **pair)
        assert (table(workdir, "calibration")["p_value"].item() <= 0.05) == significant


def test_a_refused_rerun_leaves_the_report_true(pair, tmp_path):
    workdir = programs.run("compare", tmp_path / "run", metrics="mutual_knn", **pair)
    with pytest.raises(UserError):
        programs.run("compare", workdir, analysis__k=199, **pair)
    ownership.write(workdir, {"figures/stale.png": b""})
    report.draw(workdir)
    assert "use k = 10 " in (workdir / "report.html").read_text()
    assert not (workdir / "figures" / "stale.png").exists()


def test_impossible_jobs_name_the_files(pair, tmp_path):
    np.save(tmp_path / "blocks.npy", np.zeros(200, int))
    with pytest.raises(UserError, match="blocks.npy: .* leave nothing to permute"):
        programs.run("compare", tmp_path / "run", blocks=tmp_path / "blocks.npy", **pair)
    with pytest.raises(UserError, match="a.npz and .*b.npy have 200 paired rows: too few"):
        programs.run("compare", tmp_path / "run", analysis__k=199, **pair)
    np.save(tmp_path / "tall.npy", np.ones((20_000, 2)))
    with pytest.raises(UserError, match="tall.npy: RSA is quadratic .* 16,384 rows"):
        programs.run(
            "compare", tmp_path / "run", metrics="rsa", **dict.fromkeys("ab", tmp_path / "tall.npy")
        )


@pytest.mark.slow
def test_a_real_sweep(pair, tmp_path):
    flags = ["--config=compare", *(f"--config.{side}={path}" for side, path in pair.items())]
    flags += ["--config.metrics=mutual_knn", "--sweep=seed=0,1", f"--workdir={tmp_path / 'sweep'}"]
    programs.finish(programs.start(*flags, module="prh_jax.sweep"))
    merged = table(tmp_path / "sweep", "calibration")
    assert merged["seed_a"].tolist() == [0, 1] and merged["score"].nunique() == 1
    assert "2 of 2 points finished" in (tmp_path / "sweep" / "report.html").read_text()
