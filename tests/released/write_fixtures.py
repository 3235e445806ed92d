"""Stores what a release writes, so that every later release can be tested against it.

Run it with the released commit and its `real` extra installed, from the root of the checkout:

    PYTHONPATH=tests:. python tests/released/write_fixtures.py tests/released/COMMIT

It writes `stored.tar.xz` (a tiny workdir of each study, a sweep, decoded video, their inputs, and
the activations that `load_model` gives), `runs.json` (each workdir's flags, and the models whose
activations are stored) and `surface.json` (see `public_surface.py`).
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import oracles
import pandas as pd
from PIL import Image
from released import public_surface
from video_helpers import write_video

import prh_jax

GAMES = ["X22 O32 X31 O13 X11 O21 X33", "X11 O12 X21 O22 X31", "X33 O11 X13"]
CONNECT_FOUR_GAMES = ["d1 d2 e1", "a1 b1 a2 b2 a3 b3 a4"]
_SMALL_VIDEO = ["model.channels=4,4,4", "model.latent=8", "metrics=mutual_knn"]
_FILES = ["a=inputs/a.npz", "b=inputs/b.npy"]
# By workdir: the config and its overrides. Paths are relative, so that the folder can move.
RUNS = {
    "tictactoe": ["tictactoe:smoke", "model.width=8", "model.layers=1", "metrics=mutual_knn"],
    "connect_four": ["connect_four:smoke", "metrics=cka", "num_games=64"],
    "convergence": ["convergence:smoke"],
    "encodings": ["encodings:smoke"],
    "moving_mnist": ["moving_mnist:smoke", *_SMALL_VIDEO],
    "video": [
        "video:smoke",
        *_SMALL_VIDEO,
        *("data.path=inputs/clips", "data.data_dir=data", "dts=0.5", "analysis.k=4"),
    ],
    "video_worlds": ["video_worlds:smoke"],
    "compare": ["compare", *_FILES, "labels=inputs/labels.csv"],
    "compare_blocks": [
        *("compare", *_FILES, "metrics=mutual_knn,cka", "maps=ridge,orthogonal"),
        *("blocks=inputs/blocks.csv", "labels=inputs/quantities.csv"),
    ],
    "survey": [
        *("survey:smoke", "models=inputs/a.npz,inputs/b.npy,inputs/c.npz"),
        *("metrics=mutual_knn,unbiased_cka", "preprocess=none,whiten,residualize"),
        *("maps=ridge,orthogonal", "table=inputs/samples.csv", "confounds=size"),
        "scores=inputs/scores.csv",
    ],
    "survey_extracted": [
        "survey:smoke",
        "models=inputs/vit,inputs/bert",
        "table=inputs/photos.csv",
    ],
    "sweep": ["compare", *_FILES, "metrics=cka"],
}
MODELS = {
    "tictactoe": [{"model": "text"}, {"model": "image"}, {"model": "text", "step": 0}],
    "connect_four": [{"model": "text"}, {"model": "image"}],
    "convergence": [{"model": "text", "width": 8, "seed": 1}, {"model": "image", "width": 4}],
    "encodings": [{"model": "one_token", "seed": 0}, {"model": "ciphered", "seed": 1}],
    "moving_mnist": [{"model": "autoencoder", "seed": 1}, {"model": "contrastive", "dt": 4}],
    "video": [{"model": "autoencoder"}, {"model": "contrastive"}],
    "video_worlds": [{"model": "contrastive", "world": "cluttered", "dt": 4}],
}
# The program as it is, but with coarse figures: at full size they would be most of the archive.
_PROGRAM = """
import runpy, sys
from matplotlib.figure import Figure

save = Figure.savefig
Figure.savefig = lambda *given, **options: save(*given, **options | {"dpi": 24})
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def flags(name):
    config, *overrides = RUNS[name]
    swept = ["--sweep=seed=0,1"] if name == "sweep" else []
    fields = [f"--config.{override}" for override in overrides]
    return [f"--config={config}", *fields, *swept, f"--workdir={name}"]


