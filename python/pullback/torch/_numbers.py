"""Numbers that Python has read from kernels, where they meet PyTorch's operators in a differentiable function."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._fields._constants import leaves, map_leaves
from pullback.taichi._kernels._copy_kernel import for_torch
from pullback.taichi._tracking._tracked import Tracked, value_of

# They take their data as they find it, and offer no object in there a say.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def admit(function: object, types: Any, arguments: Any) -> Any:
    """The arguments of an operator, without tracked numbers."""
    if function in _CONSTRUCTORS:
        has_any = Tracked in map(type, leaves(arguments))
        return (
            map_leaves(lambda leaf: float(leaf) if type(leaf) is Tracked else leaf, arguments) if has_any else arguments
        )
    return for_torch(arguments) if Tracked in types else arguments


def guard(runtime: _core.Runtime, arguments: Any, result: Any) -> None:
    """Refuses a gradient for the result of an operator if it may have been given a stripped value."""
    runtime.suspicion.evidence.watches_torch = True
    target = arguments[0][0] if result is None and arguments[0] else result
    outputs = [each for each in leaves(target) if isinstance(each, Tensor) and each.grad_fn is not None]
    reasons = (_judge(runtime, leaf) for leaf in leaves(arguments)) if outputs and runtime.tracks else ()
    if (reason := next(filter(None, reasons), None)) is None:
        return

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None and gradient.any():
            raise _core.GradientError(reason)

    for output in outputs:
        output.register_hook(refuse)  # type: ignore[no-untyped-call]


def _judge(runtime: _core.Runtime, leaf: Any) -> Any:
    if isinstance(leaf, float | np.floating):
        return runtime.suspicion.judge(leaf)
    is_constant = isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.requires_grad
    return runtime.suspicion.judge_array(leaf, None) if is_constant else None


def release(result: Any) -> Any:
    """To the function's caller, a Python number is a constant, as anywhere in PyTorch."""
    return map_leaves(value_of, result) if Tracked in map(type, leaves(result)) else result
