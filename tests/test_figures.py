"""Figures of users' names: each text is distinct, drawable, and overlaps no other."""

import dataclasses
import doctest
import itertools
import pathlib
import tarfile

import matplotlib
import numpy as np
import pandas as pd
import pytest
from etils import epath
from matplotlib.backends.backend_agg import FigureCanvasAgg

from prh_jax.reporting import labels, style, sweep
from prh_jax.reporting.findings import Findings
from prh_jax.studies.compare import report as compare

pytestmark = pytest.mark.filterwarnings("error")

STORED = pathlib.Path(__file__).parent / "released/67ed751/stored.tar.xz"
LONG = "transformer_encoder.residual_stream.after_attention"
NAMES = {
    "short": lambda i: f"layer{i}",
    "start": lambda i: f"block{i}.{LONG}",
    "middle": lambda i: f"{LONG}.{i}.{LONG}",
    "middle of one word": lambda i: f"{'x' * 40}{i}{'x' * 40}",
    "two places": lambda i: f"{LONG}.{i // 3}.{LONG}.{i % 3}.{LONG}",
    "chinese": lambda i: f"第{i}层",
    "no digits": lambda i: f"输出{chr(0x4E00 + i)}",
    "markup": lambda i: f"$\\frac{{{i}$\n<b>🙂",
}


@pytest.mark.parametrize("kind", NAMES)
def test_labels_are_short_distinct_and_drawable(kind):
    found = labels.legible(map(NAMES[kind], range(33)))
    assert len(set(found)) == 33 and max(map(len, found)) <= 32
    assert all(label.replace("…", "").isascii() and label.isprintable() for label in found)


def test_a_label_keeps_what_tells_its_name_from_the_others():
    assert labels.legible(["größe", "слой", "x" * 28]) == ["größe", "слой", "x" * 28]
    assert labels.legible(map(NAMES["start"], (1, 12))) == ["block1…", "block12…"]
    assert labels.legible(map(NAMES["middle"], (1, 12))) == ["…attention.1…", "…attention.12…"]
    result = doctest.testmod(labels)
    assert result.attempted and not result.failed


def test_a_font_that_the_user_adds_is_used():
    assert labels.legible(["layer Ⓐ"]) == ["layer …"]
    with matplotlib.rc_context({"font.family": ["DejaVu Sans", "STIXGeneral"]}):
        assert labels.legible(["layer Ⓐ"]) == ["layer Ⓐ"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(STORED) as archive:
        archive.extractall(folder, filter="data")
    return Findings.read(epath.Path(folder / "compare"))


def renamed(found, layers, files, targets):
    """A comparison's findings, with random scores between other layers of other files."""
    rng, models = np.random.default_rng(0), {"model_a": files[0], "model_b": files[1]}
    best = found["calibration"][:2].assign(point_a=layers[0][-1], point_b=layers[1][0], **models)
    grid = pd.DataFrame(
        itertools.product(best["metric"], *layers), columns=["metric", "point_a", "point_b"]
    )
    rows = [
        (file, point, target)
        for file, points in zip(files, layers, strict=True)
        for point, target in itertools.product(points, targets)
    ]
    probes = pd.DataFrame(rows, columns=["model", "point", "target"])
    tables = {
        "calibration": best,
        "null": found["null"][found["null"]["metric"].isin(best["metric"])],
        "alignment": grid.assign(score=rng.random(len(grid)), chance=0.1),
        "probes": probes.assign(
            accuracy=rng.random(len(rows)), majority=0.5, seed=0, folds="plain"
        ),
    }
    return dataclasses.replace(found, tables=found.tables | tables)


def assert_legible(figure):
    FigureCanvasAgg(figure).draw()  # Matplotlib warns of a missing glyph, or a collapsed layout.
    texts = [text for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = [
                tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high
            ]
            shown = [tick for tick in ticks if tick.get_visible()]
            assert len({tick.get_text() for tick in shown}) == len(shown)
            texts += shown
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts if text.get_text()]
    for text, box in boxes:
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
    for (first, one), (second, other) in itertools.combinations(boxes, 2):
        assert not one.overlaps(other), (first, second)


@pytest.mark.parametrize(
    ("kinds", "counts", "files", "targets"),
    [
        (
            ("start", "chinese"),
            (33, 25),
            (f"{LONG * 3}.npz", "模型.npz"),
            ["类别", "颜色", LONG * 2],
        ),
        (("no digits", "two places"), (81, 40), (f"a: {LONG}", f"b: {LONG}"), range(12)),
        (("middle of one word", "markup"), (1, 2), (f"{LONG}.0.pt", f"{LONG}.1.pt"), ["$x$"]),
    ],
    ids=["33 by 25", "81 by 40", "1 by 2"],
)
def test_the_figures_of_a_comparison(stored, kinds, counts, files, targets):
    layers = [list(map(NAMES[kind], range(n))) for kind, n in zip(kinds, counts, strict=True)]
    with style.styled():
        _, _, sections = compare.build(renamed(stored, layers, files, list(map(str, targets))))
        plots = {plot.name: plot.figure for section in sections for plot in section.figures}
        assert_legible(plots["layer_grid"])
        assert_legible(plots["probes"])
    grid = plots["layer_grid"].axes[0]
    assert (grid.get_ylabel()[:3], grid.get_xlabel()[:3]) == ("a: ", "b: ")
    # The page gives the full name behind each tick.
    (key,) = next(section.tables for section in sections if section.title.startswith("Every pair"))
    full = key[key["of"] == grid.get_xlabel()].set_index("in the figures")["full name"]
    assert [full[tick.get_text()] for tick in grid.get_xticklabels()] == layers[1]


def test_the_figure_of_a_sweep_over_files(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(sweep, "write_report", lambda *arguments: written.extend(arguments[-1]))
    files = ["视觉.npz", "语言.npz", f"{LONG * 9}.npz"]
    runs = pd.DataFrame({"run": list("pqr"), "status": "finished", "a": files})
    summary = pd.DataFrame({"run": list("pqr"), "quantity": "probe of 类别", "value": [1, 2, 3.0]})
    sweep.write(tmp_path, "compare", runs, summary)
    with style.styled():
        assert_legible(written[0].figures[0].figure)
