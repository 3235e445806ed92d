"""Every case by name, and the process that runs one.

python -m benchmarks.cases NAME FILE
"""

import importlib
import json
import sys
from collections.abc import Iterable
from typing import Any

# The cases of each module, and the table that they fill. A module is imported only by the process
# that runs its case, since it may load PyTorch or take the accelerator.
_MODULES = {
    "search": (
        "races",
        (
            *("knn", "knn_real", "knn_sorted", "knn_tied", "knn_one_point"),
            *("knn_jit", "knn_jit_repeats", "knn_jit_constant"),
            *("knn_million", "knn_million_256"),
        ),
    ),
    "analysis": (
        "races",
        ("mutual_knn", "cka", "cka_formula", "grid", "calibrate", "svm_64", "svm_256"),
    ),
    "maps": ("races", ("ridge_maps",)),
    "training": (
        "races",
        (
            *("transformer_64", "transformer_256", "autoencoder", "contrastive"),
            *("paper_transformer", "paper_autoencoder", "paper_contrastive", "eight_seeds"),
        ),
    ),
    "cold": ("processes", ("cold_mutual_knn", "cold_probe", "cold_compare")),
    "release": ("processes", ("compare_warm", "compare_cold", "video_analysis", "all_games")),
    "large_features": ("wholes", ("compare_wide",)),
    "growth": ("growth", ("cka_null",)),
    "scale": ("scales", ("scale_cka", "scale_svcca")),
    "streams": ("scales", ("running_cka",)),
    "waits": ("waits", ("help", "new_n", "second_run")),
}
TABLE_OF = {name: table for table, names in _MODULES.values() for name in names}
# These would take a CPU hours, and so run only when they are named.
FOR_A_GPU = [name for name in TABLE_OF if name.startswith(("knn_million", "paper_", "eight_"))]


def _rows(name: str) -> Iterable[dict[str, Any]]:
    from benchmarks import timing

    if name == "machine":
        return [timing.machine()]
    (module,) = (module for module, (_, names) in _MODULES.items() if name in names)
    made = importlib.import_module(f"benchmarks.{module}").CASES[name]()
    return [timing.race(made)] if isinstance(made, timing.Case) else made


def _brief(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run(name: str, path: str) -> None:
    """Prints and saves each row as it is measured, so that a time-out loses only the last."""
    for row in _rows(name):
        with open(path, "a") as file:
            print(json.dumps(row), file=file)
        print(f"{name}:", ", ".join(f"{key}={_brief(x)}" for key, x in row.items()), flush=True)


if __name__ == "__main__":
    run(*sys.argv[1:])
