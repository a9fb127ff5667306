"""Each segment of an ordinary call as one node of PyTorch's graph.

The node's inputs are the segment's tensors, and those that it wrote take the node as their history. Gradients of fields
pass from each node to the one before it, in an order that an empty tensor, the *link*, enforces.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pullback import _core, _native
from pullback.taichi._base import _external_arrays, _torch_autograd, _torch_cuda
from pullback.taichi._base._torch_autograd import base_of, memory_of
from pullback.torch._guards import Guards
from pullback.torch._replay._engine import Engine
from pullback.torch._replay._fields import require_independence
from pullback.torch._replay._routines import Tensors
from pullback.torch._replay._stages import Stage, State
from pullback.torch._replay._sweeps import Rebuilt, Step, Sweep, advance
from pullback.torch._replay._transforms import in_batched_backward, in_transform
from pullback.torch._segments import LARGE, Argument, Joiner, Operand, Segment, densify

_NO_LINK = torch.empty(0, device="cpu")
# On the gradient of a link: what the backward pass has found so far. It goes with that pass, wherever that ends.
_CARGO = "_pullback_cargo"


@dataclasses.dataclass
class Chain:
    """What the nodes of one call share."""

    # Of the nodes that have links. None once a backward pass has begun to free them.
    steps: list[Step] | None = dataclasses.field(default_factory=list)
    # Until the call ends.
    rebuilt: Rebuilt | None = dataclasses.field(default_factory=Rebuilt)
    # Of what the call left in fields.
    origin: _core.Origin | None = None


@dataclasses.dataclass
class Recording:
    chain: Chain
    tape: _core.DeferredTape | None
    is_linked: bool
    step: Step
    # What it found in fields, if no node comes before it.
    inherited: _core.Inheritance | None

    def steps(self) -> list[Step]:
        """Its own, after those that it may depend on."""
        if not self.is_linked:
            return [self.step]
        if self.chain.steps is None:
            raise RuntimeError("these kernels have had a backward pass; give the first one retain_graph=True")
        return self.chain.steps[: self.chain.steps.index(self.step) + 1]

    def reverse(self, adjoints: _core.Adjoints, seeds: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
        assert self.tape is not None
        stage = self.step.stage
        context = stage.engine.context
        results = []
        with context.runtime as runtime, _torch_cuda.in_stream_order(runtime):
            for (field, shape, dtype, device, _), seed, needs in zip(self.step.operands, seeds, wanted, strict=True):
                is_lent = needs or seed is not None
                plane = _external_arrays.lend_zero_gradient(field, shape, dtype, device) if is_lent else None
                results.append(plane if plane is None or seed is None else plane.copy_(seed))
            outer, context.lender = context.lender, stage.lender or _external_arrays.Lender(runtime)
            try:
                _native.call_with_threads(torch.get_num_threads(), self.tape.reverse, runtime, adjoints)
            finally:
                context.lender = outer
            if self.inherited:
                require_independence(self.inherited, adjoints)
        return results


class _Final(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them is an error and not zero."""

    @staticmethod
    def forward(ctx: Any, reason: str, results: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.reason = reason
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise _core.GradientError(f"this function cannot be differentiated twice: {ctx.reason}")


def _begin_pass(recording: Recording) -> tuple[Sweep | _core.Adjoints, str]:
    """Gives the cargo, and why its results cannot be differentiated if that is asked for in vain."""
    if in_transform() or in_batched_backward() or recording.tape is None:
        return Sweep(recording.steps()), ""
    if not torch.is_grad_enabled():
        return _core.Adjoints(), ""
    reason = next(filter(None, (step.stage.script.no_replay for step in recording.steps())), "")
    if reason:
        return _core.Adjoints(), reason
    return Sweep(recording.steps(), recording.chain.rebuilt if recording.is_linked else None), ""


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Recording, list[Tensor]], link: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.recording, values = given
        ctx.devices = [tensor.device for tensor in tensors]
        ctx.set_materialize_grads(False)
        ctx.like_link = link.new_empty(0)
        ctx.recording.step.node = weakref.ref(ctx)
        # PyTorch runs a backward pass on the forward's stream only if the node has an output on that GPU.
        on_gpu = next((each for each in values if each.is_cuda), None)
        link = torch.empty(0) if on_gpu is None else on_gpu.new_empty(0, dtype=torch.float32)
        ctx.save_for_backward(link)
        outputs = []
        for operand, tensor, dense in zip(ctx.recording.step.operands, tensors, values, strict=False):
            if operand.written:
                # Only a node with one output may change a view in place.
                is_whole = tensor._base is None and dense.data_ptr() == tensor.data_ptr()
                outputs.append((tensor if is_whole else dense.detach(), is_whole))
        ctx.mark_dirty(*(tensor for tensor, is_whole in outputs if is_whole))
        return link, *(tensor for tensor, _ in outputs)

    @staticmethod
    def backward(ctx: Any, link: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if recording is None:
            _ = ctx.saved_tensors  # Freed too, so this raises PyTorch's usual error.
            raise RuntimeError("these kernels have had their backward pass; give the first one retain_graph=True")
        chain, step, wanted = recording.chain, recording.step, ctx.needs_input_grad[2:]
        remaining = iter(gradients)
        seeds = [next(remaining) if operand.written else None for operand in step.operands]
        cargo = None if link is None else getattr(link, _CARGO)
        if cargo is None and any(seed is not None for seed in seeds):
            cargo = _begin_pass(recording)
        # Freed now, it spares the next call a copy of the fields that it needed. A backward pass inside the function
        # leaves it, since later nodes may depend on its fields.
        if not (chain.rebuilt or torch._C._autograd._get_current_graph_task_keep_graph()):
            ctx.recording = None
            if recording.is_linked and cargo is not None:
                chain.steps = None
                if chain.origin is not None and recording.inherited:
                    chain.origin.is_settled = True
        link_gradient, results = None, seeds
        if cargo is not None:
            link_gradient, results = Node._reverse(ctx, recording, cargo, link, seeds)
        triples = zip(step.take_pending(results) if step.pending else results, ctx.devices, wanted, strict=True)
        moved = (each.to(device) if needs and each is not None else None for each, device, needs in triples)
        return None, link_gradient, *moved

    @staticmethod
    def _reverse(ctx: Any, recording: Recording, cargo: Any, link: Tensor | None, seeds: Tensors) -> tuple[Any, Any]:
        (sweep, reason), step, wanted = cargo, recording.step, ctx.needs_input_grad[2:]
        link_gradient = ctx.like_link.new_empty(0)
        if isinstance(sweep, Sweep):
            results = sweep.reverse(step, seeds, wanted)
            if recording.inherited:
                sweep.require_independence(step, recording.inherited)
        else:
            with torch.no_grad():
                results = recording.reverse(sweep, seeds, wanted)
        if reason:
            sources = [each for each in (*ctx.saved_tensors, link, *seeds) if each is not None]
            link_gradient, *results = _Final.apply(reason, [link_gradient, *results], *sources)
        setattr(link_gradient, _CARGO, cargo)
        return link_gradient, results


@dataclasses.dataclass
class _Unchanged:
    """A large tensor as the last segment had it. If the next finds it so, the two share their copies."""

    identity: object
    dense: Tensor
    copies: _core.CellCopies


def _identity(tensor: Tensor) -> object:
    return tensor._version, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class NodeJoiner(Joiner):
    def __init__(self, engine: Engine, leftovers: _core.Leftovers) -> None:
        self.chain = Chain()
        self._runtime, self._leftovers = engine.context.runtime, leftovers
        self._link = _NO_LINK
        # Of the nodes that have links: those that need a gradient.
        self._linked: list[Recording] = []
        # Under a memory limit: those that have tapes, the bytes in these, and whether tapes are given up.
        self._limited: list[Recording] = []
        self._held = 0
        self._recomputes = False
        self._bases: Any = None
        self._unchanged: dict[Argument, _Unchanged] = {}
        self._guards = Guards()
        self.inherited: _core.Inheritance | None = leftovers.inherit()

    def add(self, segment: Segment, label: str, tensor: Tensor) -> Argument:
        memory = memory_of(tensor)
        if memory is None or tensor.numel() < LARGE or tensor.is_inference():
            argument = segment.add(label, tensor, densify(label, tensor, self._runtime))
        else:
            self._bases = self._bases or WeakIdKeyDictionary()
            known = self._bases.get(base_of(tensor))
            if known is None or known.identity != _identity(tensor) or segment.find(known.dense):
                dense = densify(label, tensor, self._runtime)
                known = self._bases[base_of(tensor)] = _Unchanged(_identity(tensor), dense, _core.CellCopies())
            argument = segment.add(label, tensor, known.dense)
            self._unchanged[argument] = known
        self._guards.watch(label, tensor, memory)
        return argument

    def note_write(self, name: str, argument: Argument, is_cut: bool) -> None:
        assert argument.original is not None
        if self._unchanged.pop(argument, None):
            self._bases.pop(base_of(argument.original), None)
        if argument.loan.has_gradient:
            self._guards.arm(name, argument.original)

    def expose(self, tensors: Iterable[Tensor]) -> None:
        self._guards.drop(tensors)

    def shared_copies(self) -> dict[_core.Field, _core.CellCopies]:
        return {
            each.loan.core: known.copies
            for each, known in self._unchanged.items()
            if each.loan.core and each.original is not None and known.identity == _identity(each.original)
        }

    def join(self, segment: Segment, tape: _core.DeferredTape, stage: Stage) -> None:
        guards, self._guards, self._unchanged = self._guards, Guards(), {}
        guards.release()
        inputs, operands = [], []
        for each in segment.arguments:
            loan = each.loan
            if loan.has_gradient and loan.core:
                inputs.append(each)
                operands.append(
                    Operand(loan.core, loan.values.shape, loan.values.dtype, loan.tensor.device, each.written)
                )
        recording = Recording(self.chain, tape, tape.shares_gradients, Step(stage, operands), self.inherited)
        outputs = self._add_node(recording, inputs, segment)
        if stage.memory_limit or self._recomputes:
            self._limited.append(recording)
            self._held += tape.peak_bytes + stage.state_bytes()
        if self._recomputes:
            self._give_up_tapes()
        segment.copy_back(dict(zip([each for each in inputs if each.written], outputs, strict=True)))
        self.inherited = None if self._link.requires_grad else self._leftovers.inherit()

    def _add_node(self, recording: Recording, inputs: list[Argument], segment: Segment) -> Sequence[Tensor]:
        """Gives the written tensors."""
        tensors = [each.original for each in inputs]
        others = [each for each in segment.arguments if not (each.loan.has_gradient and each.loan.core)]
        given = recording, [each.loan.tensor for each in inputs + others]
        if not recording.is_linked:
            return list(Node.apply(given, _NO_LINK, *tensors)[1:]) if inputs else []
        if recording.inherited is not None and self._leftovers.were_read:
            # So that a backward pass comes here to look, even if no tensor leads it to.
            self._link = torch.empty(0, requires_grad=True)
        self._link, *outputs = Node.apply(given, self._link, *tensors)
        assert self.chain.steps is not None
        self.chain.steps.append(recording.step)
        if self._link.requires_grad:
            self._linked.append(recording)
        return list(outputs)

    def room_within(self, memory_limit: int) -> int:
        return memory_limit - self._held if 2 * self._held <= memory_limit else memory_limit

    def make_room(self, memory_limit: int) -> None:
        if 2 * self._held > memory_limit:
            self._give_up_tapes()

    def _give_up_tapes(self) -> None:
        """The backward pass will then run the segments again."""
        for recording in self._limited if self._recomputes else self._limited + self._linked:
            if reason := recording.step.stage.script.no_replay:
                raise _core.OutOfMemory(f"within its memory_limit this function would have to run again, but {reason}")
            recording.tape = None
        self._limited, self._held, self._recomputes = [], 0, True

    def rebuild(self, state: State) -> None:
        """Gives the state the contents of the fields, as tensors that have their histories."""
        inherited = self._linked[0].inherited if self._linked else None
        for step in self.chain.steps or ():
            advance(step, state, inherited)

    def finish(self, leftovers: _core.Leftovers) -> None:
        if not self._linked or _torch_autograd.in_backward():
            return
        origin = self.chain.origin = _core.Origin(_torch_autograd.describe_leftover())
        for recording in self._linked:
            if recording.tape is not None:
                leftovers.add_tape(recording.tape, origin)
                continue
            for port, _ in recording.step.stage.written:
                if port.carries and not port.is_array:
                    leftovers.add_field(port.field, origin)

    def stop(self) -> None:
        self.chain.rebuilt = None
