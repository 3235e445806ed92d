"""`extract` against a plain batched transformers loop, each from the model's name to its features.

python -m benchmarks.extraction TABLE MODEL [MODEL ...] [--samples=N] [--rounds=3]
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from prh_jax import extract, extraction
from prh_jax.backend import torch_device
from prh_jax.io import media
from prh_jax.io.tables.sample_table import read_samples

BATCH = 32


def _processor(name: str, modality: str) -> Any:
    if modality == "image":
        return transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    if modality == "audio":
        return transformers.AutoFeatureExtractor.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _prepare(processor: Any, batch: Sequence[Any], modality: str) -> Any:
    if modality == "text":
        return processor(list(batch), padding=True, truncation=True, return_tensors="pt")
    if modality == "image":
        return processor([Image.open(path).convert("RGB") for path in batch], return_tensors="pt")
    rate = processor.sampling_rate
    waves = [media.read_sound(path, rate) for path in batch]
    return processor(waves, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")


def _pool(state: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None:
        return state.mean(dim=(2, 3)) if state.ndim == 4 else state[:, 0]
    mask = mask[:, :: mask.shape[1] // state.shape[1], None]
    return (state * mask).sum(dim=1) / mask.sum(dim=1)


@torch.inference_mode()
def plain_loop(name: str, inputs: Sequence[Any], modality: str) -> dict[str, np.ndarray]:
    """The loop that a user would write for a text model, a ViT, a ResNet or Whisper."""
    device, processor = torch_device.best(), _processor(name, modality)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    model = (model.get_encoder() if model.config.is_encoder_decoder else model).to(device)
    pooled = []
    for start in range(0, len(inputs), BATCH):
        batch = _prepare(processor, inputs[start : start + BATCH], modality).to(device)
        states = model(**batch, output_hidden_states=True).hidden_states
        pooled.append([_pool(x, batch.get("attention_mask")).cpu().numpy().copy() for x in states])
    return {f"layer{i}": np.concatenate(x) for i, x in enumerate(zip(*pooled, strict=True))}


def race(name: str, table: str, count: int | None, rounds: int) -> str:
    modality = extraction.inspect_model(name).modalities[0]
    column = next(x for x in read_samples(table).columns.values() if x.modality == modality)
    inputs = [value[0] if modality == "text" else value for value in column.values[:count]]
    pooling = "mean" if modality == "text" else None
    sides = [lambda x: extract(name, x, pooling=pooling), lambda x: plain_loop(name, x, modality)]
    for side in sides:
        side(inputs[:2])
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        results = []
        for side, taken in zip(sides, times, strict=True):
            start = time.perf_counter()
            results.append(side(inputs))
            taken.append(time.perf_counter() - start)
    ours, plain = map(statistics.median, times)
    # transformers' last hidden state is the last block's in some families, and `final` in others.
    shared = list(results[1].items())[:-1]
    error = max(np.abs(results[0][k] - x).max() / np.abs(x).max() for k, x in shared)
    return (
        f"| {name} | {len(inputs)} | {ours:.1f} | {plain:.1f} | {ours / plain:.2f} | {error:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--samples", type=int, help="how many of the table's samples to use")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| model | inputs | extract, s | plain loop, s | ratio | largest relative difference |")
    print("| --- " * 6 + "|")
    for name in flags.models:
        print(race(name, flags.table, flags.samples, flags.rounds), flush=True)


if __name__ == "__main__":
    main()
