"""Copies between fields and tensors. As routines they see plain tensors, and a traced graph repeats them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pullback import _core
from pullback.torch._replay._engine import CPU, Engine, form_in
from pullback.torch._replay._patchwork import Box
from pullback.torch._replay._routines import Form, Routine, Tensors

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
_NOTHING = Form((0,), torch.float32, CPU, is_constant=True)


class _Load(Routine):
    def __init__(self, engine: Engine, port: _core.Port, device: torch.device, is_live: bool) -> None:
        self._engine, self._port, self._is_live, self._has_run = engine, port, is_live, False
        self._form = form_in(port, port.touched, device)._replace(is_constant=True)
        self.outputs = [self._form]

    def compute(self, setting: Tensor | None, inputs: Tensors) -> Tensors:
        engine, port = self._engine, self._port
        with engine.turn() as replayer:
            values = engine.place_for(self._form)
            if self._is_live and self._has_run:
                replayer.load(port.field, port.touched, engine.lend(values))
            else:
                replayer.recall(port, engine.lend(values))
            self._has_run = True
            return [values.to(self._form.device, self._form.dtype)]


def first_values(engine: Engine, port: _core.Port, device: torch.device, is_live: bool = False) -> Tensor:
    """What a port held before the call. If `is_live`, a traced graph reads the field anew each time that it runs."""
    (values,) = _Load(engine, port, device, is_live)(None)
    assert values is not None
    return values


class _Action(Routine):
    outputs = (_NOTHING,)

    def __init__(self, engine: Engine, action: Callable[[_core.Replayer, _core.Field], None]) -> None:
        self._engine, self._action = engine, action

    def compute(self, setting: Tensor | None, inputs: Tensors) -> Tensors:
        assert inputs[0] is not None
        with self._engine.turn() as replayer:
            self._action(replayer, self._engine.lend(inputs[0]))
        return [_NOTHING.empty()]


def store(engine: Engine, field: _core.Field, box: Box, values: Tensor) -> None:
    _Action(engine, lambda replayer, array: replayer.store(field, box, array))(None, values.detach())


def require_independence(inherited: _core.Inheritance, adjoints: _core.Adjoints) -> None:
    if found := inherited.find_dependence(adjoints):
        raise _core.GradientError("the result depends on what {} held on entry, {}".format(*found))


class _Inherited(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, anchor: Tensor, check: Routine) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.check = inputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.check(None, gradient)
        return None, None, None


def independence_check(engine: Engine, inherited: _core.Inheritance, field: _core.Field, box: Box) -> Routine:
    """Raises if its input, a gradient of that box, is not zero where an earlier graph left values."""

    def check(replayer: _core.Replayer, array: _core.Field) -> None:
        replayer.as_adjoints(field, box, array, adjoints := _core.Adjoints())
        require_independence(inherited, adjoints)

    return _Action(engine, check)


def guard(engine: Engine, inherited: _core.Inheritance, port: _core.Port, values: Tensor) -> Tensor:
    """The same values, with a history that makes the check if they may need it."""
    if not (inherited.has(port.field) and port.carries and port.reads_first_values and torch.is_grad_enabled()):
        return values
    guarded: Tensor = _Inherited.apply(values, _ANCHOR, independence_check(engine, inherited, port.field, port.touched))
    return guarded
