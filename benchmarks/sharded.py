"""What each device holds of sharded features: `python -m benchmarks.sharded`.

The programs are compiled for eight simulated devices, and not run. Each figure is the arguments,
results and scratch space of the work's largest program, as a share of one layer.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from prh_jax.backend import devices
from prh_jax.metrics.hsic import sharded_kernels as kernels
from prh_jax.metrics.search import sharded_passes, space
from prh_jax.probes import solver, svm, validation

DEVICES, ROWS, WIDTH = 8, 2**20, 1024


def _program(name: str, function: Callable, *arguments: Any, **options: Any) -> Any:
    """Prints the program's share, and gives the shapes and shardings of its results."""
    compiled = function.lower(*arguments, **options).compile()  # type: ignore[attr-defined]
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    print(f"{name:32} {held / (4 * ROWS * WIDTH):.3f}")
    return compiled.out_info


def main() -> None:
    x: Any = jax.ShapeDtypeStruct((ROWS, WIDTH), np.float32, sharding=P(devices.AXIS))
    order, used, seed = np.arange(ROWS, dtype=np.int32), np.ones(ROWS, bool), np.uint32(0)
    points = _program("search: scaling", space._embed_compiled, x, order, 1.0, "cosine", False)
    found = _program("search: products", sharded_passes._by_products, points, seed, 10, True)
    _program("search: ties", sharded_passes._by_distances, points, found, seed, 10, True)
    layer = kernels.Linear(x, *_program("linear CKA: a layer", kernels._fit_linear, x, ROWS, True))
    _program("linear CKA: a permuted pair", kernels._compare_linear, layer, layer, order, ROWS)
    layer = _program("RBF CKA: a layer", kernels._prepare_gaussian, x, ROWS, True, None)
    _program("RBF CKA: a permuted pair", kernels._compare_gaussian, layer, layer, order, ROWS)
    _program("probe: scaling", validation._standardize_divided, x, used)
    problems, _ = _program("probe: posing", svm._pose_divided, x, order, used, 1.0, 10, "hinge")
    _program("probe: L-BFGS", solver._run_lbfgs, problems, 1e-3, 100)
    _program("probe: ADMM", solver._run_admm, problems, None, 1e-3, 100)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    with jax.set_mesh(devices.make_mesh()):
        main()
