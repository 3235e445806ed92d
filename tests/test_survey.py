"""The survey, on feature files and on tiny local models."""

import json
import re
import shutil
import sys
import time

import numpy as np
import oracles
import pandas as pd
import programs
import pytest
from matplotlib.figure import Figure
from PIL import Image
from programs import table
from scipy import stats

from prh_jax import extraction, metrics, report
from prh_jax.analysis import alignment
from prh_jax.errors import UserError
from prh_jax.io.features import feature_files
from prh_jax.studies.model_features import pairs
from prh_jax.studies.survey import figures
from prh_jax.workdir import provenance, tables

ROWS = 256
HOSTILE = "=1+1 <script>a</script>"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_rendering(monkeypatch):
    """Most of a small survey's time. The smoke test renders, in a process of its own."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def survey(workdir, models, **overrides):
    return programs.run("survey:smoke", workdir, models=",".join(map(str, models)), **overrides)


def trained(workdir, name="calibration"):
    rows = table(workdir, name)
    return rows[(rows["state_a"] == "trained") & (rows["state_b"] == "trained")]


def counted(monkeypatch, module, name):
    """Records the arguments of each call."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.fixture
def files():
    """Four models of one world, further from it in turn. Only layer1 holds anything."""
    rng, made = np.random.default_rng(0), {}
    world = rng.normal(size=(ROWS, 6))
    for name, noise in {"x": 0.1, "near": 0.3, "far": 1.5, "new": 0.6}.items():
        junk, error = rng.normal(size=(2, ROWS, 6))
        made[f"{name}.npz"] = {"layer0": junk, "layer1": world + noise * error}
        np.savez(name, **made[f"{name}.npz"])
    return made


@pytest.mark.slow
def test_the_smoke_survey_needs_nothing(tmp_path, drawing):
    out, _ = programs.finish(programs.start("--config=survey:smoke", "--workdir=run"))
    workdir = tmp_path / "run"
    assert "3 of 3 pairs of models are more alike than chance" in out
    assert len(table(workdir, "calibration")) == 3 * 4 + 3  # with three controls; and with words
    assert len(table(workdir, "differences")) == 3 + 3 * 2
    drawn = {path.stem for path in workdir.glob("figures/*.png")}
    assert {"pairs_mutual_knn", "against_size", "against_score_1", "by_layer"} <= drawn
    assert all((workdir / f"figures/{x}.pdf").read_bytes().startswith(b"%PDF") for x in drawn)
    page = (workdir / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}
    assert report.draw(workdir) in out


def test_the_tables_hold_what_the_toolkit_gives(files, tmp_path):
    names = ["x.npz", "far.npz", "near.npz"]
    settings = {"metrics": "mutual_knn,cka", "preprocess": "none,whiten"}
    workdir = survey(tmp_path / "run", names, analysis__permutations=200, **settings)
    rows = trained(workdir).set_index(["model_a", "model_b", "metric", "preprocess"])
    assert "torch" not in json.loads((workdir / "results.json").read_text())["versions"]
    assert len(rows) == 12 and set(rows["point_a"]) == set(rows["point_b"]) == {"layer1"}
    x, far, near = (files[name] for name in names)
    row = rows.loc["x.npz", "near.npz", "mutual_knn", "none"]
    assert row["score"] == pytest.approx(oracles.overlap(x["layer1"], near["layer1"], 10).mean())
    found = metrics.interval(x, near)
    assert (row["low"], row["high"]) == pytest.approx((found.low, found.high))
    whitened = (metrics.preprocess(each["layer1"], "whiten") for each in (x, far))
    score = rows["score"]["x.npz", "far.npz", "cka", "whiten"]
    assert score == pytest.approx(oracles.cka(*whitened), abs=1e-5)

    tested = table(workdir, "differences")
    assert len(tested) == 12
    keys = ["reference", "model_a", "model_b", "metric", "preprocess"]
    row, found = (
        tested.set_index(keys).loc[*names, "cka", "none"],
        metrics.difference(x, far, near, "cka"),
    )
    assert row[["difference", "low", "high"]].tolist() == pytest.approx(
        [found.difference, found.low, found.high]
    )
    assert row["high"] < 0 and row["p_uncorrected"] < row["p_value"] < 0.05


