"""Functions that launch kernels, as parts of a PyTorch model.

The function runs once, on a tape. Launches that follow one another form a *segment*, which becomes one node of
PyTorch's graph when PyTorch first touches one of its tensors, or at the end. The node's inputs are the segment's
tensors, and those that it wrote take the node as their history. So PyTorch's own operators may come between launches,
and a simulation of thousands of steps is a single node. Gradients of fields pass from each node to the one before it,
in an order that an empty tensor enforces.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pullback import _core, _native
from pullback.taichi._base import _external_arrays, _state, _torch_autograd, _torch_cuda
from pullback.taichi._base._external_arrays import Lender, Loan
from pullback.taichi._base._mode_lenders import ModeLender
from pullback.taichi._base._torch_autograd import base_of, memory_of
from pullback.taichi._values import _dtypes
from pullback.torch import _numbers, _recomputation, _results
from pullback.torch._guards import Guards
from pullback.torch._segments import Argument, Chain, Node, Recording, Segment, tensors_in
from pullback.torch._untracked import Untracked

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# These look at no element and at no history, so they need not end a segment.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "layout")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "__len__")),
    *(Tensor.new_zeros, Tensor.new_empty, torch.zeros_like, torch.empty_like),
}
_NO_LINK = torch.empty(0, device="cpu")
# Around our own use of tensors, which neither the mode nor a subclass should see.
_unwatched = torch._C.DisableTorchFunction


def _awaits_history(argument: Argument) -> bool:
    return argument.written and argument.loan.has_gradient


class _Call(Lender, TorchFunctionMode):
    """One call of a differentiable function, while it runs."""

    def __init__(self, context: _state.Context, arguments: object) -> None:
        super().__init__(context.runtime)
        for tensor in tensors_in(arguments) if self._runtime.uses_cuda else ():
            self._note_device(tensor)
        self._chain = Chain(context)
        self._leftovers = context.leftovers = context.leftovers or _core.Leftovers(context.runtime)
        # From the first time that gradients are enabled, there is a tape.
        self._records = torch.is_grad_enabled()
        self._link = _NO_LINK
        self._tapes: list[_core.DeferredTape] = []
        # Whether the custom call that is running began with gradients disabled.
        self._call_is_cut = False
        self._begin_segment()

    @property
    def differentiates_copies(self) -> bool:
        return not self.is_cut()

    def is_cut(self) -> bool:
        """Whether the tape must skip what is done now."""
        if not self._records:
            return False
        return self._call_is_cut if self._runtime.in_custom_call else not torch.is_grad_enabled()

    def _note_device(self, tensor: Tensor) -> None:
        if _torch_cuda.is_with_kernels(tensor, self._runtime):
            self.device = tensor.device

    def _begin_segment(self) -> None:
        self._segment = Segment(self._runtime)
        # These keep the originals alive.
        self._tensors: list[Tensor] = []
        self._memories: dict[int | None, list[Argument]] = {}
        self._programs: list[object] = []
        self._guards = Guards()
        if self._records:
            self._inherited = None if self._link.requires_grad else self._leftovers.inherit()
            self._runtime.begin_deferred_tape()

    def _end_segment(self) -> None:
        """Also begins the next."""
        try:
            self._close_segment()
        finally:
            self._begin_segment()

    def _close_segment(self) -> None:
        self._runtime.epoch += 1
        if not self._records:
            with torch.no_grad():
                self._copy_back({})
        elif torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            self._join_graph()
        else:
            with torch.inference_mode(False), torch.enable_grad():
                self._join_graph()

    def _join_graph(self) -> None:
        with _torch_cuda.in_stream_order(self._runtime):
            segment, tape = self._segment, self._runtime.defer_tape()
        # The tape's copies of the tensors are in order with the current stream alone.
        if segment.streams and segment.streams != {_torch_cuda.current_stream()}:
            self._runtime.wait()
        self._guards.release()
        pairs = zip(segment.arguments, self._tensors, strict=True)
        inputs = {each: tensor for each, tensor in pairs if each.loan.has_gradient and each.loan.core}
        outputs = self._add_node(Recording(self._chain, tape, segment, list(inputs), self._inherited), inputs)
        self._copy_back(dict(zip([each for each in inputs if each.written], outputs, strict=True)))

    def _copy_back(self, results: dict[Argument, Tensor]) -> None:
        """Between tensors with the same memory this copies nothing but the history."""
        for argument, tensor in zip(self._segment.arguments, self._tensors, strict=True):
            if argument.written and (result := results.get(argument, argument.loan.tensor)) is not tensor:
                Tensor.copy_(tensor, result)

    def _add_node(self, recording: Recording, inputs: dict[Argument, Tensor]) -> Sequence[Tensor]:
        """Gives the written tensors."""
        if not recording.tape.shares_gradients:
            return list(Node.apply(recording, _NO_LINK, *inputs.values())[1:]) if inputs else []
        if recording.inherited is not None and self._leftovers.were_read:
            # So that a backward pass comes here to look, even if no tensor leads it to.
            self._link = torch.empty(0, requires_grad=True)
        self._link, *outputs = Node.apply(recording, self._link, *inputs.values())
        if self._link.requires_grad:
            self._tapes.append(recording.tape)
        return list(outputs)

    def _follow_grad_mode(self) -> None:
        if not self._records and torch.is_grad_enabled() and not self._runtime.in_custom_call:
            with _unwatched():
                self._close_segment()
                self._records = True
                self._begin_segment()
            _core.expect_grad_mode(torch.is_grad_enabled, True)

    def launching(self, arguments: Sequence[Any], reverse: bool) -> contextlib.AbstractContextManager[Any]:
        self._follow_grad_mode()
        is_untracked = self.is_cut() or (reverse and any(each.requires_grad for each in tensors_in(arguments)))
        return self._untracked(arguments, reverse) if is_untracked else _unwatched()

    def prepare_to_nest(self) -> None:
        if self.is_cut():
            raise _core.Unsupported(
                "in a differentiable function, a tape or forward mode cannot begin under torch.no_grad(); to make its "
                "results constants, use ti.ad.no_grad"
            )
        # A segment cannot end inside it.
        if self._memories and not self._runtime.in_custom_call:
            with _unwatched():
                self._end_segment()

    @contextlib.contextmanager
    def _untracked(self, arguments: Sequence[Any], reverse: bool) -> Iterator[None]:
        """Around a launch that is no part of the graph."""
        context, runtime = self._chain.context, self._runtime
        with _unwatched():
            self._before_use(arguments)
            if reverse and torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(arguments)):
                raise _core.Unsupported(
                    "kernel.grad() cannot leave a differentiable gradient in a tensor; copy that into a field, use "
                    "torch.autograd.grad, or call it under torch.no_grad()"
                )
            if _torch_autograd.in_function_forward() and _recomputation.in_checkpoint(_call.__code__):
                raise _core.GradientError(
                    "activation checkpointing would repeat this launch outside the differentiable function, where it "
                    "has no gradient; make the checkpointed function differentiable too"
                )
            for tensor in tensors_in(arguments) if runtime.uses_cuda else ():
                self._note_device(tensor)
            context.lender = lender = Untracked(runtime)
            try:
                with lender.launching(arguments, reverse):
                    yield
            finally:
                context.lender = self

    def partner_for(self, partner: Callable[[], None] | None) -> Callable[[], None] | None:
        if not self._runtime.in_custom_call:
            self._follow_grad_mode()
            self._call_is_cut = self.is_cut()
            # A segment cannot end inside the call.
            if self._call_is_cut and self._memories:
                with _unwatched():
                    self._end_segment()
        return None if self._call_is_cut else partner

    def _sharing(self, tensors: Iterator[Tensor]) -> list[Argument]:
        memories = {memory_of(tensor) for tensor in tensors} - {None}
        return [argument for memory in memories for argument in self._memories.get(memory, ())]

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, named = _numbers.admit(self._runtime, func, types, (args, kwargs or {}))
        if self._memories and func not in _METADATA:
            with _unwatched():
                self._before_use((args, named))
        result = func(*args, **named)
        if self._runtime.suspicion is not None:
            with _unwatched():
                _numbers.guard(self._runtime, (args, named), result)
        return result

    def _before_use(self, values: object) -> None:
        """Gives the tensors in `values` their history, if they are waiting for it."""
        if not (sharing := self._sharing(tensors_in(values))):
            return
        if self._runtime.in_custom_call:
            self._guards.drop(tensors_in(values))
            return
        # A Function has taken the history of its inputs before its forward runs.
        if self._records and _torch_autograd.in_function_forward() and any(map(_awaits_history, sharing)):
            raise _core.GradientError(
                "a tensor went straight from a kernel into a torch.autograd.Function, which hides it until its "
                "gradient is lost; pass the Function tensor.clone()"
            )
        self._end_segment()

    def _merge_twins(self, arguments: Sequence[Any]) -> list[Any]:
        """Equal views of one tensor are one argument."""
        firsts: dict[object, Tensor] = {}

        def first_like(it: Any) -> Any:
            if not isinstance(it, Tensor) or it._base is None:
                return it
            key = (id(it._base), it.storage_offset(), it.shape, it.stride(), it.dtype, it.requires_grad)
            return firsts.setdefault(key, it)

        return [first_like(each) for each in arguments]

    def admit(self, labels: Sequence[str], arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) > 1 and any(isinstance(it, Tensor) and not self._segment.find(it) for it in arguments):
            arguments = self._merge_twins(arguments)
        new = [each for each in arguments if isinstance(each, Tensor) and not self._segment.find(each)]
        if new:
            # Two views of one tensor are two fields, so only PyTorch can carry a gradient between them.
            if self._memories and (sharing := self._sharing(iter(new))):
                if not self._runtime.in_custom_call:
                    self._end_segment()
                elif any(argument.written for argument in sharing):
                    raise _core.Unsupported("a custom gradient cannot take two views of a tensor that it writes")
            for label, each in zip(labels, arguments, strict=True):
                if isinstance(each, Tensor) and not self._segment.find(each):
                    self._add(label, each)
        return self._segment.admit(labels, arguments)

    def _add(self, label: str, tensor: Tensor) -> None:
        argument, memory = self._segment.add(label, tensor), memory_of(tensor)
        self._memories.setdefault(memory, []).append(argument)
        self._tensors.append(tensor)
        self._note_device(tensor)
        if self._records:
            self._guards.watch(label, tensor, memory)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        argument = self._segment.find(loan.tensor) if written and loan.exclusive else None
        if argument is not None and not argument.written:
            tensor = argument.original()
            assert tensor is not None
            if self._records and tensor.requires_grad and (base_of(tensor).is_leaf or tensor.is_leaf):
                raise RuntimeError(
                    f"a kernel would write {name}, a leaf tensor that requires grad, in place. Clone an input "
                    "first, and create an output without requires_grad: it gets its gradient by itself"
                )
            if self._records and loan.has_gradient:
                self._guards.arm(name, tensor)
            argument.written = True
        return self._segment.lend(name, scalar_type, loan, written)

    def _stream_finder(self) -> Callable[[], int | None]:
        return self._segment.find_stream

    def numbers_of(self, label: str, tensor: Tensor) -> Any:
        self._before_use(tensor)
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
        if not isinstance(argument, Tensor) or self._call_is_cut:
            return argument
        with _unwatched():
            (loan,) = self.admit(["an argument of a custom gradient"], [argument])
            self.lend("a tensor", _dtypes.BY_NUMPY[loan.values.dtype]._core, loan, written=False)
        return loan.tensor

    def _leave_state(self) -> None:
        origin = self._chain.origin = _core.Origin(
            "which an earlier call computed. No gradient can flow back into that call; reset the field, pass the state "
            "as a tensor, put all the calls inside one differentiable function, or make the earlier one under "
            f"torch.no_grad().\n{_torch_autograd.user_line()}"
        )
        for tape in self._tapes:
            self._leftovers.add_tape(tape, origin)

    def run(self, function: Callable[[], _Result]) -> _Result:
        context = self._chain.context
        outer, context.lender = context.lender, self
        self._runtime.wants_gradients = True
        # Launches that Python has seen before would not come here to ask.
        _core.expect_grad_mode(torch.is_grad_enabled, self._records)
        is_open = True
        try:
            # On PyTorch's own thread for a GPU, a backward pass begun in here would wait for ever for our turn.
            with torch.autograd.set_multithreading_enabled(False), self:
                result: _Result = _results.result_of(self._runtime, function)
            is_open = False
            with _unwatched():
                self._close_segment()
            if self._tapes and not _torch_autograd.in_backward():
                self._leave_state()
            return result
        finally:
            context.lender = outer
            self._chain.is_running = False
            _core.expect_grad_mode(None, False)
            self._runtime.wants_gradients = False
            self._runtime.epoch += 1
            if self._records and is_open:
                self._runtime.end_tape(False)
            self._runtime.close_region()


def _run(context: _state.Context, bound: functools.partial[Any]) -> Any:
    # Only by its gradient can it be seen that a result depends on a field.
    is_spread = context.leftovers is not None and context.leftovers.lack_gradients
    for storage in context.storages if is_spread else context.loaded or ():
        if storage._core is not None and context.leftovers is not None and context.leftovers.has(storage.core):
            storage.add_gradient()
    context.loaded.clear()
    call = _Call(context, (bound.args, bound.keywords))
    return _native.call_with_threads(torch.get_num_threads(), call.run, bound)


def _call(function: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
    context = _state.context()
    bound = functools.partial(function, *args, **kwargs)
    is_checkpointed = _recomputation.in_checkpoint(_call.__code__)
    with context.runtime:
        if isinstance(context.lender, ModeLender | Segment):
            raise _core.Unsupported("a differentiable function has a tape of its own, and cannot be called on another")
        is_nested = isinstance(context.lender, _Call)
        run = bound if is_nested else functools.partial(_run, context, bound)
        result: _Result
        if is_checkpointed:
            result = _recomputation.run_repeatably(context, run, (args, kwargs))
        elif not is_nested and _torch_autograd.in_backward():
            result = _recomputation.run_without_draws(context, run)
        else:
            result = run()
        return result


def differentiable(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes a function that launches `pullback.taichi` kernels differentiable by PyTorch.

    Inside it, gradients flow through tensors that are passed to kernels, through fields, through `from_torch` and
    `to_torch`, and through PyTorch's own operators and modules. Nothing needs `needs_grad`, and no `.grad` of a field
    changes. No gradient reaches what a field holds on entry, so one call should span a whole simulation.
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
