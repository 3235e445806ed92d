"""What the encoders are shown of a frame, and what a longer window brings them nearer to."""

import numpy as np
import pandas as pd
import programs
import pytest
import scipy
from PIL import Image

from prh_jax import load_model
from prh_jax.config import TemporalConfig, VideoData
from prh_jax.studies.video import trend
from prh_jax.studies.video_clips import clips, looks

FRAMES = np.random.default_rng(0).integers(60, 200, size=(6, 64, 64, 3), dtype=np.uint8)


def shown(**data):
    given = clips.Clips(
        frames=FRAMES,
        **clips.of_equal_length(2, 3),
        labels=np.array(["", ""]),
        held_out=np.array([False, True]),
        fingerprint="",
    )
    return looks.shown(given, VideoData(**data)).frames


def test_small_and_grey_frames_are_pillows():
    small, grey = shown(frame_size=32), shown(look="grey")
    assert small.shape == (6, 32, 32, 3) and grey.shape == FRAMES.shape
    photo = Image.fromarray(FRAMES[4])
    np.testing.assert_allclose(small[4], photo.reduce(2), atol=1)
    np.testing.assert_allclose(
        grey[np.array([[4]])][0, 0], photo.convert("L").convert("RGB"), atol=1
    )


def test_without_its_layout_a_frame_keeps_only_its_higher_frequencies():
    before, after = (
        scipy.fft.dctn(x - 128.0, axes=(1, 2), norm="ortho")
        for x in (FRAMES, shown(look="no_layout")[:])
    )
    before[:, :4, :4] = 0
    # The transform keeps lengths, and rounding moves no pixel by over a half.
    assert np.square(after - before).mean() < 0.25 and abs(after[:, :4, :4]).max() < 3


def test_the_histogram_of_colours_is_numpys():
    expected, _ = np.histogramdd(FRAMES[0].reshape(-1, 3)[:, ::-1], 4, [(0, 256)] * 3)
    np.testing.assert_allclose(looks.colours(FRAMES)[0] ** 2, expected.ravel(), atol=1e-2)


def test_a_window_counts_the_training_clips_that_outlast_it():
    given = clips.Clips(
        frames=FRAMES,
        starts=np.zeros(4),
        lengths=np.array([31, 61, 62, 300]),
        fps=np.full(4, 30.0),
        labels=np.zeros(4),
        names=np.zeros(4),
        held_out=np.array([False, False, False, True]),
        fingerprint="",
    )
    assert trend.windows(given, [0.5, 2, 4])["longer"].tolist() == [3, 1, 0]


def test_the_trend_is_students_interval_of_the_slopes():
    slopes, dts = np.array([0.02, 0.03, 0.025]), np.array([0.25, 1, 4])
    rows = pd.DataFrame(
        {"seed_a": seed, "dt": dt, "score": 0.3 + slope * np.log2(dt)}
        for seed, slope in enumerate(slopes)
        for dt in dts
    ).assign(metric="mutual_knn", gallery="other_clips", model_b="contrastive", state_b="trained")
    (found,) = trend.judge({"calibration": rows}, TemporalConfig(num_seeds=3))[
        "trends"
    ].itertuples()
    expected = scipy.stats.ttest_1samp(slopes, 0).confidence_interval()
    assert (found.slope_low, found.slope_high) == pytest.approx(expected)
    assert found.trend == "rises"


@pytest.mark.slow
def test_a_run_to_the_plateau_measures_likeness_as_the_loaded_encoder_does(tmp_path, real_data):
    from sklearn.neighbors import NearestNeighbors

    from prh_jax.studies.video_clips import batches, hmdb51

    data = VideoData("hmdb51", str(real_data / "hmdb51/videos"), str(tmp_path / "data"), 0.5)
    data.frame_size, data.look = 32, "grey"
    flags = {f"data__{name}": value for name, value in vars(data).items() if value}
    workdir = programs.run(
        "hmdb51:smoke",
        tmp_path / "run",
        **flags,
        metrics="mutual_knn",
        plateau=0.99,
        plateau_every=5,
    )
    stopped = programs.table(workdir, "plateaus")
    assert (stopped["reached"] | (stopped["steps"] == 20)).all() and (stopped["steps"] > 5).all()

    given = looks.shown(hmdb51.load(data), data)
    rows = batches.gallery(given, 16, 8, 0).ravel()
    clip = np.searchsorted(given.starts, rows, side="right") - 1
    latent = load_model(workdir, "contrastive", dt=1).activations(given.frames[rows])["latent"]
    latent = latent - latent.mean(axis=0)
    shares = []
    for row, own in zip(latent, clip, strict=True):
        others = given.sources[clip] != given.sources[own]
        near = NearestNeighbors(metric="cosine").fit(latent[others]).kneighbors([row], 10, False)
        shares.append(np.mean(given.labels[clip][others][near] == given.labels[own]))
    found = programs.table(workdir, "likeness").query("dt == 1 and against == 'class'")
    assert found["score"].item() == pytest.approx(np.mean(shares), abs=0.005)
