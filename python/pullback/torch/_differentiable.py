"""Functions that launch kernels, as parts of a PyTorch model.

The function runs once, on a tape. Launches that follow one another form a *segment*, which joins PyTorch's graph when
PyTorch first touches one of its tensors, or at the end. So PyTorch's own operators may come between launches, and a
simulation of thousands of steps is a single node. Each segment also leaves a *script*, from which it can be run again
for a transform or a second derivative.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pullback import _core, _native
from pullback.taichi._base import _external_arrays, _state, _torch_autograd, _torch_cuda
from pullback.taichi._base._external_arrays import Lender, Loan
from pullback.taichi._base._mode_lenders import ModeLender
from pullback.taichi._base._torch_autograd import base_of, memory_of
from pullback.taichi._values import _dtypes
from pullback.taichi.ad import _byte_count
from pullback.torch import _numbers, _recomputation, _results
from pullback.torch._nodes import NodeJoiner
from pullback.torch._replay._engine import Engine
from pullback.torch._replay._joiner import ReplayJoiner
from pullback.torch._replay._stages import Stage, State, new_state
from pullback.torch._replay._transforms import forget_ended_dual_level, with_plain_values
from pullback.torch._segments import Argument, Joiner, Segment, densify, tensors_in
from pullback.torch._untracked import Untracked

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# These look at no element and at no history, so they need not end a segment.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "layout")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "__len__")),
    *(Tensor.new_zeros, Tensor.new_empty, torch.zeros_like, torch.empty_like),
}
# Around our own use of tensors, which neither the mode nor a subclass should see.
_unwatched = torch._C.DisableTorchFunction


def _awaits_history(argument: Argument) -> bool:
    return argument.written and argument.loan.has_gradient


def _is_transformed() -> bool:
    """In a Function's forward, an open `dual_level` is that Function's to answer for."""
    if _torch_autograd.in_functorch() or _torch_autograd.is_tracing():
        return True
    return _torch_autograd.in_dual_level() and not _torch_autograd.in_function_forward()


class _Call(Lender, TorchFunctionMode):
    """One call of a differentiable function, while it runs."""

    def __init__(self, context: _state.Context, arguments: object, memory_limit: int | None) -> None:
        super().__init__(context.runtime)
        self._context, self._memory_limit = context, memory_limit
        self._leftovers = context.leftovers = context.leftovers or _core.Leftovers(context.runtime)
        context.replayer = context.replayer or _core.Replayer(context.runtime)
        self._engine = Engine(context.replayer, context)
        for tensor in tensors_in(arguments) if self._runtime.uses_cuda else ():
            self._note_device(tensor)
        # Whether gradients have been enabled at any time so far.
        self._records = torch.is_grad_enabled()
        # From then on, and under a transform, there are these two and a tape.
        self._joiner: Joiner | None = None
        self._recorder: _core.Recorder | None = None
        self._began_in_function = _torch_autograd.in_function_forward()
        # Whether the custom call that is running began with gradients disabled.
        self._call_is_cut = False

    @property
    def replays(self) -> bool:
        return isinstance(self._joiner, ReplayJoiner)

    @property
    def differentiates_copies(self) -> bool:
        return self.replays or not self.is_cut()

    def is_cut(self) -> bool:
        """Whether the tape must skip what is done now."""
        if not self._records:
            return False
        return self._call_is_cut if self._runtime.in_custom_call else not torch.is_grad_enabled()

    def _note_device(self, tensor: Tensor) -> None:
        if _torch_cuda.is_with_kernels(tensor, self._runtime):
            self.device = self._engine.device = tensor.device

    def _begin_recording(self) -> None:
        self._recorder = _core.Recorder(self._engine.replayer)
        if _is_transformed():
            self._begin_replays(new_state())
        else:
            self._joiner = NodeJoiner(self._engine, self._leftovers)

    def _begin_replays(self, state: State) -> None:
        assert self._recorder is not None
        context = self._context
        context.transformed = context.transformed or _core.Leftovers(context.runtime, spread=False)
        self._joiner = ReplayJoiner(self._engine, state, self._leftovers.inherit(), context.transformed)
        self._recorder.expect_variation()

    def _follow_transform(self) -> None:
        """Between two segments, for one that has begun inside the function. It holds for the rest of the call."""
        joiner, state = self._joiner, new_state()
        if joiner is None:
            self._begin_recording()
        elif isinstance(joiner, NodeJoiner):
            self._outside_transforms(lambda: joiner.rebuild(state))
            joiner.stop()
            self._begin_replays(state)

    def _outside_transforms(self, action: Callable[[], None]) -> None:
        def act(_: Tensor) -> None:
            with torch.inference_mode(False), torch.set_grad_enabled(self._records):
                action()

        with_plain_values(act, torch.empty(0))

    def _begin_segment(self) -> None:
        self._segment = Segment(self._runtime)
        self._memories: dict[int | None, list[Argument]] = {}
        self._programs: list[object] = []
        # The last tape is still open if it could not end, as when another is open inside it.
        if self._recorder is not None and not self._runtime.tracks:
            limit, joiner = self._memory_limit, self._joiner
            self._recorder.begin_segment(joiner.room_within(limit) if limit and joiner else None)

    def _end_segment(self) -> None:
        """Also begins the next."""
        try:
            self._close_segment()
        finally:
            self._begin_segment()

    def _close_segment(self) -> None:
        self._runtime.epoch += 1
        if self._joiner is None:
            with torch.no_grad():
                self._segment.copy_back({})
        elif not self.replays and _torch_autograd.in_functorch():
            self._outside_transforms(functools.partial(self._join_graph, self._joiner))
        elif self._records == torch.is_grad_enabled() and not (self._records and torch.is_inference_mode_enabled()):
            self._join_graph(self._joiner)
        else:
            with torch.inference_mode(False), torch.set_grad_enabled(self._records):
                self._join_graph(self._joiner)

    def _join_graph(self, joiner: Joiner) -> None:
        assert self._recorder is not None
        segment = self._segment
        with _torch_cuda.in_stream_order(self._runtime):
            tape, script = self._recorder.end_segment(joiner.shared_copies())
        # The tape's copies of the tensors are in order with the current stream alone.
        if segment.streams and segment.streams != {_torch_cuda.current_stream()}:
            self._runtime.wait()
        try:
            joiner.join(
                segment, tape, Stage(script, segment if tape.has_partners else None, self._memory_limit, self._engine)
            )
        finally:
            for argument in segment.arguments:
                argument.original = None

    def _follow_grad_mode(self) -> None:
        if not self._records and torch.is_grad_enabled() and not self._runtime.in_custom_call:
            with _unwatched():
                try:
                    self._close_segment()
                finally:
                    self._records = True
                    if self._joiner is None:
                        self._begin_recording()
                    self._begin_segment()
            _core.expect_grad_mode(torch.is_grad_enabled, True)

    def launching(self, arguments: Sequence[Any], reverse: bool) -> contextlib.AbstractContextManager[Any]:
        self._follow_grad_mode()
        if self._memory_limit and self._joiner:
            self._joiner.make_room(self._memory_limit)
        if self.replays and not reverse:
            return self._replayed()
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
    def _replayed(self) -> Iterator[None]:
        assert self._recorder is not None
        if _torch_autograd.in_function_forward() and not self._began_in_function:
            raise _core.Unsupported(
                "under a transform, a differentiable function cannot launch kernels inside a torch.autograd.Function; "
                "launch them directly, with ti.ad.grad_replaced for a gradient of your own.\n"
                f"{_torch_autograd.user_line()}"
            )
        with _unwatched():
            if self._runtime.in_custom_call or not self.is_cut():
                yield
            else:
                # As for PyTorch's own operators, it is no cut to forward mode.
                self._call_is_cut = True
                self._recorder.pass_tangents(True)
                self._runtime.begin_custom_call("torch.no_grad()", "", 0, None)
                self._recorder.pass_tangents(False)
                try:
                    yield
                finally:
                    self._runtime.end_custom_call(True)
        self.end_call()

    def end_call(self) -> None:
        if self._joiner is not None and self._joiner.has_written and not self._runtime.in_custom_call:
            with _unwatched():
                self._end_segment()

    def note_look(self, number: Any) -> None:
        if self._recorder is not None and self.replays:
            self._recorder.note_look(number)

    @contextlib.contextmanager
    def _untracked(self, arguments: Sequence[Any], reverse: bool) -> Iterator[None]:
        """Around a launch that is no part of the graph."""
        context, runtime = self._context, self._runtime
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
        args, named = _numbers.admit(self, self._runtime, func, types, (args, kwargs or {}))
        if self._memories and func not in _METADATA:
            with _unwatched():
                self._before_use((args, named))
        result = func(*args, **named)
        if isinstance(self._joiner, ReplayJoiner):
            with _unwatched():
                self._joiner.note_operator((args, named), result)
        if self._runtime.suspicion is not None:
            with _unwatched():
                _numbers.guard(self._runtime, (args, named), result)
        return result

    def _before_use(self, values: object) -> None:
        """Gives the tensors in `values` their history, if they are waiting for it."""
        if not (sharing := self._sharing(tensors_in(values))):
            return
        if self._runtime.in_custom_call:
            if self._joiner is not None and self._recorder is not None:
                self._joiner.expose(tensors_in(values))
                self._recorder.refuse_replay(
                    "PyTorch works on a kernel's tensor inside grad_replaced or no_grad.\n"
                    f"{_torch_autograd.user_line()}"
                )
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
        if not self.replays:
            _torch_autograd.refuse_transformed(label, tensor)
        if self._joiner is None:
            argument = self._segment.add(label, tensor, densify(label, tensor, self._runtime))
        else:
            argument = self._joiner.add(self._segment, label, tensor)
        self._memories.setdefault(memory_of(tensor), []).append(argument)
        self._note_device(tensor)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        core = self._segment.lend(name, scalar_type, loan, written)
        argument = self._segment.find(loan.tensor) if written and loan.exclusive else None
        if argument is not None and not argument.written:
            tensor, is_cut = argument.original, self.is_cut()
            assert tensor is not None
            if self._records and not is_cut and tensor.requires_grad and (base_of(tensor).is_leaf or tensor.is_leaf):
                raise RuntimeError(
                    f"a kernel would write {name}, a leaf tensor that requires grad, in place. Clone an input "
                    "first, and create an output without requires_grad: it gets its gradient by itself"
                )
            if self._joiner is not None:
                self._joiner.note_write(name, argument, is_cut)
            argument.written = True
        return core

    def _stream_finder(self) -> Callable[[], int | None]:
        return self._segment.streams.find

    def numbers_of(self, label: str, tensor: Tensor) -> Any:
        self._before_use(tensor)
        if isinstance(self._joiner, ReplayJoiner):
            return self._joiner.numbers_of(label, tensor)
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

    @contextlib.contextmanager
    def nested(self, memory_limit: int | None) -> Iterator[None]:
        """Around a call inside this one, which becomes a part of it."""
        outer = self._memory_limit
        is_apart = (memory_limit or self.replays or _is_transformed()) and not self._runtime.in_custom_call
        if not is_apart:
            yield
            return
        self._split(memory_limit or outer)
        try:
            yield
        finally:
            # It may have run under a vmap of its own, whose tensors are of no use after that.
            self._split(outer)

    def _split(self, memory_limit: int | None) -> None:
        with _unwatched():
            try:
                self._close_segment()
                if _is_transformed():
                    self._follow_transform()
            finally:
                self._memory_limit = memory_limit
                self._begin_segment()

    def run(self, function: Callable[[], _Result]) -> _Result:
        context = self._context
        outer, context.lender = context.lender, self
        self._runtime.wants_gradients = True
        # Launches that Python has seen before would not come here to ask.
        _core.expect_grad_mode(torch.is_grad_enabled, self._records)
        try:
            if self._records or _is_transformed():
                self._begin_recording()
            self._begin_segment()
            # On PyTorch's own thread for a GPU, a backward pass begun in here would wait for ever for our turn.
            with torch.autograd.set_multithreading_enabled(False), self:
                result: _Result = _results.result_of(self._runtime, function)
            with _unwatched():
                self._close_segment()
                if self._joiner is not None:
                    self._joiner.finish(self._leftovers)
            return result
        finally:
            context.lender = outer
            _core.expect_grad_mode(None, False)
            self._runtime.wants_gradients = False
            self._runtime.epoch += 1
            self._stop_recording()

    def _stop_recording(self) -> None:
        if self._joiner is None or self._recorder is None:
            return
        self._joiner.stop()
        try:
            if self._runtime.tracks:
                self._runtime.end_tape(False)
        finally:
            self._recorder.finish()
            self._runtime.close_region()


def _run(context: _state.Context, bound: functools.partial[Any], memory_limit: int | None) -> Any:
    forget_ended_dual_level()
    # Only by its gradient can it be seen that a result depends on a field.
    is_spread = context.leftovers is not None and context.leftovers.lack_gradients
    for storage in context.storages if is_spread else context.loaded or ():
        if storage._core is not None and context.leftovers is not None and context.leftovers.has(storage.core):
            storage.add_gradient()
    context.loaded.clear()
    call = _Call(context, (bound.args, bound.keywords), memory_limit)
    return _native.call_with_threads(torch.get_num_threads(), call.run, bound)


def _run_inside(outer: _Call, bound: functools.partial[Any], memory_limit: int | None) -> Any:
    with outer.nested(memory_limit):
        return bound()


def _call(
    function: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any], memory_limit: int | None
) -> _Result:
    context = _state.context()
    bound = functools.partial(function, *args, **kwargs)
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise _core.Unsupported("torch.jit.trace would take the results of kernels for constants; trace with make_fx")
    is_checkpointed = _recomputation.in_checkpoint(_call.__code__)
    with context.runtime:
        if isinstance(context.lender, ModeLender | Segment):
            raise _core.Unsupported("a differentiable function has a tape of its own, and cannot be called on another")
        is_nested = isinstance(context.lender, _Call)
        if isinstance(context.lender, _Call):
            run = functools.partial(_run_inside, context.lender, bound, memory_limit)
        else:
            run = functools.partial(_run, context, bound, memory_limit)
        result: _Result
        if is_checkpointed:
            result = _recomputation.run_repeatably(context, run, (args, kwargs))
        elif not is_nested and _torch_autograd.in_backward():
            result = _recomputation.run_without_draws(context, run)
        else:
            result = run()
        return result


@overload
def differentiable(
    function: Callable[_Parameters, _Result], *, memory_limit: float | None = None
) -> Callable[_Parameters, _Result]: ...


@overload
def differentiable(
    *, memory_limit: float | None = None
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]: ...


def differentiable(function: Any = ..., *, memory_limit: float | None = None) -> Any:
    """Makes a function that launches `pullback.taichi` kernels differentiable by PyTorch.

    Inside it, gradients flow through tensors that are passed to kernels, through fields, through `from_torch` and
    `to_torch`, and through PyTorch's own operators and modules. Nothing needs `needs_grad`, and no `.grad` of a field
    changes. No gradient reaches what a field holds on entry, so one call should span a whole simulation.

    memory_limit: the most bytes that the launches save for the backward pass. Beyond it they are run again.
    """
    limit = _byte_count(memory_limit)
    if function is ...:
        return functools.partial(differentiable, memory_limit=limit)
    if not callable(function):
        raise TypeError(f"differentiable takes a function but got {function!r}")

    @functools.wraps(function)
    def layer(*args: Any, **kwargs: Any) -> Any:
        call = _call
        if torch.compiler.is_compiling():
            call = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]
        return call(function, args, kwargs, limit)

    return layer
