"""`compare` and `survey` on inputs that invite a false finding."""

from pathlib import Path

import numpy as np
import oracles
import pandas as pd
import programs
import pytest
from PIL import Image
from programs import table
from scipy.io import wavfile
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.discoveries import PHOTOS, ROWS, SPEAKERS, Networks, clustered, walks
from prh_jax import metrics, report
from prh_jax.analysis import corrections
from prh_jax.errors import UserError
from prh_jax.io.tables.sample_table import read_samples
from prh_jax.settings.known_metrics import METRICS
from prh_jax.studies.model_features import baselines, sources


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(**models):
    for name, x in models.items():
        np.savez(name, **(x if isinstance(x, dict) else {"top": x}))
    return [f"{name}.npz" for name in models]


def run(study, files, labels=None, **overrides):
    """The trained pairs' rows and the report's lead. `labels` has arrays by field."""
    labels, workdir = labels or {}, Path(f"{study}-run")
    if study == "compare":
        for field, values in labels.items():
            np.save(field, values)
        overrides = {"metrics": "mutual_knn"} | overrides | {x: f"{x}.npy" for x in labels}
        programs.run("compare", workdir, a=files[0], b=files[1], **overrides)
    else:
        if labels:
            pd.DataFrame(labels).to_csv("labels.csv", index=False)
            overrides |= {"table": "labels.csv"} | {x: x for x in labels}
        programs.run("survey", workdir, models=",".join(files), **overrides)
    rows = table(workdir, "calibration")
    trained = (rows["state_a"] == "trained") & (rows["state_b"] == "trained")
    return rows[trained], report.draw(workdir)


def output(study, name):
    return pd.read_csv(f"{study}-run/{name}.csv")


BOTH = pytest.mark.parametrize("study", ["compare", "survey"])


@BOTH
def test_photos_are_not_like_the_wrong_captions(study, capsys):
    rng = np.random.default_rng(0)
    rows, lead = run(study, save(photos=clustered(rng, PHOTOS, 0), texts=clustered(rng, PHOTOS)))
    assert rows[["calibrated", "null", "n"]].values.tolist() == [[0, "repeats", ROWS]]
    assert "no more alike than chance" in lead or "no pair is named the closest" in lead
    assert "photos.npz has 60" in capsys.readouterr().err
    sizes = output(study, "gallery_sizes").query("k == 10")
    np.testing.assert_allclose(sizes["chance"], sizes["score"], atol=0.04)


@pytest.fixture
def widths():
    rng = np.random.default_rng(0)
    world = rng.normal(size=(ROWS, 128))
    related = world[:, :16] + 0.1 * rng.normal(size=(ROWS, 16))
    return world @ rng.normal(size=(128, 256)), related, rng.normal(size=(ROWS, 1024))


@pytest.mark.slow
def test_wide_noise_is_not_the_closest_model(widths):
    reference, related, noise = widths
    assert oracles.cka(reference, noise) > oracles.cka(reference, related)
    _, lead = run("survey", save(x=reference, related=related, noise=noise), metrics="cka")
    assert "1 of 3 pairs" in lead and "x.npz (top) and related.npz (top)" in lead
    tested = output("survey", "differences").iloc[0]
    found = metrics.difference(reference, related, noise, "cka")
    assert tested["low"] > 0 and tested["difference"] == pytest.approx(found.difference)
    assert found.difference == pytest.approx(
        found.score_a - found.chance_a - found.score_b + found.chance_b
    )


@BOTH
def test_wide_noise_is_not_the_best_layer(study, widths):
    reference, layers = widths[0], {"noise": widths[2], "related": widths[1]}
    (row,) = run(study, save(a=reference, b=layers), metrics="cka")[0].to_dict("records")
    assert (row["point_b"], row["p_value"]) == ("related", 1 / 201)
    assert row["score"] == pytest.approx(oracles.cka(reference, layers["related"]), abs=1e-5)
    assert metrics.interval(reference, layers, "cka").best_names == (0, "related")


def test_sharing_only_the_speakers_earns_nothing():
    rng, speaker = np.random.default_rng(0), np.arange(ROWS) // 10
    content = rng.normal(size=(ROWS, 6)) @ rng.normal(size=(6, 32)) / 4
    reference = clustered(rng, speaker, 0) + content
    files = save(x=reference, voices=clustered(rng, speaker, 0.3), content=content)
    rows, lead = run("survey", files, {"blocks": speaker})
    assert rows["score"].iloc[0] > rows["score"].iloc[1]
    assert "x.npz (top) and content.npz (top)" in lead
    assert output("survey", "differences")["high"][0] < 0


