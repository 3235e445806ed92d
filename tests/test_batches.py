import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from prh_jax.studies.video import retrieval
from prh_jax.studies.video_clips import batches
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_models.contrastive import InfoNCE, negatives

LENGTHS = np.array([2, 40, 7, 25, 30, 12, 3, 50])
FPS = np.array([10, 30, 12.5, 29.97, 60, 24, 10, 25])
HELD_OUT = np.arange(8) >= 5
TRAINING = np.flatnonzero(~HELD_OUT)


def clips():
    """Each frame's two values are its clip and its index."""
    frames = [(clip, i) for clip, length in enumerate(LENGTHS) for i in range(length)]
    return Clips(
        frames=np.array(frames, np.uint8).reshape(-1, 1, 1, 2),
        starts=LENGTHS.cumsum() - LENGTHS,
        lengths=LENGTHS,
        fps=FPS,
        labels=np.array(["x"] * 8),
        names=np.arange(8).astype(str),
        held_out=HELD_OUT,
        fingerprint="",
    )


def draw(seed, dt, same_clip_negatives=True, size=64):
    sampler = batches.sampler(clips(), size, batches.windows(clips(), dt))
    pairs = InfoNCE(0.1, 4, same_clip_negatives).draw(np.random.default_rng(seed), sampler)
    return pairs, *pairs.frames.reshape(-1, 2).T.astype(int)


@given(seed=st.integers(0, 1000), dt=st.floats(0.1, 5))
def test_positives_are_other_frames_within_the_window_of_one_training_clip(seed, dt):
    _, clip, index = draw(seed, dt)
    assert (clip[::2] == clip[1::2]).all() and not HELD_OUT[clip].any()
    seconds = np.abs(index[::2] - index[1::2]) / FPS[clip[::2]]
    assert (seconds > 0).all() and (seconds <= dt + 1e-6).all()


def test_the_whole_window_is_used():
    _, clip, index = draw(0, 0.1, size=2000)
    assert set((index[::2] - index[1::2])[clip[::2] == 1]) == {-3, -2, -1, 1, 2, 3}


def test_negatives_are_exactly_the_frames_of_other_clips_or_beyond_the_window():
    pairs, clip, index = draw(1, 0.2)
    same = clip[:, None] == clip
    beyond = np.abs(index[:, None] - index) / FPS[clip][:, None] > 0.2 + 1e-9
    assert (same & beyond).sum() > 100
    np.testing.assert_array_equal(negatives(pairs), ~same | beyond)
    pairs, clip, _ = draw(1, 0.2, same_clip_negatives=False)
    np.testing.assert_array_equal(negatives(pairs), clip[:, None] != clip)


def test_info_nce_by_its_definition():
    pairs, clip, index = draw(2, 0.2, size=16)
    z = np.random.default_rng(0).normal(size=(16, 5))

    class Given:
        def apply(self, params, frames):
            return z, {}

    unit = z / np.linalg.norm(z, axis=1, keepdims=True)
    terms = []
    for i in range(16):
        far = (clip != clip[i]) | (np.abs(index - index[i]) / FPS[clip[i]] > 0.2 + 1e-9)
        logits = np.array([unit[i ^ 1], *unit[far]]) @ unit[i] / 0.1
        terms.append(-special.log_softmax(logits)[0])
    loss, _ = InfoNCE(0.1, 4, True).loss(Given(), None, pairs, None, {})
    assert loss == pytest.approx(np.mean(terms), rel=1e-5)


def test_the_gallery_has_as_many_distinct_frames_from_each_held_out_clip():
    clip, index = clips().frames[batches.gallery(clips(), 10, 20, seed=0)].reshape(2, 12, 2).T
    assert set(clip.ravel()) == {5, 7}  # the three-frame clip is too short
    assert (np.diff(index.astype(int), axis=0) > 0).all()
    frames = batches.sampler(clips(), 500).frames(np.random.default_rng(0))
    assert set(frames[:, 0, 0, 0]) == set(TRAINING)


def test_resemblance_ignores_the_order_of_the_two_digits():
    digits = np.array([[3, 7], [7, 3], [3, 3]])
    positions = np.array([[[0, 0], [20, 20]], [[20, 20], [0, 0]], [[3, 4], [20, 20]]])
    found = retrieval.resemblance(np.array([[1], [2], [0]]), digits, positions)
    assert found == pytest.approx({"same_digits": 1 / 3, "position_error": 5 / 3})
