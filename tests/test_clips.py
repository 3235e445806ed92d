import numpy as np
import pytest

from prh_jax import array_bytes
from prh_jax.errors import UserError
from prh_jax.studies.video_clips import clips


def test_rows_gather_with_an_index_of_any_shape():
    rows = clips.LazyFrames(np.arange(5, dtype=np.uint8).reshape(5, 1, 1, 1), np.array([4, 0, 2]))
    assert rows.shape == (3, 1, 1, 1)
    assert rows[np.array([[0, 2], [1, 0]])][..., 0, 0, 0].tolist() == [[4, 2], [0, 4]]


@pytest.mark.parametrize(("fraction", "expected"), [(0.2, 20), (0.001, 2), (0.999, 98)])
def test_hold_out_takes_the_fraction_but_leaves_two_on_each_side(fraction, expected):
    assert clips.hold_out(np.arange(100), fraction, seed=0).sum() == expected


def test_hold_out_follows_its_seed():
    first, again, other = (clips.hold_out(np.arange(100), 0.2, seed) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("letters", ["abbbbbc", "abbc", "aabb", "aabbc", "abbcccddddeeeee"])
def test_hold_out_keeps_groups_whole_whenever_a_split_exists(letters):
    groups = np.array(list(letters))
    for seed in range(30):
        held_out = clips.hold_out(groups, 0.2, seed)
        assert not set(groups[held_out]) & set(groups[~held_out])
        assert 2 <= held_out.sum() <= len(groups) - 2


@pytest.mark.parametrize("letters", ["", "abc", "aaaab"])
def test_hold_out_refuses_too_few_clips(letters):
    with pytest.raises(UserError, match="2 training and 2 held-out"):
        clips.hold_out(np.array(list(letters)), 0.2, seed=0)


def test_a_digest_sees_where_one_part_ends():
    assert array_bytes.digest([1, 2], [3]) != array_bytes.digest([1], [2, 3])
