"""Moves a report and its tables to `earlier/N/` before a run with other results replaces them."""

import itertools
from collections.abc import Mapping

from etils import epath

from prh_jax.workdir import files, ownership
from prh_jax.workdir.files import Json

# Two runs on the same data whose `results.json` agree in these entries have the same numbers,
# unless a user's own code took part.
_IDENTITY = ("config", "code")


def _names(workdir: epath.Path) -> list[str]:
    """The tables, arrays and figures that runs have written here."""
    patterns = ("*.csv", "*.npz", "figures/*")
    return [name for pattern in patterns for name in ownership.recorded(workdir, pattern)]


def keep(workdir: epath.Path, results: Json | None = None) -> epath.Path:
    """Copies the report into a new folder, with all that `report.draw` needs to draw it again."""
    folders = (f"earlier/{number}" for number in itertools.count(1))
    folder = workdir / next(each for each in folders if not ownership.is_taken(workdir, each))
    for name in (*_names(workdir), "report.html"):
        if ownership.owns(workdir, name):
            files.write(folder / name, (workdir / name).read_bytes())
    if results:
        files.write_json(folder / "results.json", results | {"complete": True})
        description = {key: results[key] for key in ("format_version", "study", "config")}
        files.write_json(folder / "config.json", description)
    return folder


def _replaces_a_table(workdir: epath.Path, contents: Mapping[str, bytes]) -> bool:
    return any(
        ownership.owns(workdir, name) and files.read(workdir / name) != new
        for name, new in contents.items()
        if name.endswith(".csv")
    )


def make_way(
    workdir: epath.Path,
    contents: Mapping[str, bytes],
    results: Json,
    before: Json | None,
    extended: str = "",
) -> epath.Path | None:
    """Clears away outputs of other settings, data or code, and returns the folder of their copy.

    `contents` are the files about to be written. `results` and `before` are the new and the old
    `results.json`. Outputs of the data `extended` count as the same, as the new ones hold them.
    """
    for name, new in {**contents, "results.json": b""}.items():
        ownership.require_writable(workdir, name, new)
    same = (
        before
        and before["data"] in (results["data"], extended or results["data"])
        and all(before[key] == results[key] for key in _IDENTITY)
    )
    if same and not (results["own_code"] and _replaces_a_table(workdir, contents)):
        return None
    ownership.require_writable(workdir, "report.html", b"")
    kept = keep(workdir, before) if ownership.owns(workdir, "report.html") else None
    # The tables go last, so that a kill never leaves a report or results.json without its tables.
    ownership.remove(workdir, "report.html", "results.json", *_names(workdir))
    return kept
