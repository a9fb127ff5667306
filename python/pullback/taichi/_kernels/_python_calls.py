"""Calls of Python's own functions from a kernel. They run once, while it compiles."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.taichi._base import _lengths, _state
from pullback.taichi._base._errors import TaichiSyntaxError
from pullback.taichi._kernels import _loops, _printing
from pullback.taichi._values import _intrinsics
from pullback.taichi._values._annotations import CompoundType
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._scalars import Expr


def _operands(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values


# What these builtins mean when an argument is a run-time value or a vector.
_BUILTINS: dict[Any, Callable[..., Any]] = {
    int: functools.partial(_intrinsics.cast, dtype=int),
    float: functools.partial(_intrinsics.cast, dtype=float),
    bool: functools.partial(_intrinsics.cast, dtype=bool),
    min: lambda *values: _intrinsics.min(*_operands(values)),
    max: lambda *values: _intrinsics.max(*_operands(values)),
    str: _printing.formatted,
    round: _intrinsics.round,
    any: lambda value: Matrix([value] if isinstance(value, Expr) else value).any(),
    all: lambda value: Matrix([value] if isinstance(value, Expr) else value).all(),
}

_PURE_PACKAGES = frozenset(["pullback", "builtins", "math", "_operator", "itertools", "_functools", "numpy"])
_PURE_OWNERS = (int, float, str, tuple, range, list, dict, np.ndarray, np.generic)
_EFFECTS = frozenset(
    "append clear extend fill insert next pop popitem remove reverse setattr setdefault sort update".split()
)


def _module_of(function: Any) -> str:
    return getattr(type(function) if isinstance(function, CompoundType) else function, "__module__", None) or ""


def _is_pure(function: Any) -> bool:
    """Whether it is known to give the same while compiling as it would at each launch."""
    module = _module_of(function)
    if module.startswith("pullback.") or isinstance(function, np.ufunc):
        return True
    if getattr(function, "__name__", "") in _EFFECTS or module.startswith("numpy.random"):
        return False
    return module.partition(".")[0] in _PURE_PACKAGES or isinstance(getattr(function, "__self__", None), _PURE_OWNERS)


# These only look at a container, or at a type.
_INCURIOUS = (len, tuple, list, reversed, enumerate, zip, isinstance)


def _holds_symbol(value: Any) -> bool:
    members = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
    return type(value) is _lengths.Symbol or any(map(_holds_symbol, members))


def _fix_all(value: Any) -> Any:
    if not _holds_symbol(value):
        return value
    if type(value) is dict:
        return {key: _fix_all(member) for key, member in value.items()}
    return type(value)(map(_fix_all, value)) if type(value) in (tuple, list) else _lengths.fix(value)


@dataclasses.dataclass(frozen=True)
class _OfSequence:
    """A function of one sequence, as a function of its members."""

    function: Callable[..., Any]
    sequence: type

    def __call__(self, *members: Any) -> Any:
        return self.function(self.sequence(members))


def _call_with_symbols(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Functions such as `math.sqrt` and `max` give a symbol. Other code gets plain numbers."""
    if _module_of(function).startswith("pullback.") or any(function is f for f in _INCURIOUS):
        return function(*args, **kwargs)
    # A method may answer differently once its object has changed.
    if _is_pure(function) and not kwargs and isinstance(getattr(function, "__self__", None), types.ModuleType | None):
        operands = _operands(tuple(args))
        if all(isinstance(operand, _lengths.NUMBERS) for operand in operands):
            is_sequence = operands is args[0]
            return _lengths.compute(_OfSequence(function, type(operands)) if is_sequence else function, *operands)
    return function(*_fix_all(args), **_fix_all(kwargs))


def call(spelling: str, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if function is print:
        return _printing.kernel_print(*args, **kwargs)
    if function is range:
        return _loops.kernel_range(*args, **kwargs)
    meaning = _BUILTINS.get(function) if isinstance(function, type | types.BuiltinFunctionType) else None
    if meaning or isinstance(function, np.ufunc):
        if any(isinstance(argument, Matrix) or _printing.holds_run_time_value(argument) for argument in args):
            if meaning is None:
                raise TypeError(f"NumPy's {spelling} cannot take a run-time value or a vector; use the ti. function")
            return meaning(*args, **kwargs)
    build = _state.build()
    build.reads.before_call(function, args, kwargs, _is_pure(function))
    if build.has_symbols and _holds_symbol([args, kwargs]):
        result = _call_with_symbols(function, args, kwargs)
    else:
        result = function(*args, **kwargs)
    if not build.static_depth and not _is_pure(function):
        problem = f"{spelling} is plain Python, so it runs once, when the kernel compiles"
        if result is None and build.doubts:
            raise TaichiSyntaxError(f"{problem}, whatever the branch or loop around it does; make it a @ti.func")
        build.warn(f"{problem}; make it a @ti.func, or call it inside ti.static(...) if that is meant")
    return result
