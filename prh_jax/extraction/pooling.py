"""From a layer's output at every token, frame or pixel to one vector for each input."""

import torch
from jaxtyping import Bool, Float
from torch.nn import functional

from prh_jax.errors import require


def _real(mask: Bool[torch.Tensor, "n given"], length: int) -> Bool[torch.Tensor, "n length"]:
    """The inputs' mask of real positions, padded or subsampled to a layer's `length`."""
    given = mask.shape[1]
    if length >= given:
        # Longformer and Pegasus-X add padding of their own, up to a multiple of their window.
        return functional.pad(mask, (0, length - given))
    # Each of Whisper's positions stands for 320 samples.
    return mask[:, torch.arange(length) * given // length]


def pool(
    name: str,
    state: Float[torch.Tensor, "n ..."],
    pooling: str,
    mask: Bool[torch.Tensor, "n given"] | None,
    channels_first: bool,
) -> Float[torch.Tensor, "n d"]:
    """Pools the positions that are not padding.

    The result never shares memory with `state`, which a later layer may overwrite in place.
    """
    state = state.float()
    if state.ndim <= 2 or pooling == "flatten":
        return state.reshape(len(state), -1).clone()
    require(
        pooling in ("mean", "max") or state.ndim == 3,
        f"{name} is a map of shape {list(state.shape[1:])}, which has no {pooling!r} token; "
        "choose the pooling mean, max or flatten.",
    )
    require(
        mask is None or state.ndim == 3,
        f"{name} has shape {list(state.shape[1:])} and not one vector for each token, so its "
        "padding cannot be left out; name other layers in layers=[...].",
    )
    tokens = state.flatten(2).transpose(1, 2) if channels_first else state.flatten(1, -2)
    n, length, _ = tokens.shape
    real = torch.ones(n, length, dtype=torch.bool) if mask is None else _real(mask, length)
    rank, count = real.cumsum(dim=1), real.sum(dim=1, keepdim=True)
    if pooling in ("cls", "last"):
        place = (rank == (1 if pooling == "cls" else count)).int().argmax(dim=1)
        return tokens[torch.arange(n), place]
    if pooling == "mean_after_first":
        real = real & ((rank > 1) | (count == 1))
    is_whole, real = real.all(), real.to(tokens.device)[..., None]
    if not is_whole:
        tokens = tokens.masked_fill(~real, -torch.inf if pooling == "max" else 0)
    return tokens.amax(dim=1) if pooling == "max" else tokens.sum(dim=1) / real.sum(dim=1)
