"""What two layers agree about: in the library, and in the reports of `compare` and `survey`."""

import html

import numpy as np
import pandas as pd
import programs
import pytest
import scipy
from matplotlib.figure import Figure
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from benchmarks import explanations
from benchmarks.explanations import Draw
from prh_jax import analysis, metrics
from prh_jax.analysis.explanation import by_label, carriers, tables
from prh_jax.analysis.explanation.halves import Halves
from prh_jax.io.labels.row_labels import RowLabels
from prh_jax.io.tables.sample_table import Column, Samples
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.studies.compare import inputs as compare_inputs
from prh_jax.studies.survey import labels

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def equal(trial=0):
    a, b, options = explanations.EQUAL["noisy views"](Draw(trial))
    return a, b, options["labels"]


def test_agreement_is_each_rows_overlap_and_a_labels_score_their_mean():
    a, b, codes = equal()
    why = analysis.explain(a, b, pd.Series(np.array(list("uvwxyz"))[codes], name="letter"), 7)
    lists = (NearestNeighbors(metric="cosine").fit(x).kneighbors(None, 7, False) for x in (a, b))
    expected = np.array([len({*x} & {*y}) / 7 for x, y in zip(*lists, strict=True)])
    np.testing.assert_allclose(why.rows["agreement"], expected)
    table = why.by_label
    assert table["label"].tolist() == list("uvwxyz") and set(table["column"]) == {"letter"}
    np.testing.assert_allclose(table["score"], pd.Series(expected).groupby(codes).mean())
    np.testing.assert_allclose(table["chance"], 7 / 599)
    assert (table["low"] < table["score"]).all() and (table["score"] < table["high"]).all()
    assert len(why.plot(Figure().subplots()).containers) == 6


def test_one_label_for_all_rows_has_the_scores_own_interval():
    a, b, _ = equal()
    (row,) = analysis.explain(a, b, np.zeros(600, int)).by_label.itertuples()
    whole = metrics.interval(a, b)
    assert (row.score, row.low, row.high) == pytest.approx((whole.score, whole.low, whole.high))
    assert np.isnan(row.p_value)


def test_a_quantity_is_cut_into_ranges_and_a_rare_label_has_no_interval():
    a, b, _ = equal()
    given = {"age": np.arange(600.0), "odd": np.arange(600) < 4}
    table = analysis.explain(a, b, given).by_label.set_index("label")
    assert list(table.index[:2]) == ["0 to 119", "120 to 239"] and set(table["n"][:5]) == {120}
    assert table["low"].isna().tolist() == [False] * 6 + [True]


@pytest.mark.parametrize("kind", explanations.PLANTED)
def test_what_was_planted_is_recovered(kind):
    assert explanations.recovered(kind, 3) == 1


def test_a_group_is_told_of_the_model_that_has_it():
    a, b, _ = equal()
    b[:50] = b[:50] / 3 + 3 * np.random.default_rng(0).normal(size=32)
    why = analysis.explain(a, b)
    assert not why.only_a and len(set(why.only_b[0]) ^ set(range(50))) <= 3
    (group,) = why.groups.itertuples()
    assert group.cohesion_b > 0.9 and group.cohesion_a == pytest.approx(group.chance, abs=0.05)
    assert set(np.flatnonzero(why.to_frame()["only_b"] == 0)) == set(why.only_b[0])


def test_a_shared_direction_has_its_samples_at_its_ends():
    rng = np.random.default_rng(0)
    size, (a, b) = rng.normal(size=600), rng.normal(size=(2, 600, 16))
    a[:, 3], b[:, 9] = size, -size
    first = analysis.explain(a, b).directions.iloc[0]
    assert first["kind"] == "shared" and first["correlation"] > 0.9
    assert abs(first["vector_a"][3]) > 0.95 and abs(first["vector_b"][9]) > 0.95
    ends = sorted(size[first[end]].mean() for end in ("low_rows", "high_rows"))
    assert ends[0] < -2 and ends[1] > 2


@pytest.mark.parametrize("case", ["the same", "rotated", "constant", "one unit each"])
def test_layers_with_nothing_between_them_yield_no_story(case):
    a, _, codes = equal()
    rotation = scipy.stats.ortho_group.rvs(32, random_state=0)
    others = {"the same": a, "rotated": 1e6 * a @ rotation, "constant": np.ones_like(a)}
    pair = (a, others[case]) if case in others else (a[:, :1], 2 * a[:, :1])
    why = analysis.explain(*pair, codes, similarity="euclidean")
    assert why.groups.empty and set(why.directions["kind"]) <= {"shared"}
    assert not (why.by_label["p_value"] <= 0.05).any()


