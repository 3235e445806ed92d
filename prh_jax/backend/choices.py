"""Every size and algorithm that differs between a CPU, a GPU and a TPU, each with its reason.

The rest of the package asks for the decision that it needs, and never which back end it is on. To
tune the package for new hardware, change this file and `layers.py`.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


# Where arrays live.


def devices_share_host_memory() -> bool:
    """Whether the devices' arrays count against the host's memory, as a CPU's do."""
    return _on_cpu()


def reading_results_is_cheap() -> bool:
    """Whether NumPy may look at a result in the middle of a computation, to spare a compilation.

    On a CPU that copies nothing. An accelerator would stand idle until the host had its answer.
    """
    return _on_cpu()


def one_program_fills_device() -> bool:
    """Whether running two compiled programs concurrently would gain nothing.

    On a CPU, compilation, top-k and small factorisations each use only one of the cores.
    """
    return not _on_cpu()


def collectives_pair_by_order() -> bool:
    """Whether collectives go through Gloo, which matches them across processes by order alone."""
    return _on_cpu()


def rows_to_fill_device() -> int:
    """The size of a square product that reaches the device's peak rate, in under a second."""
    return 2048 if _on_cpu() else 8192


def has_float64() -> bool:
    """Whether an ill-conditioned SVD can be repeated in float64. A TPU has no float64 units."""
    return jax.default_backend() != "tpu"


# Training and reading out models.


def training_dtype() -> str:
    """What `train.dtype="auto"` means. Only an accelerator multiplies faster in bfloat16."""
    return "float32" if _on_cpu() else "bfloat16"


def training_precision(dtype: str) -> str | None:
    """The matmul precision. By default an accelerator rounds float32 to TF32 or bfloat16."""
    return "highest" if dtype == "float32" and not _on_cpu() else None


def init_compiler_options() -> dict[str, int]:
    """XLA's options for `model.init`, which runs once. Optimising it takes a CPU up to 15 s."""
    return {"xla_backend_optimization_level": 0} if _on_cpu() else {}


def activation_bytes(dtype: str) -> int:
    """The size of an activation that is kept for the gradient. A CPU widens bfloat16 to float32."""
    return 2 if dtype == "bfloat16" and not _on_cpu() else 4


def steps_per_call() -> int:
    """Steps in one compiled call: enough to hide dispatch, few enough to react soon to SIGTERM."""
    return 10 if _on_cpu() else 50


def models_side_by_side(device_bytes: float) -> int:
    """How many models to train at once under `jax.vmap`, if each needs `device_bytes`.

    A small model leaves most of an accelerator idle, so up to 16 share 4 GB, a quarter of the
    smallest TPU chip. One model already fills a CPU.
    """
    return 1 if _on_cpu() else min(max(int(2**32 // device_bytes), 1), 16)


def readout_rows() -> int:
    """The batch size per device for inference. On a CPU, a batch beyond the cache gains nothing."""
    return 32 if _on_cpu() else 512


def extraction_rows() -> int:
    """The batch size per device for a user's own network, which may be far larger than ours."""
    return 64 if _on_cpu() else 256


# Metrics.


def rows_per_chunk() -> int:
    """Rows of features that are centred at once.

    On a CPU, the allocator would request each larger chunk from the system, at half the speed.
    """
    return 2**12 if _on_cpu() else 2**15


def kernel_entries_per_block() -> int:
    """Entries of a Gram matrix that are permuted at once. On a CPU they must stay in cache."""
    return 2**15 if _on_cpu() else 2**22


def factorisation_runs_uncompiled(rows: int, columns: int, directions: int) -> bool:
    """Whether SciPy should compute just the top singular vectors, from a float64 copy of a layer.

    XLA's SVD would compute them all. The copy is limited to 128 MB, or to eight rows per column,
    which the blockwise QR on the compiled path would hold anyway.
    """
    return _on_cpu() and (rows * columns <= 2**24 or rows <= 8 * columns) and directions <= 128


def float64_goes_to_device(operations: int, entries: int) -> bool:
    """Whether a GPU should take a NumPy product or factorisation that holds so many `entries`.

    It must repay a compilation and the transfer, and fit in 8 GB. A TPU has no float64 units.
    """
    repays = operations > max(2**34, 2**10 * entries)
    return not _on_cpu() and has_float64() and repays and entries <= 2**30


def probe_runs_uncompiled(rows: int, columns: int, problems: int) -> bool:
    """Whether NumPy fits these SVMs in milliseconds, where compiling the solver takes a second."""
    return _on_cpu() and rows * problems <= 2**15 and rows * columns <= 2**19


# The compiled nearest-neighbour search. Outside `jax.jit`, a lone CPU searches in NumPy.


def search_is_exhaustive(rows: int, width: int) -> bool:
    """Whether to measure every pair of rows, and propose nothing.

    For an H100 that compiles in a quarter of the tiles' time, and on paper runs in under 0.1 s.
    """
    return not _on_cpu() and rows * rows * width <= 2**36


def proposal_dtype() -> DTypeLike:
    """The type whose products propose candidates. The neighbours are exact whichever it is.

    A GPU's tensor cores are as quick in float16, which has three more bits than a TPU's bfloat16. A
    CPU gains nothing from either.
    """
    return {"cpu": jnp.float32, "tpu": jnp.bfloat16}.get(jax.default_backend(), jnp.float16)


def spare_candidates(k: int) -> int:
    """How many candidates to propose beyond k: enough to clear the k-th by the rounding error."""
    return {"cpu": 2, "tpu": 4 + k}.get(jax.default_backend(), 4 + k // 4)


def rows_worth_sharding() -> int:
    """Under this many rows each device searches them all, which is quicker than the collectives."""
    return 1024


def search_tile_side() -> int:
    """The side of a tile of scores: 16 MB, to stay in a CPU's cache, or 1 GB on an accelerator."""
    return 2048 if _on_cpu() else 16384


def runs_per_round() -> int:
    """How many runs of a tile each query looks into before the search asks if any needs more.

    Most need one or none, so a CPU reads few. An accelerator stalls at each such question.
    """
    return 2 if _on_cpu() else 16


def queries_per_reranking(values: int) -> int:
    """Queries whose candidates are measured at once; each has `values` floats in all."""
    return min(max(2 ** (20 if _on_cpu() else 26) // values, 1), 4096)


def queries_per_exhaustive_search(rows: int) -> int:
    """Queries that are ranked at once against all `rows`, which takes several arrays that large."""
    return max(2 ** (19 if _on_cpu() else 26) // rows, 2)
