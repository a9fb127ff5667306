"""Numbers that keep their derivatives in Python, inside a tape or forward mode."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._tracking._suspicion import NUMBER_CURE, note_stripping

_REALS = (int, float, np.integer, np.floating, np.bool_)


def _runtime_of(number: Tracked) -> _core.Runtime | None:
    """None once its mode has ended, when it is a constant like any other."""
    context = _state.context_if_any()
    return context.runtime if context is not None and context.runtime.region == number._node.region else None


def is_live(value: object) -> bool:
    return type(value) is Tracked and _runtime_of(value) is not None


def value_of(number: Any) -> Any:
    return number._value if type(number) is Tracked else number


def derive(op: str, function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of the operands' values, with the derivative of the compiler's `op`."""
    values = [value_of(each) for each in operands]
    result = function(*values)
    runtime = next(filter(None, (_runtime_of(each) for each in operands if type(each) is Tracked)), None)
    if runtime is None or not isinstance(result, _REALS) or isinstance(result, bool | np.bool_):
        return result
    arguments: list[Any] = [None, 0.0, None, 0.0]
    for k, (operand, value) in enumerate(zip(operands, values, strict=True)):
        if isinstance(operand, float | np.floating) and runtime.suspicion is not None:
            reason = runtime.suspicion.judge(operand)
            operand = operand if reason is None else runtime.cut_number(value, reason)
        arguments[2 * k : 2 * k + 2] = operand._node if is_live(operand) else None, float(value)
    return _core.derive(op, float(result), *arguments)


def _arithmetic(op: str, function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, complex) or isinstance(b, complex):
            return function(complex(a), complex(b))
        if not isinstance(a, _OPERANDS) or not isinstance(b, _OPERANDS):
            return NotImplemented
        return derive(op, function, a, b)

    return apply, lambda self, other: apply(other, self)


def _of_values(function: Any) -> Callable[..., Any]:
    """For a result that has no derivative."""

    def apply(*operands: Any) -> Any:
        for each in filter(is_live, operands):
            _state.context().lender.note_look(each)
        return function(*map(value_of, operands))

    return apply


def _as_text(function: Any) -> Callable[..., Any]:
    return lambda number, *options: function(number._value, *options)


class Tracked:
    """A float with a derivative. It is no subclass of `float`, since `math` would then strip it unseen."""

    __slots__ = ("_node", "_value")

    _value: float
    _node: _core.Node

    def __new__(cls, value: Any, node: _core.Node | None = None) -> Any:
        # Generic code converts its result with `type(number)(result)`.
        if node is None:
            return float(value)
        self = object.__new__(cls)
        self._value, self._node = value, node
        return self

    __add__, __radd__ = _arithmetic("add", operator.add)
    __sub__, __rsub__ = _arithmetic("sub", operator.sub)
    __mul__, __rmul__ = _arithmetic("mul", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("div", operator.truediv)
    __pow__, __rpow__ = _arithmetic("pow", operator.pow)
    __mod__, __rmod__ = _arithmetic("mod", operator.mod)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_div", operator.floordiv)
    __eq__, __ne__ = _of_values(operator.eq), _of_values(operator.ne)
    __lt__, __le__ = _of_values(operator.lt), _of_values(operator.le)
    __gt__, __ge__ = _of_values(operator.gt), _of_values(operator.ge)
    __bool__, __int__, __round__ = map(_of_values, (bool, int, round))
    __floor__, __ceil__, __trunc__ = map(_of_values, (math.floor, math.ceil, math.trunc))
    __repr__, __str__, __format__ = map(_as_text, (repr, str, format))
    is_integer, hex = _of_values(float.is_integer), _of_values(float.hex)
    imag = 0.0

    def __neg__(self) -> Any:
        return derive("neg", operator.neg, self)

    def __abs__(self) -> Any:
        return derive("abs", abs, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        """For `np.clip`."""
        raised = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def conjugate(self, *_: object) -> Tracked:
        return self

    __pos__ = __copy__ = __deepcopy__ = conjugate
    real = property(conjugate)

    def __float__(self) -> float:
        if (runtime := _runtime_of(self)) is not None:
            _state.context().lender.note_look(self)
            if runtime.tracks:
                note_stripping(runtime, "a number that was read in Python", NUMBER_CURE, self._value)
        # Another object, or it would pass for one that the program had all along.
        return self._value * 1

    def __hash__(self) -> int:
        """A cache may answer with what it made from an equal float."""
        return hash(float(self))

    def __complex__(self) -> complex:
        return complex(float(self))

    def as_integer_ratio(self) -> tuple[int, int]:
        return float(self).as_integer_ratio()

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> npt.NDArray[Any]:
        is_object = dtype is not None and np.dtype(dtype).kind == "O"
        return as_objects(self) if is_object else np.asarray(float(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        from pullback.taichi._tracking._ufuncs import apply_ufunc

        return apply_ufunc(ufunc, method, inputs, options)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from pullback.taichi._kernels._copy_kernel import for_torch

        positional, named = for_torch((args, kwargs or {}))
        return function(*positional, **named)


def as_objects(number: Any) -> npt.NDArray[Any]:
    array = np.empty((), object)
    array[()] = number
    return array


_OPERANDS = (Tracked, *_REALS)
numbers.Real.register(Tracked)
_core.set_tracked_type(Tracked)
