"""The backward pass of an ordinary call, if that is differentiated, batched or traced itself.

A deferred tape can only fill in numbers. So each node is then the reverse routine of its stage, and that needs the
stage's inputs as tensors, with their histories. Those in fields come from running the earlier stages again.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback import _core
from pullback._core import Derivative
from pullback.taichi._base._torch_autograd import backward_number
from pullback.torch._replay import _fields
from pullback.torch._replay._engine import CPU
from pullback.torch._replay._patchwork import Patch, add, overlay
from pullback.torch._replay._routines import Tensors, form_of
from pullback.torch._replay._stages import NUMBERS, Replay, Stage, State, copy_of, new_state
from pullback.torch._segments import Operand

# With fewer, the time would grow almost as the square of the steps.
_MIN_CHECKPOINTS = 4


@dataclasses.dataclass(eq=False)
class Step:
    """What is kept of a node for this."""

    stage: Stage
    operands: list[Operand]
    # Unless it needs no gradient.
    node: weakref.ref[Any] | None = None
    # For its operands, from a backward pass through what an earlier one computed. Each has the number of its pass.
    pending: list[tuple[int, _core.Port, Tensor]] = dataclasses.field(default_factory=list)

    def take_pending(self, gradients: Tensors) -> list[Tensor | None]:
        pending, self.pending = [each[1:] for each in self.pending if each[0] == backward_number()], []
        totals = dict(zip((each.field for each in self.operands), gradients, strict=True))
        operands = {each.field: each for each in self.operands}
        for port, part in pending:
            totals[port.field] = add(totals[port.field], _embed(operands[port.field], [Patch(port.touched, part)]))
        return list(totals.values())


def _whole(operand: Operand) -> list[tuple[int, int]]:
    return [(0, length) for length in (1, *operand.shape)]


def _embed(operand: Operand, patches: Sequence[Patch]) -> Tensor | None:
    values = overlay(_whole(operand), patches)
    return None if values is None else values[0]


class _Attach(torch.autograd.Function):
    """Gives the values that a node found in its operands the histories that those had.

    The operands may have changed in place since. But the node still leads to them, and passes these gradients on.
    """

    @staticmethod
    def forward(step: Step, ports: list[_core.Port], link: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.detach() for each in values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.step, ctx.ports = inputs[:2]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        pairs = zip(ctx.ports, gradients, strict=True)
        ctx.step.pending += [(backward_number(), port, part) for port, part in pairs if part is not None]
        return (None,) * (3 + len(gradients))

    @staticmethod
    def vmap(info: Any, in_dims: object, *arguments: Any) -> Any:
        """Its inputs are never batched, so this only has to exist."""
        return _Attach.apply(*arguments), None


def _inputs_of(step: Step, state: State, inherited: _core.Inheritance | None = None) -> list[Tensor | None]:
    stage, engine = step.stage, step.stage.engine
    devices = {each.field: each.device for each in step.operands}
    values = {
        port.field: _fields.first_values(engine, port, devices.get(port.field, CPU))
        for port in stage.ports
        if port.is_array
    }
    node = step.node() if step.node is not None and torch.is_grad_enabled() else None
    if node is not None:
        wanted = {each.field for each, needs in zip(step.operands, node.needs_input_grad[2:], strict=True) if needs}
        ports = [port for port in stage.ports if port.field in wanted]
        attached = _Attach.apply(step, ports, *node.saved_tensors, *(values[port.field] for port in ports))
        values |= zip((port.field for port in ports), attached, strict=True)

    def beneath(port: _core.Port) -> Tensor:
        if port.is_array:
            return values[port.field]
        first = _fields.first_values(engine, port, engine.device)
        return _fields.guard(engine, inherited, port, first) if inherited else first

    return stage.inputs(state, beneath)


def advance(step: Step, state: State, inherited: _core.Inheritance | None = None) -> Tensors:
    """Takes the state through the step, and gives the step's inputs."""
    inputs = _inputs_of(step, state, inherited)
    forms = step.stage.output_forms(inputs, lambda port: port is NUMBERS or (port.carries and not port.is_array))
    if any(forms):
        step.stage.advance(state, Replay(step.stage, forms)(None, *inputs))
    return inputs


