"""Reads a finished workdir for its report, in today's format, and checks it for damage."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable

import pandas as pd
from etils import epath

from prh_jax import workdir
from prh_jax.errors import UserError, require
from prh_jax.reporting.page import Section
from prh_jax.workdir import files, migrations, ownership, tables


def _damaged(file: epath.Path) -> str:
    return f"{file} is missing or damaged; run the study's command again, which rewrites it."


def _read_table(path: epath.Path, name: str) -> pd.DataFrame:
    content = files.read(path / name) or b""
    require(content.endswith(b"\n"), _damaged(path / name))  # or it has been truncated
    try:
        return tables.loads(content.decode())
    except ValueError:
        raise UserError(_damaged(path / name)) from None


@dataclasses.dataclass(frozen=True)
class Findings:
    """A finished run's settings, `results.json` and tables. `found["name"]` is `name.csv`."""

    path: epath.Path
    study: str
    config: files.Json
    results: files.Json
    tables: tables.Tables

    @classmethod
    def read(cls, path: epath.Path) -> "Findings":
        workdir.read_description(path)
        results = workdir.read_results(path)
        if results is None:
            raise UserError(_damaged(path / "results.json"))
        workdir.prepare(path)
        made = {name: _read_table(path, f"{name}.csv") for name in results["tables"]}
        for name in ownership.recorded(path, "*.npz"):
            content = files.read(path / name) or b""
            require(zipfile.is_zipfile(io.BytesIO(content)), _damaged(path / name))
        results["notes"] += [
            f"{name}.csv has changed since the run wrote it, and is shown as it is now."
            for name in made
            if not ownership.owns(path, f"{name}.csv")
        ]
        made, notes = migrations.upgrade_tables(results, made)
        results["notes"] = [*notes, *results["notes"]]
        return cls(path, results["study"], results["config"], results, made)

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.tables[name]

    def section(self, table: str, make: Callable[[pd.DataFrame], Section]) -> list[Section]:
        """The section that shows an optional table, or nothing if the run has no such table."""
        return [make(self[table])] if table in self.tables else []

    def notes(self) -> list[Section]:
        return [Section("Notes", self.results["notes"])] if self.results["notes"] else []

    def provenance(self) -> Section:
        devices = self.results["devices"]
        names = ", ".join(f"{name}.csv" for name in self.results["tables"])
        versions = ", ".join(f"{name} {v}" for name, v in self.results["versions"].items())
        return Section(
            "How this was run",
            (
                f"{len(devices)} × {devices[0]}; {sum(self.results['seconds'].values()):.0f} s of "
                f"work; {versions}.",
                f"Tables beside this page: {names}.",
                f"Settings: {json.dumps(self.config, ensure_ascii=False)}",
            ),
        )
