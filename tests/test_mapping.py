"""The stage that writes `maps.csv`, alone and in `compare`."""

import numpy as np
import programs
import pytest
import scipy.stats
import study_checks

from prh_jax import maps
from prh_jax.analysis import map_intervals, mapping
from prh_jax.analysis.alignment import Side
from prh_jax.errors import UserError


def related(n, seed=0, noise=0.7):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(n, 6))
    return shared + noise * rng.normal(size=(n, 6)), shared[:, :4] + noise * rng.normal(size=(n, 4))


def side(**layers):
    return Side("model", "trained", 0, layers)


def test_one_pair_gives_what_the_toolkit_gives():
    a, b = related(200)
    table = mapping.evaluate(side(x=a), side(y=b), ["ridge", "orthogonal"], seed=3)
    assert len(table) == 4 and set(table["gallery"]) == {40} and set(table["chosen_on"]) == {0}
    for row in table.itertuples():
        pair = (a, b) if row.direction == "a_to_b" else (b, a)
        expected = maps.cross_validate(*pair, row.kind, seed=3)
        assert row.r2 == pytest.approx(expected.r2.mean(), abs=0.01)
        assert (row.recall_5, row.chance_5) == pytest.approx((expected.recall[5].mean(), 5 / 40))
        wilson = scipy.stats.binomtest(round(row.recall_5 * 200), 200).proportion_ci(0.95, "wilson")
        assert row.recall_5_low < wilson.low + 1e-3 and row.recall_5_high > wilson.high - 1e-3


@pytest.mark.parametrize("found", [0, 1, 70, 200])
def test_a_recall_of_independent_rows_has_wilsons_interval(found):
    share, z = found / 200, scipy.stats.norm.ppf(0.975)
    ours = map_intervals.wilson(share, share * (1 - share) / 200, z, rows=200, draws=200)
    assert ours[1:] == pytest.approx(
        scipy.stats.binomtest(found, 200).proportion_ci(0.95, "wilson")
    )


@pytest.mark.parametrize("folds", [3, 5, 12])
def test_a_perfect_map_has_an_interval_at_any_number_of_folds(folds):
    a, _ = related(60)
    row = mapping.evaluate(side(x=a), side(y=a), ["orthogonal"], folds=folds).iloc[0]
    assert (row.r2_low, row.r2_high, row.recall_1_high) == pytest.approx((1, 1, 1))
    assert 0.9 < row.recall_1_low < 1


def test_tested_rows_have_no_say_in_the_pair():
    a, b = related(200)
    aside = mapping.set_aside(np.arange(200), seed=0)
    noise = np.random.default_rng(1).normal(size=b.shape)
    only_aside, only_tested = noise.copy(), b.copy()
    only_aside[aside], only_tested[aside] = b[aside], noise[aside]
    layers = side(only_tested=only_tested, only_aside=only_aside)
    row = mapping.evaluate(side(x=a), layers, ["ridge"]).iloc[0]
    assert (row.point_b, row.n, row.chosen_on) == ("only_aside", 150, 50) and row.r2 < 0
    given = mapping.evaluate(side(x=a), layers, ["ridge"], points=("x", "only_tested")).iloc[0]
    assert given.n == 200 and given.r2 > 0.15


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 4])
def test_intervals_cover_the_mean_over_samples(copies):
    groups = np.repeat(np.arange(200), copies)
    samples = (related(200, seed) for seed in range(60))
    rows = [
        mapping.evaluate(side(x=a[groups]), side(y=b[groups]), ["ridge"], groups=groups).iloc[0]
        for a, b in samples
    ]
    for name in ("r2", "recall_10"):
        truth = np.mean([row[name] for row in rows])
        assert np.mean([row[f"{name}_low"] <= truth <= row[f"{name}_high"] for row in rows]) > 0.85
        width = np.mean([row[f"{name}_high"] - row[f"{name}_low"] for row in rows])
        assert width < 6 * np.std([row[name] for row in rows])


def test_two_groups_leave_one_to_test_and_too_few_rows_are_refused():
    a, b = related(100)
    row = mapping.evaluate(side(x=a), side(y=b, z=-b), ["ridge"], groups=np.arange(100) % 2).iloc[0]
    assert row.gallery == 50 and row.r2 > 0.2 and np.isnan(row.r2_low)
    with pytest.raises(UserError, match="Maps need 8 rows to choose"):
        mapping.evaluate(side(x=a[:15]), side(y=b[:15], z=b[:15]), ["ridge"])


def test_a_constant_layer_scores_chance_with_a_note():
    a, b = related(100)
    with pytest.warns(RuntimeWarning, match="has no R²"):
        table = mapping.evaluate(side(x=a), side(y=0 * b), ["ridge"])
    np.testing.assert_allclose(table["recall_5"], table["chance_5"])


def test_compare_reports_maps_only_when_asked(tmp_path):
    a, b = related(200, noise=0.2)
    np.savez(tmp_path / "a.npz", noise=np.roll(a, 1, axis=0), **{"<b>": a})
    np.save(tmp_path / "b.npy", b)
    np.save(tmp_path / "blocks.npy", np.arange(200) // 2)
    flags = {"a": tmp_path / "a.npz", "b": tmp_path / "b.npy", "blocks": tmp_path / "blocks.npy"}
    workdir = programs.run("compare", tmp_path / "run", metrics="cka", **flags)
    assert not (workdir / "maps.csv").exists()
    programs.run("compare", workdir, metrics="cka", maps="ridge,orthogonal", **flags)
    page = study_checks.check_contract(workdir, ["alignment", "calibration"])
    assert "<h2>Maps</h2>" in page and "<b>" not in page
    table = programs.table(workdir, "maps").set_index(["kind", "direction"])
    assert set(table["point_a"]) == {"<b>"} and set(table["folds"]) == {"grouped"}
    # b holds four of a's six dimensions.
    assert table["r2"]["ridge", "a_to_b"] > 0.85 > 0.7 > table["r2"]["ridge", "b_to_a"]
    assert (table["recall_1_low"] > table["chance_1"]).all()
