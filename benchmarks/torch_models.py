"""The same networks and losses in eager PyTorch, starting from our weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from flax.traverse_util import flatten_dict

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Weights = dict[str, torch.Tensor]


def convert(params: Mapping[str, Any]) -> Weights:
    """Flax parameters in PyTorch's layouts."""
    arrays = {}
    for name, value in flatten_dict(params, sep=".").items():
        x, name = np.asarray(value), name.removeprefix("encoder.").removeprefix("decoder.")
        if name.startswith("up"):  # `pixel_shuffle` wants the channel first, then the pixel
            x = x.reshape(*x.shape[:-1], 4, -1).swapaxes(-1, -2).reshape(x.shape)
        if name.endswith("kernel"):
            x = x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T
        arrays[name] = x
    tensors = {name: torch.tensor(x, device=DEVICE).contiguous() for name, x in arrays.items()}
    return {
        name: (
            x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        ).requires_grad_()
        for name, x in tensors.items()
    }


def next_token(w: Weights, tokens: torch.Tensor, layers: int, heads: int) -> torch.Tensor:
    def normed(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.scale"], eps=1e-6)

    inputs, targets = tokens[:, :-1].long(), tokens[:, 1:].long()
    x = F.embedding(inputs, w["tokens.embedding"]) + w["positions.embedding"][:-1]
    for at in (f"layer{i}." for i in range(layers)):
        qkv = F.linear(normed(at + "pre_attn_norm", x), w[at + "attn.qkv.kernel"])
        q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.linear(h, w[at + "attn.out.kernel"])
        # PyTorch's exact GELU is its quicker one on a CPU, and within 5e-4 of our tanh form.
        h = F.gelu(F.linear(normed(at + "pre_ffn_norm", x), w[at + "mlp.fc.kernel"]))
        x = x + F.linear(h, w[at + "mlp.proj.kernel"])
    logits = F.linear(normed("final_ln", x), w["lm_head.kernel"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / len(tokens)


def _encode(w: Weights, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Size]:
    x = frames.permute(0, 3, 1, 2) / 255
    for i in range(sum(name.startswith("down") for name in w) // 2):
        x = F.conv2d(x, w[f"down{i}.kernel"], w[f"down{i}.bias"], stride=2, padding=1).relu()
    x = x.permute(0, 2, 3, 1)
    return F.linear(x.flatten(1), w["latent.kernel"], w["latent.bias"]), x.shape


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def reconstruction(w: Weights, frames: torch.Tensor) -> torch.Tensor:
    latent, shape = _encode(w, frames)
    x = F.linear(latent, w["expand.kernel"], w["expand.bias"]).view(shape).permute(0, 3, 1, 2)
    for i in range(sum(name.startswith("up") for name in w) // 2):
        x = F.conv2d(F.pad(x.relu(), (0, 1, 0, 1)), w[f"up{i}.kernel"], w[f"up{i}.bias"])
        x = F.pixel_shuffle(x, 2)
    return F.mse_loss(_widened(x), frames.permute(0, 3, 1, 2) / 255)


def info_nce(w: Weights, pairs: Any, temperature: float) -> torch.Tensor:
    z = F.normalize(_widened(_encode(w, pairs.frames)[0]))
    partner = torch.arange(len(z), device=z.device) ^ 1
    near = (pairs.index[:, None] - pairs.index).abs() <= pairs.window[:, None]
    ignored = ((pairs.clip[:, None] == pairs.clip) & near).scatter(1, partner[:, None], False)
    with torch.autocast(z.device.type, enabled=False):
        return F.cross_entropy((z @ z.T / temperature).masked_fill(ignored, -torch.inf), partner)