@BOTH
def test_a_studys_row_is_the_librarys(study):
    rng = np.random.default_rng(0)
    world = rng.normal(size=(ROWS, 8))
    a, b = ({f"l{i}": world + rng.normal(size=world.shape) for i in range(4)} for _ in "ab")
    (row,) = run(study, save(a=a, b=b))[0].to_dict("records")
    found, against = metrics.interval(a, b), metrics.calibrate(a, b)
    assert (row["point_a"], row["point_b"]) == found.best_names == against.best_names
    assert [row[x] for x in ("score", "low", "high", "chance", "p_value")] == pytest.approx(
        [found.score, found.low, found.high, against.chance, against.p_value]
    )
    assert row["low"] < metrics.interval(a[row["point_a"]], b[row["point_b"]]).low - 0.001


@pytest.mark.slow
def test_among_many_models_only_the_real_pair_is_counted():
    rng = np.random.default_rng(0)
    models = {f"m{i}": rng.normal(size=(96, 8)) for i in range(14)}
    models["m1"] = models["m0"] + rng.normal(size=(96, 8))
    rows, lead = run("survey", save(**models))
    assert (rows["p_value"] <= 0.05).sum() > 2 and "1 of 91 pairs" in lead
    assert rows["p_corrected"].iloc[0] == 1 / 201


def test_the_correction_holds_its_level_among_435_pairs_and_finds_real_ones():
    rng, false = np.random.default_rng(0), []
    for _ in range(400):
        # Skewed nulls, each with its own level and spread.
        scores = rng.gamma(4, size=(435, 101)) * rng.random((435, 1)) + rng.random((435, 1))
        scores[:3, 0] += 40 * scores[:3].std(axis=1)
        found = corrections.westfall_young(scores) <= 0.05
        assert found[:3].all()
        false.append(found[3:].any())
    assert 0.02 <= np.mean(false) <= 0.07


def test_corrections_by_hand():
    found = corrections.holm(np.array([0.04, np.nan, 0.01, 0.03, 0.5]))
    np.testing.assert_allclose(found, [0.09, np.nan, 0.04, 0.09, 0.5])
    scores = np.array([[4, 3, 2, 1], [np.nan] * 4, [7, 7, 7, 7], [30, 10, 20, 40]], float)
    np.testing.assert_allclose(corrections.westfall_young(scores), [0.5, np.nan, 1, 0.5])


@pytest.mark.slow
@pytest.mark.parametrize("twins", [1, 3])
@pytest.mark.parametrize("learnt", [0, 1])
def test_the_gain_is_over_the_strongest_of_three_controls(twins, learnt):
    drawn = Networks(twins, learnt).draw(np.random.default_rng(0))
    for name, sides in zip("ab", drawn, strict=True):
        for i, side in enumerate(sides):
            np.savez(name + ["", ".untrained", ".untrained2", ".untrained3"][i], **side.layers)
    rows, lead = run("survey", ["a.npz", "b.npz"])
    row, controls = rows.iloc[0], output("survey", "calibration")[1:]
    states = controls[["state_a", "state_b"]].values.tolist()
    assert states == [["untrained"] * 2, ["trained", "untrained"], ["untrained", "trained"]]
    (a, *_), (_, *others) = ([side.layers["layer"] for side in sides] for sides in drawn)
    expected = np.mean([oracles.overlap(a, x, 10).mean() for x in others])
    assert controls["score"][2] == pytest.approx(expected, abs=1e-3)
    assert set(controls["twins"]) == {twins}
    strongest = (controls["score"] - controls["chance"]).max()
    assert row["gain"] == pytest.approx(row["score"] - row["chance"] - strongest)
    assert (row["gain_low"] > 0) == bool(learnt) and row["gain_high"] > 0
    assert f"{learnt} of 1 more than with either model untrained" in lead


@pytest.mark.slow
@BOTH
def test_no_sample_is_dropped_for_unequal_blocks(study):
    rng = np.random.default_rng(0)
    a = clustered(rng, SPEAKERS)
    b = a + 0.3 * rng.normal(size=a.shape)
    (row,) = run(study, save(a=a, b=b), {"blocks": SPEAKERS})[0].to_dict("records")
    assert (row["n"], row["p_value"]) == (ROWS, 1 / 201)
    assert row["score"] == pytest.approx(oracles.overlap(a, b, 10).mean())


