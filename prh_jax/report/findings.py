"""What a finished workdir holds, as a report sees it."""

import dataclasses
import json
from typing import Any

import pandas as pd
from etils import epath

from prh_jax import files, tables, workdir
from prh_jax.report.page import Section


@dataclasses.dataclass(frozen=True)
class Findings:
    path: epath.Path
    study: str
    config: dict[str, Any]
    results: dict[str, Any]
    tables: tables.Tables

    @classmethod
    def read(cls, path: epath.Path) -> "Findings":
        workdir.read_description(path)
        results = files.read_json(path / "results.json")
        made = {name: tables.read(path / f"{name}.csv") for name in results["tables"]}
        return cls(path, results["study"], results["config"], results, made)

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.tables[name]

    def notes(self) -> list[Section]:
        return [Section("Notes", self.results["notes"])] if self.results["notes"] else []

    def provenance(self) -> Section:
        devices = self.results["devices"]
        versions = ", ".join(f"{name} {v}" for name, v in self.results["versions"].items())
        return Section(
            "How this was run",
            (
                f"{len(devices)} × {devices[0]}; {sum(self.results['seconds'].values()):.0f} s of "
                f"work; {versions}.",
                f"Tables beside this page: {', '.join(f'{name}.csv' for name in self.tables)}.",
                f"Settings: {json.dumps(self.config, ensure_ascii=False)}",
            ),
        )
