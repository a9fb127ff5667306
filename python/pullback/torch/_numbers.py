"""Numbers that Python has read from kernels, where they meet PyTorch's operators in a differentiable function."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pullback import _core
from pullback.taichi._base._torch_autograd import in_dual_level
from pullback.taichi._fields._constants import leaves, map_leaves
from pullback.taichi._kernels._copy_kernel import for_torch
from pullback.taichi._tracking import _tensors
from pullback.taichi._tracking._suspicion import Suspicion
from pullback.taichi._tracking._tracked import Tracked

# They take their data as they find it, and offer no object in there a say.
_CONSTRUCTORS = frozenset((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor))


def has_history(value: object) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and value.requires_grad


def admit(mode: TorchFunctionMode, runtime: _core.Runtime, function: Any, types: Any, arguments: Any) -> Any:
    """The arguments of an operator, without tracked numbers."""
    if function in _CONSTRUCTORS:
        data = arguments[0][function is Tensor.new_tensor :]
        if function in (torch.as_tensor, torch.asarray) and data and isinstance(data[0], Tensor):
            return arguments
        if any(map(has_history, leaves(data))) and runtime.tracks and torch.is_grad_enabled():
            _tensors.note_reading(runtime)
        if Tracked not in map(type, leaves(arguments)):
            return arguments
        return map_leaves(lambda leaf: float(leaf) if type(leaf) is Tracked else leaf, arguments)
    if getattr(function, "__name__", "") in _tensors.READING_METHODS:
        if has_history(arguments[0][0]) and runtime.tracks and torch.is_grad_enabled():
            _tensors.note_reading(runtime)
    if Tracked not in types:
        return arguments
    # It must see the tensors that are made for them.
    with mode:
        return for_torch(arguments)


def refuse_gradient(tensor: Tensor, reason: str) -> None:
    # Forward mode has no later time at which to ask whether it matters.
    if in_dual_level():
        raise _core.GradientError(reason)

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None and gradient.any():
            raise _core.GradientError(reason)

    tensor.register_hook(refuse)  # type: ignore[no-untyped-call]


def is_plain(leaf: object) -> bool:
    """Whether it holds floats, and has no derivative to show for them."""
    if isinstance(leaf, Tensor):
        return (leaf.is_floating_point() or leaf.is_complex()) and not leaf.requires_grad
    return isinstance(leaf, float | np.floating) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f")


def guard(runtime: _core.Runtime, arguments: Any, result: Any) -> None:
    """Refuses a gradient for the result of an operator if it may have been given a stripped value."""
    suspicion: Suspicion = runtime.suspicion
    suspicion.evidence.watches_torch = True
    target = arguments[0][0] if result is None and arguments[0] else result
    outputs = [each for each in leaves(target) if isinstance(each, Tensor)]
    if not outputs or not runtime.tracks:
        return
    plain = list(filter(is_plain, leaves(arguments)))
    if computed := [
        each for each in outputs if each.grad_fn is not None or (in_dual_level() and each.is_floating_point())
    ]:
        reasons = (suspicion.judge(leaf) if np.isscalar(leaf) else suspicion.judge_array(leaf) for leaf in plain)
        if reason := next(filter(None, reasons), None):
            for output in computed:
                refuse_gradient(output, reason)
    elif not torch.is_grad_enabled():
        for output in outputs:
            if output._base is None and not any(output is each for each in plain):
                suspicion.clear(output)