@pytest.mark.parametrize("cause", ["unit", "column", "quantity", "norm"])
def test_the_carrier_of_an_alignment_is_named(cause):
    rng = np.random.default_rng(0)
    speaker, length = rng.integers(30, size=600), rng.uniform(1, 9, size=600)
    a, b = rng.normal(size=(2, 600, 16))
    if cause == "unit":
        a[:, 2] = b[:, 5] = 100 * rng.normal(size=600)
    elif cause == "column":
        a, b = (x + 3 * rng.normal(size=(30, 16))[speaker] for x in (a, b))
    else:
        a, b = (x / 10 + length[:, None] * rng.normal(size=16) for x in (a, b))
    given = {"speaker": speaker} | ({} if cause == "norm" else {"length": length})
    found = analysis.explain(a, b, given, similarity="euclidean").carriers.query("share > 0.5")
    expected = {"unit": "units 2 and 5", "column": "speaker", "quantity": "length"}
    assert expected.get(cause, "a") in set(found["cause"])
    assert ("speaker" in set(found["cause"])) == (cause == "column")


def test_an_alignment_of_many_factors_has_no_carrier():
    a, b, codes = equal()
    assert analysis.explain(a, b, codes).carriers["share"].max() < 0.25


@pytest.mark.parametrize("dependence", ["exclude", "repeats", "frames"])
def test_rows_that_depend_on_each_other_make_no_carrier(dependence):
    rng, clips = np.random.default_rng(0), np.arange(400) // 5
    a, b = rng.normal(size=(400, 8)) + 0.3 * rng.normal(size=(2, 400, 8))
    if dependence != "exclude":
        jitter = 0.01 * (dependence == "frames")
        a, b = (x[clips] + jitter * rng.normal(size=x.shape) for x in (a, b))
    given = {"exclude": {"exclude": clips}, "repeats": {}, "frames": {"blocks": clips}}[dependence]
    found = analysis.explain(a, b, rng.integers(8, size=400), **given).carriers
    assert len(found) == 4 and found["share"].max() < 0.4


def test_a_quantity_is_a_carrier_across_a_few_large_blocks_too():
    rng = np.random.default_rng(0)
    length = rng.uniform(1, 9, size=600)
    a, b = (x / 10 + length[:, None] * rng.normal(size=16) for x in rng.normal(size=(2, 600, 16)))
    why = analysis.explain(a, b, length, similarity="euclidean", blocks=np.arange(600) % 20)
    assert "labels" in set(why.carriers.query("share > 0.5")["cause"])


def test_noise_has_no_carrier():
    for seed in range(8):
        a, b = np.random.default_rng(seed).normal(size=(2, 200, 16))
        sample = Sample(a, b, seed, None, None, None)
        assert carriers.table(sample, {}, "mutual_knn", {}).empty


def test_the_one_unit_that_varies_carries_everything():
    a = np.column_stack([np.random.default_rng(0).normal(size=100), np.ones(100)])
    found = carriers.table(Sample(a, a, 0, None, None, None), {}, "cka", {})
    assert found.set_index("kind")["share"]["unit"] == 1


def test_rows_that_tie_for_the_least_agreement_come_from_all_over_the_file():
    a, b = np.random.default_rng(0).normal(size=(2, 600, 16))
    _, (keys, rows), *_ = tables._sets(analysis.explain(a, b), a, b, seed=0)
    assert keys["end"] == "low" and 0.3 < (rows < 300).mean() < 0.7


def test_ranges_of_timestamps_have_names_of_their_own():
    (column,) = by_label.as_columns(1.7e9 + np.arange(100) * 0.5, 100).values()
    assert len(set(column.names)) == 5


def test_two_files_columns_of_one_name_are_both_explained():
    def labelled(codes):
        return RowLabels(np.c_[codes], ("label",), classes=(["x", "y"],))

    given = {"labels": [0, 0, 1, 1], "groups": [0, 1, 0, 1], "blocks": [0, 0, 1, 1]}
    found = compare_inputs._columns({role: labelled(x) for role, x in given.items()})
    assert {name: "".join(x) for name, x in found.items()} == {
        "label": "xxyy",
        "label (groups)": "xyxy",
    }


def test_the_halves_keep_blocks_whole_and_test_them_as_scipy_tests_their_means():
    rng, units = np.random.default_rng(0), np.arange(200) // 4
    halves, values = Halves.of(units, rng), rng.normal(0.1, size=200)
    assert not set(units[halves.explored]) & set(units[halves.held_out])
    expected = scipy.stats.ttest_1samp(values.reshape(50, 4).mean(1), 0, alternative="greater")
    assert halves.p_above_zero(values, np.arange(200)) == pytest.approx(expected.pvalue)


