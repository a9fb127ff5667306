"""The layers of `pullback.torch` in plain PyTorch, for the examples and benchmarks to compare with.

Parameters have the same names, and start uninitialised: load the `state_dict` of Pullback's model.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6


def sinkhorn(logits: Tensor, iters: int = 20) -> Tensor:
    matrix = logits.softmax(-1) + EPS
    for axis in [-2] + [-1, -2] * (iters - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + EPS)
    return matrix


def mix(weights: Tensor, streams: Tensor) -> Tensor:
    """`weights @ streams`. Eager mode is faster with the product, and Inductor with a sum that it can fuse."""
    if torch.compiler.is_compiling():
        return (weights.unsqueeze(-1) * streams.unsqueeze(-3)).sum(-2)
    return weights @ streams


def add_product(addend: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Eager mode is faster with `addcmul`, but under Inductor its gradient saves a needless copy."""
    return addend + first * second if torch.compiler.is_compiling() else torch.addcmul(addend, first, second)


def project(streams: Tensor, fn: Tensor) -> Tensor:
    flat = streams.flatten(-2)
    return F.linear(flat, fn) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + EPS)


def fold(streams: Tensor, logits: Tensor) -> Tensor:
    return mix((logits.sigmoid() + EPS).unsqueeze(-2), streams).squeeze(-2)


def mhc_expand(x: Tensor, streams: int) -> Tensor:
    return x.unsqueeze(-2).expand(*x.shape[:-1], streams, -1).contiguous()


def mhc_pre_logits(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n, streams = x.shape[-2], x.to(fn.dtype)
    z, base = project(streams, fn).split([n, n, n * n], -1), base.split([n, n, n * n])
    pre, post, res = (scale[part] * z[part] + base[part] for part in range(3))
    return fold(streams, pre).to(x.dtype), 2 * post.sigmoid(), res.unflatten(-1, (n, n))


def mhc_pre(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h_in, h_post, logits = mhc_pre_logits(x, fn, scale, base)
    return h_in, h_post, sinkhorn(logits)


def mhc_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    mixed = mix(h_res.mT, x.to(h_res.dtype))
    return add_product(mixed, h_post.unsqueeze(-1), h_out.unsqueeze(-2)).to(x.dtype)


def mhc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Tensor:
    streams = x.to(fn.dtype)
    return fold(streams, scale * project(streams, fn) + base).to(x.dtype)


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return add_product(shift.unsqueeze(-2), x, 1 + scale.unsqueeze(-2))


def gated_residual(x: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
    return add_product(x, gate.unsqueeze(-2), branch)


class MHC(nn.Module):
    def __init__(self, block: Callable[[Tensor], Tensor], dim: int, streams: int) -> None:
        super().__init__()
        self.fn = nn.Parameter(torch.empty(streams * (streams + 2), streams * dim))
        self.scale = nn.Parameter(torch.empty(3))
        self.base = nn.Parameter(torch.empty(streams * (streams + 2)))
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            h_in, h_post, h_res = mhc_pre(x, self.fn, self.scale, self.base)
        h_out = self.block(h_in)
        with torch.autocast("cpu", enabled=False):
            return mhc_post(x, h_res, h_out, h_post)


class MHCHead(nn.Module):
    def __init__(self, dim: int, streams: int) -> None:
        super().__init__()
        self.fn = nn.Parameter(torch.empty(streams, streams * dim))
        self.scale = nn.Parameter(torch.empty(1))
        self.base = nn.Parameter(torch.empty(streams))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return mhc_head(x, self.fn, self.scale, self.base)


class AdaLNZero(nn.Module):
    def __init__(self, block: Callable[[Tensor], Tensor], dim: int) -> None:
        super().__init__()
        self.block = block
        self.modulation = nn.Linear(dim, 3 * dim)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(F.silu(condition)).chunk(3, -1)
        return gated_residual(x, gate, self.block(modulate(F.layer_norm(x, x.shape[-1:], eps=EPS), scale, shift)))
