import jax
import numpy as np
import oracles
import pytest
from tiers import slow_but

from prh_jax import metrics
from prh_jax.backend import choices, ring
from prh_jax.metrics.search import duplicates, host_passes, host_tiles, passes, space, tiles

KNN = ["mutual_knn", "cycle_knn", "lcs_knn", "edit_distance_knn", "cknna"]


def noise(seed, n=500, d=12):
    return np.random.default_rng(seed).normal(size=(n, d)).astype(np.float32)


@pytest.mark.oracle
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean"])
def test_neighbours_equal_a_float64_sort(similarity, center):
    x = noise(0) + 0.5
    found = metrics.nearest_neighbors(x, similarity=similarity, center=center)
    expected = oracles.neighbours(x, similarity=similarity, center=center)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.oracle
@pytest.mark.parametrize(("n", "k"), [(2, 1), (256, 255), (1500, 10), (4500, 40)])
def test_sizes_around_the_blocks(n, k):
    x = noise(1, n)
    distances = oracles.distances(x, "euclidean")
    found = np.asarray(metrics.nearest_neighbors(x, k=k, similarity="euclidean"))
    assert (np.diff(np.sort(found)) > 0).all()
    np.testing.assert_allclose(
        np.take_along_axis(distances, found, 1), np.sort(distances)[:, :k], rtol=1e-6
    )


@pytest.mark.oracle
@pytest.mark.parametrize("similarity", ["cosine", "euclidean"])
def test_clusters_tighter_than_the_products_can_resolve(similarity):
    x = noise(2) + 3000 * noise(3, 4)[np.arange(500) % 4]
    found = np.asarray(metrics.nearest_neighbors(x, similarity=similarity))
    same = np.sort(found) == np.sort(oracles.neighbours(x, similarity=similarity))
    assert same.all(axis=1).mean() > 0.96


@pytest.mark.oracle
def test_neighbours_too_close_for_the_products_are_ordered_by_distance():
    # Each row's nearest two differ by far less than the rounding of a product.
    centres, step = 30 * noise(2, 150), np.eye(12, dtype=np.float32)
    x = np.concatenate([centres, centres + 0.1001 * step[0], centres + 0.1 * step[1]])
    found = metrics.nearest_neighbors(x, k=2, similarity="euclidean")
    np.testing.assert_array_equal(found[:150], np.arange(150)[:, None] + [300, 150])


