"""Every operator on every benchmark shape, for Pullback on NumPy arrays and for PyTorch on the same memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import plain
import torch
import torch.nn.functional as F
from torch import Tensor

import pullback

Shape = tuple[int, ...]
aten = torch.ops.aten
inductor = functools.partial(torch.compile, fullgraph=True, dynamic=False)


def to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


@functools.cache
def _noise(dtype: torch.dtype) -> Tensor:
    # Drawing each input afresh would take longer than timing it.
    return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(dtype).repeat(80)


class Inputs:
    """Hands out random tensors that share no memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._used = 0

    def __call__(self, *shape: int, dtype: torch.dtype | None = None, channels_last: bool = False) -> Tensor:
        if channels_last:
            return self(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        count, first = math.prod(shape), self._used
        self._used += -(-count // 1024) * 1024 + 1024
        return _noise(dtype or self.dtype)[first : first + count].view(shape).detach()


@dataclass
class Calls:
    """One pass of one operator. `pullback` takes the inputs as arrays, and the others as tensors."""

    inputs: Sequence[Tensor]
    pullback: Callable[..., Any]
    eager: Callable[..., Any]
    compiled: Callable[..., Any] | None = None  # If another form than the eager one suits Inductor better.
    # If given, PyTorch's functions are the forward pass, and what is timed is autograd's backward pass from these.
    grads: Sequence[Tensor] = ()


@dataclass
class Problem:
    operator: str
    size: str
    problem: str
    build: Callable[[Inputs], Calls]


def _by_autograd(grads: Sequence[Tensor], inputs: Sequence[Tensor], ours: Callable[..., Any], theirs: Any) -> Calls:
    return Calls(inputs, functools.partial(ours, *map(to_numpy, grads)), theirs, grads=grads)


def _modulation(name: str, shape: Shape, sliced: bool, new: Inputs) -> Calls:
    batch, _, columns = shape
    x, other = new(*shape), new(*shape)
    scale, shift = new(batch, 6 * columns).chunk(6, -1)[:2] if sliced else (new(batch, columns), new(batch, columns))
    if name == "modulate":
        return Calls((x, scale, shift), pullback.modulate, plain.modulate)
    if name == "modulate_backward":
        return Calls(
            (other, x, scale, shift),
            pullback.modulate_backward,
            lambda grad, x, scale, _: (grad * (1 + scale[:, None]), (grad * x).sum(1), grad.sum(1)),
        )
    if name == "gated_residual":
        return Calls((x, scale, other), pullback.gated_residual, plain.gated_residual)
    if name == "gated_residual_backward":
        return Calls(
            (other, scale, x),
            pullback.gated_residual_backward,
            lambda grad, gate, branch: ((grad * branch).sum(1), grad * gate[:, None]),
        )
    kind, norm = ("rms", F.rms_norm) if "rms" in name else ("layer", F.layer_norm)

    def theirs(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return plain.modulate(norm(x, (columns,), eps=plain.EPS), scale, shift)

    if "backward" in name:
        ours = functools.partial(pullback.ada_norm_backward, normalization=kind)
        return _by_autograd([other], (x, scale, shift), ours, theirs)
    return Calls((x, scale, shift), functools.partial(pullback.ada_norm, normalization=kind), theirs)


def _unrolled_mix(weights: Tensor, streams: Tensor) -> Tensor:
    return sum(weights[..., i, None] * streams[:, i, None] for i in range(streams.shape[1]))


def _post_unrolled(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    return (_unrolled_mix(h_res.mT, x) + h_post[..., None] * h_out[:, None]).to(x.dtype)


def _post_backward(grad: Tensor, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, ...]:
    grad = grad.float()
    grad_x, grad_h_out = (h_res @ grad).to(x.dtype), (h_post[:, None] @ grad)[:, 0].to(x.dtype)
    return grad_x, x.float() @ grad.mT, grad_h_out, (h_out.float()[:, None] @ grad.mT)[:, 0]


def _post_backward_fusable(grad: Tensor, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, ...]:
    grad = grad.float()
    grad_x, grad_h_out = _unrolled_mix(h_res, grad).to(x.dtype), _unrolled_mix(h_post[:, None], grad)[:, 0].to(x.dtype)
    return grad_x, (x[:, :, None] * grad[:, None]).sum(-1), grad_h_out, (h_out[:, None] * grad).sum(-1)


def _compiled_pre() -> Callable[..., tuple[Tensor, ...]]:
    """In two graphs. Sinkhorn's shares no loop with the rest and is very slow to compile, so many rows reuse it."""
    first, second = inductor(plain.mhc_pre_logits), inductor(plain.sinkhorn)

    def pre(*inputs: Tensor) -> tuple[Tensor, ...]:
        h_in, h_post, logits = first(*inputs)
        return h_in, h_post, second(logits)

    return pre


def _mhc(name: str, shape: Shape, new: Inputs) -> Calls:
    tokens, n, columns = shape
    wide = functools.partial(new, dtype=torch.float32)
    x, row, h_res, h_post = new(*shape), new(tokens, columns), wide(tokens, n, n), wide(tokens, n)
    if name == "mhc_post":
        return Calls((x, h_res, row, h_post), pullback.mhc_post, plain.mhc_post, inductor(_post_unrolled))
    if name == "mhc_post_backward":
        inputs = (new(*shape), x, h_res, row, h_post)
        return Calls(inputs, pullback.mhc_post_backward, _post_backward, inductor(_post_backward_fusable))
    if name == "mhc_expand":
        return Calls((row,), lambda x: pullback.mhc_expand(x, n), lambda x: plain.mhc_expand(x, n))
    if name == "mhc_expand_backward":
        return Calls((x,), pullback.mhc_expand_backward, lambda grad: grad.sum(1))
    if name == "sinkhorn":
        return Calls((h_res,), pullback.sinkhorn, plain.sinkhorn)
    if name == "sinkhorn_backward":
        return _by_autograd([wide(tokens, n, n)], (h_res,), pullback.sinkhorn_backward, plain.sinkhorn)

    forward = name.removesuffix("_backward")
    grads, rows, scales = ([row, h_post, h_res], n * (n + 2), 3) if forward == "mhc_pre" else ([row], n, 1)
    inputs = (x, wide(rows, n * columns) / math.sqrt(n * columns), torch.full((scales,), 0.5), wide(rows))
    ours, theirs = getattr(pullback, forward), getattr(plain, forward)
    compiled = _compiled_pre() if forward == "mhc_pre" else None
    if name == forward:
        return Calls(inputs, lambda *arrays: ours(*arrays)[:-2], theirs, compiled)
    saved = functools.cache(lambda: ours(*map(to_numpy, inputs))[-2:])
    calls = _by_autograd(grads, inputs, lambda *arrays: getattr(pullback, name)(*arrays, *saved()), theirs)
    return replace(calls, compiled=compiled)


def _pad(name: str, mode: str, shape: Shape, pads: Shape, channels_last: bool, new: Inputs) -> Calls:
    x = new(*shape, channels_last=channels_last)
    if name == "pad":
        return Calls((x,), lambda x: pullback.pad(x, pads, mode), lambda x: F.pad(x, pads, mode))
    padded = (*shape[:2], *(shape[2 + axis] + pads[4 - 2 * axis] + pads[5 - 2 * axis] for axis in range(3)))
    grad = new(*padded, channels_last=channels_last)

    def ours(grad: np.ndarray, _: np.ndarray) -> np.ndarray:
        return pullback.pad_backward(grad, shape, pads, mode)

    if mode == "circular":
        return _by_autograd([grad], (x,), ours, lambda x: F.pad(x, pads, mode))
    if mode == "constant":
        crops = [-amount for amount in pads]
        return Calls((grad, x), ours, lambda grad, _: torch.constant_pad_nd(grad, crops))
    operator = (aten.replication_pad3d_backward if mode == "replicate" else aten.reflection_pad3d_backward).default

    def theirs(grad: Tensor, x: Tensor) -> Tensor:
        return operator(grad, x, pads)

    # For channels-last, PyTorch traces other strides than its kernel gives, and Inductor's assertion would fail.
    return Calls((grad, x), ours, theirs, inductor(theirs, options={"size_asserts": False}) if channels_last else None)


def _slice(name: str, shape: Shape, subscript: tuple[Any, ...], new: Inputs) -> Calls:
    flips = subscript == np.s_[..., ::-1]  # PyTorch has no negative steps.

    def forward(x: Tensor) -> Tensor:
        return x.flip(-1) if flips else x[subscript].contiguous()

    def backward(grad: Tensor) -> Tensor:
        if flips:
            return grad.flip(-1)
        grad_x = grad.new_zeros(shape)
        grad_x[subscript] = grad
        return grad_x

    if name == "strided_slice":
        return Calls((new(*shape),), lambda x: pullback.strided_slice(x, subscript), forward)
    grad = new(*np.broadcast_to(0, shape)[subscript].shape)
    return Calls((grad,), lambda grad: pullback.strided_slice_backward(grad, shape, subscript), backward)


MODULATION_SHAPES = [
    ("large", (2, 4096, 3072), False),
    ("awkward", (1, 65536, 72), False),
    ("awkward", (256, 16, 1152), False),
    ("awkward", (2, 77, 1153), False),
    ("awkward", (2, 4096, 3072), True),
    ("tiny", (2, 1, 1), False),
]
MHC_SHAPES = [
    ("large", (1024, 4, 5120)),
    ("large", (1024, 8, 2560)),
    ("awkward", (16384, 6, 130)),
    ("awkward", (1, 4, 7168)),
    ("tiny", (1, 4, 16)),
]
PAD_SHAPES = [
    ("large", (1, 64, 16, 128, 128), (1, 1, 1, 1, 2, 0), False),
    ("large", (1, 64, 16, 128, 128), (-1, 1, 0, 2, 1, 0), False),
    ("awkward", (8, 512, 4, 7, 7), (1, 1, 1, 1, 1, 1), False),
    ("awkward", (1, 64, 16, 128, 128), (1, 1, 1, 1, 2, 0), True),
    ("tiny", (1, 1, 4, 5, 6), (-1, 1, 0, 2, 1, 0), False),
]
SLICE_SHAPES = [
    ("large", (8, 64, 256, 256), "[:, :, ::2, 1::2]", np.s_[:, :, ::2, 1::2]),
    ("large", (8, 64, 256, 256), "[:, 8:56]", np.s_[:, 8:56]),
    ("awkward", (8, 64, 256, 256), "[..., ::-1]", np.s_[..., ::-1]),
    ("awkward", (4000000, 3), "[:, 1]", np.s_[:, 1]),
    ("tiny", (3, 4, 5), "[0:2, 1:3, 2:4]", np.s_[0:2, 1:3, 2:4]),
]


def problems() -> Iterator[Problem]:
    def both(*operators: str) -> list[str]:
        return [operator + suffix for operator in operators for suffix in ("_backward", "")]

    for name in both("modulate", "gated_residual", "ada_norm", "ada_norm:rms"):
        operator = name.replace(":rms", "") + (" rms" if "rms" in name else "")
        for size, shape, sliced in MODULATION_SHAPES:
            text = f"{list(shape)}{' column slices' if sliced else ''}"
            yield Problem(operator, size, text, functools.partial(_modulation, name, shape, sliced))
    for name in both("mhc_post", "mhc_expand", "mhc_head", "sinkhorn", "mhc_pre"):
        for size, shape in MHC_SHAPES:
            text = str([*shape[:2], shape[1]] if "sinkhorn" in name else list(shape))
            if not ("sinkhorn" in name and size == "tiny"):  # That would repeat the one before.
                yield Problem(name, size, text, functools.partial(_mhc, name, shape))
    for mode in ("replicate", "constant", "reflect", "circular"):
        for name in both("pad"):
            for size, shape, pads, last in PAD_SHAPES:
                text = f"{list(shape)} ({','.join(map(str, pads))}){' channels-last' if last else ''}"
                yield Problem(f"{name} {mode}", size, text, functools.partial(_pad, name, mode, shape, pads, last))
    for name in both("strided_slice"):
        for size, shape, text, subscript in SLICE_SHAPES:
            yield Problem(name, size, f"{list(shape)} {text}", functools.partial(_slice, name, shape, subscript))
