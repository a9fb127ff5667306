"""Gradients that the user writes, or stops."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._fields import _constants
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._kernels._launch_log import LaunchLog
from pullback.taichi._tracking import _arguments, _sites
from pullback.taichi._tracking._suspicion import judge_array
from pullback.taichi._tracking._tracked import is_live, value_of
from pullback.taichi._values import _scalars

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Shared:
    """What a decorated function shares with its bound copies."""

    partner: Callable[..., Any] | None = None


def _keep(context: _state.Context, argument: Any) -> Callable[[], Any]:
    lent = context.lender.keep(argument)
    return _arguments.keep(argument) if lent is argument else lambda: lent


class CustomGradient:
    """To a tape, one call of this is one step, whatever it launches."""

    def __init__(self, function: Callable[..., Any], has_partner: bool) -> None:
        if not callable(function):
            raise TypeError(f"expected a function or a kernel but got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._has_partner = has_partner
        self._shared = _Shared()
        self._owner: tuple[Any, ...] = ()
        self._name = getattr(function, "__name__", repr(function))
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._file = "" if code is None else code.co_filename.encode(errors="replace").decode()
        self._line = 0 if code is None else code.co_firstlineno

    def __get__(self, instance: object, owner: type | None = None) -> CustomGradient:
        if instance is None or self._owner:
            return self
        method = copy.copy(self)
        method._owner = (instance,)
        return method

    def _bind(self, function: Any) -> Any:
        return function.__get__(*self._owner) if self._owner and hasattr(function, "__get__") else function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._bind(self._function)
        context = _state.context_if_any()
        if context is None or _state.current.build is not None:
            return function(*args, **kwargs)

        log = LaunchLog(self._name)
        kept: list[Callable[[], Any]] = []
        named: dict[str, Callable[[], Any]] = {}

        def partner() -> None:
            log.require_unchanged()
            self._call_partner(tuple(recall() for recall in kept), {name: recall() for name, recall in named.items()})

        # One turn for all of it, or what other threads launch meanwhile would count as its own, and lose its gradient.
        with context.runtime as runtime:
            reverse = context.lender.partner_for(partner if self._has_partner else None)
            is_outermost = runtime.tracks
            lost = self._find_derivative(runtime, (args, kwargs)) if is_outermost and self._has_partner else None
            runtime.begin_custom_call(self._name, self._file, self._line, reverse, lost)
            is_hidden = is_outermost and not runtime.tracks
            succeeded = False
            try:
                with log:
                    result = function(*args, **kwargs)
                if is_hidden and self._has_partner:
                    kept = [_keep(context, value) for value in args]
                    named = {name: _keep(context, value) for name, value in kwargs.items()}
                succeeded = True
            finally:
                runtime.end_custom_call(succeeded)
            return self._hide_result(runtime, result) if is_hidden else result

    def _find_derivative(self, runtime: _core.Runtime, arguments: object) -> str | None:
        """The error for arguments that have, or may have had, a derivative that no partner can reach."""
        for leaf in _constants.leaves(arguments):
            if is_live(leaf):
                return (
                    f"the loss depends on a number with a derivative that was passed to {self._name}, whose custom "
                    "gradient cannot reach it. Store the number in a field before the call, or pass "
                    f"ti.ad.constant(number).\n{_sites.show(_sites.caller())}"
                )
            if runtime.suspicion is not None and isinstance(leaf, float | np.floating | np.ndarray):
                is_array = isinstance(leaf, np.ndarray)
                if reason := judge_array(runtime, leaf, leaf) if is_array else runtime.suspicion.judge(leaf):
                    return str(reason)
        return None

    def _hide_result(self, runtime: _core.Runtime, result: Any) -> Any:
        floats = [leaf for leaf in _constants.leaves(result) if isinstance(leaf, float | np.floating) or is_live(leaf)]
        if not self._has_partner:
            for leaf in _constants.leaves(result) if runtime.suspicion is not None else ():
                runtime.suspicion.clear(leaf)
            return _constants.map_leaves(value_of, result) if any(map(is_live, floats)) else result
        if not floats:
            return result
        reason = (
            f"the loss depends on a number that {self._name} returned, to which its custom gradient cannot give a "
            f"derivative. Leave the result in a field, or use ti.ad.constant(number).\n{_sites.show(_sites.caller())}"
        )
        chosen = set(map(id, floats))
        return _constants.map_leaves(
            lambda leaf: runtime.cut_number(value_of(leaf), reason) if id(leaf) in chosen else leaf, result
        )

    def _call_partner(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._has_partner:
            return None
        if self._shared.partner is None:
            raise _core.GradientError(
                f"{self._name} is marked ti.ad.grad_replaced but has no gradient; give it one with "
                f"@ti.ad.grad_for({self._name}), or mark it ti.ad.no_grad"
            )
        return self._bind(self._shared.partner)(*args, **kwargs)

    def grad(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function given to `grad_for`. Under `no_grad` it does nothing."""
        # Taichi does not bind this, so its users pass the object themselves.
        given_owner = bool(self._owner and args and args[0] is self._owner[0])
        return self._call_partner(args[1:] if given_owner else args, kwargs)


def grad_replaced(func: Callable[..., Any]) -> CustomGradient:
    """Marks a function, method or kernel whose gradient is the one given to `grad_for`.

    A tape does not differentiate what it launches. The backward pass calls the other function instead, with the same
    arguments, on the fields as this call left them.
    """
    return CustomGradient(func, has_partner=True)


def no_grad(func: Callable[..., Any]) -> CustomGradient:
    """Marks a function, method or kernel that the backward pass and forward mode skip."""
    return CustomGradient(func, has_partner=False)


def grad_for(primal: Any) -> Callable[[_Function], _Function]:
    """Makes a function the gradient of `primal`, which is marked `grad_replaced`."""

    def attach(partner: _Function) -> _Function:
        name = getattr(primal, "__name__", repr(primal))
        if not isinstance(primal, CustomGradient) or not primal._has_partner:
            raise _core.Error(f"grad_for: {name} must be marked with @ti.ad.grad_replaced first")
        if primal._shared.partner is not None:
            raise _core.Error(f"grad_for: {name} already has a gradient")
        if not callable(partner):
            raise TypeError(f"grad_for: the gradient of {name} is {partner!r} but must be a function or a kernel")
        primal._shared.partner = partner
        return partner

    return attach


def stop_grad(x: Any) -> None:
    """In the block of a kernel where this stands, what is read from the field `x` is a constant."""
    build = _state.build()
    for field in x._leaves() if isinstance(x, StructField) else [x]:
        if not isinstance(field, Field):
            raise TypeError(f"stop_grad takes a field but got {_scalars.describe(field)}")
        core = field._storage.core
        build.stopped_late |= core in build.buffers and not build.is_stopped(core)
        build.stopped.setdefault(build.blocks[-1], set()).add(core)
