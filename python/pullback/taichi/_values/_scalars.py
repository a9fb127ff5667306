"""Scalar arithmetic. Python numbers are computed by Python; once a run-time value joins in, by the kernel."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback import _core
from pullback._core import Type
from pullback.taichi._base import _lengths, _state
from pullback.taichi._base._lengths import Symbol, compute
from pullback.taichi._tracking._tracked import Tracked, derive, value_of
from pullback.taichi._values import _dtypes

NUMBERS = (*_lengths.NUMBERS, Tracked)
# A GPU has little room for parameters. Further symbols become constants.
_MAX_SETTINGS = 128

_current = _state.current


class Operators(_lengths.Operand):
    """Python's operators in terms of the IR's op names."""

    __slots__ = ()
    # Makes NumPy defer to the reflected operators.
    __array_ufunc__ = None

    def _unary(self, op: str) -> Any:
        raise NotImplementedError

    def _binary(self, op: str, other: Any, reflected: bool) -> Any:
        raise NotImplementedError

    def __neg__(self) -> Any:
        return self._unary("neg")

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self._unary("abs")

    def __invert__(self) -> Any:
        return self._unary("not")


def _define_operator(name: str, op: str, reflected: bool) -> None:
    def method(self: Operators, other: Any) -> Any:
        return self._binary(op, other, reflected)

    setattr(Operators, f"__{name}__", method)


_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "truediv",
    "floor_div": "floordiv",
    "mod": "mod",
    "pow": "pow",
    "and": "and",
    "or": "or",
    "xor": "xor",
    "shl": "lshift",
    "shr": "rshift",
}
_COMPARISONS = ("eq", "ne", "lt", "le")

for _op, _name in _ARITHMETIC.items():
    _define_operator(_name, _op, reflected=False)
    _define_operator("r" + _name, _op, reflected=True)
for _op in _COMPARISONS:
    _define_operator(_op, _op, reflected=False)
_define_operator("gt", "lt", reflected=True)
_define_operator("ge", "le", reflected=True)


class Expr(Operators):
    """A scalar that is known only when the kernel runs."""

    __slots__ = ("_build", "_value")

    def __init__(self, value: _core.Value) -> None:
        self._value, self._build = value, _current.build

    @property
    def value(self) -> _core.Value:
        if self._build is not _current.build:
            _state.build()
            raise TypeError("this is a run-time value of another kernel, which Python kept; pass it through a field")
        return self._value

    def _unary(self, op: str) -> Any:
        return unary(op, self)

    def _binary(self, op: str, other: Any, reflected: bool) -> Any:
        if not isinstance(other, _SCALARS):
            return NotImplemented
        return binary(op, other, self) if reflected else binary(op, self, other)

    def _refuse(self) -> Any:
        raise TypeError(
            "this value is known only when the kernel runs, but is needed while it compiles: in ti.static, as the "
            "index of a list, or by a plain Python function (use the ti. function, or make it a @ti.func)"
        )

    __bool__ = __index__ = __int__ = __float__ = __hash__ = _refuse

    def __repr__(self) -> str:
        return f"<run-time {self._value.type.name}>"


class _Converted(Expr):
    """A symbol as a type that is not its default one. In the code for one shape, this is a constant."""

    __slots__ = ("symbol",)

    def __init__(self, symbol: Any, target: Type) -> None:
        super().__init__(_setting(symbol, target))
        self.symbol = symbol


_SCALARS = (Expr, *NUMBERS)


def is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS)


def type_of(value: object) -> Type:
    if isinstance(value, Expr):
        return value.value.type
    if isinstance(value, (bool, np.bool_)):
        return Type.u1
    if isinstance(value, (int, np.integer)):
        return _state.context().default_integer
    if isinstance(value, (float, np.floating, Tracked)):
        return _state.context().default_float
    raise TypeError(f"expected a scalar but got {describe(value)}")


def describe(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def _needs_setting(value: object) -> bool:
    return _lengths.is_open(value) and len(_state.build().settings) < _MAX_SETTINGS


def _setting(symbol: Symbol, target: Type) -> _core.Value:
    build, key = _state.build(), (symbol._slot, target)
    if key not in build.settings:
        build.settings[key] = build.builder.add_setting(target)
    return build.builder.setting(build.settings[key])


def _fits(number: int, low: int, high: int) -> bool:
    return bool(low <= number <= high)


def _literal_accepts(symbol: Symbol, target: Type) -> bool:
    if target is Type.u1 or _dtypes.is_float(target):
        return True
    limits = np.iinfo(_dtypes.of(target)._numpy.__name__)
    is_length = symbol._slot < len(symbol._formulas.lengths)
    return (is_length and limits.bits >= 32) or bool(compute(_fits, symbol, limits.min, limits.max))


def lower(value: Any) -> _core.Value:
    """The IR value of a scalar. A Python number becomes a constant of the default type."""
    if isinstance(value, Expr):
        return value.value
    if type(value) is Symbol:
        if _needs_setting(value) and _literal_accepts(value, type_of(value)):
            return _setting(value, type_of(value))
        value = _lengths.fix(value)
    return _state.builder().literal(type_of(value), value.item() if isinstance(value, np.generic) else value_of(value))


def _cast(value: Any, target: Type) -> Expr:
    if isinstance(value, Expr) and value.value.type is target:
        return value
    return Expr(_state.builder().cast(lower(value), target))


def convert(value: Any, dtype: _dtypes.DataType) -> Any:
    """A Python number stays one, for use in `ti.static`, if its default type is `dtype` anyway."""
    if isinstance(value, Expr):
        return _cast(value, dtype._core)
    if not isinstance(value, NUMBERS):
        raise TypeError(f"expected a scalar but got {describe(value)}")
    kind = bool if dtype is _dtypes.u1 else float if _dtypes.is_float(dtype._core) else int
    if _state.current.build is None:
        return value if kind is float and type(value) is Tracked else kind(value)
    number = compute(kind, value)
    if type_of(number) == dtype._core:
        return compute(_round_to_f32, number) if dtype is _dtypes.f32 else number
    if _needs_setting(number):
        return _Converted(number, dtype._core)
    return Expr(_state.builder().constant(dtype._core, _lengths.fix(number)))


def unify(values: Sequence[Any]) -> list[Any]:
    """Gives scalars one type, as the entries of a vector have."""
    kinds = set(map(type, values))
    if kinds <= {float, Tracked}:
        return list(values)
    types = [value._value.type for value in values if isinstance(value, Expr)]
    if types:
        if types.count(types[0]) == len(values):
            return list(values)
        common = functools.reduce(_core.promote, map(type_of, values))
        return [_cast(value, common) for value in values]
    for value in values:
        if not isinstance(value, NUMBERS):
            raise TypeError(f"an entry is {describe(value)} but must be a scalar")
    if Symbol in kinds:
        kind = type(unify(list(map(_lengths.example, values)))[0])
        return [value if value.__class__ is kind else compute(kind, value) for value in values]
    numbers = [value.item() if isinstance(value, np.generic) else value for value in values]
    if Tracked in kinds:
        return [number if type(number) is Tracked else float(number) for number in numbers]
    if all(isinstance(number, bool) for number in numbers):
        return numbers
    return list(map(float if any(isinstance(number, float) for number in numbers) else int, numbers))


def _ieee(function: Callable[..., Any]) -> Callable[..., float]:
    """Gives NaN and infinity where Python would raise, as a kernel does."""

    def call(*numbers: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*map(np.float64, numbers)))

    return call


_round_to_f32 = _ieee(np.float32)


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda number: _ieee(function)(number) if isinstance(number, float | np.floating) else number


def _rivals(a: Any, b: Any) -> list[Any]:
    """For a minimum or maximum, which gives a tie to the first of these and passes over NaN in the second."""
    return unify([a, b] if isinstance(b, float | np.floating) and math.isnan(b) else [b, a])


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, f"__{name}__") for op, name in _ARITHMETIC.items()},
    **{op: getattr(operator, op) for op in (*_COMPARISONS, "neg", "abs")},
    **{op: _ieee(getattr(np, op)) for op in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
    "not": lambda number: not number if isinstance(number, bool) else ~number,
    "div": _ieee(np.divide),
    "norm_root": _ieee(np.sqrt),
    "asin": _ieee(np.arcsin),
    "acos": _ieee(np.arccos),
    "atan2": _ieee(np.arctan2),
    "floor": _rounding(np.floor),
    "ceil": _rounding(np.ceil),
    "round": _rounding(np.round),
    "min": lambda a, b: min(_rivals(a, b)),
    "max": lambda a, b: max(_rivals(a, b)),
}


def unary(op: str, a: Any) -> Any:
    if type(a) is Tracked:
        return derive(op, _IN_PYTHON[op], a)
    if isinstance(a, NUMBERS):
        return _IN_PYTHON[op](a) if _current.build is None else compute(_IN_PYTHON[op], a)
    if not isinstance(a, Expr):
        raise TypeError(f"{op} needs a number, a vector or a matrix but got {describe(a)}")
    return Expr(_state.builder().unary(op, a.value))


def _must_be_constant(exponent: float, of_integer: bool, is_f32: bool) -> bool:
    if of_integer:
        return bool(exponent < 0)
    return _core.Builder.has_shortcut(_round_to_f32(exponent) if is_f32 else float(exponent))


def _exponent(base: Any, exponent: Any) -> Any:
    """A symbol becomes a constant where the builder treats one differently: `x ** 3` rounds as `x * x * x` does."""
    symbol = exponent.symbol if isinstance(exponent, _Converted) else exponent
    if not _lengths.is_open(symbol):
        return exponent
    own = type_of(exponent)
    if not compute(_must_be_constant, symbol, not _dtypes.is_float(_core.promote(type_of(base), own)), own is Type.f32):
        return exponent
    return Expr(_state.builder().constant(own, _lengths.fix(symbol)))


def binary(op: str, a: Any, b: Any) -> Any:
    build = _current.build
    # Most of a translation's time is spent here, so the commonest case makes no further calls.
    if type(a) is Expr and type(b) is Expr and a._build is build is b._build and build is not None:
        return Expr(build.builder.binary(op, a._value, b._value))
    if isinstance(a, NUMBERS) and isinstance(b, NUMBERS):
        if type(a) is Tracked or type(b) is Tracked:
            return derive(op, _IN_PYTHON[op], a, b)
        return _IN_PYTHON[op](a, b) if build is None else compute(_IN_PYTHON[op], a, b)
    if op == "pow":
        b = _exponent(a, b)
    return Expr(_state.builder().binary(op, lower(a), lower(b)))


def truth(value: Any) -> Any:
    return compute(bool, value) if isinstance(value, NUMBERS) else Expr(_state.builder().truth(lower(value)))


def _pick(condition: Any, a: Any, b: Any) -> Any:
    return a if condition else b


def select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, NUMBERS):
        a, b = unify([a, b])
        if not _lengths.is_open(condition):
            return _pick(condition, a, b)
        if not isinstance(a, Expr):
            return compute(_pick, condition, a, b)
        condition = truth(condition)
    return Expr(_state.builder().select(lower(condition), lower(a), lower(b)))
