"""Each operator as a composite of PyTorch's, for any device and any order of derivative.

They take the arguments of the custom operators. Like those, they compute 16-bit floats in float32 and round once.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback import InvalidArgument
from pullback.torch import _subscripts


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _per_column(coefficient: Tensor, x: Tensor) -> Tensor:
    return wide(coefficient if coefficient.dim() == x.dim() else coefficient.unsqueeze(-2))


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    if x.device.type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def modulate(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    y = wide(x) * (1 if scale is None else 1 + _per_column(scale, x))
    return (y if shift is None else y + _per_column(shift, x)).to(x.dtype)


def ada_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    normalization: str,
) -> Tensor:
    if normalization not in ("layer", "rms"):
        raise InvalidArgument(f"ada_norm: normalization is {normalization!r} but must be one of 'layer', 'rms'")
    z = wide(x)
    if normalization == "layer":
        z = z - z.mean(-1, keepdim=True)
    z = z * torch.rsqrt((z * z).mean(-1, keepdim=True) + eps)
    if weight is not None:
        z = z * weight
    if bias is not None:
        z = z + bias
    return modulate(z, scale, shift).to(x.dtype)


def gated_residual(x: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
    return (wide(x) + _per_column(gate, x) * wide(branch)).to(x.dtype)


def mhc_expand(x: Tensor, streams: int) -> Tensor:
    return x.unsqueeze(-2).expand(*x.shape[:-1], streams, x.shape[-1]).clone(memory_format=torch.contiguous_format)


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    if iters < 1:
        raise InvalidArgument(f"sinkhorn: iters is {iters} but must be at least 1")
    y = wide(logits).softmax(-1) + eps
    y = y / (y.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        y = y / (y.sum(-1, keepdim=True) + eps)
        y = y / (y.sum(-2, keepdim=True) + eps)
    return y.to(logits.dtype)


def _project(x: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
    v = x.flatten(-2)
    with _without_autocast(x):
        return F.linear(v, fn) * torch.rsqrt((v * v).mean(-1, keepdim=True) + norm_eps)


def _fold(x: Tensor, logits: Tensor, eps: float) -> Tensor:
    return ((torch.sigmoid(logits) + eps).unsqueeze(-1) * x).sum(-2)


def mhc_pre(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, gamma: Tensor | None, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    streams, n = wide(x), x.shape[-2]
    z = _project(streams, fn if gamma is None else fn * gamma.flatten(), norm_eps)
    h_in = _fold(streams, scale[0] * z[..., :n] + base[:n], eps)
    h_post = 2 * torch.sigmoid(scale[1] * z[..., n : 2 * n] + base[n : 2 * n])
    logits = torch.unflatten(scale[2] * z[..., 2 * n :] + base[2 * n :], -1, (n, n))
    return h_in.to(x.dtype), h_post, sinkhorn(logits, iters, eps) if iters else logits


def mhc_post(x: Tensor, h_res: Tensor, h_out: Tensor | None, h_post: Tensor | None) -> Tensor:
    if (h_out is None) != (h_post is None):
        raise InvalidArgument("mhc_post: h_out and h_post must both be given, or neither")
    with _without_autocast(x):
        y = h_res.mT @ wide(x)
    if h_out is not None and h_post is not None:
        y = y + h_post.unsqueeze(-1) * wide(h_out).unsqueeze(-2)
    return y.to(x.dtype)


def mhc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float) -> Tensor:
    streams = wide(x)
    return _fold(streams, scale * _project(streams, fn, norm_eps) + base, eps).to(x.dtype)


def _sources(length: int, left: int, right: int, mode: str, device: torch.device) -> Tensor:
    """The element that each position of a padded axis copies."""
    position = torch.arange(length + left + right, device=device) - left
    if mode == "replicate":
        return position.clamp(0, length - 1)
    if mode == "reflect":
        return (length - 1) - ((length - 1) - position.abs()).abs()
    first = max(-left, 0)
    return first + (position - first) % max(length + min(left, 0) + min(right, 0), 1)


# F.pad refuses some ranks and some empty tensors in these modes, and rounds 16-bit gradients at every addition.
def pad(x: Tensor, pads: Sequence[int], mode: str, value: float | None) -> Tensor:
    if mode == "constant":
        return F.pad(x, pads, value=value)
    y = wide(x) if x.requires_grad else x
    for pair in range(len(pads) // 2):
        y = y.index_select(-1 - pair, _sources(x.shape[-1 - pair], pads[2 * pair], pads[2 * pair + 1], mode, x.device))
    return y.to(x.dtype, copy=len(pads) == 0)


def strided_slice(x: Tensor, template: str, numbers: Sequence[int]) -> Tensor:
    """PyTorch has no negative steps, so those axes are flipped, which moves position i to -1 - i."""
    items = list(_subscripts.unflatten(template, numbers))
    unnamed = x.dim() - len([item for item in items if item is not None and item is not ...])
    flipped, axis = [], 0
    for entry, item in enumerate(items):
        if isinstance(item, slice) and item.step is not None and item.step < 0:
            start, stop = (None if bound is None else -1 - bound for bound in (item.start, item.stop))
            items[entry] = slice(start, stop, -item.step)
            flipped.append(axis)
        axis += 0 if item is None else unnamed if item is ... else 1
    return (x.flip(flipped) if flipped else x)[tuple(items)].clone()
