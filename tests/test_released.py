"""What each release stored still opens, and what it made public is still there."""

import functools
import io
import json
import lzma
import tarfile

import numpy as np
import pandas as pd
import programs
import pytest
from released import public_surface, write_fixtures
from test_video_upgrade import released_key
from tiers import slow_but

from prh_jax import cli, report, studies
from prh_jax.io.features import feature_files

RELEASES = {
    path.parent.name: path.parent for path in sorted(programs.TESTS.glob("released/*/runs.json"))
}
RUNS = {
    f"{release}/{name}": run
    for release, folder in RELEASES.items()
    for name, run in json.loads((folder / "runs.json").read_text()).items()
}
STUDIES = [run for run in RUNS if not run.endswith("/sweep")]
# What each release added to the name of a folder of decoded video.
DECODER_REVISION = {"67ed751": (), "b4d8b5a": (2,)}
# What a correction may have moved since: intervals, and neighbours that were tied to rounding.
CORRECTED = {"low", "high", "gain_low", "gain_high", "tied_share"}


@functools.cache
def archive_of(release):
    return lzma.decompress((RELEASES[release] / "stored.tar.xz").read_bytes())


@pytest.fixture
def workdir(run, tmp_path, monkeypatch):
    """The workdir of `run`, in the current folder beside its inputs."""
    release, name = run.split("/")
    wanted = {name, f"{name}-activations.npz", "inputs", "data"}
    with tarfile.open(fileobj=io.BytesIO(archive_of(release))) as archive:
        members = [each for each in archive if each.name.split("/")[0] in wanted]
        archive.extractall(tmp_path, members, filter="data")
    # Decoded video is filed under its files' paths and times, which unpacking has changed.
    (decoded,) = tmp_path.glob("data/prh_videos/*/")
    key = released_key(sorted(tmp_path.glob("inputs/clips/*")), *DECODER_REVISION[release])
    decoded.rename(decoded.with_name(key))
    monkeypatch.chdir(tmp_path)
    return tmp_path / name


def tables(workdir):
    return {file.stem: programs.table(workdir, file.stem) for file in workdir.glob("*.csv")}


def contents(*folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files}


@pytest.mark.parametrize("run", [run for run in RUNS if RUNS[run]["models"]])
def test_stored_models_give_the_activations_that_they_gave(workdir, run):
    expected = np.load(f"{workdir}-activations.npz")
    found = write_fixtures.activations(workdir, RUNS[run]["models"])
    assert set(found) == set(expected)
    for key, x in found.items():
        np.testing.assert_allclose(x, expected[key], atol=2e-5, rtol=1e-4, err_msg=key)


@pytest.mark.parametrize("run", [run for run in RUNS if run.endswith("/survey_extracted")])
def test_stored_features_open_as_feature_files(workdir):
    files = sorted(workdir.glob("features/*.npz"))
    assert len(files) == 4  # two models and their twins
    for file in files:
        found, expected = feature_files.read_features(file), dict(np.load(file))
        assert list(found.ids) == expected.pop("ids").tolist()
        assert list(found.layers) == list(expected)
        for name, x in expected.items():
            np.testing.assert_array_equal(found.layers[name], x)


@pytest.mark.parametrize("run", slow_but(STUDIES, "67ed751/compare", "b4d8b5a/survey"))
def test_a_stored_report_is_drawn_again(workdir):
    figures = list(workdir.glob("figures/*.png"))
    before = {file: file.read_bytes() for file in workdir.glob("*.csv")}
    (workdir / "report.html").unlink()
    assert report.draw(workdir)
    is_rescored = workdir.name.startswith(("compare", "survey"))
    assert ("from an earlier release" in (workdir / "report.html").read_text()) == is_rescored
    assert (workdir / "report.html").read_text().count("data:image/png") >= len(figures) > 0
    assert all(file.read_bytes() == content for file, content in before.items())


def check_survey_table(name, old, new, extracted):
    """A survey now has more rows. Those that it had must be there, with the scores they had."""
    sides = ["model_a", "state_a", "model_b", "state_b", "preprocess"]
    keys, values = {
        "alignment": ([*sides, "metric", "point_a", "point_b"], ["score", "chance"]),
        "calibration": ([*sides, "metric"], ["score"]),
        "maps": ([*sides, "kind", "direction"], ["r2", "recall_1"]),
        "differences": (["reference", "model_a", "model_b", "metric", "preprocess"], []),
        "gallery_sizes": (["model_a", "model_b", "rule", "n"], []),
        "models": (["model"], ["parameters"]),
        "summary": (["quantity"], []),
    }.get(name, ([], []))
    if not keys:
        assert len(new) == len(old), name
        return
    both = old.merge(new, "inner", keys, suffixes=("", " now"), validate="one_to_one")
    assert len(both) == len(old), name
    if extracted and "state_a" in both:  # the twins are new draws
        both = both[(both["state_a"] == "trained") & (both["state_b"] == "trained")]
    for value in values:
        np.testing.assert_allclose(both[f"{value} now"], both[value], atol=5e-3, err_msg=name)


