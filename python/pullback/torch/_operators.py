"""The custom operators. Their fakes only allocate: whatever is wrong with the arguments is for the plan to say."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback import _native
from pullback.torch import _composites, _subscripts
from pullback.torch._registration import (
    Backward,
    Definition,
    Gradients,
    define,
    define_backward,
    define_gradients,
    empty_like,
    forked,
    joined,
    run,
)


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return empty_like(x)


# Modulation

_MODULATE = "Tensor x, Tensor? scale, Tensor? shift"
_modulate_backward = define_gradients("modulate_backward", f"Tensor grad_y, {_MODULATE}", ("x", "scale", "shift"))
modulate = define(
    Definition(
        "modulate",
        _MODULATE,
        _like_first,
        _composites.modulate,
        lambda it: _modulate_backward(*it.grads, *it.inputs, it.wanted),
        unread=lambda wanted: () if wanted[1] else (0,),
    )
)

_ADA_NORM = f"{_MODULATE}, Tensor? weight, Tensor? bias, float eps, str normalization"
_ada_norm_backward = define_gradients(
    "ada_norm_backward", f"Tensor grad_y, {_ADA_NORM}, Tensor? grad_residual", ("x", "scale", "shift", "weight", "bias")
)


def _ada_norm_gradients(it: Backward) -> Gradients:
    if it.grads[0] is None:
        return (it.grad_residual,)
    return _ada_norm_backward(*it.grads, *it.inputs, it.grad_residual, it.wanted)


_ada_norm = Definition("ada_norm", _ADA_NORM, _like_first, _composites.ada_norm, _ada_norm_gradients)
ada_norm = define(_ada_norm)
ada_norm_fork = define(forked(_ada_norm))

_gated_residual_backward = define_gradients(
    "gated_residual_backward", "Tensor grad_y, Tensor gate, Tensor branch", ("gate", "branch")
)
_gated_residual = Definition(
    "gated_residual",
    "Tensor x, Tensor gate, Tensor branch",
    _like_first,
    _composites.gated_residual,
    lambda it: (
        it.grads[0] if it.wanted[0] else None,
        *_gated_residual_backward(*it.grads, *it.inputs[1:], it.wanted[1:]),
    ),
    unread=lambda wanted: (0,) if wanted[1] else (0, 2),
)
gated_residual = define(_gated_residual)
gated_residual_join = define(joined(_gated_residual))

# mHC


def _folded(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-2], *x.shape[-1:]))


def _per_token(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty((*x.shape[:-2], *shape), dtype=torch.float64 if x.dtype == torch.float64 else torch.float32)


def _streams(x: Tensor) -> int:
    return x.shape[-2] if x.dim() >= 2 else 0


_mhc_expand_backward = define_backward("mhc_expand_backward", "(Tensor grad_y) -> Tensor", _folded)
mhc_expand = define(
    Definition(
        "mhc_expand",
        "Tensor x, int streams",
        lambda x, streams: x.new_empty((*x.shape[:-1], max(streams, 0), *x.shape[-1:])),
        _composites.mhc_expand,
        lambda it: (_mhc_expand_backward(*it.grads),),
        unread=lambda wanted: (0,),
    )
)

_SINKHORN = "Tensor logits, int iters, float eps"
_sinkhorn_backward = define_backward("sinkhorn_backward", f"(Tensor grad_y, {_SINKHORN}) -> Tensor", _like_first)
sinkhorn = define(
    Definition(
        "sinkhorn",
        _SINKHORN,
        _like_first,
        _composites.sinkhorn,
        lambda it: (_sinkhorn_backward(*it.grads, *it.inputs),),
    )
)

_PROJECTION = "Tensor x, Tensor fn, Tensor scale, Tensor base"
_mhc_pre_backward = define_gradients(
    "mhc_pre_backward",
    f"Tensor? grad_h_in, Tensor? grad_h_post, Tensor? grad_h_res, {_PROJECTION}, Tensor? gamma, Tensor h_mix, "
    "Tensor inv_rms, int iters, float eps, Tensor? grad_residual, Tensor? h_res",
    ("x", "fn", "scale", "base", "gamma"),
)


def _allocate_mhc_pre(x: Tensor, fn: Tensor, *_: Any) -> tuple[Tensor, ...]:
    n = _streams(x)
    return _folded(x), _per_token(x, n), _per_token(x, n, n), _per_token(x, *fn.shape[:1]), _per_token(x)


def _mhc_pre_gradients(it: Backward) -> Gradients:
    *tensors, iters, eps, _ = it.inputs
    h_res, h_mix, inv_rms = it.kept
    residual = (None, None) if it.grad_residual is None else (it.grad_residual, h_res)
    return _mhc_pre_backward(*it.grads[:3], *tensors, h_mix, inv_rms, iters, eps, *residual, it.wanted)


_mhc_pre = Definition(
    "mhc_pre",
    f"{_PROJECTION}, Tensor? gamma, int iters, float eps, float norm_eps",
    _allocate_mhc_pre,
    _composites.mhc_pre,
    _mhc_pre_gradients,
    results=5,
    differentiable_results=3,
    kept=slice(2, 5),
)
mhc_pre = define(_mhc_pre)
mhc_pre_fork = define(forked(_mhc_pre))

_MHC_POST = "Tensor x, Tensor h_res, Tensor? h_out, Tensor? h_post"
_mhc_post_backward = define_gradients(
    "mhc_post_backward", f"Tensor grad_y, {_MHC_POST}", ("x", "h_res", "h_out", "h_post")
)
_mhc_post = Definition(
    "mhc_post",
    _MHC_POST,
    _like_first,
    _composites.mhc_post,
    lambda it: _mhc_post_backward(*it.grads, *it.inputs, it.wanted),
    unread=lambda wanted: () if wanted[1] else (0,),
)
mhc_post = define(_mhc_post)
mhc_post_join = define(joined(_mhc_post))

_mhc_head_backward = define_gradients(
    "mhc_head_backward",
    f"Tensor grad_y, {_PROJECTION}, Tensor h_mix, Tensor inv_rms, float eps",
    ("x", "fn", "scale", "base"),
)
mhc_head = define(
    Definition(
        "mhc_head",
        f"{_PROJECTION}, float eps, float norm_eps",
        lambda x, *_: (_folded(x), _per_token(x, _streams(x)), _per_token(x)),
        _composites.mhc_head,
        lambda it: _mhc_head_backward(it.grads[0], *it.inputs[:4], *it.kept, it.inputs[4], it.wanted),
        results=3,
        kept=slice(1, 3),
    )
)

# Padding and slicing

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _in_layout_of(x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    """Channels-last stays channels-last."""
    layout = _CHANNELS_LAST.get(len(shape))
    if layout is not None and x.dim() == len(shape) and not x.is_contiguous() and x.shape[1] > 1 and x.stride(1) == 1:
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    return x.new_empty(shape)


def _fake_pad(x: Tensor, pads: Sequence[int], *_: Any) -> Tensor:
    shape = list(x.shape)
    for at, amount in enumerate(pads[: 2 * x.dim()]):
        shape[-1 - at // 2] += amount
    return _in_layout_of(x, shape)


def _pad(x: Tensor, pads: Sequence[int], mode: str, value: float | None) -> Tensor:
    y = _in_layout_of(x, _native.torch_padded_shape(x.shape, pads, mode))
    run(_native.pad, x, pads, mode, None if value is None else x.new_full((), value), y)
    return y


_pad_backward = define_backward(
    "pad_backward", "(Tensor grad_y, SymInt[] shape, SymInt[] pads, str mode) -> Tensor", _in_layout_of
)
pad = define(
    Definition(
        "pad",
        "Tensor x, SymInt[] pads, str mode, Scalar? value",
        _fake_pad,
        _composites.pad,
        lambda it: (_pad_backward(*it.grads, it.inputs[0].shape, *it.inputs[1:3]),),
        kernel=_pad,
        unread=lambda wanted: (0,),
    )
)


def _strided_slice(x: Tensor, template: str, numbers: Sequence[int]) -> Tensor:
    subscript = _subscripts.unflatten(template, numbers)
    y = _in_layout_of(x, _native.sliced_shape(x.shape, subscript))
    run(_native.strided_slice, x, subscript, y)
    return y


def _strided_slice_gradient(grad_y: Tensor, shape: Sequence[int], template: str, numbers: Sequence[int]) -> Tensor:
    grad_x = _in_layout_of(grad_y, shape)
    run(_native.strided_slice_backward, grad_y, shape, _subscripts.unflatten(template, numbers), grad_x)
    return grad_x


_SUBSCRIPT = "str template, SymInt[] numbers"
_strided_slice_backward = define_backward(
    "strided_slice_backward",
    f"(Tensor grad_y, SymInt[] shape, {_SUBSCRIPT}) -> Tensor",
    _in_layout_of,
    _strided_slice_gradient,
)
strided_slice = define(
    Definition(
        "strided_slice",
        f"Tensor x, {_SUBSCRIPT}",
        lambda x, *subscript: _in_layout_of(x, _composites.strided_slice(x, *subscript).shape),
        _composites.strided_slice,
        lambda it: (_strided_slice_backward(*it.grads, it.inputs[0].shape, *it.inputs[1:]),),
        kernel=_strided_slice,
        unread=lambda wanted: (0,),
    )
)
