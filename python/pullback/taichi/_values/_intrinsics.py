"""The `ti.` functions. They work on scalars, and elementwise on vectors and matrices, in kernels and in Python."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._core import Type
from pullback.taichi._base import _state
from pullback.taichi._values import _dtypes, _scalars
from pullback.taichi._values._matrix import Matrix, Vector, as_tensor, elementwise
from pullback.taichi._values._references import require_reference


def _named(name: str, doc: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


_NUMPY_NAMES = {
    "asin": "arcsin",
    "acos": "arccos",
    "atan2": "arctan2",
    "pow": "power",
    "min": "minimum",
    "max": "maximum",
}


def _apply(function: Callable[..., Any], op: str, *operands: Any) -> Any:
    kinds = set(map(type, operands))
    if np.ndarray in kinds and _state.current.build is None and kinds.isdisjoint([Matrix, Vector]):
        return getattr(np, _NUMPY_NAMES.get(op, op))(*operands)
    return elementwise(functools.partial(function, op), *operands)


def _unary(op: str, doc: str) -> Callable[[Any], Any]:
    return _named(op, doc, lambda x: _apply(_scalars.unary, op, x))


def _binary(op: str, doc: str) -> Callable[[Any, Any], Any]:
    return _named(op, doc, lambda a, b: _apply(_scalars.binary, op, a, b))


def _rounding(op: str, doc: str) -> Callable[..., Any]:
    rounded = _unary(op, doc)
    return _named(op, doc, lambda x, dtype=None: rounded(x) if dtype is None else cast(rounded(x), dtype))


def _extreme(op: str, doc: str) -> Callable[..., Any]:
    return _named(op, doc, lambda first, *rest: functools.reduce(_binary(op, doc), rest, first))


def _atomic(op: str) -> Callable[[Any, Any], Any]:
    doc = f"Applies {op} to the element or local `x` in place, atomically, and gives its old value."
    return _named(f"atomic_{op}", doc, lambda x, y: require_reference(x).update(op, y))


abs = _unary("abs", "The absolute value. Its derivative at zero is zero.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "e to the power x.")
log = _unary("log", "The natural logarithm.")
sin = _unary("sin", "The sine, of radians.")
cos = _unary("cos", "The cosine, of radians.")
tan = _unary("tan", "The tangent, of radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asin = _unary("asin", "The inverse sine.")
acos = _unary("acos", "The inverse cosine.")
atan2 = _named("atan2", "The angle of the point (x2, x1).", lambda x1, x2: _apply(_scalars.binary, "atan2", x1, x2))
pow = _named("pow", "base ** exponent.", lambda base, exponent: _apply(_scalars.binary, "pow", base, exponent))
floor = _rounding("floor", "Rounds down. The result is a float unless `dtype` is given.")
ceil = _rounding("ceil", "Rounds up. The result is a float unless `dtype` is given.")
round = _rounding("round", "Rounds run-time halves away from zero, and Python's own to even. See `floor` for `dtype`.")
min = _extreme("min", "The smallest argument that is not NaN. On a tie, the last one gets the gradient.")
max = _extreme("max", "The largest argument that is not NaN. On a tie, the last one gets the gradient.")
atomic_add = _atomic("add")
atomic_sub = _atomic("sub")
atomic_mul = _atomic("mul")
atomic_min = _atomic("min")
atomic_max = _atomic("max")
atomic_and = _atomic("and")
atomic_or = _atomic("or")
atomic_xor = _atomic("xor")

# Their first argument is a place rather than a value.
ATOMICS = (atomic_add, atomic_sub, atomic_mul, atomic_min, atomic_max, atomic_and, atomic_or, atomic_xor)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return elementwise(lambda root: _scalars.binary("div", 1, root), sqrt(x))


def cast(obj: Any, dtype: object) -> Any:
    """Converts to `dtype`. Floats become integers by truncation, which ends the chain of gradients."""
    value = as_tensor(obj)
    return value.cast(dtype) if isinstance(value, Matrix) else _scalars.convert(value, _dtypes.resolve(dtype))


def bit_cast(obj: Any, dtype: object) -> Any:
    """The same bits as another type of the same size. Only a float that comes back unchanged keeps its gradient."""
    target = _dtypes.resolve(dtype)._core
    return elementwise(lambda scalar: _scalars.Expr(_state.builder().bit_cast(_scalars.lower(scalar), target)), obj)


_UNSIGNED = {Type.i8: _dtypes.u8, Type.i16: _dtypes.u16, Type.i32: _dtypes.u32, Type.i64: _dtypes.u64}


def bit_shr(x1: Any, x2: Any) -> Any:
    """Shifts right and fills with zeros, where `>>` repeats the sign."""

    def shift(a: Any, b: Any) -> Any:
        own = _scalars.type_of(a)
        return cast(cast(a, _UNSIGNED[own]) >> b, _dtypes.of(own)) if own in _UNSIGNED else a >> b

    return elementwise(shift, x1, x2)


def raw_div(x1: Any, x2: Any) -> Any:
    """Division as in C: for two integers it rounds towards zero."""

    def divide(a: Any, b: Any) -> Any:
        if any(_dtypes.is_float(_scalars.type_of(operand)) for operand in (a, b)):
            return _scalars.binary("div", a, b)
        return select((a % b != 0) & ((a < 0) != (b < 0)), a // b + True, a // b)

    return elementwise(divide, x1, x2)


def raw_mod(x1: Any, x2: Any) -> Any:
    """The remainder as in C: it has the sign of `x1`."""

    def remainder(a: Any, b: Any) -> Any:
        if any(_dtypes.is_float(_scalars.type_of(operand)) for operand in (a, b)):
            return select(a < 0, -(-a % abs(b)), a % abs(b))
        return a - b * raw_div(a, b)

    return elementwise(remainder, x1, x2)


def frexp(x: Any) -> tuple[Any, Any]:
    """(m, e) with x = m * 2 ** e, where m is zero or at least 0.5 and below 1 in size."""
    if not isinstance(x, _scalars.Expr):
        return math.frexp(x)
    if not _dtypes.is_float(x.value.type):
        raise TypeError(f"frexp needs a float but got {x.value.type.name}")
    real = _dtypes.of(x.value.type)
    if real is _dtypes.f16:
        mantissa, exponent = frexp(cast(x, _dtypes.f32))
        return cast(mantissa, real), exponent
    whole, digits, bias = (_dtypes.i32, 23, 127) if real is _dtypes.f32 else (_dtypes.i64, 52, 1023)

    def biased_exponent(value: Any) -> Any:
        return cast(bit_cast(abs(value), whole) >> digits, _dtypes.i32)

    def power_of_two(exponent: Any) -> Any:
        return bit_cast(cast(exponent + bias, whole) << digits, real)

    lift = select(biased_exponent(x) == 0, digits, 0)
    normal = x * power_of_two(lift)
    special = _scalars.binary("eq", x, 0) | (biased_exponent(x) == 2 * bias + 1)
    exponent = select(special, 0, biased_exponent(normal) - (bias - 1))
    # In two factors, since one may be out of range. Multiplying keeps the gradient.
    mantissa = normal * power_of_two(-(exponent >> 1)) * power_of_two((exponent >> 1) - exponent)
    return mantissa, cast(select(special, 0, exponent - lift), _dtypes.i32)


def zero(x: Any) -> Any:
    """Zeros with the shape and type of `x`."""
    return elementwise(lambda scalar: cast(0, _dtypes.of(_scalars.type_of(scalar))), x)


def one(x: Any) -> Any:
    """Ones with the shape and type of `x`."""
    return elementwise(lambda scalar: cast(1, _dtypes.of(_scalars.type_of(scalar))), x)


def select(cond: Any, x1: Any, x2: Any) -> Any:
    """`x1` where `cond` holds and `x2` elsewhere. Both are evaluated, but only the chosen one gets a gradient."""
    return elementwise(_scalars.select, cond, x1, x2)


def logical_not(x: Any) -> Any:
    return elementwise(lambda scalar: _scalars.unary("not", _scalars.truth(scalar)), x)


def random(dtype: object = float) -> Any:
    """Uniform in [0, 1), or over all values of an integer type. The backward pass sees the same numbers."""
    return _scalars.Expr(_state.builder().random(_dtypes.resolve(dtype)._core))


def randn(dt: object = None) -> Any:
    """A standard normal number."""
    dt = float if dt is None else dt
    return sqrt(-2 * log(1 - random(dt))) * cos(cast(math.tau, dt) * random(dt))