def unchanged_in_compare(name, table):
    """All but what rests on the best pair's null, which is now that of the excess over chance."""
    if name == "summary":
        return table[~table["quantity"].str.endswith("calibrated")]
    if name == "gallery_sizes":  # smaller galleries now hold whole blocks, and share their null
        return table[table["n"] == table["n"].max()].drop(columns="chance").query("k == 10")
    if name == "maps":  # their intervals now allow for the fitting of the map
        return table.drop(columns=[x for x in table if x.endswith(("_low", "_high"))])
    of_null = {"calibration": ["chance", "threshold", "calibrated"], "null": ["score"]}
    of_null["points"] = [column for column in table if column.endswith("calibrated")]
    return table.drop(columns=of_null.get(name, []))


def run_again(flags):
    if any(flag.startswith("--sweep") for flag in flags):
        programs.finish(programs.start(*flags, module="prh_jax.sweep"))
    else:
        overrides, others = cli.split_overrides(flags)
        spec, workdir = (flag.partition("=")[2] for flag in others)
        studies.run(cli.read_request(spec, overrides).config, workdir)


@pytest.mark.parametrize("run", slow_but(RUNS, "b4d8b5a/video"))
def test_the_same_command_resumes_and_gives_the_same_tables(workdir, run):
    if (workdir / "features").exists():
        pytest.importorskip("transformers")
    before, decoded = tables(workdir), workdir.parent / "data" / "prh_videos"
    kept = contents(workdir / "checkpoints", workdir / "features", *decoded.glob("*/1.0.0"))
    results = {file: json.loads(file.read_text()) for file in workdir.glob("results.json")}
    run_again(RUNS[run]["flags"])
    assert kept.items() <= contents(workdir.parent).items()
    assert len(list(decoded.glob("*/"))) == 1
    assert all(set(old) <= set(json.loads(file.read_text())) for file, old in results.items())
    after = tables(workdir)
    for table, old in before.items():
        assert set(old) <= set(after[table]), table
        same = [column for column in old if column not in CORRECTED | {"seconds"}]
        if results and next(iter(results.values()))["study"] == "survey":
            check_survey_table(table, old, after[table], extracted=(workdir / "features").exists())
        elif workdir.name.startswith(("compare", "sweep")):
            found, expected = (unchanged_in_compare(table, x[same]) for x in (after[table], old))
            pd.testing.assert_frame_equal(found, expected, atol=5e-3, obj=table)
        else:
            pd.testing.assert_frame_equal(after[table][same], old[same], atol=5e-3, obj=table)


def accepts(new, old):
    """Whether every call that suited the `old` arguments suits the `new` ones."""
    named = [argument for argument in old if not argument[1].startswith("VAR")]
    positional = [argument for argument in named if argument[1] != "KEYWORD_ONLY"]
    defaults = {name: default for name, _, default in new}
    added = [each for each in new if each[0] not in {name for name, _, _ in old}]
    return (
        [each[:2] for each in new[: len(positional)]] == [each[:2] for each in positional]
        and all(name in defaults and was in (None, defaults[name]) for name, _, was in named)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.fixture(scope="module")
def surface():
    return public_surface.describe()


# Settings that were changed on purpose.
FORMER_DEFAULTS = {
    "tictactoe": {
        "train.steps": 3800,
        "train.eval_every": 300,
        "text_steps_ratio": 0.5263,
        "num_samples": 128,
    }
}


def test_the_changelog_gives_the_flags_that_restore_each_former_default():
    changelog = (programs.TESTS.parent / "CHANGELOG.md").read_text("utf-8")
    for fields in FORMER_DEFAULTS.values():
        assert all(f"--config.{name}={was}" in changelog for name, was in fields.items())


@pytest.mark.parametrize("release", RELEASES)
def test_the_public_surface_has_only_grown(release, surface):
    old, new = json.loads((RELEASES[release] / "surface.json").read_text()), surface
    for name, was in old["names"].items():
        assert accepts(new["names"][name]["arguments"], was["arguments"]), name
        assert set(was["members"]) <= set(new["names"][name]["members"]), name
    for program, flags in old["flags"].items():
        assert set(flags) <= set(new["flags"][program])
    for spec, fields in old["configs"].items():
        now = new["configs"][spec.removesuffix(":default")]
        changed = {name: was for name, was in fields.items() if now.get(name, "gone") != was}
        assert changed == FORMER_DEFAULTS.get(spec.removesuffix(":default"), {}), spec
    for spec, fields in old.get("choices", {}).items():
        assert all(set(fields[x]) <= set(new["choices"][spec][x]) for x in fields), spec


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (lambda a, b, c=1, *, k=10: 0, True),
        (lambda b, a, *, k=10: 0, False),
        (lambda a, b, c, *, k=10: 0, False),
        (lambda a, b, *, k=5: 0, False),
        (lambda a, b: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(new, expected):
    old = public_surface.arguments(lambda a, b, *, k=10: 0)
    assert accepts(public_surface.arguments(new), old) == expected
