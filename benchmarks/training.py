"""Training steps as the studies take them, against eager PyTorch on the same weights and data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import torch_models
from benchmarks.timing import Case
from benchmarks.torch_models import DEVICE
from prh_jax.backend import choices, devices, runtime
from prh_jax.config import ConvModel, Train
from prh_jax.models import readout
from prh_jax.models.convnet import Autoencoder, Encoder
from prh_jax.models.transformer import Transformer
from prh_jax.studies.game_models.data import split
from prh_jax.studies.game_rules import tictactoe
from prh_jax.studies.video_clips.batches import Pairs
from prh_jax.studies.video_models.autoencoder import Reconstruction
from prh_jax.studies.video_models.contrastive import InfoNCE
from prh_jax.training import objectives, step, trainee

_BATCH = 64


def _case(work: str, model: Any, objective: Any, peer_loss: Callable, draw: Callable) -> Case:
    """Both sides clip the gradient and take AdamW steps, at a constant rate."""
    # The same tuning as in `main`. The first call changes the allocator, for PyTorch as well.
    runtime.keep_freed_memory()
    devices.divide_cpu()
    train = Train(learning_rate=1e-4, warmup_fraction=0, final_rate_ratio=1, weight_decay=0)
    batches = draw()
    recipe, dtype = step.Recipe.of(model, objective, train), step.training_dtype(train)
    with devices.training_mesh(_BATCH):
        state, stacked = step.initialise(recipe, np.random.default_rng(0)), trainee.stack(batches)
    weights = torch_models.convert(state.params["params"])
    adam = torch.optim.AdamW(weights.values(), 1e-4, (0.9, train.beta2), weight_decay=0, fused=True)
    tensors = jax.tree.map(lambda x: torch.tensor(x, device=DEVICE), batches)

    def ours() -> np.ndarray:
        nonlocal state
        with devices.training_mesh(_BATCH):
            state, losses = step.advance(recipe, state, stacked, np.int32(len(batches)))
        return np.asarray(losses)

    def peer() -> np.ndarray:
        losses = []
        for batch in tensors:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = peer_loss(weights, batch)
            adam.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), train.clip_norm)
            adam.step()
            losses.append(loss.detach())
        return torch.stack(losses).cpu().numpy()

    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        peer_loss(weights, tensors[0]).backward()
    agree = functools.partial(np.allclose, rtol=2e-3 if dtype == "float32" else 5e-2)
    return Case(
        work, "PyTorch eager", ours, peer, agree, counter.get_total_flops(), len(batches), dtype
    )


def _pictures(count: int) -> np.ndarray:
    games = split(tictactoe.WORLD.all_games(), 0.1, 0)[0]
    return tictactoe.IMAGE.encode(np.resize(games, (count * _BATCH, 9))).reshape(count, _BATCH, -1)


def transformer(width: int, heads: int) -> Case:
    return _case(
        f"transformer step, width {width}",
        Transformer(4, 82, width, 2, heads),
        objectives.NextToken(),
        functools.partial(torch_models.next_token, layers=2, heads=heads),
        lambda: list(_pictures(choices.steps_per_call())),
    )


def _frames() -> list[np.ndarray]:
    shape = (choices.steps_per_call(), _BATCH, 64, 64, 1)
    return list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def autoencoder() -> Case:
    model = Autoencoder((64, 64, 1), ConvModel.channels, ConvModel.latent)
    return _case("autoencoder step", model, Reconstruction(), torch_models.reconstruction, _frames)


def contrastive() -> Case:
    rows = np.arange(_BATCH, dtype=np.int32)
    return _case(
        "contrastive step",
        Encoder((64, 64, 1), ConvModel.channels, ConvModel.latent),
        InfoNCE(0.1, frames_per_clip=4, same_clip_negatives=True),
        functools.partial(torch_models.info_nce, temperature=0.1),
        lambda: [Pairs(frames, rows // 4, rows % 4, np.ones_like(rows)) for frames in _frames()],
    )


def real_activations(point: str, n: int, steps: int = 300) -> tuple[np.ndarray, np.ndarray]:
    """Mean activations of a briefly trained image transformer, and the games' final boards."""
    model = Transformer(4, 82, 64, 2, 4)
    recipe = step.Recipe.of(model, objectives.NextToken(), Train(steps=steps))
    state, _ = step.advance(
        recipe, step.initialise(recipe, np.random.default_rng(0)), _pictures(steps), np.int32(steps)
    )
    games = np.concatenate(split(tictactoe.WORLD.all_games(), 0.1, 0)[::-1])[:n]
    layers = readout.read_tokens(model, state.params, tictactoe.IMAGE.encode(games), {})["mean"]
    return layers[point], tictactoe.WORLD.states(games).reshape(-1, 9, 9)[:, -1]


CASES: dict[str, Callable[[], Case]] = {
    "transformer_64": functools.partial(transformer, 64, 4),
    "transformer_256": functools.partial(transformer, 256, 1),
    "autoencoder": autoencoder,
    "contrastive": contrastive,
}