def test_one_more_model_or_metric_computes_only_what_is_new(files, tmp_path, monkeypatch):
    calls = counted(monkeypatch, pairs, "score")
    before = table(survey(tmp_path / "run", ["x.npz", "near.npz"]), "calibration")
    after = table(survey(tmp_path / "run", ["x.npz", "new.npz", "near.npz"]), "calibration")
    assert [(a.model, b.model) for ((a, b),), *_ in calls[1:]] == [
        ("x.npz", "new.npz"),
        ("new.npz", "near.npz"),
    ]
    same = after.iloc[[1]].reset_index(drop=True).assign(p_corrected=before["p_corrected"])
    pd.testing.assert_frame_equal(same, before)
    scored = counted(monkeypatch, alignment, "averaged")
    survey(tmp_path / "run", ["x.npz", "new.npz", "near.npz"], metrics="cka,mutual_knn")
    assert [call[1] for call in scored] == ["cka"] * 3
    shutil.copy("far.npz", "near.npz")
    changed = table(survey(tmp_path / "run", ["x.npz", "near.npz"]), "calibration")
    assert changed["score"].item() < before["score"].item() / 2


def test_a_pairs_arrays_lie_beside_its_stage_and_are_made_again_if_damaged(
    files, tmp_path, monkeypatch
):
    names = ["x.npz", "far.npz", "near.npz"]
    before = table(survey(tmp_path / "run", names), "differences")
    first, second, _ = tmp_path.glob("run/stages/*.npz")
    assert np.load(first)["gaps"].ndim == 1
    first.write_bytes(first.read_bytes()[:100])
    second.unlink()
    calls = counted(monkeypatch, pairs, "score")
    assert table(survey(tmp_path / "run", names), "differences").equals(before)
    assert len(calls) == 2


def test_models_past_the_last_colour_differ_in_line_and_marker():
    names = [f"model{i}" for i in range(50)]
    models = figures.Models(pd.DataFrame({"model": names, "baseline": False}))
    looks = pd.DataFrame(map(models.look, names))
    assert not looks.duplicated(["color", "marker"]).any()
    assert not looks[:21].duplicated(["color", "linestyle"]).any()


@pytest.mark.slow
def test_a_layer_is_prepared_once_for_each_side_that_it_is_on(files, tmp_path, monkeypatch):
    calls = counted(monkeypatch, sys.modules["prh_jax.metrics.svcca"], "top_subspace")
    workdir = survey(tmp_path / "run", files, metrics="svcca", analysis__svcca_dim=3, explain=False)
    assert sum(len(x) == ROWS for x, *_ in calls) == 2 * (3 + 3)  # and not 4 for each of 6 pairs
    expected = float(metrics.svcca(files["far.npz"]["layer1"], files["new.npz"]["layer1"], dim=3))
    assert trained(workdir, "alignment")["score"].iloc[-1] == pytest.approx(expected, abs=1e-5)


def test_files_are_paired_by_id_and_a_twin_gives_the_gain(files, tmp_path):
    ids, order = np.array([f"{i:03}" for i in range(ROWS)]), np.arange(ROWS)[:2:-1]
    np.savez("x", ids=ids, **files["x.npz"])
    np.savez("near", ids=ids[order], **{k: x[order] for k, x in files["near.npz"].items()})
    np.savez("near.untrained", ids=ids, **files["far.npz"])
    workdir = survey(tmp_path / "run", ["x.npz", "near.npz"])
    assert tables.read(workdir / "left_out.csv")["id"].tolist() == ["000", "001", "002"]
    first, second = (row for _, row in table(workdir, "calibration").iterrows())
    expected = oracles.overlap(files["x.npz"]["layer1"][3:], files["near.npz"]["layer1"][3:], 10)
    assert first["score"] == pytest.approx(expected.mean()) and first["n"] == ROWS - 3
    assert (second["state_a"], second["state_b"]) == ("given", "untrained")
    gain = first["score"] - first["chance"] - second["score"] + second["chance"]
    assert 0 < first["gain_low"] < first["gain"] == pytest.approx(gain)