def test_words_mark_a_set_as_a_g_test_says():
    has = np.zeros((200, 3))
    has[:14, 0] = has[30:40, 0] = has[::2, 1] = has[20:, 2] = 1
    table = [[14, 6], [10, 170]]
    assert scipy.stats.chi2_contingency(table, False, "log-likelihood").statistic > 15.1
    words = scipy.sparse.csr_matrix(has), ["dog", "the", "cat"]
    assert tables._marking_words(np.arange(20), *words) == "dog"
    assert tables._marking_words(np.arange(100, 120), *words) == ""


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (np.arange(50), {}, "50 rows are too few to explain with k=10; give at least 64"),
        (np.arange(600), {"blocks": np.arange(600) // 60}, "10 blocks or distinct rows"),
        (np.arange(600), {"labels": np.arange(5)}, "expected one label a row"),
    ],
)
def test_what_cannot_be_explained_gets_one_line(rows, options, message):
    a, b, _ = equal()
    with pytest.raises(ValueError, match=message):
        analysis.explain(a[rows], b[rows], **options)


def test_a_tables_columns_are_classes_quantities_or_lengths():
    def column(modality, cells):
        return Column(modality, tuple(cells), tuple((cell,) if cell else () for cell in cells))

    columns = {
        "id": column("other", [str(i) for i in range(12)]),
        "speaker": column("other", ["007", "8", ""] * 4),
        "age": column("other", [str(20 + i) for i in range(12)]),
        "caption": column("text", ["x" * (i + 1) for i in range(12)]),
    }
    found = labels.of(Samples(tuple("abcdefghijkl"), columns))
    assert {name: x[:3].tolist() for name, x in found.items()} == {
        "speaker": ["007", "8", "(empty)"],
        "age": [20.0, 21.0, 22.0],
        "the length of caption": [1.0, 2.0, 3.0],
    }


def page_of(workdir):
    return html.unescape((workdir / "report.html").read_text())


@pytest.mark.slow
def test_compare_says_when_the_speaker_carries_the_alignment(tmp_path):
    rng = np.random.default_rng(0)
    speaker = rng.integers(12, size=300)
    for name in "ab":
        x = rng.normal(size=(300, 16)) + 2 * rng.normal(size=(12, 16))[speaker]
        np.save(tmp_path / f"{name}.npy", x)
    (tmp_path / "who.csv").write_text("speaker\n" + "".join(f"=00{i}\n" for i in speaker))
    given = {name: tmp_path / f"{name}.npy" for name in "ab"}
    workdir = programs.run("compare:smoke", tmp_path / "run", **given, labels=tmp_path / "who.csv")
    assert "Most of this alignment is carried by speaker (" in page_of(workdir)
    assert "'=000" in set(programs.table(workdir, "explained_labels")["label"])
    score = programs.table(workdir, "calibration")["score"].item()
    assert programs.table(workdir, "explained_rows")["agreement"].mean() == pytest.approx(score)

    np.save(tmp_path / "b.npy", rng.normal(size=(300, 16)))
    unrelated = programs.run("compare:smoke", tmp_path / "unrelated", **given)
    assert "agrees and disagrees" not in page_of(unrelated)


@pytest.mark.slow
@pytest.mark.usefixtures("drawing")
def test_a_survey_shows_the_photos_and_words_of_a_private_group(tmp_path):
    a, b, _ = (x[:400] for x in equal())
    a[:40] = a[:40] / 3 + 3 * np.random.default_rng(0).normal(size=32)
    lines = ["image,caption"]
    for i in range(400):
        Image.new("RGB", (8, 8), (i % 256, 0, 0)).save(tmp_path / f"{i}.png")
        lines.append(f"{i}.png,a {'<b>snowy' if i < 40 else 'plain'} scene n{i}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    for name, x in (("seeing", a), ("reading", b)):
        np.save(tmp_path / f"{name}.npy", x)
    models = f"{tmp_path}/seeing.npy,{tmp_path}/reading.npy"
    options = {"table": tmp_path / "table.csv", "models": models, "baselines": False}
    workdir = programs.run("survey:smoke", tmp_path / "run", **options)
    assert "Only seeing.npy groups “b, snowy”" in page_of(workdir)
    assert "<b>" not in (workdir / "report.html").read_text()
    shown = programs.table(workdir, "explained_samples").query("finding == 'group'")
    assert shown["text"].str.contains("snowy").all()
    assert set(shown["id"]) <= set(np.load(workdir / "thumbnails.npz")["ids"])
