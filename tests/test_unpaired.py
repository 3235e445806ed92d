"""Translation without pairs, its judgement of itself, and the score of any map."""

import jax
import numpy as np
import programs
import pytest
import scipy
from scipy.optimize import quadratic_assignment
from sklearn.metrics import top_k_accuracy_score

from benchmarks.translation import SHAPES
from prh_jax import maps
from prh_jax.analysis import translation
from prh_jax.errors import UserError
from prh_jax.maps import unpaired
from prh_jax.maps.unpaired import anchors, rivals, rotations, starts

ROWS = 600


def views(rows, seed=0, clusters=12, centres=None):
    """Two spaces of other widths, scales and offsets, that hold one clustered world."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(clusters, 8)) if centres is None else centres(rng)
    world = rng.choice(centres, rows) + 0.3 * rng.normal(size=(rows, 8))
    a, b = (world @ np.linalg.qr(rng.normal(size=(width, 8)))[0].T for width in (12, 16))
    return a + 5, 40 * (b + 0.01 * rng.normal(size=b.shape)) - 100


def fit(a, b, **options):
    """A map from a's first rows to b's next, and its retrieval of the rest."""
    found = maps.fit_unpaired(a[:ROWS], b[ROWS : 2 * ROWS], progress=False, **options)
    return found, maps.retrieval(found.transform(a[2 * ROWS :]), b[2 * ROWS :])


def test_the_search_asks_for_full_float32(monkeypatch):
    def search(*_):
        raise StopIteration(jax.config.jax_default_matmul_precision)

    monkeypatch.setattr(unpaired, "_search", search)
    with pytest.raises(StopIteration, match="highest"):
        fit(*views(3 * ROWS))


def test_retrieval_is_scikit_learns_top_k_and_scipys_ranks():
    rng = np.random.default_rng(0)
    b = rng.normal(size=(70, 5))
    translated = b + rng.normal(size=b.shape)
    found = maps.retrieval(translated + 1e4, b + 1e4, ks=(1, 3))
    cosines = -scipy.spatial.distance.cdist(translated - b.mean(0), b - b.mean(0), "cosine")
    for k in (1, 3):
        assert found.recall[k] == pytest.approx(top_k_accuracy_score(range(70), cosines, k=k))
    ranks = np.diagonal(scipy.stats.rankdata(-cosines, axis=1))
    assert found.foscttm == pytest.approx((ranks - 1).mean() / 69)
    assert found.to_frame()["chance"].tolist() == [1 / 70, 3 / 70]


def test_a_map_that_predicts_nothing_scores_chance():
    b = np.random.default_rng(0).normal(size=(40, 3))
    for constant in (b.mean(axis=0), np.ones(3)):
        found = maps.retrieval(np.tile(constant, (40, 1)), b)
        assert found.recall == pytest.approx(found.chance) and found.foscttm == pytest.approx(0.5)


@pytest.mark.slow
def test_clusters_are_matched_at_least_as_well_as_scipy_matches_them():
    rng = np.random.default_rng(0)
    points, order = rng.normal(size=(12, 5)), rng.permutation(12)
    a, b = (x @ x.T for x in (points[order] + 0.2 * rng.normal(size=(12, 5)), points))
    match = jax.jit(anchors.best_order)
    ours = np.asarray(match(jax.random.key(0), a, b, np.zeros((12, 12))))
    theirs = quadratic_assignment(a, b, "2opt", {"maximize": True, "rng": rng})
    assert ours.tolist() == order.tolist() and (a * b[ours][:, ours]).sum() >= theirs.fun - 1e-6
    forced = match(jax.random.key(0), a, b, 1e3 * np.eye(12)[::-1])
    assert forced.tolist() == list(range(11, -1, -1))


def test_near_rows_are_the_nearest_of_each_part():
    queries, gallery = np.random.default_rng(0).normal(size=(2, 31, 4))
    expected = (queries @ gallery[:30].T).reshape(31, 3, 10).argmax(axis=2) + [0, 10, 20]
    np.testing.assert_array_equal(rotations.near_rows(queries, gallery, 3), expected)


@pytest.mark.slow
def test_unpaired_rows_are_translated_both_ways_and_a_seed_repeats():
    a, b = views(2 * ROWS + 200)
    found, scored = fit(a, b)
    assert found.trusted and found.agreement > 0.9 and scored.recall[1] > 0.9
    assert isinstance(found, maps.LinearMap) and found.weights.shape == (12, 16)
    for one, (x, y) in ((found, (a, b)), (found.reversed(), (b, a))):
        assert np.square(one.transform(x) - y).mean() < 0.1 * y.var(axis=0).mean()
    np.testing.assert_array_equal(fit(a, b)[0].weights, found.weights)
    compiled = jax.jit(lambda fitted, x: fitted.transform(x))(found, a[:3])
    np.testing.assert_allclose(compiled, found.transform(a[:3]), atol=1e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:The unpaired map"
)  # in the first, both starts swap two clusters
@pytest.mark.parametrize("seed", [3, 5, 10])
def test_a_few_sharp_clusters_are_matched_rightly(seed):
    assert fit(*views(2 * ROWS + 200, seed))[1].recall[1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("shape", [name for name in SHAPES if name != "random"])
def test_a_symmetric_world_is_trusted_only_once_pairs_tell_its_maps_apart(shape):
    for seed in (0, 1):
        a, b = views(2 * ROWS + 240, seed, centres=SHAPES[shape])
        with pytest.warns(RuntimeWarning, match="not to be trusted"):
            assert not fit(a[40:], b[40:])[0].trusted
    found, scored = fit(a[40:], b[40:], pairs=(a[:40], b[:40]))
    assert found.trusted and scored.recall[1] > 0.9


@pytest.mark.slow
def test_pairs_that_settle_one_of_two_symmetries_earn_no_trust():
    rng = np.random.default_rng(1)
    centres = rng.normal(size=(6, 8)) * [0, 0, 1, 1, 1, 1, 1, 1]
    centres[:4, 0], centres[4:, 1] = rng.uniform(1, 2, 4), rng.uniform(1.5, 2.5, 2)
    centres = np.vstack([centres, centres * [-1, -1, 1, 1, 1, 1, 1, 1]])
    turn = np.linalg.qr(rng.normal(size=(8, 8)))[0].T
    a = rng.choice(centres, 2 * ROWS + 200) + 0.3 * rng.normal(size=(2 * ROWS + 200, 8))
    # Two rows of one cluster, among those that only the first axis tells apart.
    x, y = centres[rng.choice([0, 1, 2, 3, 6, 7, 8, 9], 20)] + 0.3 * rng.normal(size=(2, 20, 8))
    with pytest.warns(RuntimeWarning, match="not to be trusted"):
        assert not fit(a, a @ turn, pairs=(x, y @ turn))[0].trusted


@pytest.mark.slow
def test_a_mirror_image_that_both_starts_found_is_not_trusted():
    with pytest.warns(RuntimeWarning, match="not to be trusted"):
        assert not fit(*views(2 * ROWS + 200, 13))[0].trusted


@pytest.mark.slow
def test_unrelated_worlds_are_not_trusted():
    with pytest.warns(RuntimeWarning, match="not to be trusted"):
        found, scored = fit(views(1400, 0, 40)[0], views(1400, 1, 40)[1])
    assert not found.trusted and scored.recall[1] < 0.05


@pytest.mark.parametrize(("agreement", "trusted"), [(0.584, False), (0.822, True)])
def test_starts_that_half_agree_are_not_trusted(monkeypatch, agreement, trusted):
    """Between MiniLM and DistilGPT-2, these agreements came with recalls of 0.04 and 0.97."""
    monkeypatch.setattr(starts, "run", lambda *_: starts.Start(np.eye(2), True, 0.5))
    monkeypatch.setattr(starts, "agreement", lambda *_: agreement)
    monkeypatch.setattr(starts, "sharpened", lambda *_: np.eye(2))
    monkeypatch.setattr(rivals, "strongest", lambda *_: None)
    assert unpaired._search(jax.random.key(0), None, 2, False)[1:] == (agreement, trusted)


def test_starts_that_agree_are_not_trusted_if_another_fits_better(monkeypatch):
    best, *worse = (starts.Start(fit * np.eye(2), True, fit) for fit in (0.9, *[0.8] * 5))
    found = iter([best, *worse])
    monkeypatch.setattr(starts, "run", lambda *_: next(found))
    monkeypatch.setattr(starts, "agreement", lambda x, y, *_: float((x == y).all()))
    monkeypatch.setattr(starts, "sharpened", lambda *_: np.eye(2))
    assert unpaired._search(jax.random.key(0), None, 2, False)[1:] == (0, False)


@pytest.mark.slow
def test_pairs_fix_what_a_gaussian_cloud_leaves_open():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(2 * ROWS + 240, 12))
    b = a @ np.linalg.qr(rng.normal(size=(16, 12)))[0].T
    with pytest.warns(RuntimeWarning):
        assert not fit(a, b)[0].trusted
    found, scored = fit(a[40:], b[40:], pairs=(a[:40], b[:40]))
    assert found.trusted and scored.recall[1] > 0.9
    # The same pairs, as rows of the two sides.
    x, y = np.vstack([a[:40], a[80 : 40 + ROWS]]), np.vstack([b[80 + ROWS : 40 + 2 * ROWS], b[:40]])
    rows = np.column_stack([np.arange(40), np.arange(ROWS - 40, ROWS)])
    by_number = maps.fit_unpaired(x, y, rows, progress=False)
    assert maps.retrieval(by_number.transform(a[-200:]), b[-200:]).recall[1] > 0.9


def test_a_cloud_that_is_its_own_negative_determines_no_rotation():
    rng = np.random.default_rng(0)

    def beats(x):
        a, b = np.split(x / np.linalg.norm(x, axis=1, keepdims=True), 2)
        return starts.fits_better(np.eye(3), -np.eye(3), rotations.Rows(a, b, a[:0], b[:0]))

    assert not any(beats(rng.normal(size=(2000, 3)) * [4, 2, 1]) for _ in range(10))
    assert beats(rng.exponential(size=(2000, 3)) - 1)


@pytest.mark.parametrize(
    ("rows", "pairs", "message"),
    [
        (np.arange(150), None, "a has 150 distinct rows, too few"),
        (np.arange(900) % 30, None, "a has 30 distinct rows, too few"),
        (np.arange(300), [[0, 300]], "names a row outside"),
        (np.arange(300), [0.5, 1.5, 2.5], r"expected \[pairs, 2\] row numbers"),
        (np.arange(300), (np.ones((3, 12)), np.ones((4, 16))), "expected a row for each pair"),
    ],
)
def test_what_cannot_be_fitted_gets_one_line(rows, pairs, message):
    a, b = views(300)
    with pytest.raises(ValueError, match=message) as error:
        maps.fit_unpaired(a[rows], b, pairs)
    assert "\n" not in str(error.value)


def test_no_block_is_in_two_parts_of_a_studys_split():
    units = np.random.default_rng(0).integers(150, size=900)
    parts = translation.split(np.flatnonzero(units >= 10), units, seed=0)
    assert sorted(np.concatenate(parts)) == np.flatnonzero(units >= 10).tolist()
    assert sum(len(set(units[part])) for part in parts) == len(set(units[units >= 10]))
    assert abs(len(parts[1]) - len(parts[2])) < 30 and 150 < len(parts[0]) < 190


@pytest.mark.slow
def test_compare_translates_without_pairs_and_refuses_too_few_rows(tmp_path):
    def run(rows):
        for name, x in zip("ab", views(rows), strict=True):
            np.save(tmp_path / f"{name}.npy", x)
        files = {name: tmp_path / f"{name}.npy" for name in "ab"}
        options = {"maps": "orthogonal,unpaired", "explain": False}
        return programs.run("compare:smoke", tmp_path / str(rows), **files, **options)

    with pytest.raises(UserError, match="needs 200 rows for each side, and these 400 leave 160"):
        run(400)
    rows = programs.table(run(1500), "maps").query("kind == 'unpaired'")
    assert rows["trusted"].all() and (rows["recall_1"] > 0.85).all() and (rows["r2"] > 0.9).all()
    assert set(rows["gallery"]) == {300} and set(rows["fitted_on"]) == {600}
    assert "Here 1 of 1 are" in (tmp_path / "1500" / "report.html").read_text()
