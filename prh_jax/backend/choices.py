"""Every size and algorithm that differs between a CPU, a GPU and a TPU, each with its reason.

The rest of the package asks for the decision that it needs, and never which back end it is on. To
tune the package for new hardware, change this file and `layers.py`.
"""

import jax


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
    """Whether a second program at the same time would gain nothing.

    On a CPU, compiling, selecting and small factorisations each use one core and leave the rest.
    """
    return not _on_cpu()


def collectives_pair_by_order() -> bool:
    """Whether processes talk through Gloo, which cannot tell one collective from another."""
    return _on_cpu()


def rows_to_fill_device() -> int:
    """The side of a matrix whose product shows the device's full rate in a fraction of a second."""
    return 2048 if _on_cpu() else 8192


def has_float64() -> bool:
    """Whether an ill-conditioned SVD can be repeated in float64. A TPU has no float64 units."""
    return jax.default_backend() != "tpu"


# Training and reading out models.


def training_dtype() -> str:
    """What `train.dtype="auto"` means. Only an accelerator multiplies faster in bfloat16."""
    return "float32" if _on_cpu() else "bfloat16"


def training_precision(dtype: str) -> str | None:
    """Left alone, an accelerator multiplies float32 in TF32 or bfloat16. A CPU never does."""
    return "highest" if dtype == "float32" and not _on_cpu() else None


def activation_bytes(dtype: str) -> int:
    """The size of an activation that is kept for the gradient. A CPU widens bfloat16 to float32."""
    return 2 if dtype == "bfloat16" and not _on_cpu() else 4


def steps_per_call() -> int:
    """Training steps in one program: enough to hide dispatch, few enough to answer SIGTERM soon."""
    return 10 if _on_cpu() else 50


def models_side_by_side(device_bytes: float) -> int:
    """How many models, each of which needs so many bytes, should train in one program.

    A small model leaves most of an accelerator idle, so up to 16 share 4 GB, a quarter of the
    smallest TPU chip. One model already fills a CPU.
    """
    return 1 if _on_cpu() else min(max(int(2**32 // device_bytes), 1), 16)


def readout_rows() -> int:
    """Inputs that a device runs at once. More than a CPU's cache holds would only cost memory."""
    return 32 if _on_cpu() else 512


# Metrics.


def rows_per_chunk() -> int:
    """Rows of features that are centred at once.

    On a CPU, larger pieces are mapped afresh from the system each time, at half the speed.
    """
    return 2**12 if _on_cpu() else 2**15


def kernel_entries_per_block() -> int:
    """Entries of a stored kernel that are permuted at once. On a CPU they must stay in cache."""
    return 2**15 if _on_cpu() else 2**22


def factorisation_runs_uncompiled(rows: int, columns: int, directions: int) -> bool:
    """Whether LAPACK should find a few top directions alone, from a float64 copy of the layer.

    XLA's SVD finds them all. The copy is kept to 128 MB, or to the eight rows for each column
    that a streamed QR would hold.
    """
    return _on_cpu() and (rows * columns <= 2**24 or rows <= 8 * columns) and directions <= 128


def spectrum_is_found_on_host(size: int) -> bool:
    """Whether a program hands the host's LAPACK a matrix with so many singular values.

    A TPU compiles an SVD anew for each shape: in 6 s at 256 values, and in over 50 s at 768.
    """
    return jax.default_backend() == "tpu" and size > 128


def probe_runs_uncompiled(rows: int, columns: int, problems: int) -> bool:
    """Whether NumPy fits these SVMs in milliseconds, where compiling the solver takes a second."""
    return _on_cpu() and rows * problems <= 2**15 and rows * columns <= 2**19


# The compiled nearest-neighbour search. Outside `jax.jit`, a lone CPU has `cpu_search.py`.


def queries_per_block(rows: int) -> int:
    """Queries that one matrix product scores against all `rows`.

    A CPU does best with scores that stay in its cache, and an accelerator with 1 GB of them.
    """
    if _on_cpu():
        return 64 if rows <= 8192 else 128
    return min(8192, 2**28 // rows)


def adjust_scores_in_product() -> bool:
    """Whether to add each row's bias as one more column of the product, and mask by a scatter.

    An accelerator fuses an addition and a mask into the product for nothing. On a CPU each would
    be another pass over all the scores.
    """
    return _on_cpu()


def top_k_by_passes(k: int) -> bool:
    """Whether to find the k largest scores by k passes that each take the maximum.

    A CPU's `top_k` is scalar code on one core, whereas the passes are vector code. Past 48 of
    them its heap is quicker all the same.
    """
    return _on_cpu() and k <= 48


def queries_per_reranking(values: int) -> int:
    """Queries whose candidates, of so many `values` in all, a device ranks again at once.

    A last, partial step costs as much as a whole one, which a CPU would feel. An accelerator
    gathers up to 256 MB.
    """
    return 64 if _on_cpu() else min(max(2**26 // values, 1), 4096)


def queries_per_exhaustive_search() -> int:
    """Queries that a device measures against every row at once, by direct distances."""
    return 16 if _on_cpu() else 512
