"""Residual layers around any block."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pullback import InvalidArgument
from pullback._operators.modulation import Normalization
from pullback.torch import _functions, _operators
from pullback.torch._functions import as_activation, as_coefficients, is_fused

_INITIAL_SCALE = 0.01
# Of four streams, each keeps 95% of itself. Much more would leave Sinkhorn's gradient nothing to work with.
_INITIAL_DIAGONAL = 4.0


def _require_positive(module: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise InvalidArgument(f"{module}: {name} is {size!r} but must be a positive integer")


def _require_block(module: str, block: object) -> None:
    if not callable(block):
        raise TypeError(f"{module}: block is of type {type(block).__name__} but must be a module or a function")


def _checked_output(module: str, output: object, given: Tensor) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"{module}: the block returned a {type(output).__name__} but must return one tensor")
    if output.shape != given.shape:
        raise InvalidArgument(
            f"{module}: the block returned shape {list(output.shape)} but must keep that of its input, "
            f"{list(given.shape)}"
        )
    return output


class _Projection(nn.Module):
    """The parameters from which mHC computes `rows` coefficients for each token."""

    def __init__(self, dim: int, streams: int, rows: Callable[[int], int], scales: int, **factory: Any) -> None:
        _require_positive(type(self).__name__, dim=dim, streams=streams)
        super().__init__()
        self.dim = dim
        self.streams = streams
        self.fn = nn.Parameter(torch.empty(rows(streams), streams * dim, **factory))
        self.scale = nn.Parameter(torch.empty(scales, **factory))
        self.base = nn.Parameter(torch.empty(rows(streams), **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Streams start as copies of each other, and only a random projection lets them drift apart.
        nn.init.normal_(self.fn, std=1 / math.sqrt(self.streams * self.dim))
        nn.init.constant_(self.scale, _INITIAL_SCALE)
        nn.init.zeros_(self.base)
        # The logit of 1 / N. That of 1 is infinite, so a single stream gets a weight of 0.99.
        nn.init.constant_(self.base[: self.streams], -math.log(max(self.streams - 1, 0.01)))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, streams={self.streams}"

    def _check(self, x: Tensor) -> None:
        if x.shape[-2:] != (self.streams, self.dim):
            raise InvalidArgument(
                f"{type(self).__name__}: x has shape {list(x.shape)} but must be [..., {self.streams}, {self.dim}]; "
                "mhc_expand turns an embedding into streams"
            )


class MHC(_Projection):
    """A manifold-constrained hyper-connection around `block`, in place of `x + block(x)`.

    `x` and the result are [..., streams, dim], and the block maps [..., dim] to [..., dim]. For each token:

        h_in, h_post, h_res = mhc_pre(x, fn, scale, base)
        y[j] = sum over i of h_res[i, j] * x[i], plus h_post[j] * block(h_in, *args, **kwargs)

    At first `h_in` is close to the mean of the streams, `h_post` to one and `h_res` to the identity, so a new model
    behaves like one with plain residual connections. Of large tensors, only `x` and the block's output are saved.
    """

    def __init__(
        self,
        block: Callable[..., Tensor],
        dim: int,
        streams: int = 4,
        *,
        iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _require_block("MHC", block)
        _require_positive("MHC", iters=iters)
        super().__init__(dim, streams, lambda n: n * (n + 2), scales=3, device=device, dtype=dtype)
        self.block = block
        self.iters = iters
        self.eps = eps
        self.norm_eps = norm_eps

    def reset_parameters(self) -> None:
        """Resets the connection, and leaves the block alone."""
        super().reset_parameters()
        nn.init.constant_(self.base[2 * self.streams :: self.streams + 1], _INITIAL_DIAGONAL)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._check(x)
        fn, scale, base = as_coefficients(self.fn, self.scale, self.base)
        token = None
        if is_fused(x, fn):
            h_in, h_post, h_res, _, _, token = _operators.mhc_pre_fork(
                x, fn, scale, base, None, self.iters, self.eps, self.norm_eps
            )
        else:
            h_in, h_post, h_res = _functions.mhc_pre(
                x, fn, scale, base, iters=self.iters, eps=self.eps, norm_eps=self.norm_eps
            )
        h_out = _checked_output("MHC", self.block(h_in, *args, **kwargs), h_in)
        if token is None:
            return _functions.mhc_post(x, h_res, h_out, h_post)
        y: Tensor = _operators.mhc_post_join(x, h_res, as_activation(h_out, x), h_post, token)
        return y


class MHCHead(_Projection):
    """Folds the streams [..., streams, dim] into [..., dim] after the last `MHC` layer, starting close to their mean.

    With `v` a token's streams flattened, and `z = scale * (fn @ v) / sqrt(mean(v ** 2) + norm_eps) + base`:

        y = sum over i of (sigmoid(z[i]) + eps) * x[i]
    """

    def __init__(
        self,
        dim: int,
        streams: int = 4,
        *,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, streams, lambda n: n, scales=1, device=device, dtype=dtype)
        self.eps = eps
        self.norm_eps = norm_eps

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return _functions.mhc_head(x, self.fn, self.scale, self.base, eps=self.eps, norm_eps=self.norm_eps)


class AdaLNZero(nn.Module):
    """The conditioned residual connection of diffusion transformers, around `block`.

    `x` and the result are [..., L, dim], and `condition` is [..., condition_dim], by default as wide as `x`:

        shift, scale, gate = modulation(silu(condition)).chunk(3, -1)
        y = x + gate * block(norm(x) * (1 + scale) + shift, *args, **kwargs)

    `norm` is a layer norm or an RMS norm without parameters. `modulation` is a linear layer that starts at zero, so a
    new layer is the identity.
    """

    def __init__(
        self,
        block: Callable[..., Tensor],
        dim: int,
        condition_dim: int | None = None,
        *,
        eps: float = 1e-6,
        normalization: Normalization = "layer",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        condition_dim = dim if condition_dim is None else condition_dim
        _require_block("AdaLNZero", block)
        _require_positive("AdaLNZero", dim=dim, condition_dim=condition_dim)
        super().__init__()
        self.block = block
        self.dim = dim
        self.condition_dim = condition_dim
        self.eps = eps
        self.normalization = normalization
        self.modulation = nn.Linear(condition_dim, 3 * dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets the connection, and leaves the block alone."""
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, normalization={self.normalization!r}"

    def forward(self, x: Tensor, condition: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._check(x, condition)
        shift, scale, gate = self.modulation(F.silu(condition)).chunk(3, -1)
        token = None
        if is_fused(x, gate):
            h, token = _operators.ada_norm_fork(x, scale, shift, None, None, self.eps, self.normalization)
        else:
            h = _functions.ada_norm(x, scale, shift, eps=self.eps, normalization=self.normalization)
        branch = _checked_output("AdaLNZero", self.block(h, *args, **kwargs), h)
        if token is None:
            return _functions.gated_residual(x, gate, branch)
        y: Tensor = _operators.gated_residual_join(x, gate, as_activation(branch, x), token)
        return y

    def _check(self, x: Tensor, condition: Tensor) -> None:
        if x.dim() < 2 or x.shape[-1] != self.dim:
            raise InvalidArgument(f"AdaLNZero: x has shape {list(x.shape)} but must be [..., L, {self.dim}]")
        batch = x.shape[:-2]
        if condition.shape != (*batch, self.condition_dim) and condition.shape != (*batch, 1, self.condition_dim):
            raise InvalidArgument(
                f"AdaLNZero: condition has shape {list(condition.shape)} but must be {[*batch, self.condition_dim]}, "
                f"since x has shape {list(x.shape)}"
            )
