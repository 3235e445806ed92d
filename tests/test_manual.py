"""The manual is short, its links lead somewhere, and its examples print what it shows."""

import contextlib
import io
import re

import programs
import pytest

from prh_jax import config, report, studies

ROOT = programs.TESTS.parent
MANUAL = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs" / "api.md"})]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"```python\n((?:(?!```).)*)```\n\n```text\n(.*?)```", re.DOTALL)
# Extraction's examples need real data and models, so real_size/test_pretrained.py runs them.
WITH_EXAMPLES = [
    page for page in MANUAL if page.stem != "extract" and EXAMPLE.search(page.read_text("utf-8"))
]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_manual_is_within_its_length():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 20_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_source_names_only_pages_that_exist():
    for folder in ("prh_jax", "configs", "examples", "benchmarks"):
        for file in (ROOT / folder).rglob("*.py"):
            for name in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8")):
                assert (ROOT / name).exists(), (file, name)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_a_page_shows_real_output(page):
    namespace = {}
    for code, shown in EXAMPLE.findall(page.read_text("utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, namespace)
        assert printed.getvalue() == shown


def test_no_page_of_examples_goes_unrun():
    stems = {page.stem for page in WITH_EXAMPLES}
    assert stems >= {"README", "extending", "metrics", "probes", "statistics", "tutorial"}


def test_the_objective_shown_is_the_examples():
    page = (ROOT / "docs" / "extending.md").read_text("utf-8")
    shown = re.search(r"```python\n(@video.register.*?)```", page, re.DOTALL)[1]
    assert shown in (ROOT / "examples" / "own_objective.py").read_text("utf-8")


@pytest.mark.slow
def test_the_comparison_of_two_files_says_what_its_page_shows(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "compare.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    studies.run(config.CompareConfig(a="a.npy", b="b.npy", metrics=("mutual_knn",)), "run")
    assert report.draw("run") in " ".join(page.split())
