"""Which of PyTorch's transforms are at work, and what they have wrapped."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pullback import _core
from pullback.taichi._base._torch_autograd import callers, in_dual_level, in_functorch, is_tracing, unwrap

_TRANSFORMS = ("torch._functorch.apis", "torch._functorch.eager_transforms", "torch._functorch.vmap")
_TRACER = "torch.fx.experimental.proxy_tensor"
_KEY = ".pullback"


def in_transform() -> bool:
    return in_functorch() or in_dual_level() or is_tracing()


def in_batched_backward() -> bool:
    """`is_grads_batched` and `vectorize=True` use an older vmap than that of `torch.func`."""
    return torch._C._dispatch_tls_is_dispatch_key_included("VmapMode")


def is_batched(tensor: Tensor) -> bool:
    return bool(unwrap(tensor).ndim != tensor.ndim)


class _First(torch.autograd.Function):
    @staticmethod
    def forward(action: Callable[[Tensor], None], tensor: Tensor) -> None:
        action(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: None) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], action: Callable[[Tensor], None], tensor: Tensor) -> Any:
        if info.batch_size == 0:
            raise _core.Unsupported("a differentiable function cannot be mapped over an empty batch")
        return _First.apply(action, tensor.select(in_dims[1], 0)), None


def with_plain_values(action: Callable[[Tensor], None], tensor: Tensor) -> None:
    """Calls it outside all the transforms of `torch.func`. For a batch it is given the first element."""
    _First.apply(action, tensor.detach())


class Scope(dict[object, Any]):
    """A place for what must live exactly as long as a running transform."""

    def at_end(self, action: Callable[[], None]) -> None:
        weakref.finalize(self, action)


def _scope_in(frame: FrameType) -> Scope:
    scope: Scope = frame.f_locals.setdefault(_KEY, Scope())
    return scope


def _frames_in(*modules: str) -> Iterator[FrameType]:
    return (frame for frame in callers() if frame.f_globals.get("__name__") in modules)


def innermost_vmap() -> weakref.ref[Scope] | None:
    frame = next(_frames_in(_TRANSFORMS[-1]), None)
    return frame and weakref.ref(_scope_in(frame))


class _DualLevel:
    """No frame spans a `dual_level`, but its tangents end with it."""

    probe: Tensor | None = None
    scope = Scope()


def forget_ended_dual_level() -> None:
    probe = _DualLevel.probe
    if probe is not None and (in_functorch() or not in_dual_level() or forward_ad.unpack_dual(probe).tangent is None):  # type: ignore[no-untyped-call]
        _DualLevel.probe, _DualLevel.scope = None, Scope()


def outermost_scope() -> Scope:
    frames = list(_frames_in(*_TRANSFORMS, _TRACER))
    if frames:
        return _scope_in(frames[-1])
    if not in_dual_level():
        return Scope()
    if _DualLevel.probe is None:
        with torch.inference_mode(False):
            zero = torch.zeros((), device="cpu")
            _DualLevel.probe = forward_ad.make_dual(zero, zero.clone())  # type: ignore[no-untyped-call]
    return _DualLevel.scope
