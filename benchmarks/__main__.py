"""Times prh_jax and its peers in turn, on the same inputs and threads, and checks that they agree.

python -m benchmarks [--only=knn,cka] [--json=FILE]
"""

import concurrent.futures
import json
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app, flags

_CASES = (
    *("knn", "mutual_knn", "cka", "cka_formula", "grid", "calibrate", "svm_64", "svm_256"),
    *("transformer_64", "transformer_256", "autoencoder", "contrastive"),
)
_SCALES = ("scale_knn", "scale_cka", "scale_svcca")
_ONLY = flags.DEFINE_list("only", [*_CASES, *_SCALES], "The cases to run.")
_JSON = flags.DEFINE_string("json", None, "A file for every figure measured.")
flags.register_validator(
    "only", lambda names: {*names} <= {*_CASES, *_SCALES}, f"choose from {_CASES + _SCALES}"
)


def _alone(function: Callable, *arguments: Any) -> Any:
    """In a fresh process, so that no case inherits another's memory or compiled programs."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _show(rows: list[dict[str, Any]]) -> None:
    if rows:
        print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format), end="\n\n")


def main(_: list[str]) -> int:
    # PyTorch shares the accelerator.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks import cases, scale, timing

    machine = _alone(timing.machine)
    print(machine, flush=True)
    races: list[dict[str, Any]] = []
    scales: list[dict[str, Any]] = []
    for name in _ONLY.value:
        if name in _SCALES:
            scales += [_alone(scale.measure, name, fraction) for fraction in (0.1, 1)]
        else:
            row = _alone(cases.race, name)
            rate = row.pop("flops") / row["ours_s"] / 1e9 / machine[f"gflops_{row.pop('dtype')}"]
            races.append(row | {"share_of_matmul": rate})
        print(name, "done", flush=True)
        if _JSON.value:
            record = {"machine": machine, "races": races, "scales": scales}
            Path(_JSON.value).write_text(json.dumps(record, indent=2))
    _show(races)
    _show(scales)
    return int(not all(row["agree"] for row in races))


if __name__ == "__main__":
    app.run(main)
