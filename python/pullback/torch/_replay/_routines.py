"""A routine is a pure function of tensors whose derivatives are routines too, which is all that the transforms need."""

from __future__ import annotations

import abc
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback import _core
from pullback._core import Derivative
from pullback.taichi._base._torch_autograd import is_tracing
from pullback.torch._replay._transforms import in_batched_backward

# None stands for zeros, or for what is not wanted.
Tensors = Sequence[Tensor | None]


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_constant: bool = False

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


def form_of(tensor: Tensor) -> Form:
    return Form(tuple(tensor.shape), tensor.dtype, tensor.device)


class Routine(abc.ABC):
    """Besides its inputs it may be given a `setting`, a tensor that has no derivative."""

    outputs: Sequence[Form | None]

    @abc.abstractmethod
    def compute(self, setting: Tensor | None, inputs: Tensors) -> Tensors:
        """On plain tensors."""

    def derive(self, derivative: Derivative, outputs: Sequence[Form | None]) -> Routine:
        """It takes the inputs and then the seeds. A routine whose outputs are constants needs none."""
        raise NotImplementedError

    def __call__(self, setting: Tensor | None, *inputs: Tensor | None) -> Tensors:
        if in_batched_backward() and any(map(_is_in_old_batch, inputs)):
            return _call_for_each(self, setting, inputs)
        outputs: Tensors = _Apply.apply(self, setting, *inputs)
        return outputs

    def spread(self, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """From only those that are wanted."""
        remaining = iter(outputs)
        return [form and next(remaining) for form in self.outputs]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(routine: Routine, setting: Tensor | None, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_trace(routine, setting, inputs) if is_tracing() else routine.compute(setting, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.routine, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        pairs = zip(ctx.routine.outputs, output, strict=True)
        ctx.mark_non_differentiable(*(tensor for form, tensor in pairs if form and form.is_constant))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        setting, *inputs = ctx.saved_tensors
        if all(each is None for each in gradients):
            return (None,) * (2 + len(inputs))
        forms = [
            form_of(each) if wanted else None for each, wanted in zip(inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *ctx.routine.derive(Derivative.reverse, forms)(setting, *inputs, *gradients)

    @staticmethod
    def jvp(ctx: Any, _routine: None, _setting: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # An operator in here would drop the tangents of an outer `jvp`, which another Function does not.
        forms = [None if form is None or form.is_constant else form for form in ctx.routine.outputs]
        if not any(forms):
            return (None,) * len(forms)
        return tuple(ctx.routine.derive(Derivative.forward, forms)(*ctx.saved_tensors, *tangents))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], routine: Routine, *tensors: Any) -> tuple[Any, Any]:
        size = info.batch_size
        columns = [
            [it] * size if axis is None else it.unbind(axis) for it, axis in zip(tensors, in_dims[1:], strict=True)
        ]
        results = [routine(*row) for row in zip(*columns, strict=True)]

        def stack(k: int, form: Form) -> Tensor:
            rows: list[Any] = [each[k] for each in results]
            return torch.stack(rows) if rows else form._replace(shape=(0, *form.shape)).empty()

        outputs = tuple(form and stack(k, form) for k, form in enumerate(routine.outputs))
        return outputs, tuple(form and 0 for form in routine.outputs)


_LIBRARY: Any = torch.library.Library("pullback", "FRAGMENT")  # type: ignore[no-untyped-call]
# An operator can take a number but no object.
_by_number: dict[int, Any] = {}
_numbers = itertools.count()


def _find(number: int) -> Routine:
    if number not in _by_number:
        raise _core.Unsupported("a traced graph with kernels works only while the original lives, and in its process")
    routine: Routine = _by_number[number]
    return routine


def _trace(routine: Routine, setting: Tensor | None, inputs: Tensors) -> Tensors:
    """The graph keeps the token, and that keeps the routine."""
    number, memory = next(_numbers), np.zeros(2, np.uint8)
    _by_number[number] = routine
    weakref.finalize(memory, _by_number.pop, number)
    with torch._C._AutoDispatchBelowAutograd():
        return routine.spread(torch.ops.pullback.kernels(number, torch.from_numpy(memory), [setting, *inputs]))


def _compute(number: int, token: Tensor, tensors: Tensors) -> list[Tensor]:
    return [each for each in _find(number).compute(tensors[0], tensors[1:]) if each is not None]


def _differentiate(number: int, token: Tensor, tensors: Tensors) -> list[Tensor]:
    return [each for each in _find(number)(*tensors) if each is not None]


def _allocate(number: int, token: Tensor, tensors: Tensors) -> list[Tensor]:
    return [form.empty() for form in _find(number).outputs if form]


_LIBRARY.define("kernels(int routine, Tensor token, Tensor?[] tensors) -> Tensor[]")
_LIBRARY.impl("kernels", _compute, "CompositeExplicitAutograd")
_LIBRARY.impl("kernels", _differentiate, "Autograd")
_LIBRARY.impl("kernels", _differentiate, "FuncTorchDynamicLayerFrontMode")
torch.library.register_fake("pullback::kernels", _allocate, lib=_LIBRARY)


def _is_in_old_batch(tensor: Tensor | None) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def _pack(tensors: Tensors) -> Tensor:
    return torch.cat([each.reshape(-1).to("cpu", torch.float64) for each in tensors if each is not None])


def _unpack(packed: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    parts = torch.split(packed, [math.prod(form.shape) for form in forms])
    return [part.reshape(form.shape).to(form.device, form.dtype) for part, form in zip(parts, forms, strict=True)]


def _call_for_each(routine: Routine, setting: Tensor | None, inputs: Tensors) -> Tensors:
    """The older vmap loops over an operator that it does not know, if that has no list of tensors."""
    batched = {k: each for k, each in enumerate(inputs) if each is not None and _is_in_old_batch(each)}
    forms = [form_of(each) for each in batched.values()]

    def call(packed: Tensor) -> Tensor:
        rows = dict(zip(batched, _unpack(packed, forms), strict=True))
        return _pack(routine(setting, *(rows.get(k, each) for k, each in enumerate(inputs))))

    _by_number[number := next(_numbers)] = call
    try:
        packed = torch.ops.pullback.kernels_for_each(number, _pack(list(batched.values())))
    finally:
        del _by_number[number]
    return routine.spread(_unpack(packed, [form for form in routine.outputs if form]))


_LIBRARY.define("kernels_for_each(int call, Tensor packed) -> Tensor")
_LIBRARY.impl("kernels_for_each", lambda number, packed: _by_number[number](packed), "CompositeImplicitAutograd")
