"""Compiles the kernels and the `paper` training steps for one H100 and for eight, with no GPU.

make check-gpu [ARGS=--untimed]

It prints each program's compile time and its memory on one card, and exits with 1 if a program
calls back to the host, overflows a card, or breaks one of the search's bounds. Nothing is run.
"""

import argparse
import dataclasses
import functools
import itertools
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from prh_jax import cli, metrics, probes
from prh_jax.backend import choices, devices
from prh_jax.metrics.hsic import sharded_kernels
from prh_jax.metrics.search import tiles
from prh_jax.models.transformer import Transformer
from prh_jax.studies.game_models import data
from prh_jax.studies.game_rules.encoding import tokenise
from prh_jax.studies.video_clips.batches import Pairs
from prh_jax.studies.video_models import registry
from prh_jax.training import objectives, step

WIDTH, CARD_BYTES = 1024, 84_929_347_584
_CARD = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }} core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: {CARD_BYTES} memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}
"""
# The bounds that are broken, each as a phrase.
Faults = list[str]


class Program(NamedTuple):
    text: str
    ptx: str
    memory: int  # arguments, results and scratch space, on one card
    seconds: float


def compile_for(mesh: Mesh, function: Callable[..., Any], *arguments: Any, **xla: Any) -> Program:
    with tempfile.TemporaryDirectory() as dump, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        start = time.perf_counter()
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
        compiled = lowered.compile(compiler_options={"xla_dump_to": dump, **xla})
        seconds = time.perf_counter() - start
        ptx = "".join(file.read_text() for file in Path(dump).glob("*.ptx"))
    sizes: Any = compiled.memory_analysis()
    memory = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return Program(compiled.as_text() or "", ptx, memory, seconds)


def shaped(mesh: Mesh, shape: tuple[int, ...], dtype: Any = "f", spec: P | None = None) -> Any:
    """An argument, sharded by rows unless `spec` says otherwise."""
    spec = P(devices.AXIS) if spec is None else spec
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))


def common_faults(program: Program) -> Faults:
    faults = {
        "calls back to the host": re.search(r'custom_call_target="[^"]*callback', program.text),
        "does not fit on a card": program.memory > CARD_BYTES,
    }
    return [fault for fault, is_found in faults.items() if is_found]


def share_of_products(rows: int, cards: int) -> float:
    """How many of the n² products the search takes, by its own schedule of tiles."""
    side = tiles.side_of(rows // cards)
    blocks = -(-rows // cards // side)
    visitors, steps = np.ix_(range(blocks), range(tiles.stops(cards)))
    met = np.asarray(tiles.meetings(visitors, steps, blocks, cards)[0])
    return cards * met.sum() * side**2 / rows**2


def search_faults(program: Program, rows: int, cards: int, is_timed: bool) -> Faults:
    size, side = 4 * rows * WIDTH, choices.search_tile_side()
    products = re.findall(r"= (\w+\[[\d,]*\])\S* dot\(", program.text)
    faults = {
        "has a product besides its tiles": set(products) != {f"f32[{side},{side}]"},
        "has a product in a library": "cublas" in program.text,
        "is not in 16 bits on tensor cores": not re.search(r"wgmma\S*\.f16\.f16", program.ptx),
        "takes over 60% of the products": share_of_products(rows, cards) > 0.6,
        "needs over 4 GB beside two copies": cards == 1 and program.memory > 2 * size + 4e9,
        "takes over 20 s to compile": is_timed and cards == 1 and program.seconds > 20,
        "puts over a third of the rows' size on a card": cards > 1 and program.memory > size / 3,
    }
    return [fault for fault, is_found in faults.items() if is_found]


def searches(mesh: Mesh, is_timed: bool) -> Iterator[tuple[str, Program, Faults]]:
    rows = 2**20 if mesh.size == 1 else 2**24
    for k in (10, 100) if mesh.size == 1 else (10,):
        search = functools.partial(metrics.nearest_neighbors, k=k)
        program = compile_for(mesh, search, shaped(mesh, (rows, WIDTH)))
        yield f"{k}-NN, {rows:,} rows", program, search_faults(program, rows, mesh.size, is_timed)


def _sharded_cka(a: Any, b: Any, order: Any) -> Any:
    """One permutation of `calibrate` on sharded rows."""
    n = len(a)
    a, b = (sharded_kernels.Linear(x, *sharded_kernels._fit_linear(x, n, True)) for x in (a, b))
    return sharded_kernels._compare_linear(a, b, order, n)


def kernels(mesh: Mesh) -> Iterator[tuple[str, Program]]:
    rows = 2**16
    x, labels = shaped(mesh, (rows, WIDTH)), shaped(mesh, (rows,), np.int32, P())
    for metric in (metrics.cka, metrics.svcca, metrics.procrustes):
        yield f"{metric.__name__}, {rows:,} rows", compile_for(mesh, metric, x, x)
    fit = functools.partial(probes.fit_linear_svm, num_classes=10)
    yield f"linear SVM, {rows:,} rows", compile_for(mesh, fit, x, labels)
    if mesh.size > 1:
        x, order = shaped(mesh, (2**24, WIDTH)), shaped(mesh, (2**24,), np.int32, P())
        yield f"sharded CKA, {2**24:,} rows", compile_for(mesh, _sharded_cka, x, x, order)


def _game_recipes(name: str) -> Iterator[tuple[step.Recipe, Any]]:
    """The largest model of a study of games, on its longest encoding, with a batch."""
    config: Any = cli.read_request(f"{name}:paper", {}).config
    encodings = config.encodings() if name == "encodings" else data.encodings_of(config)
    games = encodings[0].world.sample(config.train.batch_size, np.random.default_rng(0))
    batch, encoding = max(((tokenise(x, games), x) for x in encodings), key=lambda x: x[0].size)
    sizes = dataclasses.asdict(config.model)
    sizes["width"] = max(getattr(config, "widths", [sizes["width"]]))
    model = Transformer(len(encoding.vocabulary), batch.shape[1], **sizes)
    yield step.Recipe.of(model, objectives.NextToken(), config.train), batch


def _video_recipes(name: str) -> Iterator[tuple[step.Recipe, Any]]:
    config: Any = cli.read_request(f"{name}:paper", {"data.path": "unread"}).config
    shape, rows = (64, 64, 3), np.zeros(config.train.batch_size, np.int32)
    frames = np.zeros((len(rows), *shape), np.uint8)
    for kind, batch in (("autoencoder", frames), ("contrastive", Pairs(frames, rows, rows, rows))):
        objective = registry.from_config(kind, dataclasses.asdict(config))
        yield step.Recipe.of(objective.module(shape, config.model), objective, config.train), batch


def training(mesh: Mesh) -> Iterator[tuple[str, Program]]:
    """The other studies' `paper` steps are these programs at smaller sizes."""
    studies = {"tictactoe": _game_recipes, "connect_four": _game_recipes}
    studies |= {"encodings": _game_recipes, "video": _video_recipes}
    for name, recipes in studies.items():
        for recipe, batch in recipes(name):
            state = jax.tree.map(lambda x: shaped(mesh, x.shape, x.dtype, P()), _state_of(recipe))
            slots, spec = choices.steps_per_call(), P(None, devices.AXIS)
            stacked = functools.partial(_stacked, mesh, slots, spec)
            arguments = state, jax.tree.map(stacked, batch), shaped(mesh, (), np.int32, P())
            # On a card, XLA chooses between Triton and cuBLAS by timing both. With none it takes
            # an untuned Triton kernel, which cannot be tiled for some lengths of sequence.
            advance = functools.partial(step.advance, recipe)
            program = compile_for(mesh, advance, *arguments, xla_gpu_enable_triton_gemm=False)
            yield f"{name}:paper, {type(recipe.model).__name__}", program


