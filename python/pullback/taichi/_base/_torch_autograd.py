"""What PyTorch's autograd is doing, and a tensor's memory, gradient and history. Nothing here imports PyTorch."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from pullback import _core

# Nodes whose views PyTorch refuses from the moment that their base changes.
_SPLITS = ("Unbind", "Split", "Chunk")


def callers() -> Iterator[FrameType]:
    """Innermost first."""
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line() -> str:
    """Where the code that called into the package is."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("pullback.", "torch.")):
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'


def is_grad_enabled() -> bool:
    """Before PyTorch is imported, it is."""
    torch = sys.modules.get("torch")
    return torch is None or bool(torch.is_grad_enabled())


def in_function_forward() -> bool:
    """Only there are both kinds of derivative turned off, outside inference mode."""
    torch = sys.modules["torch"]
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def backward_number() -> int:
    """Of the backward pass that is running, or -1."""
    return int(sys.modules["torch"]._C._current_graph_task_id())


def in_backward() -> bool:
    return backward_number() != -1


def in_dual_level() -> bool:
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def in_functorch() -> bool:
    return bool(sys.modules["torch"]._C._are_functorch_transforms_active())


def is_tracing() -> bool:
    """With `make_fx`, which nobody does without importing it."""
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracer is not None and tracer.get_proxy_mode() is not None


def refuse_transformed(label: str, tensor: Any) -> None:
    """For a tensor whose memory a kernel is to use with no node in PyTorch's graph."""
    torch = sys.modules["torch"]
    if in_dual_level() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        problem = "has a tangent of PyTorch's forward mode"
    elif in_functorch() and torch.func.debug_unwrap(alias := tensor.detach()) is not alias:
        problem = "is under a transform of torch.func"
    elif is_tracing():
        problem = "is being traced"
    else:
        return
    raise _core.Unsupported(
        f"{label} {problem}, which kernels follow only inside a pullback.torch.differentiable function that is called "
        f"under it, and there not inside a torch.autograd.Function.\n{user_line()}"
    )


def describe_leftover() -> str:
    return (
        "which an earlier call computed. No gradient can flow back into that call; reset the field, pass the state as "
        "a tensor, put all the calls inside one differentiable function, or make the earlier one under "
        f"torch.no_grad().\n{user_line()}"
    )


def values_of(label: str, tensor: Any) -> Any:
    """The same memory with no history, and with none of a subclass's methods."""
    plain = sys.modules["torch"].Tensor
    kind = type(tensor)
    if kind is plain:
        return tensor.detach()
    if kind.__torch_dispatch__ is plain.__torch_dispatch__:
        return plain.as_subclass(tensor, plain).detach()
    if tensor.is_cpu:
        raise TypeError(f"{label} is a {kind.__name__}, which has no plain memory; pass the tensor that it wraps")
    return tensor.detach()


def base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def unwrap(tensor: Any) -> Any:
    """What lies under the wrappers of `torch.func`. For questions about memory, and no more."""
    functorch = sys.modules["torch"]._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def memory_of(tensor: Any) -> int | None:
    """Equal for all views of one tensor. None if it has no dense memory."""
    tensor = unwrap(tensor)
    is_dense = tensor.layout is sys.modules["torch"].strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if is_dense else None


def find_gradient(tensor: Any) -> Any:
    if tensor._base is None and tensor.is_leaf:
        return tensor.grad
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return tensor.grad


def gradient_of(tensor: Any) -> Any:
    """As in Taichi, it is made if there is none, leaf or not."""
    gradient = find_gradient(tensor)
    if gradient is None:
        gradient = tensor.grad = tensor.new_zeros(tensor.shape)
    return gradient


def is_own_gradient(gradient: Any, own: Any) -> bool:
    """Whether a backward pass is that of `tensor.backward(tensor.grad)`, which carries on where kernels stopped."""
    return own is not None and bool(gradient.equal(own))


@functools.cache
def _overwritten() -> Any:
    class Overwritten(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, tensor: Any, name: str) -> Any:
            ctx.mark_dirty(tensor)
            ctx.tensor, ctx.label, ctx.line = weakref.ref(tensor), name, user_line()
            return tensor

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
            tensor = ctx.tensor()
            if gradient.any() and not is_own_gradient(gradient, None if tensor is None else find_gradient(tensor)):
                raise _core.GradientError(
                    f"a kernel overwrote {ctx.label}, a tensor that PyTorch had computed, and PyTorch cannot "
                    f"differentiate that launch; make it in a pullback.torch.differentiable function.\n{ctx.line}"
                )
            return gradient, None

    return Overwritten


def note_write(name: str, tensor: Any) -> None:
    """Tells PyTorch of a kernel's write, so that it uses neither saved contents nor a history that no longer hold."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        base = base_of(tensor)
        if base.grad_fn is None:
            if base is not tensor and tensor.grad_fn is not None and tensor.grad_fn.name().startswith(_SPLITS):
                return
        elif not base.grad_fn.name().startswith(_overwritten().__name__):
            _overwritten().apply(base, name)
    torch.autograd.graph.increment_version(tensor)