@pytest.mark.slow
@BOTH
def test_exclude_keeps_neighbours_out_of_their_own_clip(study):
    rng, clip = np.random.default_rng(0), np.arange(ROWS) // 10
    a, b = walks(rng, clip), walks(rng, clip)
    rows, _ = run(study, save(a=a, b=b), {"exclude": clip}, metrics="mutual_knn,cka")
    assert float(metrics.mutual_knn(a, b)) > 0.8 and (rows["calibrated"] == 0).all()
    assert rows["score"].iloc[0] == pytest.approx(float(metrics.mutual_knn(a, b, exclude=clip)))
    assert output(study, "gallery_sizes")["score"].max() < 0.15
    if study == "survey":
        found = output(study, "neighbours").query("rank > 0")
        assert (found["id"] // 10 != found["query"] // 10).all()
    with pytest.raises(UserError, match="label leaves 5 other rows, too few for analysis.k=10"):
        run(study, ["a.npz", "b.npz"], {"exclude": 1 * (np.arange(ROWS) < 5)})


@pytest.mark.slow
def test_the_lead_says_when_word_counts_or_the_embeddings_do_as_well():
    rng = np.random.default_rng(0)
    vocabulary = np.array([f"word{a}{b}" for a in "abcde" for b in "abcdefgh"])
    texts = ["the " + " ".join(rng.choice(vocabulary, 6)) for _ in range(ROWS)]
    pd.DataFrame({"caption": texts}).to_csv("t.csv", index=False)
    counts = TfidfVectorizer(stop_words="english").fit_transform(texts).toarray()
    x, weak, junk = counts + [[[0.05]], [[0.15]], [[9]]] * rng.normal(size=(3, *counts.shape))
    files = save(x=x, weak={"layer0": weak, "layer1": junk})
    rows, lead = run("survey", files, table="t.csv")
    assert rows["model_b"].tolist() == ["weak.npz", "words", "words"]
    assert rows["score"].iloc[1] == pytest.approx(oracles.overlap(x, counts, 10).mean(), abs=2e-3)
    assert "1 of 1 pairs" in lead and "A baseline with no network does as well" in lead
    assert "best layer of weak.npz is layer0" in lead and "embeddings" in lead

    shared = rng.normal(size=(ROWS, 4))
    rows, lead = run("survey", save(a=shared, b=shared + 0.1 * x[:, :4]), table="t.csv")
    assert "does as well" not in lead and "embeddings" not in lead
    assert len(run("survey", files, table="t.csv", baselines=False)[0]) == 1


@pytest.mark.slow
def test_a_baseline_stops_no_survey(monkeypatch):
    monkeypatch.setitem(
        METRICS, "near", metrics.Metric(compare=lambda a, b: -np.abs(a - b).mean(), maximum=0)
    )
    rng = np.random.default_rng(0)
    pd.DataFrame({"text": [f"word{i} here" for i in range(60)]}).to_csv("t.csv", index=False)
    a, noise = rng.normal(size=(2, 60, 4))
    settings = {"table": "t.csv", "metrics": "near,cka", "preprocess": "platonic"}
    rows, lead = run("survey", save(a=a, b=a + noise), analysis__permutations=19, **settings)
    assert rows["score"].isna().tolist() == [False, True, True, False, False, False]
    assert "1 of 1 pairs" in lead and "no network" not in lead


@pytest.mark.slow
@pytest.mark.parametrize("twins", [1, 3])
def test_a_metric_that_needs_equal_widths_still_has_a_gain(twins, monkeypatch):
    near = metrics.Metric(compare=lambda a, b: -np.abs(a - b).mean(), maximum=0)
    monkeypatch.setitem(METRICS, "near", near)
    a, noise, *others = np.random.default_rng(0).normal(size=(2 + 2 * twins, 60, 4))
    save(**{f"{'ab'[i % 2]}.untrained{i}": x for i, x in enumerate(others)})
    files = save(a=a, b=a + 0.1 * noise)
    row = run("survey", files, metrics="near", analysis__permutations=19)[0].iloc[0]
    assert row["gain"] > 0.8
    assert row["gain_low"] > 0 if twins > 1 else np.isnan(row["gain_low"])


def test_pixels_and_spectra_tell_colours_and_pitches_apart(tmp_path):
    rng, kinds = np.random.default_rng(0), np.arange(12) % 3
    for i, kind in enumerate(kinds):
        pixels = 200 * np.eye(3)[kind] + rng.integers(50, size=(20 + i, 30, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"{i}.png")
        tone = np.sin(2 * np.pi * 300 * 3**kind * np.arange(500 + 400 * i) / 16_000)
        wavfile.write(f"{i}.wav", 16_000, np.float32(tone + 0.01 * rng.normal(size=len(tone))) / 2)
    columns = {"image": [f"{i}.png" for i in range(12)], "audio": [f"{i}.wav" for i in range(12)]}
    pd.DataFrame(columns | {"text": "and so on"}).to_csv("t.csv", index=False)
    np.save("mine.npy", rng.normal(size=(12, 4)))
    given = read_samples("t.csv", 1), [sources.open_file("mine", tmp_path / "mine.npy", False)]
    (pixels, spectrum), (note,) = baselines.compute(*given)
    assert (pixels.name, spectrum.name) == ("pixels", "spectrum") and "no baseline words" in note
    for x in (*pixels.layers.values(), spectrum.layers["average"]):
        assert (kinds[np.asarray(metrics.nearest_neighbors(x, k=3))] == kinds[:, None]).all()
