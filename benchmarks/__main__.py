"""Times prh_jax and its peers in turn, on the same inputs and threads, and checks that they agree.

python -m benchmarks [--only=knn,cka] [--json=FILE] [--timeout=SECONDS]
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
from absl import app, flags

from benchmarks.cases import FOR_A_GPU, TABLE_OF

Rows = list[dict[str, Any]]

_ONLY = flags.DEFINE_list("only", [x for x in TABLE_OF if x not in FOR_A_GPU], "The cases to run.")
_JSON = flags.DEFINE_string("json", "runs/benchmarks/figures.json", "Where the figures are saved.")
_TIMEOUT = flags.DEFINE_float("timeout", 1200, "The seconds after which a case is stopped.")
flags.register_validator(
    "only", lambda names: {*names} <= {*TABLE_OF}, f"choose from {', '.join(TABLE_OF)}"
)


def _stop(process: psutil.Process) -> None:
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def _alone(name: str) -> tuple[Rows, str]:
    """A case's rows, and why it failed if it did.

    It has a fresh process, so that no case inherits another's memory or compiled programs.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        file.touch()
        process = psutil.Popen([sys.executable, "-m", "benchmarks.cases", name, file])
        try:
            status = process.wait(_TIMEOUT.value)
            failure = f"exit status {status}" if status else ""
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            _stop(process)
            failure = f"stopped after {_TIMEOUT.value:g} s"
        return [json.loads(line) for line in file.read_text().splitlines()], failure


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def main(_: list[str]) -> int:
    # PyTorch shares the accelerator.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    saved = Path(_JSON.value)
    saved.parent.mkdir(parents=True, exist_ok=True)
    tables: dict[str, Rows] = {}
    for name in ("machine", *_ONLY.value):
        rows, failure = _alone(name)
        tables.setdefault(TABLE_OF.get(name, name), []).extend(rows)
        if failure:
            print(f"{name}: {failure}", flush=True)
            tables.setdefault("failures", []).append({"case": name, "failure": failure})
        saved.write_text(json.dumps(tables, indent=2))
    for rows in filter(None, tables.values()):
        print(
            "", pd.DataFrame(rows).to_string(index=False, na_rep="", float_format=_figure), sep="\n"
        )
    wrong = any(not row.get("agree", True) for rows in tables.values() for row in rows)
    return int(wrong or "failures" in tables)


if __name__ == "__main__":
    app.run(main)