class Rebuilt:
    """The inputs of a running call's steps so far, since a backward pass inside its time loop may come at each."""

    def __init__(self) -> None:
        self._state = new_state()
        self._inputs: list[Tensors] = []

    def inputs_of(self, steps: Sequence[Step]) -> Iterator[Tensors]:
        self._inputs += (advance(step, self._state) for step in steps[len(self._inputs) :])
        return reversed(self._inputs[: len(steps)])


def _all_inputs(steps: Sequence[Step]) -> Iterator[Tensors]:
    """Last first."""
    state = new_state()
    found = [*(advance(step, state) for step in steps[:-1]), _inputs_of(steps[-1], state)]
    while found:
        yield found.pop()


def _inputs_by_checkpoints(steps: Sequence[Step], count: int) -> Iterator[Tensors]:
    """The same, with no more than that many states at a time."""
    checkpoints = [(0, new_state())]
    for wanted in reversed(range(len(steps))):
        while checkpoints[-1][0] > wanted:
            checkpoints.pop()
        reached, state = checkpoints[-1]
        while reached < wanted:
            end = reached + _stride(wanted - reached, count - len(checkpoints))
            state = copy_of(state)
            for step in steps[reached:end]:
                advance(step, state)
            checkpoints.append((reached := end, state))
        yield _inputs_of(steps[wanted], state)


def _stride(distance: int, free: int) -> int:
    """With `free` checkpoints and `rounds` runs of each step, comb(free + rounds, rounds) steps can be reversed."""
    if free <= 1:
        return distance
    rounds = next(k for k in itertools.count(1) if math.comb(free + k, k) > distance)
    return max(1, distance + 1 - math.comb(free - 1 + rounds, rounds))


class Sweep:
    """One backward pass through the last of `steps` and then, if it goes on, through those before it."""

    def __init__(self, steps: Sequence[Step], rebuilt: Rebuilt | None = None) -> None:
        self._adjoints = new_state()
        if rebuilt is not None:
            self._inputs = rebuilt.inputs_of(steps)
            return
        # A graph would keep all the states anyway.
        limit = None if torch.is_grad_enabled() else steps[-1].stage.memory_limit
        size = max(step.stage.state_bytes() for step in steps) if limit else 0
        count = max(_MIN_CHECKPOINTS, limit // 2 // size) if limit and size else None
        self._inputs = _all_inputs(steps) if count is None else _inputs_by_checkpoints(steps, count)

    def reverse(self, step: Step, seeds: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
        """From the gradients of the operands as it left them to those of the operands as it found them."""
        stage, adjoints, inputs = step.stage, self._adjoints, next(self._inputs)
        # An operand's gradient is treated like a field's, for this one step.
        for operand, seed in zip(step.operands, seeds, strict=True):
            if seed is not None:
                adjoints[operand.field].write(_whole(operand), seed[None])
        gradients = [adjoints[port.field].read(box) if port.carries else None for port, box in stage.written]
        gradients.append(adjoints[NUMBERS].read(stage.own_numbers) if stage.own_numbers else None)
        for port, box in stage.written:
            adjoints[port.field].write(box, None)

        needed = {each.field for each, needs in zip(step.operands, wanted, strict=True) if needs}
        flags = [port.field in needed if port.is_array else port.carries for port in stage.ports] + [True]
        forms = [form_of(each) if flag and each is not None else None for each, flag in zip(inputs, flags, strict=True)]
        if any(forms) and any(each is not None for each in gradients):
            *results, numbers = Replay(stage, forms, (Derivative.reverse,))(None, *inputs, *gradients)
            for port, result in zip(stage.ports, results, strict=True):
                adjoints[port.field].add(port.touched, result)
            if numbers is not None:
                for k, box in enumerate(stage.imported_numbers):
                    adjoints[NUMBERS].add(box, numbers[k : k + 1])
        found = [adjoints[each.field].read(_whole(each)) if each.field in needed else None for each in step.operands]
        for port in stage.ports:
            if port.is_array:
                adjoints.pop(port.field, None)
        return [None if each is None else each[0] for each in found]

    def require_independence(self, step: Step, inherited: _core.Inheritance) -> None:
        """After the earliest step."""
        for field, patchwork in self._adjoints.items():
            if field is None or not inherited.has(field):
                continue
            for box in [patch.box for patch in patchwork.patches]:
                if (gradient := patchwork.read(box)) is not None:
                    _fields.independence_check(step.stage.engine, inherited, field, box)(None, gradient)
