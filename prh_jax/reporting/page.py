"""One self-contained HTML page from sections of text, figures and tables."""

import base64
import dataclasses
import io
import sys
from collections.abc import Sequence

import jinja2
import pandas as pd
from etils import epath
from matplotlib.figure import Figure

from prh_jax.reporting import style
from prh_jax.workdir import ownership


@dataclasses.dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


@dataclasses.dataclass(frozen=True)
class Card:
    """One sample, shown by its text and any picture."""

    text: str
    jpeg: bytes | None = None
    look: str = ""  # a CSS class: "query" or "marked"


@dataclasses.dataclass(frozen=True)
class Strip:
    """A row of cards, such as a sample and its nearest neighbours."""

    title: str
    cards: Sequence[Card]
    heading: str = ""


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    figures: Sequence[Plot] = ()
    tables: Sequence[pd.DataFrame] = ()
    strips: Sequence[Strip] = ()


def number(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if pd.isna(value):
        return "–"
    return f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}"


def interval(value: float, low: float, high: float) -> str:
    return number(value) + ("" if pd.isna(low) else f" [{number(low)}, {number(high)}]")


def _as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def write_report(
    workdir: epath.PathLike, title: str, lead: str, sections: Sequence[Section]
) -> None:
    """Writes `report.html`, and each figure under `figures/` as PNG and PDF."""
    workdir = epath.Path(workdir)
    figures: dict[str, bytes] = {}

    def embed(plot: Plot) -> str:
        png, pdf = io.BytesIO(), io.BytesIO()
        with style.styled():
            plot.figure.savefig(png, format="png", dpi=130)
            plot.figure.set_layout_engine(None)  # reuses the PNG's layout, which saves time
            plot.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        figures[f"figures/{plot.name}.pdf"] = pdf.getvalue()
        figures[f"figures/{plot.name}.png"] = png.getvalue()
        return _as_base64(png.getvalue())

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters.update(embed=embed, base64=_as_base64, number=number)
    page = environment.get_template("page.jinja").render(title=title, lead=lead, sections=sections)
    ownership.write(workdir, {"report.html": page})
    for name, png in figures.items():
        if ownership.may_write(workdir, name, png):
            ownership.write(workdir, {name: png})
        else:
            # The page embeds its figures, so the user's file of this name can stay.
            print(
                f"note: {workdir / name} is not as a run wrote it, and is left alone; "
                "report.html has the new figure.",
                file=sys.stderr,
            )
    ownership.remove(workdir, *set(ownership.recorded(workdir, "figures/*")) - set(figures))
