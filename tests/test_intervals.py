"""The estimators by hand. tests/real_size/test_statistics.py simulates their coverage."""

import numpy as np
import oracles
import pandas as pd
import programs
import pytest
from scipy import sparse, stats
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from tiers import slow_but

from prh_jax import metrics
from prh_jax.metrics import intervals
from prh_jax.metrics.intervals import kernel_terms, splits
from prh_jax.metrics.intervals.pair_terms import PairTerms
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.settings.known_metrics import BUILT_IN


def margin(spread, level=0.95):
    return np.ptp(spread.interval(0, level)) / 2


def test_a_count_of_rare_rows_gets_wilsons_interval():
    n, sample = 5000, Sample(np.zeros(5000), np.zeros(5000), 0, None, None, None)
    own = (np.arange(n) < 100) / n
    terms = PairTerms(sample, [np.arange(n)], lambda rows: (own, sparse.csr_array((n, n))))
    expected = stats.binomtest(100, n).proportion_ci(method="wilson")
    assert terms.totals().interval(0.02) == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_pair_terms_give_the_variance_of_a_known_sum(size, form):
    # The sum over pairs of units of (x + y) / 2 + x y, for standard normals, varies by this much.
    count = 30
    exact = count * (count - 1) ** 2 / 4 + count * (count - 1) / 2
    rng, found = np.random.default_rng(0), []
    units = rng.permutation(np.arange(count * size) % count)
    for _ in range(300):
        x = rng.normal(size=count)[units]
        pairs = ((x[:, None] + x) / 2 + x[:, None] * x) * (units[:, None] != units) / size**2
        sample = Sample(x, x, 0, None, units, None)
        batches = [sample.rows_of(part) for part in np.array_split(np.arange(count), 2)]
        terms = PairTerms(sample, batches, lambda rows, h=pairs: (0 * x[rows], form(h[rows])))  # noqa: B023
        found.append(terms.totals().variance()[0])
    assert np.mean(found) == pytest.approx(exact * count / (count - 2), rel=0.08)


@pytest.mark.simulation
@pytest.mark.parametrize(
    "metric", ["cka", "unbiased_cka", "rbf_cka", "rsa", "distance_correlation"]
)
def test_at_large_n_the_variance_is_the_jackknifes(metric):
    a, b = (x[:, :6] for x in oracles.related(0, n=400))
    parts = np.arange(400) // 4
    scores = [metrics.layer_grid(a[parts != i], b[parts != i], metric=metric) for i in range(100)]
    (spread,) = intervals.spreads(a, b, metric, blocks=parts)
    assert spread.variance()[0] == pytest.approx(99 * np.var(scores), rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cka", "unbiased_cka", "rbf_cka", "rsa"])
def test_a_share_of_the_rows_stands_for_them_all(metric, monkeypatch):
    a, b = oracles.related(0, n=1200)
    whole = [margin(spread) for spread in intervals.spreads(a, b, metric, excess=True)]
    monkeypatch.setattr(kernel_terms, "_MOST_ROWS", 600)
    monkeypatch.setattr(kernel_terms, "_BATCH_ENTRIES", 100 * 1200)
    some = [margin(spread) for spread in intervals.spreads(a, b, metric, excess=True)]
    assert some != whole
    assert some == pytest.approx(whole, rel=0.15)


@pytest.mark.parametrize("metric", slow_but(BUILT_IN, "mutual_knn", "cka"))
def test_a_paired_difference_cancels_what_is_shared(metric):
    a, b = oracles.related(0)
    near = b + 0.01 * b.std() * np.random.default_rng(0).normal(size=b.shape)
    # One neighbour a row makes a noisy score, whose variance four splits cannot pin down.
    count = 10 if metric == "information_imbalance" else 4
    first, second = (intervals.spreads(a, x, metric, subsamples=count)[0] for x in (b, near))
    assert 0 < margin(first, 0.5) < margin(first) < 0.2
    assert margin(first - second) < (1.01 if metric == "cycle_knn" else 0.5) * margin(first)


def test_a_ccas_spread_is_that_at_its_own_score():
    """Fisher's z gives a correlation the same variance at any level, so it is the oracle."""
    z = 0.02 * np.random.default_rng(0).normal(size=(500, 4, 1))
    in_quarters = np.tanh(np.arctanh(0.9) + z).repeat(2, axis=2)
    rescaled = splits._rescaled_to(0.5, in_quarters)
    assert rescaled.std() == pytest.approx(np.tanh(np.arctanh(0.5) + z).std(), rel=0.01)


def test_too_few_clips_or_rows_give_no_interval():
    a, b = oracles.related(0)
    assert intervals.spreads(a, b, "cka", blocks=np.arange(200) // 25) == [None]
    assert intervals.spreads(a[:40], b[:40], "pwcca", excess=True) == [None, None]


def compare(folder, a, b, **overrides):
    np.save(folder / "a.npy", a)
    np.save(folder / "b.npy", b)
    sides = {"a": folder / "a.npy", "b": folder / "b.npy", "analysis__permutations": 19}
    return programs.run("compare", folder / "out", **sides, **overrides)


@pytest.mark.slow
def test_a_biased_score_points_to_the_unbiased_one(tmp_path):
    rng = np.random.default_rng(0)
    a, b = (
        rng.normal(size=(100, 8)) @ rng.normal(size=(2, 8, 256))
        + rng.normal(size=(2, 100, 256)) * 5
    )
    out = compare(tmp_path, a, b, metrics="cka,unbiased_cka,procrustes")
    rows = programs.table(out, "calibration").set_index("metric")
    biased, unbiased = rows["score"][["cka", "unbiased_cka"]]
    assert rows["unbiased"]["cka"] == pytest.approx(unbiased, abs=1e-5)
    page = (out / "report.html").read_text()
    assert f"it gives {biased:.3f} where the unbiased estimator gives {unbiased:.3f}" in page
    assert "Procrustes is biased upwards on 100 rows" in page


@pytest.mark.slow
def test_a_score_on_many_rows_draws_no_note(tmp_path):
    out = compare(tmp_path, *oracles.related(0, n=3000), metrics="cka")
    assert "biased upwards" not in (out / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("subjects", [24, 3])
def test_probes_hold_out_whole_groups(tmp_path, subjects):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(subjects), rng.integers(10, 40, subjects))
    label = rng.permutation(np.arange(subjects) % 2)[subject]
    x = 2 * rng.normal(size=(subjects, 32))[subject] + rng.normal(size=(len(subject), 32))
    files = {name: tmp_path / f"{name}.csv" for name in ("labels", "groups")}
    pd.DataFrame({"label": label}).to_csv(files["labels"], index=False)
    pd.DataFrame({"subject": [f"s{each:02}" for each in subject]}).to_csv(
        files["groups"], index=False
    )
    out = compare(tmp_path, x, x, metrics="cka", **files)
    found = programs.table(out, "probes").iloc[0]
    if subjects == 3:
        assert found["folds"] == "plain"
        assert "Set num_folds=3 to hold out whole groups" in (out / "report.html").read_text()
        return
    oracle = make_pipeline(StandardScaler(), LinearSVC())
    folds = GroupKFold(5, shuffle=True, random_state=0)
    expected = cross_val_score(oracle, x, label, groups=subject, cv=folds).mean()
    assert found["folds"] == "grouped"
    assert found["accuracy"] == pytest.approx(expected, abs=0.03) and expected < 0.8
