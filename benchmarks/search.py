"""The exact neighbour search, on rows of several kinds, against the faster of its two peers."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import torch

from benchmarks import timing, training
from benchmarks.timing import Case
from benchmarks.torch_models import DEVICE
from prh_jax import metrics

_N, _WIDTH, _K = 32_768, 256, 10
Searcher = Callable[[torch.Tensor], torch.Tensor]


def _by_faiss(x: torch.Tensor) -> torch.Tensor:
    import faiss

    rows = torch.nn.functional.normalize(x).numpy()
    index = faiss.IndexFlatIP(x.shape[1])
    index.add(rows)
    return torch.from_numpy(index.search(rows, _K + 1)[1][:, 1:])


def _by_blocks(x: torch.Tensor, size: int) -> torch.Tensor:
    x = torch.nn.functional.normalize(x)
    return torch.cat([(block @ x.T).topk(_K + 1).indices[:, 1:] for block in x.split(size)]).cpu()


def fastest_peer(x: torch.Tensor) -> tuple[str, Searcher]:
    """Whichever searches `x` quickest here. Each finds a row itself first, and drops it."""
    sizes = (128, 512, 2048) if DEVICE.type == "cpu" else (1024, 4096)
    peers: dict[str, Searcher] = {
        f"PyTorch topk, blocks of {size}": functools.partial(_by_blocks, size=size)
        for size in sizes
    }
    if DEVICE.type == "cpu":
        peers["faiss IndexFlatIP"] = _by_faiss

    # They take turns, so that one slow spell of a shared machine cannot rule out the quickest.
    turns = [(timing.timed(functools.partial(peers[name], x)), name) for name in [*peers] * 3]
    _, name = min(turns)
    return name, peers[name]


def _noise(rows: int = _N, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, _WIDTH), np.float32)


def _cosines(x: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    unit = x / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    return np.stack([np.vecdot(unit, unit[column]) for column in neighbours.T], axis=1)


def _against_peer(kind: str, make: Callable[[], np.ndarray]) -> Case:
    x = make()
    tensor = torch.from_numpy(x).to(DEVICE)
    name, search = fastest_peer(tensor)

    def agree(ours: np.ndarray, peer: np.ndarray) -> bool:
        # A peer's float32 products cannot order rows that are nearly equally near, and ours can.
        return np.allclose(_cosines(x, ours), _cosines(x, peer), rtol=0, atol=3e-6)

    return Case(
        f"exact 10-NN, {kind}",
        name,
        lambda: np.asarray(metrics.nearest_neighbors(x)),
        lambda: search(tensor).numpy(),
        agree,
        flops=2 * _N * _N * _WIDTH,
    )


def _at_scale(width: int, rows: int = 10**6) -> Case:
    """Both sides' rows start on the device. The peer has no time to try several sizes of block."""
    tensor = torch.randn(
        rows, width, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0)
    )
    x = jax.device_put(tensor.cpu().numpy())

    def agree(*lists: np.ndarray) -> bool:
        differ = np.flatnonzero((lists[0] != lists[1]).any(axis=1))
        if len(differ) > rows / 100:
            return False
        own, *near = (tensor[i].double() for i in (differ[:, None], *(y[differ] for y in lists)))
        ours, peer = (torch.cosine_similarity(own, y, dim=2) for y in near)
        return torch.allclose(ours, peer, rtol=0, atol=3e-6)

    return Case(
        f"exact 10-NN, {rows:,} rows of width {width:,}",
        "PyTorch topk, blocks of 1024",
        lambda: np.asarray(metrics.nearest_neighbors(x)),
        lambda: _by_blocks(tensor, 1024).numpy(),
        agree,
        flops=2 * rows * rows * width,
    )


def _activations() -> np.ndarray:
    return training.real_activations("layer1_mlp_fc", _N)[0]


def _sorted_clusters() -> np.ndarray:
    return np.repeat(_noise(64, seed=1), _N // 64, axis=0) + _noise() / 2


def _tied(points: int) -> Case:
    """Nine rows in ten are each a copy of one of so many points."""
    rng, untied = np.random.default_rng(1), _noise()
    copied = rng.permutation(_N)[: _N * 9 // 10]
    x, source = untied.copy(), rng.integers(points, size=len(copied))
    x[copied] = _noise(points, seed=2)[source]
    return Case(
        f"exact 10-NN, 90% copies of {points} row{'s' * (points > 1)}",
        "the untied search",
        lambda: np.asarray(metrics.nearest_neighbors(x)),
        lambda: np.asarray(metrics.nearest_neighbors(untied)),
        lambda found, _: all((x[column] == x[copied]).all() for column in found[copied].T),
    )


_jitted = jax.jit(metrics.nearest_neighbors)


def _under_jit() -> Case:
    x = _noise()
    return Case(
        "exact 10-NN under jax.jit",
        "the eager search",
        lambda: np.asarray(_jitted(x)),
        lambda: np.asarray(metrics.nearest_neighbors(x)),
        lambda ours, peer: np.allclose(_cosines(x, ours), _cosines(x, peer), rtol=0, atol=1e-6),
    )


def _repeated_under_jit(times: int) -> Case:
    untied = _noise()
    x = untied[np.arange(_N) // times]
    return Case(
        f"exact 10-NN under jax.jit, each row {times:,} times",
        "the untied search under jax.jit",
        lambda: np.asarray(_jitted(x)),
        lambda: np.asarray(_jitted(untied)),
        lambda found, _: (found == metrics.nearest_neighbors(x)).all(axis=1).mean() > 0.999,
    )


CASES: dict[str, Callable[[], Case]] = {
    "knn": functools.partial(_against_peer, "random rows", _noise),
    "knn_real": functools.partial(_against_peer, "real activations", _activations),
    "knn_sorted": functools.partial(_against_peer, "sorted clusters", _sorted_clusters),
    "knn_tied": functools.partial(_tied, 500),
    "knn_one_point": functools.partial(_tied, 1),
    "knn_million": functools.partial(_at_scale, 1024),
    "knn_million_256": functools.partial(_at_scale, 256),
    "knn_jit": _under_jit,
    "knn_jit_repeats": functools.partial(_repeated_under_jit, 5),
    "knn_jit_constant": functools.partial(_repeated_under_jit, _N),
}
