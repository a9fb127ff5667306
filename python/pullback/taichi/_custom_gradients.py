"""Gradients that the user writes, or stops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._external_arrays import Lender
from pullback.taichi._fields import _hidden_numbers
from pullback.taichi._fields._field import Field, MatrixField, ScalarField
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._kernels._launch_log import LaunchLog
from pullback.taichi._tracking import _arguments
from pullback.taichi._tracking._python_state import PythonState
from pullback.taichi._values import _scalars

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Shared:
    """What a decorated function shares with its bound copies."""

    partner: Callable[..., Any] | None = None
    state: PythonState | None = None


# Arguments that cannot change, and have no derivative unless something was stripped.
_SIMPLE = frozenset((int, float, bool, str, type(None), ScalarField, MatrixField))


class _Call:
    """What a tape keeps of one call, and calls in its place. A long tape has many, so it is small."""

    __slots__ = ("args", "gradient", "kwargs", "log", "state")

    def __init__(self, gradient: CustomGradient, log: LaunchLog, args: tuple[Any, ...]) -> None:
        self.gradient, self.log, self.args = gradient, log, args
        # None as long as all the arguments are simple.
        self.kwargs: dict[str, Any] | None = None
        # As `PythonState.read` gave it.
        self.state: tuple[Any, ...] = ()

    def keep(self, lender: Lender, kwargs: dict[str, Any]) -> None:
        def kept(argument: Any) -> Callable[[], Any]:
            lent = lender.keep(argument)
            return _arguments.keep(argument) if lent is argument else lambda: lent

        self.args, self.kwargs = tuple(map(kept, self.args)), {name: kept(value) for name, value in kwargs.items()}

    def __call__(self) -> None:
        self.log.require_unchanged()
        args, named = self.args, {}
        if self.kwargs is not None:
            args, named = tuple(recall() for recall in args), {name: recall() for name, recall in self.kwargs.items()}
        if self.state:
            self.gradient._require_state(args, self.state)
        self.gradient._call_partner(args, named)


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
        self._unbound: CustomGradient | None = None
        self._name = getattr(function, "__name__", repr(function))
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._file = "" if code is None else code.co_filename.encode(errors="replace").decode()
        self._line = 0 if code is None else code.co_firstlineno

    def __get__(self, instance: object, owner: type | None = None) -> CustomGradient:
        if instance is None or self._owner:
            return self
        method = object.__new__(CustomGradient)
        vars(method).update(vars(self), _owner=(instance,), _unbound=self)
        return method

    def _bind(self, function: Any) -> Any:
        return function.__get__(*self._owner) if self._owner and hasattr(function, "__get__") else function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._bind(self._function)
        context = _state.context_if_any()
        if context is None or _state.current.build is not None:
            return function(*args, **kwargs)

        call = _Call(self, LaunchLog(self._name), args)
        # One turn for all of it, or what other threads launch meanwhile would count as its own, and lose its gradient.
        with context.runtime as runtime:
            partner, lost = context.lender.partner_for(call if self._has_partner else None), None
            was_tracking, is_simple = runtime.tracks, not kwargs and _SIMPLE.issuperset(map(type, args))
            if was_tracking and partner and not (is_simple and runtime.suspicion is None):
                lost = _hidden_numbers.find_derivative(runtime, self._name, (args, kwargs))
            runtime.begin_custom_call(self._name, self._file, self._line, partner, lost)
            is_hidden, succeeded = was_tracking and runtime.hides, False
            try:
                if is_hidden and self._shared.state is not None:
                    self._shared.state.note_start(self._owner + args)
                with call.log:
                    result = function(*args, **kwargs)
                if is_hidden and partner and not is_simple:
                    call.keep(context.lender, kwargs)
                succeeded = True
            finally:
                runtime.end_custom_call(succeeded)
            if is_hidden and partner:
                call.state = self._note_state(runtime, args)
            context.lender.end_call()
            if result is None or not is_hidden:
                return result
            if partner:
                return _hidden_numbers.lose_result(runtime, self._name, result)
            return _hidden_numbers.cut_result(runtime, result)

    def _note_state(self, runtime: _core.Runtime, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """After a call."""
        shared, arguments = self._shared, self._owner + args
        if shared.state is None:
            if shared.partner is None:
                return ()
            shared.state = PythonState(self._function, shared.partner, arguments)
        for text, get in shared.state.results:
            _hidden_numbers.lose_stored(runtime, self._name, text, get(arguments))
        return shared.state.read(arguments)

    def _require_state(self, args: tuple[Any, ...], before: tuple[Any, ...]) -> None:
        assert self._shared.state is not None
        if name := self._shared.state.find_change(self._owner + args, before):
            raise _core.GradientError(
                f"{name}, which {self._name} and its custom gradient both use, has changed since the call, so the "
                f"gradient would see the new value. Pass it to {self._name} as an argument, or have the gradient "
                f'change it back.\n  File "{self._file}", line {self._line}'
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
