"""From a finished workdir's tables to its figures and `report.html`."""

from collections.abc import Callable

from etils import epath

from prh_jax.reporting import page, style
from prh_jax.reporting.findings import Findings

# A study's function that gives its report's title, opening paragraph and sections.
Build = Callable[[Findings], tuple[str, str, list[page.Section]]]


def draw(workdir: epath.PathLike, build: Build) -> str:
    """Writes the report, and returns its opening paragraph."""
    found = Findings.read(epath.Path(workdir))
    with style.styled():
        title, lead, sections = build(found)
        page.write_report(workdir, title, lead, [*sections, found.provenance()])
    return lead