@pytest.mark.parametrize("bare", ["near", "near.untrained"])
def test_a_twin_and_its_model_need_ids_in_both_if_one_has_another_order(files, tmp_path, bare):
    ids = np.array([f"s{i}" for i in range(ROWS)])
    np.savez("x", ids=ids, **files["x.npz"])
    for name in ("near", "near.untrained"):
        np.savez(name, **files["near.npz"], **({} if name == bare else {"ids": ids[::-1]}))
    with pytest.raises(UserError, match=f"^{bare}.npz has no ids"):
        survey(tmp_path / "run", ["x.npz", "near.npz"])


@pytest.mark.slow
def test_twins_may_be_lone_arrays_and_must_have_the_same_layers(files, tmp_path):
    for name, source in {"d": "near", "d.untrained": "far", "d.untrained2": "new"}.items():
        np.save(f"{name}.npy", files[f"{source}.npz"]["layer1"])
    workdir = survey(tmp_path / "run", ["x.npz", "d.npy"])
    assert table(workdir, "calibration")["twins"].tolist() == [0, 2]
    np.save("d.untrained2.npy", np.zeros((ROWS, 2, 6)))
    with pytest.raises(UserError, match="d.untrained2.npy has other layers than d.untrained.npy"):
        survey(workdir, ["x.npz", "d.npy"])


def test_a_feature_file_is_of_no_known_modality():
    modalities = pd.Series({"vit": "image", "bert": "text", "gpt": "text", "mine": "features"})
    given = [("bert", "gpt", 0.9, 0), ("vit", "mine", 0.8, 0), ("vit", "bert", 0.1, 0)]
    rows = pd.DataFrame(given, columns=["model_a", "model_b", "score", "chance"])
    found = pairs.ranked(rows, modalities)[["model_b", "across"]].values.tolist()
    assert found == [["bert", True], ["mine", False], ["gpt", False]]


