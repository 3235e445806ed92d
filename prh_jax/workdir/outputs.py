"""A finished run's tables and report in its workdir, and the earlier ones that they displace."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from prh_jax.workdir import adoption, files, ownership

# Two results that agree in these hold the same numbers, unless a user's code has changed.
_IDENTITY = ("config", "data", "code")


def _names(workdir: epath.Path) -> list[str]:
    patterns = ("*.csv", "*.npz", "figures/*")
    return [name for pattern in patterns for name in ownership.recorded(workdir, pattern)]


def _keep(workdir: epath.Path, results: dict[str, Any] | None) -> epath.Path:
    """Copies the report into a new folder, with all that `report.draw` needs to draw it again."""
    folders = (workdir / "earlier" / str(number) for number in itertools.count(1))
    folder = next(each for each in folders if not each.exists() and not os.path.islink(each))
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
        ownership.owns(workdir, name) and ownership.content(workdir, name) != new
        for name, new in contents.items()
        if name.endswith(".csv")
    )


def make_way(
    workdir: epath.Path, contents: Mapping[str, bytes], results: dict[str, Any]
) -> epath.Path | None:
    """Clears the outputs of other settings, data or code. Returns where they are kept, if any."""
    for name, new in {**contents, "results.json": b""}.items():
        ownership.require_writable(workdir, name, new)
    before = adoption.read(workdir, "results.json")
    same = before and all(before.get(key) == results[key] for key in _IDENTITY)
    if same and not (results["own_code"] and _replaces_a_table(workdir, contents)):
        return None
    ownership.require_writable(workdir, "report.html", b"")
    kept = _keep(workdir, before) if ownership.owns(workdir, "report.html") else None
    # In this order, a kill leaves no report and no results.json beside tables that are not theirs.
    ownership.remove(workdir, "report.html", "results.json", *_names(workdir))
    return kept
