"""A stage is the script of one segment, as a function of its tensors and of the state in fields."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pullback import _core, _native
from pullback._core import Derivative
from pullback.taichi._base._external_arrays import Lender
from pullback.torch._replay._engine import CPU, Engine, form_in
from pullback.torch._replay._patchwork import Box, Patchwork
from pullback.torch._replay._routines import Form, Routine, Tensors

# By field, the values or the gradients that pass from stage to stage. Tracked numbers count as one more.
State = collections.defaultdict[_core.Field | None, Patchwork]
NUMBERS = None


def new_state() -> State:
    return collections.defaultdict(Patchwork)


def copy_of(state: State) -> State:
    return collections.defaultdict(Patchwork, {key: Patchwork(*each.patches) for key, each in state.items()})


@dataclasses.dataclass
class Stage:
    script: _core.Script
    # What serves the partners of its custom gradients.
    lender: Lender | None
    memory_limit: int | None
    engine: Engine

    @functools.cached_property
    def ports(self) -> list[_core.Port]:
        return self.script.ports

    @functools.cached_property
    def written(self) -> list[tuple[_core.Port, Box]]:
        return [(port, box) for port in self.ports if (box := port.written) is not None]

    @property
    def own_numbers(self) -> Box | None:
        first, end = self.script.first_slot, self.script.end_slot
        return [(first, end)] if first != end else None

    @property
    def imported_numbers(self) -> list[Box]:
        return [[(slot, slot + 1)] for slot in self.script.imported]

    def state_bytes(self) -> int:
        """Of what it writes in fields."""
        forms = [form_in(port, box, CPU) for port, box in self.written if not port.is_array]
        return sum(math.prod(form.shape) * form.dtype.itemsize for form in forms)

    def inputs(self, state: State, beneath: Callable[[_core.Port], Tensor]) -> list[Tensor | None]:
        """`beneath` gives what a port holds if no earlier stage has written it."""
        inputs = [
            state[port.field].read(port.touched, functools.partial(beneath, port))
            if port.field in state
            else beneath(port)
            for port in self.ports
        ]
        numbers = [number for box in self.imported_numbers if (number := state[NUMBERS].read(box)) is not None]
        return [*inputs, torch.cat(numbers) if numbers else None]

    def output_forms(self, inputs: Tensors, wants: Callable[[_core.Port | None], bool]) -> list[Form | None]:
        devices = {port.field: each.device for port, each in zip(self.ports, inputs, strict=False) if each is not None}
        forms = [form_in(port, box, devices[port.field]) if wants(port) else None for port, box in self.written]
        count = self.script.end_slot - self.script.first_slot
        return [*forms, Form((count,), torch.float64, CPU) if count and wants(NUMBERS) else None]

    def advance(self, state: State, outputs: Tensors) -> list[tuple[_core.Port, Box, Tensor]]:
        """Puts the outputs in the state, but for the arrays, which it gives."""
        arrays = []
        for (port, box), values in zip(self.written, outputs, strict=False):
            if values is not None and port.is_array:
                arrays.append((port, box, values))
            elif values is not None:
                state[port.field].write(box, values)
        if self.own_numbers and outputs[-1] is not None:
            state[NUMBERS].write(self.own_numbers, outputs[-1])
        return arrays


@dataclasses.dataclass(eq=False)
class Replay(Routine):
    """A stage, or a derivative of it. Its setting is added to the keys of its random numbers."""

    stage: Stage
    outputs: Sequence[Form | None]
    derivatives: tuple[Derivative, ...] = ()
    # Whether the inputs may be others than those that Python saw.
    may_differ: bool = False

    def derive(self, derivative: Derivative, outputs: Sequence[Form | None]) -> Routine:
        return Replay(self.stage, outputs, (*self.derivatives, derivative))

    def _refuse_lost_derivatives(self, inputs: Tensors) -> None:
        seeds = inputs[len(self.stage.ports) + 1 :]
        for k, (port, _) in enumerate(self.stage.written if self.derivatives else ()):
            if port.cut and (self.derivatives[0] is Derivative.forward or ((it := seeds[k]) is not None and it.any())):
                raise _core.GradientError(port.cut)

    def compute(self, setting: Tensor | None, inputs: Tensors) -> Tensors:
        stage, engine = self.stage, self.stage.engine
        context, runtime = engine.context, engine.context.runtime
        with engine.turn() as replayer:
            self._refuse_lost_derivatives(inputs)
            outputs = [form and engine.place_for(form) for form in self.outputs]
            arrays = [[None if each is None else engine.lend(each) for each in side] for side in (inputs, outputs)]
            request = self.derivatives, 0 if setting is None else int(setting), self.may_differ, stage.memory_limit
            outer, suspicion = context.lender, runtime.suspicion
            context.lender = stage.lender or Lender(runtime)
            try:
                _native.call_with_threads(torch.get_num_threads(), replayer.run, stage.script, *request, *arrays)
            finally:
                context.lender = outer
                if suspicion is not None:
                    runtime.suspicion = suspicion
            pairs = zip(outputs, self.outputs, strict=True)
            return [None if each is None or form is None else each.to(form.device, form.dtype) for each, form in pairs]
