"""Functions that launch kernels, as parts of a PyTorch model.

The function runs once, on a tape. Launches that follow one another form a *segment*, which becomes one node of
PyTorch's graph when PyTorch first touches one of its tensors, or at the end. The node's inputs are the segment's
tensors, and those that it wrote take the node as their history. So PyTorch's own operators may come between launches,
and a simulation of thousands of steps is a single node. Gradients of fields pass from each node to the one before it,
in an order that an empty tensor enforces.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pullback import _core, _native
from pullback._warnings import warn
from pullback.taichi._base import _external_arrays, _state, _torch_cuda
from pullback.taichi._base._external_arrays import Lender, Loan, TapeLender
from pullback.taichi._values import _dtypes
from pullback.torch._segments import Argument, Chain, Node, Recording, Segment

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# These look at no element and at no history, so they need not end a segment.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "layout")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "__len__")),
    *(Tensor.new_zeros, Tensor.new_empty, torch.zeros_like, torch.empty_like),
}


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(member)


def _memory_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided and tensor.numel() else None


class _Call(Lender, TorchFunctionMode):
    """One call of a differentiable function, while it runs."""

    differentiates_copies = True

    def __init__(self, context: _state.Context, arguments: object) -> None:
        super().__init__(context.runtime)
        for tensor in _tensors_in(arguments) if self._runtime.uses_cuda else ():
            self._note_device(tensor)
        self._chain = Chain(context, context.leftovers)
        self._leftovers = _core.Leftovers()
        self._records = torch.is_grad_enabled()
        self._link = torch.empty(0)
        # Whether the PyTorch code that is running is our own.
        self._busy = False
        self._begin_segment()

    def _note_device(self, tensor: Tensor) -> None:
        if _torch_cuda.is_with_kernels(tensor, self._runtime):
            self.device = tensor.device

    def _begin_segment(self) -> None:
        self._segment = Segment(self._runtime)
        # These keep the originals alive.
        self._tensors: list[Tensor] = []
        self._memories: dict[int | None, list[Argument]] = {}
        self._programs: list[object] = []
        if self._records:
            self._runtime.begin_deferred_tape()

    def _end_segment(self) -> None:
        pairs = list(zip(self._segment.arguments, self._tensors, strict=True))
        results = {argument: argument.loan.tensor for argument, _ in pairs if argument.written}
        with _torch_cuda.in_stream_order(self._runtime):
            segment, tape = self._segment, self._runtime.defer_tape() if self._records else None
        # The tape's copies of the tensors are in order with the current stream alone.
        if segment.streams and segment.streams != {_torch_cuda.current_stream()}:
            self._runtime.wait()
        self._runtime.epoch += 1
        self._begin_segment()
        with torch.set_grad_enabled(self._records):
            if tape is not None:
                inputs = {each: tensor for each, tensor in pairs if each.loan.has_gradient and each.loan.core}
                recording = Recording(self._chain, tape, segment, list(inputs))
                self._link, *outputs = Node.apply(recording, self._link, *inputs.values())
                if self._link.requires_grad:
                    self._leftovers.add(tape)
                results.update(zip([each for each in inputs if each.written], outputs, strict=True))
            # Between tensors with the same memory this copies nothing but the history.
            for argument, tensor in pairs:
                if argument.written:
                    tensor.copy_(results[argument])

    def _sharing(self, tensors: Iterator[Tensor]) -> list[Argument]:
        memories = {_memory_of(tensor) for tensor in tensors} - {None}
        return [argument for memory in memories for argument in self._memories.get(memory, ())]

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._memories and not self._busy and func not in _METADATA:
            sharing = self._sharing(_tensors_in((args, kwargs)))
            if sharing and not self._runtime.in_custom_call:
                # Only a Function's forward turns both modes off, and it has taken the tensor's old history by then.
                in_function = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
                if in_function and self._records and not torch.is_inference_mode_enabled():
                    self._refuse_function(sharing)
                self._end_segment()
        return func(*args, **(kwargs or {}))

    @staticmethod
    def _refuse_function(sharing: list[Argument]) -> None:
        if any(argument.written and argument.loan.has_gradient for argument in sharing):
            raise _core.GradientError(
                "a tensor went straight from a kernel into a torch.autograd.Function, which hides it until its "
                "gradient is lost; pass the Function tensor.clone()"
            )

    def _merge_twins(self, arguments: Sequence[Any]) -> list[Any]:
        """Equal views of one tensor are one argument."""
        firsts: dict[object, Tensor] = {}

        def first_like(it: Any) -> Any:
            if not isinstance(it, Tensor) or it._base is None:
                return it
            key = (id(it._base), it.storage_offset(), it.shape, it.stride(), it.dtype, it.requires_grad)
            return firsts.setdefault(key, it)

        self._busy = True
        try:
            return [first_like(each) for each in arguments]
        finally:
            self._busy = False

    def admit(self, labels: Sequence[str], arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) > 1 and any(isinstance(it, Tensor) and not self._segment.find(it) for it in arguments):
            arguments = self._merge_twins(arguments)
        new = {
            id(each): (label, each)
            for label, each in zip(labels, arguments, strict=True)
            if isinstance(each, Tensor) and not self._segment.find(each)
        }
        if new:
            self._busy = True
            try:
                # Two views of one tensor are two fields, so only PyTorch can carry a gradient between them.
                if sharing := self._sharing(tensor for _, tensor in new.values()):
                    if not self._runtime.in_custom_call:
                        self._end_segment()
                    elif any(argument.written for argument in sharing):
                        raise _core.Unsupported("a custom gradient cannot take two views of a tensor that it writes")
                for label, each in zip(labels, arguments, strict=True):
                    if isinstance(each, Tensor) and not self._segment.find(each):
                        self._memories.setdefault(_memory_of(each), []).append(self._segment.add(label, each))
                        self._tensors.append(each)
                        self._note_device(each)
            finally:
                self._busy = False
        return self._segment.admit(labels, arguments)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        argument = self._segment.find(loan.tensor) if written and loan.exclusive else None
        if argument is not None and not argument.written:
            self._busy = True
            try:
                tensor = argument.original()
                assert tensor is not None
                base = tensor if tensor._base is None else tensor._base
                if self._records and base.is_leaf and base.requires_grad:
                    raise RuntimeError(
                        f"a kernel would write {name}, a leaf tensor that requires grad, in place. Clone an input "
                        "first, and create an output without requires_grad: it gets its gradient by itself"
                    )
            finally:
                self._busy = False
            argument.written = True
        return self._segment.lend(name, scalar_type, loan, written)

    def _stream_finder(self) -> Callable[[], int | None]:
        return self._segment.find_stream

    def numbers_of(self, label: str, tensor: Tensor) -> Any:
        # This ends its segment, if it has one, and so gives it its history.
        numbers = super().numbers_of(label, tensor)
        if self._records and tensor.requires_grad and not self._runtime.in_custom_call:
            raise _core.GradientError(_external_arrays.describe_lost_gradient(label))
        return numbers

    def retain(self, program: _core.Program, arguments: Sequence[Any]) -> bool:
        if any(hasattr(type(each), "__dlpack__") and not isinstance(each, Tensor) for each in arguments):
            return False
        self._programs.append((program, arguments))
        return True

    def keep(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        (loan,) = self.admit(["an argument of a custom gradient"], [argument])
        self.lend("a tensor", _dtypes.BY_NUMPY[loan.values.dtype]._core, loan, written=False)
        return loan.tensor

    def run(self, function: Callable[[], _Result]) -> _Result:
        context = self._chain.context
        outer, context.lender = context.lender, self
        self._runtime.wants_gradients = True
        if context.leftovers is not None:
            context.leftovers.freeze()
        context.leftovers = None
        try:
            # On PyTorch's own thread for a GPU, a backward pass begun in here would wait for ever for our turn.
            with torch.autograd.set_multithreading_enabled(False), self:
                result = function()
            self._end_segment()
            self._leftovers.watch()
            context.leftovers = self._leftovers
            return result
        finally:
            context.lender = outer
            self._runtime.wants_gradients = False
            self._runtime.epoch += 1
            if self._records:
                self._runtime.end_tape(False)


def _call(function: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
    context = _state.context()
    bound = functools.partial(function, *args, **kwargs)
    if torch.autograd.forward_ad._current_level >= 0 and not torch.is_grad_enabled():
        raise _core.Unsupported("a differentiable function has no forward mode; use ti.ad.FwdMode on fields")
    with context.runtime:
        if isinstance(context.lender, _Call):
            if context.lender._records and not torch.is_grad_enabled() and not context.runtime.in_custom_call:
                warn(
                    "torch.no_grad() inside a differentiable function does not stop the gradients of kernels; "
                    "detach the result, or mark the call with ti.ad.no_grad"
                )
            return bound()
        if isinstance(context.lender, TapeLender | Segment):
            raise _core.Unsupported("a differentiable function has a tape of its own, and cannot be called on another")
        result: _Result = _native.call_with_threads(torch.get_num_threads(), _Call(context, (args, kwargs)).run, bound)
        return result


def differentiable(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes a function that launches `pullback.taichi` kernels differentiable by PyTorch.

    Inside it, gradients flow through tensors that are passed to kernels, through fields, through `from_torch` and
    `to_torch`, and through PyTorch's own operators and modules. Nothing needs `needs_grad`, and no `.grad` of a field
    changes. What a field holds on entry is a constant, so one call should span a whole simulation.
    """
    if not callable(function):
        raise TypeError(f"differentiable takes a function but got {function!r}")

    @functools.wraps(function)
    def layer(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        call = _call
        if torch.compiler.is_compiling():
            call = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]
        return call(function, args, kwargs)

    return layer
