"""Catches code that uses a segment's tensors unseen, and so without ending the segment.

A `torch.autograd.Function`, TorchScript, a C++ extension and another thread can all do that.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base._torch_autograd import base_of, memory_of, user_line
from pullback.torch._segments import changed_unseen

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def _lost(name: str, line: str) -> Exception:
    return _core.GradientError(
        f"a kernel wrote {name}, and it went straight into code that hides it until its gradient is lost, such as a "
        f"torch.autograd.Function, TorchScript or an extension; pass that a .clone().\n{line}"
    )


class _Pending(torch.autograd.Function):
    """The history of a tensor from a kernel's write to the end of the segment. Its second output has the old one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, name: str) -> tuple[Tensor, Tensor | None]:
        ctx.write = name, user_line()
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor, tensor.new_empty(()).expand(tensor.shape).detach() if ctx.needs_input_grad[0] else None

    @staticmethod
    def backward(ctx: Any, hidden: Tensor | None, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if hidden is not None and hidden.any():
            raise _lost(*ctx.write)
        return gradient, None, None


class _Restore(torch.autograd.Function):
    """Gives a tensor the history of another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, other: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


class Guards:
    """Those of one segment."""

    def __init__(self) -> None:
        # By memory: a label, a tensor there, and its version.
        self._versions: dict[int | None, tuple[str, Tensor, int]] = {}
        # By the id of each written base: itself, and what holds its old history.
        self._pending: dict[int, tuple[Tensor, Tensor | None]] = {}

    def watch(self, label: str, tensor: Tensor, memory: int | None) -> None:
        if memory is not None and not tensor.is_inference():
            self._versions[memory] = label, tensor, tensor._version

    def arm(self, name: str, tensor: Tensor) -> None:
        base = base_of(tensor)
        if id(base) not in self._pending and torch.is_grad_enabled():
            self._check(memory := memory_of(tensor))
            self._pending[id(base)] = _Pending.apply(base, _ANCHOR, name)
            self.watch(name, tensor, memory)

    def _check(self, memory: int | None) -> None:
        if memory in self._versions:
            label, tensor, version = self._versions.pop(memory)
            if tensor._version != version:
                raise changed_unseen(label)

    def _disarm(self, key: int) -> None:
        base, old = self._pending.pop(key)
        if old is not None:
            _Restore.apply(base, old)
            return
        # This node leads to no input, so a backward pass might skip it. But only a hidden reader keeps it alive.
        node: Any = weakref.ref(base.grad_fn)
        base.detach_()
        if node() is not None:
            raise _lost(*node().write)

    def drop(self, tensors: Iterable[Tensor]) -> None:
        """Inside a custom gradient PyTorch may do anything, since the partner answers for it."""
        for tensor in tensors:
            self._versions.pop(memory_of(tensor), None)
            if id(base_of(tensor)) in self._pending:
                with torch.enable_grad():
                    self._disarm(id(base_of(tensor)))

    def release(self) -> None:
        for memory in list(self._versions):
            self._check(memory)
        for key in list(self._pending):
            self._disarm(key)
