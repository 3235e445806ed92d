import shutil

import numpy as np
import programs
import pytest
import study_checks
from programs import table
from video_helpers import write_video

import prh_jax
from prh_jax import cli, metrics
from prh_jax.errors import UserError
from prh_jax.studies.video import retrieval
from prh_jax.studies.video_clips import moving_mnist
from prh_jax.studies.video_models.gallery import Gallery

SMOKE = "moving_mnist:smoke"


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("moving_mnist")
    programs.finish(programs.start(f"--config={SMOKE}", f"--workdir={workdir}"))
    return workdir


@pytest.mark.slow
def test_the_output_keeps_the_contract(smoke):
    page = study_checks.check_contract(
        smoke, ["training", "alignment", "calibration"], ["dt", "gallery"]
    )
    assert "stand-ins" in page
    rows = table(smoke, "calibration").query("metric == 'mutual_knn' and gallery == 'other_clips'")
    assert set(rows["dt_unit"]) == {"frames"} and set(rows["null"]) == {"clips"}
    assert rows["model_b"].tolist() == ["contrastive"] * 2 + [
        "autoencoder",
        "contrastive",
        "pixels",
        "contrastive",
    ]
    assert rows["seed_b"].tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.slow
def test_the_scores_are_those_of_the_saved_models_on_held_out_clips(smoke):
    config = cli.read_request(SMOKE, {}).config
    clips = moving_mnist.load(config.data)
    gallery = Gallery(clips, retrieval.gallery_rows(clips, config))
    clip = gallery.indices.ravel() // 20
    assert clips.held_out[clip].all()
    a = prh_jax.load_model(smoke, "autoencoder").activations(gallery.frames)["latent"]
    b = prh_jax.load_model(smoke, "contrastive", dt=4).activations(gallery.frames)["latent"]
    rows = (
        table(smoke, "alignment").query("metric == 'mutual_knn' and dt == 4").set_index("gallery")
    )
    for name, exclude in (("all_frames", None), ("other_clips", clip)):
        expected = float(metrics.mutual_knn(a, b, center=True, exclude=exclude))
        assert rows["score"][name] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(UserError, match="2 models"):
        prh_jax.load_model(smoke, "contrastive")


@pytest.mark.slow
def test_two_processes_give_the_one_process_result(smoke, tmp_path):
    flags = (f"--config={SMOKE}", "--config.metrics=mutual_knn,cka")
    study_checks.check_two_processes(smoke, tmp_path, *flags)


@pytest.mark.slow
def test_a_folder_of_videos_with_a_bad_clip(tmp_path, drawing):
    folder, rng = tmp_path / "clips", np.random.default_rng(0)
    folder.mkdir()
    for i in range(8):
        frames = rng.integers(256, size=(12, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
        write_video(folder / f"{i}.avi", frames, 10)
    (folder / "<b>broken.mp4").write_bytes(b"not a video")
    settings = {"data__path": folder, "data__data_dir": tmp_path / "data", "metrics": "cka"}
    settings |= {"analysis__k": 4, "model__channels": "4,", "model__latent": 8}

    with pytest.raises(UserError, match="less than a frame"):
        programs.run("video:smoke", tmp_path / "run", dts=0.05, **settings)
    workdir = programs.run("video:smoke", tmp_path / "run", dts=0.5, **settings)
    page = (workdir / "report.html").read_text()
    assert "Skipped &lt;b&gt;broken.mp4" in page and "1 skipped" in page
    assert "supports no finding" in page

    shutil.copy(folder / "0.avi", folder / "8.avi")
    with pytest.raises(UserError, match="trained on other data"):
        programs.run("video:smoke", workdir, dts=0.5, **settings)
