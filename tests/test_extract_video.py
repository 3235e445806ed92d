"""Clips, read by video models and by image models; and a model pinned to a revision."""

import shutil

import numpy as np
import pandas as pd
import programs
import pytest
from video_helpers import noise, quadrants, ramp, write_video

from prh_jax import extract
from prh_jax.errors import UserError
from prh_jax.io import media


@pytest.fixture
def tiny():
    pytest.importorskip("transformers")
    import tiny_models

    return tiny_models


def test_frames_are_evenly_spaced_and_upright(tmp_path):
    def places(path, count):
        return [round(np.asarray(x)[..., 1].mean() / 10) for x in media.read_frames(path, count)]

    assert places(write_video(tmp_path / "long.mp4", ramp(20), 10), 4) == [2, 7, 12, 17]
    assert places(write_video(tmp_path / "short.avi", ramp(2), 10), 4) == [0, 0, 1, 1]
    turned = write_video(tmp_path / "turned.mp4", quadrants(), 10, rotation=90)
    (frame,) = media.read_frames(turned, 1)
    assert np.abs(np.asarray(frame, int) - np.rot90(quadrants()[0])).mean() < 4
    cut = write_video(tmp_path / "cut.avi", noise(30), 10)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    assert "truncated" in media.unreadable(cut, "video")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["videomae", "timesformer", "vjepa2"])
def test_a_video_model_matches_its_own_forward_pass(tiny, tmp_path, kind):
    model, processor = tiny.save(kind, tmp_path / kind)
    clips = np.random.default_rng(0).integers(256, size=(3, 8, 20, 24, 3), dtype=np.uint8)
    found = extract(tmp_path / kind, clips, batch_size=2)
    body = model.base_model
    for row, clip in enumerate(clips):
        prepared = dict(processor([list(clip[1::2])], return_tensors="pt"))
        states = tiny.hooked(body, prepared, norms=("layernorm", "encoder.layernorm"))
        assert list(found) == list(states)
        for name, state in states.items():
            expected = state[0, 0] if kind == "timesformer" else state[0].mean(dim=0)
            np.testing.assert_allclose(found[name][row], expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [2, 7])
def test_an_image_model_averages_a_clips_frames(tiny, tmp_path, batch_size):
    tiny.save("vit", tmp_path / "vit")
    clips = [write_video(tmp_path / f"{i}.mp4", noise(12)[i:], 10) for i in range(3)]
    found = extract(tmp_path / "vit", clips, frames=3, batch_size=batch_size)
    frames = [frame for clip in clips for frame in media.read_frames(clip, 3)]
    for name, values in extract(tmp_path / "vit", frames).items():
        np.testing.assert_allclose(found[name], values.reshape(3, 3, -1).mean(axis=1), atol=2e-5)


@pytest.mark.slow
def test_a_survey_of_clips_takes_layers_and_max_tokens(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, models = np.random.default_rng(0), ["videomae", "vit", "bert"]
    for kind in models:
        tiny.save(kind, kind)
    names = [f"{i}.mp4" for i in range(16)]
    for name in names:
        write_video(f"clips/{name}", ramp(5, rng.integers(256)), 10)
    texts = [" ".join(rng.choice(tiny.WORDS, 9)) for _ in names]
    pd.DataFrame({"clip": names, "caption": texts}).to_csv("t.csv")
    settings = {"table": "t.csv", "models": ",".join(models), "untrained": False, "analysis__k": 3}
    with pytest.raises(UserError, match="0.mp4: does not exist.*--config.media"):
        programs.run("survey:smoke", tmp_path / "run", **settings)
    settings |= {"media": "clips", "max_tokens": 8, "frames": 2}
    with pytest.raises(UserError, match="layers names layer9, which none"):
        programs.run("survey:smoke", tmp_path / "run", layers="layer1,layer9", **settings)
    workdir = programs.run("survey:smoke", tmp_path / "run", layers="layer1,final", **settings)
    facts = programs.table(workdir, "models").set_index("model")
    assert list(facts.index) == [*models, "pixels", "words"]
    stored = {kind: np.load(workdir / facts["features"][kind]) for kind in models}
    assert list(stored["vit"]) == ["ids", "layer1", "final"] and "final" not in stored["bert"]
    with pytest.warns(UserWarning, match="cut to 8 tokens"):
        cut = extract("bert", texts, max_tokens=8)
    np.testing.assert_allclose(stored["bert"]["layer1"], cut["layer1"], atol=1e-5)
    by_frame = extract("vit", [f"clips/{name}" for name in names], frames=2)
    np.testing.assert_allclose(stored["vit"]["final"], by_frame["final"], atol=1e-5)


@pytest.mark.slow
def test_revisions_are_pinned_and_followed(tiny, tmp_path, monkeypatch):
    import torch
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, rng = tmp_path / "hub" / "models--lab--tiny", np.random.default_rng(0)
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("step0", "step50", "main")):
        model, _ = tiny.save("bert", branch)
        torch.manual_seed(seed)
        tiny.perturbed(model).save_pretrained(branch)
        shutil.copytree(branch, repository / "snapshots" / (str(seed) * 40))
        (repository / "refs" / branch).write_text(str(seed) * 40)
    texts = [" ".join(rng.choice(tiny.WORDS, 8)) for _ in range(40)]
    pinned = extract("lab/tiny", texts, revision="step50")["layer2"]
    np.testing.assert_array_equal(pinned, extract("step50", texts)["layer2"])
    assert not np.allclose(pinned, extract("lab/tiny", texts)["layer2"])

    pd.DataFrame({"one": texts, "other": texts[::-1]}).to_csv("t.csv")
    settings = {"table": "t.csv", "reference": "lab/tiny#step50@one"}
    programs.run(
        "trajectory:smoke", tmp_path / "a", checkpoints="lab/tiny#step0@one,step50", **settings
    )
    programs.run("trajectory:smoke", tmp_path / "b", checkpoints="step0@one,step50", **settings)
    on_hub, saved = (programs.table(tmp_path / x, "trajectory") for x in "ab")
    pd.testing.assert_frame_equal(on_hub, saved)
    assert on_hub["step"].tolist() == [0, 50] and on_hub["score"][0] < on_hub["score"][1] == 1
    assert programs.table(tmp_path / "a", "steps")["stamp"].astype(str)[1] == "1" * 40