def hard_rows(kind, n=1100):
    rng = np.random.default_rng(0)
    return {
        "distinct": noise(0, n),
        "small sets": noise(0, 300)[rng.integers(300, size=n)],
        "large sets": np.where(
            rng.random((n, 1)) < 0.9, noise(0, 3)[np.arange(n) % 3], noise(1, n)
        ),
        "indicators": (rng.random((n, 12)) < 0.3).astype(np.float32),
        "dead units": np.maximum(noise(0, n) - 1.5, 0),
        "near copies": np.vstack([3 + 2e-7 * noise(0, n - 20), noise(1, 20)]),
        "sorted clusters": noise(0, n) + 9 * noise(1, 4)[np.arange(n) * 4 // n],
    }[kind]


def on_the_host(points, n, k, by_distance):
    """NumPy's search of the very same points, which rounding would make other in its own space."""
    parts = jax.device_get(points)
    points = space.Space(*(np.ascontiguousarray(x[:n]) for x in parts[:4]), *parts[4:])
    with np.errstate(all="ignore"):
        proposals = host_passes.propose(points, k + 2, by_distance, grouped=True)
        found = host_passes.settle(points, proposals, np.uint32(0), k, by_distance)
    if found.settled.all():
        return found
    return passes.last_pass(points, found, np.uint32(0), k, by_distance)


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize(
    ("k", "similarity", "labels"),
    [(3, "cosine", None), (1, "dot", None), (20, "euclidean", np.arange(1100, dtype="i") // 500)],
)
def test_the_host_and_the_compiled_search_break_every_tie_alike(k, similarity, labels):
    kinds = ["distinct", "small sets", "large sets", "indicators", "dead units", "sorted clusters"]
    for kind in kinds + ["near copies"] * (similarity == "cosine"):
        x, by_distance = hard_rows(kind), similarity != "dot"
        points = space.embed(x, labels, similarity, center=False, on_host=False)
        found = jax.device_get(passes.search(points, np.uint32(0), k, by_distance))
        for ours, expected in zip(found, on_the_host(points, 1100, k, by_distance), strict=True):
            np.testing.assert_array_equal(ours[:1100], expected, kind)
        if kind not in ("near copies", "dead units"):  # those have rules of their own
            distances = oracles.distances(x.astype(float), similarity)
            if labels is not None:
                distances[labels[:, None] == labels] = np.inf
            chosen = np.take_along_axis(distances, found.indices[:1100], 1)
            real = x.any(axis=1) | (similarity != "cosine")
            np.testing.assert_allclose(chosen[real], np.sort(distances)[real, :k], atol=2e-5)


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize(("k", "similarity"), [(3, "cosine"), (1, "dot"), (20, "euclidean")])
def test_measuring_every_pair_breaks_every_tie_as_the_host_does(k, similarity, monkeypatch):
    monkeypatch.setattr(choices, "search_is_exhaustive", lambda rows, width: True)
    by_distance, labels = similarity != "dot", np.arange(1100, dtype="i") // 3
    search = jax.jit(lambda x: passes.search.__wrapped__(x, np.uint32(0), k, by_distance))
    for kind in ("distinct", "small sets", "large sets", "indicators", "dead units"):
        points = space.embed(hard_rows(kind), labels, similarity, center=False, on_host=False)
        found = jax.device_get(search(points))
        for ours, expected in zip(found, on_the_host(points, 1100, k, by_distance), strict=True):
            np.testing.assert_array_equal(ours[:1100], expected, kind)


def proposed(x, count):
    def on_device(ring, shard, points):
        sets = duplicates.find(ring, shard, points)
        return ring.gather(tiles.propose(ring, shard, points, sets, count, by_distance=True))

    points = space.embed(x, None, "euclidean", center=False, on_host=False)
    found = jax.jit(lambda p: ring.on_shards(on_device, p.points, p))(points)
    return np.asarray(points.points, float)[: len(x)], *(np.asarray(y)[: len(x)] for y in found)


@pytest.mark.slow
@pytest.mark.oracle
def test_no_row_that_is_not_proposed_scores_above_the_ceiling():
    lengths = np.exp(noise(1, 900, 1))
    for x in (noise(0, 900, 64), lengths * noise(0, 900, 64), np.sign(noise(0, 900, 64)) / 3):
        points, sets, ceiling = proposed(x, 14)
        scores = -(oracles.distances(points, "euclidean") ** 2) / 2
        last = np.sort(scores)[:, -14]
        np.put_along_axis(scores, sets, -np.inf, axis=1)
        assert (scores <= ceiling).all()
        # Nor is it so loose that it would send the queries on to the slow pass.
        slack = 20 * max(float(jax.numpy.finfo(choices.proposal_dtype()).eps), 2**-14)
        assert np.median(ceiling[:, 0] / last) > 1 - slack


@pytest.mark.slow
@pytest.mark.oracle
def test_half_of_the_products_are_taken_and_none_for_a_copy(monkeypatch):
    monkeypatch.setattr(choices, "search_tile_side", lambda: 32)
    scores, taken = tiles._scores, []

    def counted(*arguments):
        jax.debug.callback(lambda: taken.append(32**2))
        return scores(*arguments)

    monkeypatch.setattr(tiles, "_scores", counted)
    for x, least, most in ((noise(0, 768), 0.5, 0.6), (noise(0, 768)[np.arange(768) // 4], 0, 0.1)):
        taken.clear()
        proposed(x, 4)
        jax.effects_barrier()
        assert least < sum(taken) / 768**2 < most


@pytest.mark.parametrize("run", [1, 4, 16])
@pytest.mark.parametrize("n", [2, 33, 64, 96, 150, 161])
def test_every_pair_of_tiles_meets_once(n, run, monkeypatch):
    monkeypatch.setattr(host_tiles, "_TILE", 16)
    monkeypatch.setattr(host_tiles, "_LONGEST_RUN", 16)
    monkeypatch.setattr(host_tiles, "_run_length", lambda seen, count: run)
    x, bias = noise(n, n), noise(0, n)[:, 0]
    labels = np.minimum(np.arange(n), 3)  # which leaves most rows too few candidates
    for given in (None, labels):
        same = np.eye(n, dtype=bool) if given is None else given[:, None] == given
        scores = np.where(same, -np.inf, x.astype(float) @ x.T + bias)
        found, best = host_tiles.best_products(x, bias, given, min(n, 4))
        np.testing.assert_allclose(best, -np.sort(-scores)[:, :4], atol=1e-5)
        np.testing.assert_allclose(np.take_along_axis(scores, found, 1), best, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
def test_screening_by_runs_misses_no_score_where_the_floors_differ_widely(grouped):
    n, rng = 9000, np.random.default_rng(0)
    # Whole numbers multiply exactly.
    x = np.float32(rng.integers(-9, 10, (n, 6)) * rng.integers(1, 30, (n, 1)))
    bias, labels = -np.vecdot(x, x) / 2, rng.integers(3, size=n) if grouped else np.arange(n)
    assert host_tiles._run_length(3 * 1024, 2) > 4
    _, best = host_tiles.best_products(x, bias, labels if grouped else None, 2)
    scores = x @ x.T + bias
    scores[labels[:, None] == labels] = -np.inf
    np.testing.assert_array_equal(best, np.partition(scores, [-2, -1])[:, :-3:-1])


@pytest.mark.parametrize("count", [1, 4, 12])
def test_a_shortlist_has_the_best_scores_when_most_are_tied(count):
    rng = np.random.default_rng(count)
    x = (rng.random((700, 400)) < 0.003) * rng.choice(np.float32([-1, 1]), (700, 400))
    scores = np.where(np.eye(700), -np.inf, x @ x.T)
    found, best = host_tiles.best_products(x, np.zeros(700, np.float32), None, count)
    np.testing.assert_array_equal(best, -np.sort(-scores)[:, :count])
    np.testing.assert_array_equal(np.take_along_axis(scores, found, 1), best)
    assert np.diff(np.sort(found)).all()


def test_a_search_outside_jit_compiles_nothing_and_leaves_its_input_alone():
    x = hard_rows("large sets", 700)
    before = x.copy()
    with jax.no_tracing(True):
        for similarity in ("cosine", "dot", "euclidean"):
            found = metrics.nearest_neighbors(x, similarity=similarity, center=True)
            assert isinstance(found, jax.Array) and found.dtype == np.int32
    np.testing.assert_array_equal(x, before)


def test_exclude_takes_labels_of_any_type():
    x, clips = noise(4), np.array([f"clip{i // 25}" for i in range(500)])
    found = metrics.nearest_neighbors(x, exclude=clips)
    np.testing.assert_array_equal(found, oracles.neighbours(x, exclude=clips))
    traced = jax.jit(lambda x, e: metrics.nearest_neighbors(x, exclude=e))
    np.testing.assert_array_equal(traced(x, -(np.arange(500) // 25)), found)
    with pytest.raises(ValueError, match="from 1 to 475"):
        metrics.nearest_neighbors(x, k=476, exclude=clips)


@pytest.mark.oracle
def test_a_zero_row_is_at_cosine_zero():
    x = np.array([[1, 0], [0.3, 1], [0, 0], [-1, 0.1]])
    assert metrics.nearest_neighbors(x, k=3)[0].tolist() == [1, 2, 3]


@pytest.mark.oracle
def test_duplicates_find_each_other_and_never_themselves():
    x = np.tile(noise(5, 250), (2, 1))
    found = np.asarray(metrics.nearest_neighbors(x))
    np.testing.assert_array_equal(found[:, 0], (np.arange(500) + 250) % 500)
    assert (found != np.arange(500)[:, None]).all()


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("roundings", [0, 2])
@pytest.mark.parametrize("metric", slow_but(KNN, "mutual_knn"))
def test_constant_features_score_at_chance_against_themselves(metric, roundings, center):
    x = (3 + roundings * 2e-7 * noise(6)).astype(np.float32)
    independent = metrics.calibrate(noise(7), noise(8), metric=metric)
    score = getattr(metrics, metric)(x, x, center=center)
    assert score <= independent.chance + 4 * independent.null.std()
    if metric != "cknna":
        assert score >= independent.chance - 4 * independent.null.std()


def test_ties_make_no_hubs_and_follow_the_seed():
    x = np.ones((500, 12), np.float32)
    found = np.asarray(metrics.nearest_neighbors(x))
    assert np.bincount(found.ravel()).max() < 28  # Poisson with mean 10
    np.testing.assert_array_equal(found, metrics.nearest_neighbors(x))
    assert (found == metrics.nearest_neighbors(x, seed=1)).mean() < 0.01
    assert metrics.tied_share(x) == 1
    assert metrics.tied_share(noise(0)) == 0


@pytest.mark.parametrize("metric", KNN)
def test_sorted_duplicates_share_no_more_than_their_group(metric):
    group = np.arange(500) // 100
    x = noise(9, 5)[group]
    result = metrics.calibrate(x, x, metric=metric, groups=group)
    assert abs(result.score - result.chance) < 4 * result.null.std()
    if metric == "mutual_knn":
        assert result.score == pytest.approx(10 / 99, abs=0.015)


@pytest.mark.slow
def test_the_search_holds_no_square_matrix():
    n = 65_536
    rows = jax.ShapeDtypeStruct((n, 64), np.float32)
    for function in (metrics.mutual_knn, metrics.cknna, metrics.cka):
        memory = jax.jit(function).lower(rows, rows).compile().memory_analysis()
        assert memory.temp_size_in_bytes < n * n * 4 / (4 if jax.default_backend() != "cpu" else 25)


@pytest.mark.oracle
@pytest.mark.parametrize("options", [{"similarity": "euclidean"}, {"center": True}])
def test_float64_rows_far_from_the_origin(options):
    x = noise(0).astype(np.float64)
    found = metrics.nearest_neighbors(x + 1e8, **options)
    np.testing.assert_array_equal(found, oracles.neighbours(x, **options))


def test_a_study_takes_a_layers_products_once_for_its_score_and_its_interval(monkeypatch):
    products, calls = host_tiles.best_products, []
    monkeypatch.setattr(host_tiles, "best_products", lambda *x: calls.append(1) or products(*x))
    a, b = hard_rows("indicators", 300), noise(0, 300)
    plain, calls[:] = metrics.mutual_knn(a, b), []
    assert metrics.interval(a, b, blocks=np.arange(300)).score == pytest.approx(plain)
    assert len(calls) == 2