def _stacked(mesh: Mesh, slots: int, spec: P, x: np.ndarray) -> Any:
    return shaped(mesh, (slots, *x.shape), x.dtype, spec)


def _state_of(recipe: step.Recipe) -> step.State:
    """The shapes of the train state."""
    model: Any = recipe.model
    params = jax.eval_shape(model.init, jax.random.key(0), model.example())
    moments, carried = step._first_moments_and_state.eval_shape(recipe, params)
    return step.State(params, moments, carried, np.zeros(2, np.uint32), np.int32(0))  # type: ignore[arg-type]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--untimed", action="store_true", help="do not judge the compile times")
    is_timed = not parser.parse_args().untimed
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x8", target_config=_CARD)
    jax.default_backend = lambda: "gpu"  # by which `backend/` makes a GPU's choices
    is_broken = False
    print(f"{'program':36} cards  compile s  GB a card")
    for cards in (1, 8):
        mesh = Mesh(np.array(topology.devices[:cards]), (devices.AXIS,))
        others = ((*each, Faults()) for make in (kernels, training) for each in make(mesh))
        for name, program, faults in itertools.chain(searches(mesh, is_timed), others):
            faults += common_faults(program)
            figures = f"{cards:5} {program.seconds:10.1f} {program.memory / 1e9:10.2f}"
            print(f"{name:36} {figures}  {'; '.join(faults)}", flush=True)
            is_broken |= bool(faults)
    return int(is_broken)


if __name__ == "__main__":
    sys.exit(main())
