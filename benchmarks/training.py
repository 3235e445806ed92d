"""Training steps as the studies take them, against PyTorch on the same weights and data.

PyTorch is eager on a CPU, and under `torch.compile` on a GPU.
"""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from etils import epath

from benchmarks import torch_models
from benchmarks.timing import Case
from benchmarks.torch_models import DEVICE
from prh_jax import cli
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
from prh_jax.training import loop, objectives, step, trainee

_BATCH = 64
_IS_COMPILED = DEVICE.type != "cpu"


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
    # This mode replays CUDA graphs, as XLA does.
    compiled = torch.compile(peer_loss, mode="reduce-overhead") if _IS_COMPILED else peer_loss

    def ours() -> np.ndarray:
        nonlocal state
        with devices.training_mesh(_BATCH):
            state, losses = step.advance(recipe, state, stacked, np.int32(len(batches)))
        return np.asarray(losses)

    def peer() -> np.ndarray:
        losses = []
        for batch in tensors:
            adam.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = compiled(weights, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), train.clip_norm)
            adam.step()
            losses.append(loss.detach().clone())
        return torch.stack(losses).cpu().numpy()

    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        peer_loss(weights, tensors[0]).backward()
    agree = functools.partial(np.allclose, rtol=2e-3 if dtype == "float32" else 5e-2)
    against = "torch.compile" if _IS_COMPILED else "PyTorch eager"
    return Case(work, against, ours, peer, agree, counter.get_total_flops(), len(batches), dtype)


def _pictures(count: int, batch: int = _BATCH) -> np.ndarray:
    games = split(tictactoe.WORLD.all_games(), 0.1, 0)[0]
    return tictactoe.IMAGE.encode(np.resize(games, (count * batch, 9))).reshape(count, batch, -1)


def transformer(width: int, heads: int, batch: int = _BATCH) -> Case:
    return _case(
        f"transformer step, width {width}, batch {batch}",
        Transformer(4, 82, width, 2, heads),
        objectives.NextToken(),
        functools.partial(torch_models.next_token, layers=2, heads=heads),
        lambda: list(_pictures(choices.steps_per_call(), batch)),
    )


def _frames(batch: int) -> list[np.ndarray]:
    shape = (choices.steps_per_call(), batch, 64, 64, 1)
    return list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def autoencoder(channels: tuple[int, ...] = ConvModel.channels, batch: int = _BATCH) -> Case:
    return _case(
        f"autoencoder step, batch {batch}",
        Autoencoder((64, 64, 1), channels, ConvModel.latent),
        Reconstruction(),
        torch_models.reconstruction,
        functools.partial(_frames, batch),
    )


def contrastive(channels: tuple[int, ...] = ConvModel.channels, batch: int = _BATCH) -> Case:
    rows = np.arange(batch, dtype=np.int32)
    return _case(
        f"contrastive step, batch {batch}",
        Encoder((64, 64, 1), channels, ConvModel.latent),
        InfoNCE(0.1, frames_per_clip=4, same_clip_negatives=True),
        functools.partial(torch_models.info_nce, temperature=0.1),
        lambda: [
            Pairs(frames, rows // 4, rows % 4, np.ones_like(rows)) for frames in _frames(batch)
        ],
    )


def eight_seeds(steps: int = 3000) -> Case:
    """The default picture model's training, with its batches, evaluations and checkpoints."""
    config: Any = cli.read_request("tictactoe", {"train.steps": str(steps)}).config
    games, size = _pictures(1, 25_000)[0], config.train.batch_size
    model = Transformer(4, 82, config.model.width, config.model.layers, config.model.heads)

    def final_losses(seeds: int) -> list[float]:
        def draw(rng: np.random.Generator) -> np.ndarray:
            return games[rng.integers(len(games), size=size)]

        held_out = list(games[:1024].reshape(-1, size, 82))
        keys = ({"model": "image", "seed": seed} for seed in range(seeds))
        tasks = [trainee.Task(x, model, objectives.NextToken(), draw, held_out) for x in keys]
        with tempfile.TemporaryDirectory() as folder:
            trained = loop.fit(tasks, config.train, epath.Path(folder))
        return [each.history["eval_loss"].iloc[-1] for each in trained]

    return Case(
        f"training eight seeds for {steps:,} steps",
        "one seed",
        functools.partial(final_losses, 8),
        functools.partial(final_losses, 1),
        lambda eight, one: np.isclose(eight[0], one[0], rtol=0.02),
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
    "paper_transformer": functools.partial(transformer, 256, 1, 2048),
    "paper_autoencoder": functools.partial(autoencoder, (32, 64, 128, 256), 256),
    "paper_contrastive": functools.partial(contrastive, (32, 64, 128, 256), 256),
    "eight_seeds": eight_seeds,
}
