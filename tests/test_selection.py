import jax
import numpy as np
import pytest

from prh_jax.metrics.search import selection, shortlists


def awkward_scores(size, rows=6):
    scores = np.random.default_rng(0).normal(size=(rows, size)).astype(np.float32)
    scores[1] = -np.abs(scores[1])
    scores[2] = scores[2].round() + 0.0
    scores[3, 3:] = -np.inf
    scores[4] = np.sort(scores[4])
    scores[5] = 1 + 1e-6 * scores[5]
    return scores


@pytest.mark.parametrize(("size", "count"), [(256, 256), (1100, 3), (4608, 12), (4608, 60)])
def test_the_top_equal_a_stable_sort(size, count):
    scores = awkward_scores(size)
    values, places = jax.jit(selection.top_k, static_argnums=1)(scores, count)
    np.testing.assert_array_equal(places, np.argsort(-scores, kind="stable")[:, :count])
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :count])


@pytest.mark.parametrize(("axis", "count"), [(0, 5), (1, 40)])
def test_a_shortlist_keeps_the_best_of_several_tiles(axis, count):
    scores, lists = awkward_scores(3 * 320, 320), shortlists.empty(count, 320)
    admit = jax.jit(shortlists.admit, static_argnums=2)
    for columns in np.arange(3 * 320, dtype=np.int32).reshape(3, -1):
        lists = admit(lists, scores[:, columns] if axis else scores[:, columns].T, axis, columns)
    rows, best = np.asarray(lists.rows).T, -np.sort(-scores)[:, :count]
    assert all(len(set(x[x >= 0])) == (x >= 0).sum() for x in rows)
    found = np.where(rows >= 0, np.take_along_axis(scores, rows, 1), -np.inf)
    np.testing.assert_allclose(found, best, rtol=2**-13)
    np.put_along_axis(scores, np.where(rows >= 0, rows, rows[:, :1]), -np.inf, 1)
    assert (scores.max(axis=1) <= lists.ceiling).all()
