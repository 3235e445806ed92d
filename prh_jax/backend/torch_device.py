"""Where PyTorch runs a pretrained model. Only extraction imports this."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator
from typing import TypeVar

import torch

from prh_jax.backend import process

Holder = TypeVar("Holder")

HOST = torch.device("cpu")
# A CPU is no quicker with larger batches, which only take memory. A GPU needs them to be busy.
_CPU_BATCH = {"text": 64, "image": 8, "audio": 4, "video": 1}
_GPU_BATCH = {"text": 256, "image": 64, "audio": 16, "video": 8}


def best() -> torch.device:
    """The accelerator if there is one, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or HOST


def spare() -> list[torch.device]:
    """The accelerators besides the current one. Their threads would not share an autocast."""
    if best().type == "cpu" or torch.is_autocast_enabled(best().type):
        return []
    indices = set(range(torch.accelerator.device_count()))
    indices.remove(torch.accelerator.current_device_index())
    return [torch.device(best().type, index) for index in sorted(indices)]


def copied(holder: Holder, module: torch.nn.Module, device: torch.device) -> Holder:
    """A deep copy of an object that holds `module`, with that module's tensors on `device`."""
    # Some layers cache a tensor on their first call, without registering it.
    held = (x for layer in module.modules() for x in vars(layer).values())
    cached = [x for x in held if isinstance(x, torch.Tensor) and x.device != HOST]
    # Copying first and moving after would need room for two models on the first accelerator.
    moved = {id(x): x.to(device) for x in (*module.buffers(), *cached)}
    moved |= {id(x): torch.nn.Parameter(x.to(device), False) for x in module.parameters()}
    return copy.deepcopy(holder, moved)


def batch_size(modality: str) -> int:
    return (_CPU_BATCH if best().type == "cpu" else _GPU_BATCH)[modality]


def preparing_threads() -> int:
    """Threads that decode the next inputs while a model runs. On a CPU the model has every core."""
    return 0 if best().type == "cpu" else min(os.cpu_count() or 1, 16)


def warn_of_unused_gpu() -> None:
    if best().type == "cpu" and process.has_nvidia_gpu():
        warnings.warn(
            f"This machine has an NVIDIA GPU, but PyTorch {torch.__version__} cannot use it and "
            "runs on the CPU. Install its build for your driver's CUDA version, or set "
            "CUDA_VISIBLE_DEVICES= to use no GPU.",
            RuntimeWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def _full_float32() -> Iterator[None]:
    """By default cuDNN rounds float32 to 10 bits, in ways that depend on the batch."""
    cudnn = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # A module that calls `cudnn.flags` fails unless this older switch agrees with those two.
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = "tf32" in before
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextlib.contextmanager
def placed(module: torch.nn.Module) -> Iterator[None]:
    """Moves a module on the CPU to the accelerator, and back after. Any other is not moved."""
    homes = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
    moves = all(home.type == "cpu" for home in homes) and best().type != "cpu"
    try:
        if moves:
            module.to(best())
        with _full_float32():
            yield
    finally:
        if moves:
            module.to("cpu")


def release() -> None:
    """Frees the GPU memory that PyTorch has cached, so that JAX can use it."""
    torch.cuda.empty_cache()  # It does nothing unless CUDA has been used.
