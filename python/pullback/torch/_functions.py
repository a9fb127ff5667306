"""The public functions. Each chooses between its custom operator and its composite."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback import InvalidArgument, _native
from pullback._operators.modulation import Normalization
from pullback._operators.padding import PadMode
from pullback._operators.slicing import Subscript
from pullback.torch import _composites, _operators, _subscripts
from pullback.torch._registration import is_transformed

# Beyond any axis, and within what a SymInt holds.
_LONGEST = 2**61


def is_fused(*tensors: Tensor | None) -> bool:
    """Whether these go to a custom operator, which is also what names an argument that is not a tensor."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and not tensor.is_cpu:
            return False
    return not is_transformed()


def as_activation(branch: Tensor, x: Tensor) -> Tensor:
    """Under autocast, a block's output has the dtype of its last operator, which need not be that of the residual."""
    if isinstance(branch, Tensor) and isinstance(x, Tensor) and branch.dtype != x.dtype:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            return branch.to(x.dtype)
    return branch


def as_coefficients(*tensors: Any) -> list[Any]:
    """mHC computes its coefficients in float32, even in a model that has been cast to 16 bits."""
    return [_composites.wide(tensor) if isinstance(tensor, Tensor) else tensor for tensor in tensors]


def modulate(x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    """`x * (1 + scale) + shift`, rounded once to the dtype of `x`.

    `x` is [..., L, D]. `scale` and `shift` are each [..., D] or [..., 1, D], and count as zero when absent.
    """
    function = _operators.modulate if is_fused(x, scale, shift) else _composites.modulate
    return function(x, scale, shift)


def ada_norm(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    normalization: Normalization = "layer",
) -> Tensor:
    """`(z * weight + bias) * (1 + scale) + shift`, where `z` is `x` normalised along its last axis.

    For "layer", `z = (x - mean(x)) / sqrt(var(x) + eps)`. For "rms", `z = x / sqrt(mean(x ** 2) + eps)`.
    `x`, `scale` and `shift` are shaped as in `modulate`. `weight` and `bias` are [D], and default to one and zero.
    """
    function = _operators.ada_norm if is_fused(x, scale, shift, weight, bias) else _composites.ada_norm
    return function(x, scale, shift, weight, bias, eps, normalization)


def gated_residual(x: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
    """`x + gate * branch`, rounded once. `x` and `branch` are [..., L, D], and `gate` is [..., D] or [..., 1, D]."""
    function = _operators.gated_residual if is_fused(x, gate, branch) else _composites.gated_residual
    return function(x, gate, as_activation(branch, x))


def pad(input: Tensor, pad: Sequence[int], mode: PadMode = "constant", value: float | None = None) -> Tensor:
    """`torch.nn.functional.pad`, for any rank and any number of axes, with 16-bit gradients that are rounded once.

    `pad` holds (left, right) pairs, the last axis first, and a negative amount crops. "replicate" and "reflect" pad
    first and crop afterwards, and "circular" wraps what the crop leaves. Channels-last stays channels-last.
    """
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise InvalidArgument("pad: value requires a gradient but must be a constant")
        value = value.item()
    if mode != "constant" and value is not None:
        if value != 0:
            raise InvalidArgument(f"pad: value is {value} but only constant padding takes one")
        value = None
    function = _operators.pad
    if not is_fused(input):
        function = _composites.pad
        if not torch.compiler.is_compiling():
            _native.torch_padded_shape(input.shape, pad, mode)
    y: Tensor = function(input, pad, mode, value)
    return y


def _fits_schema(number: object) -> bool:
    return isinstance(number, torch.SymInt) or (type(number) is int and abs(number) <= _LONGEST)


def strided_slice(x: Tensor, subscript: Subscript) -> Tensor:
    """A copy of `x[subscript]`, where steps may be negative. Write the subscript as `numpy.s_[1:, None, ..., ::-2]`."""
    template, numbers = _subscripts.flatten(subscript)
    fused = is_fused(x)
    if not torch.compiler.is_compiling() and not (fused and all(map(_fits_schema, numbers))):
        _native.sliced_shape(x.shape, subscript)
        numbers = [max(-_LONGEST, min(operator.index(it), _LONGEST)) for it in numbers]
    function = _operators.strided_slice if fused else _composites.strided_slice
    return function(x, template, numbers)


def sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Brings the matrices `logits` [..., N, N] close to doubly stochastic ones.

    It takes the softmax of each row, adds `eps`, and divides by the column sums plus `eps`. Then, `iters - 1` times, it
    divides in the same way by the row sums and by the column sums. The gradient is that of these iterations.
    """
    function = _operators.sinkhorn if is_fused(logits) else _composites.sinkhorn
    return function(logits, iters, eps)


def mhc_expand(x: Tensor, streams: int = 4) -> Tensor:
    """Copies each token of `x` [..., D] into N streams, giving [..., N, D]."""
    function = _operators.mhc_expand if is_fused(x) else _composites.mhc_expand
    return function(x, streams)


def mhc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    gamma: Tensor | None = None,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """The step before a block. Returns `(h_in, h_post, h_res)`: the block's input, and the weights for `mhc_post`.

    With `v` a token's streams `x` [..., N, D] flattened, and `z` in parts of N, N and N * N with one scale for each:

        z      = scale * (fn @ (v * gamma)) / sqrt(mean(v ** 2) + norm_eps) + base
        h_in   = sum over i of (sigmoid(z_pre[i]) + eps) * x[i]
        h_post = 2 * sigmoid(z_post)
        h_res  = sinkhorn(z_res, iters, eps)

    `fn` is [N * (N + 2), N * D], `scale` [3], `base` [N * (N + 2)] and `gamma` [N, D]. `h_post` and `h_res` are
    float32, or float64 if `x` is.
    """
    function = _operators.mhc_pre if is_fused(x, fn, scale, base, gamma) else _composites.mhc_pre
    fn, scale, base, gamma = as_coefficients(fn, scale, base, gamma)
    return function(x, fn, scale, base, gamma, iters, eps, norm_eps)[:3]


def mhc_post(x: Tensor, h_res: Tensor, h_out: Tensor | None = None, h_post: Tensor | None = None) -> Tensor:
    """The step after a block: `y[j] = sum over i of h_res[i, j] * x[i], plus h_post[j] * h_out`, for each token.

    `x` is [..., N, D], `h_res` [..., N, N], `h_post` [..., N], and `h_out`, the block's output, [..., D]. Without the
    last two, the streams are only mixed.
    """
    function = _operators.mhc_post if is_fused(x, h_res, h_out, h_post) else _composites.mhc_post
    h_res, h_post = as_coefficients(h_res, h_post)
    return function(x, h_res, None if h_out is None else as_activation(h_out, x), h_post)


def mhc_head(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *, eps: float = 1e-6, norm_eps: float = 1e-6
) -> Tensor:
    """Folds the streams `x` [..., N, D] into [..., D], as `mhc_pre` makes `h_in`.

    `fn` is [N, N * D], `scale` [1] and `base` [N].
    """
    fn, scale, base = as_coefficients(fn, scale, base)
    if not is_fused(x, fn, scale, base):
        return _composites.mhc_head(x, fn, scale, base, eps, norm_eps)
    y: Tensor = _operators.mhc_head(x, fn, scale, base, eps, norm_eps)[0]
    return y
