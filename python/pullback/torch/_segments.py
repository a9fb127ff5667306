"""A segment, which is launches that follow one another, as one node of PyTorch's graph."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from pullback import _core, _native
from pullback.taichi._base import _external_arrays, _state, _torch_autograd, _torch_cuda
from pullback.taichi._base._external_arrays import Lender, Loan


@dataclasses.dataclass(eq=False)
class Argument:
    """A tensor that a segment's kernels were given."""

    # Weak, since the tensor's history may come to own the segment.
    original: weakref.ref[Tensor]
    # Its `tensor` has no history. It is the original's memory if kernels can use that, and otherwise a copy.
    loan: Loan
    # Whether it is no view, and kernels use it in place.
    is_whole: bool
    written: bool = False


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(member)


def densify(label: str, tensor: Tensor, runtime: _core.Runtime) -> Tensor:
    """Its values as kernels can use them: the same memory if possible, and otherwise a copy."""
    _torch_autograd.refuse_dual(label, tensor)
    narrow = tensor.is_floating_point() and tensor.dtype is not torch.float64
    device = tensor.device if _torch_cuda.is_with_kernels(tensor, runtime) else "cpu"
    dense: Tensor = _torch_autograd.values_of(label, tensor).to(device, torch.float32 if narrow else tensor.dtype)
    _external_arrays.check_tensor(label, dense, runtime)
    return dense.resolve_neg().contiguous()


class Segment(Lender):
    """As a lender, it serves the custom gradients of its backward pass."""

    def __init__(self, runtime: _core.Runtime) -> None:
        super().__init__(runtime)
        # By the id of the original, and of the loan's tensor.
        self._by_id: dict[int, Argument] = {}
        self.arguments: list[Argument] = []
        # One of its tensors that kernels use on the GPU, and the streams that they followed.
        self.cuda_tensor: Tensor | None = None
        self.streams: set[int | None] = set()

    def find(self, tensor: Tensor) -> Argument | None:
        found = self._by_id.get(id(tensor))
        return found if found and (found.original() is tensor or found.loan.tensor is tensor) else None

    def add(self, label: str, tensor: Tensor) -> Argument:
        dense = densify(label, tensor, self._runtime)
        on_gpu = dense.is_cuda
        values = _torch_cuda.view(label, dense) if on_gpu else dense.numpy()
        loan = Loan(values, dense, dense.is_floating_point(), exclusive=True)
        argument = Argument(weakref.ref(tensor), loan, tensor._base is None and dense.data_ptr() == tensor.data_ptr())
        if on_gpu:
            self.cuda_tensor = dense
        self._by_id[id(tensor)] = self._by_id[id(dense)] = argument
        self.arguments.append(argument)
        return argument

    def _admit_tensor(self, label: str, tensor: Tensor) -> Loan:
        found = self.find(tensor)
        return found.loan if found else super()._admit_tensor(label, tensor)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        if not loan.exclusive:
            return super().lend(name, scalar_type, loan, written)
        if loan.core is None:
            loan.core = loan.borrow(name, scalar_type, self._runtime)
            if loan.has_gradient:
                loan.lend_zero_gradient()
        return loan.core

    def find_stream(self) -> int | None:
        stream = _torch_cuda.current_stream()
        self.streams.add(stream)
        return stream


@dataclasses.dataclass
class Chain:
    """What the nodes of one call share."""

    context: _state.Context
    is_running: bool = True
    # Of what the call left in fields.
    origin: _core.Origin | None = None
    # While a backward pass is among them.
    adjoints: _core.Adjoints | None = None


@dataclasses.dataclass
class Recording:
    chain: Chain
    tape: _core.DeferredTape
    segment: Segment
    inputs: list[Argument]
    # What it found in fields, if no node comes before it.
    inherited: _core.Inheritance | None

    def reverse(self, is_last: bool, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        """From the gradients of the written tensors to those of all."""
        seeds = iter(gradients)
        results = []
        chain, context = self.chain, self.chain.context
        with context.runtime as runtime, _torch_cuda.in_stream_order(runtime):
            for argument in self.inputs:
                loan, seed = argument.loan, next(seeds) if argument.written else None
                results.append(loan.lend_zero_gradient())
                if seed is not None:
                    results[-1].copy_(seed)
            adjoints = _core.Adjoints() if is_last or chain.adjoints is None else chain.adjoints
            if self.tape.shares_gradients:
                chain.adjoints = adjoints if self.inherited is None else None
            outer, context.lender = context.lender, self.segment
            try:
                _native.call_with_threads(torch.get_num_threads(), self.tape.reverse, runtime, adjoints)
            finally:
                context.lender = outer
            if self.inherited and (found := self.inherited.find_dependence(adjoints)):
                raise _core.GradientError("the result depends on what {} held on entry, {}".format(*found))
        return results


class _Final(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them is an error and not zero."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise _core.GradientError("kernels cannot be differentiated twice")


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, link: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.recording = recording
        ctx.devices = [tensor.device for tensor in tensors]
        ctx.set_materialize_grads(False)
        ctx.like_link = link.new_empty(0)
        # PyTorch runs a backward pass on the forward's stream only if the node has an output on that GPU.
        on_gpu = recording.segment.cuda_tensor
        link = torch.empty(0) if on_gpu is None else on_gpu.new_empty(0, dtype=torch.float32)
        ctx.save_for_backward(link)
        # Only a node with one output may change a view in place.
        written = [(each, tensor) for each, tensor in zip(recording.inputs, tensors, strict=True) if each.written]
        ctx.mark_dirty(*(tensor for each, tensor in written if each.is_whole))
        return link, *(tensor if each.is_whole else each.loan.tensor.detach() for each, tensor in written)

    @staticmethod
    def backward(ctx: Any, link: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if recording is None:
            _ = ctx.saved_tensors  # Freed too, so this raises PyTorch's usual error.
            raise RuntimeError("these kernels have had their backward pass; give the first one retain_graph=True")
        # Freed now, it spares the next call a copy of the fields that it needed. A backward pass inside the function
        # leaves it, since later nodes may depend on its fields.
        if not (recording.chain.is_running or torch._C._autograd._get_current_graph_task_keep_graph()):
            ctx.recording = None
            if recording.chain.origin is not None and recording.inherited and recording.tape.shares_gradients:
                recording.chain.origin.is_settled = True
        with torch.no_grad():
            results = recording.reverse(link is None, gradients)
        link_gradient = ctx.like_link.new_empty(0)
        if torch.is_grad_enabled():
            sources = [each for each in (*ctx.saved_tensors, link, *gradients) if each is not None]
            link_gradient, *results = _Final.apply([link_gradient, *results], *sources)
        triples = zip(results, ctx.devices, ctx.needs_input_grad[2:], strict=True)
        return None, link_gradient, *(result.to(device) if wanted else None for result, device, wanted in triples)
