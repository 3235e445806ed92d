"""Every size has a stated limit, and what passes a limit or the memory is refused at the start."""

import errno
import re
import sys
import typing
from pathlib import Path

import numpy as np
import programs
import pytest

from prh_jax import cli, config
from prh_jax.analysis import limits
from prh_jax.backend import memory
from prh_jax.errors import UserError
from prh_jax.metrics.core import Job
from prh_jax.settings import common, grid, loading
from prh_jax.studies import catalogue
from prh_jax.studies.compare import sizes as compare_sizes
from prh_jax.studies.video_clips import moving_mnist

GIB = 2**30
NEEDED = {
    "compare": {"a": "a", "b": "b"},
    "trajectory": {"reference": "a", "checkpoints": "b"},
    "hmdb51": {"data.path": "x"},
    "video": {"data.path": "x"},
}
NO_SIZE = (common.ANY_COUNT, common.ANY_FLOAT32, common.ANY_SEED)


def request(spec, fields=""):
    overrides = dict(field.split("=") for field in fields.split())
    return cli.read_request(spec, NEEDED.get(spec.partition(":")[0], {}) | overrides)


def check_memory(settings, **known):
    catalogue.runner(settings.study).check_memory(settings, **known)


def numeric_fields():
    for spec in loading.shipped():
        settings = request(spec).settings
        for name, field, _ in common.walk(settings):
            kind = loading.field_type(settings, name)
            if {kind, *typing.get_args(kind)} & {int, float}:
                yield spec, name, field.metadata


@pytest.fixture
def free(monkeypatch):
    """`free(gib)` makes that the whole of the memory, of which the process holds none."""

    def set_free(gib):
        monkeypatch.setattr(memory, "resident", lambda: 0)
        monkeypatch.setattr(memory, "mapped", lambda: 0)
        monkeypatch.setattr(memory, "available", lambda: memory.Limit(gib * GIB, "of free memory"))

    return set_free


@pytest.mark.slow
def test_every_numeric_field_refuses_a_huge_value():
    for spec, name, _ in numeric_fields():
        with pytest.raises(UserError, match=rf"^{name}=\S+ is (past the limit|impossible)"):
            _ = request(spec, f"{name}=1e300").config


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[1] / "docs" / "limits.md").read_text().splitlines()
    for _, name, bounds in numeric_fields():
        if bounds.get("most"):
            row = "".join(line for line in manual if line.startswith("|") and f"`{name}`" in line)
            stated = "sets no size" if bounds["most"] in NO_SIZE else f"| {bounds['most']:,} |"
            assert stated in row, name


@pytest.mark.parametrize(
    "spec, fields, message",
    [
        ("moving_mnist", f"data.num_clips={10**8}", "past the limit of 1,000,000"),
        ("tictactoe", "model.width=16384", "past the limit of 8,192"),
        ("convergence", "widths=16,16384", "past the limit of 8,192"),
        ("tictactoe", f"train.batch_size={10**9}", "past the limit of 1,048,576"),
        ("tictactoe", f"train.steps={10**10}", "past the limit of 10,000,000"),
        ("compare", f"analysis.permutations={4 * 10**6}", "past the limit of 1,000,000"),
        ("compare", f"analysis.subsamples={10**9}", "past the limit of 10,000"),
        ("compare", "analysis.alpha=1e-320", "at least 1e-06"),
        ("tictactoe", "text_steps_ratio=1e6", r"train.steps \* text_steps_ratio=\d+ is past"),
        ("moving_mnist", f"dts={','.join(map(str, range(1, 1002)))}", "dts has 1,001 values"),
        ("moving_mnist", "num_seeds=1000 dts=1,2,3,4,5,6,7,8,9,10,11", r"len\(dts\)=11000"),
        ("convergence", "num_seeds=1000 widths=4,8,12,16,20,24,28,32,36,40,44", r"len\(widths\)"),
    ],
    ids=lambda value: value[:30],
)
def test_past_a_limit_is_refused_on_any_machine(spec, fields, message):
    with pytest.raises(UserError, match=message):
        _ = request(spec, fields).config


def test_a_huge_value_may_still_mean_never_or_all():
    fields = "train.eval_every=1e12 train.clip_norm=1e30 gallery_clips=1e9 analysis.svcca_dim=1e9"
    assert request("moving_mnist", fields).config.gallery_clips == 10**9


def test_a_sweep_is_counted_before_it_is_expanded():
    hundred = ",".join(map(str, range(1, 101)))
    axes = [f"{name}={hundred}" for name in ("seed", "train.steps", "model.layers", "analysis.k")]
    with pytest.raises(UserError, match="100,000,000 points, past the limit of 10,000"):
        grid.expand(config.TicTacToeConfig(), axes)
    with pytest.raises(UserError, match="200,000 seeds in all, past the limit of 100,000"):
        grid.expand(config.TicTacToeConfig(num_seeds=1000), [axes[1], "model.layers=1,2"])