def activations(workdir, requests):
    """What each of a workdir's `MODELS` gives, by "model index/readout/point"."""
    found = {}
    for index, request in enumerate(requests):
        model = prh_jax.load_model(workdir, **request)
        if model.frame_shape:
            shape = (3, *model.frame_shape)
            frames = np.random.RandomState(0).randint(256, size=shape).astype(np.uint8)
            read = {"frames": model.activations(frames)}
        else:
            games = CONNECT_FOUR_GAMES if workdir.name == "connect_four" else GAMES
            read = {readout: model.activations(games, readout) for readout in ("mean", "last")}
        for readout, layers in read.items():
            found |= {f"{index}/{readout}/{point}": x for point, x in layers.items()}
    return found


def _write_inputs(folder):
    rng = np.random.RandomState(0)
    for i in range(6):
        blocks = rng.randint(256, size=(12, 2, 2, 3)).astype(np.uint8)
        write_video(folder / "clips" / f"{i}.avi", blocks.repeat(16, 1).repeat(16, 2), 10)
    (folder / "clips" / "broken.mp4").write_bytes(b"not a video")
    a, b = (x.astype(np.float32) for x in oracles.related(0, n=120, dim_b=12))
    noise = rng.randn(2, 120, 12).astype(np.float32)
    np.savez(folder / "a.npz", early=noise[0], late=a)
    np.save(folder / "b.npy", np.stack([noise[1], b], axis=1))
    for name, scale in (("c", 0.5), ("c.untrained", 4)):
        np.savez(folder / f"{name}.npz", only=a + scale * rng.randn(*a.shape).astype(np.float32))
    tables = {
        "labels": {"animal": np.where(a[:, 0] > 0, "cat", "dog")},
        "quantities": {"weight": a[:, 1]},
        "blocks": {"clip": np.arange(120) // 4},
        "samples": {"text": [f"sample {i}" for i in range(120)], "size": a[:, 2]},
        "scores": {"model": ["inputs/a.npz", "inputs/b.npy", "inputs/c.npz"], "mark": [3, 1, 2]},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)


def _write_models_and_photos(folder):
    import tiny_models  # needs PyTorch, which the tests that import this file may lack

    for kind in ("vit", "bert"):
        tiny_models.save(kind, folder / kind)
        # Features are filed under these times, and an archive keeps only whole seconds exactly.
        for file in (folder / kind).iterdir():
            os.utime(file, (1_700_000_000,) * 2)
    rng, rows = np.random.RandomState(0), []
    (folder / "photos").mkdir()
    for i in range(42):
        pixels = rng.randint(256, size=(2, 2, 3)).astype(np.uint8).repeat(8, 0).repeat(8, 1)
        Image.fromarray(pixels).save(folder / f"photos/{i}.png")
        rows.append((f"photos/{i}.png", " ".join(rng.choice(tiny_models.WORDS, 6))))
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv(folder / "photos.csv", index=False)


def _anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    # TensorBoard ends these names with the host's.
    member.name = re.sub(r"(tfevents\.\d+)\..*", r"\1.host", member.name)
    return member


def _pack(folder, file):
    # Orbax notes the absolute path in these, and reads only whether they exist.
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text(re.sub(r"/.*/(?=\w+/checkpoints/)", "", marker.read_text()))
    with tarfile.open(file, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=_anonymous)


def main(target):
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_inputs(folder / "inputs")
        _write_models_and_photos(folder / "inputs")
        for name in RUNS:
            program = "prh_jax.sweep" if name == "sweep" else "prh_jax.main"
            command = [sys.executable, "-c", _PROGRAM, program, *flags(name)]
            subprocess.run(command, cwd=folder, check=True)
        for name, requests in MODELS.items():
            np.savez(folder / f"{name}-activations.npz", **activations(folder / name, requests))
        _pack(folder, target / "stored.tar.xz")
    runs = {name: {"flags": flags(name), "models": MODELS.get(name, [])} for name in RUNS}
    for name, content in (("runs", runs), ("surface", public_surface.describe())):
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
