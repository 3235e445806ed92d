"""Tables to figures to `report.html`. Nothing here reads a model."""

from etils import epath

from prh_jax.report import compare, convergence, page, style, temporal, tictactoe
from prh_jax.report.findings import Findings

__all__ = ["draw"]

_REPORTS = {
    "tictactoe": tictactoe.build,
    "convergence": convergence.build,
    "temporal": temporal.build,
    "compare": compare.build,
}


def draw(workdir: epath.PathLike) -> str:
    """Draws a finished workdir's figures and `report.html`, and returns the finding in words."""
    found = Findings.read(epath.Path(workdir))
    with style.styled():
        title, lead, sections = _REPORTS[found.study](found)
        page.write_report(workdir, title, lead, [*sections, found.provenance()])
    return lead