@pytest.mark.parametrize(
    "spec, fields, cause",
    [
        ("moving_mnist", "data.num_clips=1000000", "data.num_clips=1000000"),
        ("moving_mnist", "train.batch_size=65536", "train.batch_size=65536"),
        ("moving_mnist", "model.channels=4096,8192", r"model.channels=\(4096, 8192\)"),
        ("moving_mnist", "model.channels=64 model.latent=65536", "model.latent=65536"),
        ("moving_mnist", "data.num_clips=50000 gallery_clips=10000", "gallery of 200,000"),
        ("moving_mnist", "analysis.permutations=1000000", "1,000,000 permutations"),
        ("tictactoe", "model.width=8192", "width 8192"),
        ("tictactoe", "model.layers=128", "128 layer"),
        ("tictactoe", "train.batch_size=1000000", "train.batch_size=1000000"),
        ("tictactoe", "num_games=200000 model.width=256", "num_games=200000"),
        ("tictactoe", "num_games=50000 analysis.k=10000", "analysis.k"),
        ("tictactoe", "analysis.permutations=1000000", "1,000,000 permutations"),
        ("tictactoe", "train.steps=10000000 train.eval_every=1 num_seeds=9", "train.eval_every"),
        ("convergence", "widths=16,8192", "width 8192"),
    ],
)
def test_too_large_for_the_memory_is_refused_before_any_file(tmp_path, free, spec, fields, cause):
    free(16)
    overrides = dict(field.split("=") for field in fields.split())
    with pytest.raises(UserError, match=r"needs \S+ GiB, and the limit is the 16.0 GiB") as error:
        programs.run(spec, tmp_path / "run", **overrides)
    assert re.search(cause, str(error.value)) and not (tmp_path / "run").exists()


@pytest.mark.parametrize("variant, gib", [("smoke", 2), ("default", 4), ("paper", 12)])
def test_shipped_configs_fit(free, variant, gib):
    free(gib)
    for spec in ("tictactoe", "convergence", "encodings", "video_worlds"):
        check_memory(request(f"{spec}:{variant}").config)
    for spec in ("moving_mnist", "hmdb51", "video"):
        settings = request(f"{spec}:{variant}").config
        check_memory(settings)
        check_memory(settings, gallery_frames=settings.gallery_clips * settings.gallery_frames)


def test_the_features_of_ordinary_models_fit(free):
    free(8)
    compare_sizes.check(request("compare").config, 2000, [1024] * 33, [768] * 25, classes=[100])


@pytest.mark.parametrize("cores", [1, 2])
def test_cka_counts_the_copies_of_its_features(free, cores, monkeypatch):
    monkeypatch.setattr("prh_jax.backend.threads.streams", lambda: cores)
    settings, widths = request("compare", "metrics=cka").config, [512] * 4
    free(2.2)  # the measured growth, once the files are read
    with pytest.raises(UserError, match="50,000 rows of 8 layers by cka"):
        compare_sizes.check(settings, 50_000, widths, widths)
    free(4)
    compare_sizes.check(settings, 50_000, widths, widths)


def test_compare_counts_its_probes(tmp_path, free):
    free(4)
    rng = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", rng.random((40_000, 2), np.float32))
    np.save(tmp_path / "labels.npy", np.arange(40_000) // 4)
    files = {"a": tmp_path / "x.npy", "b": tmp_path / "x.npy", "labels": tmp_path / "labels.npy"}
    with pytest.raises(UserError, match="Probing 40,000 rows .* 10,000 classes needs"):
        programs.run("compare", tmp_path / "run", **files)


def test_clips_that_cannot_be_mapped_are_not_called_damaged(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    np.save(tmp_path / "clips.npy", np.zeros((20, 8, 64, 64), np.uint8))
    monkeypatch.setattr(np.lib.format, "open_memmap", refuse)
    with pytest.raises(UserError, match="no memory to map"):
        moving_mnist.load(config.VideoData(path=str(tmp_path / "clips.npy")))


def test_an_accelerator_has_a_limit_of_its_own(free, monkeypatch):
    free(4)
    settings = request("tictactoe:paper").config
    monkeypatch.setattr(memory, "on_devices", lambda _: memory.Limit(GIB, "free on the GPU"))
    with pytest.raises(UserError, match="Training .* the 1.0 GiB free on the GPU"):
        check_memory(settings)
    # What a large card holds does not count against the host.
    monkeypatch.setattr(memory, "on_devices", lambda _: memory.Limit(80 * GIB, "free on the GPU"))
    free(6)
    check_memory(settings)


def test_a_metric_that_runs_in_numpy_counts_against_the_host_and_not_the_card(free, monkeypatch):
    settings = request("compare", "metrics=linear_predictivity").config
    need = limits.comparison(settings, [Job(50_000, (4096,), (4096,), 201)], "them", "use fewer")
    monkeypatch.setattr(memory, "on_devices", lambda _: memory.Limit(GIB, "free on the GPU"))
    free(500)
    limits.require_room([need])
    monkeypatch.setattr(memory, "on_devices", lambda _: memory.Limit(80 * GIB, "free on the GPU"))
    free(12)
    with pytest.raises(UserError, match="Comparing them by linear_predictivity"):
        limits.require_room([need])


def test_every_process_stops_if_one_is_short(free, monkeypatch):
    free(64)
    monkeypatch.setattr(limits.cluster, "any_process", lambda _: True)
    with pytest.raises(UserError, match="Another process"):
        check_memory(request("tictactoe:smoke").config)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells mapped files from the rest")
def test_a_refusal_does_not_count_a_mapped_file_as_more_room(tmp_path, monkeypatch):
    def stated_limit():
        with pytest.raises(UserError) as refusal:
            limits.require_room([limits.Need("It", "do less", 2**40)])
        return float(re.search(r"limit is the ([\d.]+) GiB", str(refusal.value))[1])

    monkeypatch.setattr(memory, "available", lambda: memory.Limit(2**30, "of free memory"))
    features = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**27,))
    before = stated_limit()
    features[:] = 1
    assert stated_limit() == pytest.approx(before, abs=0.2)