@pytest.mark.slow
def test_a_confound_is_taken_out_and_blocks_keep_every_sample(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 40, ROWS + 1)
    speakers = np.minimum(np.arange(ROWS + 1) // 8, 31)
    pd.DataFrame({"text": ["a " * x for x in lengths], "speaker": speakers}).to_csv("t.csv")
    for name in "ab":
        np.save(name, rng.normal(size=(ROWS + 1, 6)) + 0.2 * lengths[:, None])
    settings = {"table": "t.csv", "metrics": "cka", "blocks": "speaker", "maps": "ridge"}
    settings["baselines"] = False
    workdir = survey(
        tmp_path / "run", ["a.npy", "b.npy"], preprocess="none,residualize", **settings
    )
    rows = trained(workdir).set_index("preprocess")
    assert rows["score"]["none"] > 0.8 and rows["score"]["residualize"] < 0.06
    assert set(rows["null"]) == {"blocks"} and set(rows["n"]) == {ROWS + 1}
    r2 = table(workdir, "maps").groupby("preprocess")["r2"].mean()
    assert r2["none"] > 0.6 and r2["residualize"] < 0.02


@pytest.mark.slow
def test_a_directed_metric_is_scored_both_ways(files, tmp_path):
    workdir = survey(tmp_path / "run", ["x.npz", "far.npz", "near.npz"], metrics="cycle_knn")
    best = trained(workdir, "alignment").query("point_a == point_b == 'layer1'")
    best = best.set_index(["model_a", "model_b"])
    scores = best["score"] - best["chance"]
    last = table(workdir, "differences").iloc[-1]
    assert len(scores) == 6 and last["reference"] == "near.npz"
    assert last["difference"] == pytest.approx(
        scores["near.npz", "x.npz"] - scores["near.npz", "far.npz"]
    )


def test_a_users_scores_join_the_models(files, tmp_path):
    names, given = list(files), [1.0, 0.9, 0.2, 0.5]
    pd.DataFrame({"model": names, "MMLU $x$": given, "maker": "us"})[::-1].to_csv("scores.csv")
    workdir = survey(tmp_path / "run", names, scores="scores.csv")
    assert table(workdir, "models")["MMLU $x$"].tolist() == given
    rho = stats.spearmanr(given[1:], trained(workdir)["score"][:3]).statistic
    assert (
        f"<td>x.npz</td><td>MMLU $x$</td><td>3</td><td>{rho:.3f}"
        in (workdir / "report.html").read_text()
    )


@pytest.mark.parametrize(
    ("models", "overrides", "message"),
    [
        (["x.npz"], {}, "needs two models or more"),
        (["x.npz", "gone.npz"], {}, "gone.npz does not exist"),
        (["x.npz", "short.npy"], {}, "short.npy has 9 rows and no ids"),
        (["x.npz", "some/model"], {}, "pass --config.table"),
        (["x.npz", "far.npz@text"], {}, "reads no column"),
        (["x.npz", "far.npz"], {"groups": "kind"}, "there is no table"),
        (["x.npz", "far.npz"], {"max_samples": 11}, "Only 11 of 11 samples"),
        (["x.npz", "far.npz"], {"scores": "scores.csv"}, "Line 3 of scores.csv has '1,234'"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(files, tmp_path, models, overrides, message):
    np.save("short.npy", np.ones((9, 2)))
    (tmp_path / "scores.csv").write_text("model;score\nx.npz;1\nfar.npz;1,234\n")
    with pytest.raises(UserError, match=message):
        survey(tmp_path / "run", models, **overrides)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    pytest.importorskip("transformers")
    import tiny_models

    folders = [tmp_path_factory.mktemp(kind) for kind in ("vit", "bert")]
    for kind, folder in zip(("vit", "bert"), folders, strict=True):
        tiny_models.save(kind, folder)
    return folders


@pytest.fixture
def photos(tmp_path):
    """42 photos with two captions each. Every first caption would be a formula and a script."""
    rng = np.random.default_rng(0)
    rows = []
    for i in range(42):
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(f"{i}.png")
        first, second = (" ".join(rng.choice(list("abcdefghij"), 6)) for _ in range(2))
        rows += [(f"{i}.png", f"{HOSTILE} {first}"), (f"{i}.png", second)]
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv("t.csv", index=False)
    return rows


@pytest.mark.slow
def test_a_folder_of_many_classes_is_surveyed_again_and_in_part(networks, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for index, colour in enumerate(rng.integers(20, 236, size=(20, 3))):
        folder = tmp_path / f"{'abcde'[index % 5]} {'fghi'[index // 5]}"
        folder.mkdir()
        for i, noise in enumerate(rng.integers(-3, 4, size=(6, 16, 16, 3))):
            Image.fromarray(np.uint8(colour + noise)).save(folder / f"{i}.png")
    options = {"table": ".", "untrained": False, "baselines": False, "analysis.k": 5}
    workdir = survey(tmp_path / "run", networks, **options)
    first = trained(workdir).iloc[0]
    assert first["null"] == "rows" and first["chance"] < 0.1 and first["score"] > 0.8

    (workdir / "figures").mkdir(exist_ok=True)
    shutil.copy("a f/0.png", workdir / "figures/grid.png")
    shutil.copy("a f/1.png", "a f/0.png")
    survey(workdir, networks, max_samples=60, **options)
    calls = counted(monkeypatch, extraction, "run")
    assert trained(survey(workdir, networks, **options)).iloc[0]["n"] == 120 and not calls


@pytest.mark.slow
def test_another_dtype_gets_features_of_its_own(networks, photos, tmp_path):
    features = []
    for dtype in ("float32", "bfloat16"):
        options = {"dtype": dtype, "untrained": False, "baselines": False}
        workdir = survey(tmp_path / "run", networks, table="t.csv", **options)
        features.append(np.load(workdir / table(workdir, "models")["features"][1])["layer2"])
    assert 1e-4 < np.linalg.norm(features[0] - features[1]) / np.linalg.norm(features[0]) < 0.05


@pytest.mark.slow
def test_models_are_extracted_once_and_a_bad_photo_is_left_out(
    networks, photos, tmp_path, monkeypatch
):
    whole = (tmp_path / "3.png").read_bytes()
    (tmp_path / "3.png").write_bytes(whole[:200])
    (tmp_path / "7.png").unlink()
    calls = counted(monkeypatch, extraction, "run")
    workdir = survey(tmp_path / "run", networks, table="t.csv", texts_per_sample=2)
    assert [len(inputs) for _, inputs in calls] == [40] * 4 + [80] * 4
    assert table(workdir, "left_out")["id"].tolist() == ["3.png", "7.png"]
    assert table(workdir, "calibration")["twins"].tolist() == [0] * 6 + [3] * 3
    models = table(workdir, "models")
    assert models["model"][2:].tolist() == ["pixels", "words"]
    assert models["revision"][:2].tolist() == [
        extraction.inspect_model(x).revision for x in networks
    ]
    assert {"torch", "transformers"} <= set(
        json.loads((workdir / "results.json").read_text())["versions"]
    )
    page = (workdir / "report.html").read_text()
    assert "3.png" in page and "data:image/jpeg" in page
    assert "<script>" not in page and "=1+1 &lt;script&gt;" in page
    assert table(workdir, "neighbours")["text"].str.startswith(f"'{HOSTILE}").all()

    stored = [workdir / name for name in models["features"][:2]]
    images, texts = feature_files.read_pair(*stored)
    assert images.num_stored == texts.num_stored == 40 and images.ids[3] == "4.png"
    expected = extraction.extract(networks[1], [text for _, text in photos[8:10]])["layer2"]
    calls.pop()  # this test's own
    np.testing.assert_allclose(texts.layers["layer2"][3], expected.mean(axis=0), atol=1e-5)

    survey(workdir, networks, table="t.csv", texts_per_sample=2, max_samples=30)
    assert len(calls) == 8
    (tmp_path / "3.png").write_bytes(whole)
    shutil.copy("0.png", "1.png")
    survey(workdir, networks, table="t.csv", texts_per_sample=2)
    assert [len(inputs) for _, inputs in calls[8:]] == [1] * 4 + [2] * 4
    now = feature_files.read_features(stored[0]).layers["layer2"]
    np.testing.assert_array_equal(now[[0, 1, 4]], images.layers["layer2"][[0, 0, 3]])


@pytest.mark.slow
def test_features_of_other_library_versions_are_extracted_again(
    networks, photos, tmp_path, monkeypatch
):
    calls = counted(monkeypatch, extraction, "run")
    for version, extractions in (("1", 2), ("1", 2), ("2", 4)):
        versions = {"transformers": version}
        monkeypatch.setattr(provenance, "extraction_versions", versions.copy)
        workdir = survey(
            tmp_path / "run", networks, table="t.csv", untrained=False, baselines=False
        )
        assert len(calls) == extractions
        results = json.loads((workdir / "results.json").read_text())
        assert results["versions"]["transformers"] == version
        assert sum(name.startswith("extract ") for name in results["seconds"]) == 2


@pytest.mark.slow
def test_the_twins_of_one_architecture_are_different_networks(networks, photos, tmp_path):
    copy = shutil.copytree(networks[1], tmp_path / "copy")
    workdir = survey(tmp_path / "run", [networks[1], copy], table="t.csv", baselines=False)
    rows = table(workdir, "calibration")
    assert rows["score"][0] > 0.99 and (rows["score"][1:] < 0.9).all()
    twins = [
        np.load(file)["layer1"].tobytes() for file in workdir.glob("features/*-untrained-*.npz")
    ]
    assert len(set(twins)) == 6


@pytest.mark.slow
def test_a_kill_loses_one_models_work_at_most(networks, photos, tmp_path, monkeypatch):
    flags = ["--config=survey:smoke", "--config.table=t.csv", "--config.untrained=false"]
    process = programs.start(
        *flags, f"--config.models={networks[0]},{networks[1]}", "--workdir=run"
    )
    while process.poll() is None and not list(tmp_path.glob("run/features/*.json")):
        time.sleep(0.01)
    process.kill()
    process.communicate()
    calls = counted(monkeypatch, extraction, "run")
    workdir = survey(tmp_path / "run", networks, table="t.csv", untrained=False)
    assert str(networks[0]) not in [name for name, _ in calls]
    assert json.loads((workdir / "results.json").read_text())["complete"]


def test_a_model_and_its_column_are_checked_before_any_work(networks, photos, tmp_path):
    pd.read_csv("t.csv").assign(french="le chien").to_csv("two.csv", index=False)
    vit, bert = networks
    for models, message in (
        ([vit, bert], "could read the columns caption and french"),
        ([vit, f"{bert}@frnch"], "did you mean french"),
        ([f"{vit}@caption", bert], "reads image, but the column 'caption'"),
        ([vit, tmp_path / "nowhere"], "nowhere"),
    ):
        with pytest.raises(UserError, match=message):
            survey(tmp_path / "run", models, table="two.csv")
    assert not (tmp_path / "run").exists()
